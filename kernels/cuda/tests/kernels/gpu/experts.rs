use recogem_kernels_cpu as cpu;
use recogem_kernels_cuda::{BlasGemm, Call, Operand, Ptr, Quantized, Target, ops::*};

use super::rows::{blank_squares, check_squares, normalized, permuted, put_squares};
use crate::rig::{BF16, FP8, Host, Rig};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Path {
    Portable,
    PortableFp8,
    Hopper,
    HopperFp8,
}

/// The portable GEMMs are run in their `nth` way, counted from the last, which is cuBLASLt's.
fn layer(rig: &Rig, path: Path, nth: usize, [rows, width, hidden, experts, top_k]: [usize; 5]) {
    let fp8 = matches!(path, Path::PortableFp8 | Path::HopperFp8);
    let portable = matches!(path, Path::Portable | Path::PortableFp8);
    let span = |width| if portable { Quantized::whole(width) } else { 64 };
    let weight = |rows, depth: usize| {
        let deviation = (depth as f32).powf(-0.5);
        if fp8 {
            Operand::Fp8(rig.random_fp8(rows, depth, 0, deviation))
        } else {
            Operand::Bf16(rig.put(&rig.random(rows, depth, deviation)))
        }
    };
    let [ups, downs] = [hidden, width].map(|n| if portable { n } else { n.next_multiple_of(32) });
    let (up, down) = (weight(experts * 2 * ups, width), weight(experts * downs, hidden));
    let (residual, bias) = (rig.random(rows, width, 0.1), rig.random(1, experts, 0.2).values);
    let input = match fp8 {
        true => Operand::Fp8(rig.random_fp8(rows, width, span(width), 1.0)),
        false => Operand::Bf16(rig.put(&rig.random(rows, width, 1.0))),
    };
    let (x, logits) = (rig.get_in(input), rig.random(rows, experts, 2.0));

    let groups = Groups { rows, experts, top_k, ptr: Ptr::default() };
    let groups = Groups { ptr: rig.poison(groups.bytes()), ..groups };
    let counts = rig.raw(&vec![0u8; Groups::counts_bytes(experts)]);
    let between = rig.blank_in(groups.tiled_rows(), hidden, fp8.then_some(span(hidden)));
    let (parts, out, sums) = (
        rig.blank(groups.choices(), width),
        rig.blank(rows, width),
        blank_squares(rig, rows, 1, top_k > 1),
    );
    let out_fp8 = fp8.then(|| rig.blank_fp8(rows, width, Quantized::whole(width)));
    // The shapes differ in `top_k`, and so between them they have every kind of router.
    let routing = if top_k % 3 == 0 { Routing::Softmax } else { Routing::Sigmoid };
    let (bias, normalize) = ((top_k != 3).then_some(&bias[..]), top_k != 9);
    let router = Router { routing, bias: bias.map(|bias| rig.raw(bias)), normalize };
    let mut calls = vec![groups.route(rig.put(&logits), router, counts)];
    let mut normed = x.clone();
    if portable {
        let gated = between.bf16().unwrap_or_else(|| rig.blank(between.rows(), hidden));
        let gemm = |first, operands, out| {
            let scratch = rig.poison(BatchedExperts::bytes(&groups, first, operands));
            let batched = BatchedExperts { scratch, workspace: rig.poison(BlasGemm::WORKSPACE) };
            let Call::Choice(ways) = groups.gemm(first, operands, out, Some(batched), rig.target)
            else {
                unreachable!("there is a kernel, and cuBLASLt")
            };
            ways.iter().rev().cycle().nth(nth).unwrap().clone()
        };
        calls.push(gemm(true, [input, up], gated));
        calls.extend(between.fp8().map(|between| prepare(gated, None, Some(between))));
        calls.push(gemm(false, [between, down], parts));
    } else {
        let tiling = Tiling {
            warpgroups: groups.tile() / 64,
            columns: 128,
            cluster: groups.tile() / 64,
            persistent: rows > 50,
        };
        let first = Gemm {
            norm: Some((put_squares(rig, &x, 1, false), 0.5)),
            grouping: Grouping::ExpertsUp(groups),
            epilogue: Epilogue::Gated(Activation::Silu),
            out: between.bf16(),
            out_fp8: between.fp8(),
            ..Gemm::new(input, up, tiling)
        };
        let second = Gemm {
            grouping: Grouping::ExpertsDown(groups),
            out: Some(parts),
            ..Gemm::new(between, down, tiling)
        };
        // So few blocks that each takes many tiles.
        calls.extend(
            [first, second].map(|gemm| gemm.call(Target { multiprocessors: 6, ..rig.target })),
        );
        normed = normalized(&x, false);
    }
    calls.push(combine(parts, Some(rig.put(&residual)), out, Some(sums), out_fp8));
    // Twice, since each routing relies on the one before to clear the counts.
    rig.run(&[calls.clone(), calls].concat());

    let (mut up, mut down) = (rig.get_in(up), rig.get_in(down));
    if !portable {
        (up, down) = (permuted(&up, true), permuted(&down, false));
    }
    let outputs: Vec<_> = (0..experts)
        .map(|e| {
            let up = Host::from_fn(2 * hidden, width, |r, c| {
                up.row(e * 2 * ups + gated_row(r % hidden) + r / hidden * 8)[c]
            });
            let (up, down) = (
                cpu::Packed::new(up.view()),
                cpu::Packed::new(down.view().row_range(e * downs..e * downs + width)),
            );
            let ffn = cpu::Ffn::new(&up, &down, cpu::Activation::Silu, true);
            Host::of(rows, width, |out| ffn.run(normed.view(), None, out))
        })
        .collect();
    let choices = cpu::Router { routing, bias, top_k, normalize }.route(logits.view());
    let twin = Host::from_fn(rows, width, |row, c| {
        let chosen = choices[row * top_k..][..top_k].iter();
        residual.row(row)[c]
            + chosen.map(|choice| choice.weight * outputs[choice.expert].row(row)[c]).sum::<f32>()
    });
    // Gate, up and hidden are each rounded.
    rig.get(out).matches(&twin, 2.0 * if fp8 { FP8 } else { BF16 }, (path, rows));
    out_fp8.iter().for_each(|&fp8| rig.check(Operand::Fp8(fp8), &rig.get(out), path));
    check_squares(rig, sums, &rig.get(out));
}

fn layers(rig: &Rig, path: Path, nth: usize) {
    for shape in
        [[1, 40, 24, 3, 1], [50, 136, 72, 53, 3], [700, 264, 200, 5, 2], [90, 264, 16, 300, 9]]
    {
        layer(rig, path, nth, shape);
    }
}

fn portable_layers(path: Path) {
    let rig = Rig::new();
    // Other cards are not offered cuBLASLt's way, and so need not have it.
    let first = usize::from(!rig.target.capabilities.slow_mma);
    (first..2).for_each(|nth| layers(&rig, path, nth));
    for (nth, rows) in (first..6).flat_map(|nth| [(nth, 60), (nth, 300)]) {
        layer(&rig, path, nth, [rows, 328, 216, 3, 2]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn portable_experts() {
    portable_layers(Path::Portable);
}

#[test]
#[ignore = "needs a GPU"]
fn portable_experts_in_fp8() {
    portable_layers(Path::PortableFp8);
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_experts() {
    let rig = Rig::hopper();
    layers(&rig, Path::Hopper, 0);
    layers(&rig, Path::HopperFp8, 0);
}
