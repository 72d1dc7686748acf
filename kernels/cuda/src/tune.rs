//! Chooses among the ways to do a call by timing them, once for each shape. That beats the
//! cost model alone by up to 1.5%.

use std::slice;

use crate::{Call, Error, Stream};

/// A timed run repeats a short call up to so many times, which hides what starting a run costs.
const MAX_REPEATS: f64 = 4.0;
/// A run of so many FLOPs is long enough.
const RUN_FLOPS: f64 = 1e11;
const ROUNDS: usize = 3;
/// Timings are short, so the first way stays unless another takes less than this share of its time.
const CLEARLY: f32 = 0.97;

impl Stream {
    /// Times the ways to do each call whose shape is new, and keeps the fastest for the life of the
    /// process. `rest` is told how many milliseconds each run took the card.
    ///
    /// # Safety
    /// As for [`Stream::enqueue`] of those calls, which overwrite their results.
    pub unsafe fn tune(&self, call: &Call, rest: &dyn Fn(f32)) -> Result<(), Error> {
        self.gpu.context.bind_to_thread()?;
        // SAFETY: the caller's promise.
        unsafe {
            match call {
                Call::Blas(gemm) => self.gpu.blas.tune(self, gemm, rest),
                // A part may read addresses that those before it have written.
                Call::Sequence(parts) => parts.iter().try_for_each(|part| {
                    self.tune(part, rest).and_then(|()| self.enqueue(slice::from_ref(part)))
                }),
                Call::Choice(ways) if !self.gpu.chosen.lock().contains_key(&call.shape()) => {
                    // A way for which cuBLASLt has no algorithm on this card drops out.
                    let mut usable = Vec::new();
                    for (nth, way) in ways.iter().enumerate() {
                        match self.tune(way, rest) {
                            Err(Error::Unavailable(_)) => {}
                            tuned => tuned.map(|()| usable.push(nth))?,
                        }
                    }
                    let enqueue = |&nth: &usize| self.enqueue(&ways[nth..=nth]);
                    let fastest = *self.fastest(&usable, call.work().flops, enqueue, rest)?;
                    self.gpu.chosen.lock().insert(call.shape(), fastest);
                    Ok(())
                }
                _ => Ok(()),
            }
        }
    }

    /// Times each way in a graph, as it will run: a short call takes longer to enqueue than to run.
    ///
    /// # Safety
    /// What `enqueue` enqueues must be safe to run.
    pub(crate) unsafe fn fastest<'a, T>(
        &self,
        ways: &'a [T],
        flops: f64,
        enqueue: impl Fn(&T) -> Result<(), Error>,
        rest: &dyn Fn(f32),
    ) -> Result<&'a T, Error> {
        let repeats = (RUN_FLOPS / flops).clamp(1.0, MAX_REPEATS) as usize;
        let capture = |way| self.capture_with(|| (0..repeats).try_for_each(|_| enqueue(way)));
        let graphs = ways.iter().map(capture).collect::<Result<Vec<_>, _>>()?;
        let mut least = vec![f32::INFINITY; ways.len()];
        for _ in 0..ROUNDS {
            for (graph, least) in graphs.iter().zip(&mut least) {
                // SAFETY: the caller's promise. The first run keeps the card busy while the second
                // is enqueued.
                let times = self.time(2, |_| unsafe { self.replay(graph) })?;
                *least = least.min(times[1]);
                rest(times[0] + times[1]);
            }
        }
        least[0] *= CLEARLY;
        let timed = ways.iter().zip(least);
        Ok(timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a way").0)
    }
}
