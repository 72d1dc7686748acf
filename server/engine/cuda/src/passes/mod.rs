//! The passes that this engine runs, in order. They need no card: each fusion asks the target's
//! capabilities, and the kernels' own limits.

mod copy_values;
mod fold_norms;
mod logit_summaries;
mod merge_rotary;
mod norm_rotary;
mod qkv_attention;
mod query_projection;
mod scale_queries;
mod shared_expert;
mod stack_projections;

use recogem_contract::Plan;
use recogem_engine_stages::passes::{prefill_first_step, skip_single_key_attention};

pub use crate::{
    bucket::Bucket,
    formats::{Format, Formats},
    fused::{Fused, Program},
};

/// The stages that all flows and buckets start from. The context's outputs are final here, since every
/// bucket must find them at the same addresses.
pub fn prepare(plan: &Plan) -> Program {
    let mut program = Program::new(plan);
    prefill_first_step(&mut program, &plan.contract);
    stack_projections::run(&mut program);
    program
}

/// Rewrites a prepared program's context, or the steps of the bucket's flow, or both.
pub fn optimize(program: &mut Program, bucket: Bucket) -> Formats {
    fold_norms::run(program, bucket);
    let formats = Formats::new(program, bucket);
    qkv_attention::run(program, bucket, &formats);
    skip_single_key_attention(program);
    norm_rotary::run(program);
    scale_queries::run(program);
    query_projection::run(program, bucket, &formats);
    merge_rotary::run(program);
    copy_values::run(program);
    shared_expert::run(program, bucket);
    logit_summaries::run(program, bucket);
    formats
}
