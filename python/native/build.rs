//! Lets the extension find the CUDA libraries that NVIDIA's wheels put beside it in site-packages.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // CUDA 13's wheels share a folder, and CUDA 12's have one each.
    for folder in ["cu13", "cuda_nvrtc", "cublas"] {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-rpath,$ORIGIN/../nvidia/{folder}/lib");
    }
}
