//! The rows that one request finds in the context cache, and those that it adds.
//!
//! The kernels give a token the same bits whichever tokens are computed with it. So an answer cannot
//! show whether another request has left its context here.

use std::{cell::RefCell, mem};

use recogem_contract::{Contract, Rows};
use recogem_engine::{
    Query,
    context_cache::{self, BLOCK_TOKENS, Cached, Lookup, Match},
};
use recogem_kernels_cpu::Matrix;

use crate::fused::{Fused, Op, Program};

/// Some consecutive rows of each value that the cache keeps.
type Values = Vec<Box<[f32]>>;
pub type Store = context_cache::Store<Values>;
pub type Contexts = context_cache::Contexts<Values>;

/// What the cache keeps of an optimised program's contexts, if anything.
pub fn cached(program: &Program) -> Option<Cached> {
    let mut cached = None;
    for node in &program.stages[0].nodes {
        let Op::Fused(Fused::Resume(resume)) = node.op else { continue };
        let empty = Cached { by: resume.by, bytes_per_token: 0, bytes_per_request: 0 };
        let (cached, shape) = (cached.get_or_insert(empty), program[node.out].shape);
        match shape.rows {
            Rows::Context => cached.bytes_per_token += size_of::<f32>() * shape.width,
            _ => cached.bytes_per_request += size_of::<f32>() * shape.width,
        }
    }
    cached
}

/// The default finds nothing and adds nothing.
#[derive(Default)]
pub struct Reuse {
    /// How many of the context's first tokens it found.
    pub tokens: usize,
    lookup: Lookup<Values>,
    block_rows: usize,
    /// For each block that it will add to the cache, the values that have been copied so far.
    blocks: RefCell<Vec<Values>>,
}

impl Reuse {
    /// The arguments are those of [`Lookup::new`].
    pub fn look_up(
        contexts: &Contexts,
        cached: Cached,
        contract: &Contract,
        query: &Query,
        len: impl Fn(usize) -> usize,
    ) -> Self {
        let all = contract.token_count(&len);
        let lookup = Lookup::new(contexts, cached, contract, query, len);
        let block_rows = if cached.by == Match::Prefix { BLOCK_TOKENS } else { all };
        let blocks = lookup.stores_from().map_or(0, |first| (all - first).div_ceil(block_rows));
        Self { tokens: lookup.tokens, lookup, block_rows, blocks: vec![Vec::new(); blocks].into() }
    }

    /// The cached rows of the kept value number `index`.
    pub fn rows(&self, index: usize, width: usize) -> impl Iterator<Item = &[f32]> {
        let blocks = self.lookup.found.iter();
        blocks.flat_map(move |block| block.rows[index].chunks(width)).take(self.tokens)
    }

    /// Copies what the cache lacks of the next kept value. `value` has all of the request's rows.
    pub fn keep(&self, value: Matrix) {
        let Some(first) = self.lookup.stores_from() else { return };
        let starts = (first..).step_by(self.block_rows);
        for (block, start) in self.blocks.borrow_mut().iter_mut().zip(starts) {
            let rows = start..value.rows().min(start + self.block_rows);
            let mut floats = Vec::with_capacity(rows.len() * value.cols());
            rows.for_each(|row| floats.extend_from_slice(value.row(row)));
            block.push(floats.into());
        }
    }

    /// Adds the new blocks to the cache, and releases the cached ones that this request held.
    pub fn finish(&mut self, contexts: &Contexts) {
        let (lookup, blocks) = (mem::take(&mut self.lookup), self.blocks.take());
        // An overflow in one token spreads to those before it, which other contexts may share.
        let is_finite = |rows: &[f32]| rows.iter().fold(true, |all, x| all & x.is_finite());
        let block = |values: Values| {
            let bytes = values.iter().map(|rows| size_of_val(&**rows) + size_of_val(rows)).sum();
            contexts.block(values, bytes)
        };
        if blocks.iter().flatten().all(|rows| is_finite(rows)) {
            lookup.store(contexts, blocks.into_iter().map(block));
        }
    }
}
