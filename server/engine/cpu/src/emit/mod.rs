//! Turns each node into a call of a kernel, with its weights bound. Nothing is decided here.

mod attention;
mod emitter;
mod lookups;
mod row_wise;
mod token_table;

use std::collections::HashMap;

use emitter::Kernel;
pub use emitter::{Emitter, Instruction};
use recogem_contract::{Rows, Shape};
use recogem_engine_stages::Operator;

use crate::{
    fused::{Fused, Node, Op},
    weights::Cache,
};

/// One instruction for each of `nodes`, which read nothing from elsewhere.
pub fn instructions<'a>(e: &Emitter, nodes: impl Iterator<Item = &'a Node>) -> Vec<Instruction> {
    let mut indices = HashMap::new();
    let instruction = |(index, node): (usize, &Node)| {
        indices.insert(node.out, index);
        let inputs = node.op.inputs().iter().map(|input| indices[input]).collect();
        Instruction { kernel: kernel(e, node), inputs }
    };
    nodes.enumerate().map(instruction).collect()
}

fn kernel(e: &Emitter, node @ Node { out, op }: &Node) -> Kernel {
    let packs = matches!(
        op,
        Op::Linear(_)
            | Op::Ffn(_)
            | Op::Experts(_)
            | Op::Fused(Fused::CrossAttention(_) | Fused::TokenTable(_))
    );
    if let Some(source) = e.streaming.clone().filter(|_| packs) {
        let node = node.clone();
        return Box::new(move |context, layout, inputs| {
            let ((program, artifacts), cache) = (&*source, &Cache::default());
            kernel(&Emitter { program, artifacts, cache, streaming: None }, &node)(
                context, layout, inputs,
            )
        });
    }
    let Shape { rows, width } = e.program[*out].shape;
    match op {
        Op::Embed { sequence, columns } => lookups::embed(e, *sequence, columns, rows, width),
        Op::Constant { weight, rows } => lookups::constant(e, weight, *rows),
        Op::Position { table, rows, from_end } => lookups::position(e, table, *rows, *from_end),
        Op::Token { table } => lookups::token(e, table),
        // A lone sequence's events are the tokens already.
        Op::Join { inputs } if e.program[inputs[0]].shape.rows == Rows::Context => {
            Box::new(move |_, _, x| x[0].slice(0, width))
        }
        Op::Join { inputs: _ } => lookups::join(e, width),
        Op::Pool { input, kind } => lookups::pool(*kind, e.program[*input].shape.rows),
        Op::Repeat { input: _ } => lookups::repeat(rows),
        Op::Ancestor { input: _, step } => lookups::ancestor(*step),
        Op::Concat { inputs: _ } => row_wise::concat(width),
        Op::Select { input: _, columns } => row_wise::select(columns.clone()),
        Op::Reduce { input: _, run: _, kind } => row_wise::reduce(*kind, width),
        Op::Map(map) => row_wise::map(e, map, width),
        &Op::Slice { input: _, start, width } => Box::new(move |_, _, x| x[0].slice(start, width)),
        Op::Norm(norm) => row_wise::norm(e, norm, width),
        Op::Linear(linear) => row_wise::linear(e, linear),
        Op::Activate { input: _, activation } => row_wise::activate(*activation, width),
        Op::Ffn(ffn) => row_wise::ffn(e, ffn, width),
        Op::Experts(experts) => row_wise::experts(e, experts, width),
        Op::Rotate(rotate) => row_wise::rotate(e, rotate, width),
        Op::Attention(attention) => attention::attention(e, attention),
        // The search multiplies by the head itself, so that only some rows' logits exist at once.
        Op::Head(_) => Box::new(|_, _, x| x[0].slice(0, x[0].matrix().cols())),
        Op::Fused(Fused::Resume(resume)) => lookups::resume(resume.index, rows, width),
        Op::Fused(Fused::Transpose(_)) => attention::transpose(),
        Op::Fused(Fused::CrossAttention(cross)) => attention::cross_attention(e, cross),
        Op::Fused(Fused::TokenTable(table)) => {
            token_table::look_up(e, &table.tokens, instructions(e, table.nodes.iter()), width)
        }
    }
}
