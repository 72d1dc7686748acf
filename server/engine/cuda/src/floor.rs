//! Skips the beams that cannot reach a request's `top_k`, while that pays.
//!
//! Where keys only fall from step to step, a beam below the `top_k`-th result's key cannot matter. So a
//! search runs only each step's best rows, as many as recent requests needed. If no beam that it left
//! out reaches its own last result, its results are the plain search's. Otherwise it runs again, with
//! every beam above a *floor* a little below that result, and if that finds too few, with all beams.
//!
//! Unlike the CPU's, later passes share no rows with the first: few requests take one, and their
//! launches cost more than their rows.

use std::{
    collections::{HashMap, VecDeque},
    iter::repeat_n,
};

use recogem_contract::Flow;
use recogem_engine::Query;
use smallvec::SmallVec;

use crate::kernels::ops::Report;

/// How many requests' needs are remembered, and after how many new ones the choices are made again.
const SAMPLES: usize = 256;
const REFRESH: usize = 128;
/// So many of a batch's requests are remembered at most, since the card waits meanwhile.
pub const NOTED: usize = 32;
/// For each choice of widths, the share of recent requests that each step's would have served.
const SHARES: [f32; 5] = [0.5, 0.75, 0.9, 0.97, 1.0];
/// Another bucket rounds differently, so a floor is this far below the key that it is taken from.
const SLACK: f32 = 0.25;
/// A batch is narrowed only if that should save this share of its time.
const LEAST_GAIN: f32 = 0.05;

type Widths = SmallVec<[u32; 4]>;

/// What one pass leaves out of a request's search. The default leaves out nothing.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Narrowing {
    /// Only so many results count, and the card reports what they need.
    pub top_k: Option<usize>,
    /// These two are as in [`crate::kernels::ops::Rules`].
    pub floor: Option<f32>,
    pub widths: Widths,
}

impl Narrowing {
    /// What the request must run next, unless this pass has found the plain search's results.
    pub fn next(&self, report: &Report) -> Option<Self> {
        let whole = Self { top_k: self.top_k, ..Self::default() };
        match self.floor {
            Some(floor) => (report.floor < floor).then_some(whole),
            None if report.steps.iter().all(|step| step.needed <= step.ran) => None,
            None => Some(Self { floor: Some(report.floor - SLACK), ..whole }),
        }
    }
}

/// What a flow's requests have needed.
pub struct Floors {
    /// The fixed cost of one more pass over the steps, as a number of rows. `None` is for tests: every
    /// search is then narrowed, to widths that half of them outgrow.
    pass_rows: Option<f32>,
    /// By the logarithm of `top_k`.
    classes: HashMap<u32, Class>,
}

/// The recent requests with a similar `top_k`.
#[derive(Default)]
struct Class {
    samples: VecDeque<Sample>,
    seen: usize,
    /// One for each of [`SHARES`].
    choices: Vec<Choice>,
}

/// For each step after the first: the rows of the plain search, and those that mattered. Like all
/// rows in a class, they are counted per result.
struct Sample {
    wanted: SmallVec<[f32; 4]>,
    needed: SmallVec<[f32; 4]>,
}

/// A limit on each step's rows, and what it would have done for a class's samples.
struct Choice {
    widths: Vec<f32>,
    /// The mean rows of a plain search, and what these widths save of them.
    plain: f32,
    saved: f32,
    /// The chance of another pass.
    misses: f32,
}

impl Floors {
    pub fn new(pass_rows: Option<f32>) -> Self {
        Self { pass_rows, classes: HashMap::new() }
    }

    /// Each query's first pass.
    pub fn plan(&self, flow: &Flow, levels: usize, queries: &[&Query]) -> Vec<Narrowing> {
        let (allowed, widest) = (flow.steps.len() > 1 && flow.has_floor(), flow.widest());
        let top_k = |q: &&Query| q.rules.top_k.filter(|&k| allowed && k < q.beam.min(widest));
        let top_ks = Vec::from_iter(queries.iter().map(top_k));
        let choice = |top_k: usize, share: usize| {
            let choice = self.classes.get(&top_k.ilog2())?.choices.get(share)?;
            (choice.saved > 0.0 || self.pass_rows.is_none()).then_some(choice)
        };
        // Most requests of a batch want as many results.
        let runs = Vec::from_iter(top_ks.chunk_by(PartialEq::eq).map(|run| (run[0], run.len())));
        let gain = |share: usize, pass_rows: f32| {
            let (mut plain, mut saved, mut serves_all) = (pass_rows, 0.0, 1.0);
            for (top_k, count) in runs.iter().filter_map(|&(top_k, count)| Some((top_k?, count))) {
                let Some(choice) = choice(top_k, share) else { continue };
                plain += choice.plain * (top_k * count) as f32;
                saved += choice.saved * (top_k * count) as f32;
                serves_all *= (1.0 - choice.misses).powi(count as i32);
            }
            saved - (1.0 - serves_all) * pass_rows - LEAST_GAIN * plain
        };
        let share = self.pass_rows.map_or(Some(0), |pass_rows| {
            let gains = (0..SHARES.len()).map(|share| (gain(share, pass_rows), share));
            let best = gains.max_by(|a, b| a.0.total_cmp(&b.0));
            best.filter(|&(gain, _)| gain > 0.0).map(|(_, share)| share)
        });
        let first_passes = |&(top_k, count): &(Option<usize>, usize)| {
            let widths = top_k.zip(share).and_then(|(top_k, share)| {
                let widths = choice(top_k, share)?.widths.iter();
                Some(by_level(widths.map(|width| (width * top_k as f32).round() as u32), levels))
            });
            repeat_n(Narrowing { top_k, floor: None, widths: widths.unwrap_or_default() }, count)
        };
        runs.iter().flat_map(first_passes).collect()
    }

    /// Learns from the reports of a request's first pass and of its last, which may be the same.
    pub fn note(&mut self, top_k: usize, first: &Report, last: &Report) {
        let class = self.classes.entry(top_k.ilog2()).or_default();
        let per_result = |rows: u32| rows as f32 / top_k as f32;
        let steps = || first.steps.iter().zip(&last.steps);
        class.samples.truncate(SAMPLES - 1);
        class.samples.push_front(Sample {
            wanted: steps().map(|(a, b)| per_result(a.wanted.max(b.wanted))).collect(),
            needed: steps().map(|(_, last)| per_result(last.needed)).collect(),
        });
        class.seen += 1;
        if class.seen.is_power_of_two() || class.seen.is_multiple_of(REFRESH) {
            class.choices = SHARES.iter().map(|&share| Choice::of(&class.samples, share)).collect();
        }
    }
}

/// The steps after a SID's last level share one width.
fn by_level(widths: impl Iterator<Item = u32>, levels: usize) -> Widths {
    let mut merged = Widths::from_elem(1, levels);
    for (step, width) in widths.enumerate() {
        let own = &mut merged[step.min(levels - 1)];
        *own = width.max(*own);
    }
    merged
}

impl Choice {
    fn of(samples: &VecDeque<Sample>, share: f32) -> Self {
        let width = |step: usize| {
            let mut needed = Vec::from_iter(samples.iter().map(|sample| sample.needed[step]));
            let at = (share * (needed.len() - 1) as f32).ceil() as usize;
            *needed.select_nth_unstable_by(at, f32::total_cmp).1
        };
        let widths = Vec::from_iter((0..samples[0].needed.len()).map(width));
        // One miss is counted before any is seen, since few samples make widths look safer than they are.
        let (mut plain, mut rows, mut misses) = (0.0, 0.0, 1.0);
        for Sample { wanted, needed } in samples {
            plain += wanted.iter().sum::<f32>();
            rows += wanted.iter().zip(&widths).map(|(rows, width)| rows.min(*width)).sum::<f32>();
            if needed.iter().zip(&widths).any(|(rows, width)| rows > width) {
                rows += needed.iter().sum::<f32>();
                misses += 1.0;
            }
        }
        let count = samples.len() as f32;
        let (plain, saved) = (plain / count, (plain - rows) / count);
        Self { widths, plain, saved, misses: misses / (count + 1.0) }
    }
}

#[cfg(test)]
mod tests {
    use recogem_engine::Rules;
    use recogem_engine_stages::testing::{self, lazy};
    use serde_json::json;
    use smallvec::smallvec;

    use super::*;
    use crate::kernels::ops::StepReport;

    fn report(floor: f32, ran: u32, needed: u32) -> Report {
        Report { floor, steps: smallvec![StepReport { ran, wanted: 60, needed }; 2] }
    }

    #[test]
    fn a_search_runs_again_until_nothing_that_it_left_out_can_matter() {
        let first = Narrowing { top_k: Some(5), floor: None, widths: smallvec![9; 3] };
        assert_eq!(first.next(&report(-3.0, 9, 9)), None);
        let second = first.next(&report(-3.0, 9, 10)).unwrap();
        assert_eq!(second, Narrowing { floor: Some(-3.25), widths: smallvec![], ..first });
        assert_eq!(second.next(&report(-3.1, 60, 12)), None);
        let third = second.next(&report(f32::NEG_INFINITY, 60, 12)).unwrap();
        assert_eq!((third.floor, third.next(&report(-4.0, 60, 30))), (None, None));
    }

    #[test]
    fn a_batch_is_narrowed_only_while_the_traffic_makes_that_pay() {
        let widths = |floors: &Floors, policy: &str, top_k| {
            let plan = testing::plan(lazy(json!({})), policy);
            let rules = Rules { top_k: Some(top_k), ..Rules::default() };
            let query = Query { rules, ..Query::synthetic(&plan.contract, 0, |_| 1) };
            floors.plan(&plan.contract.flows[0], 3, &[&query; 8]).remove(0).widths.to_vec()
        };
        let see = |floors: &mut Floors, needed: &dyn Fn(u32) -> u32| {
            let reports = (0..SAMPLES as u32).map(|i| report(-1.0, 60, needed(i)));
            reports.for_each(|report| floors.note(5, &report, &report));
        };
        let mut floors = Floors::new(Some(100.0));
        assert!(widths(&floors, "beam: 60", 5).is_empty());
        // A second pass for one request in 64 costs less than 50 rows more for each.
        see(&mut floors, &|i| if i % 64 == 0 { 60 } else { 10 });
        assert_eq!(widths(&floors, "beam: 60", 5), [10, 10, 1]);
        assert!(widths(&floors, "{beam: 60, top_p: 0.9}", 5).is_empty());
        assert!(widths(&floors, "beam: 60", 20).is_empty());
        let costly_passes = Floors { pass_rows: Some(1e5), classes: floors.classes };
        assert!(widths(&costly_passes, "beam: 60", 5).is_empty());
        floors = Floors { pass_rows: Some(100.0), ..costly_passes };
        see(&mut floors, &|_| 59);
        assert!(widths(&floors, "beam: 60", 5).is_empty());
    }
}
