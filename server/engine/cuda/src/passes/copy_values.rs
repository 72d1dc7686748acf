//! Copies a context's values in the launch that rotates its keys.
//!
//! Values are some columns of a projection's result, and must be moved to where the steps read them.

use recogem_engine_stages::{Kv, Readers, ValueId};

use crate::fused::{Fused, Node, Op, Program, RotaryPart};

pub fn run(program: &mut Program) {
    for (slice, rotary, values) in pairs(program) {
        let input = program.add_value(program[values].clone());
        let nodes = &mut program.stages[0].nodes;
        nodes[slice].out = input;
        if let Op::Fused(Fused::Rotary(rotary)) = &mut nodes[rotary].op {
            let copy = RotaryPart { input, rotates: false, norm: None, factor: 1.0, out: values };
            rotary.parts.insert(0, copy);
        }
    }
}

/// The place of each slice of values in the first stage, that of its keys' rotation, and the values.
fn pairs(program: &Program) -> Vec<(usize, usize, ValueId)> {
    let (readers, nodes) = (Readers::new(program), &program.stages[0].nodes);
    let pair = |(slice, node): (usize, &Node)| {
        let values = node.out;
        if !matches!(node.op, Op::Slice { .. }) || !readers.is_output(values) {
            return None;
        }
        let keys_of = |reader: &&Node| match &reader.op {
            Op::Attention(attention) if attention.query != values => {
                attention.context.filter(|kv| kv.values == values).map(|Kv { keys, .. }| keys)
            }
            _ => None,
        };
        let keys = keys_of(readers.of(values).first()?)?;
        let rotary = slice + nodes[slice..].iter().position(|node| node.out == keys)?;
        // Every reader then comes after the rotation.
        let waits = readers.of(values).iter().all(|reader| keys_of(reader) == Some(keys));
        let rotates = matches!(nodes[rotary].op, Op::Fused(Fused::Rotary(_)));
        (waits && rotates && program.width(keys) == program.width(values))
            .then_some((slice, rotary, values))
    };
    nodes.iter().enumerate().filter_map(pair).collect()
}
