//! Attention on the wgmma kernel: its tilings, and its launch.

use std::f32::consts::{LN_2, LOG2_E};

use super::{Attention, Queries};
use crate::{
    Call, Matrix, Operand, Ptr, Target,
    call::{args, kernel},
    layout::device_struct,
    ops::gemm::{SHARED_REST, SHARED_TILES, loaded_rows},
    tile_map::TileMap,
};

/// The shape of the wgmma kernel's work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AttentionTiling {
    /// Each takes 64 queries.
    pub warpgroups: usize,
    pub keys: usize,
    /// Whether two warpgroups take the same 64 beams, and half of the keys each. `warpgroups`
    /// is then one, and there is no projection.
    pub split: bool,
}

device_struct! {
    struct DeviceProjection as Projection {
        squares: Option<Ptr>,
        bias: Option<Ptr>,
        rows: usize,
        eps: Option<f32>,
    }
}

impl Attention {
    /// Whether a lone row's heads that share keys make one tile, so that those keys are read once.
    fn packs(&self) -> bool {
        let Self { queries, keys, .. } = self;
        self.kind == Queries::Beams(1)
            && self.projection.is_none()
            && queries.stride == queries.width
            && (2..=64).contains(&(queries.width / keys.width))
    }

    /// The wgmma kernel's pieces of work for one request.
    pub(super) fn pieces(&self, warpgroups: usize) -> usize {
        let heads = if self.packs() { self.keys.width / self.head_dim } else { self.heads() };
        self.runs * heads * self.rows().1.div_ceil(64 * warpgroups)
    }

    /// The two best tilings at most. More warpgroups are better, as far as registers allow, unless
    /// multiprocessors or rows of a tile then go unused.
    pub(super) fn tilings(&self) -> Vec<AttentionTiling> {
        let rows = self.rows().1;
        let requests = self.queries.rows.div_ceil(rows);
        let cost = |&warpgroups: &usize| {
            let pieces = requests * self.pieces(warpgroups);
            pieces.div_ceil(Target::USUAL_MULTIPROCESSORS) * (2 * warpgroups + 1)
        };
        let most = if self.head_dim == 64 && self.projection.is_none() { 4 } else { 2 };
        let mut choices = Vec::from_iter((1..=most).rev());
        choices.sort_by_key(cost);
        let least = cost(&choices[0]);
        choices.retain(|choice| cost(choice) * 4 <= least * 5);
        // Short code starts faster, which counts where a block has few keys to go through.
        let lone = self.rows().0 > 0 && requests * self.pieces(1) <= Target::USUAL_MULTIPROCESSORS;
        let tiling = |warpgroups| {
            let split =
                lone && warpgroups == 1 && self.projection.is_none() && self.max_keys() > 64;
            let few = if split { 512 } else { 64 };
            // A token's rounding depends on the tile of keys, so all tilings of tokens have the same.
            let most = if self.rows().0 == 0 { most } else { warpgroups };
            let keys = if most == 4 || self.max_keys() / self.runs <= few { 64 } else { 128 };
            AttentionTiling { warpgroups, keys, split }
        };
        choices.into_iter().take(2).map(tiling).collect()
    }

    pub fn wgmma(self, target: Target, tiling: AttentionTiling) -> Call {
        let Self { queries, projection, keys, values, head_dim, max_len, batch, out, .. } = self;
        let AttentionTiling { warpgroups, keys: tile, split } = tiling;
        let shares = 1 + usize::from(split);
        // One stage for each warpgroup that splits the keys.
        let key_bytes = shares * 2 * tile * head_dim;
        let (loaded, query_bytes, query_stages) = match projection {
            None => (64 * warpgroups, 128 * warpgroups * head_dim, 2),
            Some(_) => {
                let loaded = loaded_rows(self.rows().1, warpgroups);
                let bytes = 128 * (loaded + head_dim);
                (loaded, bytes, ((SHARED_TILES - 3 * key_bytes) / bytes).min(14))
            }
        };
        let stages = ((SHARED_TILES - query_stages * query_bytes) / key_bytes)
            .min(if warpgroups == 1 { 5 } else { 8 });
        let norm = projection.and_then(|projection| projection.norm);
        let bias = projection.and_then(|projection| projection.bias);
        let kernel = kernel!(
            "attention_hopper",
            HEAD_DIM = head_dim,
            HEADS = self.heads(),
            GROUPS = keys.width / head_dim,
            BEAMS = self.rows().0,
            CAUSAL = self.kind == Queries::Tokens { causal: true },
            SLIDING = self.narrow_window().is_some(),
            WINDOW = self.narrow_window().unwrap_or(0),
            MAX_LEN = max_len,
            SHARED_KV = keys == values,
            SCALES = self.scale != LN_2,
            FP8 = out.fp8().is_some(),
            PROJECT = projection.map_or(0, |projection| projection.rows.width),
            PARTIALS = norm.map_or(0, |(squares, _)| squares.parts),
            CENTERED = norm.is_some_and(|(squares, _)| squares.sums),
            BIAS = bias.is_some(),
            WARPGROUPS = warpgroups * shares,
            RUNS = self.runs,
            SPLIT = shares,
            KEYS = tile,
            PACKED = self.packs(),
            LOADED = loaded,
            QUERY_STAGES = query_stages,
            STAGES = stages,
        );
        let pieces = batch * self.pieces(warpgroups);
        let blocks = if split { pieces } else { pieces.min(target.multiprocessors) };
        let evict_queries = Operand::Bf16(queries).crowds_l2() && Operand::Bf16(queries) != out;
        let evict_keys =
            Operand::Bf16(Matrix { rows: self.tokens(), ..keys }).crowds_l2() && self.rows().0 > 0;
        let by_head = Matrix::new(queries.ptr, queries.rows * self.heads(), head_dim);
        let queries = if self.packs() { by_head } else { queries };
        let (rows, weights) = projection.map_or((queries, queries), |p| (p.rows, p.weights));
        let (squares, eps) = norm.map(|(squares, eps)| (squares.ptr, eps)).unzip();
        let args = args![
            out,
            TileMap::new(Operand::Bf16(rows), loaded),
            TileMap::new(Operand::Bf16(weights), head_dim),
            TileMap::ragged(keys, max_len, tile),
            TileMap::ragged(values, max_len, tile),
            self.spans,
            self.query_spans,
            self.normalizers,
            DeviceProjection { squares, bias, rows: rows.rows, eps },
            self.scale * LOG2_E,
            batch,
            self.backwards,
            evict_queries,
            evict_keys
        ];
        kernel
            .shared(query_stages * query_bytes + stages * key_bytes + SHARED_REST)
            .launch([blocks, 1, 1], 128 * (warpgroups * shares + 1), args)
            .doing(self.work())
    }
}
