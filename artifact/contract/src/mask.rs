//! The ranks that a filter allows, in a form that counts any range of them at once.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

/// A set of a [`Trie`](crate::Trie)'s ranks.
#[derive(Debug)]
pub struct Mask {
    id: u64,
    items: u32,
    bits: Vec<u32>,
    counts: Vec<u32>,
}

impl Mask {
    /// `bits` has a word for every 32 ranks, the first rank in bit 0. Words that it lacks are
    /// zero, and bits from `items` on are dropped.
    pub fn from_bits(items: u32, bits: impl IntoIterator<Item = u32>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let mut words = vec![0; items as usize / 32 + 1];
        words.iter_mut().zip(bits).for_each(|(word, bits)| *word = bits);
        words[items as usize / 32] &= below(items);
        let mut all = 0;
        let counts = words.iter().map(|word| {
            all += word.count_ones();
            all - word.count_ones()
        });
        Self {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            items,
            counts: counts.collect(),
            bits: words,
        }
    }

    pub fn from_fn(items: u32, mut allows: impl FnMut(u32) -> bool) -> Self {
        let word = |start: u32| {
            let ranks = start..items.min(start.saturating_add(32));
            ranks.fold(0, |word, rank| word | u32::from(allows(rank)) << (rank % 32))
        };
        Self::from_bits(items, (0..items).step_by(32).map(word))
    }

    /// Never zero, and never that of another mask of this process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How many items there are, allowed or not.
    pub fn items(&self) -> u32 {
        self.items
    }

    /// Word i holds the bits of ranks `32 * i..32 * (i + 1)`. There are `items / 32 + 1`, so that the
    /// end of the last range has a word too.
    pub fn bits(&self) -> &[u32] {
        &self.bits
    }

    /// For each word of [`Mask::bits`], how many bits are set before it.
    pub fn counts(&self) -> &[u32] {
        &self.counts
    }

    pub fn allows(&self, rank: u32) -> bool {
        self.bits[rank as usize / 32] >> (rank % 32) & 1 == 1
    }

    /// How many of `ranks` are allowed.
    pub fn count(&self, ranks: Range<u32>) -> u32 {
        self.before(ranks.end) - self.before(ranks.start)
    }

    /// How many items are allowed in all.
    pub fn allowed(&self) -> u32 {
        self.before(self.items)
    }

    fn before(&self, rank: u32) -> u32 {
        let word = rank as usize / 32;
        self.counts[word] + (self.bits[word] & below(rank)).count_ones()
    }
}

/// The bits of a word that come before this rank's.
fn below(rank: u32) -> u32 {
    (1 << (rank % 32)) - 1
}
