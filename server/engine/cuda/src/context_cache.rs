//! The context cache's memory on the card, and a batch's copies to and from it.
//!
//! Each contract has one pool of slots, and a slot holds one block of the context's outputs. Found
//! blocks are copied into those outputs, so the steps read a context alike wherever it came from.
//!
//! The context stage of such a contract gives a token the same bits in every bucket. So an answer
//! cannot show whether another request has left its context here.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use recogem_contract::{Contract, Rows};
use recogem_engine::context_cache::{self, BLOCK_TOKENS, Block, Cached, Lookup, Match};

use crate::{
    fused::{Op, Program},
    kernels::{
        Buffer, Call, Error, Pinned, Ptr, Stream,
        ops::{BlockCopy, CopyBlocks, KeptValue},
    },
    layout::Layout,
    pack::Batch,
};

pub type Store = context_cache::Store<Slot>;
pub type Contexts = context_cache::Contexts<Slot>;
type Blocks = Vec<Arc<Block<Slot>>>;

/// Unless a limit is set, a pool holds so many of the longest contexts, or so many bytes if that is more.
const CONTEXTS: usize = 1024;
const LEAST_BYTES: usize = 256 << 20;

/// How a prepared program's contexts are matched, if they are cached.
pub fn matched_by(program: &Program, contract: &Contract) -> Option<Match> {
    let context = &program.stages[0];
    // A resumed context stage sees only the events after the cached ones, and its outputs' cached rows.
    let resumes = context.nodes.iter().all(|node| match &node.op {
        Op::Pool { input, .. } => program[*input].shape.rows == Rows::Context,
        Op::Attention(attention) => (attention.context.iter())
            .all(|kv| context.outputs.contains(&kv.keys) && context.outputs.contains(&kv.values)),
        _ => true,
    });
    let mut inputs = HashSet::new();
    // A sequence's rows are skipped once, so it may give tokens in only one place.
    if !contract.segments().filter_map(|(input, _)| input).all(|input| inputs.insert(input)) {
        return None;
    }
    let by = if resumes && program.has_causal_context() { Match::Prefix } else { Match::Whole };
    program.has_costly_context().then_some(by)
}

/// The bytes that a contract's pool takes of the `free` ones.
pub fn pool_bytes(cached: Cached, contract: &Contract, limit: Option<u64>, free: usize) -> usize {
    let usual = LEAST_BYTES.max(CONTEXTS * cached.bytes(contract.max_context())).min(free / 4);
    limit.map_or(usual, |limit| (free / 4 * 3).min(limit as usize))
}

/// One slot of a pool, which is free again when this is dropped.
pub struct Slot {
    number: u32,
    free: Arc<Mutex<Vec<u32>>>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.free.lock().push(self.number);
    }
}

pub struct Pool {
    cached: Cached,
    slots: Buffer,
    slot_bytes: usize,
    free: Arc<Mutex<Vec<u32>>>,
    /// The [`KeptValue`]s of a block of tokens, and of a request's own block, with their numbers.
    values: [(Buffer, usize); 2],
    /// A word that says whether a stored number was not finite, and then a batch's [`BlockCopy`]s.
    pinned: Pinned,
}

/// What one batch does with the cache.
#[derive(Default)]
pub struct Reuse {
    /// Each query's, with the blocks that it adds if there was room for them.
    lookups: Vec<(Lookup<Slot>, Option<Blocks>)>,
    /// How many of each query's tokens were found.
    pub tokens: Vec<usize>,
    /// What goes on the stream before the context stage, and after it.
    pub before: Vec<Call>,
    pub after: Vec<Call>,
}

impl Pool {
    /// For a contract whose arena starts at `arena`.
    pub fn new(
        stream: &Stream,
        contract: &Contract,
        (layout, cached): (&Layout, Cached),
        arena: Ptr,
        bytes: usize,
    ) -> Result<Self, Error> {
        let slot_bytes =
            (BLOCK_TOKENS * cached.bytes_per_token).max(cached.bytes_per_request).max(16);
        let values = |outputs: &[(usize, usize)], rows: usize| {
            let mut end = 0;
            let values = Vec::from_iter(outputs.iter().map(|&(offset, row_bytes)| {
                end += rows * row_bytes;
                KeptValue::new(arena.offset(offset), row_bytes, end - rows * row_bytes)
            }));
            Buffer::holding(stream, &values).map(|buffer| (buffer, values.len()))
        };
        // A block that is found only in part is also stored again.
        let copies = contract.max_batch * (contract.max_context().div_ceil(BLOCK_TOKENS) + 2);
        let slots = bytes / slot_bytes;
        let pool = Self {
            cached,
            slots: Buffer::zeros(stream, slots * slot_bytes)?,
            slot_bytes,
            free: Arc::new(Mutex::new((0..slots as u32).rev().collect())),
            values: [
                values(&layout.token_outputs, BLOCK_TOKENS)?,
                values(&layout.request_outputs, 1)?,
            ],
            pinned: Pinned::zeros(&stream.gpu, 1 + copies * size_of::<BlockCopy>() / 4)?,
        };
        stream.wait().map(|()| pool)
    }

    pub fn size(&self) -> usize {
        self.slots.size()
    }

    /// Looks a batch up, and makes the calls for its copies. No earlier batch may still run.
    pub fn look_up(&mut self, contexts: &Contexts, batch: Batch) -> Reuse {
        let look_up = |(number, query)| {
            let len = |input| batch.len(number, Rows::Sequence(input));
            Lookup::new(contexts, self.cached, &batch.plan.contract, query, len)
        };
        let lookups = Vec::from_iter(batch.queries.iter().copied().enumerate().map(look_up));
        let tokens = Vec::from_iter(lookups.iter().map(|lookup| lookup.tokens));
        let (mut fetches, mut stores, mut planned) =
            (<[Vec<_>; 2]>::default(), <[Vec<_>; 2]>::default(), Vec::new());
        let all_rows = Batch { cached: &tokens, ..batch }.output_rows();
        for (query, (lookup, rows)) in lookups.into_iter().zip(all_rows).enumerate() {
            // A context's blocks of tokens, and last the request's own block if it has one.
            let places = |first: usize, end: usize| {
                let blocks = (first..end).step_by(BLOCK_TOKENS);
                let blocks =
                    blocks.map(move |at| (0usize, rows.start + at, BLOCK_TOKENS.min(end - at)));
                blocks
                    .chain((self.cached.bytes_per_request > 0 && end > 0).then_some((1, query, 1)))
            };
            let list = |lists: &mut [Vec<_>; 2], blocks: &[Arc<Block<Slot>>], first, end| {
                for (block, (kind, row, rows)) in blocks.iter().zip(places(first, end)) {
                    let copy =
                        BlockCopy { slot: block.rows.number, row: row as u32, rows: rows as u32 };
                    lists[kind].push(copy);
                }
            };
            list(&mut fetches, &lookup.found, 0, lookup.tokens);
            let new = lookup.stores_from().and_then(|first| {
                let blocks = places(first, rows.len()).map(|_| self.block(contexts));
                blocks
                    .collect::<Option<Vec<_>>>()
                    .inspect(|new| list(&mut stores, new, first, rows.len()))
            });
            planned.push((lookup, new));
        }
        self.pinned[0] = 0;
        let mut used = 1;
        let [fetches, stores] = [(fetches, false), (stores, true)].map(|(lists, stores)| {
            let lists = lists.into_iter().enumerate();
            Vec::from_iter(
                lists.filter_map(|(kind, list)| self.copy(kind, &list, stores, &mut used)),
            )
        });
        // The context stage reads a prefix's rows. It writes past the rows that it computes, which
        // is where whole contexts go.
        let (before, after) = match self.cached.by {
            Match::Prefix => (fetches, stores),
            Match::Whole => (Vec::new(), [fetches, stores].concat()),
        };
        Reuse { lookups: planned, tokens, before, after }
    }

    /// A free slot, for which the oldest block may be evicted. `None` if the running batch holds them all.
    fn block(&self, contexts: &Contexts) -> Option<Arc<Block<Slot>>> {
        loop {
            let number = self.free.lock().pop();
            match number.map(|number| Slot { number, free: self.free.clone() }) {
                Some(slot) => return Some(contexts.block(slot, self.slot_bytes)),
                None => contexts.evict_oldest().then_some(())?,
            }
        }
    }

    /// The call that makes the copies of `list`, which it puts in the pinned memory from word `used` on.
    /// `kind` is an index of [`Pool::values`].
    fn copy(
        &mut self,
        kind: usize,
        list: &[BlockCopy],
        stores: bool,
        used: &mut usize,
    ) -> Option<Call> {
        let (words, (values, count)) = (bytemuck::cast_slice(list), &self.values[kind]);
        self.pinned[*used..][..words.len()].copy_from_slice(words);
        let copy = CopyBlocks {
            slots: self.slots.ptr,
            slot_bytes: self.slot_bytes,
            values: (values.ptr, *count),
            copies: (self.pinned.ptr().offset(4 * *used), list.len()),
            overflowed: stores.then_some(self.pinned.ptr()),
        };
        *used += words.len();
        (*count > 0 && !list.is_empty()).then(|| copy.call())
    }

    /// Stores a batch's contexts, once its calls have run.
    pub fn finish(&self, contexts: &Contexts, reuse: Reuse) {
        // An overflow in one token spreads to those before it, which other contexts may share.
        for (lookup, new) in reuse.lookups.into_iter().filter(|_| self.pinned[0] == 0) {
            if let Some(new) = new {
                lookup.store(contexts, new.into_iter());
            }
        }
    }
}
