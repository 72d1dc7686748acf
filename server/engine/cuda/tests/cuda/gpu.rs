mod context_cache;
mod skipping;

use std::{
    collections::{BTreeSet, HashMap},
    thread,
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use recogem_bench::Workload;
use recogem_contract::{
    Digest, Dtype, MAX_BEAM, PerStep, Plan, Policy,
    Precision::{Bf16, Fp8},
    Tensor, Trie,
};
use recogem_engine::{
    Artifacts, Device, Error, Model, Query, Ranking, Rules, Scoring, SidTree,
    benchmark::{BatchSize, BenchDevice},
};
use recogem_engine_cpu::Cpu;
use recogem_engine_cuda::{Cuda, compile};
use recogem_engine_reference::{
    Sizes, check_hidden_items, check_random_cases, check_sampling, check_scoring,
};
use recogem_engine_stages::testing::{self, edited, lazy, qwen3};
use serde_json::json;

use crate::models::{SMALL, busy_experts, exported, plan, small, wide_post_norm};

fn card(portable: bool) -> Cuda {
    let cuda = Cuda::open().unwrap();
    if portable { cuda.portable() } else { cuda }
}

/// Its length depends on `seed`, and all its dense fields hold `number`.
fn query(artifacts: &Artifacts, seed: usize, number: f32) -> Query {
    let contract = &artifacts.plan.contract;
    let mut query = Query::synthetic(contract, seed as u64, |input| 1 + seed * 37 % input.max_len);
    query.inputs.iter_mut().for_each(|events| events.dense.fill(number));
    Query { beam: 10, ..query }
}

fn refit(artifacts: &Artifacts, tensor: &str) -> Artifacts {
    let mut next = artifacts.clone();
    let old = &artifacts.weights[tensor];
    let values: Vec<f32> = old.to_f32().into_iter().rev().collect();
    let bytes = bytemuck::cast_slice(&values).to_vec().into();
    next.weights.insert(tensor.into(), Tensor::new(Dtype::F32, old.shape.clone(), bytes));
    next
}

#[test]
#[ignore = "needs a GPU"]
fn a_published_engine_leaves_nothing_to_compile() {
    let mut artifacts = Workload::randomized(plan("lazy", 3, Bf16));
    let cuda = Cuda::open().unwrap().without_disk_cache();
    artifacts.engines = vec![compile(&artifacts.plan, cuda.target(), &|_, _| {}).unwrap().into()];
    let model = cuda.stage(&artifacts).unwrap();
    assert_eq!(model.compiled(), 0);
    assert_eq!(model.search(0, &[&query(&artifacts, 1, 0.5)]).unwrap()[0].scores.len(), 10);
}

#[test]
#[ignore = "needs a GPU, and a cache folder that can be written"]
fn what_one_device_compiled_the_next_finds_on_disk() {
    let artifacts = Workload::randomized(plan("lazy", 3, Bf16));
    let [first, second] = [(); 2].map(|()| Cuda::open().unwrap().stage(&artifacts).unwrap());
    assert_eq!(second.compiled(), 0);
    let query = query(&artifacts, 1, 0.5);
    let [first, second] = [first, second].map(|model| model.search(0, &[&query]).unwrap());
    assert!(agreement(&first[0], &second[0]).0 >= 0.9);
}

#[test]
#[ignore = "needs a GPU"]
fn a_refit_shares_all_but_what_changed_and_runs_beside_the_old_version() {
    let old = Workload::randomized(plan("lazy", 3, Bf16));
    let (new, query) = (refit(&old, "heads.1.weight"), query(&old, 2, 0.5));
    let cuda = Cuda::open().unwrap();
    let first = cuda.stage(&old).unwrap();
    let (alone, expected) = (cuda.memory().unwrap(), first.search(0, &[&query]).unwrap());
    thread::scope(|scope| {
        let staging = scope.spawn(|| {
            for _ in 0..20 {
                let second = cuda.stage(&new).unwrap();
                assert_eq!(second.compiled(), 0);
                assert_eq!(cuda.memory().unwrap() - alone, 2 * 64 * 128);
                assert_ne!(second.search(0, &[&query]).unwrap(), expected);
            }
        });
        while !staging.is_finished() {
            assert_eq!(first.search(0, &[&query]).unwrap(), expected);
        }
    });
    assert_eq!(cuda.memory(), Some(alone));
    drop(first);
    assert_eq!(cuda.memory(), Some(0));
}

#[test]
#[ignore = "needs a GPU"]
fn a_new_contract_is_warmed_beside_a_version_that_serves() {
    let [old, new] = [3, 7].map(|batch| Workload::randomized(plan("lazy", batch, Bf16)));
    let (cuda, query) = (Cuda::open().unwrap(), query(&old, 2, 0.5));
    let first = cuda.stage(&old).unwrap();
    let expected = first.search(0, &[&query]).unwrap();
    let second = thread::scope(|scope| {
        let staging = scope.spawn(|| cuda.stage(&new).unwrap());
        while !staging.is_finished() {
            assert_eq!(first.search(0, &[&query]).unwrap(), expected);
        }
        staging.join().unwrap()
    });
    assert_eq!(second.search(0, &[&query]).unwrap(), expected);
}

#[test]
#[ignore = "needs a GPU"]
fn closing_one_device_fails_no_staging_on_another() {
    let (cuda, version) = (Cuda::open().unwrap(), Workload::randomized(plan("lazy", 3, Bf16)));
    thread::scope(|scope| {
        let staging = scope.spawn(|| (0..5).try_for_each(|_| cuda.stage(&version).map(drop)));
        while !staging.is_finished() {
            drop(Cuda::open().unwrap());
        }
        assert_eq!(staging.join().unwrap(), Ok(()));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_of_a_batch_mate_or_an_earlier_batch_shows() {
    for (name, portable) in SMALL.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let artifacts = Workload::randomized(plan(name, 4, Bf16));
        let cuda = card(portable);
        let model = cuda.stage(&artifacts).unwrap();
        // The same lengths, so the same buckets and the same arithmetic. The mates overflow to NaN.
        let run = |number| -> Ranking {
            let queries = [
                query(&artifacts, 1, number),
                query(&artifacts, 2, 0.5),
                query(&artifacts, 3, number),
            ];
            model.search(0, &Vec::from_iter(&queries)).unwrap().swap_remove(1)
        };
        let expected = run(0.5);
        assert_eq!(expected.scores.len(), 10, "{name}");
        assert_eq!(run(f32::MAX), expected, "{name}");
        model.search(0, &[&query(&artifacts, 5, f32::MAX); 4]).unwrap();
        assert_eq!(run(0.5), expected, "{name}");
    }
}

/// The share of `exact`'s SIDs that are found, and their scores' mean error.
fn agreement(exact: &Ranking, found: &Ranking) -> (f32, f32) {
    let levels = exact.codes.len() / exact.scores.len();
    let scores: HashMap<_, _> = found.codes.chunks(levels).zip(&found.scores).collect();
    let both = exact.codes.chunks(levels).zip(&exact.scores);
    let errors =
        Vec::from_iter(both.filter_map(|(sid, score)| Some((*scores.get(sid)? - score).abs())));
    (
        errors.len() as f32 / exact.scores.len() as f32,
        errors.iter().sum::<f32>() / errors.len() as f32,
    )
}

/// Over the requests that `found` has.
fn mean_agreement(exact: &[Ranking], found: &[Ranking]) -> (f32, f32) {
    let (each, count) = (exact.iter().zip(found).map(|(a, b)| agreement(a, b)), found.len() as f32);
    each.fold((0.0, 0.0), |sum, (overlap, error)| (sum.0 + overlap / count, sum.1 + error / count))
}

/// Only a large batch has its head summed up, its heads of 128 halved and its experts in clusters.
#[test]
#[ignore = "needs a GPU"]
fn hopper_is_as_right_in_a_large_batch_as_for_a_lone_request() {
    let mut workloads = small();
    let config = &mut workloads["lazy"]["config"];
    (config["d_model"], config["heads"]) = (512.into(), 4.into());
    config["sid_vocab"] = [2048; 3].into();
    config["moe"] =
        json!({"first_layer": 0, "experts": 9, "top_k": 3, "width": 200, "shared_width": 300});
    let mut workload = Workload::find(&workloads.to_string(), "lazy").unwrap();
    workload.beam = 512;
    for (precision, least_overlap) in [(Bf16, 0.9), (Fp8, 0.7)] {
        let policy =
            Policy { max_batch: 16, precision: PerStep::All(precision), ..Policy::default() };
        let artifacts = Workload::randomized(workload.plan(&policy).unwrap());
        let queries =
            Vec::from_iter((0..16).map(|seed| Query { beam: 512, ..query(&artifacts, seed, 0.5) }));
        let queries = Vec::from_iter(&queries);
        let tokens = artifacts.plan.contract.max_context();
        let cuda = Cuda::open().unwrap();
        let model =
            cuda.stage_for(&artifacts, &[BatchSize { queries: 1, tokens, narrow: false }]).unwrap();
        let exact = Cpu::default().stage(&artifacts).unwrap().search(0, &queries).unwrap();
        let lone =
            Vec::from_iter(queries.iter().flat_map(|&query| model.search(0, &[query]).unwrap()));
        let together = model.search(0, &queries).unwrap();
        let [lone, together] = [lone, together].map(|found| mean_agreement(&exact, &found));
        println!("{precision:?}: overlap and error {lone:?} alone, {together:?} in a batch");
        assert!(lone.0.min(together.0) >= least_overlap && together.1 <= 1.25 * lone.1);
    }
}

/// Random weights in which gains and biases vary too, and biases do not add up to zero.
fn with_random_vectors(plan: Plan) -> Artifacts {
    let (mut artifacts, mut rng) = (Workload::randomized(plan), SmallRng::seed_from_u64(0));
    for (name, tensor) in artifacts.weights.iter_mut().filter(|(_, t)| t.shape.len() == 1) {
        let range = if name.ends_with("bias") { -0.3..0.5 } else { 0.5..1.5f32 };
        let values = Vec::from_iter((0..tensor.shape[0]).map(|_| rng.random_range(range.clone())));
        let bytes = bytemuck::cast_slice(&values).to_vec().into();
        *tensor = Tensor::new(Dtype::F32, tensor.shape.clone(), bytes);
    }
    artifacts
}

/// Compares a batch of ragged requests, and its first request alone, with the CPU's results.
fn check_against_cpu(name: &str, plan: Plan, portable: bool) {
    let (contract, cuda) = (plan.contract.clone(), card(portable));
    let (least_overlap, most_error) = match contract.flows[0].steps[0].precision {
        Bf16 => (0.9, 0.06),
        Fp8 => (0.7, 0.4),
    };
    let query = |seed| {
        Query::synthetic(&contract, seed as u64, |input| (3 + seed * 37) % (input.max_len + 1))
    };
    let (queries, mut artifacts) =
        (Vec::from_iter((1..=contract.max_batch).map(query)), with_random_vectors(plan));
    let queries = Vec::from_iter(&queries);
    let trees = add_likely_sids(&mut artifacts, &queries);
    let cpu = Cpu::new().stage(&artifacts).unwrap();
    let exact = cpu.search(0, &queries).unwrap();
    let lone = BatchSize { queries: 1, tokens: queries[0].token_count(&contract), narrow: false };
    let model = cuda.stage_for(&artifacts, &[lone]).unwrap();
    for count in [1, queries.len() - 1, queries.len()] {
        let found = model.search(0, &queries[..count]).unwrap();
        let (overlap, error) = mean_agreement(&exact, &found);
        println!("{name}, batch {count}, portable {portable}: overlap {overlap}, error {error}");
        assert!(overlap >= least_overlap && error < most_error, "{name}");
    }
    check_scores(name, &trees, [&*cpu, &*model], &queries, most_error);
}

/// For three queries, the SIDs that one, two and more than a batch of searches find, each under one of
/// the query's best first codes. Like a search's results they are likely SIDs, whose logits round finely.
/// `artifacts` gets them as its catalog.
fn add_likely_sids(artifacts: &mut Artifacts, queries: &[&Query]) -> [SidTree; 3] {
    let (cpu, contract) = (Cpu::new().stage(artifacts).unwrap(), &artifacts.plan.contract);
    let search = |query: &Query, prefix: Vec<u32>| {
        let query = Query { rules: Rules { prefix, ..Rules::default() }, ..query.clone() };
        let found = cpu.search(0, &[&query]).unwrap().remove(0);
        Vec::from_iter(found.iter().map(|(sid, _)| sid.to_vec()))
    };
    let sids = [(0, 1), (1, 2), (2, contract.max_batch + 2)].map(|(number, searches)| {
        let (query, mut seen) = (queries[number], BTreeSet::new());
        let best = search(query, Vec::new()).into_iter().map(|sid| sid[0]).chain(0..);
        let firsts = best.filter(|&code| seen.insert(code)).take(searches);
        BTreeSet::from_iter(firsts.flat_map(|code| search(query, vec![code])))
    });
    let all = BTreeSet::from_iter(sids.iter().flatten().map(Vec::as_slice));
    artifacts.catalog = Digest::of(format!("{all:?}").as_bytes());
    artifacts.trie = Trie::from_sorted(contract.levels.len(), all);
    let tree = |sids: &BTreeSet<Vec<u32>>| {
        SidTree::new(&artifacts.trie, &contract.flows[0], sids.iter().map(Vec::as_slice)).unwrap()
    };
    sids.each_ref().map(tree)
}

/// Compares two engines' scores of given SIDs. The first two queries share a run of the steps, with two
/// pieces for the second. The third query takes several runs.
fn check_scores(
    name: &str,
    trees: &[SidTree],
    engines: [&dyn Model; 2],
    queries: &[&Query],
    most_error: f32,
) {
    let batch = queries.iter().zip(trees).map(|(query, sids)| Scoring { query, sids });
    let [exact, found] =
        engines.map(|engine| engine.score(0, &Vec::from_iter(batch.clone())).unwrap());
    for (exact, found) in exact.iter().zip(&found) {
        let (overlap, error) = agreement(exact, found);
        println!("{name}, {} given SIDs: error {error}", exact.scores.len());
        assert!(overlap == 1.0 && error < most_error, "{name}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn importers_graphs_give_the_cpus_results() {
    for (name, portable) in SMALL.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        check_against_cpu(name, plan(name, 4, Bf16), portable);
    }
}

/// The portable attention looks for a block's request among 32 at a time.
#[test]
#[ignore = "needs a GPU"]
fn every_request_of_a_large_batch_of_prompts_gets_the_cpus_results() {
    let artifacts = Workload::randomized(plan("qwen3", 72, Bf16));
    let queries = Vec::from_iter((0..70).map(|seed| query(&artifacts, seed, 0.5)));
    let queries = Vec::from_iter(&queries);
    let exact = Cpu::new().stage(&artifacts).unwrap().search(0, &queries).unwrap();
    let tokens = queries.iter().map(|query| query.token_count(&artifacts.plan.contract)).sum();
    let size = BatchSize { queries: queries.len(), tokens, narrow: false };
    for portable in [false, true] {
        let cuda = card(portable);
        let found = cuda.stage_for(&artifacts, &[size]).unwrap().search(0, &queries).unwrap();
        for (exact, found) in exact.chunks(10).zip(found.chunks(10)) {
            let (overlap, error) = mean_agreement(exact, found);
            assert!(overlap >= 0.9 && error < 0.06, "portable {portable}: {overlap}, {error}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn exported_graphs_give_the_cpus_results() {
    for (keys, portable) in [
        ("softmax: model", true),
        ("softmax: model", false),
        ("softmax: level, temperature: 1.5", false),
    ] {
        for (name, plan) in exported(Bf16, &format!("beam: 64, max_batch: 5, {keys}")) {
            check_against_cpu(name, plan, portable);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn all_graphs_give_them_in_fp8() {
    let imported = SMALL.map(|name| (name, plan(name, 4, Fp8)));
    for (name, plan) in exported(Fp8, "beam: 64, max_batch: 5").into_iter().chain(imported) {
        check_against_cpu(name, plan, false);
    }
}

/// Where `mma.sync` is slow, staging runs both cuBLASLt's batch and our kernel, and keeps the faster.
#[test]
#[ignore = "needs a GPU"]
fn portable_experts_in_a_large_batch_give_the_cpus_results() {
    check_against_cpu("busy experts", busy_experts(Bf16), true);
}

#[test]
#[ignore = "needs a GPU"]
fn portable_experts_in_a_large_batch_give_them_in_fp8() {
    check_against_cpu("busy experts", busy_experts(Fp8), true);
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_folds_layer_norms_in_a_large_batch() {
    for precision in [Bf16, Fp8] {
        check_against_cpu("wide post-norm", wide_post_norm(precision), false);
    }
}

/// `python/tests` compares importers' windows with transformers. These are the ones that only a
/// `graph.json` can have: over the context alone, over the prefix alone, and with no prefill of step 0.
#[test]
#[ignore = "needs a GPU"]
fn windows_give_the_cpus_results() {
    let graphs = |window: Option<usize>| {
        let (lazy, keys) = (lazy(json!({"layers": 1})), json!({"window": window}));
        let qwen3 =
            edited(qwen3(json!({})), "model.layers.0.input_layernorm", json!({"eps": 1e-5}));
        [
            edited(lazy.clone(), "blocks.0.cross", keys.clone()),
            edited(lazy, "blocks.0.self", keys.clone()),
            edited(qwen3, "model.layers.1.self_attn", keys),
        ]
    };
    let artifacts = |graph| {
        Workload::randomized(testing::plan(graph, "{beam: 64, constrain: false, max_batch: 1}"))
    };
    let cards = [false, true].map(card);
    for (windowed, whole) in graphs(Some(2)).into_iter().zip(graphs(None)) {
        let (windowed, whole) = (artifacts(windowed), artifacts(whole));
        let query = Query { beam: 64, ..query(&windowed, 1, 0.5) };
        let rank = |device: &dyn Device, artifacts| {
            device.stage(artifacts).unwrap().search(0, &[&query]).unwrap().remove(0)
        };
        let exact = rank(&Cpu::new(), &windowed);
        let (_, of_no_window) = agreement(&exact, &rank(&Cpu::new(), &whole));
        for cuda in &cards {
            let (overlap, error) = agreement(&exact, &rank(cuda, &windowed));
            println!("overlap {overlap}, error {error}, and {of_no_window} with no window");
            assert!(overlap >= 0.9 && error < 0.06 && error < of_no_window / 2.0);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_version_too_large_for_the_card_is_refused_with_the_figures() {
    let mut artifacts = Workload::randomized(plan("lazy", 1, Bf16));
    let cuda = Cuda::open().unwrap();
    let live = cuda.stage(&artifacts).unwrap();
    let query = query(&artifacts, 1, 0.5);
    let mut workload = Workload::find(Workload::BUILT_IN, "lazy-0.2b").unwrap();
    workload.beam = 4096;
    let policy = Policy { max_batch: 1024, ..Default::default() };
    artifacts = Workload::randomized(workload.plan(&policy).unwrap());
    assert!(
        matches!(cuda.stage(&artifacts), Err(Error::NoRoom(why)) if why.contains("MB are free"))
    );
    assert_eq!(live.search(0, &[&query]).unwrap()[0].scores.len(), 10);
}

#[test]
#[ignore = "needs a GPU"]
fn random_policies_agree_with_the_reference_search() {
    println!("{:?}", check_random_cases(&Cuda::open().unwrap(), &Sizes::SMALL, 0..12));
}

#[test]
#[ignore = "needs a GPU"]
fn random_policies_agree_with_it_on_wide_beams() {
    println!("{:?}", check_random_cases(&Cuda::open().unwrap(), &Sizes::LARGE, 0..4));
}

/// Under `RECOGEM_KERNELS=sm_86`, these beams' tallies do not fit in shared memory.
#[test]
#[ignore = "needs a GPU"]
fn random_policies_agree_with_it_on_the_widest_beams() {
    let sizes = Sizes { beam: 3600..=MAX_BEAM, codes: 100..=200, requests: 2, ..Sizes::LARGE };
    println!("{:?}", check_random_cases(&Cuda::open().unwrap(), &sizes, 0..2));
}

#[test]
#[ignore = "needs a GPU"]
fn hidden_items_have_no_influence() {
    check_hidden_items(&Cuda::open().unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn sampling_has_the_distribution_of_draws_without_replacement() {
    println!("{:?}", check_sampling(&Cuda::open().unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn given_sids_and_log_probabilities_equal_the_reference() {
    let (several, over_a_batch) = check_scoring(&Cuda::open().unwrap(), &Sizes::SMALL, 0..6);
    assert!(several > over_a_batch && over_a_batch > 0, "{several} and {over_a_batch}");
}
