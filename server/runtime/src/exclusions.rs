//! The items that a request leaves out, in a form that the search takes.
//!
//! An engine takes up to [`MAX_EXCLUDED`] items as a list. Any more go into a mask, as a filter's
//! items do, so the search always knows of them all and no list comes out short.

use recogem_catalog::Catalog;
use recogem_contract::Mask;
use recogem_engine::MAX_EXCLUDED;

/// Whether a query can have a mask, on a catalog of `available` items with or without columns.
pub fn needs_masks(has_columns: bool, available: usize) -> bool {
    has_columns || available > MAX_EXCLUDED
}

/// The trie ranks of those of `items` that are available: ascending, and each once.
pub(crate) fn ranks(catalog: &Catalog, items: impl Iterator<Item = u32>) -> Vec<u32> {
    let mut ranks: Vec<_> = items.filter_map(|item| catalog.rank(item)).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

/// What `filter` allows of a trie's `items`, without the `excluded` ranks.
pub(crate) fn mask_without(items: u32, filter: Option<&Mask>, excluded: &[u32]) -> Mask {
    let mut bits = match filter {
        Some(filter) => filter.bits().to_vec(),
        None => vec![u32::MAX; items as usize / 32 + 1],
    };
    for rank in excluded {
        bits[*rank as usize / 32] &= !(1 << (rank % 32));
    }
    Mask::from_bits(items, bits)
}
