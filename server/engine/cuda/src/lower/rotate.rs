//! Rotary positions. An attention's queries and keys take one launch together.

use recogem_contract::Op;

use super::{Lowering, Value};
use crate::{
    constant::Constant,
    kernels::ops::{Norm, Positions, Rotate, Rotated},
};

/// A rotation that is yet to be emitted, and the input that it keeps in memory until then.
pub type Waiting = (Rotated, Value);

impl<'a> Lowering<'a> {
    pub(super) fn rotate(&mut self, name: &str, input: &str, frequencies: &[f32]) -> Value {
        let value = self.read(input);
        let out = self.result(name, value.bf16.as_ref());
        let gain = value.gain.clone().map(|gain| self.constant(Constant::Floats(gain)));
        let norm = value.eps.map(|eps| Norm { gain, eps });
        let mut waiting = self.unrotated.remove(name).unwrap_or_default();
        let factor = self.query_factor(name);
        let part =
            Rotated { input: value.matrix(), norm, factor: factor.unwrap_or(1.0), out: *out };
        waiting.push((part, value));
        let out = Value { scaled: factor.is_some(), ..out.into() };
        if let Some(keys) = self.later_keys(name, frequencies) {
            self.unrotated.entry(keys).or_default().extend(waiting);
            return out;
        }
        let starts = self.input(self.inputs.starts);
        let rotate = Rotate {
            parts: &Vec::from_iter(waiting.iter().map(|(part, _)| *part)),
            head_dim: 2 * frequencies.len(),
            turns: self.constant(Constant::Turns {
                frequencies: frequencies.iter().map(|f| f.to_bits()).collect(),
                len: self.site.plan.contract.max_context() + self.site.plan.steps.len(),
            }),
            positions: match self.step {
                None => Positions::Listed(self.wanted_input(self.inputs.positions)),
                Some(step) => Positions::After {
                    starts,
                    beams: step.rows,
                    step: step.beams.step + 1 - self.site.layout.prefilled_steps(),
                },
            },
        };
        self.emit("other", rotate.call());
        out
    }

    /// If only one attention reads `name`, its keys, provided that they are yet to be rotated alike.
    fn later_keys(&self, name: &str, frequencies: &[f32]) -> Option<&'a str> {
        let &[reader] = self.readers.of(name) else { return None };
        let Op::Attention { context, prefix, .. } = &reader.op else { return None };
        let keys = &prefix.as_ref().or(context.as_ref())?.keys;
        let mut later = self.program.nodes.iter().skip_while(|node| node.name != name).skip(1);
        let op = &later.find(|node| node.name == *keys)?.op;
        let alike = matches!(op, Op::Rotate { frequencies: theirs, .. } if theirs == frequencies);
        (alike && self.readers.all(name, |_| true)).then_some(keys)
    }
}
