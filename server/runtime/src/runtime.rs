//! A request's way through the server.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Instant,
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use recogem_api::v1::{
    LookupRequest, LookupResponse, Outcome, RecommendManyRequest, RecommendManyResponse,
    RecommendRequest, RecommendResponse, VersionResponse, outcome::Kind,
};
use recogem_engine::Device;

use crate::{
    epoch::Epochs,
    error::{Error, require},
    items::Wanted,
    limits::MAX_MANY,
    live::{Live, Route},
    look_up::look_up,
    memory::{self, AnswerMemory, Unlimited},
    metrics::Metrics,
    profile::{Choice, Fallback},
    queue::Queue,
    rank::{Ranked, rank},
    registry::Registry,
    served::{Names, ServedEpoch},
    staged::Staged,
    timeouts::Timeouts,
    tracks::{Answered, Track},
    traffic::Traffic,
};

/// One device, the versions staged on it, and the queue in front of it. It starts with no version.
#[derive(Clone)]
pub struct Runtime(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub device: Arc<dyn Device>,
    pub queue: Queue,
    pub live: Live,
    pub epochs: Epochs,
    fallback: Mutex<Fallback>,
    pub registry: Registry,
    pub metrics: Arc<Metrics>,
    /// Kept only once an operator may ask for it.
    pub traffic: OnceLock<Traffic>,
}

impl Runtime {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self::with_timeouts(device, Timeouts::default())
    }

    pub fn with_timeouts(device: Arc<dyn Device>, timeouts: Timeouts) -> Self {
        let metrics = Arc::new(Metrics::new());
        let queue = Queue::start(device.clone(), timeouts, metrics.clone());
        let (live, epochs, fallback, registry, traffic) = Default::default();
        Self(Arc::new(Inner { device, queue, live, epochs, fallback, registry, metrics, traffic }))
    }

    /// Makes the epochs of [`Runtime::activate`] continue after the one in `file`, and saves them.
    pub fn keep_epochs_in(&self, file: PathBuf) -> io::Result<()> {
        self.0.epochs.keep_in(file)
    }

    /// Dropping the future withdraws the request, unless its batch has started.
    pub async fn recommend(&self, request: RecommendRequest) -> Result<RecommendResponse, Error> {
        self.recommend_within(request, &Unlimited).await
    }

    /// As [`Runtime::recommend`], with the answer reserved from `memory`.
    pub async fn recommend_within(
        &self,
        request: RecommendRequest,
        memory: &impl AnswerMemory,
    ) -> Result<RecommendResponse, Error> {
        let epoch = self.admit(request.min_epoch).await?;
        self.check_capacity()?;
        self.recommend_on(epoch, request, memory).await
    }

    pub async fn recommend_many(
        &self,
        many: RecommendManyRequest,
        memory: &impl AnswerMemory,
    ) -> Result<RecommendManyResponse, Error> {
        require!(many.requests.len() <= MAX_MANY, "`requests` is past the limit of {MAX_MANY}");
        self.check_capacity()?;
        let outcomes = stream::iter(many.requests).map(|request| async {
            let answer = async {
                self.recommend_on(self.admit(request.min_epoch).await?, request, memory).await
            }
            .await;
            Outcome { kind: Some(answer.map_or_else(|e| Kind::Refusal(e.into()), Kind::Response)) }
        });
        Ok(RecommendManyResponse { results: outcomes.buffered(self.window()).collect().await })
    }

    /// Refuses a call if the queue is full. Check once for a call, however many requests it holds.
    pub fn check_capacity(&self) -> Result<(), Error> {
        self.peek_capacity().map_err(|error| self.refuse(error))
    }

    /// As [`Runtime::check_capacity`], for a caller that passes the error to [`Runtime::refuse`].
    pub fn peek_capacity(&self) -> Result<(), Error> {
        self.0.queue.check_capacity()
    }

    /// The epoch for a new call. If it is before `min_epoch`, this waits briefly for the next.
    pub async fn admit(&self, min_epoch: u64) -> Result<ServedEpoch, Error> {
        self.0.live.admit(min_epoch).await.map(ServedEpoch).map_err(|error| self.refuse(error))
    }

    /// Answers one request of a call that has been admitted and has passed the check of capacity.
    pub async fn recommend_on(
        &self,
        epoch: ServedEpoch,
        request: RecommendRequest,
        memory: &impl AnswerMemory,
    ) -> Result<RecommendResponse, Error> {
        self.track(epoch, request, false, memory).await
    }

    /// As [`Runtime::recommend_on`], but `top_k` counts SIDs, and each comes with its items.
    pub async fn recommend_sids_on(
        &self,
        epoch: ServedEpoch,
        request: RecommendRequest,
        memory: &impl AnswerMemory,
    ) -> Result<RecommendResponse, Error> {
        self.track(epoch, request, true, memory).await
    }

    /// Answers on the user's track, and notes the outcome in its metrics.
    async fn track(
        &self,
        ServedEpoch(route): ServedEpoch,
        request: RecommendRequest,
        counts_sids: bool,
        memory: &impl AnswerMemory,
    ) -> Result<RecommendResponse, Error> {
        let staged = route.pick(&request.user).clone();
        let track = if Arc::ptr_eq(&staged, &route.stable) { Track::Stable } else { Track::Canary };
        let in_flight = self.0.metrics.tracks.begin(track);
        match self.answer(route, staged, Arc::new(request), counts_sids, memory).await {
            Ok((response, answered)) => {
                in_flight.answered(answered);
                Ok(response)
            }
            Err(error) => {
                in_flight.failed(&error);
                Err(self.refuse(error))
            }
        }
    }

    /// Translates between item IDs and SIDs, on the catalog that would answer the request's user.
    pub async fn look_up(
        &self,
        request: LookupRequest,
        memory: &impl AnswerMemory,
    ) -> Result<LookupResponse, Error> {
        let ServedEpoch(route) = self.admit(request.min_epoch).await?;
        let found = look_up(route.pick(&request.user).clone(), request, memory).await;
        let response = LookupResponse { epoch: route.epoch, ..found.map_err(|e| self.refuse(e))? };
        let hold = route.hold.clone();
        drop(route);
        self.0.live.wait_out(&hold).await;
        Ok(response)
    }

    /// What is served now. It names an epoch as any response does, so it too waits out a hold.
    pub async fn version(&self) -> Result<VersionResponse, Error> {
        let epoch = self.admit(0).await?;
        self.0.live.wait_out(&epoch.0.hold).await;
        Ok(epoch.describe(self.device()))
    }

    /// The current epoch, even while requests are refused.
    pub fn current_epoch(&self) -> Option<ServedEpoch> {
        self.0.live.route().map(ServedEpoch)
    }

    /// How many requests a caller should keep in flight: enough to fill every batch, and so few
    /// that an otherwise idle server refuses none.
    pub fn window(&self) -> usize {
        self.0.live.route().map_or(1, |route| 2 * route.stable.contract().max_batch)
    }

    /// The time that all batches so far took.
    pub fn engine_seconds(&self) -> f64 {
        self.0.queue.engine_seconds()
    }

    /// The device's name.
    pub fn device(&self) -> String {
        self.0.device.name()
    }

    /// Whether a caller may spin while it waits for an answer: a card does the work, and there are
    /// cores to spare.
    pub fn can_spin(&self) -> bool {
        self.0.queue.can_spin()
    }

    /// Whether the server wants traffic.
    pub fn is_ready(&self) -> bool {
        let wanted = {
            let state = self.0.live.state.borrow();
            state.serving().is_some() && !state.leaving
        };
        wanted && self.failure().is_none()
    }

    /// Makes the server unready, because its process is about to end. It still answers.
    pub fn leave(&self) {
        self.0.live.state.send_modify(|state| state.leaving = true);
    }

    pub fn is_leaving(&self) -> bool {
        self.0.live.state.borrow().leaving
    }

    /// Resolves when a fence begins. One that is up already does not count.
    pub async fn next_fence(&self) {
        let mut state = self.0.live.state.subscribe();
        let _ = state.wait_for(|state| !state.fenced).await;
        let _ = state.wait_for(|state| state.fenced).await;
    }

    /// Why the process must be restarted, if it must.
    pub fn failure(&self) -> Option<String> {
        self.0.queue.failure()
    }

    /// Notes a refusal in the metrics and the trace.
    pub fn refuse(&self, error: Error) -> Error {
        self.0.metrics.refused(&error);
        tracing::Span::current()
            .record("otel.status_code", "error")
            .record("error.type", error.reason());
        error
    }

    async fn answer(
        &self,
        route: Arc<Route>,
        staged: Arc<Staged>,
        request: Arc<RecommendRequest>,
        counts_sids: bool,
        memory: &impl AnswerMemory,
    ) -> Result<(RecommendResponse, Answered), Error> {
        let ticket = self.0.queue.ticket();
        let (version, contract) = (&staged.version, staged.contract());
        let mut choice = Choice::named(contract, &request.profile)?;
        // A narrower beam would not score candidates any faster.
        if contract.flows[choice.asked].fallback.is_some() && request.candidates.is_none() {
            let depth = self.0.fallback.lock().depth(Instant::now(), ticket.crowded);
            choice = choice.lowered(contract, depth);
        }
        let record = self.0.traffic.get().map(|traffic| traffic.begin(version.pair(), route.slow));
        let ranked = rank(ticket, &staged, choice, &request).await;
        if let Some(record) = record {
            record.finish(&request, ranked.as_ref().err());
        }
        let Ranked { ranking, wanted, unknown, unknown_candidates } = ranked?;
        let wanted = Wanted { counts_sids, ..wanted };

        let (asked, flow) = (&contract.flows[choice.asked], &contract.flows[choice.taken]);
        let make_items = || wanted.items(&version.catalog, &asked.shared, &ranking);
        let mut items = make_items();
        let bytes = memory::of_items(&items);
        if !memory.try_reserve_answer(bytes)? {
            // A request that waits for memory must not hold any itself.
            drop(items);
            memory.reserve_answer(bytes).await?;
            items = make_items();
        }
        let answered = Answered {
            unknown_items: unknown as u32,
            short_list: wanted.is_short(&items),
            fallback: choice.taken != choice.asked,
        };
        let Names { version, digest, catalog, catalog_digest } = Names::of(version);
        let response = RecommendResponse {
            version,
            digest,
            catalog,
            catalog_digest,
            epoch: route.epoch,
            unknown_items: answered.unknown_items,
            items,
            profile: flow.name.clone(),
            id: request.id.clone(),
            unknown_candidates: unknown_candidates.map(|count| count as u32),
        };
        // A held response must not keep its version in memory.
        let hold = route.hold.clone();
        drop((route, staged));
        self.0.live.wait_out(&hold).await;
        Ok((response, answered))
    }
}
