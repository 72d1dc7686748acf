//! The operators that are one or two dense GEMMs.

use std::slice::from_ref;

use recogem_contract::Activation;
use recogem_engine_stages::{Ffn, Head, Linear, ValueId};

use super::{
    emitter::Emitter,
    gemm::{Gemm, Output},
    value::Value,
};
use crate::{
    constant::{Bias, Constant, Order, Weight},
    formats::Format,
    fused::QkvAttention,
    kernels::{
        Matrix,
        ops::{self, Epilogue, ResidualNorm, Selection},
    },
};

/// A matrix in the current stage's precision.
pub fn weight(e: &Emitter, tensors: &[String], order: Order) -> Weight {
    Weight { order, fp8: e.fp8, ..Weight::of(tensors) }
}

/// `factor` multiplies the weights and the biases.
pub fn linear(e: &mut Emitter, out: ValueId, linear: &Linear, factor: Option<f32>) -> Value {
    let Linear { input, weights, biases, residual } = linear;
    let input = e.read(*input);
    let weight = Weight { factor: factor.map(f32::to_bits), ..weight(e, weights, Order::AsSaved) };
    let bias = Bias { scaled: factor.is_some(), ..Bias::of(biases) };
    onto_residual(e, out, weight, bias, *residual, None).emit(e, &input)
}

pub fn ffn(e: &mut Emitter, out: ValueId, ffn: &Ffn) -> Value {
    let input = e.read(ffn.input);
    let hidden = ffn_up(e, &ffn.up, &ffn.up_biases, ffn.activation, ffn.gated).emit(e, &input);
    drop(input);
    ffn_down(e, out, ffn, None).emit(e, &hidden)
}

pub fn ffn_up(
    e: &Emitter,
    up: &[String],
    biases: &[String],
    activation: Activation,
    gated: bool,
) -> Gemm<'static> {
    let (order, epilogue) = match gated {
        true => (Order::Gated, Epilogue::Gated(activation)),
        false => {
            let activation = Some(activation);
            let linear = Epilogue::Linear {
                activation,
                residual: None,
                residual_norm: None,
                expert_rows: None,
            };
            (Order::AsSaved, linear)
        }
    };
    let plain = Gemm::plain(weight(e, up, order), Output::Scratch(Format::operand(e.fp8)));
    Gemm { epilogue, bias: Bias::of(biases), ..plain }
}

/// `expert_rows` are routed experts' results, to be added too.
pub fn ffn_down(
    e: &mut Emitter,
    out: ValueId,
    ffn: &Ffn,
    expert_rows: Option<Matrix>,
) -> Gemm<'static> {
    let weight = weight(e, from_ref(&ffn.down), Order::AsSaved);
    onto_residual(e, out, weight, Bias::of(ffn.down_bias.as_slice()), ffn.residual, expert_rows)
}

fn onto_residual(
    e: &mut Emitter,
    id: ValueId,
    weight: Weight,
    bias: Bias,
    residual: Option<ValueId>,
    expert_rows: Option<Matrix>,
) -> Gemm<'static> {
    let held = residual.map(|residual| Box::new(e.read(residual).into_residual()));
    let residual_norm = held.as_ref().and_then(|value| {
        let (squares, eps) = value.norm()?;
        let gain = e.constant(Constant::Row(value.folded.as_ref()?.weight.clone()));
        Some(ResidualNorm { squares, eps, gain })
    });
    let bias = Bias { of_residual: held.as_ref().and_then(|value| value.bias()), ..bias };
    let residual = held.as_ref().map(|value| value.matrix());
    let epilogue = Epilogue::Linear { activation: None, residual, residual_norm, expert_rows };
    Gemm { epilogue, bias, ..Gemm::plain(weight, Output::Value { id, residual: held }) }
}

/// Always in bf16: FP8 logits reorder the beam.
pub fn head(e: &mut Emitter, head: &Head, summarize: bool) -> Value {
    let &Head { input, ref weight, scale, ref bias } = head;
    let (bucket, step) = (e.bucket, e.step_rows().step);
    let order = bucket.plan.head_rows(bucket.flow, step).map_or(Order::AsSaved, Order::Picked);
    let weight = Weight { order, factor: Some(scale.to_bits()), ..Weight::of(from_ref(weight)) };
    let (input, logits) = (e.read(input), bucket.beams(step) * bucket.flow.steps[step].logits);
    let summaries = summarize.then(|| e.arena.bytes(8 * logits / Selection::SUMMARY));
    let epilogue =
        summaries.as_deref().map_or(Epilogue::NONE, |&summaries| Epilogue::Logits { summaries });
    let gemm = Gemm {
        epilogue,
        bias: Bias::of(bias.as_slice()),
        ..Gemm::plain(weight, Output::Scratch(Format::BF16))
    };
    Value { summaries, ..gemm.emit(e, &input) }
}

pub fn qkv_attention(e: &mut Emitter, out: ValueId, qkv: &QkvAttention) -> Value {
    let &QkvAttention { ref linear, scale, tile, halved, ref earlier, kv_out } = qkv;
    let input = e.read(linear.input);
    let earlier = Vec::from_iter(earlier.iter().map(|&kv| e.read_matrix(kv)));
    let kv_out = kv_out.map(|id| (id, e.result(id, None)));
    let attention = ops::QkvAttention {
        scale,
        halved,
        ancestors: e.ancestors(earlier.len()),
        earlier: &Vec::from_iter(earlier.iter().map(|kv| **kv)),
        kv_out: kv_out.as_ref().map(|(_, kv)| **kv),
    };
    let weight = weight(e, &linear.weights, Order::Heads(tile));
    let plain = Gemm::plain(weight, Output::Value { id: out, residual: None });
    let (epilogue, bias) = (Epilogue::Attention(attention), Bias::of(&linear.biases));
    let result = Gemm { epilogue, bias, ..plain }.emit(e, &input);
    if let Some((id, kv)) = kv_out {
        e.define(id, kv.into());
    }
    result
}
