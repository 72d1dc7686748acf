//! The host memory that staging a version would add.
//!
//! Tables that are looked up stay in the version's mapped files, and vectors are too small to count.

use std::slice::from_ref;

use recogem_contract::MAX_STEPS;
use recogem_engine::Artifacts;

use crate::{
    fused::{Fused, Node, Op, Program},
    head::HeadLayout,
    weights::{Cache, Uncached},
};

/// If `streaming`, only one node's matrices are packed at a time.
pub fn host_bytes(
    program: &Program,
    artifacts: &Artifacts,
    cache: &Cache,
    streaming: bool,
) -> usize {
    let empty = || Tally { program, artifacts, uncached: cache.uncached(), tables: 0 };
    let alone = |node| {
        let mut tally = empty();
        tally.add(node);
        tally.uncached.bytes() + tally.tables
    };
    let (mut tally, largest) = (empty(), program.nodes().filter(|_| streaming).map(alone).max());
    program.nodes().filter(|_| !streaming).for_each(|node| tally.add(node));
    for flow in &artifacts.plan.contract.flows {
        for step in 0..flow.steps.len() {
            let HeadLayout { tensor, scale, stored, whole, .. } =
                HeadLayout::new(artifacts, flow, step);
            tally.uncached.head(tensor, stored, scale);
            if whole {
                tally.uncached.head(tensor, None, scale);
            }
        }
    }
    tally.uncached.bytes() + tally.tables + largest.unwrap_or(0)
}

struct Tally<'a> {
    program: &'a Program,
    artifacts: &'a Artifacts,
    uncached: Uncached<'a>,
    /// The bytes of token tables, which versions do not share.
    tables: usize,
}

impl Tally<'_> {
    fn add(&mut self, Node { out, op }: &Node) {
        match op {
            Op::Linear(linear) => self.stack(&linear.weights),
            Op::Ffn(ffn) => {
                [&ffn.up[..], from_ref(&ffn.down)].into_iter().for_each(|w| self.stack(w))
            }
            Op::Experts(experts) => {
                self.stack(from_ref(&experts.router));
                self.uncached.experts(&self.artifacts.weights[&experts.gate_up]);
                self.uncached.experts(&self.artifacts.weights[&experts.down]);
            }
            Op::Rotate(rotate) => {
                let len = self.artifacts.plan.contract.max_context() + MAX_STEPS;
                self.uncached.rotary(&rotate.frequencies, len);
            }
            Op::Fused(Fused::CrossAttention(cross)) => {
                self.stack(&cross.query.weights);
                self.stack(&cross.output.weights);
            }
            Op::Fused(Fused::TokenTable(table)) => {
                self.tables += size_of::<f32>() * table.tokens.len() * self.program.width(*out);
                table.nodes.iter().for_each(|node| self.add(node));
            }
            Op::Embed { .. }
            | Op::Constant { .. }
            | Op::Position { .. }
            | Op::Token { .. }
            | Op::Join { .. }
            | Op::Slice { .. }
            | Op::Pool { .. }
            | Op::Repeat { .. }
            | Op::Ancestor { .. }
            | Op::Concat { .. }
            | Op::Select { .. }
            | Op::Reduce { .. }
            | Op::Map(_)
            | Op::Norm(_)
            | Op::Activate { .. }
            | Op::Attention(_)
            | Op::Head(_)
            | Op::Fused(Fused::Transpose(_) | Fused::Resume(_)) => {}
        }
    }

    fn stack(&mut self, names: &[String]) {
        self.uncached
            .stack(&Vec::from_iter(names.iter().map(|name| &self.artifacts.weights[name])));
    }
}
