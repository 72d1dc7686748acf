//! Keeps threads awake for a lone request. Its kernels are so short that a thread which slept between
//! them would cost more to wake than it saves.

use std::{
    cell::RefCell,
    sync::{Arc, Weak},
    thread,
};

/// A lone request's kernels are seldom worth cutting into more parts.
const MOST_HELPERS: usize = 3;

thread_local! {
    /// The count of helpers, while this thread leads some.
    static HELPERS: RefCell<Weak<usize>> = const { RefCell::new(Weak::new()) };
}

/// How many threads, with this one, can take its parts without being woken.
pub(crate) fn awake() -> usize {
    1 + HELPERS.with_borrow(Weak::upgrade).map_or(0, |helpers| *helpers)
}

/// Runs `work` while other threads of the pool look for its parts. The caller leads a pool that has no
/// other work: a helper that started on top of some would hold that up.
pub fn helped<T>(work: impl FnOnce() -> T) -> T {
    // Helpers are the oldest jobs, so all are taken before any part is. They end with `working`, even
    // after a panic.
    let working = Arc::new(MOST_HELPERS.min(rayon::current_num_threads() - 1));
    let leader = rayon::current_thread_index();
    HELPERS.set(Arc::downgrade(&working));
    for _ in 0..*working {
        let working = Arc::downgrade(&working);
        rayon::spawn(move || {
            while working.strong_count() > 0 && rayon::current_thread_index() != leader {
                if rayon::yield_now() != Some(rayon::Yield::Executed) {
                    thread::yield_now();
                }
            }
        });
    }
    work()
}

#[cfg(test)]
mod tests {
    use rayon::{ThreadPoolBuilder, prelude::*};

    #[test]
    fn threads_count_as_awake_only_while_they_help() {
        for (threads, awake) in [(1, 1), (2, 2), (5, 4)] {
            let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            assert_eq!(pool.install(|| (super::helped(super::awake), super::awake())), (awake, 1));
        }
    }

    #[test]
    fn nested_parts_finish_on_any_number_of_threads() {
        for threads in [1, 2, 5] {
            let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let part = |n: u64| (0..n).into_par_iter().sum::<u64>();
            let work = || (0..50).into_par_iter().map(part).sum::<u64>();
            pool.install(|| (0..200).for_each(|_| assert_eq!(super::helped(work), 19_600)));
        }
    }
}
