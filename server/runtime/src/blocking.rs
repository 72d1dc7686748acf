//! Long work, run where it holds up no request.

use std::{future, panic, sync::LazyLock, thread, time::Duration};

use tokio::{
    runtime::{Builder, Handle, Runtime, RuntimeFlavor},
    sync::Semaphore,
    task::{self, JoinHandle},
};

pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join(task::spawn_blocking(work)).await
}

/// Runs jobs that allocate much, in turn. Malloc keeps freed memory for the thread that allocated
/// it, so on a pool of threads, each would stay as large as the largest job that it ever ran.
pub struct OneThread(Option<Runtime>);

impl OneThread {
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        join(self.0.as_ref().expect("only `drop` takes it").spawn_blocking(work)).await
    }
}

impl Default for OneThread {
    fn default() -> Self {
        let mut one = Builder::new_current_thread();
        one.max_blocking_threads(1).thread_keep_alive(Duration::MAX);
        Self(Some(one.build().expect("a runtime without drivers needs nothing of the system")))
    }
}

impl Drop for OneThread {
    fn drop(&mut self) {
        // A plain drop would wait for the thread, which async code may not do.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

/// Runs `work` on this thread. If it is `long`, another thread takes over this one's tasks meanwhile,
/// where the runtime has several.
pub fn in_place<T>(long: bool, work: impl FnOnce() -> T) -> T {
    match long && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread {
        true => task::block_in_place(work),
        false => work(),
    }
}

async fn join<T>(task: JoinHandle<T>) -> T {
    match task.await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => panic::resume_unwind(panic),
        // Tokio is shutting down, and is about to drop this task too.
        Err(Err(_)) => future::pending().await,
    }
}

/// Runs as many jobs of one kind at once as there are cores. More would only take memory, and time
/// from other requests.
pub(crate) struct OnePerCore(LazyLock<Semaphore>);

impl OnePerCore {
    pub const fn new() -> Self {
        Self(LazyLock::new(|| {
            Semaphore::new(thread::available_parallelism().map_or(1, usize::from))
        }))
    }

    pub async fn run<T: Send + 'static>(
        &'static self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = self.0.acquire().await;
        run(move || {
            let _permit = permit;
            work()
        })
        .await
    }
}
