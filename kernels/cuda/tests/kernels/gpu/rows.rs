use half::{bf16, f16};
use recogem_kernels_cpu as cpu;
use recogem_kernels_cuda::{Matrix, Operand, Quantized, Squares, ops::*, padded};

use crate::rig::{BF16, Host, Rig};

pub const ACTIVATIONS: [Activation; 4] =
    [Activation::Relu, Activation::Silu, Activation::Gelu, Activation::GeluTanh];

/// `activation(gate) * up` of columns that are laid out by `gated_row`.
pub fn gate(wide: &Host, width: usize, activation: Activation) -> Host {
    let active =
        Host::of(wide.rows(), wide.width, |out| cpu::activate(wide.view(), activation, out));
    Host::from_fn(wide.rows(), width, |row, c| {
        active.row(row)[gated_row(c)] * wide.row(row)[gated_row(c) + 8]
    })
}

/// Permutes a weight's rows as the GEMM wants them. Doing that again undoes it.
pub fn permuted(w: &Host, gated: bool) -> Host {
    let from = |row| match gated {
        true => gated_row(permuted_row(row / 16 * 8 + row % 8)) + row % 16 / 8 * 8,
        false => permuted_row(row),
    };
    Host::from_fn(w.rows(), w.width, |row, c| w.row(from(row))[c])
}

pub fn summaries(logits: &Host) -> Host {
    let values = logits.values.chunks(Selection::SUMMARY).flat_map(|run| {
        let peak = run.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        [peak, run.iter().map(|x| (x - peak.max(f32::MIN)).exp()).sum()]
    });
    Host { values: values.collect(), width: 2 * logits.width / Selection::SUMMARY }
}

/// `[parts, rows]` of squares, and with `sums` as many parts of each row's sum.
pub fn put_squares(rig: &Rig, x: &Host, parts: usize, sums: bool) -> Squares {
    let host = Host::from_fn(parts << u8::from(sums), x.rows(), |part, row| {
        let own = x.row(row).iter().skip(part % parts).step_by(parts);
        own.map(|&x| if part < parts { x * x } else { x }).sum()
    });
    Squares { ptr: rig.raw(&host.values), parts, sums }
}

pub fn blank_squares(rig: &Rig, rows: usize, parts: usize, sums: bool) -> Squares {
    Squares { ptr: rig.poison(Squares::bytes(rows, parts, sums)), parts, sums }
}

/// A sum may cancel, so its error is measured against the row's size.
#[track_caller]
pub fn check_squares(rig: &Rig, Squares { ptr, parts, sums }: Squares, x: &Host) {
    let found = rig.floats(ptr, parts << u8::from(sums), x.rows());
    for row in 0..x.rows() {
        let total = |first| (first..first + parts).map(|part| found.row(part)[row]).sum::<f32>();
        let of_row = |f: fn(f32) -> f32| x.row(row).iter().copied().map(f).sum::<f32>();
        let squares = of_row(|x| x * x);
        assert!((total(0) - squares).abs() <= 1e-5 * squares, "the squares of row {row}");
        let is_right = || (total(parts) - of_row(|x| x)).abs() <= 1e-5 * of_row(f32::abs);
        assert!(!sums || is_right(), "the sum of row {row}");
    }
}

/// With no gain.
pub fn normalized(x: &Host, centered: bool) -> Host {
    let weight = &vec![1.0; x.width];
    let norm = cpu::Norm { weight, bias: None, centered, eps: 0.5 };
    Host::of(x.rows(), x.width, |out| norm.run(x.view(), out))
}

/// Each row less its mean.
pub fn centered(x: &Host) -> Host {
    let means = Vec::from_iter(
        x.values.chunks(x.width).map(|row| row.iter().sum::<f32>() / x.width as f32),
    );
    Host::from_fn(x.rows(), x.width, |row, c| x.row(row)[c] - means[row])
}

#[test]
#[ignore = "needs a GPU"]
fn gather_puts_lookups_side_by_side() {
    let rig = Rig::new();
    for widths in [[8, 304, 16], [5, 67, 3]] {
        let rows = 77;
        let tables = widths.map(|width| rig.random(rows, width, 1.0));
        let ids: Vec<u32> = (0..2 * rows).map(|_| rig.below(rows) as u32).collect();
        let ptr = rig.raw(&ids);
        let indices = [Index::Listed(ptr, 2), Index::Repeated(1), Index::Listed(ptr.offset(4), 2)];
        let lookups: Vec<_> = tables
            .iter()
            .zip(indices)
            .map(|(table, index)| Lookup { table: rig.put(table), index })
            .collect();
        let out = rig.blank(rows, widths.iter().sum());
        rig.run(&[gather(&lookups, out)]);
        let row = |r: usize| {
            [
                tables[0].row(ids[2 * r] as usize),
                tables[1].row(r),
                tables[2].row(ids[2 * r + 1] as usize),
            ]
            .concat()
        };
        assert_eq!(rig.get(out).values, (0..rows).flat_map(row).collect::<Vec<_>>());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gather_finds_a_beams_request_and_position() {
    let rig = Rig::new();
    let (x, spans) = (rig.random(42, 24, 1.0), rig.raw(&[0u32, 7, 7, 7, 7, 47]));
    let requests = (rig.raw(&Vec::from_iter((0..15u32).map(|row| row / 5))), 1);
    for (index, rows) in [
        (Index::Repeated(5), [0, 1, 2]),
        (Index::Repeated(u32::MAX as usize), [0, 0, 0]),
        (Index::Position { requests, spans, step: 0 }, [6, 0, 39]),
        (Index::Position { requests, spans, step: 2 }, [8, 1, 41]),
    ] {
        let out = rig.blank(15, 13);
        rig.run(&[gather(&[Lookup { table: rig.put(&x).columns(3, 13), index }], out)]);
        let twin = Host::from_fn(15, 13, |row, c| x.row(rows[row / 5])[3 + c]);
        assert_eq!(rig.get(out).values, twin.values, "{index:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn picked_columns() {
    let rig = Rig::new();
    let (x, out) = (rig.random(33, 45, 1.0), rig.blank(33, 301));
    let column = |c| if c % 7 == 0 || c >= 301 { u32::MAX } else { rig.below(45) as u32 };
    let columns = Vec::from_iter((0..padded(301)).map(column));
    rig.run(&[pick(rig.put(&x), rig.raw(&columns), out)]);
    let value = |row, c: usize| x.row(row).get(columns[c] as usize).copied().unwrap_or(0.0);
    assert_eq!(rig.get(out).values, Host::from_fn(33, 301, value).values);
}

#[test]
#[ignore = "needs a GPU"]
fn sums_and_maxima_of_runs() {
    let rig = Rig::new();
    for (run, width) in [(1, 9), (3, 21), (64, 4), (1003, 3), (1024, 2)] {
        let x = rig.random(19, run * width, 1.0);
        for kind in [Reduction::Sum, Reduction::Max] {
            let out = rig.blank(19, width);
            rig.run(&[reduce(rig.put(&x), kind, out)]);
            let twin = Host::of(19, width, |out| cpu::reduce(x.view(), kind, out));
            rig.get(out).matches(&twin, BF16, (run, kind));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_requests_last_row_and_mean() {
    let rig = Rig::new();
    let (x, spans) = (rig.random(90, 301, 1.0), [[0u32, 0], [0, 1], [1, 8], [8, 8], [8, 77]]);
    for last in [false, true] {
        let out = rig.blank(5, 301);
        rig.run(&[pool(rig.put(&x), rig.raw(&spans), last, out)]);
        let twin = Host::of(5, 301, |mut out| {
            for (request, ends) in spans.iter().enumerate() {
                let first = if last { ends[1].saturating_sub(1).max(ends[0]) } else { ends[0] };
                let rows = x.view().row_range(first as usize..ends[1] as usize);
                cpu::mean_of_rows(rows, out.row(request));
            }
        });
        rig.get(out).matches(&twin, BF16, last);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn activations_and_scattering() {
    let rig = Rig::new();
    let x = rig.random(33, 301, 2.0);
    for activation in ACTIVATIONS {
        let plain = Activate {
            input: rig.put(&x),
            out: rig.blank(33, 301),
            activation: Some(activation),
            ..Default::default()
        };
        rig.run(&[plain.call()]);
        rig.get(plain.out).matches(
            &Host::of(33, 301, |out| cpu::activate(x.view(), activation, out)),
            BF16,
            activation,
        );
    }
    let places: Vec<u32> = (0..33).map(|row| if row < 20 { 19 - row } else { u32::MAX }).collect();
    let scatter = Activate {
        input: rig.put(&x),
        out: rig.blank(20, 301),
        destinations: Some(rig.raw(&places)),
        ..Default::default()
    };
    rig.run(&[scatter.call()]);
    assert_eq!(
        rig.get(scatter.out).values,
        (0..20).rev().flat_map(|row| x.row(row).to_vec()).collect::<Vec<_>>()
    );
}

#[test]
#[ignore = "needs a GPU"]
fn norms_of_rows_and_heads() {
    let rig = Rig::new();
    let shapes = [(13, 13, true), (899, 899, false), (72, 24, true), (4104, 4104, true)];
    for ((width, run, with_gain), centered) in
        shapes.into_iter().flat_map(|s| [(s, false), (s, true)])
    {
        let x = rig.random(19, width, 3.0);
        let x = Host::from_fn(19, width, |row, c| (x.row(row)[c] + row as f32).round());
        let [gain, bias] = [(); 2].map(|()| {
            let mut values = rig.random(1, run, 1.0).values;
            values.resize(padded(run), 0.0);
            values
        });
        let gain = if with_gain { gain } else { vec![1.0; run] };
        let (input, before) = (rig.put(&x), blank_squares(&rig, 19, 1, centered));
        let normalize = Normalize {
            input,
            run,
            norm: Norm { gain: with_gain.then(|| rig.raw(&gain)), eps: 0.5 },
            bias: centered.then(|| rig.raw(&bias)),
            centered,
            out: input,
            out_squares: (run == width && with_gain).then(|| blank_squares(&rig, 19, 1, centered)),
            out_fp8: None,
        };
        rig.run(&[prepare(input, Some(before), None), normalize.call()]);
        let twin = cpu::Norm {
            weight: &gain[..run],
            bias: centered.then(|| &bias[..run]),
            centered,
            eps: 0.5,
        };
        let twin = Host::of(19, width, |out| twin.run(x.view(), out));
        rig.get(input).matches(&twin, BF16, (width, run, centered));
        check_squares(&rig, before, &x);
        normalize.out_squares.iter().for_each(|&after| check_squares(&rig, after, &rig.get(input)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn rotary_positions_after_a_head_norm() {
    let rig = Rig::new();
    for (head_dim, normed, beams) in
        [(8, false, None), (24, true, Some(5)), (128, true, None), (256, false, Some(5))]
    {
        let (x, gain) = (rig.random(15, 4 * head_dim, 1.0), rig.random(1, head_dim, 1.0).values);
        let frequencies: Vec<f32> = (0..head_dim / 2).map(|i| 0.8f32.powi(i as i32)).collect();
        let angles = (0..50).flat_map(|at| frequencies.iter().map(move |f| at as f32 * f));
        let turns = rig.raw(&angles.map(|angle| [angle.cos(), angle.sin()]).collect::<Vec<_>>());
        let places: Vec<u32> = (0..15).map(|row| [7, 0, 40][row / 5] + 2).collect();
        let positions = match beams {
            Some(beams) => {
                let requests = (rig.raw(&Vec::from_iter((0..15u32).map(|row| row / beams))), 1);
                Positions::After { requests, spans: rig.raw(&[0u32, 7, 7, 7, 7, 47]), step: 3 }
            }
            None => Positions::Listed(rig.raw(&places)),
        };
        let (norm, out) = (
            normed.then(|| Norm { gain: Some(rig.raw(&gain)), eps: 1e-6 }),
            rig.blank(15, x.width),
        );
        let input = rig.put(&x);
        // The last part is only copied.
        let parts =
            [(0, 2), (2, 1), (3, 1)].map(|(start, heads)| (start * head_dim, heads * head_dim));
        let parts = parts.map(|(start, width)| Rotated {
            input: input.columns(start, width),
            turns: (start < 3 * head_dim).then_some(turns),
            norm,
            factor: if start == 0 { 0.3 } else { 1.0 },
            out: out.columns(start, width),
            destinations: None,
        });
        rig.run(&[Rotate { parts: &parts, head_dim, positions }.call()]);
        let normalized = if normed {
            Host::of(15, x.width, |out| cpu::Norm::rms(&gain, 1e-6).run(x.view(), out))
        } else {
            x.clone()
        };
        let twin = Host::of(15, x.width, |out| {
            cpu::Rotary::new(&frequencies, 50).rotate(normalized.view(), &places, out)
        });
        let twin = Host::from_fn(15, x.width, |row, c| match c / head_dim {
            0 | 1 => twin.row(row)[c] * 0.3,
            2 => twin.row(row)[c],
            _ => x.row(row)[c],
        });
        rig.get(out).matches(&twin, BF16, head_dim);
    }
}

fn arranges(rig: &Rig, out: Operand) {
    let (x, gain) = (rig.random(3, 301, 1.0), rig.random(1, 301, 1.0).values);
    let tensors = [
        (Source::F32, rig.raw(&x.values)),
        (Source::F16, rig.raw(&x.values.iter().copied().map(f16::from_f32).collect::<Vec<_>>())),
        (Source::Bf16, rig.raw(&x.values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>())),
    ];
    let part = |(i, (source, tensor)): (usize, (Source, _))| {
        let moves = rig.raw(&[[2, i as u32], [0, 3 + i as u32]]);
        let gain = Some(rig.raw(&gain));
        Arrange { tensor, source, moves, count: 2, gain, factor: 0.3, centered: i == 1, out }
    };
    rig.run(&Arrange::calls(&tensors.into_iter().enumerate().map(part).collect::<Vec<_>>()));
    let plain =
        Host::from_fn(6, 301, |row, c| x.row(if row < 3 { 2 } else { 0 })[c] * gain[c] * 0.3);
    let both = [&plain, &centered(&plain)];
    rig.check(
        out,
        &Host::from_fn(6, 301, |row, c| both[usize::from(row % 3 == 1)].row(row)[c]),
        out,
    );
}

#[test]
#[ignore = "needs a GPU"]
fn weights_are_arranged_from_every_type() {
    let rig = Rig::new();
    arranges(&rig, Operand::Bf16(Matrix::new(rig.raw(&vec![0u8; Matrix::bytes(6, 301)]), 6, 301)));
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_quantises_weights_and_rows() {
    let rig = Rig::hopper();
    let ptr = rig.raw(&vec![0u8; Quantized::bytes(6, 301, 0)]);
    arranges(&rig, Operand::Fp8(Quantized { ptr, rows: 6, width: 301, span: 0 }));
    let x = rig.random(21, 301, 1.0);
    let x = Host::from_fn(21, 301, |row, c| {
        x.row(row)[c] * if row == 0 { 0.0 } else { 4f32.powi(row as i32 - 10) }
    });
    let out = rig.blank_fp8(21, 301, Quantized::whole(301));
    rig.run(&[prepare(rig.put(&x), None, Some(out))]);
    rig.check(Operand::Fp8(out), &x, "rows");

    let (input, out) = (rig.put(&x), rig.blank_fp8(21, 301, Quantized::whole(301)));
    let norm = Norm { gain: None, eps: 0.5 };
    let normalize = Normalize {
        input,
        run: 301,
        norm,
        bias: None,
        centered: true,
        out: input,
        out_squares: None,
        out_fp8: Some(out),
    };
    rig.run(&[normalize.call()]);
    rig.check(Operand::Fp8(out), &normalized(&x, true), "a norm's rows");
}
