//! Turns an optimised program into kernel calls, and gives each value its memory.
//!
//! What is fused was settled by the passes. An emitter only picks the kernel and tile that suit its node.

mod attention;
mod calls;
mod emitter;
mod experts;
mod gemm;
mod lookups;
mod projections;
mod row_wise;
mod selection;
mod value;

pub use calls::{Addresses, CallList, Class};
use emitter::Emitter;
use recogem_engine_stages::{Stage, StageKind};

use crate::{
    bucket::Bucket,
    formats::Formats,
    fused::{Fused, Node, Op, Program, Rotary},
};

/// The calls of a program that is only a context stage, for up to `tokens` tokens in all.
pub fn context(
    program: &Program,
    formats: &Formats,
    bucket: Bucket,
    tokens: usize,
    at: Addresses,
) -> CallList {
    let mut e = Emitter::new(program, formats, bucket, tokens, at);
    e.begin_stage(StageKind::Context, None);
    program.nodes().for_each(|next| node(&mut e, next));
    e.finish()
}

/// The calls of a program that is a flow's steps: each one's nodes, then the selection that feeds the next.
pub fn steps(program: &Program, formats: &Formats, bucket: Bucket, at: Addresses) -> CallList {
    let contract = &bucket.plan.contract;
    let tokens = contract.max_batch * contract.max_context();
    let mut e = Emitter::new(program, formats, bucket, tokens, at);
    // A step's beams are dropped once its survivors are written, so two buffers take turns.
    let (mut beams, keys) = (selection::first_beams(&e), selection::keys(&e));
    for Stage { kind, nodes, outputs } in &program.stages {
        let (_, live) = *beams;
        e.begin_stage(*kind, Some(live));
        if live.step == 0 {
            for &id in at.layout.context_outputs.keys() {
                let matrix = e.context_output(id).expect("the layout has it");
                e.define(id, matrix.into());
            }
        }
        nodes.iter().for_each(|next| node(&mut e, next));
        let logits = e.read(outputs[0]);
        let Some(next) = selection::select(&mut e, *kind, beams.0, logits, *keys) else { break };
        beams = next;
    }
    e.finish()
}

fn node(e: &mut Emitter, node @ &Node { out, ref op }: &Node) {
    e.begin_node(node);
    let value = match op {
        Op::Embed { sequence, columns } => lookups::embed(e, out, *sequence, columns),
        Op::Constant { weight, rows: _ } => lookups::constant(e, out, weight),
        Op::Position { table, rows, from_end } => {
            lookups::position(e, out, table, *rows, *from_end)
        }
        Op::Token { table } => lookups::token(e, out, table),
        Op::Join { inputs } => lookups::join(e, out, inputs),
        Op::Pool { input, kind } => lookups::pool(e, out, *input, *kind),
        Op::Repeat { input } => lookups::repeat(e, out, *input),
        Op::Ancestor { input, step } => lookups::ancestor(e, out, *input, *step),
        Op::Concat { inputs } => lookups::concat(e, out, inputs),
        &Op::Slice { input, start, width } => lookups::slice(e, out, input, start, width),
        Op::Select { input, columns } => row_wise::select(e, out, *input, columns),
        Op::Reduce { input, run: _, kind } => row_wise::reduce(e, out, *input, *kind),
        Op::Map(map) => row_wise::map(e, out, map),
        Op::Norm(norm) => row_wise::norm(e, out, norm),
        Op::Activate { input, activation } => row_wise::activate(e, out, *input, *activation),
        Op::Rotate(rotate) => row_wise::rotary(e, &Rotary::plain(rotate, out)),
        Op::Linear(linear) => projections::linear(e, out, linear, None),
        Op::Ffn(ffn) => projections::ffn(e, out, ffn),
        Op::Experts(routed) => experts::routed(e, out, routed),
        Op::Attention(attention) => attention::attention(e, out, attention),
        Op::Head(head) => projections::head(e, head, false),
        Op::Fused(fused) => match fused {
            Fused::FoldedNorm { norm, entirely } => row_wise::folded_norm(e, out, norm, *entirely),
            Fused::Rotary(rotary) => row_wise::rotary(e, rotary),
            Fused::ScaledQueries { linear, factor } => {
                projections::linear(e, out, linear, Some(*factor))
            }
            Fused::QueryProjection { linear, factor, attention } => {
                attention::with_query_projection(e, out, linear, *factor, attention)
            }
            Fused::QkvAttention(qkv) => projections::qkv_attention(e, out, qkv),
            Fused::SharedExpert { routed, shared } => experts::with_shared(e, out, routed, shared),
            Fused::LogitSummaries(head) => projections::head(e, head, true),
        },
    };
    e.define(out, value);
    e.end_node();
}
