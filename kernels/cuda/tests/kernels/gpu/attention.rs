use std::f32::consts::LN_2;

use recogem_kernels_cpu as cpu;
use recogem_kernels_cuda::{Call, Matrix, Target, ops::*};

use super::rows::{centered, permuted, put_squares};
use crate::rig::{Host, Rig, after, way};

const LENS: [usize; 5] = [1, 200, 0, 64, 333];
const MAX_LEN: usize = 340;

#[derive(Debug, Clone, Copy)]
struct Case {
    kind: Queries,
    head_dim: usize,
    heads: usize,
    groups: usize,
    same: bool,
    bias: bool,
    spikes: bool,
    /// Whether all scores are so far below zero that their exponentials would vanish.
    sunk: bool,
    base_2: bool,
    /// With this many steps, the prefix shares the softmax.
    prefix: usize,
    fp8: bool,
    /// The width of the rows that the kernel projects its queries from.
    project: Option<usize>,
    /// Whether a LayerNorm comes before that projection, and a bias after it.
    layer_norm: bool,
    activation: Option<Activation>,
    runs: usize,
    /// Over the context and the prefix together.
    window: Option<usize>,
}

const PLAIN: Case = Case {
    kind: Queries::Beams(70),
    head_dim: 64,
    heads: 2,
    groups: 2,
    same: false,
    bias: false,
    spikes: false,
    sunk: false,
    base_2: false,
    prefix: 0,
    fp8: false,
    project: None,
    layer_norm: false,
    activation: None,
    runs: 1,
    window: None,
};
const CAUSAL: Case = Case { kind: Queries::Tokens { causal: true }, ..PLAIN };
const ENCODER: Case = Case { kind: Queries::Tokens { causal: false }, ..PLAIN };

/// Without a way to `call` it, there is no context.
fn attend(rig: &Rig, case: Case, call: Option<&dyn Fn(Attention) -> Call>) {
    let Case { kind, head_dim, heads, groups, .. } = case;
    let starts: Vec<usize> = (0..=LENS.len()).map(|request| LENS[..request].iter().sum()).collect();
    let span = |(request, ends): (usize, &[usize])| cpu::Span {
        queries: if let Queries::Beams(beams) = kind {
            // Requests have all, some or none of their beams, unless runs need room for all.
            let each = if case.runs > 1 {
                [beams; 5]
            } else {
                [beams, beams.div_ceil(3), beams, 0, beams]
            };
            let rows = |request| each[..request].iter().sum();
            rows(request)..rows(request + 1)
        } else {
            ends[0]..ends[1]
        },
        tokens: ends[0]..ends[1],
    };
    let spans: Vec<_> = starts.windows(2).enumerate().map(span).collect();
    let (rows, tokens, width) = (spans[4].queries.end, starts[5], heads * head_dim);
    let spread = 1.5 / (head_dim as f32).sqrt();
    let (scale, deviation) = if case.base_2 { (LN_2, spread / LN_2) } else { (spread, 1.0) };
    let sink = |x: Host, by: f32| {
        let sinks = |c: usize| case.sunk && c.is_multiple_of(head_dim);
        Host::from_fn(x.rows(), x.width, |row, c| if sinks(c) { by } else { x.row(row)[c] })
    };
    let q = sink(rig.random(rows, width, deviation), 16.0);
    let k = sink(rig.random(tokens, groups * head_dim, 1.0), -64.0);
    let sources = case.project.map(|depth| {
        (rig.random(rows, depth, 3.0), rig.random(width, depth, (depth as f32).powf(-0.5)))
    });
    let query_bias = case.layer_norm.then(|| rig.random(1, width, 1.0));
    let q = sources.as_ref().map_or(q, |(x, w)| {
        let spread = if case.layer_norm { centered(x) } else { x.clone() };
        Host::from_fn(rows, width, |row, c| {
            let variance = spread.row(row).iter().map(|v| v * v).sum::<f32>() / x.width as f32;
            let dot: f32 = x.row(row).iter().zip(w.row(c)).map(|(a, b)| a * b).sum();
            let bias = query_bias.as_ref().map_or(0.0, |bias| bias.values[c]);
            half::bf16::from_f32(dot / (variance + 0.5).sqrt() + bias).to_f32()
        })
    });
    let projection = sources.as_ref().map(|(x, w)| Projection {
        rows: rig.put(x),
        weights: rig.put(&permuted(w, false)),
        bias: query_bias.as_ref().map(|bias| rig.put(bias).ptr),
        norm: Some((put_squares(rig, x, 5, case.layer_norm), 0.5)),
    });
    // Some keys stand so far out that the softmax must move its reference, and f32 would overflow.
    let k = Host::from_fn(tokens, k.width, |row, c| {
        k.row(row)[c] * if case.spikes && row % 97 == 96 { 64.0 } else { 1.0 }
    });
    let v = if case.same { k.clone() } else { rig.random(tokens, k.width, 1.0) };
    let bias = case.bias.then(|| rig.random(heads, 2 * (MAX_LEN + case.prefix) - 1, 1.0));
    let prefix_bias = bias.as_ref().filter(|_| case.prefix > 0).map(|bias| {
        let near = Host::from_fn(heads, 2 * case.prefix - 1, |head, c| bias.row(head)[MAX_LEN + c]);
        rig.raw(&near.values)
    });
    let steps: Vec<_> =
        (0..case.prefix).map(|_| [(); 2].map(|()| rig.random(rows, k.width, 1.0))).collect();
    let ancestor = |i: usize| {
        if (i + 1).is_multiple_of(case.prefix) { i / case.prefix } else { rig.below(rows) }
    };
    let ancestors: Vec<u32> = (0..rows * case.prefix).map(|i| ancestor(i) as u32).collect();

    // Rows before the first request and past the last are NaNs, as stale rows may be.
    let put = |x: &Host| {
        let stale = |rows: usize| vec![f32::NAN; rows * x.width];
        let past = 9 + Attention::LEAST_ALLOCATION / Matrix::bytes(1, x.width);
        let values = [stale(MAX_LEN), x.values.clone(), stale(past)].concat();
        Matrix { rows: x.rows() + 9, ..after(MAX_LEN, rig.put(&Host { values, ..*x })) }
    };
    let (queries, keys, on_card) =
        (rig.put(&q), put(&k), bias.as_ref().map(|bias| rig.raw(&bias.values)));
    let span = if case.prefix > 0 { Prefix::fp8_span(width, head_dim) } else { Some(head_dim) };
    let (out, seen, normalizers) = (
        rig.blank_in(rows, width, span.filter(|_| case.fp8)),
        rig.blank(case.runs * rows, width),
        rig.poison(4 * case.runs * rows * heads),
    );
    let attention = Attention {
        queries,
        projection,
        kind,
        keys,
        head_dim,
        scale,
        values: if case.same { keys } else { put(&v) },
        spans: rig.raw(&Vec::from_iter(starts.windows(2).flatten().map(|&row| row as u32))),
        query_spans: rig.raw(&Vec::from_iter(
            spans.iter().map(|span| [span.queries.start, span.queries.end].map(|row| row as u32)),
        )),
        batch: LENS.len(),
        max_len: MAX_LEN,
        window: case.window.map(|window| window.saturating_sub(case.prefix)),
        runs: 1,
        bias: on_card,
        after: case.prefix,
        activation: case.activation,
        normalizers: None,
        backwards: case.same,
        out,
    };
    let prefix = (case.prefix > 0).then(|| Prefix {
        queries,
        head_dim,
        scale,
        out,
        steps: steps.iter().map(|[keys, values]| (rig.put(keys), rig.put(values))).collect(),
        ancestors: (rig.raw(&ancestors), case.prefix),
        context: call.map(|_| (seen, normalizers)),
        window: case.window,
        backwards: case.prefix > 2,
        bias: prefix_bias,
        activation: case.activation,
    });
    let join = (case.runs > 1 && case.prefix == 0).then(|| attention.join(seen, normalizers));
    let is_partial = case.runs > 1 || case.prefix > 0;
    let attention = if is_partial { attention.in_runs(seen, normalizers) } else { attention };
    let calls = [call.map(|call| call(attention)), join, prefix.map(Prefix::call)];
    rig.run(&Vec::from_iter(calls.into_iter().flatten()));

    let transposed = Host::of(k.width, tokens, |out| cpu::transpose(k.view(), out));
    let views: Vec<_> = steps.iter().map(|pair| pair.each_ref().map(Host::view)).collect();
    let twin = cpu::Attention {
        activation: case.activation,
        query: q.view(),
        head_dim,
        scale,
        context: call.map(|_| cpu::Context {
            beams: matches!(kind, Queries::Beams(_)),
            keys: transposed.view(),
            values: v.view(),
            spans: &spans,
            causal: kind == CAUSAL.kind,
        }),
        prefix: (case.prefix > 0).then_some(cpu::Prefix { steps: &views, ancestors: &ancestors }),
        bias: bias.as_ref().map(Host::view),
        window: case.window,
    };
    rig.check(out, &Host::of(rows, width, |out| twin.run(out)), case);
}

#[test]
#[ignore = "needs a GPU"]
fn portable_attention() {
    let rig = Rig::new();
    for case in [
        Case { kind: Queries::Beams(1), head_dim: 8, ..PLAIN },
        Case { head_dim: 24, heads: 6, same: true, ..PLAIN },
        Case { kind: Queries::Beams(130), head_dim: 128, groups: 1, prefix: 3, ..PLAIN },
        Case { head_dim: 40, runs: 4, spikes: true, prefix: 1, ..PLAIN },
        Case { head_dim: 256, spikes: true, ..PLAIN },
        Case { sunk: true, runs: 2, ..PLAIN },
        Case { head_dim: 40, heads: 3, groups: 3, bias: true, ..ENCODER },
        Case { heads: 3, groups: 1, ..CAUSAL },
        Case { window: Some(1), ..CAUSAL },
        Case { window: Some(37), heads: 3, groups: 1, sunk: true, ..CAUSAL },
        Case { window: Some(150), head_dim: 128, bias: true, spikes: true, ..CAUSAL },
        Case { window: Some(170), runs: 2, prefix: 3, ..PLAIN },
        Case { window: Some(2), prefix: 3, ..PLAIN },
        Case { bias: true, ..PLAIN },
        Case { bias: true, prefix: 2, window: Some(70), heads: 4, ..PLAIN },
        Case { activation: Some(Activation::Silu), bias: true, window: Some(37), ..CAUSAL },
        Case { activation: Some(Activation::Gelu), head_dim: 24, ..ENCODER },
        Case { activation: Some(Activation::Silu), bias: true, prefix: 3, ..PLAIN },
    ] {
        attend(&rig, case, Some(&|attention| attention.call(rig.target.portable())));
    }
    // So many queries that a warp may take two fragments of large heads.
    for case in [
        Case { kind: Queries::Beams(130), head_dim: 72, heads: 48, groups: 4, ..PLAIN },
        Case { head_dim: 128, heads: 48, groups: 16, spikes: true, ..CAUSAL },
    ] {
        let two = |attention: Attention| way(attention.call(rig.target.portable()), 1);
        attend(&rig, case, Some(&two));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_attention() {
    let rig = Rig::hopper();
    for (case, (warpgroups, keys)) in [
        (Case { kind: Queries::Beams(1), same: true, ..PLAIN }, (1, 128)),
        (Case { kind: Queries::Beams(300), same: true, fp8: true, ..PLAIN }, (4, 64)),
        (Case { kind: Queries::Beams(200), heads: 4, prefix: 2, ..PLAIN }, (3, 128)),
        (Case { head_dim: 128, groups: 1, spikes: true, ..PLAIN }, (2, 128)),
        (Case { head_dim: 128, fp8: true, ..CAUSAL }, (2, 128)),
        (Case { project: Some(1003), same: true, ..PLAIN }, (1, 128)),
        (Case { project: Some(520), layer_norm: true, ..PLAIN }, (1, 128)),
        (Case { project: Some(72), layer_norm: true, kind: Queries::Beams(1), ..PLAIN }, (1, 64)),
        (Case { project: Some(40), kind: Queries::Beams(1), fp8: true, ..PLAIN }, (1, 64)),
        (Case { project: Some(300), kind: Queries::Beams(150), head_dim: 128, ..PLAIN }, (2, 128)),
        (Case { kind: Queries::Beams(1), head_dim: 128, heads: 22, prefix: 1, ..PLAIN }, (1, 128)),
        (Case { kind: Queries::Beams(1), heads: 6, fp8: true, ..PLAIN }, (1, 64)),
        (Case { spikes: true, prefix: 2, ..PLAIN }, (1, 128)),
        (Case { runs: 3, fp8: true, same: true, ..PLAIN }, (1, 64)),
        (Case { kind: Queries::Beams(1), heads: 6, runs: 2, prefix: 2, ..PLAIN }, (1, 128)),
        (Case { base_2: true, spikes: true, fp8: true, ..PLAIN }, (4, 64)),
        (Case { base_2: true, sunk: true, head_dim: 128, ..CAUSAL }, (2, 128)),
        (Case { base_2: true, sunk: true, kind: Queries::Beams(1), ..PLAIN }, (1, 64)),
        (Case { base_2: true, prefix: 2, ..PLAIN }, (1, 64)),
        (Case { sunk: true, ..PLAIN }, (2, 128)),
        (CAUSAL, (4, 64)),
        (Case { window: Some(1), ..CAUSAL }, (2, 64)),
        (Case { window: Some(37), sunk: true, base_2: true, ..CAUSAL }, (4, 64)),
        (Case { window: Some(150), head_dim: 128, spikes: true, fp8: true, ..CAUSAL }, (2, 128)),
        (Case { window: Some(170), runs: 2, prefix: 3, ..PLAIN }, (1, 64)),
        (Case { window: Some(70), kind: Queries::Beams(1), heads: 6, ..PLAIN }, (1, 64)),
        (Case { window: Some(99), project: Some(300), ..PLAIN }, (2, 128)),
        (Case { window: Some(2), prefix: 2, ..PLAIN }, (1, 64)),
        (Case { head_dim: 128, ..ENCODER }, (1, 64)),
    ] {
        // So few blocks that each takes many pieces.
        let target = Target { multiprocessors: 3, ..rig.target };
        let splits = warpgroups == 1 && case.project.is_none() && case.kind != ENCODER.kind;
        for split in [false, true].into_iter().take(1 + usize::from(splits)) {
            let tiling = AttentionTiling { warpgroups, keys, split };
            attend(&rig, case, Some(&|attention| attention.wgmma(target, tiling)));
        }
    }
    attend(&rig, Case { heads: 6, prefix: 3, fp8: true, ..PLAIN }, None);
}

#[test]
#[ignore = "needs a GPU"]
fn prefix_attention() {
    let rig = Rig::new();
    for case in [
        Case { prefix: 1, groups: 1, ..PLAIN },
        Case { prefix: 2, head_dim: 8, heads: 5, groups: 5, ..PLAIN },
        Case { prefix: 5, head_dim: 24, heads: 6, bias: true, ..PLAIN },
        Case { prefix: 16, head_dim: 256, ..PLAIN },
        Case { prefix: 5, window: Some(3), bias: true, ..PLAIN },
        Case { prefix: 1, activation: Some(Activation::Gelu), ..PLAIN },
        Case {
            prefix: 4,
            window: Some(3),
            bias: true,
            activation: Some(Activation::Silu),
            ..PLAIN
        },
    ] {
        attend(&rig, case, None);
    }
}
