//! Operators that compute each row by itself, with no GEMM. Those that can overwrite an input do so
//! if nothing else reads it.

use recogem_contract::{Activation, Reduction};
use recogem_engine_stages::{Map, Norm, ValueId};

use super::{calls::Class, emitter::Emitter, value::Value};
use crate::{
    arena::Held,
    constant::Constant,
    formats::Format,
    fused::{Rotary, RotaryPart},
    kernels::{
        Ptr,
        ops::{self, Rotate, Rotated},
        padded,
    },
};

pub fn activate(e: &mut Emitter, out: ValueId, input: ValueId, activation: Activation) -> Value {
    let (input, activation) = (e.read_matrix(input), Some(activation));
    let out = e.result(out, Some(&input));
    let activate = ops::Activate { input: *input, out: *out, activation, ..Default::default() };
    e.push(Class::Other, activate.call());
    out.into()
}

pub fn map(e: &mut Emitter, out: ValueId, Map { formula, inputs, vectors }: &Map) -> Value {
    let held = Vec::from_iter(inputs.iter().map(|&input| e.read_matrix(input)));
    let over = held.iter().find(|input| input.width == e.program.width(out) && input.is_last());
    let out = e.result(out, over);
    let vectors =
        Vec::from_iter(vectors.iter().map(|name| {
            (e.constant(Constant::Floats(name.clone())), e.contract().weights[name][0])
        }));
    let inputs = Vec::from_iter(held.iter().map(|input| **input));
    e.push(Class::Other, ops::map(formula, &inputs, &vectors, *out));
    out.into()
}

pub fn select(e: &mut Emitter, out: ValueId, input: ValueId, columns: &[Option<usize>]) -> Value {
    let mut words = Vec::from_iter(columns.iter().map(|c| c.map_or(u32::MAX, |c| c as u32)));
    words.resize(padded(words.len()), u32::MAX);
    let (input, out) = (e.read_matrix(input), e.result(out, None));
    e.push(Class::Other, ops::pick(*input, e.constant(Constant::Words(words)), *out));
    out.into()
}

pub fn reduce(e: &mut Emitter, out: ValueId, input: ValueId, kind: Reduction) -> Value {
    let (input, out) = (e.read_matrix(input), e.result(out, None));
    e.push(Class::Other, ops::reduce(*input, kind, *out));
    out.into()
}

pub fn norm(e: &mut Emitter, out: ValueId, norm: &Norm) -> Value {
    let gain = e.constant(Constant::Floats(norm.weight.clone()));
    let bias = norm.bias.clone().map(|bias| e.constant(Constant::Floats(bias)));
    normalize(e, out, norm, Some(gain), bias)
}

/// Leaves the gain and the bias to the GEMMs that read the result, and each row's scale too if `entirely`.
pub fn folded_norm(e: &mut Emitter, out: ValueId, norm: &Norm, entirely: bool) -> Value {
    let value = if entirely { e.read(norm.input) } else { normalize(e, out, norm, None, None) };
    Value { folded: Some(norm.clone()), unscaled: entirely, ..value }
}

fn normalize(
    e: &mut Emitter,
    id: ValueId,
    norm: &Norm,
    gain: Option<Ptr>,
    bias: Option<Ptr>,
) -> Value {
    let input = e.read_matrix(norm.input);
    let out = e.result(id, Some(&input));
    let format = if norm.width == out.width { e.formats.of(id) } else { Format::BF16 };
    let (squares, fp8) = e.prepared(out.rows, out.width, format);
    let normalize = ops::Normalize {
        input: *input,
        run: norm.width,
        norm: ops::Norm { gain, eps: norm.eps },
        bias,
        centered: norm.centered,
        out: *out,
        out_squares: squares.as_deref().copied(),
        out_fp8: fp8.as_deref().copied(),
    };
    e.push(Class::Other, normalize.call());
    Value { squares, fp8, ..out.into() }
}

/// Defines the value of every part but the last, which it returns.
pub fn rotary(e: &mut Emitter, Rotary { frequencies, parts }: &Rotary) -> Value {
    let table = e.constant(Constant::RotaryTable {
        frequencies: frequencies.iter().map(|f| f.to_bits()).collect(),
        len: e.contract().max_context() + e.bucket.plan.steps.len(),
    });
    // The inputs are held until the launch, so that no part's result takes another's memory.
    let (mut inputs, mut results, mut rotated) = (Vec::new(), Vec::new(), Vec::new());
    for &RotaryPart { input, rotates, ref norm, factor, out: id } in parts {
        let input = e.read_matrix(input);
        let (out, destinations) = match e.resumed_only(id) {
            Some((all, rows)) => (Held::fixed(all), Some(rows)),
            None => (e.result(id, Some(&input)), None),
        };
        let norm = norm.clone().map(|(weight, eps)| ops::Norm {
            gain: Some(e.constant(Constant::Floats(weight))),
            eps,
        });
        let turns = rotates.then_some(table);
        rotated.push(Rotated { input: *input, turns, norm, factor, out: *out, destinations });
        inputs.push(input);
        results.push((id, out));
    }
    let rotate =
        Rotate { parts: &rotated, head_dim: 2 * frequencies.len(), positions: e.positions() };
    e.push(Class::Other, rotate.call());
    drop(inputs);
    let (_, last) = results.pop().expect("a rotary has a part");
    results.into_iter().for_each(|(id, out)| e.define(id, out.into()));
    last.into()
}
