//! The values that a boost multiplies, indexed so that the best *allowed* item under a SID prefix
//! is found without reading every item under it.
//!
//! Items are named by their ranks in the [`Trie`], so a prefix's items are one range of ranks.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{Mask, Trie, TrieLevel};

/// One boost's values in one catalog. Higher is better.
#[derive(Debug)]
pub struct BoostTable {
    /// Each item's value, by rank.
    pub items: Vec<f32>,
    /// For each level and edge of the trie, the highest value of all items under the edge.
    pub edges: Vec<Vec<f32>>,
    /// The tree for requests that have no mask.
    pub unmasked: Arc<MaxTree>,
    masked: Mutex<Trees>,
}

/// Each mask's tree, by the mask's ID. A tree is kept for as long as its mask lives.
type Trees = HashMap<u64, (Weak<Mask>, Arc<MaxTree>)>;

/// A segment tree over the words of a mask. A leaf is the highest value among a word's allowed
/// items, or -∞ if it has none.
#[derive(Debug)]
pub struct MaxTree {
    id: u64,
    nodes: Vec<f32>,
}

impl BoostTable {
    /// `items` has a finite value for each of the trie's items.
    pub fn new(trie: &Trie, items: Vec<f32>) -> Self {
        let mut edges = Vec::from_iter(trie.levels.iter().map(|l| vec![0.0; l.codes.len()]));
        fill_edges(&trie.levels, &mut edges, &items, 0, 0..trie.items);
        let unmasked = Arc::new(MaxTree::new(&items, None));
        Self { items, edges, unmasked, masked: Mutex::default() }
    }

    /// The tree for requests with this mask. The first call for a mask reads every allowed item.
    pub fn tree(&self, mask: Option<&Arc<Mask>>) -> Arc<MaxTree> {
        let Some(mask) = mask else { return self.unmasked.clone() };
        if let Some((_, tree)) = self.trees().get(&mask.id()) {
            return tree.clone();
        }
        let entry = (Arc::downgrade(mask), Arc::new(MaxTree::new(&self.items, Some(mask))));
        let mut trees = self.trees();
        trees.retain(|_, (mask, _)| mask.strong_count() > 0);
        trees.entry(mask.id()).or_insert(entry).1.clone()
    }

    /// Whether [`BoostTable::tree`] would return at once.
    pub fn has_tree(&self, mask: &Mask) -> bool {
        self.trees().contains_key(&mask.id())
    }

    /// The highest value among the `ranks` that `mask` allows, or -∞. `tree` is that mask's.
    pub fn highest(&self, mask: Option<&Mask>, tree: &MaxTree, ranks: Range<u32>) -> f32 {
        let (first, last) = (ranks.start as usize / 32, ranks.end as usize / 32);
        let (from_start, below_end) = (u32::MAX << (ranks.start % 32), (1 << (ranks.end % 32)) - 1);
        let in_word = |word, bits| highest_in_word(&self.items, mask, word, bits);
        if first == last {
            return in_word(first, from_start & below_end);
        }
        in_word(first, from_start).max(in_word(last, below_end)).max(tree.highest(first + 1..last))
    }

    fn trees(&self) -> MutexGuard<'_, Trees> {
        self.masked.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl MaxTree {
    /// The nodes of the tree for a catalog of so many items. They take as many bytes as its mask.
    pub fn len_for(items: usize) -> usize {
        2 * (items / 32 + 1)
    }

    fn new(items: &[f32], mask: Option<&Mask>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let mut nodes = vec![f32::NEG_INFINITY; Self::len_for(items.len())];
        // A query scans the word that its range ends in, so the last, partial word needs no leaf.
        let words = items.len() / 32;
        for word in 0..words {
            nodes[Self::index(0, word)] = highest_in_word(items, mask, word, u32::MAX);
        }
        for height in 1..usize::BITS {
            for i in 0..words >> height {
                let [left, right] = [2 * i, 2 * i + 1].map(|i| nodes[Self::index(height - 1, i)]);
                nodes[Self::index(height, i)] = left.max(right);
            }
        }
        Self { id: NEXT.fetch_add(1, Ordering::Relaxed), nodes }
    }

    /// Where the node for words `i << height..(i + 1) << height` is. Nodes are stored in order, each
    /// between its two subtrees, so that a reader need not know how many there are.
    fn index(height: u32, i: usize) -> usize {
        ((2 * i + 1) << height) - 1
    }

    fn highest(&self, Range { mut start, mut end }: Range<usize>) -> f32 {
        let (mut best, mut height) = (f32::NEG_INFINITY, 0);
        while start < end {
            if start % 2 == 1 {
                best = best.max(self.nodes[Self::index(height, start)]);
            }
            if end % 2 == 1 {
                best = best.max(self.nodes[Self::index(height, end - 1)]);
            }
            (start, end, height) = (start.div_ceil(2), end / 2, height + 1);
        }
        best
    }

    /// No other tree of this process has the same ID.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn nodes(&self) -> &[f32] {
        &self.nodes
    }
}

/// The highest value among the items of one word of the mask that it allows and `bits` selects.
fn highest_in_word(items: &[f32], mask: Option<&Mask>, word: usize, bits: u32) -> f32 {
    let mut bits = bits & mask.map_or(u32::MAX, |mask| mask.bits()[word]);
    let mut best = f32::NEG_INFINITY;
    while bits != 0 {
        best = best.max(items[32 * word + bits.trailing_zeros() as usize]);
        bits &= bits - 1;
    }
    best
}

/// Writes the highest value under each edge below `node`, and returns the highest of its `ranks`.
fn fill_edges(
    levels: &[TrieLevel],
    best: &mut [Vec<f32>],
    items: &[f32],
    node: u32,
    ranks: Range<u32>,
) -> f32 {
    let edges = levels.first().map_or(0..0, |level| level.edges(node));
    if edges.is_empty() {
        let values = &items[ranks.start as usize..ranks.end as usize];
        return values.iter().copied().fold(f32::MIN, f32::max);
    }
    edges.clone().fold(f32::MIN, |highest, edge| {
        let under = levels[0].ranks_under(edge, &edges, ranks.end);
        best[0][edge] = fill_edges(&levels[1..], &mut best[1..], items, edge as u32, under);
        highest.max(best[0][edge])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(items: u32) -> BoostTable {
        let trie = Trie::from_sorted(1, (0..items).map(|_| &[0][..]));
        BoostTable::new(&trie, (0..items).map(|i| (i * 7919 % 1009) as f32 - 500.0).collect())
    }

    #[test]
    fn the_highest_of_every_range_equals_a_scan() {
        for items in [0, 31, 64, 421] {
            let table = table(items);
            let sparse = Mask::from_fn(items, |rank| rank % 5 == 1 && !(90..200).contains(&rank));
            for mask in [None, Some(Arc::new(sparse))] {
                let (tree, mask) = (table.tree(mask.as_ref()), mask.as_deref());
                for start in 0..=items {
                    let mut scanned = f32::NEG_INFINITY;
                    for end in start..=items {
                        assert_eq!(table.highest(mask, &tree, start..end), scanned);
                        if end < items && mask.is_none_or(|mask| mask.allows(end)) {
                            scanned = scanned.max(table.items[end as usize]);
                        }
                    }
                }
            }
        }
    }

    #[test]
    fn a_tree_is_made_once_and_freed_after_its_mask() {
        let table = table(99);
        let [first, second] = [(); 2].map(|()| Arc::new(Mask::from_fn(99, |_| true)));
        let tree = Arc::downgrade(&table.tree(Some(&first)));
        assert!(table.has_tree(&first) && !table.has_tree(&second));
        assert_eq!(table.tree(Some(&first)).id(), tree.upgrade().unwrap().id());
        drop(first);
        table.tree(Some(&second));
        assert!(tree.upgrade().is_none());
    }
}
