//! The thread that takes batches from the queue and runs them.
//!
//! A batch is whatever waits when the engine comes free, so a lone request starts at once and
//! batches grow with load. The thread does nothing but call the engine. While a full batch waits,
//! even the replies are left to a second thread, since the device would be idle meanwhile.

use std::{
    cell::Cell,
    hint, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::MutexGuard;
use recogem_api::TRACE_TARGET as TARGET;
use recogem_engine::{Device, Ranking, Scoring};
use tracing::{Span, debug_span};

use super::{Job, Shared, State};
use crate::{Error, admission::Batch};

/// How long a card's engine thread spins for a job before it sleeps. Waking it takes about a third
/// of that.
const LINGER: Duration = Duration::from_micros(150);

/// Starts both threads. They end when the queue is closed.
pub(super) fn start(shared: Arc<Shared>, device: Arc<dyn Device>) {
    let (replies, finished) = mpsc::channel();
    thread::Builder::new()
        .name("replies".into())
        .spawn(move || finished.into_iter().for_each(Finished::reply))
        .expect("the system can start a thread");
    thread::Builder::new()
        .name("engine".into())
        .spawn(move || {
            device.adopt_thread();
            drop(device);
            while let Some(batch) = shared.next_batch() {
                shared.run(batch, &replies);
            }
        })
        .expect("the system can start a thread");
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

impl Shared {
    /// Spins until a job arrives, or for [`LINGER`].
    fn linger(&self, state: &mut MutexGuard<State>) {
        let (seen, since) = (self.arrivals.load(Relaxed), Instant::now());
        MutexGuard::unlocked(state, || {
            while self.arrivals.load(Relaxed) == seen && since.elapsed() < LINGER {
                hint::spin_loop();
            }
        });
    }

    /// Waits for the oldest job, and adds the next oldest that can run with it. `None` once the
    /// queue is closed.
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
        // The waits are recorded once: while a card computes if the engine calls back, or else after.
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
