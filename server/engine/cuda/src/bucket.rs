//! What one list of calls is made for.

use recogem_contract::{Flow, Op, Plan, Precision};
use recogem_engine_stages::{Attention, StageKind};

use crate::kernels::{Target, ops};

/// The most that one run of the steps holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub requests: usize,
    /// The live rows of one request in any step.
    pub width: usize,
}

/// One flow on one card, for batches of up to one size.
#[derive(Clone, Copy)]
pub struct Bucket<'a> {
    pub plan: &'a Plan,
    pub flow: &'a Flow,
    pub target: Target,
    /// Most requests.
    pub batch: usize,
    /// Most live rows of one request.
    pub width: usize,
}

impl Bucket<'_> {
    /// The most live rows of one request in a step.
    pub fn rows(&self, step: usize) -> usize {
        self.flow.steps[step].rows.min(self.width)
    }

    /// The rows of a step's values.
    pub fn beams(&self, step: usize) -> usize {
        self.batch * self.rows(step)
    }

    /// Whether the wgmma kernel runs an attention's part over the context.
    pub fn attends_with_wgmma(&self, attention: &Attention) -> bool {
        ops::Attention::uses_wgmma(self.target, attention.head_dim, is_plain(attention))
    }

    /// Whether a stage's projections and experts are in FP8.
    pub fn is_fp8(&self, stage: StageKind) -> bool {
        let steps = &self.flow.steps;
        match stage.step() {
            Some(step) => steps[step].precision == Precision::Fp8,
            None => {
                has_context_attention(self.plan)
                    && steps.iter().all(|step| step.precision == Precision::Fp8)
            }
        }
    }
}

/// Whether the context stage is a prefill or an encoder, which costs as much as the steps or more.
pub fn has_context_attention(plan: &Plan) -> bool {
    plan.context.nodes.iter().any(|node| matches!(node.op, Op::Attention { .. }))
}

/// Whether an attention is a softmax of its scores alone, with no bias.
pub fn is_plain(attention: &Attention) -> bool {
    attention.bias.is_none() && attention.activation.is_none()
}
