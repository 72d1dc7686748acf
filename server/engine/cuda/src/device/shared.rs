//! What the versions on a card share. The references are weak, so each thing lives only for as long as
//! some staged model holds it.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use recogem_contract::{Digest, Dtype};
use recogem_engine::{Artifacts, benchmark::BatchSize};

use crate::{
    context_cache::Contexts,
    kernels::Buffer,
    masks::{MaskCapacity, Masks},
    upload::Content,
    workspace::Workspace,
};

/// A contract, and the sizes that its buckets are limited to.
pub type WorkspaceKey = (Digest, Vec<BatchSize>);
type WeightsKey = Vec<(Digest, Dtype)>;

#[derive(Default)]
pub struct Shared {
    pub workspaces: HashMap<WorkspaceKey, Weak<Workspace>>,
    pub constants: HashMap<Content, Weak<Buffer>>,
    pub masks: HashMap<MaskCapacity, Weak<Mutex<Masks>>>,
    /// By the weights' digests, since a context is the same for any catalog.
    contexts: HashMap<(WorkspaceKey, WeightsKey), Weak<Contexts>>,
}

impl Shared {
    /// Removes the entries that no model holds any more.
    pub fn prune(&mut self) {
        self.workspaces.retain(|_, workspace| workspace.strong_count() > 0);
        self.constants.retain(|_, buffer| buffer.strong_count() > 0);
        self.masks.retain(|_, masks| masks.strong_count() > 0);
        self.contexts.retain(|_, contexts| contexts.strong_count() > 0);
    }

    /// A version's part of its workspace's context cache.
    pub fn contexts(
        &mut self,
        key: &WorkspaceKey,
        artifacts: &Artifacts,
        of: &Workspace,
    ) -> Arc<Contexts> {
        let weights = artifacts.weights.values().map(|tensor| (tensor.digest, tensor.dtype));
        let known = self.contexts.entry((key.clone(), weights.collect())).or_default();
        let contexts = known.upgrade().unwrap_or_else(|| Arc::new(Contexts::new(&of.contexts)));
        *known = Arc::downgrade(&contexts);
        contexts
    }

    /// The card's memory that versions hold, without the context caches.
    pub fn bytes(&self) -> usize {
        let workspaces = self.workspaces.values().filter_map(Weak::upgrade);
        let arenas = workspaces.map(|workspace| workspace.requirements.arena);
        let constants =
            self.constants.values().filter_map(Weak::upgrade).map(|buffer| buffer.size());
        let masks = self.masks.iter().filter(|(_, masks)| masks.strong_count() > 0);
        arenas.chain(constants).chain(masks.map(|(capacity, _)| capacity.bytes())).sum()
    }
}
