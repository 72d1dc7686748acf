//! Real requests, whose skipped work random contexts would not show.

use recogem_contract::Contract;
use recogem_engine::{Error, Model, Query, Ranking, Scoring, SidTree, benchmark::BatchSize};

/// The requests of one file, as an engine takes them.
#[derive(Debug, Clone)]
pub struct Requests {
    pub name: String,
    /// The flow that all of them take.
    pub flow: usize,
    pub queries: Vec<Query>,
    /// Each one's candidates, or none if they are searches.
    pub sids: Vec<SidTree>,
}

/// One call of the engine.
#[derive(Default)]
pub(crate) struct Batch {
    pub queries: Vec<Query>,
    pub sids: Vec<SidTree>,
}

impl Requests {
    /// Full batches, in the file's order. The last one starts the file again.
    pub(crate) fn batches(&self, size: usize) -> Vec<Batch> {
        let batch = |first: usize| Batch {
            queries: (first..first + size)
                .map(|at| self.queries[at % self.queries.len()].clone())
                .collect(),
            sids: (first..first + size)
                .filter_map(|at| self.sids.get(at % self.queries.len()).cloned())
                .collect(),
        };
        (0..self.queries.len()).step_by(size).map(batch).collect()
    }
}

impl Batch {
    pub fn run(&self, model: &dyn Model, flow: usize) -> Result<Vec<Ranking>, Error> {
        if self.sids.is_empty() {
            return model.search(flow, &Vec::from_iter(&self.queries));
        }
        let batch =
            self.queries.iter().zip(&self.sids).map(|(query, sids)| Scoring { query, sids });
        model.score(flow, &Vec::from_iter(batch))
    }

    pub fn tokens(&self, contract: &Contract) -> usize {
        self.queries.iter().map(|query| query.token_count(contract)).sum()
    }

    /// The sizes that a card runs it in. Candidates that fill several searches run with other
    /// requests' or alone, and what is left of them after whole batches runs last.
    pub fn sizes(&self, contract: &Contract, narrow: bool) -> Vec<BatchSize> {
        let (tokens, most) = (self.tokens(contract), contract.max_batch);
        if self.sids.is_empty() {
            return vec![BatchSize { queries: self.queries.len(), tokens, narrow }];
        }
        let together = self.sids.iter().map(SidTree::searches).sum::<usize>().min(most);
        let alone = self.queries.iter().zip(&self.sids).map(|(query, sids)| BatchSize {
            queries: sids.searches() % most,
            tokens: query.token_count(contract),
            narrow,
        });
        alone.chain([BatchSize { queries: together, tokens, narrow }]).collect()
    }
}
