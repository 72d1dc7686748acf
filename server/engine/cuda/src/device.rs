//! A card as the runtime sees it: how it is opened, its settings, and the engine's traits.

mod shared;
mod staging;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use recogem_engine::{
    Artifacts, ContextCache, ContextUsage, Device, Error, Model,
    benchmark::{BatchSize, BenchDevice, BenchModel},
};
use shared::Shared;

use crate::{
    error::failure,
    kernels::{self, Gpu, KernelCache, Stream, Target},
    workspace::{LastBatch, Workspace},
};

pub struct Cuda {
    gpu: Arc<Gpu>,
    target: Target,
    disk: KernelCache,
    /// Held for a whole staging, so that two never count on the same free memory.
    stream: Mutex<Stream>,
    shared: Mutex<Shared>,
    last_batch: LastBatch,
    context_limit: Option<u64>,
    /// The tokens that all contracts' caches have counted.
    context_tokens: Arc<Mutex<ContextUsage>>,
    /// Whether searches are narrowed even where that does not pay.
    eager: bool,
    exact: Option<Box<dyn Device>>,
}

impl Cuda {
    /// Whether the machine has a card. An error says why its first card cannot be used.
    pub fn present() -> Result<bool, Error> {
        kernels::has_card().map_err(failure)
    }

    /// Opens the first visible card.
    pub fn open() -> Result<Self, Error> {
        Self::on(Gpu::open(0).map_err(failure)?)
    }

    /// Opens the visible card of this number, beside another library that uses it.
    pub fn open_as_guest(card: usize) -> Result<Self, Error> {
        Self::on(Gpu::open_as_guest(card).map_err(failure)?)
    }

    fn on(gpu: Arc<Gpu>) -> Result<Self, Error> {
        // Staging's stream is urgent: its kernels are few and short, and behind a serving stream's they
        // would seldom get a turn.
        let stream = Mutex::new(gpu.stream(true).map_err(failure)?);
        Ok(Self {
            target: gpu.target,
            gpu,
            disk: KernelCache::from_env(),
            stream,
            shared: Mutex::default(),
            last_batch: LastBatch::default(),
            context_limit: None,
            context_tokens: Arc::default(),
            eager: false,
            exact: None,
        })
    }

    /// Sets [`Device::exact`].
    pub fn checked_against(self, exact: Option<Box<dyn Device>>) -> Self {
        Self { exact, ..self }
    }

    /// Gives each contract's context cache so many bytes, or three quarters of the free memory if that
    /// is less. With `None` it takes up to one quarter, as its contexts' size suggests.
    pub fn with_context_cache(self, limit: Option<u64>) -> Self {
        Self { context_limit: limit, ..self }
    }

    /// Narrows every search for a few results, so that small models too take first and later passes.
    pub fn narrowing_eagerly(self) -> Self {
        Self { eager: true, ..self }
    }

    /// Runs only the kernels that every card has.
    pub fn portable(self) -> Self {
        Self { target: self.target.portable(), ..self }
    }

    /// Neither reads nor keeps compiled kernels on disk.
    pub fn without_disk_cache(self) -> Self {
        Self { disk: KernelCache::default(), ..self }
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// The lock is released before the caller drops them, which may free their memory.
    fn workspaces(&self) -> Vec<Arc<Workspace>> {
        self.shared.lock().workspaces.values().filter_map(Weak::upgrade).collect()
    }
}

impl Device for Cuda {
    fn name(&self) -> String {
        self.gpu.name.clone()
    }

    fn stage(&self, artifacts: &Artifacts) -> Result<Box<dyn Model>, Error> {
        Ok(self.stage_for(artifacts, &[])?)
    }

    fn exact(&self) -> Option<&dyn Device> {
        self.exact.as_deref()
    }

    fn context_cache(&self) -> Option<&dyn ContextCache> {
        Some(self)
    }

    fn memory(&self) -> Option<u64> {
        Some(self.shared.lock().bytes() as u64)
    }
}

impl ContextCache for Cuda {
    /// The contexts are on the card.
    fn set_room(&self, _: u64) {}

    fn usage(&self) -> ContextUsage {
        let bytes = self.workspaces().iter().map(|of| of.contexts.usage().bytes).sum();
        ContextUsage { bytes, ..*self.context_tokens.lock() }
    }
}

impl BenchDevice for Cuda {
    fn stage_for(
        &self,
        artifacts: &Artifacts,
        sizes: &[BatchSize],
    ) -> Result<Box<dyn BenchModel>, Error> {
        Ok(Box::new(self.stage_buckets(artifacts, sizes, false)?))
    }
}
