//! Where each thing is in a batch's upload.
//!
//! Lists that no node reads are left out: with few beams and long contexts, the upload is much of a
//! batch's time.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use recogem_contract::{Contract, Flow, Real, Rows};

use crate::{
    fused::{Op, Program},
    kernels::{
        Matrix,
        ops::{Beams, LiveRows, Rules},
    },
};

/// A list of `u32` that is uploaded only if some node reads it. The rows are events or tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum List {
    /// For each row, how many of its request's come before it.
    Positions(Rows),
    /// For each row, how many of its request's come after it.
    Ages(Rows),
    /// Each row's request.
    Requests(Rows),
    /// As [`Inputs::spans`], for the events of a sequence.
    Spans(usize),
    /// For each event or request of one of the contract's segments, the row of its first token.
    TokenRows(usize),
    /// For each token that is computed, its row in the context's outputs, which also have the cached ones.
    OutputRows,
}

impl List {
    /// Those that a program's context reads.
    pub fn read_by(program: &Program, contract: &Contract) -> BTreeSet<Self> {
        let lists = program.stages[0].nodes.iter().flat_map(|node| match node.op {
            Op::Rotate(_) => vec![Self::Positions(Rows::Context)],
            Op::Position { rows, from_end, .. } => vec![Self::of_position(rows, from_end)],
            Op::Repeat { .. } => vec![Self::Requests(program[node.out].shape.rows)],
            Op::Pool { input, .. } => match program[input].shape.rows {
                Rows::Sequence(sequence) => vec![Self::Spans(sequence)],
                _ => vec![],
            },
            Op::Join { .. } => (0..contract.segments().count()).map(Self::TokenRows).collect(),
            _ => vec![],
        });
        lists.collect()
    }

    pub fn of_position(rows: Rows, from_end: bool) -> Self {
        if from_end { Self::Ages(rows) } else { Self::Positions(rows) }
    }

    /// What it has a word for.
    pub fn rows(self, contract: &Contract) -> Rows {
        match self {
            Self::Positions(rows) | Self::Ages(rows) | Self::Requests(rows) => rows,
            Self::Spans(_) => Rows::Requests,
            Self::OutputRows => Rows::Context,
            Self::TokenRows(segment) => {
                let sequence = contract.segments().nth(segment).and_then(|(sequence, _)| sequence);
                sequence.map_or(Rows::Requests, Rows::Sequence)
            }
        }
    }
}

/// A batch's upload, as offsets in words. What steps read comes first, and has the same offset
/// whatever the bucket of tokens.
pub struct Inputs {
    /// The bucket: the most context tokens of the batch.
    pub tokens: usize,
    pub rules: usize,
    /// Each request's first row among the tokens that are computed, and the end of its rows.
    pub spans: usize,
    /// The same in the context's outputs. The pieces of one query's SIDs are requests that share its context.
    pub step_spans: usize,
    /// Each request's beam of step 0.
    pub beams: usize,
    /// The header and the table of step 0's [`LiveRows`].
    pub live: [usize; 2],
    /// The end of what steps read.
    pub step_words: usize,
    pub sequences: Vec<Sequence>,
    pub lists: BTreeMap<List, Range<usize>>,
    pub words: usize,
}

/// The events of one sequence, of all requests back to back.
pub struct Sequence {
    pub rows: usize,
    pub ids: usize,
    /// A matrix of bf16.
    pub dense: usize,
}

impl Inputs {
    pub fn new(contract: &Contract, lists: &BTreeSet<List>, tokens: usize) -> Self {
        let batch = contract.max_batch;
        let mut reserve = reserver(4);
        let rules = reserve(batch * Rules::words(contract.levels.len()));
        let (step_spans, beams) =
            (reserve(2 * batch), reserve(batch * first_beams_shape(contract).words()));
        let live = [LiveRows::header_words(batch), batch * LiveRows::default().words()];
        let live = live.map(&mut reserve);
        let (step_words, spans) = (reserve(0), reserve(2 * batch));
        let sequences = Vec::from_iter(contract.inputs.iter().enumerate().map(|(index, input)| {
            let fitting = tokens.checked_div(contract.tokens_per_event(index));
            // A GEMM of fewer rows adds up a norm's squares in another order.
            let rows = fitting.unwrap_or(usize::MAX).max(64).min(batch * input.max_len);
            Sequence {
                rows,
                ids: reserve(rows * input.id_bounds.len()),
                dense: reserve(Matrix::bytes(rows, input.dense_width) / 4),
            }
        }));
        let lists = BTreeMap::from_iter(lists.iter().map(|&list| {
            let len = match list.rows(contract) {
                Rows::Sequence(index) => sequences[index].rows,
                Rows::Context => tokens,
                Rows::Requests | Rows::Beams => batch << u8::from(matches!(list, List::Spans(_))),
            };
            let start = reserve(len);
            (list, start..start + len)
        }));
        Self {
            tokens,
            rules,
            spans,
            step_spans,
            beams,
            live,
            step_words,
            sequences,
            lists,
            words: reserve(0),
        }
    }
}

/// A request's bits for the repetition penalty: one for each token, or for each code of each level.
pub struct RepetitionBits {
    /// The word at which each level's bits start. A model that reads tokens has one set of bits for all
    /// levels and the suffix.
    pub first: Vec<usize>,
    words: usize,
}

impl RepetitionBits {
    pub fn new(contract: &Contract) -> Self {
        let levels = contract.levels.iter();
        if contract.reads_tokens {
            let suffixes = contract.flows.iter().flat_map(|flow| flow.suffix.iter().copied());
            let highest = levels.flat_map(|level| level.spelt()).chain(suffixes).max().unwrap_or(0);
            let bits = contract.inputs[0].id_bounds[0].max(highest as usize + 1);
            return Self { first: vec![0], words: bits.div_ceil(32) };
        }
        let mut reserve = reserver(1);
        let first = levels.map(|level| reserve(level.codes.div_ceil(32))).collect();
        Self { first, words: reserve(0) }
    }

    /// Zero if the flow has no repetition penalty.
    pub fn words(&self, flow: &Flow) -> usize {
        let repeats = flow.steps.iter().any(|step| step.parts.repetition_penalty != Real::ONE);
        if repeats { self.words } else { 0 }
    }
}

/// The shape of step 0's beams, at no address.
pub fn first_beams_shape(contract: &Contract) -> Beams {
    Beams { levels: contract.levels.len(), ..Beams::default() }
}

/// Gives out aligned offsets, one after another.
pub fn reserver(alignment: usize) -> impl FnMut(usize) -> usize {
    let mut end = 0;
    move |size| {
        let start = end;
        end += size.next_multiple_of(alignment);
        start
    }
}
