//! Puts a version on the card: checks for room, loads its kernels, uploads what no other version has,
//! and captures its graphs.

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::AtomicU64},
    time::Instant,
};

use parking_lot::Mutex;
use recogem_engine::{Artifacts, Error, benchmark::BatchSize};

use super::{
    Cuda,
    shared::{Shared, WorkspaceKey},
};
use crate::{
    bundle::cubins,
    catalog::CatalogSize,
    constant::Constant,
    error::failure,
    floor::Floors,
    footprint::Footprint,
    kernels::{self, Kernel, Stream, ops::Root},
    lane::Catalog,
    masks::Masks,
    model::Staged,
    schedule::Requirements,
    upload::{Content, scratch_bytes, upload},
    workspace::{Warming, Workspace},
};

/// Left free for graphs, kernels and libraries.
const MARGIN: usize = 256 << 20;

impl Cuda {
    /// See [`recogem_engine::benchmark::BenchDevice::stage_for`]. If `untimed`, no call is tuned, so fewer kernels are compiled.
    pub(crate) fn stage_buckets(
        &self,
        artifacts: &Artifacts,
        sizes: &[BatchSize],
        untimed: bool,
    ) -> Result<Staged, Error> {
        let key = (artifacts.plan.contract.digest(), sizes.to_vec());
        let known = {
            let mut shared = self.shared.lock();
            shared.prune();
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

    /// `known` is the contract's workspace, if another version has made it.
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
        let contexts = self.shared.lock().contexts(&key, artifacts, &workspace);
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
            contexts,
            context_tokens: self.context_tokens.clone(),
            rows: AtomicU64::default(),
        };
        staged.capture(&self.gpu, warming)?;
        self.shared.lock().workspaces.insert(key, Arc::downgrade(&workspace));
        let (upload, capture) = (uploaded - loaded, started.elapsed() - uploaded);
        tracing::info!(compiled, uploads, kernels = ?loaded, ?upload, ?capture, "staged on the card");
        Ok(staged)
    }

    /// The kernels that are left to compile while a version serves from the buckets of `first`. There
    /// are none if it cannot start early: beside another contract, or without room for two arenas.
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

    /// Compiles and loads kernels without the staging lock, and returns how many it compiled.
    pub(crate) fn compile(&self, kernels: &[Kernel]) -> Result<usize, Error> {
        let kernels = kernels.iter().cloned().collect();
        self.gpu.load(&kernels, &HashMap::new(), &self.disk).map_err(failure)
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

    /// Refuses a version unless the `missing` constants and `arena` more bytes fit on the card.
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
