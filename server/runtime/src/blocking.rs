//! Long work, run where it holds up no request.

use std::{future, panic, sync::LazyLock, thread, time::Duration};

use tokio::{
    runtime::{Builder, Runtime},
    sync::Semaphore,
    task::{self, JoinHandle},
};

pub(crate) async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join(task::spawn_blocking(work)).await
}

/// For work that allocates much, always on the same thread. Malloc keeps what is freed for the
/// thread that allocated it, so every thread that took a turn would stay as large as that work.
pub(crate) async fn run_alone<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    static ALONE: LazyLock<Runtime> = LazyLock::new(|| {
        let mut one = Builder::new_current_thread();
        one.max_blocking_threads(1).thread_keep_alive(Duration::MAX);
        one.build().expect("a runtime without drivers needs nothing of the system")
    });
    join(ALONE.spawn_blocking(work)).await
}

async fn join<T>(task: JoinHandle<T>) -> T {
    match task.await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => panic::resume_unwind(panic),
        // Tokio is shutting down, and is about to drop this task too.
        Err(Err(_)) => future::pending().await,
    }
}

/// A turn on each core, for one kind of work. More at once would only take memory, and time from
/// other requests.
pub(crate) struct Turns(LazyLock<Semaphore>);

impl Turns {
    pub const fn new() -> Self {
        Self(LazyLock::new(|| {
            Semaphore::new(thread::available_parallelism().map_or(1, usize::from))
        }))
    }

    pub async fn run<T: Send + 'static>(
        &'static self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let turn = self.0.acquire().await;
        run(move || {
            let _turn = turn;
            work()
        })
        .await
    }
}
