//! From a kernel to machine code, through NVRTC. It needs no GPU.

use std::{
    ffi::{CStr, CString, c_char},
    ptr,
};

use cudarc::nvrtc::{result, sys};
use parking_lot::RwLock;
use sha2::{Digest, Sha256};

use crate::{Error, Kernel, Target, wgmma};

macro_rules! headers {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("include/", $name)))),*] };
}

const HEADERS: &[(&str, &str)] = &headers![
    "activation.cuh",
    "attention/heads.cuh",
    "attention/queries.cuh",
    "attention/run.cuh",
    "attention/softmax.cuh",
    "attention/store_head.cuh",
    "attention/work.cuh",
    "common.cuh",
    "fp8.cuh",
    "fragment.cuh",
    "gemm/arguments.cuh",
    "gemm/epilogue.cuh",
    "gemm/epilogue_attention.cuh",
    "gemm/epilogue_store.cuh",
    "gemm/grouping.cuh",
    "gemm/mainloop.cuh",
    "gemm/producer.cuh",
    "gemm/row_factors.cuh",
    "gemm/schedule.cuh",
    "groups.cuh",
    "hopper.cuh",
    "layout.cuh",
    "norm.cuh",
    "prepared.cuh",
    "select/beam.cuh",
    "select/boosts.cuh",
    "select/candidates.cuh",
    "select/gumbel.cuh",
    "select/limits.cuh",
    "select/live_rows.cuh",
    "select/pool.cuh",
    "select/survivor.cuh"
];

/// Compilations share the lock.
static STOPPED: RwLock<bool> = RwLock::new(false);

/// Waits for the compilations under way, and refuses later ones. A process must call this before it
/// exits: NVRTC's destructors crash any thread that is still inside it.
pub fn stop_compiling() {
    *STOPPED.write() = true;
}

pub struct Cubin {
    pub bytes: Vec<u8>,
    /// The compiler's warnings, and its report of registers and spills.
    pub log: String,
}

impl Kernel {
    fn options(&self, target: Target) -> Vec<String> {
        let arch = format!("-arch={}", target.nvrtc_name());
        // Constants switch whole branches off, which leaves unused names and comparisons with zero.
        let fixed =
            [&arch, "-std=c++20", "-default-device", "-Xptxas=-v", "-diag-suppress=177,186,550"];
        let of_card = [("DEPENDENT_LAUNCH", target.capabilities.dependent_launch.into())];
        let shape =
            self.shape.iter().chain(&of_card).map(|(name, value)| format!("-D{name}={value}"));
        fixed.into_iter().map(String::from).chain(shape).collect()
    }

    fn checked_source(&self) -> String {
        [self.source, &self.expected.checks(self.name, self.shared)].concat()
    }

    /// Names the result of [`Kernel::compile`]: a hash of all source and options.
    pub fn key(&self, target: Target) -> String {
        let (options, wgmma) = (self.options(target).join(" "), wgmma::header(self));
        let source = self.checked_source();
        let parts = HEADERS.iter().map(|(_, text)| *text).chain([
            &source[..],
            &wgmma,
            &self.generated,
            &options,
        ]);
        hex::encode(parts.fold(Sha256::new(), |hash, part| hash.chain_update(part)).finalize())
    }

    pub fn compile(&self, target: Target) -> Result<Cubin, Error> {
        let stopped = STOPPED.read();
        if *stopped {
            return Err(Error::Unavailable("the process is ending".into()));
        }
        // SAFETY: this only tries to open the library.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::Unavailable(
                "NVRTC is not on the library path; install CUDA 12.9 or later, or PyPI's \
                 nvidia-cuda-nvrtc-cu12, and add its folder to LD_LIBRARY_PATH"
                    .into(),
            ));
        }
        let text = |text: &str| CString::new(text).expect("sources hold no NUL");
        let wgmma = wgmma::header(self);
        let own = [("wgmma.cuh", &wgmma[..]), ("generated.cuh", &self.generated)];
        let headers = HEADERS.iter().copied().chain(own);
        let (names, bodies): (Vec<_>, Vec<_>) =
            headers.map(|(name, body)| (text(name), text(body))).unzip();
        let pointers =
            |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<_>>();
        let (source, file) = (text(&self.checked_source()), text(&format!("{}.cu", self.name)));
        let failed = |log| Error::Compile { kernel: self.to_string(), log };
        let refused = |error: result::NvrtcError| failed(format!("{error:?}"));
        let mut program = ptr::null_mut();
        // SAFETY: every string outlives the program, which is destroyed once, after its last use.
        unsafe {
            let (count, bodies, names) = (names.len() as i32, pointers(&bodies), pointers(&names));
            sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                file.as_ptr(),
                count,
                bodies.as_ptr(),
                names.as_ptr(),
            )
            .result()
            .map_err(refused)?;
            let bytes = result::compile_program(program, &self.options(target))
                .and_then(|()| cubin(program));
            let log = result::get_program_log(program);
            result::destroy_program(program).map_err(refused)?;
            let log = CStr::from_ptr(log.map_err(refused)?.as_ptr()).to_string_lossy().into_owned();
            match bytes {
                Ok(bytes) => Ok(Cubin { bytes, log }),
                Err(error) => Err(failed(format!("{error:?}\n{log}"))),
            }
        }
    }
}

/// # Safety
/// `program` is alive and compiled.
unsafe fn cubin(program: sys::nvrtcProgram) -> Result<Vec<u8>, result::NvrtcError> {
    let mut size = 0;
    // SAFETY: the buffer has the size that NVRTC states.
    unsafe {
        sys::nvrtcGetCUBINSize(program, &mut size).result()?;
        let mut bytes = vec![0; size];
        sys::nvrtcGetCUBIN(program, bytes.as_mut_ptr().cast::<c_char>()).result()?;
        Ok(bytes)
    }
}
