//! The engine for CPUs, in f32.
//!
//! | Noun | Meaning |
//! |---|---|
//! | Program | A plan's stages, after the passes that `passes/mod.rs` lists |
//! | Executable | A program as instructions, with weights packed for the kernels. `emit/` writes them |
//! | Group | The requests of a batch that one thread searches together. Idle threads help inside the kernels |
//! | Context cache | The keys and values of recent contexts, in [`recogem_engine::context_cache`]. `reuse.rs` is one request's use of it |
//! | Layout | The rows of the stage that is running: context tokens, or one step's live beams |
//!
//! A batch enters at `staged.rs`, which gives each group to `search.rs` or `score.rs`.
//!
//! The model runs only on beams that can change the answer. It skips those that are finished, those
//! with only one SID under them, and those below the floor that `frontier.rs` finds.
//! Keys and values stay where their step wrote them.
#![forbid(unsafe_code)]

mod allowed;
mod beams;
mod candidates;
mod context;
mod emit;
mod executable;
mod footprint;
mod frontier;
mod fused;
mod groups;
mod head;
mod passes;
mod payoff;
mod repeats;
mod reuse;
mod score;
mod search;
mod select;
mod staged;
mod value;
mod weights;

use std::sync::Arc;

pub use fused::Fused;
pub use passes::optimize;
use recogem_engine::{
    Artifacts, ContextCache, Device, Error, Model,
    benchmark::{BatchSize, BenchDevice, BenchModel},
};
pub use reuse::cached;

use crate::{reuse::Store, staged::Staged, weights::Cache};

/// The machine's cores, as far as the process's CPU limit or `RAYON_NUM_THREADS` allows.
pub struct Cpu {
    cache: Cache,
    contexts: Arc<Store>,
    streaming: bool,
}

impl Cpu {
    /// The default limit of the context cache, in bytes.
    pub const CONTEXT_CACHE: u64 = 256 << 20;

    pub fn new() -> Self {
        Self::with_context_cache(Self::CONTEXT_CACHE)
    }

    pub fn with_context_cache(bytes: u64) -> Self {
        Self { cache: Cache::default(), contexts: Arc::new(Store::new(bytes)), streaming: false }
    }

    /// For models that answer once or twice. They keep only their heads in memory, and read every other
    /// matrix from the version's files for each step.
    pub fn streaming() -> Self {
        Self { streaming: true, ..Self::with_context_cache(0) }
    }

    fn staged(&self, artifacts: &Artifacts) -> Staged {
        Staged::new(artifacts, &self.cache, &self.contexts, self.streaming)
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        "cpu".into()
    }

    fn adopt_thread(&self) {
        groups::adopt_thread();
    }

    fn stage(&self, artifacts: &Artifacts) -> Result<Box<dyn Model>, Error> {
        Ok(Box::new(self.staged(artifacts)))
    }

    fn host_bytes(&self, artifacts: &Artifacts) -> u64 {
        footprint::host_bytes(&optimize(&artifacts.plan), artifacts, &self.cache, self.streaming)
            as u64
    }

    fn context_cache(&self) -> Option<&dyn ContextCache> {
        Some(&*self.contexts)
    }
}

impl BenchDevice for Cpu {
    fn stage_for(
        &self,
        artifacts: &Artifacts,
        _: &[BatchSize],
    ) -> Result<Box<dyn BenchModel>, Error> {
        Ok(Box::new(self.staged(artifacts)))
    }
}
