//! The slow `T5Tokenizer`, which saves `spiece.model`.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    sentencepiece::{Model, UNIGRAM},
    slow::{Added, Config, added_tokens, wrapping},
};

pub(super) fn convert(model: &Model, config: &Config) -> Result<Value> {
    ensure!(
        model.kind() == UNIGRAM && model.adds_prefix() && model.squeezes_spaces(),
        "it is not set up like T5's; save the tokenizer as a tokenizer.json"
    );
    ensure!(
        config.legacy != Some(false),
        "`legacy: false` in tokenizer_config.json is not implemented; save the tokenizer as a \
         tokenizer.json"
    );
    let (unknown, end, size) = (model.unknown()?, model.find("</s>")?, model.pieces.len());
    // Older releases list T5's sentinels nowhere. They follow the pieces, counting down.
    let sentinels = (0..config.extra_ids.unwrap_or(100).min(1 << 20)).rev();
    let sentinels = (size..).zip(sentinels.map(|n| Added::special(&format!("<extra_id_{n}>"))));
    let mut tokens = config.added(model.whole_pieces().chain(sentinels).collect());
    // These flags change no ID, as spaces are stripped at each cut. They are cleared so that a
    // folder gives the tokenizer, and so the digest, that it gives in release 0.1.
    let listed = config.added_tokens_decoder.as_ref();
    for token in tokens.values_mut() {
        token.special = false;
        if listed.is_none() {
            (token.lstrip, token.rstrip) = (false, false);
        }
    }
    let vocab: Vec<_> = model.pieces.iter().map(|piece| json!([piece.text, piece.score])).collect();
    Ok(json!({
        "version": "1.0",
        "added_tokens": added_tokens(tokens, size)?,
        "normalizer": {"type": "Sequence", "normalizers": model.normalizers()},
        "pre_tokenizer": {
            "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true,
        },
        "post_processor": wrapping(None, Some(end)),
        "model": {
            "type": "Unigram", "unk_id": unknown, "vocab": vocab,
            "byte_fallback": model.falls_back_on_bytes(),
        },
    }))
}
