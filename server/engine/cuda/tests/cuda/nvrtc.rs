use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::Path,
};

use rayon::prelude::*;
use recogem_bench::Workload;
use recogem_contract::{
    PerStep, Plan, Policy,
    Precision::{self, Bf16, Fp8},
};
use recogem_engine::benchmark::BatchSize;
use recogem_engine_cuda::{Target, kernels, kernels_for};
use recogem_engine_stages::testing::{self, unusual};
use recogem_kernels_cuda::{Cubin, Kernel};
use serde_json::json;

use crate::models::{ARCHITECTURES, SMALL, busy_experts, extremes, plan, small, wide_post_norm};

/// Between them, the profiles use every policy part, and every kind of softmax.
const PROFILES: &str = "
    profiles:
      catalog: {constrain: true}
      legal: {constrain: true, softmax: legal, boost: {column: c, weight: 1}, margin: 5}
      sampled: {sample: true, temperature: 0.8, level_weight: 0.9, repetition_penalty: 1.3}
      limited: {constrain: true, max_children: 4, sibling_penalty: 0.2, quota: {depth: 1, max: 8}}
      nucleus: {softmax: level, top_p: 0.9, max_children: 2}
";

/// The most registers of one block, on every architecture.
const REGISTERS: usize = 64 << 10;

/// The figure before `label` in the compiler's report.
fn reported(log: &str, label: &str) -> usize {
    log.split_once(label).unwrap().0.rsplit(' ').next().unwrap().parse().unwrap()
}

/// A kernel may keep up to `max_spilled` bytes of spilled registers on its stack, and nothing else.
fn compile(kernels: &BTreeSet<Kernel>, target: Target, max_spilled: usize) {
    let faults = kernels.iter().par_bridge().filter_map(|kernel| {
        let Cubin { bytes, log } = kernel.compile(target).unwrap_or_else(|error| panic!("{error}"));
        // The compiler only notes a serialised wgmma pipeline, or an array that has left the
        // registers, and either costs a kernel much of its speed.
        let spills = reported(&log, " bytes spill stores") > 0;
        let max_stack = if spills { max_spilled } else { 0 };
        let fast = reported(&log, " bytes stack frame") <= max_stack && !log.contains("serialized");
        let clean = bytes.starts_with(b"\x7fELF") && !log.contains("warning");
        let fixed = if log.contains(" bytes smem") { reported(&log, " bytes smem") } else { 0 };
        let registers = reported(&log, " registers").next_multiple_of(8) * kernel.threads;
        let fits =
            fixed + kernel.shared <= target.capabilities.shared_bytes && registers <= REGISTERS;
        (!fast || !clean || !fits).then(|| format!("{kernel}: {log}"))
    });
    let faults: Vec<_> = faults.collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// The stems of the CUDA sources under a folder.
fn sources(folder: &Path) -> Vec<String> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let found = paths.flat_map(|path| match path.extension() {
        None => sources(&path),
        Some(kind) if kind == "cu" => vec![path.file_stem().unwrap().to_str().unwrap().into()],
        Some(_) => vec![],
    });
    found.collect()
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_every_architecture() {
    let mut compiled = BTreeSet::new();
    for (arch, precision) in [
        ("sm_80", Bf16),
        ("sm_89", Bf16),
        ("sm_89", Fp8),
        ("sm_90", Bf16),
        ("sm_90", Fp8),
        ("sm_120", Fp8),
    ] {
        let target: Target = arch.parse().unwrap();
        let imported = SMALL.into_iter().map(|name| plan(name, 1, precision));
        let policy = format!("{{beam: 20, max_batch: 1, precision: {}}}", json!(precision));
        let plans = imported.chain([testing::plan(unusual(), &policy)]);
        let all = BTreeSet::from_iter(plans.flat_map(|plan| kernels(&plan, target).unwrap()));
        // Blackwell's compiler spills a few registers of attention with small heads.
        compile(&all, target, if target.arch < 100 { 0 } else { 64 });
        compiled.extend(all.iter().map(|kernel| kernel.name.to_owned()));
    }
    // Of the cards without wgmma, only sm_100 and its kin run experts on cuBLASLt, or widen FP8.
    let target = "sm_100".parse().unwrap();
    for precision in [Bf16, Fp8] {
        let mut all = BTreeSet::from_iter(kernels(&busy_experts(precision), target).unwrap());
        all.retain(|kernel| ["dispatch", "scatter", "grouped"].contains(&kernel.name));
        compile(&all, target, 0);
        compiled.extend(all.iter().map(|kernel| kernel.name.to_owned()));
    }
    let ops = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../kernels/cuda/src/ops");
    assert_eq!(compiled, BTreeSet::from_iter(sources(ops.as_ref())));
}

/// The benchmarks' models at batches of up to 32, and the small ones under every part of a policy.
fn large_batches_and_all_parts(precision: Precision) -> Vec<Plan> {
    let policy =
        Policy { precision: PerStep::All(precision), ..Policy::from_yaml(PROFILES).unwrap() };
    let of = |file: &str, name| Workload::find(file, name).unwrap().plan(&policy).unwrap();
    let large = ["lazy-4b-moe", "qwen3-1.7b"].map(|name| plan(name, 32, precision));
    let with_parts = SMALL.map(|name| of(&small().to_string(), name));
    let mut sliding = small();
    let config = &mut sliding["qwen3"]["config"];
    (config["use_sliding_window"], config["sliding_window"]) = (true.into(), 2.into());
    config["max_window_layers"] = 0.into();
    [
        of(Workload::BUILT_IN, "lazy-0.2b"),
        of(&sliding.to_string(), "qwen3"),
        wide_post_norm(precision),
    ]
    .into_iter()
    .chain(large)
    .chain(with_parts)
    .collect()
}

/// Each pair of a kernel's constants that are both set. A switch that is off is not printed.
fn switch_pairs(kernel: &Kernel) -> Vec<String> {
    let text = kernel.to_string();
    let set = Vec::from_iter(text.split(' ').filter_map(|word| Some(word.split_once('=')?.0)));
    set.iter().flat_map(|a| set.iter().map(move |b| format!("{} {a} {b}", kernel.name))).collect()
}

/// Those plans have thousands of kernels. Most differ only in sizes, so a few cover every pair of
/// switches that any of them sets.
#[test]
#[ignore = "needs NVRTC"]
fn every_pair_of_switches_in_large_batches_and_under_every_part_compiles() {
    const MAX_COMPILED: usize = 80;
    for (arch, precisions) in [("sm_80", &[Bf16][..]), ("sm_89", &[Fp8]), ("sm_90", &[Bf16, Fp8])] {
        let (target, sizes) = (
            arch.parse().unwrap(),
            [1, 8].map(|n| BatchSize { queries: n, tokens: 500 * n, narrow: false }),
        );
        let plans = precisions.iter().flat_map(|&precision| large_batches_and_all_parts(precision));
        let all =
            BTreeSet::from_iter(plans.flat_map(|plan| kernels_for(&plan, target, &sizes).unwrap()));
        let mut all = Vec::from_iter(all.into_iter().map(|kernel| (switch_pairs(&kernel), kernel)));
        all.sort_by_key(|(pairs, _)| std::cmp::Reverse(pairs.len()));
        let (total, mut covered) = (all.len(), HashSet::new());
        let new_pairs = all.into_iter().filter_map(|(pairs, kernel)| {
            let before = covered.len();
            covered.extend(pairs);
            (covered.len() > before).then_some(kernel)
        });
        let chosen = BTreeSet::from_iter(new_pairs);
        println!("{arch}: {} of {total} kernels", chosen.len());
        assert!(chosen.len() <= MAX_COMPILED, "{} kernels would take too long", chosen.len());
        // The widest GEMM tiles, and `merge`, use every register that their blocks allow.
        compile(&chosen, target, 64);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_widest_beam_compiles_within_each_architectures_limits() {
    let sizes = [BatchSize { queries: 1, tokens: 700, narrow: false }];
    for arch in ARCHITECTURES {
        let target = arch.parse().unwrap();
        let all = extremes(1).map(|plan| kernels_for(&plan, target, &sizes).unwrap());
        // Of each source, the variant with the most shared memory, for each place of the tallies.
        let mut all = all.concat();
        all.sort_by_key(|kernel| kernel.shared);
        let kind = |kernel: &Kernel| (kernel.name, kernel.to_string().contains("GLOBAL_TALLIES"));
        let largest = HashMap::<_, _>::from_iter(all.into_iter().map(|k| (kind(&k), k)));
        // Spills cost speed but do not stop a launch. Attention with heads of 256 has some on sm_100.
        compile(&largest.into_values().collect(), target, usize::MAX);
    }
}
