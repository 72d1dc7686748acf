//! One request's use of the cache: the tokens that it finds there, and whether it adds its own.

use std::{iter, sync::Arc};

use recogem_contract::Contract;

use super::{Block, Blocks, Contexts};
use crate::Query;

/// The tokens of a block, where contexts are matched by prefix.
pub const BLOCK_TOKENS: usize = 16;

/// What a context must have in common with a cached one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Match {
    /// Its first tokens, which serves a causal model.
    Prefix,
    /// All of its inputs.
    Whole,
}

/// What the cache keeps of a model's contexts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cached {
    pub by: Match,
    pub bytes_per_token: usize,
    pub bytes_per_request: usize,
}

impl Cached {
    /// The size of a context.
    pub fn bytes(&self, tokens: usize) -> usize {
        tokens * self.bytes_per_token + self.bytes_per_request
    }
}

/// The default finds nothing and adds nothing.
pub struct Lookup<B> {
    /// How many of the context's first tokens are in `found`. They are those of whole events.
    pub tokens: usize,
    pub found: Blocks<B>,
    /// The key of the entry that it is to add, and how many of the found blocks that starts with.
    new: Option<(Arc<[u32]>, usize)>,
}

impl<B> Default for Lookup<B> {
    fn default() -> Self {
        Self { tokens: 0, found: Blocks::default(), new: None }
    }
}

impl<B> Lookup<B> {
    /// `len` gives the number of an input's events that the context stage reads.
    pub fn new(
        contexts: &Contexts<B>,
        cached: Cached,
        contract: &Contract,
        query: &Query,
        len: impl Fn(usize) -> usize,
    ) -> Self {
        let all = contract.token_count(&len);
        if all == 0 || !query.rules.reuses_context || contexts.is_off() {
            return Self::default();
        }
        let mut key = contexts.empty_key();
        let found = match cached.by {
            Match::Prefix => {
                let stride = push_tokens(&mut key, contract, query, &len);
                // Joining cached rows to new ones copies both, which a few tokens do not pay for.
                let least = stride * BLOCK_TOKENS.min(all / 2);
                contexts.find(&key, |words| if words < least { 0 } else { words / stride })
            }
            Match::Whole => {
                push_inputs(&mut key, query);
                contexts.find(&key, |words| if 1 + words == key.len() { all } else { 0 })
            }
        };
        let (found, matched) = found.unwrap_or_default();
        // The first step needs more of a causal context's last token than its keys and values.
        let usable = if cached.by == Match::Prefix { matched.min(all - 1) } else { matched };
        let events = events_within(contract, &len, usable).zip(contract.segments());
        let tokens = events.map(|(events, (_, each))| events * each).sum();
        let admitted = contexts.admit(all, tokens, all - matched, cached.bytes(all));
        Self { tokens, found, new: admitted.then(|| (key.into(), matched / BLOCK_TOKENS)) }
    }

    /// If the context is to be stored, the first token that needs a new block.
    pub fn stores_from(&self) -> Option<usize> {
        self.new.as_ref().map(|(_, shared)| shared * BLOCK_TOKENS)
    }

    /// Stores the context, given its blocks from [`Lookup::stores_from`] on.
    pub fn store(self, contexts: &Contexts<B>, blocks: impl Iterator<Item = Arc<Block<B>>>) {
        let Some((key, shared)) = self.new else { return };
        contexts.insert(key, self.found[..shared].iter().cloned().chain(blocks).collect());
    }
}

/// For each of the contract's segments, how many of its events lie wholly in a context's first `tokens`.
pub fn events_within(
    contract: &Contract,
    len: impl Fn(usize) -> usize,
    mut tokens: usize,
) -> impl Iterator<Item = usize> {
    contract.segments().map(move |(input, each)| {
        let all = input.map_or(1, &len);
        let within = tokens.checked_div(each).map_or(0, |fitting| fitting.min(all));
        tokens = tokens.saturating_sub(all * each);
        within
    })
}

/// Appends equally many words for each token, and returns that number: the token's segment of the
/// layout, and its event.
fn push_tokens(
    key: &mut Vec<u32>,
    contract: &Contract,
    query: &Query,
    len: impl Fn(usize) -> usize,
) -> usize {
    let widths = contract.inputs.iter().map(|input| input.id_bounds.len() + input.dense_width);
    let stride = 1 + widths.max().unwrap_or(0);
    for ((input, tokens), segment) in contract.segments().zip(0..) {
        for event in (0..input.map_or(1, &len)).flat_map(|event| iter::repeat_n(event, tokens)) {
            let end = key.len() + stride;
            key.push(segment);
            if let Some(input) = input {
                let (events, input) = (&query.inputs[input], &contract.inputs[input]);
                let (ids, dense) = (input.id_bounds.len(), input.dense_width);
                key.extend(&events.ids[event * ids..][..ids]);
                key.extend(events.dense[event * dense..][..dense].iter().map(|x| x.to_bits()));
            }
            key.resize(end, 0);
        }
    }
    stride
}

/// Each input starts with its length, so no such key is the start of another.
fn push_inputs(key: &mut Vec<u32>, query: &Query) {
    for events in &query.inputs {
        key.push(events.len as u32);
        key.extend(&events.ids);
        key.extend(events.dense.iter().map(|x| x.to_bits()));
    }
}
