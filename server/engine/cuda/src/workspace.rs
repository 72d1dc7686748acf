//! The working memory of a contract, and how it is warmed.
#![allow(unsafe_code, reason = "calls run on raw device addresses")]

use std::{
    collections::HashSet,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use recogem_contract::{Contract, Plan, Step};
use recogem_engine::{ContextCache, Query};

use crate::{
    context_cache::{Pool, Store, pool_bytes},
    emit::CallList,
    floor::Floors,
    kernels::{
        Buffer, Call, Error, Gpu, Stream,
        ops::{LiveRows, PackedMask},
    },
    lane::{Catalog, Exchange, Lane},
    mask_upload::MaskUpload,
    pack::{Batch, Search},
    schedule::{Requirements, Schedule},
};

/// A card that has run no batch for so long is not serving.
const IDLE: Duration = Duration::from_millis(100);
/// The share of a serving card's time that warming a new contract takes.
const WARMING_SHARE: f32 = 0.04;

/// When the card last ran a batch, of any contract.
#[derive(Clone, Default)]
pub struct LastBatch(Arc<Mutex<Option<Instant>>>);

impl LastBatch {
    pub fn note(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub fn is_recent(&self) -> bool {
        self.0.lock().is_some_and(|at| at.elapsed() < IDLE)
    }
}

/// How a version's workspace is readied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Warming {
    /// Another version has done that.
    Done,
    /// Each shape runs once. On a card that serves, timings would be those of its other work, and
    /// the rival kernels would take longer to compile than they could save.
    Untimed,
    /// The ways to do each call are timed too.
    Timed,
}

/// A contract's versions take turns in it.
///
/// It has one stream. Running two half batches at once, each on half of an H100, gains 3%, but needs a
/// second stream and arena.
pub struct Workspace {
    pub requirements: Arc<Requirements>,
    pub arena: Buffer,
    pub last_batch: LastBatch,
    pub lane: Mutex<Lane>,
    pub plan: Arc<Plan>,
    /// For each flow.
    pub floors: Vec<Mutex<Floors>>,
    pub contexts: Arc<Store>,
    /// The memory of `contexts`, unless it has given way to a version. A batch holds it while it runs.
    pub pool: Mutex<Option<Pool>>,
}

impl Workspace {
    pub fn new(
        staging: &Stream,
        plan: Arc<Plan>,
        requirements: Arc<Requirements>,
        last_batch: LastBatch,
        floors: Vec<Floors>,
    ) -> Result<Self, Error> {
        let arena = Buffer::zeros(staging, requirements.arena)?;
        let lane = Mutex::new(Lane::new(&staging.gpu, &requirements.layout, arena.ptr)?);
        let floors = floors.into_iter().map(Mutex::new).collect();
        let (contexts, pool) = (Arc::new(Store::new(u64::MAX)), Mutex::default());
        Ok(Self { arena, requirements, lane, last_batch, plan, floors, contexts, pool })
    }

    /// Makes room for the upload of a batch's masks.
    pub fn fit_masks(&self, gpu: &Gpu, mask: PackedMask) -> Result<(), Error> {
        let words = MaskUpload::words_for(mask, self.plan.contract.max_batch);
        if self.lane.lock().masks.words() < words {
            // Pinning and freeing take a while, so neither holds the lane.
            let mut larger = MaskUpload::new(gpu, words)?;
            std::mem::swap(&mut self.lane.lock().masks, &mut larger);
        }
        Ok(())
    }

    /// Gives the context cache its share of the card's free memory, if it has none.
    pub fn open_cache(&self, staging: &Stream, limit: Option<u64>) -> Result<(), Error> {
        let (contract, layout) = (&self.plan.contract, &self.requirements.layout);
        let wanted = layout.cached.filter(|_| limit != Some(0) && self.pool.lock().is_none());
        let Some(cached) = wanted else { return Ok(()) };
        let bytes = pool_bytes(cached, contract, limit, staging.gpu.memory()?.0);
        let pool = Pool::new(staging, contract, (layout, cached), self.arena.ptr, bytes)?;
        tracing::info!(mib = pool.size() >> 20, "reserved the context cache on the card");
        self.contexts.set_room(pool.size() as u64);
        *self.pool.lock() = Some(pool);
        Ok(())
    }

    /// Empties the context cache, and frees its memory.
    pub fn close_cache(&self) {
        let mut pool = self.pool.lock();
        self.contexts.set_room(0);
        *pool = None;
    }

    /// Runs the largest buckets whole and every other shape once, on requests as long as fit. While
    /// other versions serve, it leaves them nearly all of the card.
    ///
    /// # Safety
    /// The schedules are the contract's, made for this arena and for constants that are alive. No
    /// other model has this arena yet.
    pub unsafe fn warm(
        &self,
        catalog: &Catalog,
        schedules: &[Schedule],
        warming: Warming,
    ) -> Result<(), Error> {
        let rest = |ms: f32| {
            if self.last_batch.is_recent() {
                thread::sleep(Duration::from_secs_f32(ms / 1e3 / WARMING_SHARE));
            }
        };
        let (plan, layout, mut tried) = (&*self.plan, &self.requirements.layout, HashSet::new());
        // `live` has a header for each step after the first. With it, calls are tuned for full steps,
        // whatever the fillers' searches leave of them.
        let mut run = |stream: &Stream, list: &CallList, whole: bool, live: &[Vec<u32>]| {
            let mut headers = live.iter().zip(&layout.live_headers);
            for (calls, selects) in list.nodes() {
                let new = tried.insert(calls.iter().map(Call::shape).collect::<Vec<_>>());
                if new || selects || whole {
                    // SAFETY: the caller's promise; see `CallList::nodes` for the calls left out.
                    let try_out = |i: usize| unsafe {
                        // cuBLASLt's first candidate is too often slow to go without.
                        if warming == Warming::Timed || matches!(calls[i], Call::Blas(_)) {
                            stream.tune(&calls[i], &rest)?;
                        }
                        stream.time(1, |_| stream.enqueue(&calls[i..=i])).map(|ms| rest(ms[0]))
                    };
                    (0..calls.len()).try_for_each(try_out)?;
                }
                if let Some((header, &at)) = selects.then(|| headers.next()).flatten() {
                    // SAFETY: the header is for this list's bucket, and outlives the search.
                    unsafe { stream.upload(self.arena.ptr.offset(at), header) }?;
                }
            }
            Ok(())
        };
        let contract = &plan.contract;
        let longest = filler(contract, usize::MAX);
        let shorter: Vec<_> =
            layout.tokens.iter().map(|&tokens| filler(contract, tokens)).collect();
        for (flow, Schedule { context, steps }) in contract.flows.iter().zip(schedules) {
            let mut try_out = |list, whole, tokens: usize, query, count, live: &[Vec<u32>]| {
                let queries = &vec![query; count][..];
                let batch = Batch { plan, layout, flow, queries, cached: &[] };
                let searches =
                    Vec::from_iter((0..count).map(|query| Search { query, ..Search::default() }));
                let mut exchange = Exchange::new(&self.lane, batch, catalog, tokens, &|_| Ok(()));
                exchange.search(&searches, |stream| run(stream, list, whole, live)).map(drop)
            };
            let most = contract.max_batch * contract.max_context();
            for ((list, &tokens), query) in context.iter().zip(&layout.tokens).zip(&shorter).rev() {
                let count = tokens / contract.token_count(|input| query.inputs[input].len).max(1);
                try_out(list, tokens == most, tokens, query, count.min(contract.max_batch), &[])?;
            }
            for (nth, (list, size)) in steps.iter().zip(layout.sizes(flow)).rev().enumerate() {
                let full =
                    |step: &Step| LiveRows::full_header(size.requests, step.rows.min(size.width));
                let live = Vec::from_iter(flow.steps[1..].iter().map(full).map(Vec::from_iter));
                try_out(list, nth == 0, most, &longest, size.requests, &live)?;
            }
        }
        Ok(())
    }
}

/// A query of up to `tokens` tokens over all its inputs, unless the contract allows none so short.
fn filler(contract: &Contract, tokens: usize) -> Query {
    let shortest = contract.token_count(|input| contract.inputs[input].min_len);
    let (mut spare, mut index) = (tokens.saturating_sub(shortest), 0);
    Query::synthetic(contract, 0, |input| {
        let each = contract.tokens_per_event(index);
        let more = (spare / each.max(1)).min(input.max_len - input.min_len);
        (spare, index) = (spare - more * each, index + 1);
        input.min_len + more
    })
}
