//! Small versions with random weights. Items "0" to "29" have a SID each, and "twin" shares "0"'s.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use recogem_api::v1::{RecommendRequest, RecommendResponse};
use recogem_build::{Checkpoint, Draft, Listing};
use recogem_contract::{Dtype, Policy, Tensor};
use recogem_version::{Tokenizer, Version};
use serde_json::{Value, json};

pub const MAX_BATCH: usize = 4;

pub fn checkpoint(name: &str, config: Value, scale: f32) -> Checkpoint {
    let mut random =
        SmallRng::seed_from_u64(name.bytes().fold(0, |seed, byte| seed * 31 + u64::from(byte)));
    let graph = recogem_family::import(&config, &BTreeMap::new()).unwrap();
    let tensor = |(name, shape): (String, Vec<usize>)| {
        let values = (0..shape.iter().product()).map(|_| random.random_range(-scale..scale));
        let bytes: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
        (name, Tensor::new(Dtype::F32, shape, bytes.into()))
    };
    Checkpoint::new(config, graph.weights.into_iter().map(tensor).collect())
}

fn build(name: &str, config: Value, tokenizer: Option<Value>, policy: &str, scale: f32) -> Draft {
    let mut checkpoint = checkpoint(name, config, scale);
    checkpoint.tokenizer = tokenizer.map(|tokenizer| tokenizer.to_string().into());
    with_small_catalog(name, &checkpoint, policy)
}

fn with_small_catalog(name: &str, checkpoint: &Checkpoint, policy: &str) -> Draft {
    let items = (0..30u32).map(|item| (item.to_string(), [item / 6, item % 6]));
    let catalog = Listing::from_items(items.chain([("twin".into(), [0, 0])])).unwrap();
    let policy =
        Policy::from_yaml(&format!("top_k: 5\nbeam: 40\nmax_batch: {MAX_BATCH}\n{policy}"));
    recogem_build::build(name, checkpoint, &catalog, &policy.unwrap()).unwrap()
}

fn lazy(pathways: Value) -> Value {
    json!({"model_type": "lazy_decoder", "d_model": 16, "layers": 1, "heads": 2, "kv_groups": 1,
        "ffn_width": 16, "sid_vocab": [6, 6], "pathways": pathways})
}

fn item_field() -> Value {
    json!({"name": "item", "kind": "sid", "dim": 8})
}

/// A lazy decoder that reads the last four items. Its name decides its weights.
pub fn draft(name: &str, policy: &str, scale: f32) -> Draft {
    build(
        name,
        lazy(json!([{"name": "seen", "max_len": 4, "fields": [item_field()]}])),
        None,
        policy,
        scale,
    )
}

pub fn version(name: &str) -> Version {
    draft(name, "", 1.0).to_version().unwrap()
}

/// As [`version`], but a history needs two items.
pub fn with_min_len() -> Version {
    let config = lazy(json!([{"name": "seen", "max_len": 4, "fields": [item_field()]}]));
    let mut graph = recogem_family::import(&config, &BTreeMap::new()).unwrap();
    graph.sequences[0].min_len = 2;
    let mut checkpoint = checkpoint("min-len", config, 1.0);
    checkpoint.graph = Some(graph);
    with_small_catalog("min-len", &checkpoint, "").to_version().unwrap()
}

/// Every answer has 1,000 items, with IDs of 1,000 bytes.
pub fn with_long_answers() -> Version {
    let config = lazy(json!([{"name": "seen", "max_len": 4, "fields": [item_field()]}]));
    let catalog = Listing::from_items((0..1000).map(|item| (format!("{item:01000}"), [0, 0])));
    let (checkpoint, policy) =
        (checkpoint("long", config, 1.0), Policy::from_yaml("top_k: 1000\nbeam: 1000"));
    let draft = recogem_build::build("long", &checkpoint, &catalog.unwrap(), &policy.unwrap());
    draft.unwrap().to_version().unwrap()
}

/// Up to 32,768 items, each with a SID of its own, and with its ID in the column `number`.
pub fn with_items(count: usize) -> Version {
    let mut config = lazy(json!([{"name": "seen", "max_len": 4, "fields": [item_field()]}]));
    config["sid_vocab"] = json!([32, 32, 32]);
    let items =
        (0..count as u32).map(|item| (item.to_string(), [item / 1024, item / 32 % 32, item % 32]));
    let catalog = Listing::from_items(items).unwrap();
    let catalog = catalog.with_column("number", (0..count).map(|item| item.to_string()));
    let (checkpoint, policy) = (
        checkpoint("items", config, 1.0),
        Policy::from_yaml("top_k: 32\nbeam: 32\nmax_batch: 1024"),
    );
    let draft = recogem_build::build("items", &checkpoint, &catalog, &policy.unwrap());
    draft.unwrap().to_version().unwrap()
}

/// About 20 MB of weights, in matrices so small that they come from malloc's heaps.
pub fn with_many_weights(name: &str) -> Version {
    let mut config = lazy(json!([{"name": "seen", "max_len": 4, "fields": [item_field()]}]));
    for (key, size) in [("d_model", 448), ("ffn_width", 1024), ("layers", 2)] {
        config[key] = size.into();
    }
    config["sid_vocab"] = json!([96, 96]);
    let checkpoint = checkpoint(name, config, 0.05);
    let catalog = Listing::from_items((0..96).map(|item| (item.to_string(), [item, 0])));
    let draft = recogem_build::build(name, &checkpoint, &catalog.unwrap(), &Policy::default());
    draft.unwrap().to_version().unwrap()
}

/// Its weights are finite, so only a probe finds that it overflows.
pub fn overflowing(name: &str) -> Draft {
    draft(name, "", 1e38)
}

pub fn with_features() -> Version {
    let action = json!({"name": "action", "kind": "ids", "dim": 4, "vocab": 3});
    let place = json!({"name": "place", "kind": "dense", "dim": 2});
    let pathways = json!([
        {"name": "seen", "max_len": 2, "fields": [action, item_field(), place]},
        {"name": "profile", "max_len": 1, "fields": [action]},
    ]);
    build("features", lazy(pathways), None, "", 1.0).to_version().unwrap()
}

/// "liked" is token 1, "next" 2, `<a_N>` 3 + N and `<b_N>` 9 + N.
pub fn with_tokens() -> Version {
    with_prompt("prompt: liked {history} next")
}

/// As [`with_tokens`], with these keys for its prompt.
pub fn with_prompt(keys: &str) -> Version {
    with_chat(keys, None)
}

/// As [`with_prompt`], with this chat template.
pub fn with_chat(keys: &str, template: Option<&str>) -> Version {
    let codes = ["a", "b"]
        .into_iter()
        .flat_map(|level| (0..6).map(move |code| format!("<{level}_{code}>")));
    let added = codes.zip(3..).map(|(content, id)| {
        json!({"id": id, "content": content, "single_word": false, "lstrip": false, "rstrip": false,
            "normalized": false, "special": false})
    });
    let mut tokenizer = json!({"version": "1.0", "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "liked": 1, "next": 2}}});
    if let Some(source) = template {
        tokenizer[Tokenizer::CHAT_KEY] = json!({"source": source, "tokens": {}});
    }
    let config = json!({"model_type": "llama", "hidden_size": 16, "intermediate_size": 16,
        "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 15});
    let policy = &format!("max_history: 2\n{keys}\ntokens: ['<a_{{code}}>', '<b_{{code}}>']");
    build("tokens", config, Some(tokenizer), policy, 1.0).to_version().unwrap()
}

pub fn request(json: Value) -> RecommendRequest {
    serde_json::from_value(json).unwrap()
}

pub fn history(item: usize) -> RecommendRequest {
    request(json!({"history": [item]}))
}

pub fn ids(response: &RecommendResponse) -> Vec<&str> {
    response.items.iter().map(|item| item.id()).collect()
}
