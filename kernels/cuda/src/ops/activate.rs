use super::Activation;
use crate::{
    Call, Matrix, Ptr,
    call::{args, kernel, row_count},
};

/// The kernels' `ACTIVATION`: its enumerator in `activation.cuh`, and that one's value.
pub(super) fn enumerator(activation: Option<Activation>) -> (&'static str, usize) {
    match activation {
        None => ("IDENTITY", 0),
        Some(Activation::Relu) => ("RELU", 1),
        Some(Activation::Silu) => ("SILU", 2),
        Some(Activation::Gelu) => ("GELU", 3),
        Some(Activation::GeluTanh) => ("GELU_TANH", 4),
    }
}

/// Copies rows through an activation.
#[derive(Debug, Clone, Copy, Default)]
pub struct Activate {
    pub input: Matrix,
    pub out: Matrix,
    pub activation: Option<Activation>,
    /// Each row's row in `out`, or `u32::MAX` to leave it out.
    pub destinations: Option<Ptr>,
}

impl Activate {
    pub fn call(self) -> Call {
        let Self { input, out, activation, destinations } = self;
        let (vecs, activation) = (out.width.div_ceil(8), enumerator(activation));
        kernel!("activate", VECS = vecs, ACTIVATION = activation.1)
            .expecting([activation])
            .spread(input.rows * vecs, args![out, input, destinations, row_count(input.rows)])
    }
}
