//! Workloads, sweeps and costs, on the CPU engine.

use std::time::Duration;

use recogem_bench::{Costs, Measured, Staged, Sweep, Workload};
use recogem_contract::{Policy, Precision::Bf16};
use recogem_engine::{Device, Events, Query, Rules};
use recogem_engine_cpu::Cpu;
use serde_json::json;

const CODES: usize = 1000;

fn lazy(beam: usize, levels: usize) -> Workload {
    let fields = [json!({"name": "item", "kind": "sid", "dim": 8})];
    let config = json!({
        "model_type": "lazy_decoder", "d_model": 64, "layers": 1, "heads": 2, "kv_groups": 2,
        "ffn_width": 96, "sid_vocab": vec![CODES; levels],
        "pathways": [{"name": "history", "max_len": 10, "fields": fields}],
    });
    serde_json::from_value(json!({"beam": beam, "config": config})).unwrap()
}

fn first(staged: &Staged) -> Measured {
    staged.sweep(Duration::ZERO, false).next().unwrap().unwrap()
}

fn flops(measured: &Measured) -> f64 {
    (1e12 * measured.tflops.unwrap() / measured.qps).round()
}

#[test]
fn logits_have_a_trained_models_spread_even_if_the_head_is_the_embedding() {
    let tied = json!({"beam": CODES, "levels": 1, "context": [10], "config": {
        "model_type": "qwen3", "vocab_size": CODES, "hidden_size": 64, "intermediate_size": 96,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
        "tie_word_embeddings": true,
    }});
    for workload in [lazy(CODES, 1), serde_json::from_value(tied).unwrap()] {
        let artifacts = Workload::randomized(workload.plan(&Policy::default()).unwrap());
        let events = Events { len: 10, ids: (0..10).collect(), dense: Vec::new() };
        let query = Query { inputs: vec![events], beam: CODES, rules: Rules::default() };
        let rankings = Cpu::new().stage(&artifacts).unwrap().search(0, &[&query]).unwrap();
        // A sixth of normal values lie over one deviation above the mean, and as many below.
        let scores = &rankings[0].scores;
        let deviation = (scores[CODES / 6] - scores[5 * CODES / 6]) / 2.0;
        assert!((2.6..3.4).contains(&deviation), "{deviation}");
    }
}

#[test]
fn flops_count_each_steps_own_rows() {
    let sweep = Sweep { batches: vec![2], ..Sweep::default() };
    let layer = 6 * 64 * 64 + 3 * 64 * 96 + 2 * 10 * 64;
    let row = layer + CODES * 64;
    let context = 10 * (8 * 3 * 64 + 64 * 64);
    let planned = first(&lazy(5, 3).stage(&Cpu::new(), Bf16, &sweep).unwrap());
    assert_eq!(flops(&planned), 2.0 * (context + (1 + 5 + 5) * row) as f64);
}

#[test]
fn a_sweep_runs_the_named_profile() {
    let policy = Policy::from_yaml("profiles: {narrow: {beam: 1}}").unwrap();
    let artifacts = Workload::randomized(lazy(5, 3).plan(&policy).unwrap());
    let stage = |profile: &str| {
        let sweep = Sweep { profile: Some(profile.into()), ..Sweep::default() };
        Staged::new(&Cpu::new(), &artifacts, &sweep)
    };
    let [wide, narrow] = ["default", "narrow"].map(|name| flops(&first(&stage(name).unwrap())));
    assert!(wide > 3.0 * narrow);
    let error = stage("wider").err().unwrap().to_string();
    assert_eq!(error, r#"no profile is named "wider"; there are ["default", "narrow"]"#);
}

#[test]
fn every_part_and_rule_is_compared_and_no_rule_shortens_a_ranking() {
    let costs = Costs::stage(&Cpu::new(), &lazy(12, 3), Bf16, 2, 20_000, 2).unwrap();
    let all: Vec<_> = costs.compare().flat_map(Result::unwrap).collect();
    let count = |name: &str| all.iter().filter(|compared| compared.case == name).count();
    assert_eq!((all[0].constrained, all[0].added_percent), (false, 0.0));
    assert_eq!(["plain", "quota", "prefix", "boost"].map(count), [2, 2, 2, 1]);
    let ruled = all.iter().filter(|c| c.case.contains("filter") || c.case.contains("exclusions"));
    assert_eq!(Vec::from_iter(ruled.map(|c| (c.constrained, c.shortest))), [(true, 12); 5]);
}
