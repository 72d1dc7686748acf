//! A staged version, which searches or scores a batch.

use std::sync::{Arc, atomic::Ordering};

use recogem_contract::Plan;
use recogem_engine::{Artifacts, Error, Model, Query, Ranking, Scoring, benchmark::BenchModel};

use crate::{
    emit::Emitter,
    executable::Executable,
    groups::{self, GROUP_ROWS},
    passes::optimize,
    reuse::Store,
    search::BeamSearch,
    weights::Cache,
};

pub struct Staged {
    plan: Arc<Plan>,
    /// How many items the catalog's trie has.
    items: u32,
    /// One for each of the contract's flows.
    searches: Vec<BeamSearch>,
}

impl Staged {
    pub fn new(
        artifacts: &Artifacts,
        cache: &Cache,
        contexts: &Arc<Store>,
        streaming: bool,
    ) -> Self {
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
        Ok(groups::run(queries.iter().map(size), |members| {
            self.searches[flow].run(&Vec::from_iter(members.iter().map(|&member| queries[member])))
        }))
    }

    fn score(&self, number: usize, batch: &[Scoring]) -> Result<Vec<Ranking>, Error> {
        let contract = &self.plan.contract;
        let flow = Scoring::check_batch(contract, number, self.items, batch)?;
        let rows = flow.widest().max(GROUP_ROWS);
        let size = |one: &Scoring| (one.sids.len().min(rows), one.query.token_count(contract));
        Ok(groups::run(batch.iter().map(size), |members| {
            let group = members.iter().map(|&member| batch[member]);
            let (queries, mut pieces): (Vec<_>, Vec<_>) =
                group.clone().map(|one| (one.query, one.sids.pieces(|_| rows))).unzip();
            self.searches[number].score(&queries, &mut pieces);
            group.zip(&pieces).map(|(one, pieces)| one.ranking(contract, flow, pieces)).collect()
        }))
    }
}
