//! Small graphs for the tests of passes, here and in the engines.

mod exported;

pub use exported::{gpt, post_norm, unusual};
use recogem_contract::{Graph, Level, Plan, Policy, Vocabulary};
use serde_json::{Value, json};

use crate::{op::Op, program::Program, properties::Operator};

/// A lazy decoder of two layers and three levels, with heads of 64. `changes` go into its config.
pub fn lazy(changes: Value) -> Value {
    let fields = json!([
        {"name": "item", "kind": "sid", "dim": 8},
        {"name": "price", "kind": "dense", "dim": 3},
        {"name": "action", "kind": "ids", "vocab": 5, "dim": 4},
    ]);
    let config = json!({
        "model_type": "lazy_decoder", "d_model": 128, "layers": 2, "heads": 2, "kv_groups": 2,
        "ffn_width": 96, "sid_vocab": [64, 64, 64],
        "pathways": [{"name": "history", "max_len": 50, "fields": fields}],
    });
    import(config, changes)
}

/// A Qwen3 of two layers, with heads of 64.
pub fn qwen3(changes: Value) -> Value {
    let config = json!({
        "model_type": "qwen3", "vocab_size": 256, "hidden_size": 96, "intermediate_size": 128,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
    });
    import(config, changes)
}

/// A T5 of one layer, with heads of 64.
pub fn t5(changes: Value) -> Value {
    let config = json!({
        "model_type": "t5", "vocab_size": 256, "d_model": 48, "d_kv": 64, "d_ff": 64,
        "num_layers": 1, "num_heads": 2,
    });
    import(config, changes)
}

/// [`unusual`] with nothing pooled into its tokens, so that it is causal and has a layout.
fn causal_with_layout() -> Value {
    let graph = edited(unusual(), "age", json!({"from_end": false}));
    let mut graph = edited(graph, "own", json!({"input": "start"}));
    let start =
        json!({"name": "start", "op": "constant", "weight": "separator", "rows": "requests"});
    graph["context"].as_array_mut().unwrap().insert(0, start);
    edited(graph, "joined", json!({"inputs": ["start", "first", "second", "end"]}))
}

/// Graphs whose contexts are worth caching, and whether each is causal.
pub fn costly_contexts() -> Vec<(Value, bool)> {
    let window = json!({"use_sliding_window": true, "max_window_layers": 0, "sliding_window": 19});
    // An epsilon that differs by next to nothing keeps step 0 out of the prefill.
    let norm = "model.layers.0.input_layernorm";
    vec![
        (qwen3(json!({})), true),
        (qwen3(window), true),
        (edited(qwen3(json!({})), norm, json!({"eps": 1.0001e-6})), true),
        (gpt(), true),
        (causal_with_layout(), true),
        (t5(json!({})), false),
        (post_norm(128, 64), false),
        (unusual(), false),
    ]
}

fn import(mut config: Value, changes: Value) -> Value {
    merge(&mut config, changes);
    json!(recogem_family::import(&config, &Default::default()).unwrap())
}

/// The graph with `changes` made to the keys of one node, in each step that has it.
pub fn edited(mut graph: Value, node: &str, changes: Value) -> Value {
    let parts = graph.as_object_mut().unwrap().values_mut().filter_map(Value::as_array_mut);
    let lists = parts.flatten().flat_map(|item| match item {
        Value::Array(step) => step.iter_mut(),
        node => std::slice::from_mut(node).iter_mut(),
    });
    let found = lists.filter(|found| found["name"] == node);
    assert!(
        found.map(|found| merge(found, changes.clone())).count() > 0,
        "no node is named {node}"
    );
    graph
}

fn merge(object: &mut Value, changes: Value) {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
}

/// A model that reads tokens gets three levels of 64 codes, and a suffix of one token.
pub fn plan(graph: Value, policy: &str) -> Plan {
    let graph: Graph = serde_json::from_value(graph).unwrap();
    let level =
        |i: u32| Level { codes: 64, tokens: Some((0..64u32).map(|code| 64 * i + code).collect()) };
    let vocabulary =
        Vocabulary { levels: (1..4u32).map(level).collect(), suffix: vec![1], max_context: 40 };
    let vocabulary = graph.codes.is_none().then_some(&vocabulary);
    Plan::new(&graph, &Policy::from_yaml(policy).unwrap(), vocabulary).unwrap()
}

/// How many of a program's nodes pass `test`.
pub fn count<F: Operator>(program: &Program<F>, test: impl Fn(&Op<F>) -> bool) -> usize {
    program.nodes().filter(|node| test(&node.op)).count()
}

/// The names of the nodes of one stage that pass `test`.
pub fn names<F>(program: &Program<F>, stage: usize, test: impl Fn(&Op<F>) -> bool) -> Vec<&str> {
    let nodes = program.stages[stage].nodes.iter().filter(|node| test(&node.op));
    nodes.map(|node| &program[node.out].name[..]).collect()
}
