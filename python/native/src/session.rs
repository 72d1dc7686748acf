//! A runtime and its threads, as guests in a Python process.

use std::{
    hint, mem,
    pin::pin,
    process,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    task::{Context, Poll, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use pyo3::prelude::*;
use recogem_runtime::Runtime;

use crate::errors::unable;

/// How long a call waits before it lets Python handle signals, such as Ctrl-C.
const SLICE: Duration = Duration::from_millis(50);
/// A call may be stuck in its caller's iterator, or be the one whose signal handler closes the
/// session. It then frees the model itself, when it returns.
const LONGEST_WAIT_FOR_CALLS: Duration = Duration::from_secs(2);
/// After so long, a thread's waking is under a hundredth of its wait.
const LONGEST_SPIN: Duration = Duration::from_millis(5);
/// These threads only read requests and write answers. Engines have their own.
const MOST_THREADS: usize = 8;

/// The process that first loaded a version. A fork has its thread pools, but not their threads.
static PROCESS: OnceLock<u32> = OnceLock::new();

fn is_fork() -> bool {
    *PROCESS.get_or_init(process::id) != process::id()
}

pub fn refuse_fork() -> PyResult<()> {
    match is_fork() {
        false => Ok(()),
        true => Err(unable(
            "this process was forked after `recogem.load`, and an engine's threads do not survive \
             a fork. Use the engine in the parent, or start workers with multiprocessing's \
             \"spawn\" method and load in each",
        )),
    }
}

pub fn closed() -> PyErr {
    unable("the engine is closed")
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

pub struct Session {
    /// Present until `free`.
    tasks: Option<tokio::runtime::Runtime>,
    /// Python's threads never own the runtime, even for a moment. Dropping it calls the GPU's
    /// driver, which would make our context the thread's current one in place of PyTorch's.
    runtime: Arc<OnceLock<Runtime>>,
    closed: AtomicBool,
}

impl Session {
    /// Waits for `open`, which runs on the session's own threads.
    pub fn start(
        py: Python,
        open: impl Future<Output = anyhow::Result<Runtime>> + Send + 'static,
    ) -> PyResult<Self> {
        refuse_fork()?;
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        let mut tasks = tokio::runtime::Builder::new_multi_thread();
        let tasks = tasks.worker_threads(threads).thread_name("recogem").enable_all().build()?;
        let session = Self { tasks: Some(tasks), runtime: Arc::default(), closed: false.into() };
        let slot = session.runtime.clone();
        let opening = session.tasks().spawn(async move { open.await.map(|it| drop(slot.set(it))) });
        let opened = session.wait(py, opening)?.map_err(unable)?;
        opened.map_err(|error| unable(recogem::explain(&error)))?;
        Ok(session)
    }

    pub fn runtime(&self) -> &Runtime {
        self.runtime.get().expect("the session has started")
    }

    pub fn tasks(&self) -> &tokio::runtime::Handle {
        self.tasks.as_ref().expect("the session has started").handle()
    }

    /// Runs `work` on this thread, without the GIL. It is dropped if a signal's handler raises an
    /// exception, or if another thread closes the session.
    pub fn wait<T: Send>(&self, py: Python, work: impl Future<Output = T> + Send) -> PyResult<T> {
        let mut work = pin!(work);
        loop {
            if self.closed.load(Ordering::Relaxed) {
                return Err(closed());
            }
            let slice = async { tokio::time::timeout(SLICE, &mut work).await };
            match py.detach(|| self.tasks().block_on(slice)) {
                Ok(result) => return Ok(result),
                Err(_) => py.check_signals()?,
            }
        }
    }

    /// As [`Session::wait`], for work that a card will soon have done. Sleeping and waking would
    /// add about 50 µs.
    pub fn wait_awake<T: Send>(
        &self,
        py: Python,
        work: impl Future<Output = T> + Send,
    ) -> PyResult<T> {
        let mut work = pin!(work);
        let spin = || {
            let (_inside, since) = (self.tasks().enter(), Instant::now());
            let woken = Arc::new(Woken(true.into()));
            let waker = Waker::from(woken.clone());
            while since.elapsed() < LONGEST_SPIN {
                if woken.0.swap(false, Ordering::Acquire)
                    && let Poll::Ready(done) = work.as_mut().poll(&mut Context::from_waker(&waker))
                {
                    return Some(done);
                }
                hint::spin_loop();
            }
            None
        };
        let spun = self.runtime().can_spin().then(|| py.detach(spin)).flatten();
        spun.map_or_else(|| self.wait(py, work), Ok)
    }

    /// Frees the model. Calls that are under way fail, and this waits for them to return, since
    /// Python's exit aborts on a thread that is inside one.
    pub fn close(self: Arc<Self>, py: Python) -> PyResult<()> {
        self.closed.store(true, Ordering::Relaxed);
        let started = Instant::now();
        while Arc::strong_count(&self) > 1 && started.elapsed() < LONGEST_WAIT_FOR_CALLS {
            py.detach(|| thread::sleep(Duration::from_millis(1)));
        }
        let Some(freed) = Arc::into_inner(self).and_then(|mut session| session.free()) else {
            return Ok(());
        };
        let freed = &parking_lot::Mutex::new(freed);
        while py.detach(|| freed.lock().recv_timeout(SLICE)) == Err(RecvTimeoutError::Timeout) {
            py.check_signals()?;
        }
        Ok(())
    }

    /// Frees all on a thread of its own, which waits for any staging. The channel closes when that
    /// is done.
    fn free(&mut self) -> Option<Receiver<()>> {
        let (done, freed) = mpsc::channel();
        // A tuple drops its parts in order.
        let parts = (self.tasks.take()?, mem::take(&mut self.runtime), done);
        if is_fork() {
            mem::forget(parts);
            return None;
        }
        thread::spawn(move || drop(parts));
        Some(freed)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.free();
    }
}
