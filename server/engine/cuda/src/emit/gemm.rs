//! One GEMM: our own kernel where the target has wgmma, and elsewhere cuBLASLt with a kernel after it
//! for what that cannot do.

use recogem_contract::Softmax;
use recogem_engine_stages::ValueId;

use super::{calls::Class, emitter::Emitter, value::Value};
use crate::{
    arena::Held,
    constant::{Bias, Constant, Order, Weight},
    formats::Format,
    kernels::{
        BlasGemm, Call, Matrix, Operand, Ptr,
        ops::{
            self, BatchedExperts, Epilogue, Finish, GemmShape, Grouping, Groups, InputNorm, Tiling,
        },
    },
};

/// In a GEMM of less work, waiting for the count of live rows would take over 1% of the time.
const BRIEF_FLOPS: f64 = 5e9;

pub struct Gemm<'a> {
    pub weight: Weight,
    /// Emitting fills in its weight, and what the input's norm adds.
    pub bias: Bias,
    pub grouping: Grouping,
    pub epilogue: Epilogue<'a>,
    pub output: Output,
}

pub enum Output {
    /// A node's value, in the formats that its readers need. It overwrites the epilogue's residual if
    /// nothing else reads that.
    Value { id: ValueId, residual: Option<Box<Value>> },
    /// A result that stays within its node.
    Scratch(Format),
}

/// A weight and its bias on the card, with any norm of `input` folded into them.
pub fn constants(
    e: &Emitter,
    input: &Value,
    mut weight: Weight,
    bias: Bias,
) -> (Operand, Option<Ptr>) {
    // Neither a gain nor a precision changes a bias, so flows share it.
    let bias =
        Bias { weight: Weight { fp8: false, ..weight.clone() }, of_input: input.bias(), ..bias };
    let bias = (!bias.tensors().is_empty()).then(|| e.constant(Constant::Bias(bias)));
    if let Some(norm) = &input.folded {
        (weight.gain, weight.centered) = (Some(norm.weight.clone()), norm.centered);
    }
    (weight.view(e.contract(), e.constant(Constant::Weight(weight.clone()))), bias)
}

impl Gemm<'_> {
    /// With no epilogue and no experts.
    pub fn plain(weight: Weight, output: Output) -> Self {
        Self {
            weight,
            bias: Bias::default(),
            grouping: Grouping::Dense,
            epilogue: Epilogue::NONE,
            output,
        }
    }

    pub fn emit(mut self, e: &mut Emitter, input: &Value) -> Value {
        let wgmma = e.bucket.target.capabilities.wgmma;
        self.weight.permuted = wgmma;
        let (w, bias) = constants(e, input, self.weight.clone(), self.bias.clone());
        let a = input.operand(self.weight.fp8);
        match self.grouping.groups() {
            _ if wgmma => self.wgmma(e, input, [a, w], bias),
            Some(groups) => self.grouped(e, groups, [a, w]),
            None => self.cublaslt(e, input, [a, w], bias),
        }
    }

    fn format(&self, e: &Emitter) -> Format {
        match self.output {
            Output::Value { id, .. } => e.formats.of(id),
            Output::Scratch(format) => format,
        }
    }

    /// Memory for the result in bf16.
    fn result(&self, e: &Emitter, a: Operand) -> Held<Matrix> {
        match (&self.output, self.grouping) {
            (Output::Value { id, residual }, _) => {
                e.result(*id, residual.as_ref().and_then(|value| value.bf16.as_ref()))
            }
            (Output::Scratch(_), Grouping::ExpertsDown(groups)) => {
                e.matrix(groups.choices(), self.weight.outputs(e.contract()))
            }
            (Output::Scratch(_), _) => e.matrix(self.rows(a), self.weight.outputs(e.contract())),
        }
    }

    /// The rows that are multiplied.
    fn rows(&self, a: Operand) -> usize {
        self.grouping.groups().map_or(a.rows(), |groups| groups.tiled_rows())
    }

    fn wgmma(
        &self,
        e: &mut Emitter,
        input: &Value,
        [a, w]: [Operand; 2],
        bias: Option<Ptr>,
    ) -> Value {
        let format = self.format(e);
        let out = format.bf16.then(|| self.result(e, a));
        let &Self { ref weight, grouping, epilogue, bias: _, output: _ } = self;
        // The rows of the weight that are multiplied for one column of the result.
        let per_column = match epilogue {
            Epilogue::Attention(attention) => attention.parts(),
            _ => weight.order.rows_per_column(),
        };
        let rows = self.rows(a);
        // Rounding depends on the spans of scales and squares, which otherwise follow the tile's columns.
        let has_spans = format.fp8 || format.squares;
        // Squares get the narrowest tile's span, so that any width of tile can fill the card.
        let fixed_span =
            (has_spans && e.is_invariant()).then_some(if format.fp8 { 128 } else { 32 });
        let shape = GemmShape {
            unit: fixed_span.map(|span| span * per_column),
            rows,
            columns: weight.rows(e.contract()) / weight.order.rows_per_column() * per_column,
            depth: a.width(),
            gated: matches!(epilogue, Epilogue::Gated(_)),
            fp8: weight.fp8,
            head_tile: match weight.order {
                Order::Heads(size) => Some(per_column * size),
                _ => None,
            },
            group_tile: grouping.groups().map(|groups| groups.tile()),
            summarizes: matches!(epilogue, Epilogue::Logits { .. }),
            adds_experts: matches!(epilogue, Epilogue::Linear { expert_rows: Some(_), .. }),
        };
        // Readers are compiled for the spans.
        let tilings = Tiling::likeliest(shape, !has_spans || fixed_span.is_some());
        let span = fixed_span.unwrap_or(tilings[0].columns / per_column);
        let spans = |tiling: Tiling| fixed_span.map_or(1, |_| tiling.columns / per_column / span);
        let tilings = Vec::from_iter(tilings.into_iter().map(|tiling| (tiling, spans(tiling))));
        let width = weight.outputs(e.contract());
        let fp8 = format.fp8.then(|| e.quantized(rows, width, span));
        let squares = e.squares(rows, width.div_ceil(span), format);
        let gemm = ops::Gemm {
            norm: input.norm(),
            bias,
            grouping,
            epilogue,
            backwards: e.next_direction(),
            evict_first: input.is_last(weight.fp8),
            out: out.as_deref().copied(),
            out_fp8: fp8.as_deref().copied(),
            out_squares: squares.as_deref().copied(),
            ..ops::Gemm::new(a, w, tilings[0].0)
        };
        let call = gemm.among(&tilings, e.bucket.target);
        // Tiles that all run at once end no sooner for being fewer, unless forced codes leave none.
        let is_brief = !tilings[0].0.persistent && call.work().flops < BRIEF_FLOPS;
        match is_brief && !(e.live.is_some() && e.bucket.flow.softmax == Softmax::Legal) {
            true => e.push_on_all_rows(Class::Gemm, call),
            false => e.push(Class::Gemm, call),
        }
        Value { bf16: out, fp8, squares, ..Value::default() }
    }

    fn grouped(&self, e: &mut Emitter, groups: Groups, [a, w]: [Operand; 2]) -> Value {
        let (format, out) = (self.format(e), self.result(e, a));
        let gated = matches!(self.epilogue, Epilogue::Gated(_));
        let target = e.bucket.target;
        // cuBLASLt and our kernel round differently, so rows that the context cache may keep get no choice.
        let scratch = (BatchedExperts::may_pay(&groups, target) && !e.is_invariant())
            .then(|| e.arena.bytes(BatchedExperts::bytes(&groups, gated, [a, w])));
        let workspace = e.blas_workspace();
        let batched = scratch.as_deref().map(|&scratch| BatchedExperts { scratch, workspace });
        e.push(Class::Gemm, groups.gemm(gated, [a, w], *out, batched, target));
        drop(scratch);
        let (_, Some(fp8)) = e.prepared(out.rows, out.width, format) else { return out.into() };
        // These rows are in the experts' tiles, so the live ones do not come first.
        e.push_on_all_rows(Class::Other, ops::prepare(*out, None, Some(*fp8)));
        Value { fp8: Some(fp8), ..Value::default() }
    }

    fn cublaslt(
        &self,
        e: &mut Emitter,
        input: &Value,
        [a, w]: [Operand; 2],
        bias: Option<Ptr>,
    ) -> Value {
        let (activation, residual, gated) = match self.epilogue {
            Epilogue::Linear { activation, residual, residual_norm: None, expert_rows: None } => {
                (activation, residual, false)
            }
            Epilogue::Gated(activation) => (Some(activation), None, true),
            _ => unreachable!("the passes that need the other epilogues ask for wgmma"),
        };
        let (workspace, invariant) = (e.blas_workspace(), e.is_invariant());
        let gemm = |bias, residual, out| {
            Call::Blas(BlasGemm { a, w, bias, residual, out, workspace, invariant, batch: None })
        };
        let scales = a.fp8().map(|a| a.scales());
        if activation.is_none() && scales.is_none() {
            let out = self.result(e, a);
            e.push(Class::Gemm, gemm(bias, residual, *out));
            e.ran_forwards();
            return out.into();
        }
        let format = self.format(e);
        let result = format.bf16.then(|| self.result(e, a));
        let out = result.as_deref().copied();
        let in_place = result.clone().filter(|_| !gated && residual.is_none());
        let sums = in_place.unwrap_or_else(|| e.matrix(a.rows(), w.rows()));
        e.push(Class::Gemm, gemm(None, None, *sums));
        let input_norm = input.folded.as_ref().filter(|_| input.unscaled).map(|norm| InputNorm {
            input: a,
            squares: input.squares.as_deref().copied(),
            eps: norm.eps,
        });
        let (squares, fp8) = e.prepared(a.rows(), self.weight.outputs(e.contract()), format);
        let finish = Finish {
            sums: *sums,
            input_norm,
            scales,
            bias,
            activation,
            gated,
            residual,
            out,
            out_fp8: fp8.as_deref().copied(),
            out_squares: squares.as_deref().copied(),
        };
        e.push(Class::Other, finish.call());
        Value { bf16: result, fp8, squares, ..Value::default() }
    }
}
