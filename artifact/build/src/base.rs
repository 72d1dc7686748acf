//! Reading from a store what a build needs of the version that it builds on.

use std::collections::BTreeMap;

use anyhow::Result;
use recogem_catalog::Catalog;
use recogem_store::Store;
use recogem_version::{CatalogEntry, Outline};

use crate::{Base, Checkpoint, Recipe, update::look_up};

pub(crate) async fn read_base(
    store: &Store,
    recipe: &Recipe<'_>,
    outline: Outline,
) -> Result<Base> {
    let manifest = &outline.manifest;
    let brings_tokenizer = recipe.checkpoint.is_some_and(Checkpoint::has_tokenizer);
    let tokenizer = match manifest.tokenizer.filter(|_| !brings_tokenizer) {
        Some(blob) => Some(store.read(blob, "the tokenizer").await?),
        None => None,
    };
    let looked_up = match recipe.update.filter(|_| !recipe.needs_base_catalog()) {
        Some(update) => look_up(store, &outline, update).await?,
        None => None,
    };
    let mut catalog = None;
    if recipe.needs_base_catalog() || recipe.update.is_some() && looked_up.is_none() {
        outline.check_catalog(catalog.insert(fetch_catalog(store, &manifest.catalog).await?))?;
    }
    Ok(Base { outline, tokenizer, catalog, looked_up })
}

/// Reads a stored catalog whole. It has yet to pass the gate.
pub(crate) async fn fetch_catalog(store: &Store, entry: &CatalogEntry) -> Result<Catalog> {
    let mut parts = BTreeMap::new();
    for (name, blob) in &entry.parts {
        parts.insert(name.clone(), store.read(*blob, &format!("catalog part `{name}`")).await?);
    }
    Ok(entry.open(parts)?)
}
