//! What the runtime asks of an engine: stage a version, then run batches on it.
//!
//! | Noun | Meaning |
//! |---|---|
//! | [`Device`] | A CPU or a card, with its engine |
//! | [`Artifacts`] | A version as an engine needs it: its plan, its tensors and its catalog's trie |
//! | To stage | To load a version beside those that are serving |
//! | [`Model`] | A staged version |
//! | [`Query`] | One request as tensors, with the [`Rules`] that narrow its search |
//! | [`Ranking`] | The SIDs that a query found, and their scores |
//! | [`Scoring`] | A query with SIDs to score, in place of a search |
//!
//! Every call blocks. The CPU and CUDA engines implement the same traits from the same [`Plan`], and
//! neither knows of requests, items or model families. What only benchmarks need is in [`benchmark`].
#![forbid(unsafe_code)]

mod backpointers;
pub mod benchmark;
pub mod context_cache;
mod error;
mod query;
mod rules;
mod scoring;

use std::{collections::BTreeMap, sync::Arc};

pub use backpointers::{Backpointer, Backpointers};
use bytes::Bytes;
pub use context_cache::{ContextCache, ContextUsage};
pub use error::Error;
pub use query::{Events, Query, Ranking};
use recogem_contract::{Boost, BoostTable, Digest, Plan, Trie, Weights};
pub use rules::{MAX_EXCLUDED, Rules};
pub use scoring::{Scoring, SidTree};

/// The parts of a version that an engine needs. They have passed the gate, so they fit `plan`.
#[derive(Debug, Clone)]
pub struct Artifacts {
    pub plan: Arc<Plan>,
    pub weights: Weights,
    pub trie: Trie,
    /// Names the trie's content, so that a refit does not load it again.
    pub catalog: Digest,
    /// Whether the catalog has columns, so that queries may come with a mask.
    pub filterable: bool,
    /// The values of each flow's boost, for the items of `trie`.
    pub boosts: BTreeMap<Boost, Arc<BoostTable>>,
    /// Compiled engines published beside the version. They are a cache: what is missing from
    /// them is compiled at staging.
    pub engines: Vec<Bytes>,
}

/// A CPU or a card.
pub trait Device: Send + Sync {
    /// Such as `cpu` or the card's name.
    fn name(&self) -> String;

    /// Called once by a thread that will do nothing but run batches.
    fn adopt_thread(&self) {}

    /// Loads a version beside those that are running, and on a card reserves and tries all that
    /// its largest batch needs. Dropping the model frees whatever no other model shares.
    fn stage(&self, artifacts: &Artifacts) -> Result<Box<dyn Model>, Error>;

    /// An estimate of the host memory that staging this version would take and keep, beyond what it
    /// shares with staged versions. It reads next to nothing of the tensors.
    fn host_bytes(&self, _artifacts: &Artifacts) -> u64 {
        0
    }

    /// Bytes of device memory that staged models hold, if the device has memory of its own.
    fn memory(&self) -> Option<u64> {
        None
    }

    /// A device that computes in f32, if this one's answers are to be checked against one.
    fn exact(&self) -> Option<&dyn Device> {
        None
    }

    /// Where it keeps recent contexts, if it does.
    fn context_cache(&self) -> Option<&dyn ContextCache> {
        None
    }
}

/// A staged version.
pub trait Model: Send + Sync {
    /// Searches for up to `max_batch` queries with the contract's flow number `flow`, and ranks each.
    /// A query that fails [`Query::check`] fails the batch, so check each on admission.
    fn search(&self, flow: usize, queries: &[&Query]) -> Result<Vec<Ranking>, Error>;

    /// As [`Model::search`]. If this thread has to wait for the device, it first calls `meanwhile`.
    fn search_and(
        &self,
        flow: usize,
        queries: &[&Query],
        _meanwhile: &dyn Fn(),
    ) -> Result<Vec<Ranking>, Error> {
        self.search(flow, queries)
    }

    /// Scores the SIDs of up to `max_batch` queries, as [`Scoring::ranking`] gives them. A query may
    /// have any number of SIDs, whatever the flow's beam.
    fn score(&self, flow: usize, batch: &[Scoring]) -> Result<Vec<Ranking>, Error>;

    /// The fewest queries that keep the device busy: a larger batch takes longer in proportion.
    fn full_batch(&self, _flow: usize) -> usize {
        usize::MAX
    }

    /// How many kernels staging had to compile.
    fn compiled(&self) -> usize {
        0
    }
}
