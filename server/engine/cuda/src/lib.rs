//! The engine for CUDA cards.
//!
//! | Noun | Meaning |
//! |---|---|
//! | Bucket | A size that batches are rounded up to: of context tokens, or of requests |
//! | Live row | A beam that the model must run on. The card packs and counts each step's, and kernels skip the rest |
//! | Program | A plan's stages. [`passes`] rewrites them for one flow, card and bucket |
//! | Call | A launch of a kernel or of cuBLASLt, or a choice among such, as data. `emit/` makes them from a program, without a card |
//! | Constant | What calls read and no batch writes: a weight, a table or an array of the catalog |
//! | Arena | A contract's working memory, as one block. Its *layout* is the part that every bucket shares |
//! | Workspace | An arena with its stream and pinned buffers, which a contract's versions take turns in |
//! | Engine | A contract's compiled kernels, as they are published beside a version |
//!
//! `schedule.rs` holds the way from a plan to calls. Staging captures each bucket's calls as a CUDA
//! graph, so a batch is one upload, two graph launches and one download.
//!
//! Shapes are compiled in, and addresses are not. Versions of one contract share their kernels and
//! one arena, and versions with a tensor or a catalog in common share it on the card.

mod arena;
mod backpointers;
mod bucket;
mod bundle;
mod catalog;
mod constant;
mod context_cache;
mod device;
mod early_start;
mod emit;
mod error;
mod floor;
mod footprint;
mod formats;
mod fused;
mod inputs;
mod lane;
mod layout;
mod limits;
mod mask_upload;
mod masks;
mod model;
mod pack;
pub mod passes;
mod schedule;
mod upload;
mod workspace;

pub use bundle::compile;
pub use catalog::CatalogSize;
pub use device::Cuda;
pub use early_start::EarlyStart;
pub use footprint::{Footprint, footprint};
use recogem_kernels_cuda as kernels;
pub use recogem_kernels_cuda::{Target, stop_compiling};
pub use schedule::{kernels, kernels_for};
