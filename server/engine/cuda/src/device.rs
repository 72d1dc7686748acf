//! Staging, and what staged versions share.

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::AtomicU64},
    time::Instant,
};

use parking_lot::Mutex;
use recogem_contract::{Digest, Dtype};
use recogem_engine::{
    Artifacts, ContextCache, ContextUsage, Device, Error, Model,
    benchmark::{BatchSize, BenchDevice, BenchModel},
};

use crate::{
    bundle::cubins,
    catalog::CatalogSize,
    constant::Constant,
    context_cache::Contexts,
    error::failure,
    floor::Floors,
    footprint::Footprint,
    kernels::{self, Buffer, Gpu, Kernel, KernelCache, Stream, Target, ops::Root},
    lane::Catalog,
    masks::{MaskCapacity, Masks},
    model::Staged,
    schedule::Requirements,
    upload::{Content, scratch_bytes, upload},
    workspace::{LastBatch, Warming, Workspace},
};

/// Left free for graphs, kernels and libraries.
const MARGIN: usize = 256 << 20;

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

/// A contract, and the sizes that its buckets are limited to.
type WorkspaceKey = (Digest, Vec<BatchSize>);
type WeightsKey = Vec<(Digest, Dtype)>;

/// What versions share, for as long as some model holds it.
#[derive(Default)]
struct Shared {
    workspaces: HashMap<WorkspaceKey, Weak<Workspace>>,
    constants: HashMap<Content, Weak<Buffer>>,
    masks: HashMap<MaskCapacity, Weak<Mutex<Masks>>>,
    /// By the weights' digests, since a context is the same for any catalog.
    contexts: HashMap<(WorkspaceKey, WeightsKey), Weak<Contexts>>,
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

    /// See [`BenchDevice::stage_for`]. If `untimed`, no call is tuned, so fewer kernels are compiled.
    pub(crate) fn stage_buckets(
        &self,
        artifacts: &Artifacts,
        sizes: &[BatchSize],
        untimed: bool,
    ) -> Result<Staged, Error> {
        let key = (artifacts.plan.contract.digest(), sizes.to_vec());
        let known = {
            let mut shared = self.shared.lock();
            shared.workspaces.retain(|_, workspace| workspace.strong_count() > 0);
            shared.constants.retain(|_, buffer| buffer.strong_count() > 0);
            shared.masks.retain(|_, masks| masks.strong_count() > 0);
            shared.contexts.retain(|_, contexts| contexts.strong_count() > 0);
            shared.workspaces.get(&key).and_then(Weak::upgrade)
        };
        let requirements = match &known {
            Some(workspace) => workspace.requirements.clone(),
            None => Arc::new(Requirements::of(&artifacts.plan, self.target, sizes)?),
        };
        let staged = self.load(artifacts, key, requirements, known, untimed);
        self.open_caches();
        staged.map_err(|error| self.staging_failure(error))
    }

    fn load(
        &self,
        artifacts: &Artifacts,
        key: WorkspaceKey,
        requirements: Arc<Requirements>,
        known: Option<Arc<Workspace>>,
        untimed: bool,
    ) -> Result<Staged, kernels::Error> {
        let (stream, started) = (self.stream.lock(), Instant::now());
        let (mut constants, mut missing) = (HashMap::new(), Vec::new());
        for constant in &requirements.constants {
            let content = Content::of(constant, artifacts);
            match self.shared.lock().constants.get(&content).and_then(Weak::upgrade) {
                Some(buffer) => constants.extend([(constant.clone(), buffer)]),
                None => missing.push((constant, content)),
            }
        }
        let capacity = CatalogSize::of(artifacts).masks(&artifacts.plan.contract);
        let masks = self.shared.lock().masks.get(&capacity).and_then(Weak::upgrade);
        let arena = known.as_ref().map_or(requirements.arena, |_| 0)
            + masks.as_ref().map_or(capacity.bytes(), |_| 0);
        let check =
            || self.check_memory(&stream, artifacts, missing.iter().map(|(c, _)| *c), arena);
        if check().is_err() {
            self.workspaces().iter().for_each(|workspace| workspace.close_cache());
            check()?;
        }

        let (warming, kernels) = match known {
            Some(_) => (Warming::Done, &requirements.first_kernels),
            None if untimed || self.last_batch.is_recent() => {
                (Warming::Untimed, &requirements.first_kernels)
            }
            None => (Warming::Timed, &requirements.kernels),
        };
        let compiled = self.gpu.load(kernels, &cubins(&artifacts.engines), &self.disk)?;
        let (loaded, uploads) = (started.elapsed(), missing.len());
        for (constant, content) in missing {
            let buffer = Arc::new(upload(&stream, constant, artifacts)?);
            self.shared.lock().constants.insert(content, Arc::downgrade(&buffer));
            constants.insert(constant.clone(), buffer);
        }
        let new_workspace = || {
            let floors = |&rows: &f32| Floors::new((!self.eager).then_some(rows));
            let floors = requirements.pass_rows.iter().map(floors).collect();
            let (plan, last_batch) = (artifacts.plan.clone(), self.last_batch.clone());
            Workspace::new(&stream, plan, requirements.clone(), last_batch, floors).map(Arc::new)
        };
        let workspace = known.map_or_else(new_workspace, Ok)?;
        capacity.mask().map_or(Ok(()), |mask| workspace.fit_masks(&self.gpu, mask))?;
        let masks =
            masks.map_or_else(|| Masks::new(&stream, capacity).map(|m| Arc::new(m.into())), Ok)?;
        self.shared.lock().masks.insert(capacity, Arc::downgrade(&masks));
        stream.wait()?;
        let uploaded = started.elapsed();

        let (children, items) = (artifacts.trie.levels[0].codes.len() as u32, artifacts.trie.items);
        let staged = Staged {
            plan: artifacts.plan.clone(),
            target: self.target,
            workspace: workspace.clone(),
            constants,
            catalog: Catalog {
                root: Root { children, items, ..Root::default() },
                masks,
                boosts: artifacts.boosts.clone(),
            },
            compiled,
            graphs: Mutex::default(),
            contexts: self.contexts(&key, artifacts, &workspace),
            context_tokens: self.context_tokens.clone(),
            rows: AtomicU64::default(),
        };
        staged.capture(&self.gpu, warming)?;
        self.shared.lock().workspaces.insert(key, Arc::downgrade(&workspace));
        let (upload, capture) = (uploaded - loaded, started.elapsed() - uploaded);
        tracing::info!(compiled, uploads, kernels = ?loaded, ?upload, ?capture, "staged on the card");
        Ok(staged)
    }

    fn workspaces(&self) -> Vec<Arc<Workspace>> {
        self.shared.lock().workspaces.values().filter_map(Weak::upgrade).collect()
    }

    /// The kernels that staging these artifacts would have to compile, if it could first serve from the
    /// buckets of `first`. It cannot beside other contracts, or without room for two arenas.
    pub(crate) fn kernels_to_defer(
        &self,
        artifacts: &Artifacts,
        first: &[BatchSize],
    ) -> Result<Vec<Kernel>, Error> {
        let (plan, key) = (&artifacts.plan, (artifacts.plan.contract.digest(), first.to_vec()));
        let has_other = |shared: &Shared| {
            shared.workspaces.iter().any(|(other, of)| *other != key && of.strong_count() > 0)
        };
        if has_other(&self.shared.lock()) {
            return Ok(Vec::new());
        }
        let all = Requirements::of(plan, self.target, &[])?;
        let needed = Footprint::of(&all, plan, &CatalogSize::of(artifacts)).total() + all.arena;
        let fits = needed + MARGIN <= self.gpu.memory().map_err(failure)?.0;
        let published = cubins(&artifacts.engines);
        let is_compiled = |kernel: &Kernel| {
            let key = kernel.key(self.target);
            self.gpu.has(kernel) || published.contains_key(&key) || self.disk.has(&key)
        };
        Ok(all.kernels.into_iter().filter(|kernel| fits && !is_compiled(kernel)).collect())
    }

    /// Holds up no staging.
    pub(crate) fn compile(&self, kernels: &[Kernel]) -> Result<usize, Error> {
        let kernels = kernels.iter().cloned().collect();
        self.gpu.load(&kernels, &HashMap::new(), &self.disk).map_err(failure)
    }

    /// A version's part of the context cache.
    fn contexts(&self, key: &WorkspaceKey, artifacts: &Artifacts, of: &Workspace) -> Arc<Contexts> {
        let weights = artifacts.weights.values().map(|tensor| (tensor.digest, tensor.dtype));
        let mut shared = self.shared.lock();
        let known = shared.contexts.entry((key.clone(), weights.collect())).or_default();
        let contexts = known.upgrade().unwrap_or_else(|| Arc::new(Contexts::new(&of.contexts)));
        *known = Arc::downgrade(&contexts);
        contexts
    }

    /// Versions come first, so a cache that finds no memory stays closed until the next staging.
    fn open_caches(&self) {
        let stream = self.stream.lock();
        for workspace in self.workspaces().iter().filter(|of| of.requirements.has_all_buckets) {
            if let Err(error) = workspace.open_cache(&stream, self.context_limit) {
                tracing::warn!(%error, "the context cache has no memory on the card");
            }
        }
    }

    /// A kernel's fault spoils the context, and every later wait on any of its streams fails. After
    /// any other error, such as a refused launch, the versions that serve are unharmed.
    fn staging_failure(&self, error: kernels::Error) -> Error {
        match failure(error) {
            Error::Device(why) if self.stream.lock().wait().is_ok() => {
                Error::Unsupported(format!("the card refused this version: {why}"))
            }
            other => other,
        }
    }

    fn check_memory<'a>(
        &self,
        stream: &Stream,
        artifacts: &Artifacts,
        missing: impl Iterator<Item = &'a Constant>,
        arena: usize,
    ) -> Result<(), kernels::Error> {
        let (contract, catalog) = (&artifacts.plan.contract, CatalogSize::of(artifacts));
        let sizes = missing.map(|c| (c.bytes(contract, &catalog), scratch_bytes(c, artifacts)));
        let (constants, scratch) = sizes
            .fold((0, 0), |(sum, most), (constants, scratch)| (sum + constants, scratch.max(most)));
        // What dropped models held is only free once the stream has passed their frees.
        stream.wait()?;
        let (free, total) = self.gpu.memory()?;
        let working = arena.max(scratch) + MARGIN;
        if constants + working <= free {
            return Ok(());
        }
        let [constants, working, free, total] =
            [constants, working, free, total].map(|bytes| bytes.div_ceil(1_000_000));
        Err(kernels::Error::OutOfMemory(format!(
            "this version needs {constants} MB for weights and catalog and {working} MB to work in, but {free} of the \
             card's {total} MB are free; lower `max_batch` or `beam`, or use a larger card"
        )))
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
        let shared = self.shared.lock();
        let arenas = shared
            .workspaces
            .values()
            .filter_map(Weak::upgrade)
            .map(|workspace| workspace.requirements.arena);
        let constants =
            shared.constants.values().filter_map(Weak::upgrade).map(|buffer| buffer.size());
        let masks = shared.masks.iter().filter(|(_, masks)| masks.strong_count() > 0);
        Some(
            arenas
                .chain(constants)
                .chain(masks.map(|(capacity, _)| capacity.bytes()))
                .sum::<usize>() as u64,
        )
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
