//! The bounded queue and the engine thread that drains it.
//!
//! A batch is whatever waits when the engine comes free, so a lone request starts at once and
//! batches grow with load. The thread does nothing but call the engine. While a full batch waits,
//! even the replies are left to a second thread, since the device would be idle meanwhile.

use std::{
    cell::Cell,
    collections::VecDeque,
    hint, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use recogem_api::TRACE_TARGET as TARGET;
use recogem_engine::{Device, Query, Ranking, Scoring, SidTree};
use tokio::sync::oneshot;
use tracing::{Span, debug_span};

use crate::{
    Error,
    admission::{Admission, Batch},
    metrics::Metrics,
    staged::Staged,
    timeouts::Timeouts,
};

/// How often a waiting request checks whether the engine hangs.
const HANG_CHECK: Duration = Duration::from_millis(250);
/// How long a card's engine thread stays awake for a job. Waking it takes about a third of that.
const LINGER: Duration = Duration::from_micros(150);

/// Dropping it ends the engine thread.
pub(crate) struct Queue(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    arrived: Condvar,
    /// How many jobs have arrived, which an engine thread that lingers watches.
    arrivals: AtomicUsize,
    /// See [`Queue::can_spin`].
    spins: bool,
    metrics: Arc<Metrics>,
    timeouts: Timeouts,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// Admitted requests whose queries are still being made.
    tickets: usize,
    admission: Admission,
    engine_seconds: f64,
    /// When the running batch counts as hung.
    overdue: Option<Instant>,
    failure: Option<String>,
    closed: bool,
}

impl State {
    fn waiting(&self) -> usize {
        self.jobs.len() + self.tickets
    }
}

struct Job {
    staged: Arc<Staged>,
    flow: usize,
    query: Query,
    /// The SIDs to score, in place of a search.
    sids: Option<SidTree>,
    /// About how many searches it costs.
    weight: usize,
    since: Instant,
    /// The request's span, and the span of the stage that it is in.
    parent: Span,
    stage: Span,
    reply: oneshot::Sender<Result<Ranking, Error>>,
}

/// A batch that has run.
struct Finished {
    jobs: Vec<Job>,
    rankings: Result<Vec<Ranking>, String>,
}

impl Finished {
    fn reply(mut self) {
        // A reply may end the process, so the spans end first.
        for job in &mut self.jobs {
            (job.stage, job.parent) = (Span::none(), Span::none());
        }
        match self.rankings {
            Ok(rankings) => self.jobs.into_iter().zip(rankings).for_each(|(job, ranking)| {
                let _ = job.reply.send(Ok(ranking));
            }),
            Err(why) => self.jobs.into_iter().for_each(|job| {
                let _ = job.reply.send(Err(Error::Engine(why.clone())));
            }),
        }
    }
}

/// A place in the queue.
pub(crate) struct Ticket<'a> {
    queue: &'a Queue,
    /// The server refuses requests, or soon will.
    pub crowded: bool,
}

impl Queue {
    pub fn start(device: Arc<dyn Device>, timeouts: Timeouts, metrics: Arc<Metrics>) -> Self {
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                admission: Admission::new(timeouts.max_wait),
                ..State::default()
            }),
            arrived: Condvar::new(),
            arrivals: AtomicUsize::new(0),
            spins: device.memory().is_some()
                && thread::available_parallelism().is_ok_and(|cores| cores.get() > 2),
            metrics,
            timeouts,
        });
        let (engine, (replies, finished)) = (shared.clone(), mpsc::channel());
        thread::Builder::new()
            .name("replies".into())
            .spawn(move || finished.into_iter().for_each(Finished::reply))
            .expect("the system can start a thread");
        thread::Builder::new()
            .name("engine".into())
            .spawn(move || {
                device.adopt_thread();
                drop(device);
                while let Some(batch) = engine.next_batch() {
                    engine.run(batch, &replies);
                }
            })
            .expect("the system can start a thread");
        Self(shared)
    }

    /// Whether a new call may queue. All of a call's requests then may, since one that is half
    /// answered is wasted work.
    pub fn check_capacity(&self) -> Result<(), Error> {
        let mut state = self.0.state.lock();
        if !state.admission.has_capacity(state.waiting()) {
            self.0.drop_abandoned(&mut state);
            if !state.admission.has_capacity(state.waiting()) {
                state.admission.note_refused();
                return Err(Error::Overloaded("its queue is full"));
            }
        }
        Ok(())
    }

    /// For a request whose call passed [`Queue::check_capacity`], or for the server's own work.
    pub fn ticket(&self) -> Ticket<'_> {
        let mut state = self.0.state.lock();
        let crowded = state.admission.is_crowded(state.waiting());
        state.admission.note_admitted();
        state.tickets += 1;
        drop(state);
        // The engine's thread wakes while the query is made.
        if self.0.spins {
            self.0.arrived.notify_one();
        }
        Ticket { queue: self, crowded }
    }

    /// Whether a thread may wait by spinning: a card does the work, and there are cores to spare.
    pub fn can_spin(&self) -> bool {
        self.0.spins
    }

    pub fn engine_seconds(&self) -> f64 {
        self.0.state.lock().engine_seconds
    }

    pub fn waiting(&self) -> usize {
        self.0.state.lock().jobs.len()
    }

    /// Why the device can no longer be trusted. It never recovers.
    pub fn failure(&self) -> Option<String> {
        let state = self.0.state.lock();
        if state.failure.is_none() && state.overdue.is_some_and(|at| at < Instant::now()) {
            drop(state);
            return Some(self.0.fail("a batch hangs".into()));
        }
        state.failure.clone()
    }

    pub fn fail(&self, why: String) {
        self.0.fail(why);
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.arrived.notify_one();
    }
}

impl Ticket<'_> {
    /// Dropping the future takes the query out of the queue.
    pub async fn run(
        self,
        staged: Arc<Staged>,
        flow: usize,
        query: Query,
        sids: Option<SidTree>,
    ) -> Result<Ranking, Error> {
        let queue = self.queue;
        let weight = sids.as_ref().map_or(1, |sids| sids.searches());
        let (reply, mut ranking) = oneshot::channel();
        let (parent, stage) = (Span::current(), debug_span!(target: TARGET, "queue"));
        {
            let mut state = queue.0.state.lock();
            if state.failure.is_some() {
                return Err(Error::Fenced);
            }
            let since = Instant::now();
            let job = Job { staged, flow, query, sids, weight, since, parent, stage, reply };
            state.jobs.push_back(job);
        }
        drop(self);
        queue.0.arrivals.fetch_add(1, Relaxed);
        queue.0.arrived.notify_one();
        loop {
            if let Ok(reply) = tokio::time::timeout(HANG_CHECK, &mut ranking).await {
                return reply.unwrap_or(Err(Error::Fenced));
            }
            if let Some(why) = queue.failure() {
                // A failure empties the queue, so with no reply this query is in the hung batch.
                return ranking.try_recv().unwrap_or(Err(Error::Engine(why)));
            }
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.queue.0.state.lock().tickets -= 1;
    }
}

impl Shared {
    fn fail(&self, why: String) -> String {
        let mut state = self.state.lock();
        for job in state.jobs.drain(..) {
            let _ = job.reply.send(Err(Error::Fenced));
        }
        let first = state.failure.get_or_insert_with(|| {
            tracing::error!("the engine failed, and this server answers no more: {why}");
            why
        });
        first.clone()
    }

    fn drop_abandoned(&self, state: &mut State) {
        let before = state.jobs.len();
        state.jobs.retain(|job| !job.reply.is_closed());
        self.metrics.abandoned.inc_by((before - state.jobs.len()) as u64);
    }

    /// Spins until a job arrives, or for [`LINGER`].
    fn linger(&self, state: &mut MutexGuard<State>) {
        let (seen, since) = (self.arrivals.load(Relaxed), Instant::now());
        MutexGuard::unlocked(state, || {
            while self.arrivals.load(Relaxed) == seen && since.elapsed() < LINGER {
                hint::spin_loop();
            }
        });
    }

    /// The oldest job, and the next oldest that can run with it.
    fn next_batch(&self) -> Option<Vec<Job>> {
        let mut state = self.state.lock();
        let mut lingers = self.spins;
        let first = loop {
            match state.jobs.pop_front() {
                Some(job) if job.reply.is_closed() => _ = self.metrics.abandoned.inc(),
                Some(job) => break job,
                None if state.closed => return None,
                None if mem::take(&mut lingers) => self.linger(&mut state),
                None => {
                    self.arrived.wait(&mut state);
                    lingers = self.spins;
                }
            }
        };
        let (staged, flow, scores) = (first.staged.clone(), first.flow, first.sids.is_some());
        let (most, mut weight) = (staged.contract().max_batch, first.weight);
        let (mut batch, mut next) = (vec![first], 0);
        while weight < most
            && let Some(job) = state.jobs.get(next)
        {
            if job.reply.is_closed() {
                self.metrics.abandoned.inc();
                state.jobs.remove(next);
            } else if Arc::ptr_eq(&job.staged, &staged)
                && job.flow == flow
                && job.sids.is_some() == scores
                && weight + job.weight <= most
            {
                weight += job.weight;
                batch.extend(state.jobs.remove(next));
            } else {
                next += 1;
            }
        }
        let allowed = self.timeouts.hang + staged.probe_time * 10 * weight as u32;
        state.overdue = Some(Instant::now() + allowed);
        Some(batch)
    }

    /// Reads the next jobs, which other cores wrote, so that the card does not wait for cache misses
    /// between its batches.
    fn prefetch(&self, jobs: usize) {
        const WORDS_PER_LINE: usize = 16;
        /// Longer inputs stream in by themselves, and keep the card busy for long.
        const LINES: usize = 16;
        for Job { query, reply, .. } in self.state.lock().jobs.iter().take(jobs) {
            let lines = query.inputs.iter().map(|events| events.ids.iter().step_by(WORDS_PER_LINE));
            let words = lines.flat_map(|lines| lines.take(LINES));
            hint::black_box((reply.is_closed(), query.beam, words.max().copied()));
        }
    }

    fn run(&self, mut batch: Vec<Job>, replies: &mpsc::Sender<Finished>) {
        let (start, size) = (Instant::now(), batch.len());
        for job in &mut batch {
            job.stage = debug_span!(target: TARGET, parent: &job.parent, "engine", batch_size = size as i64, version = job.staged.version.name);
        }
        let unnoted = Cell::new(&batch[..]);
        let note_waits = || {
            let waits = unnoted.take().iter().map(|job| (start - job.since).as_secs_f64());
            waits.for_each(|seconds| self.metrics.queue_seconds.observe(seconds));
        };
        let (model, flow) = (&batch[0].staged.model, batch[0].flow);
        let scoring =
            batch.iter().map(|job| Some(Scoring { query: &job.query, sids: job.sids.as_ref()? }));
        let run = || match scoring.collect::<Option<Vec<_>>>() {
            Some(scoring) => model.score(flow, &scoring),
            None => {
                let queries = Vec::from_iter(batch.iter().map(|job| &job.query));
                model.search_and(flow, &queries, &|| {
                    note_waits();
                    self.prefetch(batch[0].staged.contract().max_batch);
                })
            }
        };
        let panicked = |_| Err(recogem_engine::Error::Device("the engine panicked".into()));
        let result = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked);
        if let Err(error @ recogem_engine::Error::Device(_)) = &result {
            self.fail(error.to_string());
        }
        let seconds = start.elapsed().as_secs_f64();
        note_waits();
        self.metrics.engine_seconds.observe(seconds);
        self.metrics.batch_size.observe(size as f64);
        let Job { staged, flow, .. } = &batch[0];
        let (largest, full) = (staged.contract().max_batch, staged.model.full_batch(*flow));
        let (failure, busy) = {
            let mut state = self.state.lock();
            state.overdue = None;
            state.engine_seconds += seconds;
            state.admission.note_batch(Batch { size, seconds, largest, full });
            (state.failure.clone(), state.jobs.len() >= largest)
        };
        // Staging may have broken the device while this batch ran.
        let rankings = failure.map_or(result.map_err(|error| error.to_string()), Err);
        let finished = Finished { jobs: batch, rankings };
        if busy && finished.rankings.is_ok() {
            replies.send(finished).expect("that thread ends after this one");
        } else {
            finished.reply();
        }
    }
}
