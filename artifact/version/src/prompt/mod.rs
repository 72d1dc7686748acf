//! From a history or a text to the token IDs that a model reads.

mod chat;
mod padding;
pub mod script;
mod template;
mod tokenizer;

use std::sync::Arc;

use recogem_contract::{Plan, Policy};

pub use self::{
    chat::{Chat, ChatTemplate, SavedChat},
    template::Template,
    tokenizer::Tokenizer,
};
use self::{
    padding::Padding,
    script::{Script, Speller},
};
use crate::{Error, Part};

/// Turns a version's histories and texts into token IDs.
#[derive(Clone)]
pub struct Prompt {
    speller: Speller,
    template: Template,
    padding: Padding,
    /// For each flow, [`Prompt::markers`].
    markers: Vec<[Option<u32>; 2]>,
    plan: Arc<Plan>,
}

impl Prompt {
    pub(crate) fn new(
        tokenizer: Option<Tokenizer>,
        template: Template,
        policy: &Policy,
        plan: Arc<Plan>,
    ) -> Result<Self, Error> {
        template.check(&plan)?;
        let levels = &plan.contract.levels;
        let speller = Speller::new(tokenizer, levels, !policy.has_token_ids());
        let ends = (0..plan.contract.flows.len()).map(|flow| template.ends(flow, &speller));
        let ends = ends.collect::<Result<Vec<_>, _>>().map_err(|why| Part::Policy.error(why))?;
        let markers = policy.resolved().zip(&ends).map(|((_, profile), [_, end])| {
            markers(speller.tokenizer(), profile.item.as_deref(), end).unwrap_or_default()
        });
        let markers = markers.collect();
        let padding = Padding::new(speller.tokenizer(), ends[0].clone(), levels);
        Ok(Self { speller, template, padding, markers, plan })
    }

    /// A flow's prompt, unless it is the one that [`Prompt::render`] gives.
    pub fn script(&self, flow: usize) -> Option<&Script> {
        self.template.scripts.get(flow)
    }

    pub fn speller(&self) -> &Speller {
        &self.speller
    }

    /// The tokens that open and close an item, such as `<|sid_begin|>` and `<|sid_end|>`, if the
    /// flow's own prompt ends by opening one.
    pub fn markers(&self, flow: usize) -> [Option<u32>; 2] {
        self.markers[flow]
    }

    /// The prompt of the newest `max_history` of `sids`, which are the catalog's, oldest first.
    pub fn render(&self, sids: &[&[u32]]) -> Vec<u32> {
        self.template.render(&self.plan.contract.levels, sids)
    }

    /// A caller's own prompt, tokenized as it stands.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        let tokenizer = self.tokenizer().ok_or_else(|| Part::Tokenizer.error("there is none"))?;
        Ok(tokenizer.wrap(tokenizer.encode(text, false)?, self.template.special_tokens))
    }

    /// The token that a caller's own `ids` are evidently padded with, if any.
    pub fn padded_with(&self, ids: &[u32]) -> Option<u32> {
        self.padding.find(ids)
    }

    pub fn max_history(&self) -> usize {
        self.template.max_history
    }

    /// `None` for a model on raw token IDs.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.speller.tokenizer()
    }
}

/// Finds [`Prompt::markers`] in the policy's `item`. `end` holds the prompt's last tokens.
fn markers(
    tokenizer: Option<&Tokenizer>,
    item: Option<&str>,
    end: &[u32],
) -> Option<[Option<u32>; 2]> {
    let (tokenizer, (before, after), &last) = (tokenizer?, item?.split_once("{sid}")?, end.last()?);
    let close = tokenizer.encode(after, false).ok()?.first().copied();
    let close = close.filter(|&token| tokenizer.added(token).is_some());
    before.ends_with(&tokenizer.added(last)?.content).then_some([Some(last), close])
}
