//! Folds a norm of whole rows into the GEMMs that read it.
//!
//! The gain multiplies the weights' columns at staging, on any card. With our own GEMM the row's scale
//! is applied to the sums too, from squares that the input's producer writes, and the norm needs no kernel.
//!
//! That GEMM also takes a LayerNorm: weights whose rows add up to zero ignore the input's mean, and
//! the weights times the norm's bias join the GEMM's bias. And it normalises a residual as it adds it,
//! so a post-norm transformer's layers have no norm kernel either.
//!
//! cuBLASLt scales no rows, but the kernel that finishes its sums can. That kernel follows every FP8
//! GEMM, and in bf16 an FFN's first, so an RMS norm before those needs no kernel either.

use std::iter::repeat;

use recogem_engine_stages::{Experts, Ffn, Linear, Norm, Readers, ValueId};

use crate::{
    bucket::Bucket,
    fused::{Fused, Node, Op, Program},
};

pub fn run(program: &mut Program, bucket: Bucket) {
    let (readers, wgmma) = (Readers::new(program), bucket.target.capabilities.wgmma);
    let nodes = program.stages.iter().flat_map(|stage| stage.nodes.iter().zip(repeat(stage.kind)));
    let edits = Vec::from_iter(nodes.filter_map(|(node, stage)| {
        let Op::Norm(norm) = &node.op else { return None };
        let folds = norm.width == program.width(node.out)
            && readers.all(node.out, |reader| takes(&reader.op, norm, node.out, wgmma));
        let scales_rows = |reader: &Node| match reader.op {
            Op::Ffn(_) => true,
            Op::Linear(_) => bucket.is_fp8(stage),
            _ => false,
        };
        let entirely = wgmma || readers.all(node.out, scales_rows);
        let folded = || Op::Fused(Fused::FoldedNorm { norm: norm.clone(), entirely });
        folds.then(|| (node.out, Some(folded())))
    }));
    program.rewrite(edits);
}

/// Whether a reader of `value` can take over the norm that makes it.
fn takes(reader: &Op, norm: &Norm, value: ValueId, wgmma: bool) -> bool {
    let only_multiplies = |residual: &Option<ValueId>| norm.is_plain() && *residual != Some(value);
    match reader {
        Op::Linear(Linear { residual, .. }) | Op::Ffn(Ffn { residual, .. }) => {
            wgmma || only_multiplies(residual)
        }
        Op::Head(_) => wgmma || norm.is_plain(),
        Op::Experts(Experts { residual, .. }) => only_multiplies(residual),
        _ => false,
    }
}
