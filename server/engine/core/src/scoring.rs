//! Scoring given SIDs in place of a search.
//!
//! An engine runs the steps of a search, but is told each step's survivors: the distinct prefixes of
//! the SIDs. So a prefix that SIDs share runs once. More SIDs than a beam holds are cut into
//! *pieces*, which share one context.

use std::collections::HashSet;

use recogem_contract::{Contract, Flow, Real, Trie, TrieLevel};

use crate::{Backpointer, Backpointers, Error, Query, Ranking};

/// SIDs of a catalog, as paths through one flow's steps.
#[derive(Debug, Clone)]
pub struct SidTree {
    /// `[SIDs, levels]`, as in a [`Ranking`].
    codes: Vec<u32>,
    /// `[SIDs, steps]`: the [`Backpointer::slot`] that each takes in each step.
    slots: Vec<u32>,
    made_for: MadeFor,
    searches: usize,
}

/// What a tree's slots depend on, so that it is not used with another flow or catalog.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct MadeFor {
    steps: usize,
    constrain: bool,
    /// How many items the trie has.
    items: u32,
}

impl MadeFor {
    fn new(flow: &Flow, items: u32) -> Self {
        Self { steps: flow.steps.len(), constrain: flow.constrain, items }
    }
}

/// A context, and the SIDs to score after it. The query has no rule that leaves items out.
#[derive(Debug, Clone, Copy)]
pub struct Scoring<'a> {
    pub query: &'a Query,
    pub sids: &'a SidTree,
}

impl SidTree {
    /// `sids` are ascending and distinct. `None` if `trie` lacks one, or if one is short and the
    /// flow has no constraint, without which no SID ends early.
    pub fn new<'a>(
        trie: &Trie,
        flow: &Flow,
        sids: impl IntoIterator<Item = &'a [u32]>,
    ) -> Option<Self> {
        let (levels, steps) = (trie.levels.len(), flow.steps.len());
        let (mut codes, mut slots) = (Vec::new(), Vec::new());
        for sid in sids {
            let mut node = 0;
            for (level, code) in trie.levels.get(..sid.len())?.iter().zip(sid) {
                let edges = level.edges(node);
                let child = level.codes[edges.clone()].binary_search(code).ok()?;
                slots.push(if flow.constrain { child as u32 } else { *code });
                node = (edges.start + child) as u32;
            }
            let goes_on = |next: &TrieLevel| !flow.constrain || !next.edges(node).is_empty();
            if trie.levels.get(sid.len()).is_some_and(goes_on) {
                return None;
            }
            slots.resize(slots.len() + steps - sid.len(), 0);
            codes.extend(sid.iter().chain([Ranking::END].iter().cycle()).take(levels));
        }
        let tree = Self { codes, slots, made_for: MadeFor::new(flow, trie.items), searches: 0 };
        Some(Self { searches: tree.pieces(|step| flow.steps[step].survivors).len(), ..tree })
    }

    /// How many of the flow's searches it takes to hold all the SIDs.
    pub fn searches(&self) -> usize {
        self.searches
    }

    pub fn len(&self) -> usize {
        self.slots.len() / self.made_for.steps
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Cuts the SIDs, in order, into pieces with at most `most(step)` survivors in each step.
    /// There is always a piece. Log-probabilities are left for the engine to fill in.
    pub fn pieces(&self, most: impl Fn(usize) -> usize) -> Vec<Backpointers> {
        let steps = self.made_for.steps;
        let empty = || Backpointers(vec![Vec::new(); steps]);
        let (mut pieces, mut piece, mut last) = (Vec::new(), empty(), &[][..]);
        for path in self.slots.chunks(steps) {
            let mut shared = path[..steps - 1].iter().zip(last).take_while(|(a, b)| a == b).count();
            if (shared..steps).any(|step| piece.0[step].len() >= most(step)) {
                pieces.push(std::mem::replace(&mut piece, empty()));
                shared = 0;
            }
            for (step, &slot) in path.iter().enumerate().skip(shared) {
                let parent = piece.0[..step].last().map_or(0, |parents| parents.len() as u32 - 1);
                piece.0[step].push(Backpointer { parent, slot, logprob: 0.0 });
            }
            last = path;
        }
        pieces.push(piece);
        pieces
    }
}

impl Scoring<'_> {
    /// Checks a whole batch, and returns its flow.
    pub fn check_batch<'a>(
        contract: &'a Contract,
        flow: usize,
        items: u32,
        batch: &[Scoring],
    ) -> Result<&'a Flow, Error> {
        let queries = Vec::from_iter(batch.iter().map(|scoring| scoring.query));
        let flow = Query::check_batch(contract, flow, items, &queries)?;
        let fits = |Scoring { query: Query { rules, .. }, sids }: &Scoring| {
            sids.made_for == MadeFor::new(flow, items)
                && rules.mask.is_none()
                && rules.excluded.is_empty()
                && rules.prefix.is_empty()
        };
        let why = "SIDs to score must be of this flow and catalog, and come with no rules";
        batch.iter().all(fits).then_some(flow).ok_or_else(|| Error::Query(why.into()))
    }

    /// The SIDs in their own order, from all their pieces once an engine has filled those in. A score
    /// has the flow's weights and repetition penalty, but no boost, and may not be finite.
    pub fn ranking<'a>(
        &self,
        contract: &Contract,
        flow: &Flow,
        pieces: impl IntoIterator<Item = &'a Backpointers>,
    ) -> Ranking {
        let logprobs = Vec::from_iter(pieces.into_iter().flat_map(Backpointers::logprobs));
        let seen = Vec::from_iter(flow.steps.iter().enumerate().map(|(step, shape)| {
            let penalised = shape.parts.repetition_penalty != Real::ONE;
            penalised.then(|| HashSet::<u32>::from_iter(self.query.context_tokens(contract, step)))
        }));
        let mut tokens = Vec::new();
        let score = |(sid, logprobs): (&[u32], &[f32])| {
            let codes = sid.iter().take_while(|&&code| code != Ranking::END);
            tokens.clear();
            tokens.extend(codes.zip(&contract.levels).map(|(&code, level)| level.token(code)));
            tokens.extend(&flow.suffix);
            let term = |(step, token): (usize, &u32)| {
                let parts = &flow.steps[step].parts;
                let repeats = seen[step].as_ref().is_some_and(|seen| {
                    seen.contains(token) || contract.reads_tokens && tokens[..step].contains(token)
                });
                let penalty = if repeats { parts.repetition_penalty.get() } else { 1.0 };
                parts.weight.get() * logprobs[step] * penalty
            };
            tokens.iter().enumerate().map(term).sum::<f32>()
        };
        let codes = self.sids.codes.clone();
        let paths = codes.chunks(contract.levels.len()).zip(logprobs.chunks(flow.steps.len()));
        Ranking { scores: paths.map(score).collect(), codes, logprobs }
    }
}
