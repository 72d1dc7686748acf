//! Each CUDA kernel against its CPU twin, on odd shapes. Every buffer is an allocation of its own
//! and starts as NaNs, so compute-sanitizer sees stray accesses and unwritten results show.
#![allow(unsafe_code)]

mod gpu {
    mod attention;
    mod blas;
    mod experts;
    mod gemm;
    mod map;
    mod rows;
    mod select;
}
mod rig;
