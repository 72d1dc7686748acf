//! Configs, graphs, policies and chat templates, as users write them.

use std::collections::BTreeMap;

use proptest::{prelude::*, sample::select};
use recogem_build::build;
use recogem_contract::{Plan, Policy, Vocabulary};
use recogem_version::{Chat, Tokenizer};
use serde_json::{Map, Value, json};

use super::{
    catalogs::CSV,
    damage::*,
    stored::{self, exercise_version},
};
use crate::{
    common::*,
    prompts::{ADDED, listing, llama},
};

pub const POLICY: &str = "beam: [2, 3]\ntop_k: 4\nmax_history: 2\nprompt: 'A{history}B'\nsuffix: <end>\n\
    temperature: [1, 0.5]\nboost: {column: price, weight: -1}\nfilter: {tags: [a, b]}\nfallback: b\n\
    shared_sid: {order_by: day, max: 1}\nquota: {depth: 1, max: 2}\nmargin: 3\ntop_p: 0.9\n\
    profiles:\n  b: {beam: 2, sample: true, seed: 7, max_children: 1, fallback: null}\n";

const SLOTS: &str = "max_history: 2\nmessages: [{role: user, content: '{u}{q} {{x}} {history}{cart}{#7}'}]\n\
    item: '{act}{sid}'\nchat_template_kwargs: {tone: [1]}\nslots:\n  u: {kind: token, tokens: '<a_{code}>', default: 2}\n  \
    q: {kind: text, max: 3}\n  act: {kind: choice, values: {a: A, b: <end>}}\n  cart: {kind: items, item: '({sid})'}\n  \
    n: {kind: token, tokens: {first: 9, codes: 3}}\nprofiles: {b: {prompt: '{n}{history}', item: '{sid}'}}\n";
const TOKEN_IDS: &str = "max_history: 2\nprompt: '{#1}{history}'\ntokens: [10, {first: 30, codes: 4}]\nsuffix: '{#2}'\n";
const TEMPLATE: &str = "{%- for m in messages[:9] %}{% generation %}{{ m.role[0] * 2 }}{{ m['content'].strip() }}\
    {% endgeneration %}{{ (loop.index // 1) | tojson }}{% endfor %}{{ 'a b'.split(' ')[-1] }}{{ strftime_now('%Y')[:1] }}\
    {% if add_generation_prompt %}{{ '%3s' | format(range(2) | join(',')) }}{% endif %}";

/// The test Llama's tokenizer, with a chat template.
fn tokenizer_with(template: &str) -> Vec<u8> {
    let mut tokenizer: Value = serde_json::from_slice(&llama(ADDED).tokenizer.unwrap()).unwrap();
    tokenizer[Tokenizer::CHAT_KEY] = json!({"source": template, "tokens": {}});
    tokenizer.to_string().into()
}

/// Whether the policy builds. If it does, it must come back from its version as it was.
fn builds(yaml: &[u8], template: &str) -> bool {
    let Ok(policy) = Policy::from_yaml(&String::from_utf8_lossy(yaml)) else { return false };
    let mut checkpoint = llama(ADDED);
    checkpoint.tokenizer = Some(tokenizer_with(template).into());
    let Ok(draft) = build("v1", &checkpoint, &listing(CSV), &policy) else { return false };
    let version = draft.to_version().unwrap();
    assert_eq!(version.policy, policy);
    exercise_version(&version);
    true
}

/// One config of each family.
fn configs() -> [Value; 7] {
    let sizes = json!({"vocab_size": 160, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 1e4,
        "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8});
    let decoder = |family| {
        let mut config = sizes.clone();
        config["model_type"] = json!(family);
        config
    };
    let t5 = json!({"model_type": "t5", "vocab_size": 160, "d_model": 8, "d_kv": 4, "d_ff": 8,
        "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2, "decoder_start_token_id": 0,
        "relative_attention_num_buckets": 8, "relative_attention_max_distance": 16});
    let mut yarn = decoder("mistral");
    yarn["rope_scaling"] = json!({"type": "yarn", "factor": 2, "beta_fast": 8, "mscale": 1,
        "mscale_all_dim": 2, "original_max_position_embeddings": 64});
    [config(2), decoder("llama"), decoder("qwen3"), t5, decoder("gpt2"), decoder("qwen3_moe"), yarn]
}

#[test]
fn the_originals_are_sound() {
    assert_eq!([POLICY, SLOTS, TOKEN_IDS].map(|yaml| builds(yaml.as_bytes(), TEMPLATE)), [true; 3]);
    assert!(
        configs().iter().all(|config| recogem_family::import(config, &BTreeMap::new()).is_ok())
    );
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn policy_file(yaml in select(&[POLICY, SLOTS, TOKEN_IDS]), edits in edits(), as_json: bool) {
        let stored = serde_json::to_vec(&policy(yaml)).unwrap();
        builds(&if as_json { reshaped(&stored, &edits) } else { spliced(yaml, &edits) }, TEMPLATE);
    }

    #[test]
    fn chat_template(edits in edits(), continue_final_message: bool) {
        let template = String::from_utf8_lossy(&spliced(TEMPLATE, &edits)).into_owned();
        let message = BTreeMap::from([("role", "user".into()), ("content", " PRIVATE é ".into())]);
        let chat = Chat { messages: vec![message], variables: &Map::new(), add_generation_prompt: !continue_final_message, continue_final_message };
        let tokenizer = Tokenizer::new(&tokenizer_with(&template)).unwrap();
        match tokenizer.chat_template().unwrap().render(chat) {
            Ok(_) => _ = builds(SLOTS.as_bytes(), &template),
            Err(why) => prop_assert!(!why.contains("PRIVATE"), "{}", why),
        }
    }

    #[test]
    fn config_and_graph(family in 0..7usize, of_graph: bool, edits in edits()) {
        let import = |config: &Value| recogem_family::import(config, &BTreeMap::new()).ok();
        let config = &configs()[family];
        let graph = match of_graph {
            true => serde_json::from_slice(&reshaped(&serde_json::to_vec(&import(config)).unwrap(), &edits)).ok(),
            false => import(&serde_json::from_slice(&reshaped(config.to_string().as_bytes(), &edits)).unwrap()),
        };
        let Some(graph) = graph else { return Ok(()) };
        let levels = stored::COLUMNS.outline.plan.contract.levels.clone();
        let vocabulary = Vocabulary { levels, suffix: Vec::new(), max_context: 8 };
        if let Ok(plan) = Plan::new(&graph, &Policy::default(), graph.codes.is_none().then_some(&vocabulary)) {
            prop_assert!(Plan::restore(&graph, &Policy::default(), &plan.contract).is_ok());
        }
    }

    /// The graph has every operator that only the exporter writes.
    #[test]
    fn exported_graph(edits in edits()) {
        let sound = serde_json::to_vec(&stored::EXPORTED.outline.graph).unwrap();
        let Ok(graph) = serde_json::from_slice(&reshaped(&sound, &edits[..1])) else { return Ok(()) };
        if let Ok(plan) = Plan::new(&graph, &Policy::default(), None) {
            let stored = serde_json::from_value(json!(graph)).unwrap();
            prop_assert!(Plan::restore(&stored, &Policy::default(), &plan.contract).is_ok());
        }
    }
}
