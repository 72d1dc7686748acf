//! The wgmma GEMM: `epilogue(norm(a) · wᵀ + bias)` in one kernel.
//!
//! Its variants are types. A [`Grouping`] says which rows meet which weights, an [`Epilogue`] what is
//! done to the sums, and a [`Tiling`] how the work is cut up.

mod epilogue;
mod grouping;
mod qkv_attention;
mod tiling;

pub use epilogue::{Epilogue, ResidualNorm};
pub use grouping::Grouping;
use qkv_attention::AttentionArguments;
pub use qkv_attention::QkvAttention;
pub use tiling::{GemmShape, Tiling};
pub(super) use tiling::{SHARED_REST, SHARED_TILES, loaded_rows};

use super::{Groups, Selection, activate};
use crate::{
    Call, Kernel, Matrix, Operand, Ptr, Quantized, Squares, Target, Work,
    call::{RowCount, args, kernel, row_count},
    layout::device_struct,
    padded,
    tile_map::TileMap,
};

/// The row of a [`Gemm`]'s weight that gives `column` of its result. Rows are permuted so that each
/// lane of a tensor core ends up with eight neighbouring columns.
pub fn permuted_row(column: usize) -> usize {
    column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2
}

/// `epilogue(norm(a) · wᵀ + bias)`. It needs [`crate::Capabilities::wgmma`].
#[derive(Debug, Clone, Copy)]
pub struct Gemm<'a> {
    pub a: Operand,
    /// In the precision of `a`, for a result padded to 32 columns. Each column's row is its
    /// [`permuted_row`], before any gating or heads. Experts' weights lie one after another.
    pub w: Operand,
    /// The squares of `a`, and the norm's epsilon. The norm's gain is folded into `w`. For a
    /// LayerNorm each row of `w` then adds up to zero, so that only the scale is left to apply.
    pub norm: Option<(Squares, f32)>,
    /// In bf16: that of each row of `w`, at that row's [`permuted_row`]. Unless there is gating or
    /// attention, that is simply the result's column.
    pub bias: Option<Ptr>,
    pub grouping: Grouping,
    pub epilogue: Epilogue<'a>,
    pub tiling: Tiling,
    /// Starts at the last rows, which the kernel before has left in L2 if it ended there.
    pub backwards: bool,
    /// Whether nothing will read `a` again, so that L2 may evict it first.
    pub evict_first: bool,
    pub out: Option<Matrix>,
    /// How many spans the result's columns in one tile are cut into. A span is a multiple of 32.
    pub spans: usize,
    pub out_fp8: Option<Quantized>,
    /// With a part for each span.
    pub out_squares: Option<Squares>,
}

device_struct! {
    struct Arguments {
        count: RowCount,
        a: Option<Quantized>,
        gathered: Option<Matrix>,
        w_magnitude: Option<Ptr>,
        squares: Option<Ptr>,
        bias: Option<Ptr>,
        residual_squares: Option<Ptr>,
        residual_gain: Option<Ptr>,
        residual: Option<Matrix>,
        expert_rows: Option<Matrix>,
        out: Option<Matrix>,
        out_fp8: Option<Quantized>,
        out_squares: Option<Ptr>,
        summaries: Option<Ptr>,
        groups: Option<Groups>,
        backwards: bool,
        eps: Option<f32>,
        residual_eps: Option<f32>,
        attention: Option<AttentionArguments>,
    }
}

impl Gemm<'_> {
    /// The most experts' rows that [`Epilogue::Linear`] adds to one row. More would not fit the registers.
    pub const MAX_EXPERT_ROWS: usize = 4;

    /// The plain GEMM, as yet with no output.
    pub fn new(a: Operand, w: Operand, tiling: Tiling) -> Self {
        Self {
            a,
            w,
            tiling,
            norm: None,
            bias: None,
            grouping: Grouping::Dense,
            epilogue: Epilogue::NONE,
            backwards: false,
            evict_first: false,
            out: None,
            spans: 1,
            out_fp8: None,
            out_squares: None,
        }
    }

    /// A choice of `tilings`, each with its [`Gemm::spans`], which must all suit the outputs.
    pub fn among(self, tilings: &[(Tiling, usize)], target: Target) -> Call {
        let way = |&(tiling, spans)| Self { tiling, spans, ..self }.call(target);
        Call::among(tilings.iter().map(way))
    }

    pub fn call(mut self, target: Target) -> Call {
        let (groups, paired) = (self.grouping.groups(), self.epilogue.pairs_tiles());
        // Only the persistent schedule can give a block a pair of tiles, or a cluster an expert's.
        self.tiling.persistent |= paired || groups.is_some() && self.tiling.cluster > 1;
        let Self { a, w, tiling, .. } = self;
        let tiles = tiling.tiles(self.rows(), self.columns()) >> u8::from(paired);
        let across = self.columns().div_ceil(tiling.columns);
        let at_once = target.multiprocessors / tiling.cluster * tiling.cluster;
        let grid = match groups {
            _ if tiling.persistent => [tiles.min(at_once), 1, 1],
            Some(_) => [across, tiles / across, 1],
            None => [tiles / across, across, 1],
        };
        let (a, w) =
            (TileMap::new(a, self.loaded()), TileMap::new(w, tiling.columns / tiling.cluster));
        let threads = 128 * (tiling.warpgroups + 1);
        self.kernel().launch(grid, threads, args![a, w, self.arguments()]).doing(self.work())
    }

    /// The rows that are multiplied, with those that pad the experts' tiles.
    fn rows(&self) -> usize {
        self.grouping.groups().map_or(self.a.rows(), |groups| groups.tiled_rows())
    }

    /// The rows of the weight, or of one expert's, that are multiplied.
    fn columns(&self) -> usize {
        let all = self.w.rows() / self.grouping.groups().map_or(1, |groups| groups.experts);
        self.epilogue.attention().map_or(all, |attention| all / 3 * attention.parts())
    }

    /// The rows of `a` that a tile loads. No row chooses an expert twice, so an expert's tile has no
    /// more rows than the batch.
    fn loaded(&self) -> usize {
        let rows = self.grouping.groups().map_or(self.a.rows(), |groups| groups.rows);
        loaded_rows(rows, self.tiling.warpgroups)
    }

    fn kernel(&self) -> Kernel {
        let Self { a, norm, grouping, epilogue, tiling, out, out_fp8, out_squares, .. } = *self;
        let (columns, loaded) = (self.columns(), self.loaded());
        let k_blocks = a.width().div_ceil(if a.fp8().is_some() { 128 } else { 64 });
        let (stages, shared) = tiling.stages(loaded, k_blocks);
        // With many tiles across, later waves read `a` again, so it must stay in L2.
        let evict_a = self.evict_first && a.crowds_l2() && columns <= 8 * tiling.columns;
        let activation = activate::enumerator(epilogue.activation());
        let residual_norm = epilogue.residual_norm();
        kernel!(
            "gemm",
            N = columns,
            K = a.width(),
            WIDTH = padded(out.map_or(out_fp8.unwrap_or_default().width, |out| out.width)),
            FP8_SPAN = a.fp8().map_or(0, |q| q.span),
            PARTIALS = norm.map_or(0, |(squares, _)| squares.parts),
            CENTERED = norm.is_some_and(|(squares, _)| squares.sums),
            BIAS = self.bias.is_some(),
            ACTIVATION = activation.1,
            GATED = matches!(epilogue, Epilogue::Gated(_)),
            RESIDUAL = epilogue.residual().is_some(),
            RESIDUAL_WIDTH =
                residual_norm.and(epilogue.residual()).map_or(0, |residual| residual.width),
            RESIDUAL_PARTIALS = residual_norm.map_or(0, |norm| norm.squares.parts),
            RESIDUAL_CENTERED = residual_norm.is_some_and(|norm| norm.squares.sums),
            EXPERT_ROWS = epilogue.expert_rows().map_or(0, |rows| rows.rows / a.rows()),
            EXPERT_ROWS_STRIDE = epilogue.expert_rows().map_or(0, |rows| rows.stride),
            TOP_K = grouping.groups().map_or(0, |groups| groups.top_k),
            GATHER = grouping.gathers(),
            PREFETCH_BLOCKS = grouping.prefetched_blocks(tiling),
            BESIDE = matches!(grouping, Grouping::BesideExperts),
            PREFIX = epilogue.attention().map_or(0, |attention| attention.earlier.len() + 1),
            OUT_BF16 = out.is_some(),
            OUT_FP8 = out_fp8.is_some(),
            OUT_SPANS = self.spans,
            OUT_SQUARES = out_squares.is_some(),
            OUT_SUMS = out_squares.is_some_and(|squares| squares.sums),
            SUMMARY = epilogue.summaries().map_or(0, |_| Selection::SUMMARY),
            WARPGROUPS = tiling.warpgroups,
            COLUMNS = tiling.columns,
            CLUSTER = tiling.cluster,
            PAIRED = epilogue.pairs_tiles(),
            NARROW = tiling.narrow(columns),
            EVICT_A = evict_a,
            EVICT_OUT = epilogue.evicts_first(out),
            PERSISTENT = tiling.persistent,
            LOADED = loaded,
            STAGES = stages,
        )
        .shared(shared)
        .expecting(epilogue.activation().map(|_| activation))
    }

    fn arguments(&self) -> Arguments {
        let Self { a, w, norm, grouping, epilogue, backwards, out, out_fp8, out_squares, .. } =
            *self;
        let (squares, eps) = norm.map(|(squares, eps)| (squares.ptr, eps)).unzip();
        let residual_norm = epilogue.residual_norm();
        Arguments {
            a: a.fp8(),
            gathered: a.bf16().filter(|_| grouping.gathers()),
            w_magnitude: w.fp8().map(|q| q.scales()),
            squares,
            bias: self.bias,
            residual_squares: residual_norm.map(|norm| norm.squares.ptr),
            residual_gain: residual_norm.map(|norm| norm.gain),
            residual_eps: residual_norm.map(|norm| norm.eps),
            residual: epilogue.residual(),
            expert_rows: epilogue.expert_rows(),
            out,
            out_fp8,
            out_squares: out_squares.map(|squares| squares.ptr),
            summaries: epilogue.summaries(),
            groups: grouping.groups(),
            count: row_count(self.rows()),
            backwards,
            eps,
            attention: epilogue.attention().map(QkvAttention::arguments),
        }
    }

    fn work(&self) -> Work {
        let (epilogue, groups) = (self.epilogue, self.grouping.groups());
        let kv_out = epilogue.attention().and_then(|attention| attention.kv_out);
        let others = [epilogue.residual(), epilogue.expert_rows(), self.out, kv_out];
        let others = others.into_iter().flatten().map(Operand::Bf16);
        let w = if groups.is_some() { self.w } else { self.w.with_rows(self.columns()) };
        Work::gemm(self.a, w, groups, others.chain(self.out_fp8.map(Operand::Fp8)))
    }
}
