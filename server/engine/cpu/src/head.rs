//! A step's logits, and where each candidate is among them.

use std::{slice, sync::Arc};

use recogem_contract::{Flow, NO_TOKEN, Op, Softmax, Tensor};
use recogem_engine::Artifacts;
use recogem_kernels_cpu::{self as kernels, Matrix, Normalisers, Packed};

use crate::{
    value::Value,
    weights::{Cache, read_row},
};

/// If the vocabulary is this many times the tokens that a beam can choose, only those tokens' logits
/// are stored. They are then computed a second time, with the rest, for the softmax's normaliser.
const SPARSE: usize = 16;

/// Most beams whose logits are held at once.
pub const HEAD_ROWS: usize = 144;

/// Under `softmax: legal`, a beam with this many times fewer children than the head has logits gets
/// only its children's.
const FEW_CHILDREN: usize = 32;

/// What the head gave for one of a step's beams.
#[derive(Clone, Copy)]
pub struct Logits<'a> {
    pub beam: usize,
    pub source: Source<'a>,
    /// The softmax's log-sum-exp. It is 0 under `softmax: legal`, where [`Head::normaliser`] gives it.
    pub normaliser: f32,
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    All(&'a [f32]),
    /// The head's input, from which a few logits are made as they are needed.
    Hidden(&'a [f32]),
    /// The beam has one candidate, of probability one.
    Forced,
}

pub struct Head {
    /// The whole weight as it is stored, its scale over the temperature, and each logit's row unless
    /// that is its column.
    unpacked: (Tensor, f32, Option<Vec<u32>>),
    /// The rows whose logits are stored.
    stored: Arc<Packed>,
    /// The whole vocabulary, if the softmax is over it and not all of it is stored.
    whole: Option<Arc<Packed>>,
    /// The biases of `stored` and of `whole`, divided by the temperature.
    stored_bias: Option<Vec<f32>>,
    whole_bias: Option<Vec<f32>>,
    /// Each code's column of the logits, unless that is the code itself.
    columns: Option<Vec<u32>>,
    /// The column of each token of the suffix.
    pub suffix: Vec<u32>,
    softmax: Softmax,
    temperature: f32,
}

/// Which rows of the head a step packs.
pub struct HeadLayout<'a> {
    pub tensor: &'a Tensor,
    pub scale: f32,
    /// The rows whose logits are stored, or `None` for all.
    pub stored: Option<Vec<u32>>,
    /// Whether the whole head is packed as well, for the softmax's normaliser.
    pub whole: bool,
    bias: Option<&'a Tensor>,
    columns: Option<Vec<u32>>,
    suffix: Vec<u32>,
}

impl<'a> HeadLayout<'a> {
    pub fn new(artifacts: &'a Artifacts, flow: &Flow, step: usize) -> Self {
        let (plan, shape) = (&artifacts.plan, &flow.steps[step]);
        let Some(Op::Head { weight, scale, bias, .. }) =
            plan.steps[step].nodes.last().map(|n| &n.op)
        else {
            unreachable!("the planner checks that a step ends in its head");
        };
        let (mut stored, mut whole) = (plan.head_rows(flow, step), false);
        let (mut columns, mut suffix) = (plan.columns(flow, step), flow.suffix.clone());
        let mapped = columns.is_some() || step >= plan.contract.levels.len();
        if mapped && SPARSE * (shape.candidates + suffix.len()) <= shape.logits {
            let mut rows = Vec::new();
            let read = columns.iter_mut().flatten().chain(&mut suffix);
            for column in read.filter(|column| **column != NO_TOKEN) {
                rows.push(*column);
                *column = rows.len() as u32 - 1;
            }
            (stored, whole) = (Some(rows), true);
        }
        let (tensor, bias) =
            (&artifacts.weights[weight], bias.as_ref().map(|b| &artifacts.weights[b]));
        Self { tensor, scale: *scale, stored, whole, bias, columns, suffix }
    }
}

impl Head {
    pub fn new(artifacts: &Artifacts, flow: &Flow, step: usize, cache: &Cache) -> Self {
        let HeadLayout { tensor, scale, stored, whole, bias, columns, suffix } =
            HeadLayout::new(artifacts, flow, step);
        let temperature = flow.steps[step].parts.temperature.get();
        let bias = bias.map(|bias| Vec::from_iter(bias.to_f32().iter().map(|b| b / temperature)));
        let stored_bias = bias.as_ref().map(|bias| match &stored {
            Some(rows) => rows.iter().map(|&row| bias[row as usize]).collect(),
            None => bias.clone(),
        });
        Self {
            unpacked: (tensor.clone(), scale / temperature, stored.clone()),
            stored_bias,
            whole_bias: bias.filter(|_| whole),
            stored: cache.head(tensor, stored, scale),
            whole: whole.then(|| cache.head(tensor, None, scale)),
            columns,
            suffix,
            softmax: flow.softmax,
            temperature,
        }
    }

    /// The logits, and each row's normaliser unless that depends on the catalog, where it is 0.
    /// `wanted` may be told a row, its logits and the least that its normaliser can be. A row that
    /// it turns down gets none.
    pub fn run(
        &self,
        x: Matrix,
        normalisers: &mut Normalisers,
        mut wanted: impl FnMut(usize, &[f32], f32) -> bool,
    ) -> (Value, Vec<Option<f32>>) {
        // The input is narrower than the logits, and this way all profiles share one head.
        let divide = |mut out: kernels::MatrixMut| {
            for row in 0..x.rows() {
                let pairs = out.row(row).iter_mut().zip(x.row(row));
                pairs.for_each(|(out, x)| *out = x / self.temperature);
            }
        };
        let divided = (self.temperature != 1.0).then(|| Value::new(x.rows(), x.cols(), divide));
        let x = divided.as_ref().map_or(x, Value::matrix);
        let bias = self.stored_bias.as_deref();
        let project = |out: kernels::MatrixMut| kernels::linear(x, &self.stored, bias, None, out);
        let logits = Value::new(x.rows(), self.stored.outputs(), project);
        let all = logits.matrix();
        if let Some(whole) = &self.whole {
            let wanted = |row, least| wanted(row, all.row(row), least);
            let normalisers = normalisers.run(x, whole, self.whole_bias.as_deref(), wanted);
            return (logits, normalisers);
        }
        let mut normalisers = vec![0.0; x.rows()];
        if self.softmax != Softmax::Legal {
            kernels::log_sum_exp(all, &mut normalisers);
        }
        (logits, normalisers.into_iter().map(Some).collect())
    }

    /// A row's normaliser, given the logits of its legal codes and what [`Self::run`] returned.
    pub fn normaliser(&self, legal: &[f32], mut normaliser: f32) -> f32 {
        if self.softmax == Softmax::Legal {
            kernels::log_sum_exp(Matrix::new(legal, legal.len()), slice::from_mut(&mut normaliser));
        }
        normaliser
    }

    /// Whether a row's normaliser is over its legal codes alone.
    pub fn is_legal_only(&self) -> bool {
        self.softmax == Softmax::Legal
    }

    /// Whether the softmax of a beam with so many children is cheaper from [`Source::Hidden`].
    pub fn is_sparse_for(&self, children: usize) -> bool {
        self.is_legal_only() && FEW_CHILDREN * children <= self.stored.outputs()
    }

    /// Whether each code's column of the logits is the code itself.
    pub fn is_by_code(&self) -> bool {
        self.columns.is_none()
    }

    /// Replaces `out` by the logits of `codes`.
    pub fn gather(&self, source: Source, codes: &[u32], out: &mut Vec<f32>) {
        out.clear();
        let column =
            |&code: &u32| self.columns.as_ref().map_or(code, |all| all[code as usize]) as usize;
        match source {
            Source::All(logits) => out.extend(codes.iter().map(|code| logits[column(code)])),
            Source::Hidden(x) => {
                let ((tensor, scale, rows), mut weights) = (&self.unpacked, vec![0.0; x.len()]);
                out.extend(codes.iter().map(column).map(|column| {
                    read_row(
                        tensor,
                        rows.as_ref().map_or(column, |r| r[column] as usize),
                        &mut weights,
                    );
                    let bias = self.stored_bias.as_ref().map_or(0.0, |bias| bias[column]);
                    scale * kernels::dot(x, &weights) + bias
                }));
            }
            Source::Forced => out.resize(codes.len(), 0.0),
        }
    }
}
