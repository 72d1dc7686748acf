//! Fills a table of a step's first layers at staging, and looks beams up in it.

use recogem_kernels_cpu::Matrix;

use super::emitter::{Emitter, Instruction, Kernel};
use crate::{
    context::{Context, Layout},
    value::Value,
};

/// Tokens that are computed together. The staging thread keeps the working memory that they take.
const TOKENS_AT_ONCE: usize = 96;

/// `function` computes a row of `width` columns from a beam's token.
pub fn look_up(e: &Emitter, tokens: &[u32], function: Vec<Instruction>, width: usize) -> Kernel {
    let context = Context::new(&e.artifacts.plan.contract, &[], false, None);
    let mut table = Vec::with_capacity(tokens.len() * width);
    for some in tokens.chunks(TOKENS_AT_ONCE) {
        let rows = run(&function, &context, &Layout { fed: some.to_vec(), ..Layout::default() });
        (0..some.len()).for_each(|row| table.extend_from_slice(rows.matrix().row(row)));
    }
    let tokens = tokens.to_vec();
    Box::new(move |context, beams, _| {
        let rows = beams.fed.iter().map(|token| tokens.binary_search(token));
        let Ok(rows) = rows.collect::<Result<Vec<_>, _>>() else {
            return run(&function, context, beams);
        };
        Value::rows_of(Matrix::new(&table, width), rows.into_iter())
    })
}

fn run(function: &[Instruction], context: &Context, beams: &Layout) -> Value {
    let mut results: Vec<Value> = Vec::new();
    for Instruction { kernel, inputs } in function {
        let inputs = Vec::from_iter(inputs.iter().map(|&index| &results[index]));
        results.push(kernel(context, beams, &inputs));
    }
    results.pop().expect("a table has a node")
}
