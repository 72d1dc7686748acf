//! Marks the values that the context cache keeps, by putting a [`Resume`] node behind each.
//!
//! The context stage computes only the rows that the cache lacks. A `Resume` node puts the cached rows
//! before them, so that its readers see the whole context.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
};

use recogem_contract::Rows;
use recogem_engine::context_cache::Match;
use recogem_engine_stages::{Attention, Kv, Operator, ValueId, ValueInfo};

use crate::fused::{Fused, Node, Op, Program, Resume};

pub fn run(program: &mut Program) {
    if !program.has_costly_context() {
        return;
    }
    let context = &program.stages[0];
    let by = if program.has_causal_context() { Match::Prefix } else { Match::Whole };
    let mut kept = BTreeSet::from_iter(context.outputs.iter().copied());
    if by == Match::Prefix {
        // The last token is always computed, and with it every value that has one row for a request.
        kept.retain(|&value| program[value].shape.rows == Rows::Context);
        kept.extend(context.nodes.iter().flat_map(|node| match node.op {
            Op::Attention(Attention { context: Some(kv), .. }) => vec![kv.keys, kv.values],
            _ => vec![],
        }));
    }

    let mut whole = HashMap::<ValueId, ValueId>::new();
    for mut node in mem::take(&mut program.stages[0].nodes) {
        if let (Match::Prefix, Op::Attention(attention)) = (by, &mut node.op) {
            let resumed = |kv: Kv| Kv { keys: whole[&kv.keys], values: whole[&kv.values] };
            attention.context = attention.context.map(resumed);
        }
        let input = node.out;
        program.stages[0].nodes.push(node);
        if kept.contains(&input) {
            let out = program.add_value(ValueInfo::clone(&program[input]));
            let op = Op::Fused(Fused::Resume(Resume { input, index: whole.len(), by }));
            program.stages[0].nodes.push(Node { out, op });
            whole.insert(input, out);
        }
    }
    let (context, steps) = program.stages.split_first_mut().expect("a plan has a context");
    let read = steps.iter_mut().flat_map(|step| &mut step.nodes).flat_map(|n| n.op.inputs_mut());
    for value in read.chain(&mut context.outputs) {
        *value = whole.get(value).copied().unwrap_or(*value);
    }
}
