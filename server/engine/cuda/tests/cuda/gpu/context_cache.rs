//! A cached context gives the answer of a computed one, bit for bit.

use recogem_bench::Workload;
use recogem_contract::{Dtype, Graph, Level, Plan, Policy, Tensor, Vocabulary};
use recogem_engine::{Artifacts, Device, Events, Model, Query, context_cache::Match};
use recogem_engine_cuda::{CatalogSize, Cuda, Target, footprint};
use recogem_engine_reference::{check_cached_traffic, fresh_query, starting_like};
use recogem_engine_stages::testing::{self, qwen3, t5};
use serde_json::{Value, json};

use super::{refit, with_random_vectors};

const POLICY: &str = "beam: 6, max_batch: 4, profiles: {free: {constrain: false, beam: 3}}";

fn check_traffic(plan: Plan, causal: bool, seed: u64) {
    let cached = footprint(&plan, &CatalogSize::default(), Target::HOPPER).unwrap().cached.unwrap();
    assert_eq!(cached.by == Match::Prefix, causal, "graph {seed}");
    let limit = 8 * cached.bytes(plan.contract.max_context()) as u64;
    let first = with_random_vectors(plan);
    let second = first.weights.keys().fold(first.clone(), |next, name| refit(&next, name));
    let cuda = Cuda::open().unwrap().with_context_cache(Some(limit));
    check_cached_traffic(&cuda, [&first, &second], limit, seed);
}

#[test]
#[ignore = "needs a GPU"]
fn any_traffic_gets_the_uncached_answers_through_swaps_and_evictions() {
    for (seed, (graph, causal)) in (0..).zip(testing::costly_contexts()) {
        check_traffic(testing::plan(graph, &format!("{{{POLICY}}}")), causal, seed);
    }
}

/// With contexts this long and wide, a hit and a miss run in buckets whose tiles differ.
fn check_long_contexts(graph: Value, precision: &str, causal: bool) {
    let graph: Graph = serde_json::from_value(graph).unwrap();
    let levels = vec![Level { codes: 256, tokens: None }; 3];
    let vocabulary = Vocabulary { levels, suffix: Vec::new(), max_context: 900 };
    let policy = Policy::from_yaml(&format!("{{{POLICY}, precision: {precision}}}")).unwrap();
    check_traffic(Plan::new(&graph, &policy, Some(&vocabulary)).unwrap(), causal, 1);
}

#[test]
#[ignore = "needs a GPU"]
fn a_prompt_rounds_alike_in_every_bucket() {
    check_long_contexts(wide_qwen3(), "bf16", true);
}

#[test]
#[ignore = "needs a GPU"]
fn it_rounds_alike_in_fp8() {
    check_long_contexts(wide_qwen3(), "fp8", true);
}

fn wide_qwen3() -> Value {
    qwen3(json!({"hidden_size": 1184, "intermediate_size": 4000, "head_dim": 128}))
}

#[test]
#[ignore = "needs a GPU"]
fn so_do_a_window_and_an_encoder() {
    let window = json!({"use_sliding_window": true, "max_window_layers": 0, "sliding_window": 150,
        "num_attention_heads": 16});
    check_long_contexts(qwen3(window), "bf16", true);
    check_long_contexts(t5(json!({"d_model": 1024, "d_ff": 1024})), "bf16", false);
}

fn version(graph: Value) -> Artifacts {
    Workload::randomized(testing::plan(graph, "{beam: 3, constrain: false, max_batch: 1}"))
}

/// The tokens that a search takes from the cache.
fn reused(cuda: &Cuda, model: &dyn Model, query: &Query) -> u64 {
    let reused = || cuda.context_cache().unwrap().usage().reused;
    let before = reused();
    model.search(0, &[query]).unwrap();
    reused() - before
}

#[test]
#[ignore = "needs a GPU"]
fn the_longest_prefix_is_found_under_the_same_weights_alone() {
    let (cuda, version) = (Cuda::open().unwrap(), version(qwen3(json!({}))));
    let (model, contract) = (cuda.stage(&version).unwrap(), &version.plan.contract);
    let first = fresh_query(contract, 1, 30);
    let branch = starting_like(fresh_query(contract, 2, 30), &first, 21);
    let grown = starting_like(fresh_query(contract, 3, 35), &first, 30);
    let hits = [&first, &first, &branch, &grown].map(|query| reused(&cuda, &*model, query));
    assert_eq!(hits, [0, 29, 21, 30]);
    let next = [&version, &refit(&version, "model.embed_tokens.weight")].map(|v| cuda.stage(v));
    drop(model);
    assert_eq!(next.map(|model| reused(&cuda, &*model.unwrap(), &first)), [29, 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn no_context_that_overflows_is_stored() {
    let (mut version, name) = (version(qwen3(json!({}))), "model.embed_tokens.weight");
    let (mut values, shape) = (version.weights[name].to_f32(), version.weights[name].shape.clone());
    values[7 * shape[1]..8 * shape[1]].fill(f32::INFINITY);
    let bytes = bytemuck::cast_slice(&values).to_vec().into();
    version.weights.insert(name.into(), Tensor::new(Dtype::F32, shape, bytes));
    let query = |last| {
        let ids = Vec::from_iter((20..40).chain([last]));
        let inputs = vec![Events { len: ids.len(), ids, dense: Vec::new() }];
        Query { inputs, ..fresh_query(&version.plan.contract, 0, 1) }
    };
    let cuda = Cuda::open().unwrap();
    let model = cuda.stage(&version).unwrap();
    assert_eq!([7, 8, 9].map(|last| reused(&cuda, &*model, &query(last))), [0, 0, 20]);
}
