//! What a cache of contexts must know of a program.

use std::collections::HashSet;

use recogem_contract::{Pooling, Rows};

use crate::{Node, Op, Operator, Program};

impl<F: Operator> Program<F> {
    /// False for a context stage of only look-ups and projections, which costs little more than a copy.
    pub fn has_costly_context(&self) -> bool {
        let mut ops = self.stages[0].nodes.iter().map(|node| &node.op);
        ops.any(|op| matches!(op, Op::Attention(_) | Op::Ffn(_) | Op::Experts(_)))
    }

    /// Whether no token's row depends on a later token, and the steps need no mean over the tokens.
    pub fn has_causal_context(&self) -> bool {
        // A pooled value has seen its whole sequence, and so has all that is made from it.
        let mut pooled = HashSet::new();
        self.stages[0].nodes.iter().all(|Node { out, op }| {
            if matches!(op, Op::Pool { .. })
                || op.inputs().iter().any(|input| pooled.contains(input))
            {
                pooled.insert(*out);
            }
            match (op, self[*out].shape.rows) {
                (Op::Pool { input, kind }, _) => {
                    *kind == Pooling::Last || self[*input].shape.rows != Rows::Context
                }
                (_, Rows::Requests | Rows::Beams) => true,
                (_, Rows::Sequence(_) | Rows::Context) => {
                    op.properties().causal && !pooled.contains(out)
                }
            }
        })
    }
}
