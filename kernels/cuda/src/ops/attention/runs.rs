//! Attention of few beams over long contexts: each is cut into runs, which fill the card.
//! For 9 requests of 24 beams over 4,000 tokens, that halves the time.

use super::{Attention, Queries};
use crate::{
    Call, Matrix, Operand, Ptr, Target,
    call::{args, kernel, row_count},
};

/// Shorter contexts take less time than joining their runs would.
const LEAST_CONTEXT: usize = 640;
const LEAST_RUN: usize = 256;
/// Joining holds a vector of each run in a lane's registers.
const MOST_RUNS: usize = 16;

/// How many runs each context is cut into, if it fits on the card `times` over when whole.
pub(super) fn runs(max_len: usize, times: usize) -> usize {
    if max_len < LEAST_CONTEXT { 1 } else { times.min(max_len / LEAST_RUN).clamp(1, MOST_RUNS) }
}

impl Attention {
    /// The [`Attention::runs`] that are fastest.
    pub fn best_runs(&self, target: Target) -> usize {
        if !self.is_plain() || self.projection.is_some() || !matches!(self.kind, Queries::Beams(_))
        {
            return 1;
        }
        // Several blocks of the portable kernel share a multiprocessor.
        let (per_multiprocessor, blocks) = match Self::uses_wgmma(target, self.head_dim, true) {
            true => (1, self.batch * self.pieces(1)),
            false => (3, self.portable_grid(self.fragments()[0]).iter().product()),
        };
        runs(self.max_keys(), per_multiprocessor * Target::USUAL_MULTIPROCESSORS / blocks)
    }

    /// This attention, with a result for each run in `partial` and its normalisers in `normalizers`.
    /// There are as many runs as `partial` has rows for.
    pub fn in_runs(self, partial: Matrix, normalizers: Ptr) -> Self {
        let runs = partial.rows / self.queries.rows;
        Self { runs, out: Operand::Bf16(partial), normalizers: Some(normalizers), ..self }
    }

    /// The call that makes this attention's result from what [`Attention::in_runs`] has written.
    /// A [`crate::ops::Prefix`] does that itself.
    pub fn join(self, partial: Matrix, normalizers: Ptr) -> Call {
        let Self { queries, head_dim, out, .. } = self;
        let kernel = kernel!(
            "join",
            HEAD_DIM = head_dim,
            HEADS = self.heads(),
            RUNS = partial.rows / queries.rows,
            FP8 = out.fp8().is_some(),
        );
        let threads = queries.rows * self.heads() * (head_dim / 8).next_power_of_two();
        kernel.spread(threads, args![out, partial, normalizers, row_count(queries.rows)])
    }
}
