//! A model that is ready to be timed.

use std::{
    collections::HashSet,
    iter::repeat,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use recogem_contract::{Flow, Plan};
use recogem_engine::{
    Artifacts, Query, Rules,
    benchmark::{BatchSize, BenchDevice, BenchModel},
};

use crate::{Measured, Requests, Share, floor::Floor, requests::Batch};

/// Batches that take turns, so that no cache holds the next one's context.
const TURNS: usize = 4;

/// What to time: every batch size at every context length, or with every file of requests.
#[derive(Debug, Clone, Default)]
pub struct Sweep {
    /// If empty, powers of two up to the policy's `max_batch`.
    pub batches: Vec<usize>,
    /// Caps on the length of each sequence. If empty, all are as long as the model reads.
    pub contexts: Vec<usize>,
    /// One of the policy's, instead of the default.
    pub profile: Option<String>,
    /// If there are any, they take the place of random contexts.
    pub requests: Vec<Requests>,
}

pub struct Staged {
    plan: Arc<Plan>,
    model: Box<dyn BenchModel>,
    points: Vec<Point>,
}

/// Batches of one size, which take turns.
struct Point {
    flow: usize,
    /// The name of their file, unless they are random.
    requests: Option<String>,
    turns: Vec<Batch>,
}

impl Staged {
    pub fn new(device: &dyn BenchDevice, artifacts: &Artifacts, sweep: &Sweep) -> Result<Self> {
        let contract = &artifacts.plan.contract;
        let (most, flows) = (contract.max_batch, &contract.flows);
        let flow = sweep.profile.as_ref().map_or(Ok(0), |name| {
            contract.flow(name).with_context(|| {
                let names = Vec::from_iter(flows.iter().map(|flow| &flow.name));
                format!("no profile is named {name:?}; there are {names:?}")
            })
        })?;
        let powers = (0..).map(|power| 1 << power).take_while(|&size| size < most).chain([most]);
        let batches =
            if sweep.batches.is_empty() { powers.collect() } else { sweep.batches.clone() };
        ensure!(
            batches.iter().all(|batch| (1..=most).contains(batch)),
            "a batch must be from 1 to the policy's `max_batch`, {most}"
        );
        let contexts = if sweep.contexts.is_empty() { &[usize::MAX] } else { &sweep.contexts[..] };
        ensure!(!contexts.contains(&0), "a context must have at least one event");

        let mut rng = SmallRng::seed_from_u64(0);
        let mut random = |(&context, &batch): (&usize, &usize)| {
            let mut query = |_| Query {
                beam: flows[flow].widest(),
                rules: Rules { seed: rng.random(), ..Rules::default() },
                ..Query::synthetic(contract, rng.random(), |_| context)
            };
            let turn =
                |_| Batch { queries: (0..batch).map(&mut query).collect(), sids: Vec::new() };
            Point { flow, requests: None, turns: (0..TURNS).map(turn).collect() }
        };
        let real = |(file, &batch): (&Requests, &usize)| Point {
            flow: file.flow,
            requests: Some(file.name.clone()),
            turns: file.batches(batch),
        };
        let points: Vec<_> = match &sweep.requests[..] {
            [] => contexts.iter().flat_map(|c| repeat(c).zip(&batches)).map(&mut random).collect(),
            files => files.iter().flat_map(|file| repeat(file).zip(&batches)).map(real).collect(),
        };
        let turns = points.iter().flat_map(|point| &point.turns);
        let sizes = turns.flat_map(|turn| turn.sizes(contract, !sweep.requests.is_empty()));
        let sizes = HashSet::<BatchSize>::from_iter(sizes);
        let model = device.stage_for(artifacts, &Vec::from_iter(sizes))?;
        Ok(Self { plan: artifacts.plan.clone(), model, points })
    }

    /// Times each point for `duration`, after as long again for the card to reach its sustained
    /// clock. With `kernels`, it then times each kernel.
    pub fn sweep(
        &self,
        duration: Duration,
        kernels: bool,
    ) -> impl Iterator<Item = Result<Measured>> {
        self.points.iter().map(move |point| self.measure(point, duration, kernels))
    }

    pub(crate) fn flow(&self, flow: usize) -> &Flow {
        &self.plan.contract.flows[flow]
    }

    /// One of the batches of the sweep's first point.
    pub(crate) fn batch(&self, turn: usize) -> &[Query] {
        &self.points[0].turns[turn % TURNS].queries
    }

    pub(crate) fn kernels(&self, flow: usize, batch: &[Query]) -> Result<Vec<Share>> {
        Ok(Share::of(self.model.time_kernels(flow, &Vec::from_iter(batch))?))
    }

    fn measure(&self, point: &Point, duration: Duration, kernels: bool) -> Result<Measured> {
        let (&Point { flow, ref requests, ref turns }, contract) = (point, &self.plan.contract);
        let mut batches = turns.iter().cycle();
        let mut run = || {
            let (began, mut times) = (Instant::now(), Vec::new());
            while times.is_empty() || began.elapsed() < duration {
                let (batch, started) = (batches.next().expect("it cycles"), Instant::now());
                let rankings = batch.run(&*self.model, flow)?;
                times.push(started.elapsed().as_secs_f64() * 1e3);
                ensure!(rankings.iter().any(|one| !one.scores.is_empty()), "a batch had no result");
            }
            anyhow::Ok(times)
        };
        run()?;
        let before = self.model.rows();
        let mut times = run()?;
        let rows = self.model.rows().zip(before).map(|(after, before)| (after - before) as f64);
        let (first, batch) = (&turns[0].queries, turns[0].queries.len());
        let lens = Vec::from_iter(first[0].inputs.iter().map(|events| events.len));
        let floor =
            requests.is_none().then(|| Floor::of(&self.plan, self.flow(flow), batch, &lens));
        let mean_ms = times.iter().sum::<f64>() / times.len() as f64;
        let tokens = turns.iter().map(|turn| turn.tokens(contract)).sum::<usize>();
        let kernels = kernels && turns[0].sids.is_empty();
        Ok(Measured {
            requests: requests.clone(),
            batch,
            context: tokens / (turns.len() * batch),
            rows: rows.map(|rows| rows / (times.len() * batch) as f64),
            p50_ms: quantile(&mut times, 0.5),
            p99_ms: quantile(&mut times, 0.99),
            qps: 1e3 * batch as f64 / mean_ms,
            tflops: floor.as_ref().map(|floor| floor.flops / mean_ms / 1e9),
            floor_ms: floor.map(|floor| floor.ms),
            kernels: if kernels { self.kernels(flow, first)? } else { Vec::new() },
        })
    }

    /// The milliseconds of one batch, and the length of its shortest ranking.
    pub(crate) fn time(&self, flow: usize, batch: &[Query]) -> Result<(f64, usize)> {
        let (queries, started) = (Vec::from_iter(batch), Instant::now());
        let rankings = self.model.search(flow, &queries)?;
        let ms = started.elapsed().as_secs_f64() * 1e3;
        let shortest = rankings.iter().map(|ranking| ranking.scores.len()).min().unwrap_or(0);
        ensure!(shortest > 0, "a query had no result");
        Ok((ms, shortest))
    }
}

pub(crate) fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() as f64 * share).ceil() as usize).max(1) - 1]
}
