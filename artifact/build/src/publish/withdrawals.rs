//! Keeping the takedowns that reach a channel while a whole catalog is being built for it.
//!
//! That catalog's file is older than they are, so it must not bring their items back.

use std::collections::HashSet;

use anyhow::Result;
use recogem_catalog::{Catalog, Listing};
use recogem_store::Store;
use recogem_version::{CatalogEntry, Draft};

use crate::{
    Recipe, Update,
    base::{fetch_catalog, read_base},
};

/// `draft`, which was built from `listing`, without the items that have been withdrawn between the
/// catalogs `old` and `new`. `None` if it has none of them.
pub(super) async fn carry_over(
    store: &Store,
    listing: &Listing,
    draft: &Draft,
    [old, new]: [&CatalogEntry; 2],
) -> Result<Option<Draft>> {
    let withdrawn = withdrawn_between(store, old, new).await?;
    if withdrawn.is_empty() {
        return Ok(None);
    }
    let listed = listing.rows().filter(|(id, _, on)| *on != Some(false) && withdrawn.contains(*id));
    let ids: Vec<_> = listed.map(|(id, ..)| id.to_owned()).collect();
    if ids.is_empty() {
        return Ok(None);
    }
    // The guards have passed these withdrawals once, or were overridden.
    let (name, update) = (&draft.outline.manifest.name, Some(Update::Withdraw(&ids)));
    let recipe = Recipe { name, update, force: true, ..Recipe::default() };
    let base = read_base(store, &recipe, draft.outline.clone()).await?;
    let amended = Recipe { base: Some(&base), ..recipe }.build()?.draft;
    Ok(Some(Draft { engines: draft.engines.clone(), ..amended }))
}

async fn withdrawn_between(
    store: &Store,
    old: &CatalogEntry,
    new: &CatalogEntry,
) -> Result<HashSet<String>> {
    if old.parts == new.parts {
        return Ok(HashSet::new());
    }
    if old.arrays().eq(new.arrays()) {
        let (before, after) = (withdrawn_by_updates(store, old), withdrawn_by_updates(store, new));
        return Ok(&after.await? - &before.await?);
    }
    let (old, new) = (fetch_catalog(store, old).await?, fetch_catalog(store, new).await?);
    [&old, &new].into_iter().try_for_each(Catalog::check_structure)?;
    let served = (0..old.len() as u32).filter(|&item| old.rank(item).is_some());
    let gone = |id: &&str| new.find(id).and_then(|item| new.rank(item)).is_none();
    Ok(served.map(|item| old.id(item)).filter(gone).map(String::from).collect())
}

/// The items whose newest update says that they are unavailable. It reads only the updates.
async fn withdrawn_by_updates(store: &Store, entry: &CatalogEntry) -> Result<HashSet<String>> {
    let mut withdrawn = HashSet::new();
    for (number, packing) in entry.updates.iter().enumerate() {
        let Some(blob) = entry.parts.get(&CatalogEntry::update_part(number)) else { continue };
        let blob = store.read(*blob, "an update of the catalog").await?;
        let rows = Catalog::unpack(entry.levels, &entry.columns, packing, &blob)?;
        for row in 0..rows.len() as u32 {
            match rows.rank(row) {
                Some(_) => withdrawn.remove(rows.id(row)),
                None => withdrawn.insert(rows.id(row).to_owned()),
            };
        }
    }
    Ok(withdrawn)
}
