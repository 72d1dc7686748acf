//! A staged version, and how it runs a batch.
#![allow(unsafe_code, reason = "calls run on raw device addresses")]

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use recogem_contract::Plan;
use recogem_engine::{
    Backpointers, ContextCache, ContextUsage, Error, Model, Query, Ranking, Scoring,
    benchmark::{BenchModel, Timing},
};

use crate::{
    constant::Constant,
    context_cache::{Contexts, Reuse},
    emit::{Addresses, CallList, Class},
    error::failure,
    floor::NOTED,
    kernels::{self, Buffer, Call, Gpu, Graph, Stream, Target, ops::Report},
    lane::{Catalog, Exchange},
    pack::{Batch, Search},
    schedule::{Lowering, Schedule},
    workspace::{Warming, Workspace},
};

pub struct Staged {
    pub plan: Arc<Plan>,
    pub target: Target,
    pub workspace: Arc<Workspace>,
    pub constants: HashMap<Constant, Arc<Buffer>>,
    pub catalog: Catalog,
    pub compiled: usize,
    /// Empty until [`Staged::capture`].
    pub graphs: Mutex<Vec<Schedule<Graph>>>,
    pub contexts: Arc<Contexts>,
    /// The device's count.
    pub context_tokens: Arc<Mutex<ContextUsage>>,
    /// How many rows its steps have run.
    pub rows: AtomicU64,
}

impl Staged {
    /// Warms the workspace, and captures the graphs.
    pub fn capture(&self, gpu: &Arc<Gpu>, warming: Warming) -> Result<(), kernels::Error> {
        let schedules = self.lower(|lowering| lowering.schedules());
        if warming != Warming::Done {
            // SAFETY: `self` holds the arena and the constants, and is the first to.
            unsafe { self.workspace.warm(&self.catalog, &schedules, warming) }?;
        }
        // Not the staging stream: a model dropped meanwhile frees its memory on that one.
        let stream = gpu.stream(false)?;
        let capture = |lists: Vec<CallList>| {
            lists.iter().map(|list| stream.capture(&list.calls)).collect::<Result<_, _>>()
        };
        for Schedule { context, steps } in schedules {
            let graphs = Schedule { context: capture(context)?, steps: capture(steps)? };
            self.graphs.lock().push(graphs);
        }
        stream.wait()
    }

    /// Makes calls for this version's addresses.
    fn lower<T>(&self, make: impl FnOnce(Lowering) -> T) -> T {
        let Workspace { requirements, arena, .. } = &*self.workspace;
        let constant = &|constant| self.constants[&constant].ptr;
        let at = Addresses { layout: &requirements.layout, arena: arena.ptr, constant };
        make(Lowering { plan: &self.plan, program: &requirements.program, target: self.target, at })
    }

    /// Checks a batch.
    fn batch<'a>(&'a self, flow: usize, queries: &'a [&Query]) -> Result<Batch<'a>, Error> {
        let (plan, layout) = (&*self.plan, &self.workspace.requirements.layout);
        let flow = Query::check_batch(&plan.contract, flow, self.catalog.root.items, queries)?;
        Ok(Batch { plan, layout, flow, queries, cached: &[] })
    }

    /// Lets `runs` run the steps of the flow of this `number` on a batch, whose contexts come from the
    /// cache as far as it has them.
    fn exchange<T>(
        &self,
        number: usize,
        batch: Batch,
        runs: impl FnOnce(&mut Exchange) -> Result<T, kernels::Error>,
    ) -> Result<T, Error> {
        let (mut pool, store) = (self.workspace.pool.lock(), &self.workspace.contexts);
        let reuse = pool.as_mut().map_or_else(Reuse::default, |pool| {
            let (before, reuse, after) =
                (store.usage(), pool.look_up(&self.contexts, batch), store.usage());
            let mut all = self.context_tokens.lock();
            all.tokens += after.tokens - before.tokens;
            all.reused += after.reused - before.reused;
            reuse
        });
        let batch = Batch { cached: &reuse.tokens, ..batch };
        let (tokens, bucket) = (batch.computed_tokens(), batch.context_bucket());
        let is_cached = tokens == 0 && !reuse.tokens.is_empty() && !reuse.tokens.contains(&0);
        // SAFETY: `self` holds the arena and the constants, `batch` checked the queries' IDs, and
        // `reuse` holds its slots.
        let context = |stream: &Stream| unsafe {
            stream.enqueue(&reuse.before)?;
            if !is_cached {
                stream.replay(&self.graphs.lock()[number].context[bucket])?;
            }
            stream.enqueue(&reuse.after)
        };
        let (lane, tokens) = (&self.workspace.lane, batch.layout.tokens[bucket]);
        let done = runs(&mut Exchange::new(lane, batch, &self.catalog, tokens, &context));
        self.workspace.last_batch.note();
        let done = done.map_err(failure)?;
        if let Some(pool) = &*pool {
            pool.finish(&self.contexts, reuse);
        }
        Ok(done)
    }

    fn replay_steps(
        &self,
        stream: &Stream,
        flow: usize,
        bucket: usize,
    ) -> Result<(), kernels::Error> {
        // SAFETY: `self` holds the arena and the constants, and the gate checked the catalog's IDs.
        // Selection checks each given survivor against its parent.
        unsafe { stream.replay(&self.graphs.lock()[flow].steps[bucket]) }
    }

    /// Scores queries that have `max_batch` pieces at most between them, or else one query. A piece
    /// comes with its query's number, and the first pieces are each query's first, in order.
    fn score_together(
        &self,
        flow: usize,
        scorings: &[Scoring],
        pieces: Vec<(usize, Backpointers)>,
    ) -> Result<Vec<Ranking>, Error> {
        let queries = Vec::from_iter(scorings.iter().map(|scoring| scoring.query));
        let (batch, contract) = (self.batch(flow, &queries)?, &self.plan.contract);
        let searches = pieces.iter().map(|(query, survivors)| Search {
            query: *query,
            given: Some(survivors),
            ..Search::default()
        });
        let (searches, mut filled) = (Vec::from_iter(searches), Vec::new());
        self.exchange(flow, batch, |exchange| {
            searches.chunks(contract.max_batch).try_for_each(|searches| {
                let steps =
                    |stream: &_| self.replay_steps(stream, flow, batch.steps_bucket(searches));
                exchange.score(searches, steps).map(|scored| filled.extend(scored))
            })
        })?;
        let rows = filled.iter().flat_map(|piece| piece.0.iter().rev().skip(1)).map(Vec::len);
        self.rows.fetch_add((filled.len() + rows.sum::<usize>()) as u64, Relaxed);
        let ranking = |(query, scoring): (usize, &Scoring)| {
            let own = searches.iter().zip(&filled).filter(|(search, _)| search.query == query);
            scoring.ranking(contract, batch.flow, own.map(|(_, piece)| piece))
        };
        Ok(scorings.iter().enumerate().map(ranking).collect())
    }

    /// Each query's first pass.
    fn first_pass(&self, flow: usize, batch: Batch) -> Vec<Search<'static>> {
        let levels = self.plan.contract.levels.len();
        let planned = self.workspace.floors[flow].lock().plan(batch.flow, levels, batch.queries);
        let search = |(query, narrowing)| Search { query, narrowing, given: None };
        planned.into_iter().enumerate().map(search).collect()
    }
}

impl Model for Staged {
    fn search(&self, flow: usize, queries: &[&Query]) -> Result<Vec<Ranking>, Error> {
        self.search_and(flow, queries, &|| ())
    }

    fn search_and(
        &self,
        flow: usize,
        queries: &[&Query],
        meanwhile: &dyn Fn(),
    ) -> Result<Vec<Ranking>, Error> {
        let batch = self.batch(flow, queries)?;
        let (mut searches, mut rankings) =
            (self.first_pass(flow, batch), vec![Ranking::default(); queries.len()]);
        let mut first_reports: Vec<Option<Report>> = vec![None; queries.len().min(NOTED)];
        let (mut meanwhile, mut rows) = (Some(meanwhile), 0);
        self.exchange(flow, batch, |exchange| {
            while !searches.is_empty() {
                let steps = |stream: &_| {
                    self.replay_steps(stream, flow, batch.steps_bucket(&searches))?;
                    meanwhile.take().inspect(|work| work());
                    Ok(())
                };
                let (found, mut again) = (exchange.search(&searches, steps)?, Vec::new());
                for (Search { query, narrowing, .. }, (ranking, report)) in
                    searches.drain(..).zip(found)
                {
                    rows += 1 + report.steps.iter().map(|step| u64::from(step.ran)).sum::<u64>();
                    rankings[query] = ranking;
                    let Some(top_k) = narrowing.top_k else { continue };
                    let first = first_reports
                        .get_mut(query)
                        .map(|first| first.get_or_insert_with(|| report.clone()));
                    match (narrowing.next(&report), first) {
                        (Some(narrowing), _) => {
                            again.push(Search { query, narrowing, given: None })
                        }
                        (None, Some(first)) => {
                            self.workspace.floors[flow].lock().note(top_k, first, &report)
                        }
                        (None, None) => {}
                    }
                }
                searches = again;
            }
            Ok(())
        })?;
        self.rows.fetch_add(rows, Relaxed);
        Ok(rankings)
    }

    fn score(&self, number: usize, mut batch: &[Scoring]) -> Result<Vec<Ranking>, Error> {
        let contract = &self.plan.contract;
        let flow = Scoring::check_batch(contract, number, self.catalog.root.items, batch)?;
        let cut = |scoring: &Scoring| scoring.sids.pieces(|step| flow.steps[step].survivors);
        let (mut cuts, mut rankings) = (batch.iter().map(cut).peekable(), Vec::new());
        while !batch.is_empty() {
            let (mut firsts, mut others) = (Vec::new(), Vec::new());
            while let Some(next) = cuts.next_if(|next| {
                firsts.is_empty() || firsts.len() + others.len() + next.len() <= contract.max_batch
            }) {
                let query = firsts.len();
                let mut pieces = next.into_iter().map(|survivors| (query, survivors));
                firsts.extend(pieces.next());
                others.extend(pieces);
            }
            let group = batch.split_off(..firsts.len()).expect("each has its pieces");
            firsts.append(&mut others);
            rankings.extend(self.score_together(number, group, firsts)?);
        }
        Ok(rankings)
    }

    fn compiled(&self) -> usize {
        self.compiled
    }
}

impl BenchModel for Staged {
    fn rows(&self) -> Option<u64> {
        Some(self.rows.load(Relaxed))
    }

    fn time_kernels(&self, number: usize, queries: &[&Query]) -> Result<Vec<Timing>, Error> {
        let batch @ Batch { flow, layout, .. } = self.batch(number, queries)?;
        let searches = self.first_pass(number, batch);
        let (tokens, bucket) =
            (layout.tokens[batch.context_bucket()], batch.steps_bucket(&searches));
        let lists = self.lower(|lowering| {
            let mut lists = lowering.context(flow, &[tokens]);
            lists.push(lowering.steps(flow, layout.sizes(flow)[bucket]));
            lists
        });
        let calls: Vec<_> =
            lists.iter().flat_map(|list| list.calls.iter().zip(&list.labels)).collect();
        let (mut times, mut settled) = (Vec::new(), Vec::new());
        let work = |stream: &Stream| {
            settled = calls.iter().map(|(call, _)| stream.gpu.settle(call)).collect();
            // A whole batch first keeps the card busy while the host gets ahead of it.
            self.replay_steps(stream, number, bucket)?;
            // SAFETY: as in `exchange` and `replay_steps`.
            times = stream.time(calls.len(), |i| unsafe { stream.enqueue(&settled[i..=i]) })?;
            Ok(())
        };
        self.exchange(number, batch, |exchange| exchange.search(&searches, work))?;
        let timing = |((call, &(step, class)), ms): ((Call, _), _)| Timing {
            step,
            class: Class::name(class),
            kernel: call.to_string(),
            ms,
            flops: call.work().flops,
            fp8: call.work().fp8,
            bytes: call.work().bytes,
        };
        let labels = calls.iter().map(|&(_, label)| label);
        Ok(settled.into_iter().zip(labels).zip(times).map(timing).collect())
    }
}
