//! Staging versions beside the live one, switching to them, and freeing them.

use std::{
    collections::BTreeSet,
    mem,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use recogem_engine::Error::Device;
use recogem_version::{Blob, Manifest, Pair, Version};
use tokio::runtime::Handle;

use crate::{
    Runtime, StageError,
    blocking::{self, OneThread},
    live::{Hold, Route},
    staged::Staged,
    switch::{Switch, SwitchError},
};

/// A version to stage.
#[derive(Clone)]
pub enum Source {
    Open(Box<Version>),
    /// A folder that holds its blobs, and those of them that have just been hashed.
    Folder(PathBuf, Pair, BTreeSet<Blob>),
}

impl From<Version> for Source {
    fn from(version: Version) -> Self {
        Self::Open(Box::new(version))
    }
}

impl Source {
    fn pair(&self) -> Pair {
        match self {
            Self::Open(version) => version.pair(),
            Self::Folder(_, pair, _) => *pair,
        }
    }

    fn manifest(&self) -> Result<Manifest, recogem_version::Error> {
        match self {
            Self::Open(version) => Ok(version.manifest.clone()),
            Self::Folder(folder, pair, _) => Manifest::read(folder, pair.model),
        }
    }
}

impl Runtime {
    /// Gates, loads and probes a version, off the request path.
    pub async fn stage(&self, source: impl Into<Source>) -> Result<(), StageError> {
        let source = source.into();
        if self.0.registry.get(&source.pair()).is_some() {
            return Ok(());
        }
        let freeing = mem::take(&mut *self.0.registry.freeing.lock());
        futures::future::join_all(freeing).await;
        let (runtime, span) = (self.clone(), tracing::Span::current());
        blocking::run(move || {
            let thread = runtime.staging_thread(&source);
            let runtime = runtime.clone();
            let stage = move || span.in_scope(|| runtime.stage_now(source));
            // Tokio waits for its own threads when it shuts down, and so for this staging too.
            Handle::current().block_on(thread.run(stage))
        })
        .await
    }

    /// Reads the version's manifest, which may block.
    fn staging_thread(&self, source: &Source) -> &OneThread {
        match source.manifest().is_ok_and(|manifest| self.holds_model(&manifest)) {
            true => &self.0.registry.staging_catalog,
            false => &self.0.registry.staging_model,
        }
    }

    fn stage_now(&self, source: Source) -> Result<(), StageError> {
        let (registry, metrics, pair) = (&self.0.registry, &self.0.metrics, source.pair());
        if let Some(why) = self.failure() {
            return Err(StageError::Broken(why));
        }
        if registry.get(&pair).is_some() {
            return Ok(());
        }
        let start = Instant::now();
        let staged = self.load_beside_contexts(source);
        metrics.staging_ended(staged.is_ok());
        if let Err(StageError::Engine(error @ Device(_))) = &staged {
            self.0.queue.fail(error.to_string());
        }
        let (staged, seconds) = (staged?, start.elapsed().as_secs_f64());
        metrics.staging_seconds.observe(seconds);
        let (version, compiled) = (&staged.version.name, staged.model.compiled());
        tracing::info!(%version, digest = %pair, compiled, "staged in {seconds:.3} s");
        registry.staged.lock().insert(pair, Arc::new(staged));
        Ok(())
    }

    /// Counts a version that failed before it reached [`Runtime::stage`].
    pub fn note_rejected(&self) {
        self.0.metrics.staging_ended(false);
    }

    /// The context cache gives way if the version needs its memory.
    fn load_beside_contexts(&self, source: Source) -> Result<Staged, StageError> {
        if self.0.device.context_cache().is_none() {
            return self.load(source);
        }
        let pause = self.pause_context_cache();
        let staged = match self.load(source.clone()) {
            Err(error) if error.is_lack_of_room() && pause.empty() => self.load(source),
            other => other,
        }?;
        drop(pause);
        staged.compute_templates()?;
        Ok(staged)
    }

    fn load(&self, source: Source) -> Result<Staged, StageError> {
        let version = match source {
            Source::Open(version) => *version,
            Source::Folder(folder, pair, hashed) => {
                Version::open_with(&folder, pair, &self.staged(), &hashed)?
            }
        };
        // A contract's kernels are the same for all its versions.
        let is_new = self.staged().iter().all(|other| other.plan.contract != version.plan.contract);
        Staged::new(&*self.0.device, self.0.device.exact().filter(|_| is_new), version)
    }

    /// Lifts the fence, and sends every request that is admitted from now on by this route.
    pub fn switch(&self, to: &Switch) -> Result<(), SwitchError> {
        // Holding the registry keeps `retain` from dropping a version that is about to serve.
        let registry = self.0.registry.staged.lock();
        let find = |pair| registry.get(&pair).cloned().ok_or(SwitchError::NotStaged(pair));
        let stable = find(to.stable)?;
        let canary = to.canary.map(|(pair, percent)| Ok((find(pair)?, percent))).transpose()?;
        let hold = match self.0.live.route() {
            Some(now) if now.epoch > to.epoch => {
                return Err(SwitchError::Backwards { asked: to.epoch, current: now.epoch });
            }
            Some(now) if now.epoch == to.epoch => {
                let canary = now.canary.as_ref().map(|(c, percent)| (c.version.pair(), *percent));
                if (now.stable.version.pair(), canary) != (to.stable, to.canary) {
                    return Err(SwitchError::Taken(to.epoch));
                }
                now.hold.clone()
            }
            _ => {
                tracing::info!(version = %stable.version.name, epoch = to.epoch, "serving");
                Arc::new(Hold::new(to.epoch, to.hold))
            }
        };
        let route = Arc::new(Route { epoch: to.epoch, stable, canary, hold, slow: to.slow });
        self.0.live.state.send_modify(|state| (state.route, state.fenced) = (Some(route), false));
        Ok(())
    }

    /// Refuses requests and closes connections until the next switch.
    pub fn fence(&self) {
        self.0.live.state.send_modify(|state| state.fenced = true);
    }

    /// Drops the versions that are neither in `keep` nor live. Each is freed after its last
    /// request, and never by that request, since freeing can take long.
    pub fn retain(&self, keep: &[Pair]) {
        let mut staged = self.0.registry.staged.lock();
        let route = self.0.live.route();
        let live = |pair: &Pair| route.as_ref().is_some_and(|route| route.uses(pair));
        for (_, dropped) in staged.extract_if(|pair, _| !keep.contains(pair) && !live(pair)) {
            let runtime = self.clone();
            self.0.registry.freeing.lock().push(tokio::spawn(async move {
                while Arc::strong_count(&dropped) > 1 && runtime.failure().is_none() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                blocking::run(move || drop(dropped)).await;
            }));
        }
    }

    /// For a server with no operator: stages a version and serves it in a new epoch. The version
    /// before it stays staged while there is room, so going back only swaps a pointer.
    pub async fn activate(&self, source: impl Into<Source>) -> Result<u64, StageError> {
        let source = source.into();
        let stable = source.pair();
        self.prepare(source).await?;
        let before = self.0.live.route().map(|route| (route.epoch, route.stable.version.pair()));
        let epoch = self.0.epochs.next(before.map_or(0, |(epoch, _)| epoch)).await;
        self.switch(&Switch { epoch, stable, canary: None, hold: Duration::ZERO, slow: None })?;
        self.retain(before.map(|(_, pair)| pair).as_slice());
        Ok(epoch)
    }

    /// Stages a version for [`Runtime::activate`], and frees those that are not live if it has to.
    pub async fn prepare(&self, source: impl Into<Source>) -> Result<(), StageError> {
        let source = source.into();
        match self.stage(source.clone()).await {
            Err(error) if error.is_lack_of_room() && self.0.registry.len() > 1 => {
                self.retain(&[]);
                self.stage(source).await
            }
            other => other,
        }
    }

    /// Ends the hold of `epoch` and earlier ones, and says how long the current epoch's lasted.
    pub fn release(&self, epoch: u64) -> Duration {
        self.0
            .live
            .release(epoch, |held| self.0.metrics.cutover_seconds.observe(held.as_secs_f64()))
    }

    /// The version that answers all users but a canary's.
    pub fn stable(&self) -> Option<Version> {
        self.0.live.route().map(|route| route.stable.version.clone())
    }

    pub fn stable_pair(&self) -> Option<Pair> {
        self.0.live.route().map(|route| route.stable.version.pair())
    }

    /// Whether a staged version has this one's weights and policy.
    pub fn holds_model(&self, manifest: &Manifest) -> bool {
        let staged = self.0.registry.staged.lock();
        staged.values().any(|staged| staged.version.manifest.same_model(manifest))
    }

    /// The versions that are staged, live or not.
    pub fn staged(&self) -> Vec<Version> {
        self.0.registry.staged.lock().values().map(|staged| staged.version.clone()).collect()
    }
}
