//! Lets a step's attention to the context make its own queries, in small batches.
//!
//! That saves a launch in each layer, which is 3% of a lone request on an H200. The projection is then
//! in bf16 whatever the step's precision, since so small a GEMM is bound by its start.

use recogem_engine_stages::{Operator, Properties, Readers};

use crate::{
    bucket::Bucket,
    formats::Formats,
    fused::{Fused, Op, Program},
    kernels::ops::Attention,
};

/// Queries must be scaled already.
pub fn run(program: &mut Program, bucket: Bucket, formats: &Formats) {
    let (readers, mut edits) = (Readers::new(program), Vec::new());
    let max_len = bucket.plan.contract.max_context();
    for stage in &program.stages {
        let Some(step) = stage.kind.step() else { continue };
        for node in &stage.nodes {
            let Op::Fused(Fused::ScaledQueries { linear, factor }) = &node.op else { continue };
            let Some(reader) = readers.only(node.out) else { continue };
            let Op::Attention(attention) = &reader.op else { continue };
            let (beams, head_dim) = (bucket.rows(step), attention.head_dim);
            let heads = program.width(node.out) / head_dim;
            if reader.op.properties() == Properties::UNMASKED_ATTENTION
                && bucket.attends_with_wgmma(attention)
                && attention.prefix.is_empty()
                && formats.of(linear.input).bf16
                && Attention::can_project([bucket.batch, beams, heads, head_dim, max_len])
            {
                let (linear, attention) = (linear.clone(), Box::new(attention.clone()));
                let fused = Fused::QueryProjection { linear, factor: *factor, attention };
                edits.extend([(node.out, None), (reader.out, Some(Op::Fused(fused)))]);
            }
        }
    }
    program.rewrite(edits);
}
