use recogem_bench::Workload;
use recogem_contract::{MAX_BEAM, PerStep, Plan, Policy, Precision};
use recogem_engine_stages::testing::{self, gpt, post_norm, unusual};
use serde_json::json;

/// Between them, [`exported`] and [`busy_experts`], these use every kernel.
pub const SMALL: [&str; 3] = ["lazy", "t5", "qwen3"];

pub fn small() -> serde_json::Value {
    let fields = json!([
        {"name": "item", "kind": "sid", "dim": 5},
        {"name": "price", "kind": "dense", "dim": 3},
    ]);
    json!({
        "lazy": {"beam": 70, "config": {
            "model_type": "lazy_decoder", "d_model": 128, "layers": 2, "heads": 2, "kv_groups": 1,
            "ffn_width": 100, "sid_vocab": [50, 61],
            "pathways": [{"name": "a", "max_len": 9, "fields": fields}, {"name": "b", "max_len": 70, "fields": fields}],
            "moe": {"first_layer": 1, "experts": 5, "top_k": 2, "width": 36, "shared_width": 20},
        }},
        "t5": {"beam": 20, "levels": 2, "context": [40], "config": {
            "model_type": "t5", "vocab_size": 300, "d_model": 48, "d_kv": 24, "d_ff": 70, "num_layers": 1,
            "num_heads": 3, "decoder_start_token_id": 0,
        }},
        "qwen3": {"beam": 20, "levels": 2, "context": [700], "config": {
            "model_type": "qwen3", "vocab_size": 300, "hidden_size": 96, "intermediate_size": 130,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128,
        }},
    })
}

pub fn plan(name: &str, max_batch: usize, precision: Precision) -> Plan {
    let file = if SMALL.contains(&name) { small().to_string() } else { Workload::BUILT_IN.into() };
    let policy = Policy { max_batch, precision: PerStep::All(precision), ..Policy::default() };
    Workload::find(&file, name).unwrap().plan(&policy).unwrap()
}

/// Unconstrained searches of graphs that no importer writes. `keys` go into the policy.
pub fn exported(precision: Precision, keys: &str) -> [(&'static str, Plan); 3] {
    let policy = format!("{{constrain: false, precision: {}, {keys}}}", json!(precision));
    [("unusual", unusual()), ("post-norm", post_norm(128, 64)), ("gpt", gpt())]
        .map(|(name, graph)| (name, testing::plan(graph, &policy)))
}

/// Those of the manual's table of cards.
pub const ARCHITECTURES: [&str; 6] = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"];

/// The widest beam under the parts of a policy that need the most shared memory, and the widest head.
pub fn extremes(max_batch: usize) -> [Plan; 2] {
    let policy = format!(
        "
        max_batch: {max_batch}
        profiles:
          quota: {{quota: {{depth: 2, max: 8}}, max_children: 64, sibling_penalty: 0.2, margin: 5}}
          sampled: {{sample: true, temperature: 0.8, repetition_penalty: 1.3}}
        "
    );
    let mut file = small();
    file["lazy"]["config"]["sid_vocab"] = json!([8192, 8192, 8192]);
    file["qwen3"]["config"]["head_dim"] = 256.into();
    file["qwen3"]["levels"] = 3.into();
    ["lazy", "qwen3"].map(|name| {
        let mut workload = Workload::find(&file.to_string(), name).unwrap();
        workload.beam = MAX_BEAM;
        workload.plan(&Policy::from_yaml(&policy).unwrap()).unwrap()
    })
}

/// So wide a post-norm transformer that a full batch has the largest tiles, and its head summed up.
pub fn wide_post_norm(precision: Precision) -> Plan {
    let policy =
        format!("{{beam: 512, max_batch: 16, constrain: false, precision: {}}}", json!(precision));
    testing::plan(post_norm(1024, 2048), &policy)
}

/// The small lazy decoder, in so large a batch that its experts get over 128 rows each on average.
/// Where `mma.sync` is slow, cuBLASLt's batch then competes with our experts' kernel.
pub fn busy_experts(precision: Precision) -> Plan {
    let policy = format!("{{max_batch: 8, constrain: false, precision: {}}}", json!(precision));
    let workload = Workload::find(&small().to_string(), "lazy").unwrap();
    workload.plan(&Policy::from_yaml(&policy).unwrap()).unwrap()
}
