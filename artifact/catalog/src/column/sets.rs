//! The ranks that have a column's values, one value or a run of them at a time.

use std::ops::Range;

use super::{Column, Kind};

/// Into how many bands of equal weight a column of numbers is cut.
const BANDS: usize = 16;

/// The ranks that have one value.
pub(super) enum Set<'a> {
    Bitmap(&'a [u32]),
    Ranks(&'a [u32]),
}

/// The bitmap of the ranks whose code is below `code`. Two of them give all that lies between, so
/// a range of prices visits single ranks only in the bands at its ends.
#[derive(Debug, Clone)]
pub(crate) struct Cut {
    pub code: u32,
    pub below: Vec<u32>,
}

impl Set<'_> {
    pub fn for_each(self, mut visit: impl FnMut(u32)) {
        match self {
            Self::Ranks(ranks) => ranks.iter().copied().for_each(visit),
            Self::Bitmap(words) => {
                for (at, mut word) in (0..).zip(words.iter().copied()) {
                    while word != 0 {
                        visit(32 * at + word.trailing_zeros());
                        word &= word - 1;
                    }
                }
            }
        }
    }
}

impl Column {
    /// The bitmap of the ranks that have one of `codes`.
    pub(crate) fn bitmap(&self, codes: &[Range<u32>]) -> Vec<u32> {
        let (mut bitmap, cuts) = (vec![0; self.words()], self.cuts());
        for codes in codes {
            let within = |cut: &&Cut| (codes.start..=codes.end).contains(&cut.code);
            let mut within = cuts.iter().filter(within);
            let Some((low, high)) = within.next().zip(within.next_back()) else {
                self.add(codes.clone(), &mut bitmap);
                continue;
            };
            let between = high.below.iter().zip(&low.below).map(|(high, low)| high & !low);
            bitmap.iter_mut().zip(between).for_each(|(to, word)| *to |= word);
            self.add(codes.start..low.code, &mut bitmap);
            self.add(high.code..codes.end, &mut bitmap);
        }
        bitmap
    }

    /// Worked out at the first call. Lists have none, since a rank may be on both sides of a cut.
    pub(crate) fn cuts(&self) -> &[Cut] {
        self.cuts.get_or_init(|| {
            if self.info.kind != Kind::Number || self.info.list || self.info.values < 2 * BANDS {
                return Vec::new();
            }
            let first = &self.first[..=self.info.values];
            let weight = first[self.info.values] as usize;
            let (mut below, mut last) = (vec![0; self.words()], 0);
            let cut = |band| {
                let code =
                    first.partition_point(|&at| (at as usize) < weight * band / BANDS) as u32;
                self.add(std::mem::replace(&mut last, code)..code, &mut below);
                Cut { code, below: below.clone() }
            };
            (0..=BANDS).map(cut).collect()
        })
    }

    fn add(&self, codes: Range<u32>, bitmap: &mut [u32]) {
        for set in self.sets(codes) {
            match set {
                Set::Bitmap(words) => {
                    bitmap.iter_mut().zip(words).for_each(|(to, word)| *to |= word)
                }
                ranks => ranks.for_each(|rank| bitmap[rank as usize / 32] |= 1 << (rank % 32)),
            }
        }
    }

    /// The length of a bitmap.
    fn words(&self) -> usize {
        self.trie.items.div_ceil(32) as usize
    }

    pub(super) fn sets(&self, codes: Range<u32>) -> impl Iterator<Item = Set<'_>> {
        let (sets, words): (&[u32], _) = (&self.sets, self.words());
        self.first[codes.start as usize..=codes.end as usize].windows(2).map(move |ends| {
            let set = &sets[ends[0] as usize..ends[1] as usize];
            if set.len() == words && words > 0 { Set::Bitmap(set) } else { Set::Ranks(set) }
        })
    }
}
