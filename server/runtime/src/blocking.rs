//! Long work, run where it holds up no request.

use std::{future, panic, sync::LazyLock, thread};

use tokio::{sync::Semaphore, task};

pub(crate) async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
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
