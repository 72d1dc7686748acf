//! Changing a few items of a stored catalog.
//!
//! A large catalog's parts stay as they are. The changed rows are stored beside them as a small
//! catalog of their own, which a server applies when it opens the version. Each new update is joined
//! with the last one until that has a thousandth of the catalog's bytes. A small catalog, a large
//! update, or one too many is instead applied here, and stored as a full build would be.

mod look_up;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
pub use look_up::LookedUp;
pub(crate) use look_up::look_up;
use recogem_catalog::{Catalog, ItemState, Listing, Schema, is_remapped};
use recogem_version::{Blob, CatalogEntry};

use crate::guards;

/// A stored update grows to this share of the catalog's bytes at most.
const SHARE: u64 = 1000;
/// How many unknown IDs an error lists.
const LISTED: usize = 10;

#[derive(Debug, Clone, Copy)]
pub enum Update<'a> {
    /// Each row replaces the item with its ID, or adds one. One that does not say whether its item is
    /// available leaves that as it is.
    Rows(&'a Listing),
    /// These items become unavailable.
    Withdraw(&'a [String]),
}

/// The rows of an update, and the counts of the catalog once it has them.
pub(crate) struct Indexed {
    /// `None` if nothing changes.
    pub rows: Option<Catalog>,
    items: usize,
    available: usize,
}

impl<'a> Update<'a> {
    pub(crate) fn ids(self) -> Vec<&'a str> {
        match self {
            Self::Rows(listing) => listing.rows().map(|(id, ..)| id).collect(),
            Self::Withdraw(ids) => {
                let mut ids: Vec<_> = ids.iter().map(String::as_str).collect();
                ids.sort_unstable();
                ids.dedup();
                ids
            }
        }
    }

    /// `before` has what the catalog of `base` says of each of [`Update::ids`].
    pub(crate) fn index(
        self,
        base: &CatalogEntry,
        before: &[Option<ItemState>],
        force: bool,
    ) -> Result<Indexed> {
        let (ids, mut items, mut available) = (self.ids(), base.items, base.available);
        let listing = match self {
            Self::Rows(listing) => {
                let as_before =
                    before.iter().map(|state| state.as_ref().is_none_or(|s| s.available));
                listing.clone().or_available(as_before)
            }
            Self::Withdraw(_) => {
                check_known(&ids, before)?;
                let states = ids.iter().copied().zip(before.iter().flatten());
                let served: Vec<_> = states
                    .filter(|(_, state)| state.available)
                    .map(|(id, state)| (id, &state.sid[..]))
                    .collect();
                if served.is_empty() {
                    return Ok(Indexed { rows: None, items, available });
                }
                Listing::withdrawing(served, &base.columns)?
            }
        };
        let rows = listing.index(base.levels)?;
        check_kinds(&base.columns, rows.schema())?;

        let (mut withdrawn, mut remapped) = (0, 0);
        for (id, old) in ids.iter().zip(before) {
            let Some(new) = rows.state_of(id) else { continue };
            let was_available = old.as_ref().is_some_and(|old| old.available);
            items += usize::from(old.is_none());
            available =
                (available + usize::from(new.available)).saturating_sub(was_available.into());
            withdrawn += usize::from(was_available && !new.available);
            remapped +=
                usize::from(old.as_ref().is_some_and(|old| is_remapped(&old.sid, &new.sid)));
        }
        ensure!(available > 0, "this would leave no item available");
        if !force {
            guards::check_withdrawn(withdrawn, base.available)?;
            guards::check_remapped(remapped, 0, base.items)?;
        }
        Ok(Indexed { rows: Some(rows), items, available })
    }
}

impl Indexed {
    /// `base` with the rows as its newest update, and the blob that holds them. `last` is the newest
    /// so far, if it may grow.
    pub fn append(
        &self,
        base: &CatalogEntry,
        last: Option<&Catalog>,
    ) -> Result<(CatalogEntry, Option<Bytes>)> {
        let mut entry =
            CatalogEntry { items: self.items, available: self.available, ..base.clone() };
        let Some(rows) = &self.rows else { return Ok((entry, None)) };
        let joined = last.map(|last| last.updated(rows)).transpose()?;
        let joined = joined
            .and_then(|joined| joined.pack())
            .filter(|(_, blob)| may_grow(base, blob.len() as u64));
        if joined.is_some() {
            entry.updates.pop();
        }
        let (packing, blob) = joined
            .or_else(|| rows.pack())
            .context("the update is too large; pass the whole --catalog")?;
        entry.parts.insert(CatalogEntry::update_part(entry.updates.len()), Blob::of(&blob));
        entry.updates.push(packing);
        Ok((entry, Some(blob)))
    }
}

/// Whether a stored update of this size is small enough to be read and written again with the next.
fn may_grow(catalog: &CatalogEntry, size: u64) -> bool {
    size <= catalog.size() / SHARE
}

/// A mistyped ID must not pass for a takedown.
fn check_known(ids: &[&str], before: &[Option<ItemState>]) -> Result<()> {
    ensure!(!ids.is_empty(), "there is no ID to withdraw");
    let unknown: Vec<_> = ids
        .iter()
        .zip(before)
        .filter(|(_, state)| state.is_none())
        .map(|(id, _)| format!("{id:?}"))
        .collect();
    if !unknown.is_empty() {
        let more =
            unknown.len().checked_sub(LISTED + 1).map(|more| format!(" and {} more", more + 1));
        let listed = unknown[..unknown.len().min(LISTED)].join(", ");
        bail!(
            "the catalog has no item {listed}{}, so nothing was withdrawn",
            more.unwrap_or_default()
        );
    }
    Ok(())
}

fn check_kinds(old: &Schema, new: &Schema) -> Result<()> {
    let names =
        |schema: &Schema| schema.kept.iter().map(|info| info.name.clone()).collect::<Vec<_>>();
    ensure!(
        names(old) == names(new),
        "the update has the columns {:?}, but the catalog {:?}",
        names(new),
        names(old)
    );
    for (old, new) in old.kept.iter().zip(&new.kept) {
        ensure!(
            old.kind == new.kind && (old.list || !new.list),
            "`{}` holds {old} in the catalog, but {} in the update. To change that, pass the \
             whole --catalog",
            old.name,
            new.explained()
        );
    }
    Ok(())
}
