//! The engine for CPUs, in f32.
//!
//! Staging lowers a plan to one list of instructions for all flows, with weights packed for the
//! kernels. A batch is cut into groups of requests, and each group runs its whole search on
//! one thread; idle threads help inside the kernels. Only live beams have rows, and keys and values
//! stay where their step wrote them.

mod allowed;
mod beams;
mod candidates;
mod context;
mod cross;
mod groups;
mod head;
mod lower;
mod program;
mod repeats;
mod search;
mod tabulate;
mod value;
mod weights;

use std::{cell::OnceCell, sync::Arc};

use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};
use recogem_contract::Plan;
use recogem_engine::{Artifacts, Device, Error, Model, Query, Ranking};
use recogem_kernels_cpu::helped;

use crate::{
    groups::GROUP_ROWS, lower::Lowering, program::Program, search::Search, weights::Cache,
};

thread_local! {
    /// The pool that an adopted thread leads. In rayon's global one, a batch would queue behind the
    /// hashing and packing of a new version.
    static POOL: OnceCell<Option<ThreadPool>> = const { OnceCell::new() };
}

/// The machine's cores, as far as the process's CPU limit or `RAYON_NUM_THREADS` allows.
#[derive(Default)]
pub struct Cpu {
    cache: Cache,
}

impl Cpu {
    pub fn new() -> Self {
        Self::default()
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
        let flows = artifacts.plan.contract.flows.iter();
        let program = Arc::new(Program::new(&Lowering { artifacts, cache: &self.cache }));
        let searches =
            flows.map(|flow| Search::new(artifacts, flow, &self.cache, program.clone())).collect();
        Ok(Box::new(Staged { plan: artifacts.plan.clone(), items: artifacts.trie.items, searches }))
    }
}

struct Staged {
    plan: Arc<Plan>,
    /// The places of the catalog's trie.
    items: u32,
    /// One for each of the contract's flows.
    searches: Vec<Search>,
}

impl Model for Staged {
    fn full_batch(&self, flow: usize) -> usize {
        (GROUP_ROWS / self.plan.contract.flows[flow].widest()).max(1) * rayon::current_num_threads()
    }

    fn run(&self, flow: usize, queries: &[&Query]) -> Result<Vec<Ranking>, Error> {
        let contract = &self.plan.contract;
        let widest = Query::check_batch(contract, flow, self.items, queries)?.widest();
        if queries.len() == 1 && POOL.with(|pool| pool.get().is_some_and(Option::is_some)) {
            return Ok(helped(|| self.searches[flow].run(queries)));
        }
        let groups = groups::deal(queries, widest, rayon::current_num_threads());
        let search = |members: &Vec<usize>| {
            let group: Vec<_> = members.iter().map(|&member| queries[member]).collect();
            members.clone().into_iter().zip(self.searches[flow].run(&group))
        };
        // The scope moves a caller that is in no pool onto the global one.
        let mut rankings: Vec<_> =
            rayon::scope(|_| groups.par_iter().with_max_len(1).flat_map_iter(search).collect());
        rankings.sort_unstable_by_key(|&(member, _)| member);
        Ok(rankings.into_iter().map(|(_, ranking)| ranking).collect())
    }
}
