//! The bounded queue in front of the engine, as a request sees it.
//!
//! A request takes a *ticket* when it is admitted, and makes its query. It then waits in the queue
//! as a *job*, until `engine_thread` has run it in a batch.

mod engine_thread;

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use recogem_api::TRACE_TARGET as TARGET;
use recogem_engine::{Device, Query, Ranking, SidTree};
use tokio::sync::oneshot;
use tracing::{Span, debug_span};

use crate::{Error, admission::Admission, metrics::Metrics, staged::Staged, timeouts::Timeouts};

/// How often a waiting request checks whether the engine hangs.
const HANG_CHECK: Duration = Duration::from_millis(250);

/// Dropping it ends the engine thread.
pub(crate) struct Queue(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    arrived: Condvar,
    /// How many jobs have arrived. The engine's thread watches this while it spins, without the lock.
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
    /// The request's trace span, and its child span: `queue` at first, and then `engine`.
    parent: Span,
    stage: Span,
    reply: oneshot::Sender<Result<Ranking, Error>>,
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
        engine_thread::start(shared.clone(), device);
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
}
