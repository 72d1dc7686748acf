//! The way into and out of a workspace: a batch's uploads and downloads, around its calls.
#![allow(unsafe_code, reason = "copies go to and from raw device addresses")]

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use recogem_contract::{Boost, BoostTable};
use recogem_engine::{Backpointers, Ranking};

use crate::{
    backpointers,
    inputs::Inputs,
    kernels::{
        Error, Gpu, Pinned, Ptr, Stream,
        ops::{Filter, Report, Root},
    },
    layout::Layout,
    mask_upload::MaskUpload,
    masks::Masks,
    pack::{Batch, OnCard, Search, unpack},
};

/// What a batch needs to know of its version's catalog.
pub struct Catalog {
    pub root: Root,
    pub masks: Arc<Mutex<Masks>>,
    pub boosts: BTreeMap<Boost, Arc<BoostTable>>,
}

/// A stream, and pinned memory for one batch at a time.
pub struct Lane {
    stream: Stream,
    /// The start of the arena, which outlives this.
    base: Ptr,
    input: Pinned,
    lists: Pinned,
    output: Pinned,
    backpointers: Pinned,
    pub masks: MaskUpload,
}

type Enqueue<'a> = &'a dyn Fn(&Stream) -> Result<(), Error>;

/// One batch's use of a lane: its context stage, and then any number of runs of the steps.
pub struct Exchange<'a> {
    lane: MutexGuard<'a, Lane>,
    batch: Batch<'a>,
    catalog: &'a Catalog,
    inputs: Inputs,
    /// Held only if a query has a filter: other contracts share the masks, and must not wait while
    /// this one warms.
    masks: Option<MutexGuard<'a, Masks>>,
    filters: Vec<Filter>,
    /// Enqueues the context stage. The first run takes it.
    context: Option<Enqueue<'a>>,
    /// The query that each row of the context's outputs for requests now belongs to.
    owners: Vec<usize>,
}

impl Lane {
    pub fn new(gpu: &Arc<Gpu>, layout: &Layout, base: Ptr) -> Result<Self, Error> {
        Ok(Self {
            stream: gpu.stream(true)?,
            base,
            input: Pinned::zeros(gpu, layout.input_words)?,
            lists: Pinned::zeros(gpu, layout.list_words.max(1))?,
            output: Pinned::zeros(gpu, layout.output_words)?,
            backpointers: Pinned::zeros(gpu, layout.backpointer_words)?,
            masks: MaskUpload::new(gpu, 1)?,
        })
    }

    /// Waits for the stream, and gives the backpointers of each of the first `requests`.
    fn download_backpointers(
        &mut self,
        batch: Batch,
        requests: usize,
    ) -> Result<impl Iterator<Item = Backpointers>, Error> {
        let each = backpointers::words(batch.flow);
        let words = &mut self.backpointers[..each * requests];
        // SAFETY: the arena has as much room for them as the pinned memory.
        unsafe { self.stream.download(words, self.base.offset(batch.layout.backpointers)) }?;
        Ok(words.chunks(each).map(move |words| backpointers::unpack(batch.flow, words)))
    }
}

impl<'a> Exchange<'a> {
    /// `context` enqueues the context stage for a bucket of `tokens`.
    pub fn new(
        lane: &'a Mutex<Lane>,
        batch: Batch<'a>,
        catalog: &'a Catalog,
        tokens: usize,
        context: Enqueue<'a>,
    ) -> Self {
        let filters = batch.queries.iter().any(|query| query.rules.mask.is_some());
        Self {
            lane: lane.lock(),
            batch,
            catalog,
            inputs: batch.layout.inputs(&batch.plan.contract, tokens),
            masks: filters.then(|| catalog.masks.lock()),
            filters: Vec::new(),
            context: Some(context),
            owners: Vec::from_iter(0..batch.queries.len()),
        }
    }

    /// Has `steps` enqueue the steps, and gives each search's ranking and report.
    ///
    /// The first run's searches start with one for each query, in order. A later run's are those of
    /// some of the last run's queries, in order.
    pub fn search(
        &mut self,
        searches: &[Search],
        steps: impl FnOnce(&Stream) -> Result<(), Error>,
    ) -> Result<Vec<(Ranking, Report)>, Error> {
        let Batch { plan, layout, flow, queries, .. } = self.batch;
        let (levels, each) =
            (plan.contract.levels.len(), Layout::output_words_of(&plan.contract, flow));
        // SAFETY: the download waits for the stream, and the layout has room for the largest bucket.
        let output = unsafe {
            let enqueued = self.enqueue(searches, steps);
            let Lane { stream, base, output, .. } = &mut *self.lane;
            let output = &mut output[..each * searches.len().max(1)];
            stream.download(output, base.offset(layout.output)).and(enqueued)?;
            output
        };
        let mut found =
            Vec::from_iter(searches.iter().zip(output.chunks(each)).map(|(s, words)| {
                let (report, results) = words.split_at(Report::words(flow.steps.len()));
                (
                    unpack(levels, results, s.narrowing.top_k.unwrap_or(usize::MAX)),
                    Report::read(report),
                )
            }));
        let wants_logprobs = |search: &Search| queries[search.query].rules.logprobs;
        if let Some(last) = searches.iter().rposition(wants_logprobs) {
            let paths = self.lane.download_backpointers(self.batch, last + 1)?;
            for (((ranking, _), search), paths) in found.iter_mut().zip(searches).zip(paths) {
                if wants_logprobs(search) {
                    ranking.logprobs = paths.logprobs();
                    ranking.logprobs.truncate(ranking.scores.len() * flow.steps.len());
                }
            }
        }
        Ok(found)
    }

    /// Likewise for searches whose survivors are given, and gives those with their log-probabilities.
    pub fn score(
        &mut self,
        searches: &[Search],
        steps: impl FnOnce(&Stream) -> Result<(), Error>,
    ) -> Result<Vec<Backpointers>, Error> {
        // SAFETY: as in `search`.
        let enqueued = unsafe { self.enqueue(searches, steps) };
        let filled = self.lane.download_backpointers(self.batch, searches.len())?;
        enqueued.map(|()| filled.collect())
    }

    /// # Safety
    /// The batch is checked, and the caller waits for the stream before the lane is used again.
    unsafe fn enqueue(
        &mut self,
        searches: &[Search],
        steps: impl FnOnce(&Stream) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (batch, context) = (self.batch, self.context.take());
        let boosts = batch.flow.boost.as_ref().map(|boost| &*self.catalog.boosts[boost]);
        let mut missing = Vec::new();
        if let (Some(masks), Some(_)) = (&mut self.masks, context) {
            (self.filters, missing) = masks.place(batch.queries, boosts)?;
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.upload(searches, context.is_some())?;
            context.map_or(Ok(()), |context| context(&self.lane.stream))?;
            // The card works on the contexts while the host packs the masks.
            if let Some(masks) = &mut self.masks {
                let Lane { stream, masks: way, .. } = &mut *self.lane;
                masks.upload(stream, way, missing)?;
            }
            self.follow_owners(searches)?;
        }
        steps(&self.lane.stream)
    }

    /// # Safety
    /// As for [`Exchange::enqueue`].
    unsafe fn upload(&mut self, searches: &[Search], contexts: bool) -> Result<(), Error> {
        let Lane { stream, base, input, lists, backpointers: given, masks: _, output: _ } =
            &mut *self.lane;
        let (batch, inputs) = (self.batch, &self.inputs);
        if contexts {
            batch.pack_contexts(inputs, input);
        }
        let backpointers = base.offset(batch.layout.backpointers);
        let on_card = OnCard { root: &self.catalog.root, filters: &self.filters, backpointers };
        let listed = batch.pack_searches(inputs, searches, on_card, input, lists);
        let (each, mut scored) = (backpointers::words(batch.flow), 0);
        for survivors in searches.iter().filter_map(|search| search.given) {
            backpointers::pack(batch.flow, survivors, &mut given[scored..][..each]);
            scored += each;
        }
        let copies = [
            (*base, &input[..if contexts { inputs.words } else { inputs.step_words }]),
            (base.offset(batch.layout.lists), &lists[..listed]),
            (backpointers, &given[..scored]),
        ];
        let mut copies = copies.into_iter().filter(|(_, words)| !words.is_empty());
        // SAFETY: the caller's promise.
        copies.try_for_each(|(to, words)| unsafe { stream.upload(to, words) })
    }

    /// Copies each search's row of the context's outputs for requests to where its steps read it.
    ///
    /// # Safety
    /// As for [`Exchange::enqueue`].
    unsafe fn follow_owners(&mut self, searches: &[Search]) -> Result<(), Error> {
        self.owners.resize(self.owners.len().max(searches.len()), usize::MAX);
        for (to, &Search { query, .. }) in searches.iter().enumerate() {
            if self.owners[to] == query {
                continue;
            }
            let from = self.owners.iter().position(|&owner| owner == query);
            let from = from.expect("searches are in order, so no row is overwritten early");
            for &(offset, bytes) in &self.batch.layout.request_outputs {
                let row = |row| self.lane.base.offset(offset + row * bytes);
                // SAFETY: each output has a row for each of `max_batch` requests.
                unsafe { self.lane.stream.copy(row(to), row(from), bytes) }?;
            }
            self.owners[to] = query;
        }
        Ok(())
    }
}
