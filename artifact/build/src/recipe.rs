//! What goes into a build, and what comes out of it.

use anyhow::{Context, Result};
use bytes::Bytes;
use recogem_catalog::{Catalog, Listing};
use recogem_contract::Policy;
use recogem_version::{Draft, Outline};

use crate::{Checkpoint, Update, update::LookedUp};

/// Told what a build is doing, how much of that is done, and how much there is.
type Progress<'a> = &'a (dyn Fn(&str, u64, u64) + Sync);

/// What goes into a version. A part that is left out is kept from `base`.
#[derive(Clone, Copy, Default)]
pub struct Recipe<'a> {
    pub name: &'a str,
    pub checkpoint: Option<&'a Checkpoint>,
    pub catalog: Option<&'a Listing>,
    /// In place of `catalog`, changes a few items of the base's.
    pub update: Option<Update<'a>>,
    pub policy: Option<&'a Policy>,
    pub base: Option<&'a Base>,
    /// Labels the catalog with the quantizer run that made it, and likewise a checkpoint that has
    /// no label of its own.
    pub sid_space: Option<&'a str>,
    /// Takes a catalog that remaps, drops or withdraws most of the base's items, changes one of its
    /// columns, or lacks a level.
    pub force: bool,
    pub progress: Option<Progress<'a>>,
}

/// What a build needs of the version that it builds on. Its tensors stay in the store.
#[derive(Debug, Clone)]
pub struct Base {
    pub outline: Outline,
    pub tokenizer: Option<Bytes>,
    /// Present if [`Recipe::needs_base_catalog`], or for an update that is not `looked_up`.
    pub catalog: Option<Catalog>,
    /// What an update needs of a catalog that is not read whole.
    pub looked_up: Option<LookedUp>,
}

#[derive(Debug, Clone)]
pub struct Built {
    pub draft: Draft,
    /// The prompt of a short history, as text and as tokens, if the model reads tokens.
    pub example: Option<(String, Vec<u32>)>,
    /// Likewise for each profile with a prompt of its own, by name.
    pub profile_examples: Vec<(String, (String, Vec<u32>))>,
    pub(crate) checkpoint_notes: Vec<String>,
}

/// What a recipe does with its base's catalog.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CatalogUse {
    Kept,
    /// It changes a few items.
    Edited,
    Replaced,
}

impl Recipe<'_> {
    pub fn catalog_use(&self) -> CatalogUse {
        match (self.catalog, self.update) {
            (Some(_), _) => CatalogUse::Replaced,
            (None, Some(_)) => CatalogUse::Edited,
            (None, None) => CatalogUse::Kept,
        }
    }

    /// Whether the base's catalog must be read whole: to compare a new one with it, or to check it
    /// against a new contract. A refit needs neither, and an update mostly does not.
    pub fn needs_base_catalog(&self) -> bool {
        match self.catalog {
            Some(_) => !self.force,
            None => self.policy.is_some(),
        }
    }

    /// The base, for a `part` that the recipe leaves out.
    pub(crate) fn base_for(&self, part: &str) -> Result<&Base> {
        self.base.with_context(|| format!("a version needs {part}, or a version to build on"))
    }

    pub(crate) fn report(&self, stage: &str, done: u64, total: u64) {
        self.progress.inspect(|progress| progress(stage, done, total));
    }
}
