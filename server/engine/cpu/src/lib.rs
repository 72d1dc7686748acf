//! The engine for CPUs, in f32.
//!
//! | Noun | Meaning |
//! |---|---|
//! | Program | A plan's stages, after the passes that `passes/mod.rs` lists |
//! | Executable | A program as instructions, with weights packed for the kernels. `emit/` writes them |
//! | Group | The requests of a batch that one thread searches together. Idle threads help inside the kernels |
//! | Context cache | The keys and values of recent contexts, in `context_cache.rs`. `reuse.rs` is one request's use of it |
//! | Layout | The rows of the stage that is running: context tokens, or one step's live beams |
//!
//! Only beams that can change the answer have rows: not dead ones, those whose codes are forced, or those
//! below the floor that `frontier.rs` finds. Keys and values stay where their step wrote them.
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
mod value;
mod weights;

use std::{
    cell::OnceCell,
    sync::{Arc, atomic::Ordering},
};

pub use fused::Fused;
pub use passes::optimize;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};
use recogem_contract::Plan;
use recogem_engine::{
    Artifacts, ContextCache, Device, Error, Model, Query, Ranking, Scoring,
    benchmark::{BatchSize, BenchDevice, BenchModel},
};
use recogem_kernels_cpu::helped;
pub use reuse::cached;

use crate::{
    emit::Emitter, executable::Executable, groups::GROUP_ROWS, reuse::Store, search::BeamSearch,
    weights::Cache,
};

thread_local! {
    /// The pool that an adopted thread leads. In rayon's global one, a batch would queue behind the
    /// hashing and packing of a new version.
    static POOL: OnceCell<Option<ThreadPool>> = const { OnceCell::new() };
}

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

    /// The thread becomes one of the workers, so a small batch wakes no other.
    fn adopt_thread(&self) {
        let pool = ThreadPoolBuilder::new().use_current_thread();
        let pool = pool.thread_name(|i| format!("cpu-engine-{i}"));
        POOL.with(|own| _ = own.get_or_init(|| pool.build().ok()));
    }

    fn stage(&self, artifacts: &Artifacts) -> Result<Box<dyn Model>, Error> {
        Ok(Box::new(Staged::new(artifacts, self)))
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
        Ok(Box::new(Staged::new(artifacts, self)))
    }
}

struct Staged {
    plan: Arc<Plan>,
    /// How many items the catalog's trie has.
    items: u32,
    /// One for each of the contract's flows.
    searches: Vec<BeamSearch>,
}

impl Staged {
    fn new(artifacts: &Artifacts, Cpu { cache, contexts, streaming }: &Cpu) -> Self {
        let (plan, program) = (artifacts.plan.clone(), &optimize(&artifacts.plan));
        let contexts = cache.contexts(artifacts, contexts);
        let streaming = streaming.then(|| Arc::new((program.clone(), artifacts.clone())));
        let emitter = Emitter { program, artifacts, cache, streaming };
        let executable = Arc::new(Executable::new(&emitter, contexts));
        let search = |flow| BeamSearch::new(artifacts, flow, cache, executable.clone());
        let searches = plan.contract.flows.iter().map(search).collect();
        Self { plan, items: artifacts.trie.items, searches }
    }
}

/// Runs a batch in groups, and returns each member's ranking in order. `sizes` has each one's rows
/// and context tokens.
fn in_groups(
    sizes: impl ExactSizeIterator<Item = (usize, usize)>,
    run: impl Fn(&[usize]) -> Vec<Ranking> + Sync,
) -> Vec<Ranking> {
    if sizes.len() == 1 && POOL.with(|pool| pool.get().is_some_and(Option::is_some)) {
        return helped(|| run(&[0]));
    }
    let groups = groups::split(sizes, rayon::current_num_threads());
    let run = |members: &Vec<usize>| members.clone().into_iter().zip(run(members));
    // The scope moves a caller that is in no pool onto the global one.
    let mut rankings: Vec<_> =
        rayon::scope(|_| groups.par_iter().with_max_len(1).flat_map_iter(run).collect());
    rankings.sort_unstable_by_key(|&(member, _)| member);
    rankings.into_iter().map(|(_, ranking)| ranking).collect()
}

impl BenchModel for Staged {
    fn rows(&self) -> Option<u64> {
        Some(self.searches.iter().map(|search| search.rows.load(Ordering::Relaxed)).sum())
    }
}

impl Model for Staged {
    fn full_batch(&self, flow: usize) -> usize {
        (GROUP_ROWS / self.plan.contract.flows[flow].widest()).max(1) * rayon::current_num_threads()
    }

    fn search(&self, flow: usize, queries: &[&Query]) -> Result<Vec<Ranking>, Error> {
        let contract = &self.plan.contract;
        let widest = Query::check_batch(contract, flow, self.items, queries)?.widest();
        let size = |query: &&Query| (query.beam.min(widest), query.token_count(contract));
        Ok(in_groups(queries.iter().map(size), |members| {
            self.searches[flow].run(&Vec::from_iter(members.iter().map(|&member| queries[member])))
        }))
    }

    fn score(&self, number: usize, batch: &[Scoring]) -> Result<Vec<Ranking>, Error> {
        let contract = &self.plan.contract;
        let flow = Scoring::check_batch(contract, number, self.items, batch)?;
        let rows = flow.widest().max(GROUP_ROWS);
        let size = |one: &Scoring| (one.sids.len().min(rows), one.query.token_count(contract));
        Ok(in_groups(batch.iter().map(size), |members| {
            let group = members.iter().map(|&member| batch[member]);
            let (queries, mut pieces): (Vec<_>, Vec<_>) =
                group.clone().map(|one| (one.query, one.sids.pieces(|_| rows))).unzip();
            self.searches[number].score(&queries, &mut pieces);
            group.zip(&pieces).map(|(one, pieces)| one.ranking(contract, flow, pieces)).collect()
        }))
    }
}
