//! Checks a card against f32, before a contract first serves on it.
//!
//! Both devices score the same few SIDs after a short random context. Rounding moves a log-probability by
//! a small part of what separates one SID's from another's, and a wrong kernel by as much or more.

use std::collections::HashSet;

use recogem_catalog::Catalog;
use recogem_contract::{Flow, Precision};
use recogem_engine::{Artifacts, Device, Error, Model, Query, Ranking, Scoring, SidTree};
use recogem_version::check_memory;

/// The most SIDs that are scored, and the most events in each of the context's inputs.
const SIDS: usize = 16;
const EVENTS: usize = 24;

/// What f32 gives for a contract's probes.
pub(crate) struct Expected(Vec<Probe>);

struct Probe {
    flow: usize,
    query: Query,
    sids: SidTree,
    exact: Ranking,
}

/// The most that a step's mean error may be, as a share of its spread; see [`compare`].
fn tolerance(flow: &Flow) -> f32 {
    if flow.steps.iter().any(|step| step.precision == Precision::Fp8) { 0.75 } else { 0.3 }
}

impl Expected {
    /// Profiles that share their precision and softmax share their model's kernels, and so one probe.
    pub fn new(
        exact: &dyn Device,
        artifacts: &Artifacts,
        catalog: &Catalog,
    ) -> Result<Self, Error> {
        if let Err(why) = check_memory(exact.host_bytes(artifacts)) {
            tracing::warn!("the card is not checked against f32 for this version: {why}");
            return Ok(Self(Vec::new()));
        }
        let (model, mut kinds, mut probes) = (exact.stage(artifacts)?, HashSet::new(), Vec::new());
        let contract = &artifacts.plan.contract;
        for (number, flow) in contract.flows.iter().enumerate() {
            let precisions = Vec::from_iter(flow.steps.iter().map(|step| step.precision as u8));
            if !kinds.insert((precisions, flow.softmax as u8)) {
                continue;
            }
            let query = Query::synthetic(contract, number as u64, |_| EVENTS);
            let Some(sids) = some_sids(catalog, flow) else { continue };
            let exact = model.score(number, &[Scoring { query: &query, sids: &sids }])?.remove(0);
            probes.push(Probe { flow: number, query, sids, exact });
        }
        Ok(Self(probes))
    }

    /// Runs each probe alone and as a full batch, whose kernels differ.
    pub fn check(&self, model: &dyn Model, artifacts: &Artifacts) -> Result<(), Error> {
        let contract = &artifacts.plan.contract;
        for Probe { flow: number, query, sids, exact } in &self.0 {
            let flow = &contract.flows[*number];
            let mut worst = 0.0f32;
            for batch in [1, contract.max_batch] {
                for found in model.score(*number, &vec![Scoring { query, sids }; batch])? {
                    for step in 0..flow.steps.len() {
                        let (error, spread) = compare(exact, &found, step);
                        let most = tolerance(flow) * spread;
                        if error.is_nan() || error > most {
                            return Err(Error::Unsupported(format!(
                                "the card's answers are wrong: in step {step} of a batch of {batch}, its \
                                 log-probabilities are off by {error:.2} from f32's, and rounding explains \
                                 {most:.2} at most. Try another card or precision, and report this. \
                                 RECOGEM_CARD_CHECK=off serves it anyway"
                            )));
                        }
                        worst = worst.max(error / most);
                    }
                }
            }
            tracing::info!(
                profile = flow.name,
                "the card is within {worst:.2} of the error allowed against f32"
            );
        }
        Ok(())
    }
}

/// SIDs from all over the catalog. `None` if it has none that the flow can score.
fn some_sids(catalog: &Catalog, flow: &Flow) -> Option<SidTree> {
    let ranks = (0..catalog.available()).step_by(catalog.available().div_ceil(SIDS).max(1));
    let sids = ranks.map(|rank| catalog.sid(catalog.item_at(rank as u32)));
    let mut sids =
        Vec::from_iter(sids.filter(|sid| flow.constrain || sid.len() == catalog.levels()));
    sids.dedup();
    SidTree::new(catalog.trie(), flow, sids).filter(|sids| !sids.is_empty())
}

/// One step's mean error, and its *spread*: how far f32's log-probabilities are from their mean, or one
/// if that is more. Those that are not finite in f32 are left out.
fn compare(exact: &Ranking, found: &Ranking, step: usize) -> (f32, f32) {
    let pair = |sid| (exact.logprobs_of(sid)[step], found.logprobs_of(sid)[step]);
    let pairs = Vec::from_iter((0..exact.scores.len()).map(pair).filter(|(x, _)| x.is_finite()));
    let mean = |of: &dyn Fn(f32, f32) -> f32| {
        pairs.iter().map(|&(exact, found)| of(exact, found)).sum::<f32>()
            / pairs.len().max(1) as f32
    };
    let center = mean(&|exact, _| exact);
    (mean(&|exact, found| (found - exact).abs()), mean(&|exact, _| (exact - center).abs()).max(1.0))
}
