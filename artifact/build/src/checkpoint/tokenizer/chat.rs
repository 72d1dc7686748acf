//! A folder's chat template, which a version keeps inside its `tokenizer.json`.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result};
use recogem_version::{SavedChat, Tokenizer};
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{CONFIG, config_with_roles};
use crate::checkpoint::files::{json, optional};

const FILE: &str = "chat_template.jinja";
/// Where processors saved it before [`FILE`].
const OLDER_FILE: &str = "chat_template.json";
const KEY: &str = "chat_template";

/// Adds to `tokenizer`, which is from `folder`, the template of the first of `folders` that has one.
pub(super) fn add(folders: &[&Path], folder: &Path, tokenizer: Vec<u8>) -> Result<Vec<u8>> {
    let source = folders.iter().find_map(|folder| source(folder).transpose()).transpose()?;
    let Some(source) = source else { return Ok(tokenizer) };
    let config = config_with_roles(folder)?;
    let extra = config.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    let named = config.iter().filter(|(name, _)| name.ends_with("_token")).chain(extra);
    let tokens = named.filter_map(|(name, token)| {
        Some((name.clone(), token.as_str().or(token["content"].as_str())?.to_owned()))
    });
    let chat = to_raw_value(&SavedChat { source, tokens: tokens.collect() })?;
    let mut parts: BTreeMap<String, &RawValue> =
        serde_json::from_slice(&tokenizer).context("tokenizer.json")?;
    parts.insert(Tokenizer::CHAT_KEY.into(), &chat);
    Ok(serde_json::to_vec(&parts)?)
}

fn source(folder: &Path) -> Result<Option<String>> {
    if let Some(file) = optional(&folder.join(FILE))? {
        let text = String::from_utf8(file).with_context(|| format!("{FILE} must be in UTF-8"))?;
        return Ok(Some(text.trim_start_matches('\u{feff}').into()));
    }
    let within = |name| {
        anyhow::Ok(json::<Value>(&folder.join(name))?.and_then(|file| default_of(&file[KEY])))
    };
    within(CONFIG)?.map_or_else(|| within(OLDER_FILE), |source| Ok(Some(source)))
}

/// A template, or of a list of named ones the default.
fn default_of(saved: &Value) -> Option<String> {
    let named = saved.as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
    named.map_or(saved, |named| &named["template"]).as_str().map(String::from)
}
