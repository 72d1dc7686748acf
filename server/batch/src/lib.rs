//! Tables and files of requests, answered in order.
//!
//! - A *row* is one request, as a line of JSON. A table's rows become such lines too, so every input
//!   has the fields, limits and errors of the HTTP API.
//! - An *answer* is a row's response or refusal, with the row's `user` and `id`.
//! - A *job* is one input, answered by one version into one output.
//! - A *part* is a fixed run of a job's rows, and the file of their answers. It appears whole or not
//!   at all, so a run that resumes only has to list the parts that exist.
//! - A *shard* is the run of parts that one process answers.
//! - A *piece* is as much of a part as is encoded in memory at once.
//!
//! ```text
//! input ──rows──▶ pipeline ──answers──▶ pieces ──join──▶ parts ──join──▶ one file, if that is the output
//! ```
//!
//! Each arrow has threads of its own and a bounded queue, so the engine waits for none of them and
//! memory does not grow with the input. `table` converts from and to Arrow, for Parquet files and
//! for [`answer_table`].

#![forbid(unsafe_code)]

mod chunks;
#[cfg(test)]
mod fuzz;
mod input;
mod job;
mod output;
mod pipeline;
mod plan;
mod row;
mod table;

use std::fmt::Display;

pub use input::Input;
pub use job::{Job, Totals};
pub use output::Output;
pub use pipeline::{answer_table, answers};
pub use plan::{MAX_PARTS, Model, Shard};
pub use row::{Answer, Row};

/// Why a whole table or job cannot be answered. A bad row is no such error.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn of(why: impl Display) -> Self {
        Self(why.to_string())
    }

    /// Makes errors that name a file.
    fn at<E: Display>(place: impl Display) -> impl Fn(E) -> Self {
        move |why| Self(format!("{place}: {why}"))
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;
