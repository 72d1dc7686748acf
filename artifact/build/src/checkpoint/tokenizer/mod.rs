//! A folder's tokenizer, in whichever form it was saved, as one `tokenizer.json`.

mod byte_level;
mod chat;
mod fast;
mod llama;
mod sentencepiece;
mod slow;
mod t5;

use std::path::Path;

use anyhow::{Context, Result};
use bytes::Bytes;
use serde_json::{Map, Value};

use self::sentencepiece::Model;
use super::files::{json, optional};

const CONFIG: &str = "tokenizer_config.json";
/// The key of [`CONFIG`] that lists the added tokens, in place of two older files.
const LISTED_TOKENS: &str = "added_tokens_decoder";
/// The files that hold a vocabulary, in order of preference.
const FILES: [&str; 6] =
    ["tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt"];

#[derive(Default)]
pub(super) struct Found {
    /// Those of [`FILES`] that are there.
    pub files: Vec<&'static str>,
    /// `None` if they are of a class that is not read.
    pub json: Option<Bytes>,
    pub note: Option<&'static str>,
}

/// A folder's `tokenizer_config.json`. As in transformers, the older `special_tokens_map.json` is
/// merged into it unless it has the key [`LISTED_TOKENS`].
fn config_with_roles(folder: &Path) -> Result<Map<String, Value>> {
    let mut config: Map<_, _> = json(&folder.join(CONFIG))?.unwrap_or_default();
    if !config.contains_key(LISTED_TOKENS) {
        let roles: Option<Map<_, _>> = json(&folder.join("special_tokens_map.json"))?;
        config.extend(roles.unwrap_or_default());
    }
    Ok(config)
}

/// The tokenizer in the first of `folders` that has one. `model_type` settles the class of a slow
/// tokenizer whose config names none.
pub(super) fn read(folders: &[&Path], model_type: &str) -> Result<Found> {
    let files =
        |folder: &Path| FILES.into_iter().filter(|name| folder.join(name).exists()).collect();
    let mut all = folders.iter().map(|&folder| -> (_, Vec<_>) { (folder, files(folder)) });
    let Some((folder, files)) = all.find(|(_, files)| !files.is_empty()) else {
        return Ok(Found::default());
    };
    if let Some(saved) = optional(&folder.join(FILES[0]))? {
        let json = chat::add(folders, folder, fast::complete(folder, saved)?)?;
        return Ok(Found { files, json: Some(json.into()), note: None });
    }
    let config = slow::Config::read(folder)?;
    fast::check_implemented(&config.rest)?;
    let class = config.tokenizer_class.as_deref().map(|class| class.trim_end_matches("Fast"));
    let (path, mut note) = (folder.join(files[0]), None);
    let converted = match (files[0], class, model_type) {
        ("spiece.model", ..) => Model::read(&path).and_then(|model| t5::convert(&model, &config)),
        ("tokenizer.model", Some("LlamaTokenizer" | "LLaMATokenizer"), _)
        | ("tokenizer.model", None, "llama" | "mistral") => {
            let prepends = config.legacy == Some(false) && config.add_prefix_space != Some(false);
            note = prepends.then_some(llama::LEADING_SPACE);
            Model::read(&path).and_then(|model| llama::convert(&model, &config))
        }
        ("vocab.json", Some("GPT2Tokenizer"), _) | ("vocab.json", None, "gpt2") => {
            byte_level::convert(folder, &config, false)
        }
        ("vocab.json", Some("Qwen2Tokenizer"), _)
        | ("vocab.json", None, "qwen2" | "qwen3" | "qwen3_moe") => {
            byte_level::convert(folder, &config, true)
        }
        _ => return Ok(Found { files, ..Found::default() }),
    };
    let json = serde_json::to_vec(&converted.with_context(|| path.display().to_string())?)?;
    Ok(Found { files, json: Some(chat::add(folders, folder, json)?.into()), note })
}
