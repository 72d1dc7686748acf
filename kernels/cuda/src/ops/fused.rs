use super::{Activation, Attending, Groups, Selection, Tiling, tiling::loaded_rows};
use crate::{
    Call, Kernel, Matrix, Operand, Ptr, Quantized, Squares, Target, Work,
    call::{args, fields, kernel},
    padded,
    tile_map::TileMap,
    view::L2_BYTES,
};

/// What each block fetches of the experts' weights before the routing is known.
const FORESEEN_BYTES: usize = 64 << 10;

/// Where the fused product's weight keeps the row for `column` of its result, so that each lane of a
/// tensor core ends up with eight neighbouring columns.
pub fn dealt_row(column: usize) -> usize {
    column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2
}

/// `activation(norm(a) · wᵀ + bias) + residual` in one Hopper kernel.
#[derive(Debug, Clone, Copy)]
pub struct Fused<'a> {
    pub a: Operand,
    /// In the precision of `a`, for a result padded to 32 columns. Each column's place is its
    /// [`dealt_row`], before any gating or heads. With `groups`, one expert after another.
    pub w: Operand,
    /// The squares of `a`, and the norm's epsilon. Its gain is part of `w`.
    pub norm: Option<(Squares, f32)>,
    /// One row of bf16. A gated product has none.
    pub bias: Option<Ptr>,
    pub activation: Activation,
    pub gated: bool,
    /// It may be `out`.
    pub residual: Option<Matrix>,
    /// Up to [`Fused::MOST_PARTS`] rows for each of the result's, which are added to it.
    pub parts: Option<Matrix>,
    /// If `gated`, this is the experts' first product. Otherwise it is their second, and follows that
    /// one, at once or after one that runs `beside` it.
    pub groups: Option<Groups>,
    /// Whether it follows the experts' first product and shares no result with it. It then does not
    /// wait for that one, and takes the multiprocessors that it leaves.
    pub beside: bool,
    pub attending: Option<Attending<'a>>,
    pub tiling: Tiling,
    /// Starts at the last rows, which the kernel before has left in L2 if it ended there.
    pub backwards: bool,
    /// Whether nothing will read `a` again, so that L2 may give it up first.
    pub spent: bool,
    pub out: Option<Matrix>,
    /// Its span is the result's columns in one tile.
    pub out_fp8: Option<Quantized>,
    /// A part for each tile of columns.
    pub out_squares: Option<Ptr>,
    /// See [`Selection::summaries`]. Only of a plain product, in tiles of whole runs.
    pub summaries: Option<Ptr>,
}

impl Fused<'_> {
    /// More would not fit the registers.
    pub const MOST_PARTS: usize = 4;

    /// The plain product, as yet with no result.
    pub fn new(a: Operand, w: Operand, tiling: Tiling) -> Self {
        Self {
            a,
            w,
            tiling,
            backwards: false,
            spent: false,
            norm: None,
            bias: None,
            activation: Activation::Identity,
            gated: false,
            residual: None,
            parts: None,
            groups: None,
            beside: false,
            attending: None,
            out: None,
            out_fp8: None,
            out_squares: None,
            summaries: None,
        }
    }

    /// A choice of `tilings`, which must all suit the results' spans.
    pub fn among(self, tilings: &[Tiling], target: Target) -> Call {
        Call::among(tilings.iter().map(|&tiling| Self { tiling, ..self }.call(target)))
    }

    pub fn call(mut self, target: Target) -> Call {
        // Only a block that defers walks over pairs of tiles.
        self.tiling.defer |= self.paired() || self.groups.is_some() && self.tiling.cluster > 1;
        let Self { a, w, tiling, .. } = self;
        let tiles = tiling.tiles(self.rows(), self.columns()) >> u8::from(self.paired());
        let across = self.columns().div_ceil(tiling.columns);
        let at_once = target.multiprocessors / tiling.cluster * tiling.cluster;
        let grid = match self.groups {
            _ if tiling.defer => [tiles.min(at_once), 1, 1],
            Some(_) => [across, tiles / across, 1],
            None => [tiles / across, across, 1],
        };
        let (a, w) =
            (TileMap::new(a, self.loaded()), TileMap::new(w, tiling.columns / tiling.cluster));
        let threads = 128 * (tiling.warpgroups + 1);
        self.kernel().launch(grid, threads, args![a, w, self.arguments()]).doing(self.work())
    }

    /// Those that are multiplied.
    fn rows(&self) -> usize {
        self.groups.map_or(self.a.rows(), |groups| groups.tiled_rows())
    }

    /// The rows of the weight, or of one expert's, that are multiplied.
    fn columns(&self) -> usize {
        let all = self.w.rows() / self.groups.map_or(1, |groups| groups.experts);
        self.attending.map_or(all, |head| all / 3 * head.parts())
    }

    /// No row chooses an expert twice, so a tile has no more than there are.
    fn loaded(&self) -> usize {
        loaded_rows(self.groups.map_or(self.a.rows(), |groups| groups.rows), self.tiling.warpgroups)
    }

    fn gathers(&self) -> Option<Groups> {
        self.groups.filter(|_| self.gated)
    }

    fn paired(&self) -> bool {
        self.attending.is_some_and(|head| head.halved && !head.earlier.is_empty())
    }

    fn kernel(&self) -> Kernel {
        let Self { a, norm, bias, residual, groups, tiling, out, out_fp8, out_squares, .. } = *self;
        let (columns, loaded) = (self.columns(), self.loaded());
        let steps = a.width().div_ceil(if a.fp8().is_some() { 128 } else { 64 });
        let (stages, shared) = tiling.stages(loaded, steps);
        // A row of many tiles reads `a` again over several waves. What the next kernel reads is
        // kept unless it is more than L2 holds, and the next step's keys and values are not.
        let brief_a = self.spent && a.crowds_l2() && columns <= 8 * tiling.columns;
        let brief_out = match self.attending {
            Some(attending) => attending.kept.is_some_and(|kept| Operand::Bf16(kept).crowds_l2()),
            None => {
                residual.is_none() && out.is_some_and(|out| Operand::Bf16(out).bytes() > L2_BYTES)
            }
        };
        let foreseen = FORESEEN_BYTES / (128 * tiling.columns);
        kernel!(
            "fused",
            N = columns,
            K = a.width(),
            WIDTH = padded(out.map_or(out_fp8.unwrap_or_default().width, |out| out.width)),
            FP8_SPAN = a.fp8().map_or(0, |q| q.span),
            PARTIALS = norm.map_or(0, |(squares, _)| squares.parts),
            BIAS = bias.is_some(),
            ACTIVATION = self.activation,
            GATED = self.gated,
            RESIDUAL = residual.is_some(),
            PARTS = self.parts.map_or(0, |parts| parts.rows / a.rows()),
            PARTS_STRIDE = self.parts.map_or(0, |parts| parts.stride),
            GROUPED = groups.map_or(0, |groups| groups.top_k),
            GATHER = self.gathers().is_some(),
            FORESEEN =
                self.gathers().filter(|of| tiling.defer && of.are_even()).map_or(0, |_| foreseen),
            BESIDE = self.beside,
            PREFIX = self.attending.map_or(0, |attending| attending.earlier.len() + 1),
            OUT_BF16 = out.is_some(),
            OUT_FP8 = out_fp8.is_some(),
            OUT_SQUARES = out_squares.is_some(),
            SUMMARY = self.summaries.map_or(0, |_| Selection::SUMMARY),
            WARPGROUPS = tiling.warpgroups,
            COLUMNS = tiling.columns,
            CLUSTER = tiling.cluster,
            PAIRED = self.paired(),
            NARROW = tiling.narrow(columns),
            BRIEF_A = brief_a,
            BRIEF_OUT = brief_out,
            DEFER = tiling.defer,
            LOADED = loaded,
            STAGES = stages,
        )
        .shared(shared)
    }

    /// As in `product.cuh`.
    fn arguments(&self) -> Vec<u8> {
        let Self { a, w, norm, bias, residual, groups, out, out_fp8, out_squares, .. } = *self;
        let (squares, eps) = norm.map(|(squares, eps)| (squares.ptr, eps)).unzip();
        let (w_most, gathered) = (w.fp8().map(|q| q.scales()), self.gathers().and(a.bf16()));
        fields![
            a.fp8(),
            gathered,
            w_most,
            squares,
            bias,
            residual,
            self.parts,
            out,
            out_fp8,
            out_squares,
            self.summaries,
            groups,
            self.rows(),
            usize::from(self.backwards),
            eps,
            self.attending.map_or(vec![0; 4], Attending::fields)
        ]
    }

    fn work(&self) -> Work {
        let kept = self.attending.and_then(|attending| attending.kept);
        let others = [self.residual, self.parts, self.out, kept].into_iter().flatten();
        let others = others.map(Operand::Bf16).chain(self.out_fp8.map(Operand::Fp8));
        let w = if self.groups.is_some() { self.w } else { self.w.with_rows(self.columns()) };
        Work::product(self.a, w, self.groups, others)
    }
}
