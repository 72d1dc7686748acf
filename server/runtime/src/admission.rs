//! How long the queue may grow.
//!
//! A queue is for bursts, so it may hold whatever the engine works off within `max_wait`. Under an
//! overload that lasts, a long queue adds no answers and delays each one, so it is then cut to the
//! one batch that the engine takes next. CoDel makes the same distinction, but drops queued work.
//! Here a request is refused on arrival, before its body is parsed: refusals run on the same cores
//! as the CPU engine, so they must be cheap.

use std::time::Duration;

/// Most requests that wait, however fast the engine is.
const MAX_WAITING: usize = 8192;
/// The weight of all earlier batches in the estimate of a request's cost.
const DECAY: f64 = 0.8;
/// An overload that has lasted this many seconds is no longer treated as a burst.
const STANDING: f64 = 0.2;

/// A batch that has ended.
#[derive(Clone, Copy, Default)]
pub(crate) struct Batch {
    pub size: usize,
    pub seconds: f64,
    /// The policy's `max_batch`.
    pub largest: usize,
    /// The smallest size that keeps the device busy.
    pub full: usize,
}

#[derive(Default)]
pub(crate) struct Admission {
    max_wait: f64,
    last: Batch,
    /// Decayed sums over recent batches.
    seconds: f64,
    requests: f64,
    /// The requests that were admitted and refused since the last batch ended.
    admitted: usize,
    refused: usize,
    /// How many seconds the overload has lasted. A batch counts as overloaded if requests were
    /// refused while it ran, and more arrived than it served.
    overloaded_for: f64,
}

impl Admission {
    pub fn new(max_wait: Duration) -> Self {
        Self { max_wait: max_wait.as_secs_f64(), ..Self::default() }
    }

    pub fn has_capacity(&self, waiting: usize) -> bool {
        if self.overloaded_for > STANDING {
            return waiting < self.last.full.min(self.last.largest);
        }
        waiting < 2 * self.last.largest
            || (waiting < MAX_WAITING && self.drains_in(waiting) <= self.max_wait)
    }

    /// Whether refusals have begun, or are near.
    pub fn is_crowded(&self, waiting: usize) -> bool {
        self.overloaded_for > 0.0
            || (waiting >= self.last.largest && self.drains_in(waiting) > self.max_wait / 2.0)
    }

    fn drains_in(&self, waiting: usize) -> f64 {
        waiting as f64 * self.seconds / self.requests.max(1.0)
    }

    pub fn note_admitted(&mut self) {
        self.admitted += 1;
    }

    pub fn note_refused(&mut self) {
        self.refused += 1;
    }

    pub fn note_batch(&mut self, batch: Batch) {
        let overloaded = self.refused > 0 && self.admitted + self.refused > batch.size;
        self.overloaded_for = if overloaded { self.overloaded_for + batch.seconds } else { 0.0 };
        self.seconds = self.seconds * DECAY + batch.seconds;
        self.requests = self.requests * DECAY + batch.size as f64;
        (self.last, self.admitted, self.refused) = (batch, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    /// A simulated engine that takes 20 ms for a batch of 32, half of it whatever the size.
    const CAPACITY: f64 = 1600.0;

    /// Each Poisson arrival's time, and its latency unless it was refused. A phase is a multiple of
    /// the capacity, and when it ends.
    fn simulate(phases: &[(f64, f64)]) -> Vec<(f64, Option<f64>)> {
        let (mut random, mut arrivals, mut now) = (SmallRng::seed_from_u64(0), Vec::new(), 0.0);
        for &(load, end) in phases {
            while now < end {
                now -= (1.0 - random.random::<f64>()).ln() / (load * CAPACITY);
                arrivals.push(now);
            }
        }
        let mut admission = Admission::new(crate::timeouts::Timeouts::default().max_wait);
        let (mut arrivals, mut outcomes) = (arrivals.into_iter().peekable(), Vec::new());
        let mut queue = VecDeque::new();
        while let Some(first) = queue.pop_front().or_else(|| arrivals.next().inspect(|&a| now = a))
        {
            let rest = queue.drain(..queue.len().min(31));
            let batch: Vec<_> = rest.chain([first]).collect();
            let seconds = 0.01 + 0.01 * batch.len() as f64 / 32.0;
            now += seconds;
            while let Some(arrival) = arrivals.next_if(|&arrival| arrival < now) {
                if admission.has_capacity(queue.len()) {
                    admission.note_admitted();
                    queue.push_back(arrival);
                } else {
                    admission.note_refused();
                    outcomes.push((arrival, None));
                }
            }
            admission.note_batch(Batch { size: batch.len(), seconds, largest: 32, full: 32 });
            outcomes.extend(batch.into_iter().map(|arrival| (arrival, Some(now - arrival))));
        }
        outcomes
    }

    #[test]
    fn a_busy_server_refuses_nothing_even_in_a_burst() {
        let outcomes = simulate(&[(0.875, 60.0), (5.0, 60.01), (0.875, 120.0)]);
        assert!(outcomes.iter().all(|(_, latency)| latency.is_some()));
    }

    #[test]
    fn a_standing_overload_keeps_goodput_and_latency_and_ends_with_its_load() {
        let outcomes = simulate(&[(5.0, 11.0), (0.875, 20.0)]);
        let during = outcomes.iter().filter(|(arrival, _)| (1.0..11.0).contains(arrival));
        let latencies: Vec<f64> = during.filter_map(|(_, latency)| *latency).collect();
        assert!(latencies.len() as f64 > 0.99 * 10.0 * CAPACITY);
        assert!(latencies.iter().all(|&latency| latency <= 0.04));
        assert!(outcomes.iter().all(|(arrival, latency)| *arrival < 11.1 || latency.is_some()));
    }
}
