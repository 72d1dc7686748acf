//! One `tokenizer.json` that gives the IDs of transformers' `AutoTokenizer`.
//!
//! transformers also reads `tokenizer_config.json`, `added_tokens.json` and
//! `special_tokens_map.json`, and adds the tokens that they name. So does this. Where the files
//! contradict each other, or releases of transformers would read them differently, it refuses.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use recogem_version::Tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};

use super::{CONFIG, LISTED_TOKENS, config_with_roles};
use crate::checkpoint::files::json;

/// The keys that name special tokens, in the order in which transformers adds those.
const ROLES: [&str; 9] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
    "additional_special_tokens",
    "extra_special_tokens",
];
/// In transformers 4, these classes follow `add_bos_token` and `add_eos_token`. Other classes, and
/// release 5, follow `tokenizer.json`.
const FOLLOW_ADD_TOKEN: [&str; 5] = ["Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere"];
const RESAVE: &str = "Load the tokenizer as the model was trained with it, and save it in a new \
                      folder";

/// `saved` is the folder's `tokenizer.json`.
pub(super) fn complete(folder: &Path, saved: Vec<u8>) -> Result<Vec<u8>> {
    let (config, mut source) = (Value::Object(config_with_roles(folder)?), CONFIG);
    let listed: BTreeMap<u32, Added> = match config.get(LISTED_TOKENS) {
        Some(tokens) => BTreeMap::deserialize(tokens).context(CONFIG)?,
        None => {
            source = "added_tokens.json";
            let ids: Option<BTreeMap<String, u32>> = json(&folder.join(source))?;
            ids.into_iter().flatten().map(|(content, id)| (id, Added::new(content))).collect()
        }
    };
    if listed.is_empty() && config.as_object().is_some_and(Map::is_empty) {
        return Ok(saved);
    }

    let mut parts: BTreeMap<String, Box<RawValue>> =
        serde_json::from_slice(&saved).context("tokenizer.json")?;
    let part = |name| parts.get(name).map_or("null", |part| part.get());
    check_implemented(&config)?;
    check_prefix_space(&config, &serde_json::from_str(part("pre_tokenizer"))?)?;
    let own: Option<Vec<Added>> =
        serde_json::from_str(part("added_tokens")).context("tokenizer.json")?;
    let own = own.unwrap_or_default();
    let added = merge(&own, &listed, source == CONFIG, &special_tokens(&config));
    // An untouched file keeps its bytes, and so the version's digest.
    let merged = if added == own {
        saved
    } else {
        parts.insert("added_tokens".into(), serde_json::value::to_raw_value(&added)?);
        serde_json::to_vec(&parts)?
    };

    let tokenizer = Tokenizer::new(&merged)?;
    for (&id, Added { content, .. }) in &listed {
        if let Some(given) = tokenizer.id(content).filter(|&given| given != id) {
            bail!(
                "{source} and tokenizer.json disagree: the first gives {content:?} the ID {id}, \
                 and with the second it gets {given}. {RESAVE}"
            );
        }
    }
    check_start_and_end(&config, &tokenizer)?;
    Ok(merged)
}

/// A token that is matched whole before the rest of a text is split.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Added {
    /// The library ignores this, and numbers new tokens as they come.
    id: u32,
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
    special: bool,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Added {
    fn new(content: String) -> Self {
        Self { content, ..Self::default() }
    }

    /// With the defaults of transformers' `AddedToken`.
    fn complete(&self, id: u32, special: bool) -> Self {
        let special = special || self.special;
        let normalized = self.normalized.or(Some(!special));
        Self { id, special, normalized, rest: Map::new(), ..self.clone() }
    }

    fn matching(&self) -> (bool, bool, bool, Option<bool>) {
        (self.single_word, self.lstrip, self.rstrip, self.normalized)
    }
}

/// The tokens that the config names for a role, each as a text or as an object.
fn special_tokens(config: &Value) -> Vec<Added> {
    let named = ROLES.iter().flat_map(|&role| match &config[role] {
        Value::Array(tokens) => tokens.iter().collect(),
        Value::Object(tokens) if role.ends_with("tokens") => tokens.values().collect(),
        token => vec![token],
    });
    let token = |token: &Value| match token {
        Value::String(content) => Some(Added::new(content.clone())),
        _ => Added::deserialize(token).ok(),
    };
    named.filter_map(token).filter(|token| !token.content.is_empty()).collect()
}

/// The added tokens of `tokenizer.json`, then those of `listed` and `special` that it lacks. If
/// `listed` has flags of its own, they win.
fn merge(
    own: &[Added],
    listed: &BTreeMap<u32, Added>,
    has_flags: bool,
    special: &[Added],
) -> Vec<Added> {
    let mut merged = own.to_vec();
    let mut index: HashMap<_, _> = own.iter().map(|token| &token.content).zip(0..).collect();
    let roles: HashMap<_, _> = special.iter().map(|token| (&token.content, token)).collect();
    let listed = listed.iter().map(|(&id, token)| (id, token, has_flags));
    for (id, token, wins) in listed.chain(special.iter().map(|token| (0, token, false))) {
        let complete = token.complete(id, roles.contains_key(&token.content));
        match *index.entry(&token.content).or_insert(merged.len()) {
            new if new == merged.len() => merged.push(complete),
            at if wins && merged[at].matching() != complete.matching() => merged[at] = complete,
            _ => {}
        }
    }
    merged
}

pub(super) fn check_implemented(config: &Value) -> Result<()> {
    ensure!(
        config["split_special_tokens"] != true,
        "{CONFIG}: `split_special_tokens` is true, which is not implemented; special tokens in a \
         text are always kept whole"
    );
    ensure!(
        config["auto_map"].is_null(),
        "{CONFIG}: `auto_map` names custom code, which is not run; remove it if that code gives \
         the IDs that tokenizer.json does"
    );
    Ok(())
}

fn check_prefix_space(config: &Value, pre_tokenizer: &Value) -> Result<()> {
    let prepends = pre_tokenizer["prepend_scheme"].as_str().map(|scheme| scheme != "never");
    match (
        config["add_prefix_space"].as_bool(),
        pre_tokenizer["add_prefix_space"].as_bool().or(prepends),
    ) {
        (Some(asked), Some(saved)) if asked != saved => bail!(disagree("add_prefix_space", asked)),
        _ => Ok(()),
    }
}

fn check_start_and_end(config: &Value, tokenizer: &Tokenizer) -> Result<()> {
    let class = config["tokenizer_class"].as_str().unwrap_or_default();
    if FOLLOW_ADD_TOKEN.iter().any(|family| class.starts_with(family)) {
        for (key, added) in ["add_bos_token", "add_eos_token"].iter().zip(tokenizer.start_and_end())
        {
            if let Some(asked) = config[key].as_bool().filter(|&asked| asked == added.is_empty()) {
                bail!(disagree(key, asked));
            }
        }
    }
    Ok(())
}

fn disagree(key: &str, asked: bool) -> String {
    format!(
        "{CONFIG} and tokenizer.json disagree: `{key}` is {asked} in the first, and the second \
         does the opposite. Which of them counts depends on the release of transformers. \
         {RESAVE}, or remove `{key}` if tokenizer.json is right"
    )
}
