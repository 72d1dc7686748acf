//! Moves an attention's scale into whatever makes its queries, where it is free.
//!
//! The scores then come out of the tensor cores in base 2, ready for the exponential. That spares the
//! kernel a multiplication for each score, which is 1 to 3% of a batch on an H100.

use std::f32::consts::{LN_2, LOG2_E};

use recogem_engine_stages::{Attention, Readers};

use crate::{
    bucket::is_plain,
    fused::{Fused, Op, Program},
};

pub fn run(program: &mut Program) {
    let (readers, mut edits) = (Readers::new(program), Vec::new());
    for node in program.nodes() {
        let Some(reader) = readers.only(node.out) else { continue };
        let Op::Attention(attention) = &reader.op else { continue };
        let Attention { query, scale, context, .. } = attention;
        if *query != node.out || context.is_none() || !is_plain(attention) {
            continue;
        }
        let factor = scale * LOG2_E;
        let scaled = match node.op.clone() {
            Op::Linear(linear) if linear.residual.is_none() => {
                Fused::ScaledQueries { linear, factor }
            }
            Op::Fused(Fused::Rotary(mut rotary)) => {
                rotary.parts[0].factor = factor;
                Fused::Rotary(rotary)
            }
            _ => continue,
        };
        let unscaled = Op::Attention(Attention { scale: LN_2, ..attention.clone() });
        edits.extend([(node.out, Some(Op::Fused(scaled))), (reader.out, Some(unscaled))]);
    }
    program.rewrite(edits);
}
