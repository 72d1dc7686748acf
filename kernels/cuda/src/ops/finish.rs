use super::{Activation, activate::enumerator};
use crate::{
    Call, Matrix, Operand, Ptr, Quantized, Squares,
    call::{args, kernel, row_count},
};

/// Where a gated GEMM's matrix keeps the gate of hidden column `column`. Its up row is eight
/// further on, so the two meet in one lane of a tensor core.
pub fn gated_row(column: usize) -> usize {
    column / 8 * 16 + column % 8
}

/// An RMS norm of a GEMM's input. Its scale for each row multiplies that row's sums.
#[derive(Debug, Clone, Copy)]
pub struct InputNorm {
    pub input: Operand,
    /// In one part. Without them, `input` is read again, and must be in bf16.
    pub squares: Option<Squares>,
    pub eps: f32,
}

/// `activation(scales · sums + bias) + residual`, after a [`crate::BlasGemm`].
#[derive(Debug, Clone, Copy, Default)]
pub struct Finish {
    pub sums: Matrix,
    /// An f32 for each row.
    pub scales: Option<Ptr>,
    pub input_norm: Option<InputNorm>,
    /// A row of bf16, laid out like the sums.
    pub bias: Option<Ptr>,
    pub activation: Option<Activation>,
    /// Whether the sums are gates and their up columns, laid out by [`gated_row`].
    pub gated: bool,
    pub residual: Option<Matrix>,
    /// It may be `residual`, or `sums` if those are not gated.
    pub out: Option<Matrix>,
    /// With one scale for each row.
    pub out_fp8: Option<Quantized>,
    /// In one part.
    pub out_squares: Option<Squares>,
}

impl Finish {
    pub fn call(self) -> Call {
        let Self { sums, scales, bias, activation, gated, residual, out, out_fp8, .. } = self;
        let norm = self.input_norm;
        let (input, eps) = (norm.and_then(|norm| norm.input.bf16()), norm.map(|norm| norm.eps));
        let [squares, out_squares] = [norm.and_then(|norm| norm.squares), self.out_squares]
            .map(|squares| squares.map(|squares| squares.ptr));
        let width = out.map(|out| out.width).or(out_fp8.map(|out| out.width)).expect("a result");
        let (vecs, activation) = (width.div_ceil(8), enumerator(activation));
        let lanes = vecs.div_ceil(4).next_power_of_two().clamp(32, 256);
        let block = if lanes == 32 { 128 } else { lanes };
        let kernel = kernel!(
            "finish",
            VECS = vecs,
            LANES = lanes,
            SCALED = scales.is_some(),
            INPUT_WIDTH = norm.map_or(0, |norm| norm.input.width()),
            INPUT_SQUARES = squares.is_some(),
            BIAS = bias.is_some(),
            ACTIVATION = activation.1,
            GATED = gated,
            RESIDUAL = residual.is_some(),
            BF16 = out.is_some(),
            FP8 = out_fp8.is_some(),
            SQUARES = out_squares.is_some(),
        );
        let count = row_count(sums.rows);
        kernel.expecting([activation]).launch(
            [(sums.rows * lanes).div_ceil(block), 1, 1],
            block,
            args![
                out,
                out_fp8,
                out_squares,
                sums,
                scales,
                input,
                squares,
                eps,
                bias,
                residual,
                count
            ],
        )
    }
}
