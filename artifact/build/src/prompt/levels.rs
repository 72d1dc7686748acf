//! The token of each code: by its spelling in the tokenizer, or by counting from a level's first.

use anyhow::{Context, Result, bail, ensure};
use recogem_catalog::Spelling;
use recogem_contract::{Level, LevelTokens, NO_TOKEN, Policy};
use recogem_version::Tokenizer;

/// Bounds the table of a level whose token has an absurd number. The planner has the real limit.
const MAX_CODE: u32 = 1 << 24;
pub(super) const SPLITS_CODES: &str = "the tokenizer does not keep SID tokens whole and side by side in this \
                            prompt; they must be added tokens, as `tokenizer.add_tokens()` makes them";

/// How each level is spelt. `None` if the policy gives token IDs.
pub(super) fn spellings(
    policy: &Policy,
    catalog: Option<&[String]>,
) -> Result<Option<Vec<Spelling>>> {
    let templates: Vec<_> = match (&policy.tokens, catalog) {
        (Some(tokens), _) => {
            ensure!(!tokens.is_empty(), "policy: `tokens` is empty");
            let templates: Vec<_> = tokens.iter().filter_map(LevelTokens::spelling).collect();
            if templates.is_empty() {
                return Ok(None);
            }
            ensure!(templates.len() == tokens.len(), "policy: `tokens` mixes texts and token IDs");
            templates
        }
        (None, Some(templates)) => templates.iter().map(String::as_str).collect(),
        (None, None) => bail!(
            "policy: the catalog's codes are integers, so `tokens` must say how each level is \
             spelt, such as [\"<a_{{code}}>\", \"<b_{{code}}>\"], or give the token ID of each \
             level's code 0, such as [1, 257]"
        ),
    };
    let spelling = |template: &str| {
        let why = || format!("policy: {template:?} in `tokens` must hold `{{code}}` once");
        Spelling::new(template).with_context(why)
    };
    templates.into_iter().map(spelling).collect::<Result<_>>().map(Some)
}

/// The codes come from the tokenizer and not from the catalog, so that a new catalog keeps the
/// contract.
pub(super) fn spelt(tokenizer: &Tokenizer, spellings: &[Spelling]) -> Result<Vec<Level>> {
    let mut levels = vec![Vec::new(); spellings.len()];
    for (token, id) in tokenizer.tokens() {
        for (tokens, spelling) in levels.iter_mut().zip(spellings) {
            if let Some(code) = spelling.code(&token).filter(|&code| code < MAX_CODE) {
                tokens.resize(tokens.len().max(code as usize + 1), NO_TOKEN);
                tokens[code as usize] = id;
            }
        }
    }
    if let Some(at) = levels.iter().position(Vec::is_empty) {
        bail!(
            "the tokenizer has no token like `{}`, for level {at}; use the tokenizer that was \
             saved with the model, or set `tokens` in the policy",
            spellings[at].template()
        );
    }
    Ok(levels.into_iter().map(|t| Level { codes: t.len(), tokens: Some(t) }).collect())
}

/// Unless the policy says otherwise, a level runs up to the next one's first token, or to the end of
/// the model's `vocabulary`.
pub(super) fn counted(policy: &Policy, vocabulary: usize) -> Result<Vec<Level>> {
    let given: Vec<_> = policy.tokens.iter().flatten().filter_map(LevelTokens::run).collect();
    let end = u32::try_from(vocabulary).unwrap_or(u32::MAX);
    let next = |first| given.iter().map(|run| run.0).filter(|&other| other > first).min();
    let is_open = |&(first, codes): &(u32, Option<u32>)| codes.is_none() && next(first).is_none();
    let size = |&(first, codes): &(u32, Option<u32>)| {
        codes.unwrap_or_else(|| next(first).unwrap_or(end).saturating_sub(first))
    };
    let level = |(at, run): (usize, &(u32, Option<u32>))| {
        let (first, codes) = (run.0, size(run));
        ensure!(
            (1..=MAX_CODE).contains(&codes) && first.checked_add(codes).is_some_and(|n| n <= end),
            "policy: level {at} of `tokens` has {codes} codes from token {first}, but the model's \
             tokens go from 0 to {}",
            end.saturating_sub(1)
        );
        // Tokens for users or for markers often follow the last level's.
        let larger = given.iter().filter(|other| !is_open(other)).map(size).max();
        if let Some(usual) = larger.filter(|&usual| is_open(run) && codes > usual) {
            ensure!(
                !policy.reads_whole_levels(),
                "policy: level {at} of `tokens` would take all {codes} tokens from {first} on, \
                 which matters under `softmax: level` and `constrain: false`. Say how many are \
                 codes, as in {{first: {first}, codes: {usual}}}"
            );
        }
        Ok(Level { codes: codes as usize, tokens: Some((first..first + codes).collect()) })
    };
    given.iter().enumerate().map(level).collect()
}

/// Three or more SIDs that together have every code which has a token.
pub(super) fn sids_with_every_code(levels: &[Level]) -> Vec<Vec<u32>> {
    let spelt = |level: &Level| -> Vec<u32> {
        (0..level.codes as u32).filter(|&code| level.token(code) != NO_TOKEN).collect()
    };
    let codes: Vec<_> = levels.iter().map(spelt).collect();
    let sid = |i: usize| codes.iter().map(|codes| codes[i % codes.len()]).collect();
    (0..codes.iter().map(Vec::len).fold(3, usize::max)).map(sid).collect()
}
