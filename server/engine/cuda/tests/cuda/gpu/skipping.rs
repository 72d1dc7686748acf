//! Rows that cannot change the answer are not run. The reference's cases cover the policy's parts,
//! with models that have no keys and values; the others here have them.

use recogem_bench::Workload;
use recogem_contract::{Digest, Trie};
use recogem_engine::{
    Artifacts, Device, Query, Ranking,
    benchmark::{BatchSize, BenchDevice, BenchModel},
};
use recogem_engine_cpu::Cpu;
use recogem_engine_cuda::Cuda;
use recogem_engine_reference::{check_floor, fresh_query};
use recogem_engine_stages::testing::{self, lazy, qwen3, unusual};
use serde_json::{Value, json};

use super::{mean_agreement, with_random_vectors};

/// A batch's rankings, and the rows that it ran.
fn run(model: &dyn BenchModel, queries: &[Query]) -> (Vec<Ranking>, u64) {
    let before = model.rows().unwrap();
    let rankings = model.search(0, &Vec::from_iter(queries)).unwrap();
    (rankings, model.rows().unwrap() - before)
}

#[test]
#[ignore = "needs a GPU"]
fn narrow_passes_and_those_that_follow_them_change_no_result() {
    let rows = check_floor(&Cuda::open().unwrap().narrowing_eagerly(), 32, 0..6);
    let fewer = rows.iter().filter(|[floored, plain]| floored < plain).count();
    // Only later passes can run more rows than the plain search.
    let more = rows.iter().filter(|[floored, plain]| floored > plain).count();
    println!("of {} batches, {fewer} ran fewer rows and {more} more", rows.len());
    assert!(fewer.min(more) >= 20);
}

fn with_catalog(version: Artifacts, sids: &[&[u32]]) -> Artifacts {
    let trie = Trie::from_sorted(3, sids.iter().copied());
    Artifacts { trie, catalog: Digest::of(format!("{sids:?}").as_bytes()), ..version }
}

#[test]
#[ignore = "needs a GPU"]
fn under_the_legal_softmax_a_prefix_with_one_sid_has_no_row() {
    // Only [0] and [0, 1] have several SIDs under them. [3, 0] has two items, and one SID.
    let sids: &[&[u32]] = &[&[0, 1, 2], &[0, 1, 3], &[0, 4], &[2], &[3, 0, 0], &[3, 0, 0]];
    let rows = |softmax| {
        let plan = testing::plan(lazy(json!({})), &format!("{{softmax: {softmax}, max_batch: 1}}"));
        let query = fresh_query(&plan.contract, 0, 9);
        let version = with_catalog(Workload::randomized(plan), sids);
        run(&*Cuda::open().unwrap().stage_for(&version, &[]).unwrap(), &[query]).1
    };
    assert_eq!(rows("legal"), 1 + 1 + 1);
    // Finished SIDs have none under any softmax.
    assert_eq!(rows("level"), 1 + 2 + 2);
}

/// Full batches whose requests have all, some or none of their rows live, in wide and narrow buckets.
fn check_live_rows(graph: Value, keys: &str) {
    let plan =
        testing::plan(graph, &format!("{{beam: 512, max_batch: 8, softmax: legal, {keys}}}"));
    let contract = plan.contract.clone();
    // About half of the prefixes of two codes have one SID under them.
    let sid = |i: u32| [i / 64 / 3, i / 3 % 64, i % 3].map(|code| code % 64);
    let codes = contract.levels.iter().map(|level| level.codes as u32).min().unwrap();
    let sids = (0..64 * 64 * 3).filter(|i| i % 3 == 0 || i % 7 < 3).map(sid);
    let sids = Vec::from_iter(sids.filter(|sid| sid.iter().all(|&code| code < codes)));
    let version =
        with_catalog(with_random_vectors(plan), &Vec::from_iter(sids.iter().map(|sid| &sid[..])));
    let size = BatchSize { queries: 8, tokens: 8 * contract.max_context(), narrow: true };
    let model = Cuda::open().unwrap().narrowing_eagerly().stage_for(&version, &[size]).unwrap();
    let cpu = Cpu::new().stage(&version).unwrap();
    let (least_overlap, most_error) = if keys.contains("fp8") { (0.7, 0.4) } else { (0.9, 0.06) };
    let check = |round: u64, edit: &dyn Fn(usize, &mut Query)| {
        let mut queries = Vec::from_iter((0..8).map(|i| fresh_query(&contract, 8 * round + i, 9)));
        queries.iter_mut().enumerate().for_each(|(i, query)| edit(i, query));
        let (mut exact, (found, rows)) =
            (cpu.search(0, &Vec::from_iter(&queries)).unwrap(), run(&*model, &queries));
        for (exact, top_k) in exact.iter_mut().zip(queries.iter().filter_map(|q| q.rules.top_k)) {
            exact.codes.truncate(3 * top_k);
            exact.scores.truncate(top_k);
        }
        let (overlap, error) = mean_agreement(&exact, &found);
        println!("round {round}: {rows} rows, overlap {overlap}, error {error}");
        assert!(overlap >= least_overlap && error < most_error);
        rows
    };
    let whole = check(0, &|_, _| {});
    assert!(whole < 8 * (1 + 64 + 512));
    assert!(check(1, &|_, query| query.beam = 100) < whole);
    assert!(check(2, &|i, query| query.beam = [512, 20, 70][i % 3]) < whole);
    assert_eq!(check(3, &|_, query| query.rules.prefix = vec![0, 0]), 8 * 3);
    let floored = (4..12).map(|round| check(round, &|_, query| query.rules.top_k = Some(20)));
    assert!(floored.skip(1).sum::<u64>() < 7 * whole * 2 / 3);
}

#[test]
#[ignore = "needs a GPU"]
fn live_rows_give_the_cpus_results() {
    let moe = json!({"first_layer": 1, "experts": 5, "top_k": 2, "width": 36, "shared_width": 20});
    for graph in [lazy(json!({"moe": moe})), qwen3(json!({})), unusual()] {
        check_live_rows(graph, "precision: bf16");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn live_rows_give_them_in_fp8() {
    check_live_rows(lazy(json!({"d_model": 512, "heads": 8})), "precision: fp8");
}
