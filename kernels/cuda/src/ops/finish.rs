use super::{Activation, activate::enumerator};
use crate::{
    Call, Matrix, Ptr, Quantized,
    call::{args, kernel, row_count},
};

/// Where a gated GEMM's matrix keeps the gate of hidden column `column`. Its up row is eight
/// further on, so the two meet in one lane of a tensor core.
pub fn gated_row(column: usize) -> usize {
    column / 8 * 16 + column % 8
}

/// `activation(scales · sums + bias) + residual`, after a [`crate::BlasGemm`].
#[derive(Debug, Clone, Copy, Default)]
pub struct Finish {
    pub sums: Matrix,
    /// An f32 for each row.
    pub scales: Option<Ptr>,
    /// The GEMM's input, and the `eps` of an RMS norm of it, whose scale then multiplies the sums.
    pub input_norm: Option<(Matrix, f32)>,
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
    /// The `eps` of an RMS norm. The values of `out_fp8` then are that norm's result, once they are
    /// multiplied by [`Finish::normed_scale`] in place of their own scales.
    pub norm_eps: Option<f32>,
}

impl Finish {
    pub fn normed_scale(width: usize) -> f32 {
        (width as f32).sqrt() / Quantized::MAX
    }

    pub fn call(self) -> Call {
        let Self {
            sums, scales, bias, activation, gated, residual, out, out_fp8, norm_eps, ..
        } = self;
        let (input, input_eps) = self.input_norm.unzip();
        let width = out.map(|out| out.width).or(out_fp8.map(|out| out.width)).expect("a result");
        let (vecs, activation) = (width.div_ceil(8), enumerator(activation));
        let lanes = vecs.div_ceil(4).next_power_of_two().clamp(32, 256);
        let block = if lanes == 32 { 128 } else { lanes };
        let kernel = kernel!(
            "finish",
            VECS = vecs,
            LANES = lanes,
            SCALED = scales.is_some(),
            INPUT_WIDTH = input.map_or(0, |input| input.width),
            BIAS = bias.is_some(),
            ACTIVATION = activation.1,
            GATED = gated,
            RESIDUAL = residual.is_some(),
            BF16 = out.is_some(),
            FP8 = out_fp8.is_some(),
            NORMED = norm_eps.is_some(),
        );
        let (eps, count) = (norm_eps.unwrap_or_default() * width as f32, row_count(sums.rows));
        kernel.expecting([activation]).launch(
            [(sums.rows * lanes).div_ceil(block), 1, 1],
            block,
            args![out, out_fp8, sums, scales, input, input_eps, bias, residual, eps, count],
        )
    }
}
