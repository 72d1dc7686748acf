//! Experts on the device: route, two GEMMs over tiles of each expert's rows, and combine.
//!
//! No row is copied. The first GEMM gathers its rows, and the second weighs each result and
//! writes it to row `row * top_k + k`, so combining them is a plain sum. Gathering is no faster than
//! a copy in a large batch, but saves a small batch a kernel. [`BatchedExperts`] is the exception: it
//! copies rows so that cuBLASLt can multiply them.

use super::{BatchedExperts, Routing};
use crate::{
    Call, Matrix, Operand, Ptr, Quantized, Squares, Target, Work,
    call::{args, kernel, row_count},
    layout::{Layout, OnDevice, device_struct},
};

/// An entry of the table of tiles.
const GROUP_BYTES: usize = 16;
/// The columns, depth and stages that the portable GEMM may have. The last fits every card.
const TILES: [[usize; 3]; 5] =
    [[128, 64, 3], [256, 64, 3], [128, 64, 4], [256, 32, 3], [128, 32, 4]];

/// Chooses the experts of highest `routing(logit) + bias`, weighed by `routing(logit)`.
#[derive(Debug, Clone, Copy)]
pub struct Router {
    pub routing: Routing,
    /// In f32.
    pub bias: Option<Ptr>,
    /// Whether the chosen weights are divided by their sum.
    pub normalize: bool,
}

/// The rows that each expert takes; see `groups.cuh`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Groups {
    pub rows: usize,
    pub experts: usize,
    pub top_k: usize,
    /// [`Groups::bytes`] of it.
    pub ptr: Ptr,
}

impl Groups {
    pub fn choices(&self) -> usize {
        self.rows * self.top_k
    }

    /// The rows of a tile.
    pub fn tile(&self) -> usize {
        if self.choices() >= 128 * self.experts { 128 } else { 64 }
    }

    /// The rows of all tiles at worst, when every expert in use has a tile with one row. Tiles come in pairs.
    pub fn tiled_rows(&self) -> usize {
        let used = self.experts.min(self.choices());
        (used + (self.choices() - used) / self.tile()).next_multiple_of(2) * self.tile()
    }

    /// Whether nearly every expert will get exactly one tile.
    pub(super) fn are_even(&self) -> bool {
        (4..64).contains(&(self.choices() / self.experts))
    }

    /// The bytes of the table, the lists and the shares.
    fn sizes(&self) -> [usize; 3] {
        [
            GROUP_BYTES * (2 + self.tiled_rows() / self.tile()),
            4 * self.experts * self.rows,
            4 * self.choices(),
        ]
    }

    pub fn bytes(&self) -> usize {
        self.sizes().iter().sum()
    }

    /// The size of the counters that [`Groups::route`] needs. They must be zeros, and it leaves them so.
    pub fn counts_bytes(experts: usize) -> usize {
        4 * (experts + 1)
    }

    /// Picks each row's experts from its `logits`.
    pub fn route(&self, logits: Matrix, router: Router, counts: Ptr) -> Call {
        let Router { routing, bias, normalize } = router;
        let threads = self.rows * self.experts.div_ceil(8).next_power_of_two().min(32);
        let block = if threads > 1 << 15 && self.top_k <= 4 { 1024 } else { 256 };
        kernel!(
            "route",
            EXPERTS = self.experts,
            TOP_K = self.top_k,
            TILE = self.tile(),
            THREADS = block,
            SOFTMAX = routing == Routing::Softmax,
            BIAS = bias.is_some(),
            NORMALIZE = normalize,
        )
        .expecting([("sizeof(Group)", GROUP_BYTES)])
        .launch(
            [threads.div_ceil(block), 1, 1],
            block,
            args![*self, counts, logits, bias, row_count(self.rows)],
        )
    }

    /// Multiplies each tile by its expert's part of `w`, on any card. That of the `first` GEMM
    /// is gated by SiLU, and laid out by [`super::gated_row`]. In FP8, `a` has one scale for each row.
    pub fn gemm(
        &self,
        first: bool,
        [a, w]: [Operand; 2],
        out: Matrix,
        batched: Option<BatchedExperts>,
        target: Target,
    ) -> Call {
        let (columns, rows) = (w.rows() / self.experts, self.tile());
        let way = |&[tile, depth, stages]: &[usize; 3]| {
            let kernel = kernel!(
                "grouped",
                N = columns,
                K = a.padded_width() >> u8::from(a.fp8().is_some()),
                FP8 = a.fp8().is_some(),
                WIDENS = a.fp8().is_some() && target.capabilities.slow_mma,
                ROWS = rows,
                COLUMNS = tile,
                DEPTH = depth,
                STAGES = stages,
                TOP_K = self.top_k,
                GATED = first,
            );
            let blocks = self.tiled_rows() / rows * columns.div_ceil(tile);
            kernel
                .shared(2 * stages * (rows + tile) * (depth + 8))
                .launch([blocks, 1, 1], tile, args![out, a, w, *self])
                .doing(Work::gemm(a, w, Some(*self), [Operand::Bf16(out)]))
        };
        // So small a matrix takes too little time to be worth compiling more tiles.
        let tiles =
            if columns * a.width() < 1 << 16 { &TILES[TILES.len() - 1..] } else { &TILES[..] };
        let batched = batched.map(|batched| batched.call(self, first, [a, w], out));
        Call::among_fitting(tiles.iter().map(way).chain(batched), target)
    }
}

device_struct! {
    struct DeviceGroups as Groups {
        table: Ptr,
        lists: Ptr,
        shares: Ptr,
        rows: usize,
        experts: usize,
    }
}

impl OnDevice for Groups {
    const LAYOUT: Layout = DeviceGroups::LAYOUT;

    fn write(&self, out: &mut [u8]) {
        let (Self { rows, experts, ptr, .. }, [table, lists, _]) = (*self, self.sizes());
        let [lists, shares] = [table, table + lists].map(|bytes| ptr.offset(bytes));
        DeviceGroups { table: ptr, lists, shares, rows, experts }.write(out);
    }
}

/// Adds each row's `expert_rows` to `residual`, which may be `out`. `squares` and `fp8` are as for
/// [`super::prepare`].
pub fn combine(
    expert_rows: Matrix,
    residual: Option<Matrix>,
    out: Matrix,
    squares: Option<Squares>,
    fp8: Option<Quantized>,
) -> Call {
    kernel!(
        "combine",
        VECS = out.width.div_ceil(8),
        TOP_K = expert_rows.rows / out.rows,
        RESIDUAL = residual.is_some(),
        SUMS = squares.is_some_and(|squares| squares.sums),
        FP8 = fp8.is_some()
    )
    .spread(
        32 * out.rows,
        args![
            out,
            squares.map(|squares| squares.ptr),
            fp8,
            residual,
            expert_rows,
            row_count(out.rows)
        ],
    )
}
