//! The beam search of one flow: each step's instructions, head and selection.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use recogem_contract::{Flow, Plan};
use recogem_engine::{Artifacts, Query, Ranking};

use crate::{
    beams::{Beam, Survivor, Tree},
    candidates::{Asked, Candidates},
    executable::Executable,
    frontier::Frontier,
    payoff::{Payoff, Work},
    weights::Cache,
};

pub struct BeamSearch {
    pub plan: Arc<Plan>,
    pub executable: Arc<Executable>,
    pub steps: Vec<Candidates>,
    /// How many items the catalog's trie has.
    pub items: u32,
    /// How many rows its steps have run, in all.
    pub rows: AtomicU64,
    /// `None` if the flow's parts allow no floor.
    payoff: Option<Payoff>,
}

impl BeamSearch {
    pub fn new(
        artifacts: &Artifacts,
        flow: &Flow,
        cache: &Cache,
        executable: Arc<Executable>,
    ) -> Self {
        let (plan, steps) = (artifacts.plan.clone(), flow.steps.len());
        Self {
            executable,
            steps: (0..steps).map(|step| Candidates::new(artifacts, flow, step, cache)).collect(),
            items: artifacts.trie.items,
            rows: AtomicU64::new(0),
            payoff: flow.has_floor().then(Payoff::default),
            plan,
        }
    }

    pub fn run(&self, queries: &[&Query]) -> Vec<Ranking> {
        // With a floor, a search runs about twice `top_k` rows in each step, and each step twice.
        let full = self.work(queries, 1, |_| usize::MAX);
        let least = self.work(queries, 2, |query| query.rules.top_k.map_or(usize::MAX, |k| 2 * k));
        let choice = self.payoff.as_ref().and_then(|payoff| payoff.wants_floor(full, least));
        let (rankings, ran) = self.search(queries, choice == Some(true));
        if let (Some(payoff), Some(with_floor)) = (&self.payoff, choice) {
            payoff.note(with_floor, ran, full);
        }
        self.rows.fetch_add(ran.rows as u64, Ordering::Relaxed);
        rankings
    }

    /// The work of a search in so many `passes`, if no step has more than `most` of a query's beams.
    fn work(&self, queries: &[&Query], passes: usize, most: impl Fn(&Query) -> usize) -> Work {
        let earlier = &self.steps[..self.steps.len() - 1];
        let rows = |query: &&Query| {
            1 + earlier.iter().map(|step| step.keep(query).min(most(query))).sum::<usize>()
        };
        Work { rows: queries.iter().map(rows).sum(), runs: 1 + passes * earlier.len() }
    }

    fn search(&self, queries: &[&Query], with_floor: bool) -> (Vec<Ranking>, Work) {
        let (contract, steps) = (&self.plan.contract, self.steps.len());
        let (context, mut slots) = self.executable.encode(contract, queries);
        slots.keep_for_more_runs(with_floor);
        let asked = Vec::from_iter(queries.iter().map(|query| self.steps[0].asked(query)));
        let frontier =
            |query: &&Query| Frontier::new(steps, query.rules.top_k.filter(|_| with_floor));
        let mut frontiers = Vec::from_iter(queries.iter().map(frontier));
        let (mut tree, mut ran) = (Tree::new(steps), Work::default());
        for pass in 0.. {
            for (step, candidates) in self.steps.iter().enumerate().skip(pass.min(1)) {
                let new = frontiers.iter_mut().zip(&asked).map(|(frontier, asked)| match step {
                    0 => vec![Beam::root(asked.query.start(contract), self.items)],
                    _ => Vec::from_iter(
                        frontier.take(step - 1).map(|s| self.beam(step, &tree, asked, s)),
                    ),
                });
                let new = new.collect();
                let (tree, beams) =
                    tree.grow(step, new, &context, |beam| candidates.needs_row(beam));
                let hidden = self.executable.step(step, &context, &beams.layout, &mut slots);
                ran.rows += beams.layout.fed.len();
                ran.runs += usize::from(!beams.layout.fed.is_empty());
                let floors = frontiers.iter().map(Frontier::floor);
                let selected = candidates.select(hidden.as_ref(), &beams, asked.iter().zip(floors));
                for ((frontier, new), query) in frontiers.iter_mut().zip(selected).zip(queries) {
                    frontier.add(step, new, candidates.keep(query), &candidates.parts, tree);
                }
            }
            // Every frontier must end its pass, so this does not stop at the first that needs another.
            if frontiers.iter_mut().map(Frontier::end_pass).filter(|&more| more).count() == 0 {
                break;
            }
        }
        let rankings = frontiers.iter().zip(&asked).map(|(f, asked)| self.ranking(&tree, f, asked));
        (rankings.collect(), ran)
    }

    /// What a survivor of the step before becomes in `step`, or after the last.
    pub fn beam(&self, step: usize, tree: &Tree, asked: &Asked, survivor: Survivor) -> Beam {
        self.steps[step - 1].child(asked, tree.parent(step - 1, &survivor), survivor)
    }

    fn ranking(&self, tree: &Tree, frontier: &Frontier, asked: &Asked) -> Ranking {
        let (levels, steps) = (self.plan.contract.levels.len(), self.steps.len());
        let (mut ranking, mut path) = (Ranking::default(), Vec::new());
        for survivor in frontier.results() {
            path.clear();
            path.push((self.beam(steps, tree, asked, *survivor).code, survivor.logprob));
            path.extend(tree.path(steps - 1, survivor).map(|beam| (beam.code, beam.from.logprob)));
            ranking.codes.extend(path.iter().rev().take(levels).map(|&(code, _)| code));
            ranking.scores.push(survivor.score);
            if asked.query.rules.logprobs {
                ranking.logprobs.extend(path.iter().rev().map(|&(_, logprob)| logprob));
            }
        }
        ranking
    }
}
