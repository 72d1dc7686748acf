//! What a search keeps between its steps, as `u32`s. `beam.cuh` describes each word.

use std::{mem::offset_of, ops::Range};

use bytemuck::{Pod, Zeroable};

use crate::{
    Kernel, Ptr,
    layout::{OnDevice, device_struct},
};

/// The words between a beam's codes and its ancestors. Its key comes before its codes.
const STATE: [&str; 10] = [
    "TOKEN",
    "FIRST_EDGE",
    "CHILDREN",
    "TAIL",
    "END",
    "EXCLUDED",
    "EXCLUDED_END",
    "DRAW",
    "BEST",
    "LIVE_ROW",
];

/// The state of the beams that enter a step, a row each.
#[derive(Debug, Clone, Copy, Default)]
pub struct Beams {
    pub ptr: Ptr,
    pub levels: usize,
    pub step: usize,
    /// Whether a beam keeps the tokens that it was fed, for the repetition penalty.
    pub echo: bool,
}

/// The one beam of a request in step 0. The default is dead, and nothing survives it.
#[derive(Debug, Clone, Default)]
pub struct Root {
    /// Its candidates.
    pub children: u32,
    /// How many items the catalog's trie has.
    pub items: u32,
    /// Where its exclusions are among the batch's lists.
    pub excluded: Range<u32>,
}

impl Beams {
    pub fn words(&self) -> usize {
        1 + self.levels + STATE.len() + (self.step << u8::from(self.echo))
    }

    /// A survivor of the last step is only its score and its codes. A request's scores come first.
    pub fn result_words(levels: usize) -> usize {
        1 + levels
    }

    /// Has the compiler check that a kernel lays out these beams and their [`Rules`] as this file does.
    pub(super) fn expected_by(&self, mut kernel: Kernel) -> Kernel {
        kernel.expected.structs.push(RulesHead::LAYOUT);
        let state = STATE.into_iter().chain(["ANCESTORS"]).zip(1 + self.levels..);
        kernel.expecting(state).expecting([
            ("sizeof(Backpointer)", size_of::<Backpointer>()),
            ("OFFSET_OF(Backpointer, parent)", offset_of!(Backpointer, parent)),
            ("OFFSET_OF(Backpointer, slot)", offset_of!(Backpointer, slot)),
            ("KEY", 0),
            ("CODES", 1),
            ("BEAM_WORDS", self.words()),
            ("sizeof(Rules)", 4 * Rules::words(self.levels)),
            ("OFFSET_OF(Rules, prefix)", RulesHead::LAYOUT.size),
            ("OFFSET_OF(Rules, widths)", RulesHead::LAYOUT.size + 4 * self.levels),
        ])
    }
}

impl Root {
    /// In step 0, a request's number is its live row.
    pub fn write(&self, request: usize, beam: &mut [u32]) {
        let Self { children, items, ref excluded } = *self;
        let (head, state) =
            beam.split_last_chunk_mut::<{ STATE.len() }>().expect("a beam has its state");
        head.fill(u32::MAX);
        head[0] = if children == 0 { f32::NEG_INFINITY } else { 0.0 }.to_bits();
        *state = STATE.map(|word| match word {
            "LIVE_ROW" => request as u32,
            "CHILDREN" => children,
            "END" => items,
            "EXCLUDED" => excluded.start,
            "EXCLUDED_END" => excluded.end,
            _ => 0,
        });
    }
}

/// A survivor, as its parent's row among the request's and which of that parent's candidates it is.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Backpointer {
    pub parent: u32,
    pub slot: u32,
    pub logprob: f32,
}

impl Backpointer {
    /// Fills a step's list after its last survivor.
    pub const NONE: Self = Self { parent: u32::MAX, slot: 0, logprob: 0.0 };
}

/// Where a request's filter is on the card. The default allows every item.
#[derive(Debug, Clone, Copy, Default)]
pub struct Filter {
    /// For each 32 ranks of the catalog, the bits of those that are allowed and how many are
    /// allowed before them.
    pub mask: Option<Ptr>,
    /// With a mask and a boost: as [`super::Boosts::tree`], over the items that the mask allows.
    pub boost_tree: Option<Ptr>,
}

/// What one request asks of the search.
#[derive(Debug, Clone, Copy, Default)]
pub struct Rules<'a> {
    pub filter: Filter,
    /// Where the [`Backpointer`]s of all steps go, if they are wanted.
    pub backpointers: Option<Ptr>,
    /// Whether `backpointers` already names each step's survivors, which then take the place of selection.
    pub given: bool,
    /// Most survivors of a step.
    pub beam: u32,
    /// How many results its [`super::Report`] is for.
    pub top_k: Option<usize>,
    /// No survivor with a lower key goes on to another step.
    pub floor: Option<f32>,
    /// The most live rows after each level, or none for no limit. The last also holds for the suffix.
    /// Survivors past them go no further.
    pub widths: &'a [u32],
    pub seed: u32,
    /// Where its bits of seen tokens start among the batch's lists.
    pub seen: u32,
    pub prefix: &'a [u32],
}

device_struct! {
    /// The prefix and the widths follow it.
    struct RulesHead {
        mask: Option<Ptr>,
        boost_tree: Option<Ptr>,
        backpointers: Option<Ptr>,
        given: u32,
        beam: u32,
        top_k: Option<usize>,
        floor: f32,
        seed: u32,
        seen: u32,
        forced: usize,
    }
}

impl Rules<'_> {
    pub fn words(levels: usize) -> usize {
        (RulesHead::LAYOUT.size + 8 * levels).next_multiple_of(RulesHead::LAYOUT.align) / 4
    }

    pub fn write(&self, levels: usize, words: &mut [u32]) {
        let Self {
            filter: Filter { mask, boost_tree },
            backpointers,
            given,
            beam,
            top_k,
            floor,
            widths,
            seed,
            seen,
            prefix,
        } = *self;
        let (head, codes) = words.split_at_mut(RulesHead::LAYOUT.size / 4);
        RulesHead {
            mask,
            boost_tree,
            backpointers,
            given: given.into(),
            beam,
            top_k,
            floor: floor.unwrap_or(f32::NEG_INFINITY),
            seed,
            seen,
            forced: prefix.len(),
        }
        .write(bytemuck::cast_slice_mut(head));
        codes[..prefix.len()].copy_from_slice(prefix);
        codes[levels..2 * levels].fill(u32::MAX);
        codes[levels..][..widths.len()].copy_from_slice(widths);
    }
}
