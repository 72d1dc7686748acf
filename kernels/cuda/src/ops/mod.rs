//! The operators. Each file turns views into calls of the CUDA source of the same name.

mod activate;
mod arrange;
mod attending;
mod attention;
mod beams;
mod experts;
mod fused;
mod gather;
mod join;
mod normalize;
mod prefix;
mod rotate;
mod select;
mod tiling;

pub use activate::{Activate, Activation, gated_row};
pub use arrange::{Arrange, Source};
pub use attending::Attending;
pub use attention::{Attention, AttentionTiling, Projection, Queries};
pub use beams::{Beams, Root, Rules};
pub use experts::{Groups, combine};
pub use fused::{Fused, dealt_row};
pub use gather::{Lookup, gather};
pub use normalize::{Norm, normalize, prepare};
pub use prefix::Prefix;
pub use rotate::{Positions, Rotate, Rotated};
pub use select::{Children, Parts, Quota, Selection};
pub use tiling::{Tiling, Workload};
