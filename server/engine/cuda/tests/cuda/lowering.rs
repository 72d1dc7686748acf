use rand::{RngExt, SeedableRng, rngs::SmallRng};
use recogem_contract::{
    Graph, Level, MAX_BATCH, PerStep, Plan, Policy,
    Precision::{Bf16, Fp8},
    Vocabulary,
};
use recogem_engine::benchmark::BatchSize;
use recogem_engine_cuda::{CatalogSize, Target, footprint, kernels, kernels_for};

use recogem_engine_stages::testing::{self, gpt, post_norm, unusual};

use crate::models::{ARCHITECTURES, SMALL, busy_experts, extremes, plan, small};

fn target(arch: &str) -> Target {
    arch.parse().unwrap()
}

#[test]
fn lazy_0_2b_at_batch_32_fits_in_4_gb() {
    let plan = plan("lazy-0.2b", 32, Bf16);
    let parameters: usize =
        plan.contract.weights.values().map(|shape| shape.iter().product::<usize>()).sum();
    for arch in ["sm_80", "sm_90"] {
        let bytes = footprint(&plan, &CatalogSize::default(), target(arch)).unwrap();
        assert!(bytes.weights.abs_diff(2 * parameters) < parameters / 50, "{bytes:?}");
        assert!(bytes.weights + bytes.arena < 4_000_000_000, "{bytes:?}");
    }
}

#[test]
fn cards_of_one_architecture_share_their_kernels() {
    let plan = plan("lazy-4b-moe", 4, Bf16);
    let smaller = Target { multiprocessors: 114, ..target("sm_90") };
    assert_eq!(kernels(&plan, smaller), kernels(&plan, target("sm_90")));
}

#[test]
fn keys_and_values_that_make_up_a_stacked_projection_are_not_copied_for_the_steps() {
    let copies = |graph| {
        let all = kernels(&testing::plan(graph, "max_batch: 1"), target("sm_90")).unwrap();
        all.iter().any(|kernel| kernel.name == "activate")
    };
    assert!(!copies(post_norm(128, 64)));
    assert!(copies(gpt()), "its queries would take a third more memory");
}

#[test]
fn experts_are_offered_to_cublaslt_only_with_many_rows_and_slow_mma() {
    let is_offered = |plan: &Plan, target| {
        kernels(plan, target).unwrap().iter().any(|kernel| kernel.name == "dispatch")
    };
    for precision in [Bf16, Fp8] {
        let busy = busy_experts(precision);
        assert!(is_offered(&busy, target("sm_100")));
        assert!(is_offered(&busy, target("sm_90").portable()));
        for arch in ["sm_89", "sm_90", "sm_120"] {
            assert!(!is_offered(&busy, target(arch)), "{arch}");
        }
        assert!(!is_offered(&plan("lazy", 1, precision), target("sm_100")));
    }
}

#[test]
fn fp8_is_refused_before_ada() {
    let error = kernels(&plan("lazy", 1, Fp8), target("sm_86")).unwrap_err();
    assert!(error.to_string().contains("`precision: fp8` needs"), "{error}");
}

/// Lowering checks each launch's shared memory and grid.
#[test]
fn the_widest_beam_in_the_largest_batch_fits_every_architecture() {
    let sizes =
        [1, MAX_BATCH].map(|queries| BatchSize { queries, tokens: 700 * queries, narrow: true });
    for plan in extremes(MAX_BATCH) {
        for arch in ARCHITECTURES {
            let all =
                kernels_for(&plan, target(arch), &sizes).unwrap_or_else(|e| panic!("{arch}: {e}"));
            let global = all.iter().any(|kernel| kernel.to_string().contains("GLOBAL_TALLIES"));
            assert_eq!(global, !["sm_90", "sm_100"].contains(&arch), "{arch}");
        }
    }
}

/// Lowering puts the arena at address zero, so a tensor map that started before it would panic.
#[test]
fn no_tensor_map_starts_before_the_arena() {
    for name in ["qwen3-1.7b", "lazy-1b-long"] {
        let sizes = [BatchSize { queries: 1, tokens: 1, narrow: false }];
        let all = kernels_for(&plan(name, 1, Bf16), target("sm_90"), &sizes).unwrap();
        assert!(all.iter().any(|kernel| kernel.name == "attention_hopper"), "{name}");
    }
}

#[test]
fn a_card_with_too_little_shared_memory_is_named() {
    let mut small = target("sm_86");
    small.capabilities.shared_bytes = 8 << 10;
    let error = kernels(&plan("qwen3", 1, Bf16), small).unwrap_err();
    assert!(error.to_string().contains("of shared memory, but the card has 8 KiB"), "{error}");
}

#[test]
fn a_hopper_card_that_imitates_another_gets_its_kernels() {
    let [plan, _] = extremes(1);
    for arch in ARCHITECTURES {
        let imitation = target("sm_90").imitating(target(arch));
        assert_eq!(imitation.capabilities, target(arch).capabilities);
        assert_eq!(kernels(&plan, imitation), kernels(&plan, target(arch)));
    }
    assert_eq!(target("sm_86").imitating(target("sm_90")), target("sm_86"));
}

#[test]
fn old_and_misspelt_architectures_are_refused() {
    for arch in ["sm_75", "sm90", "hopper", ""] {
        assert!(arch.parse::<Target>().is_err(), "{arch}");
    }
}

/// A checkpoint may bring any graph that the planner takes, not only the importers' patterns.
#[test]
fn a_rewired_graph_is_lowered_or_refused() {
    let (mut rng, mut lowered) = (SmallRng::seed_from_u64(1), 0);
    let vocabulary = Vocabulary {
        levels: vec![Level { codes: 300, tokens: None }; 2],
        suffix: vec![1],
        max_context: 9,
    };
    let import = |name| recogem_family::import(&small()[name]["config"], &Default::default());
    let imported = SMALL.map(|name| (import(name).unwrap(), 600));
    let read = |graph| (serde_json::from_value::<Graph>(graph).unwrap(), 300);
    for (original, tries) in imported.into_iter().chain([unusual(), post_norm(128, 64)].map(read)) {
        let nodes =
            original.context.iter().chain(&original.step).chain(original.steps.iter().flatten());
        let names = Vec::from_iter(nodes.map(|node| &node.name));
        for _ in 0..tries {
            // One of a node's inputs becomes one of the eight values before it.
            let at = rng.random_range(1..names.len());
            let mut graph = original.clone();
            let node = graph
                .context
                .iter_mut()
                .chain(&mut graph.step)
                .chain(graph.steps.iter_mut().flatten())
                .nth(at)
                .unwrap();
            let inputs = node.op.inputs();
            let Some(old) = inputs.get(rng.random_range(0..inputs.len().max(1))) else { continue };
            let new = names[rng.random_range(at.saturating_sub(8)..at)];
            let text = serde_json::to_string(&node.op).unwrap().replacen(
                &format!("{old:?}"),
                &format!("{new:?}"),
                1,
            );
            node.op = serde_json::from_str(&text).unwrap();
            let (arch, precision) =
                [("sm_80", Bf16), ("sm_89", Fp8), ("sm_90", Bf16), ("sm_90", Fp8)]
                    [rng.random_range(0..4)];
            let policy =
                Policy { max_batch: 1, precision: PerStep::All(precision), ..Policy::default() };
            if let Ok(plan) =
                Plan::new(&graph, &policy, graph.codes.is_none().then_some(&vocabulary))
            {
                lowered += usize::from(kernels(&plan, target(arch)).is_ok());
            }
        }
    }
    assert!(lowered > 400, "only {lowered} graphs were valid");
}
