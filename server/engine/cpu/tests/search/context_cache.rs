//! A cached context gives the answer of a computed one, bit for bit.

use std::sync::Arc;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use recogem_contract::Trie;
use recogem_engine::{Artifacts, ContextUsage, Device, Events, Query, Rules, context_cache::Match};
use recogem_engine_cpu::{Cpu, cached, optimize};
use recogem_engine_reference::{
    check_cached_traffic, fresh_query as fresh, small_catalog, starting_like,
};
use recogem_engine_stages::testing::{self, lazy, qwen3, t5};
use serde_json::{Value, json};

use crate::artifacts;

/// The seeds decide its weights and its catalog.
fn version(graph: Value, weights: u64, catalog: u32) -> Artifacts {
    let policy = "{beam: 6, max_batch: 4, profiles: {free: {constrain: false, beam: 3}}}";
    let (plan, mut rng) = (Arc::new(testing::plan(graph, policy)), StdRng::seed_from_u64(weights));
    let sids = small_catalog(catalog);
    let trie = Trie::from_sorted(3, sids.iter().map(|sid| &sid[..]));
    artifacts(plan, trie, |_, _| rng.random_range(-0.5..0.5))
}

fn usage(cpu: &Cpu) -> ContextUsage {
    cpu.context_cache().unwrap().usage()
}

/// The tokens that a search takes from the cache.
fn reused(cpu: &Cpu, model: &dyn recogem_engine::Model, query: &Query) -> u64 {
    let before = usage(cpu).reused;
    model.search(0, &[query]).unwrap();
    usage(cpu).reused - before
}

#[test]
fn any_traffic_gets_the_uncached_answers_through_swaps_and_evictions() {
    for (seed, (graph, causal)) in (0..).zip(testing::costly_contexts()) {
        let versions = [0, 1].map(|weights| version(graph.clone(), weights, 0));
        let cached = cached(&optimize(&versions[0].plan)).unwrap();
        assert_eq!(cached.by == Match::Prefix, causal, "graph {seed}");
        let limit = 6 * cached.bytes(versions[0].plan.contract.max_context()) as u64;
        check_cached_traffic(&Cpu::with_context_cache(limit), versions.each_ref(), limit, seed);
    }
}

#[test]
fn a_causal_model_resumes_after_the_longest_prefix_and_any_other_needs_the_whole() {
    for (graph, expected) in [(qwen3(json!({})), [0, 29, 21, 30]), (t5(json!({})), [0, 30, 0, 0])] {
        let (cpu, version) = (Cpu::new(), version(graph, 0, 0));
        let (model, contract) = (cpu.stage(&version).unwrap(), &version.plan.contract);
        let first = fresh(contract, 1, 30);
        let branch = starting_like(fresh(contract, 2, 30), &first, 21);
        let grown = starting_like(fresh(contract, 3, 35), &first, 30);
        let hits = [&first, &first, &branch, &grown].map(|query| reused(&cpu, &*model, query));
        assert_eq!(hits, expected);
        let apart = Query { rules: Rules::default(), ..first };
        assert_eq!(reused(&cpu, &*model, &apart), 0);
    }
}

#[test]
fn contexts_outlive_a_catalog_but_not_their_weights() {
    let cpu = Cpu::new();
    let stage = |weights, catalog| cpu.stage(&version(t5(json!({})), weights, catalog)).unwrap();
    let query = fresh(&version(t5(json!({})), 0, 0).plan.contract, 0, 30);
    let first = stage(0, 0);
    assert_eq!(reused(&cpu, &*first, &query), 0);
    let (new_catalog, refit) = (stage(0, 1), stage(1, 0));
    drop(first);
    assert_eq!(reused(&cpu, &*new_catalog, &query), 30);
    assert_eq!(reused(&cpu, &*refit, &query), 0);
    let both = usage(&cpu).bytes;
    drop(new_catalog);
    assert_eq!(usage(&cpu).bytes, both / 2);
    cpu.context_cache().unwrap().set_room(0);
    assert_eq!((usage(&cpu).bytes, reused(&cpu, &*refit, &query)), (0, 0));
}

#[test]
fn the_context_that_was_used_longest_ago_goes_first() {
    let (cpu, version) = (Cpu::new(), version(t5(json!({})), 0, 0));
    let model = cpu.stage(&version).unwrap();
    let [a, b, c] = [1, 2, 3].map(|seed| fresh(&version.plan.contract, seed, 30));
    assert_eq!([&a, &b].map(|query| reused(&cpu, &*model, query)), [0, 0]);
    cpu.context_cache().unwrap().set_room(usage(&cpu).bytes);
    let hits = [&a, &c, &a, &b].map(|query| reused(&cpu, &*model, query));
    assert_eq!(hits, [30, 0, 30, 0]);
}

#[test]
fn a_token_that_overflows_spoils_no_context_that_shares_its_start() {
    let plan = Arc::new(testing::plan(qwen3(json!({})), "{beam: 3, constrain: false}"));
    let mut rng = StdRng::seed_from_u64(0);
    let version = artifacts(plan.clone(), Trie::from_sorted(3, []), |name, i| match name {
        "model.embed_tokens.weight" if i / 96 == 7 => f32::INFINITY,
        _ => rng.random_range(-0.5..0.5),
    });
    let query = |last| {
        let ids = Vec::from_iter((20..40).chain([last]));
        let inputs = vec![Events { len: ids.len(), ids, dense: Vec::new() }];
        Query { inputs, ..fresh(&plan.contract, 0, 1) }
    };
    let model = Cpu::new().stage(&version).unwrap();
    let found = [7, 8].map(|last| model.search(0, &[&query(last)]).unwrap()[0].scores.len());
    assert_eq!(found, [0, 3]);
}

#[test]
fn a_context_of_only_look_ups_and_projections_is_not_kept() {
    assert_eq!(cached(&optimize(&testing::plan(lazy(json!({})), ""))), None);
}
