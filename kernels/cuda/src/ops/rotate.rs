use super::Norm;
use crate::{
    Call, Matrix, Ptr,
    call::{Arg, args, kernel, row_count},
    layout::device_struct,
};

#[derive(Debug, Clone, Copy)]
pub enum Positions {
    /// A `u32` for each row.
    Listed(Ptr),
    /// Each row stands `step` positions after the last token of its request's context. `requests`
    /// is from [`super::LiveRows::requests`], and `spans` is as in [`super::Attention`].
    After { requests: (Ptr, usize), spans: Ptr, step: usize },
}

/// Heads to rotate, after a norm of each. `out` may be `input`.
#[derive(Debug, Clone, Copy)]
pub struct Rotated {
    pub input: Matrix,
    /// `[positions, head_dim / 2]` of cosine and sine, in f32. Without it, the heads are only copied.
    pub turns: Option<Ptr>,
    pub norm: Option<Norm>,
    /// Multiplies the result.
    pub factor: f32,
    pub out: Matrix,
    /// As in [`super::Activate`].
    pub destinations: Option<Ptr>,
}

/// Rotary positions.
#[derive(Debug, Clone, Copy)]
pub struct Rotate<'a> {
    /// Tensors of the same rows, such as their queries and their keys.
    pub parts: &'a [Rotated],
    pub head_dim: usize,
    pub positions: Positions,
}

device_struct! {
    struct Tensor {
        input: Matrix,
        out: Matrix,
        turns: Option<Ptr>,
        gain: Option<Ptr>,
        destinations: Option<Ptr>,
        eps: f32,
        factor: f32,
        first_head: u64,
    }
}

impl Rotate<'_> {
    pub fn call(self) -> Call {
        let Self { parts, head_dim, positions } = self;
        let ((index, stride), spans, step) = match positions {
            Positions::Listed(positions) => ((positions, 1), None, 0),
            Positions::After { requests, spans, step } => (requests, Some(spans), step),
        };
        let (mut heads, mut listed) = (0, Vec::new());
        for &Rotated { input, turns, norm, factor, out, destinations } in parts {
            let (gain, eps) = norm.map_or((None, 0.0), |norm| (norm.gain, norm.eps));
            let first_head = heads as u64;
            listed.push(Tensor { input, out, turns, gain, destinations, eps, factor, first_head });
            heads += input.width / head_dim;
        }
        let (rows, lanes) = (parts[0].input.rows, (head_dim / 8).next_power_of_two());
        let args = args![Arg::array(&listed), index, stride, spans, step, row_count(rows)];
        kernel!("rotate", HEAD_DIM = head_dim, HEADS = heads, TENSORS = parts.len())
            .spread(rows * heads * lanes, args)
    }
}
