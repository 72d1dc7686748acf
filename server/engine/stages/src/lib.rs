//! A plan as typed stages, and the passes that rewrite them. Nothing here needs a device.
//!
//! | Noun | Meaning |
//! |---|---|
//! | Value | A matrix with a row for each event, context token, request or beam. Its [`ValueId`] is unique in the program |
//! | [`Node`] | An [`Op`] and the value that it defines |
//! | [`Stage`] | Nodes that run together: the context, or one step of a search. Its *outputs* outlive it |
//! | [`Program`] | The stages of a plan, in running order |
//! | Pass | A function that rewrites a program and keeps its results. Those in [`passes`] suit any device |
//! | Fusion | A pass that replaces nodes by one [`Op::Fused`], which only its own engine can run |
//!
//! ```text
//! Plan ──Program::new──▶ stages ──shared passes──▶ stages ──an engine's fusions──▶ stages ──emit──▶ calls
//! ```
//!
//! Keys and values are explicit: an attention names those of the context and of each earlier step.
//! So a value lives until its last reader, in whichever stage that is.
#![forbid(unsafe_code)]

mod build;
mod op;
pub mod passes;
mod program;
mod properties;
mod readers;
mod reuse;
#[cfg(feature = "testing")]
pub mod testing;

pub use op::{
    Attention, EmbedColumns, Experts, Ffn, Head, Kv, Linear, Map, Norm, Op, Rotate, ValueId,
};
pub use program::{Node, Program, Stage, StageKind, ValueInfo};
pub use properties::{Operator, Properties};
pub use readers::Readers;
