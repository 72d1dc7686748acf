//! Attention over a request's context, and its launch on the kernel that every card runs.

mod runs;
mod wgmma;

use std::f32::consts::{LN_2, LOG2_E};

use runs::runs;
pub use wgmma::AttentionTiling;

use super::{Activation, activate::enumerator};
use crate::{
    Call, Matrix, Operand, Ptr, Squares, Target, Work,
    call::{args, kernel},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Queries {
    /// Up to this many rows for each request.
    Beams(usize),
    /// A row for each context token, or if `causal` for each of its last. A token's result is the same
    /// to the bit whichever others are queries too.
    Tokens { causal: bool },
}

/// Makes the queries as `norm(rows) · weightsᵀ + bias`. The fields are as in [`super::Gemm`].
#[derive(Debug, Clone, Copy)]
pub struct Projection {
    pub rows: Matrix,
    pub weights: Matrix,
    pub bias: Option<Ptr>,
    pub norm: Option<(Squares, f32)>,
}

/// Attention over each request's own context. Heads are multiples of 8, up to 256.
#[derive(Debug, Clone, Copy)]
pub struct Attention {
    /// With a `projection`, only its shape counts.
    pub queries: Matrix,
    /// Only if [`Attention::can_project`].
    pub projection: Option<Projection>,
    pub kind: Queries,
    /// For the wgmma kernel, `max_len` rows before the keys and the values must be in their allocation
    /// too, and so must [`Attention::LEAST_ALLOCATION`] bytes from there on. They may hold anything.
    pub keys: Matrix,
    pub values: Matrix,
    pub head_dim: usize,
    /// With [`LN_2`], scores are in base 2 as they are, which is fastest.
    pub scale: f32,
    /// Two `u32` for each request: the first row of its context, and the end. Requests whose queries
    /// are beams may share a context.
    pub spans: Ptr,
    /// Likewise, the rows of its queries. Tokens lie back to back, in the requests' order.
    pub query_spans: Ptr,
    pub batch: usize,
    /// No context is longer.
    pub max_len: usize,
    /// A sliding window: a query sees only so many context tokens. A causal token's end with itself.
    /// A beam's are its context's last, and may be none. Tokens that are not causal have no window.
    pub window: Option<usize>,
    /// One, except in what [`Attention::in_runs`] gives.
    pub runs: usize,
    /// `[heads, 2 * (max_len + after) - 1]` of f32, by the key's position less the query's.
    pub bias: Option<Ptr>,
    /// How many positions a beam stands after its context's last token.
    pub after: usize,
    /// Pointwise attention: a key's weight is this function of its score, with no softmax and so no
    /// `normalizers`.
    pub activation: Option<Activation>,
    /// Receives `[rows, heads]` of f32: the base-2 logarithm of each softmax's sum.
    pub normalizers: Option<Ptr>,
    /// For beams, see [`super::Gemm::backwards`].
    pub backwards: bool,
    /// FP8, with a span of one head, only if [`Attention::uses_wgmma`].
    pub out: Operand,
}

impl Attention {
    /// The copy engine may read so many bytes from a tensor map's start, whatever tile it is asked for.
    pub const LEAST_ALLOCATION: usize = 128 << 10;

    /// An attention is `plain` if it has neither a bias nor an activation.
    pub fn uses_wgmma(target: Target, head_dim: usize, plain: bool) -> bool {
        target.capabilities.wgmma && matches!(head_dim, 64 | 128) && plain
    }

    fn is_plain(&self) -> bool {
        self.bias.is_none() && self.activation.is_none()
    }

    /// Whether the wgmma kernel had best make the queries itself. Each piece of work then reads a
    /// head's weights, which pays only for small heads, if no block takes two pieces, and if contexts
    /// are best left whole.
    pub fn can_project([requests, beams, heads, head_dim, max_len]: [usize; 5]) -> bool {
        let times =
            |rows| Target::USUAL_MULTIPROCESSORS / (requests * heads * beams.div_ceil(rows));
        head_dim == 64 && times(128) > 0 && runs(max_len, times(64)) == 1
    }

    pub fn call(self, target: Target) -> Call {
        match self.out {
            Operand::Bf16(out) if !Self::uses_wgmma(target, self.head_dim, self.is_plain()) => {
                let ways = self.fragments().into_iter().map(|each| self.portable(out, each));
                Call::among_fitting(ways.map(|way| way.doing(self.work())), target)
            }
            _ => Call::among(self.tilings().into_iter().map(|tiling| self.wgmma(target, tiling))),
        }
    }

    /// The window, if it can hide anything.
    fn narrow_window(&self) -> Option<usize> {
        assert!(self.window.is_none() || self.kind != Queries::Tokens { causal: false });
        self.window.filter(|&window| window < self.max_len)
    }

    /// The most keys that one query sees.
    fn max_keys(&self) -> usize {
        self.narrow_window().unwrap_or(self.max_len)
    }

    /// The most tokens that the batch can have.
    fn tokens(&self) -> usize {
        let rows = if let Queries::Beams(_) = self.kind { self.keys } else { self.queries }.rows;
        rows.min(self.batch * self.max_len)
    }

    fn work(&self) -> Work {
        let Self { queries, keys, values, max_len, out, .. } = *self;
        let (len, tokens) = (max_len.min(self.tokens()), self.tokens());
        let visible =
            (len >> u8::from(self.kind == Queries::Tokens { causal: true })).min(self.max_keys());
        let stored = (tokens * keys.width) << u8::from(keys != values);
        let mut work = Work::attention(queries, visible, stored, out);
        if let Some(Projection { weights, .. }) = self.projection {
            work.flops += 2.0 * (queries.rows * weights.rows * weights.width) as f64;
            work.bytes += Matrix::bytes(weights.rows, weights.width) as f64;
        }
        work
    }

    fn heads(&self) -> usize {
        self.queries.width / self.head_dim
    }

    /// The kernels' `BEAMS`, and the most query rows of one request.
    fn rows(&self) -> (usize, usize) {
        match self.kind {
            Queries::Beams(beams) => (beams, beams),
            Queries::Tokens { .. } => (0, self.max_len.min(self.queries.rows)),
        }
    }

    /// How many times 16 queries each of the portable kernel's four warps may take, the likeliest
    /// first. Two read shared memory half as often, but make fewer blocks, and with large heads fewer fit at once.
    fn fragments(&self) -> Vec<usize> {
        let count = self.rows().1 * self.queries.width / self.keys.width;
        let blocks = self.queries.rows * self.heads() / 128;
        match self.head_dim {
            _ if count <= 64 => vec![1],
            ..=64 if blocks < Target::USUAL_MULTIPROCESSORS => vec![1, 2],
            ..=64 => vec![2],
            ..=128 if self.is_plain() && blocks >= 4 * Target::USUAL_MULTIPROCESSORS => vec![2, 1],
            ..=128 if self.is_plain() && blocks >= Target::USUAL_MULTIPROCESSORS => vec![1, 2],
            _ => vec![1],
        }
    }

    fn portable_grid(&self, fragments: usize) -> [usize; 3] {
        let groups = self.keys.width / self.head_dim;
        let tiles = |rows: usize| (rows * self.heads() / groups).div_ceil(64 * fragments);
        match self.kind {
            Queries::Beams(beams) => [tiles(beams), groups, self.batch * self.runs],
            // Each request may leave a tile partly empty.
            Queries::Tokens { .. } => [tiles(self.queries.rows) + self.batch, groups, 1],
        }
    }

    fn portable(self, out: Matrix, fragments: usize) -> Call {
        let Self { queries, keys, values, head_dim, spans, query_spans, normalizers, bias, .. } =
            self;
        let (groups, same) = (keys.width / head_dim, keys == values);
        let grid = self.portable_grid(fragments);
        // If all blocks run at once, larger tiles of keys end sooner. Only beams get them: rounding depends
        // on the tile, and a cached token must have the same bits in every batch.
        let lone =
            self.rows().0 > 0 && grid.iter().product::<usize>() <= Target::USUAL_MULTIPROCESSORS;
        let tile = match head_dim {
            _ if head_dim > 128 || self.max_len <= 32 => 32,
            ..=64 if lone && fragments == 1 && self.max_keys() / self.runs > 128 => 128,
            _ => 64,
        };
        let activation = enumerator(self.activation);
        let kernel = kernel!(
            "attention",
            HEAD_DIM = head_dim,
            HEADS = self.heads(),
            GROUPS = groups,
            BEAMS = self.rows().0,
            CAUSAL = self.kind == Queries::Tokens { causal: true },
            SLIDING = self.narrow_window().is_some(),
            WINDOW = self.narrow_window().unwrap_or(0),
            BIAS = bias.is_some(),
            AFTER = bias.map_or(0, |_| self.after),
            ACTIVATION = activation.1,
            MAX_LEN = self.max_len,
            SHARED_KV = same,
            SCALES = self.scale != LN_2,
            RUNS = self.runs,
            WARPS = 4,
            FRAGMENTS = fragments,
            KEYS = tile,
        );
        let depth = head_dim.next_multiple_of(16);
        let parked = if fragments > 1 && head_dim > 64 { 64 * fragments * depth } else { 0 };
        let shared = 2 * (if same { 2 } else { 4 } * tile * (depth + 8) + parked);
        let scale = self.scale * LOG2_E;
        let args = args![
            out,
            queries,
            keys,
            values,
            spans,
            query_spans,
            normalizers,
            bias,
            scale,
            self.batch,
            self.backwards
        ];
        kernel.expecting([activation]).shared(shared).launch(grid, 128, args)
    }
}
