//! The versions that are staged, live or not.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use recogem_version::Pair;
use tokio::task::JoinHandle;

use crate::{blocking::OneThread, staged::Staged};

#[derive(Default)]
pub(crate) struct Registry {
    pub staged: Mutex<HashMap<Pair, Arc<Staged>>>,
    /// Stages new models, so that memory is claimed for one at a time.
    pub staging_model: OneThread,
    /// The same for a new catalog on a model that is staged. That may be a takedown, so it does not
    /// wait for a model.
    pub staging_catalog: OneThread,
    /// How many loads of a version keep the context cache from growing.
    pub context_pauses: Mutex<usize>,
    /// Tasks that wait for a dropped version's last request, and then free it.
    pub freeing: Mutex<Vec<JoinHandle<()>>>,
}

impl Registry {
    pub fn get(&self, pair: &Pair) -> Option<Arc<Staged>> {
        self.staged.lock().get(pair).cloned()
    }

    pub fn len(&self) -> usize {
        self.staged.lock().len()
    }
}
