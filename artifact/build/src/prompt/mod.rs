//! What a tokenizer and a policy settle: each code's token, and the tokens around a history.

mod history;
mod levels;
mod scripts;
mod trials;
mod wording;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use recogem_catalog::{Catalog, Spelling};
use recogem_contract::{Contract, FieldKind, Graph, Policy, SpecialTokens, Vocabulary};
use recogem_version::{
    Template, Tokenizer,
    script::{Body, Speller},
};

use self::{
    levels::sids_with_every_code,
    wording::{NO_TOKENIZER, Wording, tokens},
};

/// Room for what a chat template writes that can change, such as the date.
const CHAT_ROOM: usize = 16;

/// How a model that reads tokens is prompted.
pub(crate) struct Prompted {
    /// `None` if the policy gives the codes' token IDs.
    pub spellings: Option<Vec<Spelling>>,
    pub vocabulary: Vocabulary,
    pub template: Template,
    speller: Speller,
    /// `None` if the template has scripts.
    wording: Option<Wording>,
}

impl Prompted {
    /// `None` for a model with codes of its own. `catalog_tokens` is how the catalog spelt its
    /// levels, and `kept` is the contract of a version whose policy this is.
    pub fn new(
        graph: &Graph,
        tokenizer: Option<&Bytes>,
        policy: &Policy,
        catalog_tokens: Option<&[String]>,
        kept: Option<&Contract>,
    ) -> Result<Option<Self>> {
        if graph.codes.is_some() {
            ensure!(policy.max_history != Some(0), "policy: `max_history` must be at least 1");
            return refuse_token_keys(policy).map(|()| None);
        }
        let tokenizer = tokenizer.map(|json| Tokenizer::new(json)).transpose()?;
        let spellings = levels::spellings(policy, catalog_tokens)?;
        let levels = match (&spellings, &tokenizer) {
            (Some(spellings), Some(tokenizer)) => levels::spelt(tokenizer, spellings)?,
            (Some(_), None) => bail!(
                "{NO_TOKENIZER}. Name a folder with it in --config. If the model reads raw token \
                 IDs, set `tokens` in the policy to the ID of each level's code 0, such as [1, 257]"
            ),
            (None, _) => levels::counted(policy, vocabulary_size(graph)?)?,
        };
        ensure!(
            tokenizer.is_some() || policy.special_tokens != SpecialTokens::Always,
            "policy: `special_tokens` is `always`, but {NO_TOKENIZER}; write them as `{{#1}}`"
        );
        let suffix = tokens(&wording::plain("suffix", &policy.suffix)?, tokenizer.as_ref())?;
        let speller = Speller::new(tokenizer, &levels, spellings.is_some());
        let (template, wording, max_context) = if policy.beyond_history().is_some() {
            let (template, max_context) = scripted(graph, policy, &speller, kept)?;
            (template, None, max_context)
        } else {
            let (template, wording) =
                history::template(graph, policy, &speller, spellings.as_deref())?;
            let needed = template.length(levels.len(), template.max_history);
            (template, Some(wording), policy.max_context.unwrap_or(needed))
        };
        let vocabulary = Vocabulary { levels, suffix, max_context };
        Ok(Some(Self { spellings, vocabulary, template, speller, wording }))
    }

    /// A flow's prompt for a catalog's first items, as text and as tokens. `None` for a profile
    /// whose prompt is the top level's.
    pub fn example(&self, catalog: &Catalog, flow: usize) -> Option<(String, Vec<u32>)> {
        let sids: Vec<_> = (0..catalog.len().min(2) as u32).map(|item| catalog.sid(item)).collect();
        let (Template { scripts, max_history, .. }, levels) =
            (&self.template, self.speller.levels());
        if flow > 0 && scripts.get(flow) == scripts.first() {
            return None;
        }
        let Some(wording) = &self.wording else {
            return trials::example(&scripts[flow], &self.speller, &sids);
        };
        let sids = &sids[..sids.len().min(*max_history)];
        let text = history::render(wording, self.spellings.as_deref(), levels, sids);
        Some((text.to_string(), self.template.render(levels, sids)))
    }

    /// Why the checkpoint's chat template cannot run, if it has one that cannot.
    pub fn note(&self) -> Option<String> {
        let fault = self.speller.tokenizer()?.chat_template()?.fault()?;
        Some(format!("chat requests will be refused, since Jinja cannot read {fault}"))
    }
}

/// The template of a prompt with slots, messages or profiles of its own, and the most tokens that a
/// request may have.
fn scripted(
    graph: &Graph,
    policy: &Policy,
    speller: &Speller,
    kept: Option<&Contract>,
) -> Result<(Template, usize)> {
    let scripts = scripts::read(policy, speller, graph.start, vocabulary_size(graph)?)?;
    let sids = sids_with_every_code(speller.levels());
    let sids: Vec<&[u32]> = sids.iter().map(Vec::as_slice).collect();
    trials::check_codes(speller, &sids)?;
    let mut needed = 0;
    for (script, (name, _)) in scripts.iter().zip(policy.resolved()) {
        let longest = trials::check(script, speller, &sids);
        needed = needed.max(longest.map_err(|why| scripts::within(name, why))?);
    }
    let is_chat = scripts.iter().any(|script| matches!(script.body, Body::Chat { .. }));
    let kept = kept.map(Contract::max_context).filter(|&kept| is_chat && kept >= needed);
    let max_context =
        policy.max_context.or(kept).unwrap_or(needed + if is_chat { CHAT_ROOM } else { 0 });
    ensure!(
        needed <= max_context,
        "policy: `max_context` is {max_context}, but with every list and text at its longest a \
         prompt may take {needed} tokens; raise it, or lower `max_history` or a slot's `max`"
    );
    let max_history = scripts[0].history().map_or(0, |history| history.max);
    let special_tokens = policy.special_tokens;
    Ok((Template { max_history, special_tokens, scripts, ..Template::default() }, max_context))
}

fn vocabulary_size(graph: &Graph) -> Result<usize> {
    match graph.sequences.first().and_then(|sequence| Some(sequence.fields.first()?.kind)) {
        Some(FieldKind::Ids { vocab }) => Ok(vocab),
        _ => bail!("graph: it has no `codes`, so it needs one sequence with one `ids` field"),
    }
}

/// Refuses the keys that only a model with a tokenizer can follow.
fn refuse_token_keys(policy: &Policy) -> Result<()> {
    let keys = [
        ("max_context", policy.max_context.is_some()),
        ("tokens", policy.tokens.is_some()),
        ("prompt", policy.prompt.is_some()),
        ("item", policy.item.is_some()),
        ("separator", policy.separator.is_some()),
        ("suffix", policy.suffix.is_some()),
        ("special_tokens", !policy.special_tokens.is_default()),
        ("chat_template_kwargs", !policy.chat_template_kwargs.is_empty()),
    ];
    match keys.into_iter().find_map(|(key, set)| set.then_some(key)).or(policy.beyond_history()) {
        Some("slots") => bail!(
            "policy: `slots` is for models that read tokens; this one takes a request's `features`"
        ),
        Some("max_history") => {
            bail!("policy: only a model that reads tokens has a `max_history` for each profile")
        }
        Some(key) => {
            bail!("policy: `{key}` is for models that read tokens; this one does not")
        }
        None => Ok(()),
    }
}

/// Refuses `exclude_history` for a model whose requests name no items. The gate does not, so that
/// versions that were stored with it still open.
pub(crate) fn check_exclude_history(contract: &Contract) -> Result<()> {
    ensure!(
        contract.reads_items() || !contract.flows.iter().any(|flow| flow.exclude_history),
        "policy: `exclude_history` needs a field of kind `sid`, and this model has none, so it \
         would leave nothing out. Remove it, and list the items in each request's `exclude`"
    );
    Ok(())
}
