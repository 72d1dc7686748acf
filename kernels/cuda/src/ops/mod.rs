//! The operators. Each turns views into calls of the CUDA sources in this folder.

mod activate;
mod arrange;
mod attention;
mod batched_experts;
mod beams;
mod blocks;
mod columns;
mod experts;
mod finish;
mod gather;
mod gemm;
mod live_rows;
mod map;
mod mask;
mod normalize;
mod parts;
mod pool;
mod prefix;
mod rotate;
mod select;

pub use activate::Activate;
pub use arrange::{Arrange, Source};
pub use attention::{Attention, AttentionTiling, Projection, Queries};
pub use batched_experts::BatchedExperts;
pub use beams::{Backpointer, Beams, Filter, Root, Rules};
pub use blocks::{BlockCopy, CopyBlocks, KeptValue};
pub use columns::{pick, reduce};
pub use experts::{Groups, Router, combine};
pub use finish::{Finish, InputNorm, gated_row};
pub use gather::{Index, Lookup, gather};
pub use gemm::{
    Epilogue, Gemm, GemmShape, Grouping, QkvAttention, ResidualNorm, Tiling, permuted_row,
};
pub use live_rows::{LiveRows, Report, StepReport};
pub use map::map;
pub use mask::PackedMask;
pub use normalize::{Norm, Normalize, prepare};
pub use parts::Parts;
pub use pool::pool;
pub use prefix::Prefix;
pub use recogem_kernels_common::{Activation, Formula, Function, Quota, Reduction, Routing, Term};
pub use rotate::{Positions, Rotate, Rotated};
pub use select::{Boosts, Children, NextStep, Selection};
