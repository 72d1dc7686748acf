//! From a checkpoint, a catalog and a policy to a version.
//!
//! - A [`Checkpoint`] is a model's files, and a [`Listing`] is a catalog's file, as they were saved.
//! - A [`Recipe`] names the parts of a new version. Those that it leaves out come from its [`Base`],
//!   a version that is published already. An [`Update`] changes a few items of the base's catalog.
//! - Building a recipe gives a [`Draft`]: a version that has passed the gate, and is not yet stored.
//! - A [`Destination`] publishes the draft to a store, and points a channel at it.

mod array;
mod assemble;
mod base;
mod catalog;
mod checkpoint;
mod columns;
mod guards;
mod notes;
mod prompt;
mod publish;
mod recipe;
mod refit;
mod tensors;
mod update;

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
pub use array::{ArrayOptions, read_catalog};
pub use checkpoint::{Checkpoint, OpenOptions, StateTensor};
pub use columns::policy_columns;
pub use publish::Destination;
pub use recipe::{Base, Built, CatalogUse, Recipe};
pub use recogem_catalog::{Listing, Quotes, ReadOptions};
use recogem_contract::Policy;
pub use recogem_version::{Draft, Engine};
pub use refit::refit;
pub use update::Update;

/// Builds a version from parts in memory.
pub fn build(
    name: &str,
    checkpoint: &Checkpoint,
    catalog: &Listing,
    policy: &Policy,
) -> Result<Draft> {
    let (checkpoint, catalog, policy) = (Some(checkpoint), Some(catalog), Some(policy));
    Ok(Recipe { name, checkpoint, catalog, policy, ..Recipe::default() }.build()?.draft)
}

/// Builds a version from files. Without `policy`, the checkpoint's own `policy.yaml` is taken if
/// it has one. Only the columns that the policy uses are kept.
// Inline, for the same reason as `Policy::from_yaml`.
#[inline]
pub fn build_files(
    name: &str,
    checkpoint: &Path,
    catalog: &Path,
    policy: Option<&Path>,
) -> Result<Draft> {
    let checkpoint = Checkpoint::open(checkpoint)?;
    let policy = policy.or(checkpoint.policy_file()).map(read_policy).transpose()?;
    let policy = policy.unwrap_or_default();
    let options = ReadOptions { policy_columns: policy_columns(&policy), ..ReadOptions::default() };
    build(name, &checkpoint, &Listing::read_with(catalog, &options, &|_, _| {})?, &policy)
}

// Inline, for the same reason as `Policy::from_yaml`.
#[inline]
pub fn read_policy(path: &Path) -> Result<Policy> {
    let read = || {
        let text = fs::read_to_string(path)?;
        // That is what a failed export leaves, and the defaults have no filter.
        ensure!(!text.trim().is_empty(), "the policy is empty; write {{}} for every default");
        Ok(Policy::from_yaml(&text)?)
    };
    read().with_context(|| path.display().to_string())
}
