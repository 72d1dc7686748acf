//! A catalog as a manifest lists it: the parts of a full build, and the updates made since.

use std::collections::BTreeMap;

use bytes::Bytes;
use rayon::prelude::*;
use recogem_catalog::{Catalog, ID_ENDS, ITEM_PARTS, Packing, Schema, trie_edges_part};
use serde::{Deserialize, Serialize};

use crate::{Blob, Error, Part};

/// How the name of an update's part starts.
const UPDATE: &str = "update.";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CatalogEntry {
    /// How many items there are once the updates are applied. The same holds for `available`.
    pub items: usize,
    pub available: usize,
    pub levels: usize,
    /// How the catalog's file spelt each level, if it had tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Vec<String>>,
    /// The quantizer run that made the SIDs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sid_space: Option<String>,
    /// Its counts of distinct values are those before the updates.
    pub columns: Schema,
    /// The catalog's arrays, and a blob for each of `updates`.
    pub parts: BTreeMap<String, Blob>,
    /// Small catalogs whose rows replace or add items, oldest first. A release that would not apply
    /// them refuses the manifest for this field.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub updates: Vec<Packing>,
}

impl CatalogEntry {
    /// The name in `parts` of the update with this number.
    pub fn update_part(number: usize) -> String {
        format!("{UPDATE}{number}")
    }

    /// The bytes of its parts.
    pub fn size(&self) -> u64 {
        self.parts.values().fold(0, |sum, blob| sum.saturating_add(blob.size))
    }

    /// About how many bytes [`CatalogEntry::open`] allocates, beside the parts that it is given.
    pub fn memory_to_open(&self) -> u64 {
        if self.updates.is_empty() { 0 } else { self.memory_to_change() }
    }

    /// About how many bytes it takes to change some items: a second copy of each array that moves,
    /// and a word for each item to work in. IDs and SIDs stay where they are unless items are added.
    pub fn memory_to_change(&self) -> u64 {
        let words = (self.items as u64).saturating_mul(size_of::<u32>() as u64);
        let size_of = |name: &&str| self.parts.get(*name).map_or(0, |blob| blob.size);
        let grown = size_of(&ID_ENDS) < words;
        let staying = if grown { 0 } else { ITEM_PARTS.iter().map(size_of).sum() };
        self.size().saturating_sub(staying).saturating_add(words)
    }

    /// How many edges each level of its trie has. With updates, that is an upper bound.
    pub fn edges(&self) -> Vec<usize> {
        let edges = |level| {
            let part = trie_edges_part(level);
            let added =
                self.updates.iter().flat_map(Packing::ranges).filter(|(name, _)| *name == part);
            let added: u64 = added.map(|(_, range)| range.end - range.start).sum();
            Some((self.parts.get(&part)?.size + added) as usize / size_of::<u32>())
        };
        (0..self.levels).map_while(edges).collect()
    }

    /// The catalog of these `parts`, with its updates applied. It has yet to pass the gate.
    pub fn open(&self, parts: BTreeMap<String, Bytes>) -> Result<Catalog, Error> {
        self.open_after([], parts)
    }

    /// Like [`CatalogEntry::open`]. If one of the catalogs that have passed the gate differs from this
    /// one only in its updates, the arrays that they share are not checked again.
    pub(crate) fn open_after<'a>(
        &self,
        passed: impl IntoIterator<Item = &'a Self>,
        parts: BTreeMap<String, Bytes>,
    ) -> Result<Catalog, Error> {
        let shares_arrays = |other: &Self| {
            (other.levels, &other.columns) == (self.levels, &self.columns)
                && other.arrays().eq(self.arrays())
        };
        self.apply_updates(parts, passed.into_iter().any(shares_arrays))
            .map_err(|why| Part::Catalog.error(why))
    }

    /// The parts that the last full build wrote, which is all but the updates.
    pub fn arrays(&self) -> impl Iterator<Item = (&String, &Blob)> {
        self.parts.iter().filter(|(name, _)| !name.starts_with(UPDATE))
    }

    fn apply_updates(
        &self,
        mut parts: BTreeMap<String, Bytes>,
        sound: bool,
    ) -> Result<Catalog, recogem_catalog::Error> {
        let blob = |number| parts.remove(&Self::update_part(number)).unwrap_or_default();
        let blobs: Vec<_> = (0..self.updates.len()).map(blob).collect();
        let base = Catalog::from_parts(self.levels, self.columns.clone(), parts)?;
        let base = if sound { base.assume_sound() } else { base };
        // The updates are joined first, so that the large arrays are written once.
        let updates = self.updates.par_iter().zip(&blobs);
        let updates = updates
            .map(|(packing, blob)| Catalog::unpack(self.levels, &self.columns, packing, blob));
        match updates.try_reduce_with(|older, newer| older.updated(&newer)).transpose()? {
            Some(rows) => base.check_structure().and_then(|()| base.updated(&rows)),
            None => Ok(base),
        }
    }
}
