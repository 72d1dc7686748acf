//! What the kernels cannot run, refused before any call is made.

use recogem_contract::{Contract, Precision};

use crate::{
    fused::{Op, Program},
    kernels::Target,
};

/// A row is held in a warp's registers.
const MAX_WIDTH: usize = 16_384;
/// Routing counts in shared memory.
const MAX_EXPERTS: usize = 4096;
/// The inputs of one `concat` or `map` must all fit in its kernel's parameters.
const MAX_OPERANDS: usize = 256;
/// Rows are indexed by 32 bits, with room for each one's experts.
const MAX_ROWS: usize = 1 << 24;

pub fn check(contract: &Contract, program: &Program, target: Target) -> Result<(), String> {
    let mut steps = contract.flows.iter().flat_map(|flow| &flow.steps);
    if !target.capabilities.fp8 && steps.any(|step| step.precision == Precision::Fp8) {
        return Err(format!(
            "`precision: fp8` needs a card of sm_89 or newer, such as an L4 or H100, and this is {target}; use `bf16`"
        ));
    }
    let longest =
        contract.inputs.iter().map(|input| input.max_len).fold(contract.max_context(), usize::max);
    if contract.max_batch * longest > MAX_ROWS {
        return Err(format!(
            "`max_batch` times the context's length is over the {MAX_ROWS} tokens that CUDA takes"
        ));
    }
    for node in program.nodes() {
        if let Some(needed) = unmet_need(contract, &node.op, program.width(node.out)) {
            return Err(format!(
                "node `{}` cannot run on CUDA, which needs {needed}; a CPU can run it",
                program[node.out].name
            ));
        }
    }
    Ok(())
}

/// `width` is that of the operator's result.
fn unmet_need(contract: &Contract, op: &Op, width: usize) -> Option<String> {
    let head = |size: usize| {
        (!size.is_multiple_of(8) || size > 256)
            .then(|| format!("heads of 8, 16, … 256, not {size}"))
    };
    match op {
        Op::Attention(attention) => head(attention.head_dim),
        Op::Rotate(rotate) => head(rotate.head_dim()),
        Op::Concat { inputs } if inputs.len() > MAX_OPERANDS => {
            Some(format!("{MAX_OPERANDS} inputs at most"))
        }
        Op::Map(map) if map.inputs.len() + map.vectors.len() > MAX_OPERANDS => {
            Some(format!("{MAX_OPERANDS} values and weights at most"))
        }
        Op::Norm(norm) if !norm.width.is_multiple_of(8) && norm.width != width => head(norm.width),
        Op::Experts(experts)
            if contract.weights[&experts.router][0] > MAX_EXPERTS || experts.top_k > 32 =>
        {
            Some(format!("{MAX_EXPERTS} experts at most, of which a row takes 32 at most"))
        }
        Op::Norm(_) | Op::Experts(_) if width > MAX_WIDTH => {
            Some(format!("rows of {MAX_WIDTH} columns at most"))
        }
        _ => None,
    }
}
