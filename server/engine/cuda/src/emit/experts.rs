//! Routed experts, alone or with the shared expert that they are added to.

use std::slice::from_ref;

use recogem_contract::Activation;
use recogem_engine_stages::{Experts, Ffn, ValueId};

use super::{
    calls::Class,
    emitter::Emitter,
    gemm::{Gemm, Output},
    projections::{ffn_down, ffn_up, weight},
    value::Value,
};
use crate::{
    arena::Held,
    constant::{Constant, Order, Weight},
    formats::Format,
    kernels::{
        Matrix, Ptr,
        ops::{self, Grouping, Groups, Router},
    },
};

pub fn routed(e: &mut Emitter, out: ValueId, experts: &Experts) -> Value {
    let input = e.read(experts.input);
    let (groups, hidden) = route_and_up(e, experts, &input);
    drop(input);
    let expert_rows = down(e, experts, groups, hidden);

    let residual = experts.residual.map(|residual| e.read_matrix(residual));
    let (format, out) = (e.formats.of(out), e.result(out, residual.as_ref()));
    let (squares, fp8) = e.prepared(out.rows, out.width, format);
    let combine = ops::combine(
        expert_rows.matrix(),
        residual.as_deref().copied(),
        *out,
        squares.as_deref().copied(),
        fp8.as_deref().copied(),
    );
    e.push(Class::Routing, combine);
    Value { squares, fp8, ..out.into() }
}

pub fn with_shared(e: &mut Emitter, out: ValueId, experts: &Experts, shared: &Ffn) -> Value {
    let input = e.read(experts.input);
    let (groups, hidden) = route_and_up(e, experts, &input);
    // The routed experts' GEMM runs beside this one, so their input must still be held.
    let (shared_input, up) = (
        e.read(shared.input),
        ffn_up(e, &shared.up, &shared.up_biases, shared.activation, shared.gated),
    );
    let shared_hidden = Gemm { grouping: Grouping::BesideExperts, ..up }.emit(e, &shared_input);
    drop((input, shared_input));
    let expert_rows = down(e, experts, groups, hidden);
    ffn_down(e, out, shared, Some(expert_rows.matrix())).emit(e, &shared_hidden)
}

/// Each expert's rows, and the result of the experts' first GEMM.
fn route_and_up(e: &mut Emitter, experts: &Experts, input: &Value) -> (Held<Groups>, Value) {
    let groups = route(e, experts, input);
    let up = ffn_up(e, from_ref(&experts.gate_up), &[], Activation::Silu, true);
    let hidden = Gemm { grouping: Grouping::ExpertsUp(*groups), ..up }.emit(e, input);
    (groups, hidden)
}

/// The router stays in bf16: a wrong expert is a far larger error than a rounded one.
fn route(e: &mut Emitter, experts: &Experts, input: &Value) -> Held<Groups> {
    let router = Weight::of(from_ref(&experts.router));
    let logits = Gemm::plain(router, Output::Scratch(Format::BF16)).emit(e, input);
    let Matrix { rows, width, .. } = logits.matrix();
    let groups = Groups { rows, experts: width, top_k: experts.top_k, ptr: Ptr::default() };
    let groups = e.arena.take(groups.bytes(), |ptr| Groups { ptr, ..groups });
    let counts = e.at.arena.offset(e.at.layout.expert_counts);
    let bias = experts.router_bias.clone().map(|bias| e.constant(Constant::Floats(bias)));
    let router = Router { routing: experts.routing, bias, normalize: experts.normalize };
    e.push(Class::Routing, groups.route(logits.matrix(), router, counts));
    groups
}

/// A row for each of each input row's experts, weighed by its share.
fn down(e: &mut Emitter, experts: &Experts, groups: Held<Groups>, hidden: Value) -> Value {
    let weight = weight(e, from_ref(&experts.down), Order::AsSaved);
    let plain = Gemm::plain(weight, Output::Scratch(Format::BF16));
    Gemm { grouping: Grouping::ExpertsDown(*groups), ..plain }.emit(e, &hidden)
}
