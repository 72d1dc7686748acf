//! Each fusion, where it fires and where it declines. None of this needs a card.

use std::f32::consts::{LN_2, LOG2_E};

use recogem_engine_cuda::{
    Target,
    passes::{Bucket, Format, Formats, Fused, Program, optimize, prepare},
};
use recogem_engine_stages::{
    Op,
    testing::{count, edited, lazy, names, plan, post_norm, qwen3, t5},
};
use serde_json::{Value, json};

const HOPPER: Target = Target::HOPPER;
/// The index of step 1 among the stages.
const STEP_1: usize = 2;

fn portable() -> Target {
    HOPPER.portable()
}

fn with_formats(graph: Value, policy: &str, target: Target, batch: usize) -> (Program, Formats) {
    let plan = &plan(graph, policy);
    let mut program = prepare(plan);
    let formats = optimize(
        &mut program,
        Bucket { plan, flow: &plan.contract.flows[0], target, batch, width: usize::MAX },
    );
    (program, formats)
}

/// For a lone request under the default policy.
fn optimized(graph: Value, target: Target) -> Program {
    with_formats(graph, "", target, 1).0
}

/// The names of step 1's nodes that are fused as the pattern says.
macro_rules! fused {
    ($program:expr, $($pattern:tt)+) => {
        names(&$program, STEP_1, |op| matches!(op, Op::Fused(fused) if matches!(fused, $($pattern)+))).join(" ")
    };
}

fn one_layer() -> Value {
    lazy(json!({"layers": 1}))
}

#[test]
fn norms_fold_entirely_into_our_gemms_and_before_cublaslt_only_into_an_ffn() {
    let norms = "blocks.0.cross_norm blocks.0.self_norm blocks.0.ffn_norm head_norm";
    assert_eq!(
        fused!(optimized(one_layer(), HOPPER), Fused::FoldedNorm { entirely: true, .. }),
        norms
    );
    let program = optimized(one_layer(), portable());
    assert_eq!(fused!(program, Fused::FoldedNorm { .. }), norms);
    assert_eq!(fused!(program, Fused::FoldedNorm { entirely: true, .. }), "blocks.0.ffn_norm");
}

fn is_norm(op: &Op<Fused>) -> bool {
    matches!(op, Op::Norm(_))
}

#[test]
fn a_norm_stays_if_attention_reads_it_or_it_is_a_residual_of_another_gemm_than_ours() {
    let graph = || edited(one_layer(), "blocks.0.ffn", json!({"residual": "blocks.0.ffn_norm"}));
    assert_eq!(names(&optimized(graph(), HOPPER), 0, is_norm), ["context.norms.0"]);
    assert!(names(&optimized(graph(), HOPPER), STEP_1, is_norm).is_empty());
    assert_eq!(names(&optimized(graph(), portable()), STEP_1, is_norm), ["blocks.0.ffn_norm"]);
}

#[test]
fn layer_norms_fold_into_our_dense_gemms_alone() {
    let left = |graph, target| names(&optimized(graph, target), STEP_1, is_norm).join(" ");
    assert_eq!(left(post_norm(128, 64), HOPPER), "norm3");
    assert_eq!(left(post_norm(128, 64), portable()), "norm1 norm2 norm3 norm");
    let moe = json!({"first_layer": 0, "experts": 8, "top_k": 2, "width": 32, "shared_width": 32});
    let experts = lazy(json!({"layers": 1, "moe": moe}));
    assert_eq!(
        left(edited(experts, "blocks.0.ffn_norm", json!({"centered": true})), HOPPER),
        "blocks.0.ffn_norm"
    );
}

#[test]
fn biases_stop_no_fusion_of_attention() {
    let at = |batch| with_formats(post_norm(128, 64), "", HOPPER, batch).0;
    assert_eq!(fused!(at(1), Fused::QkvAttention(_) | Fused::QueryProjection { .. }), "self cross");
    assert_eq!(
        fused!(at(128), Fused::QkvAttention(_) | Fused::ScaledQueries { .. }),
        "self cross_q"
    );
}

#[test]
fn attention_with_no_softmax_is_fused_with_nothing() {
    let pointwise = |graph, node| edited(graph, node, json!({"activation": "silu"}));
    let program =
        optimized(["self", "cross"].into_iter().fold(post_norm(128, 64), pointwise), HOPPER);
    assert_eq!(
        fused!(
            program,
            Fused::QkvAttention(_) | Fused::QueryProjection { .. } | Fused::ScaledQueries { .. }
        ),
        ""
    );
}

#[test]
fn before_cublaslt_a_norm_folds_into_fp8_unless_something_reads_bf16() {
    let entire = |graph| {
        let (program, _) = with_formats(graph, "precision: fp8", portable(), 1);
        fused!(program, Fused::FoldedNorm { entirely: true, .. })
    };
    assert_eq!(entire(one_layer()), "blocks.0.cross_norm blocks.0.self_norm blocks.0.ffn_norm");
    let moe = json!({"first_layer": 0, "experts": 5, "top_k": 2, "width": 36, "shared_width": 20});
    let routed = lazy(json!({"layers": 1, "moe": moe}));
    assert_eq!(entire(routed), "blocks.0.cross_norm blocks.0.self_norm");
    // Norms of one value share its squares, whatever their `eps`.
    let other = json!({"input": "blocks.0.cross_out", "eps": 0.25});
    assert_eq!(entire(edited(one_layer(), "blocks.0.ffn_norm", other)), entire(one_layer()));
}

#[test]
fn a_value_gets_the_formats_that_its_readers_need() {
    let format = |graph, name: &str| {
        let (program, formats) = with_formats(graph, "precision: fp8", HOPPER, 32);
        let node = program.stages[STEP_1].nodes.iter().find(|node| program[node.out].name == name);
        formats.of(node.unwrap().out)
    };
    let stream = Format { bf16: true, fp8: true, squares: true, ..Format::default() };
    assert_eq!(format(one_layer(), "blocks.0.self_out"), stream);
    assert_eq!(format(one_layer(), "blocks.0.cross"), Format::operand(true));
    assert_eq!(format(one_layer(), "blocks.0.ffn"), Format { fp8: false, ..stream });
    // A GEMM that adds its own input back, as after a post-norm, reads it in both precisions.
    let graph = edited(one_layer(), "blocks.0.ffn", json!({"residual": "blocks.0.ffn_norm"}));
    assert_eq!(format(graph, "blocks.0.ffn_norm"), stream);
    assert_eq!(format(post_norm(128, 64), "self_out"), Format { sums: true, ..stream });
}

#[test]
fn qkv_attention_fires_in_every_step_and_links_their_keys_and_values() {
    let program = optimized(one_layer(), HOPPER);
    let steps = Vec::from_iter(program.nodes().filter_map(|node| match &node.op {
        Op::Fused(Fused::QkvAttention(qkv)) => Some((qkv.earlier.clone(), qkv.kv_out)),
        _ => None,
    }));
    let (first, second) = (steps[0].1.unwrap(), steps[1].1.unwrap());
    assert_eq!(
        steps,
        [(vec![], Some(first)), (vec![first], Some(second)), (vec![first, second], None)]
    );
    assert_eq!(count(&program, |op| matches!(op, Op::Slice { .. })), 0);
}

#[test]
fn qkv_attention_takes_heads_of_128_only_in_a_large_batch() {
    let graph = || lazy(json!({"layers": 1, "d_model": 1024, "heads": 8}));
    let at = |batch| with_formats(graph(), "", HOPPER, batch).0;
    assert_eq!(fused!(at(32), Fused::QkvAttention(qkv) if qkv.halved), "blocks.0.self");
    assert_eq!(fused!(at(31), Fused::QkvAttention(_)), "");
}

#[test]
fn qkv_attention_declines_what_its_kernel_cannot_do() {
    let context = json!({"context": {"keys": "context.norms.0", "values": "context.norms.0"}});
    let mut other_heads = post_norm(128, 64);
    other_heads["steps"][2][5]["head_dim"] = 32.into();
    for (why, graph, target) in [
        ("no wgmma", one_layer(), portable()),
        ("a bias", t5(json!({})), HOPPER),
        ("a context", edited(one_layer(), "blocks.0.self", context), HOPPER),
        ("a window", edited(one_layer(), "blocks.0.self", json!({"window": 2})), HOPPER),
        ("other heads in one step", other_heads, HOPPER),
        ("heads of 16", lazy(json!({"heads": 8})), HOPPER),
        ("six steps", lazy(json!({"sid_vocab": vec![8; 6]})), HOPPER),
        (
            "another reader of the keys",
            edited(one_layer(), "blocks.0.self_out", json!({"residual": "blocks.0.self_qkv.k"})),
            HOPPER,
        ),
    ] {
        assert_eq!(fused!(optimized(graph, target), Fused::QkvAttention(_)), "", "{why}");
    }
}

#[test]
fn the_scale_moves_into_the_queries_of_attention_over_the_context() {
    let scales = |graph, target| {
        let program = with_formats(graph, "", target, 128).0;
        let nodes = program.stages[STEP_1].nodes.iter();
        Vec::from_iter(nodes.flat_map(|node| match &node.op {
            Op::Fused(Fused::ScaledQueries { factor, .. }) => vec![*factor],
            Op::Fused(Fused::Rotary(rotary)) => rotary.parts.iter().map(|p| p.factor).collect(),
            Op::Attention(attention) if attention.context.is_some() => vec![attention.scale],
            _ => vec![],
        }))
    };
    let qwen3 = || qwen3(json!({"num_hidden_layers": 1}));
    for target in [HOPPER, portable()] {
        assert_eq!(scales(one_layer(), target), [LOG2_E / 8.0, LN_2]);
        assert_eq!(scales(qwen3(), target), [LOG2_E / 8.0, 1.0, LN_2]);
    }
    let with_residual = edited(one_layer(), "blocks.0.cross_q", json!({"residual": "token"}));
    assert_eq!(scales(with_residual, HOPPER), [0.125]);
}

#[test]
fn attention_projects_its_own_queries_in_small_batches_with_heads_of_64() {
    let projected = |graph, target, batch| {
        fused!(with_formats(graph, "", target, batch).0, Fused::QueryProjection { .. })
    };
    assert_eq!(projected(one_layer(), HOPPER, 1), "blocks.0.cross");
    assert_eq!(projected(one_layer(), HOPPER, 128), "");
    assert_eq!(projected(one_layer(), portable(), 1), "");
    assert_eq!(projected(lazy(json!({"d_model": 256})), HOPPER, 1), "");
    assert_eq!(
        projected(edited(one_layer(), "blocks.0.cross", json!({"window": 8})), HOPPER, 1),
        ""
    );
    let prefix = json!({"prefix": {"keys": "token", "values": "token"}});
    assert_eq!(projected(edited(one_layer(), "blocks.0.cross", prefix), HOPPER, 1), "");
}

/// For each launch of step 1's rotations, whether each of its parts has a norm.
fn rotations(graph: Value) -> Vec<Vec<bool>> {
    let program = optimized(graph, portable());
    let launches = program.stages[STEP_1].nodes.iter().filter_map(|node| match &node.op {
        Op::Fused(Fused::Rotary(r)) => Some(r.parts.iter().map(|p| p.norm.is_some()).collect()),
        _ => None,
    });
    launches.collect()
}

#[test]
fn a_norm_of_heads_moves_into_its_rotation_unless_something_else_reads_it() {
    let graph = || qwen3(json!({"num_hidden_layers": 1}));
    assert_eq!(rotations(graph()), [[true, true]]);
    let at = |node| format!("model.layers.0.self_attn{node}");
    let values = json!({"prefix": {"keys": at(".k_rotated"), "values": at(".k_norm")}});
    assert_eq!(rotations(edited(graph(), &at(""), values)), [[true, false]]);
    assert_eq!(
        rotations(edited(graph(), &at(".k_norm"), json!({"centered": true}))),
        [[true, false]]
    );
}

#[test]
fn queries_and_keys_are_rotated_together_unless_their_frequencies_differ() {
    let graph = || qwen3(json!({"num_hidden_layers": 1}));
    assert_eq!(rotations(graph()).len(), 1);
    let other = json!({"frequencies": vec![0.5; 32]});
    assert_eq!(rotations(edited(graph(), "model.layers.0.self_attn.q_rotated", other)).len(), 2);
}

#[test]
fn a_contexts_values_are_copied_with_its_keys_unless_another_node_reads_them() {
    let copied = |graph| {
        let program = optimized(graph, portable());
        let parts = program.nodes().flat_map(|node| match &node.op {
            Op::Fused(Fused::Rotary(rotary)) => &rotary.parts[..],
            _ => &[],
        });
        Vec::from_iter(
            parts.filter(|part| !part.rotates).map(|part| program[part.out].name.clone()),
        )
    };
    let graph = || qwen3(json!({"num_hidden_layers": 1}));
    let values = "prompt.model.layers.0.self_attn.stacked.v_proj";
    assert_eq!(copied(graph()), [values]);
    let read_early = json!({"input": values});
    assert!(
        copied(edited(graph(), "prompt.model.layers.0.self_attn.k_norm", read_early)).is_empty()
    );
}

#[test]
fn a_shared_expert_adds_up_a_few_routed_ones_of_the_same_input() {
    let graph = |top_k: usize| {
        let moe = json!({"first_layer": 0, "experts": 8, "top_k": top_k, "width": 32, "shared_width": 32});
        lazy(json!({"layers": 1, "moe": moe}))
    };
    let shared = |graph, target| fused!(optimized(graph, target), Fused::SharedExpert { .. });
    assert_eq!(shared(graph(4), HOPPER), "blocks.0.ffn");
    assert_eq!(shared(graph(5), HOPPER), "");
    assert_eq!(shared(graph(4), portable()), "");
    assert_eq!(
        shared(edited(graph(4), "blocks.0.ffn.shared", json!({"input": "token"})), HOPPER),
        ""
    );
}

#[test]
fn only_a_large_head_with_a_plain_softmax_writes_summaries() {
    let summarized = |keys: &str, target, batch| {
        let graph = lazy(json!({"sid_vocab": [1024, 1024, 1024]}));
        let program = with_formats(graph, &format!("{{beam: 512, {keys}}}"), target, batch).0;
        fused!(program, Fused::LogitSummaries { .. })
    };
    assert_eq!(summarized("", HOPPER, 32), "head");
    assert_eq!(summarized("", HOPPER, 31), "");
    assert_eq!(summarized("", portable(), 32), "");
    assert_eq!(summarized("softmax: legal", HOPPER, 32), "");
    assert_eq!(summarized("temperature: 2", HOPPER, 32), "");
}

#[test]
fn projections_of_one_value_for_the_steps_are_stacked() {
    let widths = |graph| {
        let program = prepare(&plan(graph, ""));
        let nodes = program.stages[0].nodes.iter().filter(|node| matches!(node.op, Op::Linear(_)));
        let last = nodes.filter(|node| program[node.out].name.contains("decoder"));
        Vec::from_iter(last.map(|node| program.width(node.out)))
    };
    let graph = || t5(json!({"num_decoder_layers": 3}));
    assert_eq!(widths(graph()), [3 * 256]);
    let middle = "decoder.block.1.layer.1.EncDecAttention.stacked";
    let other_input = json!({"input": "encoder.block.0.layer.1.layer_norm"});
    assert_eq!(widths(edited(graph(), middle, other_input)), [2 * 256, 256]);
}
