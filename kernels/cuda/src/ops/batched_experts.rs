//! An experts' GEMM as one batch of cuBLASLt, with a GEMM for each tile of rows.
//!
//! The library reads each tile's addresses from the card, so routing needs no trip to the host. But it
//! cannot gather, gate or scatter, and each of those takes a pass over the rows. That pays only on a
//! card whose `mma.sync` is far slower than the library's own instructions.

use super::{Activation, Finish, Groups};
use crate::{
    BlasBatch, BlasGemm, Call, Matrix, Operand, Ptr, Quantized, Target, Work,
    call::{args, kernel},
};

/// The memory that [`Groups::gemm`] needs to offer this way too.
#[derive(Debug, Clone, Copy)]
pub struct BatchedExperts {
    /// [`BatchedExperts::bytes`] of it, at a multiple of 128.
    pub scratch: Ptr,
    /// See [`BlasGemm::workspace`].
    pub workspace: Ptr,
}

impl BatchedExperts {
    /// Whether this way is worth timing. Where experts have too few rows for large tiles, reading the
    /// weights takes the time, and faster instructions gain nothing.
    pub fn may_pay(groups: &Groups, target: Target) -> bool {
        target.capabilities.slow_mma && groups.tile() > 64
    }

    pub fn bytes(groups: &Groups, first: bool, operands: [Operand; 2]) -> usize {
        sizes(groups, first, operands).iter().sum()
    }

    /// The arguments are those of [`Groups::gemm`].
    pub(super) fn call(
        self,
        groups: &Groups,
        first: bool,
        [a, w]: [Operand; 2],
        out: Matrix,
    ) -> Call {
        let [sums_bytes, gathered_bytes, _] = sizes(groups, first, [a, w]);
        let (rows, tile, columns) = (groups.tiled_rows(), groups.tile(), w.rows() / groups.experts);
        let (sums, ptr) =
            (Matrix::new(self.scratch, rows, columns), self.scratch.offset(sums_bytes));
        let batch = BlasBatch { count: rows / tile, pointers: ptr.offset(gathered_bytes) };
        let tiled = match a {
            _ if !first => a,
            Operand::Bf16(a) => Operand::Bf16(Matrix::new(ptr, rows, a.width)),
            Operand::Fp8(a) => Operand::Fp8(Quantized { ptr, rows, ..a }),
        };
        let fp8 = a.fp8().is_some();
        let dispatch = kernel!(
            "dispatch",
            VECS = a.padded_width().div_ceil(8 << u8::from(fp8)),
            N = columns,
            FP8 = fp8,
            TILE = tile,
            TOP_K = groups.top_k,
            GATHER = first,
        );
        let threads = if first { 32 * rows } else { batch.count };
        let args = args![batch.pointers, batch.count, tiled, a, w, sums, *groups];
        let work = Work::gemm(a, w, Some(*groups), [Operand::Bf16(out)]);
        let gemm = BlasGemm {
            a: tiled.with_rows(tile),
            w,
            bias: None,
            residual: None,
            out: Matrix { rows: tile, width: columns, ..sums },
            workspace: self.workspace,
            invariant: false,
            batch: Some(batch),
        };
        let scales = tiled.fp8().map(|tiled| tiled.scales());
        let last = if first {
            let (activation, out) = (Some(Activation::Silu), Some(out));
            Finish { sums, scales, activation, gated: true, out, ..Finish::default() }.call()
        } else {
            kernel!("scatter", VECS = columns / 8, TILE = tile)
                .spread(32 * rows, args![out, sums, scales, *groups])
        };
        Call::Sequence(vec![dispatch.spread(threads, args).doing(work), Call::Blas(gemm), last])
    }
}

/// The bytes of the GEMM's sums, of its gathered input, and of the tiles' addresses.
fn sizes(groups: &Groups, first: bool, [a, w]: [Operand; 2]) -> [usize; 3] {
    let rows = groups.tiled_rows();
    let gathered = match a {
        _ if !first => 0,
        Operand::Bf16(a) => Matrix::bytes(rows, a.width),
        Operand::Fp8(a) => Quantized::bytes(rows, a.width, a.span),
    };
    [Matrix::bytes(rows, w.rows() / groups.experts), gathered, 3 * 8 * rows / groups.tile()]
}
