use std::f32::consts::LOG2_E;

use super::{Activation, activate::enumerator};
use crate::{
    Call, Matrix, Operand, Ptr, Work,
    call::{Arg, args, kernel, row_count},
    layout::device_struct,
};

/// Each beam's attention over its ancestors and itself.
#[derive(Debug, Clone)]
pub struct Prefix {
    pub queries: Matrix,
    pub head_dim: usize,
    pub scale: f32,
    /// The keys and values of each step so far, this one last.
    pub steps: Vec<(Matrix, Matrix)>,
    /// The first beam's row in each earlier step, and the words to the next beam's.
    pub ancestors: (Ptr, usize),
    /// The results and normalisers of [`super::Attention::in_runs`], to share one softmax with.
    pub context: Option<(Matrix, Ptr)>,
    /// `[heads, 2 * steps - 1]` of f32, by the key's position less the query's.
    pub bias: Option<Ptr>,
    /// A sliding window: a beam sees only so many steps, up to and with this one. It is above zero.
    pub window: Option<usize>,
    /// See [`super::Attention::activation`]. The result is then added to that of `context`.
    pub activation: Option<Activation>,
    /// See [`super::Gemm::backwards`].
    pub backwards: bool,
    /// In FP8, its span is [`Prefix::fp8_span`].
    pub out: Operand,
}

device_struct! {
    struct KeysValues {
        keys: Matrix,
        values: Matrix,
    }
}

impl Prefix {
    /// The most columns that are whole in one warp, if the result can be written in FP8 at all.
    pub fn fp8_span(width: usize, head_dim: usize) -> Option<usize> {
        [256, 128, 64, 32]
            .into_iter()
            .find(|&span| head_dim.is_power_of_two() && width.is_multiple_of(span))
    }

    pub fn call(self) -> Call {
        let Self {
            queries,
            head_dim,
            scale,
            steps,
            ancestors,
            context,
            bias,
            window,
            activation,
            backwards,
            out,
        } = self;
        let (heads, lanes) = (queries.width / head_dim, (head_dim / 8).next_power_of_two());
        let activation = enumerator(activation);
        let kernel = kernel!(
            "prefix",
            PREFIX = steps.len(),
            FIRST = window.map_or(0, |window| steps.len().saturating_sub(window)),
            HEAD_DIM = head_dim,
            HEADS = heads,
            GROUPS = steps[0].0.width / head_dim,
            RUNS = context.map_or(0, |(results, _)| results.rows / queries.rows),
            BIAS = bias.is_some(),
            ACTIVATION = activation.1,
            FP8_SPAN = out.fp8().map_or(0, |q| q.span),
        );
        // Siblings share their ancestors, so only this step's keys and values are sure to be read.
        let work = Work::attention(queries, 0, 2 * queries.rows * steps[0].0.width, out);
        let steps =
            Vec::from_iter(steps.into_iter().map(|(keys, values)| KeysValues { keys, values }));
        let (context_output, normalizers) = context.unzip();
        let args = args![
            out,
            queries,
            Arg::array(&steps),
            ancestors.0,
            ancestors.1,
            context_output,
            normalizers,
            bias,
            scale * LOG2_E,
            row_count(queries.rows),
            backwards
        ];
        kernel.expecting([activation]).spread(queries.rows * heads * lanes, args).doing(work)
    }
}
