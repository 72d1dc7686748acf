//! Serves a card's first contract before most of its kernels are compiled.
//!
//! The smallest and the largest buckets hold any batch between them, and need few kernels. A version
//! answers from those while a thread compiles the rest, stages it again with all buckets, and swaps
//! that in.

use std::{
    sync::{Arc, Weak},
    thread,
};

use parking_lot::RwLock;
use recogem_engine::{
    Artifacts, ContextCache, Device, Error, Model, Query, Ranking, Scoring, benchmark::BatchSize,
};

use crate::{Cuda, kernels::Kernel, model::Staged};

/// The largest buckets are always staged.
const FIRST: [BatchSize; 1] = [BatchSize { queries: 1, tokens: 1, narrow: false }];
/// How far the compiling threads give way to those that serve.
const NICENESS: i32 = 10;

/// A card for a process that serves for long.
pub struct EarlyStart(Arc<Cuda>);

/// A version's model of few buckets, until the whole one replaces it.
struct Growing(Arc<RwLock<Arc<Staged>>>);

impl EarlyStart {
    pub fn new(cuda: Cuda) -> Self {
        Self(Arc::new(cuda))
    }
}

impl Device for EarlyStart {
    fn name(&self) -> String {
        self.0.name()
    }

    fn stage(&self, artifacts: &Artifacts) -> Result<Box<dyn Model>, Error> {
        let deferred = self.0.kernels_to_defer(artifacts, &FIRST)?;
        if deferred.is_empty() {
            return self.0.stage(artifacts);
        }
        let model = Arc::new(RwLock::new(Arc::new(self.0.stage_buckets(artifacts, &FIRST, true)?)));
        let (cuda, artifacts, weak) = (self.0.clone(), artifacts.clone(), Arc::downgrade(&model));
        let grow = move || {
            if let Err(error) = grow(&cuda, &artifacts, &deferred, &weak) {
                tracing::warn!(%error, "this version goes on with few buckets, which is slower");
            }
        };
        thread::Builder::new()
            .name("compile".into())
            .spawn(grow)
            .expect("the system can start a thread");
        Ok(Box::new(Growing(model)))
    }

    fn memory(&self) -> Option<u64> {
        self.0.memory()
    }

    fn exact(&self) -> Option<&dyn Device> {
        self.0.exact()
    }

    fn context_cache(&self) -> Option<&dyn ContextCache> {
        self.0.context_cache()
    }
}

fn grow(
    cuda: &Cuda,
    artifacts: &Artifacts,
    kernels: &[Kernel],
    model: &Weak<RwLock<Arc<Staged>>>,
) -> Result<(), Error> {
    // On Linux this holds for the thread, and for those that it starts.
    let _ = rustix::process::nice(NICENESS);
    let compiled = cuda.compile(kernels)?;
    if model.strong_count() > 0 {
        let whole = Arc::new(cuda.stage_buckets(artifacts, &[], false)?);
        // The old model is freed outside the lock.
        let old = model.upgrade().map(|model| std::mem::replace(&mut *model.write(), whole));
        drop(old);
        tracing::info!(compiled, "all buckets are ready");
    }
    Ok(())
}

impl Growing {
    fn current(&self) -> Arc<Staged> {
        self.0.read().clone()
    }
}

impl Model for Growing {
    fn search(&self, flow: usize, queries: &[&Query]) -> Result<Vec<Ranking>, Error> {
        self.current().search(flow, queries)
    }

    fn search_and(
        &self,
        flow: usize,
        queries: &[&Query],
        meanwhile: &dyn Fn(),
    ) -> Result<Vec<Ranking>, Error> {
        self.current().search_and(flow, queries, meanwhile)
    }

    fn score(&self, flow: usize, batch: &[Scoring]) -> Result<Vec<Ranking>, Error> {
        self.current().score(flow, batch)
    }

    fn compiled(&self) -> usize {
        self.current().compiled()
    }
}
