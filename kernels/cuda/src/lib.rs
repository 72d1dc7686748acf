//! Operators over raw device buffers. They know nothing of models or versions.
//!
//! - An *operator*, in [`ops`], is a struct of buffers and shapes, with its CUDA C++ beside it.
//! - A [`Kernel`] is such a source with its shapes filled in as constants. NVRTC compiles it for a
//!   [`Target`], whose [`Capabilities`] say which kernels an architecture can run.
//! - A [`Call`] is a kernel with its arguments. Making one needs no GPU, so an engine can be planned
//!   and compiled anywhere.
//! - A [`Gpu`] loads kernels, and a [`Stream`] runs calls or captures them in a [`Graph`].
//! - [`Matrix`] and [`Quantized`] are views of device memory, in bf16 and in FP8.
#![allow(unsafe_code, reason = "this crate is the boundary to the CUDA driver")]

mod blas;
mod cache;
mod call;
mod compile;
mod driver;
mod gpu;
mod layout;
mod memory;
mod old_calls;
pub mod ops;
mod stream;
mod target;
mod tile_map;
mod tune;
mod view;
mod wgmma;
mod work;

pub use blas::{BlasBatch, BlasGemm};
pub use cache::KernelCache;
pub use call::{Call, Kernel, Launch};
pub use compile::{Cubin, stop_compiling};
pub use driver::has_card;
pub use gpu::Gpu;
pub use memory::{Buffer, Pinned};
pub use stream::{Graph, Stream};
pub use target::{Capabilities, Target};
pub use view::{Matrix, Operand, Ptr, Quantized, Squares, padded};
pub use work::Work;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A library, a card or a feature is missing.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    OutOfMemory(String),
    #[error("NVRTC cannot compile {kernel}: {log}")]
    Compile { kernel: String, log: String },
    #[error("{0}")]
    Driver(String),
}

impl From<cudarc::driver::DriverError> for Error {
    fn from(error: cudarc::driver::DriverError) -> Self {
        match error.0 {
            cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Error::OutOfMemory("the card is out of memory".into())
            }
            code => Error::Driver(format!("{code:?}")),
        }
    }
}
