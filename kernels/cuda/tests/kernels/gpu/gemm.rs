use recogem_kernels_cpu as cpu;
use recogem_kernels_cuda::{Operand, Quantized, Target, ops::*, padded};

use super::rows::{
    ACTIVATIONS, blank_squares, check_squares, gate, normalized, permuted, put_squares, summaries,
};
use crate::rig::{BF16, Host, Rig};

pub fn linear(x: &Host, w: &Host, bias: Option<&Host>, residual: Option<&Host>) -> Host {
    let (w, bias) = (cpu::Packed::new(w.view()), bias.map(|bias| &bias.values[..]));
    Host::of(x.rows(), w.outputs(), |out| {
        cpu::linear(x.view(), &w, bias, residual.map(Host::view), out)
    })
}

/// `span` is that of an FP8 input. Each case turns on another mix of the options.
fn gemm(
    rig: &Rig,
    case: usize,
    [rows, width, depth]: [usize; 3],
    tiling: Tiling,
    span: Option<usize>,
) {
    let gated = case % 3 == 1 && tiling.columns.is_multiple_of(64);
    let (normed, plus, out_fp8) =
        (case % 2 == 1, !gated && case % 4 != 3, span.is_some() || case == 2);
    let activation = (gated || !plus).then_some(ACTIVATIONS[case % 4]);
    let (columns, deviation) =
        (width.next_multiple_of(32) << u8::from(gated), (depth as f32).powf(-0.5));
    let (a, w) = match span {
        None => [rig.random(rows, depth, 2.0), rig.random(columns, depth, deviation)]
            .map(|x| Operand::Bf16(rig.put(&x)))
            .into(),
        Some(span) => {
            [rig.random_fp8(rows, depth, span, 2.0), rig.random_fp8(columns, depth, 0, deviation)]
                .map(Operand::Fp8)
                .into()
        }
    };
    let (mut x, width): (Host, _) = (rig.get_in(a), padded(width));
    let bias = (case % 3 == 2 || case >= 4)
        .then(|| rig.random(1, if gated { columns } else { width }, 1.0));
    let (centered, gain) = (case > 1, rig.random(1, width, 1.0));
    let residual = plus.then(|| {
        let x = rig.random(rows, width, 3.0);
        Host::from_fn(rows, width, |row, c| (x.row(row)[c] + (row % 5) as f32).round())
    });
    let residual_norm = residual.as_ref().filter(|_| case != 2).map(|residual| ResidualNorm {
        squares: put_squares(rig, residual, 3, case != 5),
        eps: 0.5,
        gain: rig.put(&gain).ptr,
    });
    let added =
        (plus && tiling.columns <= 160).then(|| rig.random(rows * (1 + case % 4), width, 1.0));
    let tile = tiling.columns >> u8::from(gated);
    let spans = if case > 3 && tile.is_multiple_of(64) { 2 } else { 1 };
    let tiles = width.div_ceil(tile / spans);
    let out =
        residual.as_ref().map_or_else(|| rig.blank(rows, width), |residual| rig.put(residual));
    let gemm = Gemm {
        norm: normed.then(|| (put_squares(rig, &x, 5, centered), 0.5)),
        bias: bias.as_ref().map(|bias| rig.put(bias).ptr),
        epilogue: match activation {
            Some(activation) if gated => Epilogue::Gated(activation),
            _ => Epilogue::Linear {
                residual_norm,
                activation,
                residual: plus.then_some(out),
                expert_rows: added.as_ref().map(|added| rig.put(added)),
            },
        },
        backwards: case > 4,
        out: Some(out),
        spans,
        out_fp8: out_fp8.then(|| rig.blank_fp8(rows, width, tile / spans)),
        out_squares: Some(blank_squares(rig, rows, tiles, case.is_multiple_of(2))),
        ..Gemm::new(a, w, tiling)
    };
    // So few blocks that each takes many tiles.
    rig.run(&[gemm.call(Target { multiprocessors: 4, ..rig.target })]);

    if normed {
        // The kernel applies only the scale. Cancelling the mean is left to the weight.
        let scale = |row: &[f32]| {
            let mean = if centered { row.iter().sum::<f32>() / depth as f32 } else { 0.0 };
            (row.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / depth as f32 + 0.5).powf(-0.5)
        };
        let scales = Vec::from_iter(x.values.chunks(depth).map(scale));
        x = Host::from_fn(rows, depth, |row, c| x.row(row)[c] * scales[row]);
    }
    let residual = residual.map(|mut residual| {
        if let Some(norm) = residual_norm {
            let plain = normalized(&residual, norm.squares.sums);
            residual = Host::from_fn(rows, width, |row, c| plain.row(row)[c] * gain.values[c]);
        }
        let each = added.as_ref().map_or(0, |added| added.rows() / rows);
        let part = |row, k, c| added.as_ref().unwrap().row(row * each + k)[c];
        Host::from_fn(rows, width, |row, c| {
            (0..each).fold(residual.row(row)[c], |sum, k| sum + part(row, k, c))
        })
    });
    let mut w = permuted(&rig.get_in(w), gated);
    w.values.truncate((width << u8::from(gated)) * depth);
    let bias = bias.map(|bias| {
        let column = Host { width: 1, ..bias };
        let values = if gated { permuted(&permuted(&column, false), true) } else { column }.values;
        Host { values: values[..w.rows()].to_vec(), width: w.rows() }
    });
    let sums = linear(&x, &w, bias.as_ref(), residual.as_ref());
    let twin = match activation {
        Some(activation) if gated => gate(&sums, width, activation),
        Some(activation) => {
            Host::of(rows, width, |out| cpu::activate(sums.view(), activation, out))
        }
        None => sums,
    };
    let case = (case, [rows, width, depth], tiling, span);
    rig.check(Operand::Bf16(out), &twin, case);
    gemm.out_fp8.iter().for_each(|&out| rig.check(Operand::Fp8(out), &twin, case));
    check_squares(rig, gemm.out_squares.unwrap(), &rig.get(out));
}

const CASES: [([usize; 3], [usize; 3]); 8] = [
    ([1, 24, 13], [1, 32, 1]),
    ([77, 104, 200], [1, 64, 1]),
    ([300, 520, 1400], [1, 160, 1]),
    ([300, 296, 64], [2, 96, 1]),
    ([700, 328, 900], [2, 256, 2]),
    ([2300, 904, 456], [2, 224, 2]),
    ([129, 256, 2440], [2, 128, 2]),
    ([520, 400, 130], [2, 192, 1]),
];

#[test]
#[ignore = "needs a GPU"]
fn hopper_gemm_in_bf16() {
    let rig = Rig::hopper();
    for (case, (shape, [warpgroups, columns, cluster])) in CASES.into_iter().enumerate() {
        gemm(
            &rig,
            case,
            shape,
            Tiling { warpgroups, columns, cluster, persistent: ![0, 6].contains(&case) },
            None,
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_gemm_in_fp8() {
    let rig = Rig::hopper();
    for (case, (shape, [warpgroups, columns, cluster])) in CASES.into_iter().enumerate() {
        let span = [32, 224, Quantized::whole(shape[2]), 64, 128][case % 5];
        gemm(
            &rig,
            case,
            shape,
            Tiling { warpgroups, columns, cluster, persistent: ![1, 3].contains(&case) },
            Some(span),
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_gemm_summarises_logits() {
    let rig = Rig::hopper();
    for (rows, width, columns, persistent) in [(300, 640, 256, true), (70, 256, 128, false)] {
        let (x, w) = (rig.random(rows, 72, 1.0), rig.random(width, 72, 0.4));
        let bias = persistent.then(|| rig.random(1, width, 2.0));
        let [a, weight] = [&x, &permuted(&w, false)].map(|host| Operand::Bf16(rig.put(host)));
        let (out, runs) = (rig.blank(rows, width), 2 * width / Selection::SUMMARY);
        let (tiling, sums) = (
            Tiling { warpgroups: 2, columns, cluster: 1, persistent },
            rig.poison(4 * rows * runs),
        );
        let gemm = Gemm {
            out: Some(out),
            bias: bias.as_ref().map(|bias| rig.put(bias).ptr),
            epilogue: Epilogue::Logits { summaries: sums },
            ..Gemm::new(a, weight, tiling)
        };
        rig.run(&[gemm.call(Target { multiprocessors: 4, ..rig.target })]);
        rig.get(out).matches(&linear(&x, &w, bias.as_ref(), None), BF16, rows);
        rig.floats(sums, rows, runs).matches(&summaries(&rig.get(out)), 1e-5, rows);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_attends_inside_the_projection() {
    let rig = Rig::hopper();
    for (rows, head_dim, steps, depth, [warpgroups, cluster]) in
        [(3, 32, 2, 40, [1, 1]), (600, 64, 3, 904, [2, 2]), (700, 128, 3, 200, [2, 2])]
    {
        let tile = head_dim.min(64);
        let width = 3 * head_dim;
        let w = rig.random(3 * width, depth, (depth as f32).powf(-0.5));
        let bias = (head_dim != 32).then(|| rig.random(1, 3 * width, 0.5));
        let (mut kept, mut projected) = (Vec::new(), Vec::new());
        for step in 0..steps {
            let (x, last) = (rig.random(rows, depth, 1.0), step + 1 == steps);
            let ancestor = |i: usize| if i % (step + 1) == step { i / (step + 1) } else { rig.below(rows) } as u32;
            let ancestors: Vec<_> = (0..rows * (step + 1)).map(ancestor).collect();
            let keeps = (!last).then(|| rig.blank(rows, 2 * width));
            let (out, out_fp8) =
                (rig.blank(rows, width), last.then(|| rig.blank_fp8(rows, width, tile)));
            let attention = QkvAttention {
                scale: 0.15,
                halved: tile < head_dim,
                ancestors: (rig.raw(&ancestors), step + 1),
                earlier: &kept,
                kv_out: keeps,
            };
            let columns = attention.parts() * tile;
            let tiling = Tiling { warpgroups, columns, cluster, persistent: cluster > 1 };
            let gemm = Gemm {
                epilogue: Epilogue::Attention(attention),
                bias: bias.as_ref().map(|bias| rig.put(bias).ptr),
                out: Some(out),
                out_fp8,
                ..Gemm::new(
                    Operand::Bf16(rig.put(&x)),
                    Operand::Bf16(rig.put(&permuted(&w, false))),
                    tiling,
                )
            };
            rig.run(&[gemm.call(Target { multiprocessors: 4, ..rig.target })]);
            kept.extend(keeps);

            let all = linear(&x, &w, bias.as_ref(), None);
            let [q, k, v] = [0, 1, 2].map(|part| {
                Host::from_fn(rows, width, |row, c| {
                    all.row(row)[(c / tile * 3 + part) * tile + c % tile]
                })
            });
            projected.push([k, v]);
            let views: Vec<_> =
                projected.iter().map(|pair| pair.each_ref().map(Host::view)).collect();
            let prefix = Some(cpu::Prefix { steps: &views, ancestors: &ancestors });
            let twin = cpu::Attention {
                activation: None,
                query: q.view(),
                head_dim,
                scale: 0.15,
                context: None,
                prefix,
                bias: None,
                window: None,
            };
            let twin = Host::of(rows, width, |out| twin.run(out));
            rig.check(Operand::Bf16(out), &twin, (rows, step));
            out_fp8.iter().for_each(|&out| rig.check(Operand::Fp8(out), &twin, (rows, step)));
        }
    }
}
