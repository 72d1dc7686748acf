//! Folds a norm of whole rows into the GEMMs that read it.
//!
//! The gain multiplies the weights' columns at staging, on any card. With our own GEMM the row's scale
//! is applied to the sums too, from squares that the input's producer writes, and the norm needs no kernel.
//!
//! That GEMM also takes a LayerNorm: weights whose rows add up to zero ignore the input's mean, and
//! the weights times the norm's bias join the GEMM's bias. And it normalises a residual as it adds it,
//! so a post-norm transformer's layers have no norm kernel either.
//!
//! cuBLASLt scales no rows. An RMS norm before its FP8 GEMMs still needs no kernel, since whoever
//! quantises the input can leave it normalised. In bf16 one before an FFN needs none either: the kernel
//! that activates the sums scales them first.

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
        let entirely = wgmma
            || match bucket.is_fp8(stage) {
                true => folds_into_fp8(&readers, norm, node.out),
                false => readers.all(node.out, |reader| matches!(reader.op, Op::Ffn(_))),
            };
        let folded = || Op::Fused(Fused::FoldedNorm { norm: norm.clone(), entirely });
        folds.then(|| (node.out, Some(folded())))
    }));
    program.rewrite(edits);
}

/// Whether `value` is read only in FP8, and its input's one FP8 form suits every norm of that input.
fn folds_into_fp8(readers: &Readers<Fused>, norm: &Norm, value: ValueId) -> bool {
    let differs = |node: &&Node| matches!(&node.op, Op::Norm(other) if other.eps != norm.eps);
    readers.all(value, |reader| matches!(reader.op, Op::Linear(_) | Op::Ffn(_)))
        && !readers.of(norm.input).iter().any(differs)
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
