//! Narrows the GEMM's tilings down to a few by a cost model, so that compiling needs no card.
//! Timing on the card decides among those.

use crate::{Target, ops::Selection};

/// Shared memory for the tiles' barriers.
pub(in crate::ops) const SHARED_REST: usize = 1024;
/// What is left of a Hopper block's, after the GEMM's static arrays too.
pub(in crate::ops) const SHARED_TILES: usize =
    Target::HOPPER.capabilities.shared_bytes - SHARED_REST - 1024;

/// The rows of a tile that are loaded: the copy engine is no faster on rows that do not exist.
pub(in crate::ops) fn loaded_rows(rows: usize, warpgroups: usize) -> usize {
    rows.max(8).next_power_of_two().min(64 * warpgroups)
}

/// The part of a GEMM that its tile depends on.
#[derive(Debug, Clone, Copy, Default)]
pub struct GemmShape {
    pub rows: usize,
    /// Rows of the weight, or of one expert's.
    pub columns: usize,
    pub depth: usize,
    pub gated: bool,
    pub fp8: bool,
    /// For attention, the columns of a tile.
    pub head_tile: Option<usize>,
    /// For experts, the rows of a tile, which routing has settled.
    pub group_tile: Option<usize>,
    /// Whether the experts' rows that [`super::Epilogue::Linear`] adds take some of the registers.
    pub adds_experts: bool,
    /// Whether its epilogue is [`super::Epilogue::Logits`].
    pub summarizes: bool,
    /// What a tile's columns must be a multiple of, if the result's spans are settled already.
    pub unit: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tiling {
    /// Each takes 64 rows.
    pub warpgroups: usize,
    /// A multiple of 32, or of 64 if gated.
    pub columns: usize,
    /// Blocks that load one tile of weights together.
    pub cluster: usize,
    /// Whether a block takes many tiles, and runs each one's epilogue during the next one's mainloop.
    pub persistent: bool,
}

impl Tiling {
    pub fn all(work: GemmShape) -> impl Iterator<Item = Self> {
        let shapes = [(2, 2), (2, 1), (1, 1)].into_iter().filter(move |&(warpgroups, _)| {
            work.group_tile.is_none_or(|rows| rows == 64 * warpgroups)
        });
        let unit = if work.summarizes { Selection::SUMMARY } else { 32 << u8::from(work.gated) };
        let unit = work.head_tile.or(work.unit).unwrap_or(unit);
        // With the experts' rows in registers too, tiles of 192 columns are about 20% slower.
        let widest = work.head_tile.unwrap_or(if work.adds_experts { 128 } else { 256 });
        let widths = (unit..=widest).rev().filter(move |n| n % unit == 0);
        shapes
            .flat_map(move |(warpgroups, cluster)| {
                widths.clone().map(move |columns| Self {
                    warpgroups,
                    columns,
                    cluster,
                    persistent: false,
                })
            })
            .map(move |tiling| Self { persistent: tiling.waves(work) > 1, ..tiling })
    }

    /// The best tiling by the model, and up to two that come close to it. They have as many
    /// columns, unless `any_width`.
    pub fn likeliest(work: GemmShape, any_width: bool) -> Vec<Self> {
        let mut ranked =
            Vec::from_iter(Self::all(work).map(|tiling| (tiling.cycles(work), tiling)));
        ranked.sort_by_key(|&(cycles, _)| cycles);
        let (least, best) = ranked[0];
        let close = |&(cycles, other): &(usize, Self)| {
            (any_width || other.columns == best.columns) && cycles * 4 <= least * 5
        };
        ranked.into_iter().filter(close).take(3).map(|(_, tiling)| tiling).collect()
    }

    pub(super) fn tiles(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(64 * self.warpgroups * self.cluster)
            * self.cluster
            * columns.div_ceil(self.columns)
    }

    /// The columns that are multiplied in the last tile of each row, or zero if all are.
    pub(super) fn narrow(self, columns: usize) -> usize {
        let spared = self.persistent && self.columns == 256 && (1..=128).contains(&(columns % 256));
        if spared && columns < 8 * 256 { 128 } else { 0 }
    }

    fn waves(self, work: GemmShape) -> usize {
        self.tiles(work.rows, work.columns).div_ceil(Target::USUAL_MULTIPROCESSORS)
    }

    /// How many k-blocks are in flight, and the shared memory for that.
    pub(super) fn stages(self, loaded: usize, k_blocks: usize) -> (usize, usize) {
        let (stage, beyond) =
            (128 * (loaded + self.columns), 128 * (64 * self.warpgroups - loaded));
        let stages = ((SHARED_TILES - beyond) / stage).min(16);
        let stages = if self.persistent { stages } else { stages.min(k_blocks.max(2)) };
        (stages, stages * stage + beyond + SHARED_REST)
    }

    /// A k-block of 128 bytes along K is bound by the tensor cores, by shared memory or by its loads.
    /// Under the card's power limit, what is read costs time even where it is not the bound.
    pub fn cycles(self, work: GemmShape) -> usize {
        let Self { warpgroups, columns, cluster, .. } = self;
        let (rows, waves) = (loaded_rows(work.rows, warpgroups), self.waves(work));
        let bound = (2 * warpgroups * columns)
            .max(warpgroups * (64 + columns))
            .max(9 * (rows + columns) / 4);
        let k_block = bound + if waves > 1 { rows + columns / cluster } else { 0 };
        let k_blocks = work.depth.div_ceil(if work.fp8 { 128 } else { 64 });
        waves * (k_blocks * k_block + 300) + 4 * warpgroups * columns + 1000 * (cluster - 1)
    }
}
