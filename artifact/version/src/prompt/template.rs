//! A policy's prompt as a version stores it.

use recogem_contract::{Level, Plan, SpecialTokens};
use serde::{Deserialize, Serialize};

use super::script::{Sample, Script, Speller};
use crate::{Error, Part};

/// A prompt cut at its SIDs and tokenized once. The build checks that putting the pieces together
/// gives what the tokenizer gives for the whole text.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Template {
    pub max_history: usize,
    /// The tokens before the first SID.
    pub before: Vec<u32>,
    /// The tokens between two SIDs.
    pub between: Vec<u32>,
    /// The tokens after the last SID.
    pub after: Vec<u32>,
    /// The whole prompt of an empty history.
    pub empty: Vec<u32>,
    /// The policy's choice, which holds for a caller's own text too.
    #[serde(default, skip_serializing_if = "SpecialTokens::is_default")]
    pub special_tokens: SpecialTokens,
    /// For a prompt that is more than one text around a history: a script for each flow, in place
    /// of the tokens above.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scripts: Vec<Script>,
}

impl Template {
    pub fn render(&self, levels: &[Level], sids: &[&[u32]]) -> Vec<u32> {
        let sids = &sids[sids.len().saturating_sub(self.max_history)..];
        if sids.is_empty() {
            return self.empty.clone();
        }
        let mut tokens = Vec::with_capacity(self.length(levels.len(), sids.len()));
        for (i, sid) in sids.iter().enumerate() {
            tokens.extend(if i == 0 { &self.before } else { &self.between });
            tokens.extend(sid.iter().zip(levels).map(|(&code, level)| level.token(code)));
        }
        tokens.extend(&self.after);
        tokens
    }

    /// Most tokens that a history of up to `items` takes.
    pub fn length(&self, levels: usize, items: usize) -> usize {
        let sids = items.saturating_mul(levels + self.between.len());
        let fixed = self.before.len() + self.after.len();
        sids.saturating_add(fixed).saturating_sub(self.between.len()).max(self.empty.len())
    }

    /// Tokens that begin as a flow's prompt does, and tokens that end as it does.
    pub(super) fn ends(&self, flow: usize, speller: &Speller) -> Result<[Vec<u32>; 2], String> {
        let Some(script) = self.scripts.get(flow) else {
            return Ok([self.before.clone(), self.after.clone()]);
        };
        let sample = Sample::new(script, speller, |_| Vec::new());
        let tokens = script.tokens(speller, &sample.values(), &sample.sids)?;
        Ok([tokens.clone(), tokens])
    }

    /// Checks that every history gives a context whose length and tokens the contract takes.
    pub fn check(&self, plan: &Plan) -> Result<(), Error> {
        let (input, levels) = (&plan.contract.inputs[0], plan.contract.levels.len());
        if ![0, plan.contract.flows.len()].contains(&self.scripts.len()) {
            return Err(Part::Policy.error("it needs a prompt for each profile"));
        }
        let needed = self.length(levels, self.max_history);
        if self.scripts.is_empty() && needed > input.max_len {
            return Err(Part::Policy.error(format!(
                "`max_context` is {}, but a history of `max_history` items takes {needed} tokens",
                input.max_len
            )));
        }
        let tokens = [&self.before, &self.between, &self.after, &self.empty].into_iter().flatten();
        match tokens.max().filter(|&&token| token as usize >= input.id_bounds[0]) {
            Some(token) => Err(Part::Tokenizer.error(format!(
                "the prompt has token {token}, but the model has only {} embeddings",
                input.id_bounds[0]
            ))),
            None => Ok(()),
        }
    }
}
