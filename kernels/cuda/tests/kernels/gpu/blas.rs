use recogem_kernels_cpu as cpu;
use recogem_kernels_cuda::{BlasGemm, Call, Matrix, Operand, Quantized, Squares, ops::*};

use super::{
    gemm::linear,
    rows::{ACTIVATIONS, gate, normalized},
};
use crate::rig::{BF16, FP8, Host, Rig};

fn product(rig: &Rig, [a, w]: [Operand; 2], extras: [Option<&Host>; 2]) -> Host {
    let [bias, residual] = extras.map(|extra| extra.map(|extra| rig.put(extra)));
    let (out, workspace) = (rig.blank(a.rows(), w.rows()), rig.poison(BlasGemm::WORKSPACE));
    let bias = bias.map(|bias| bias.ptr);
    let call = Call::Blas(BlasGemm {
        a,
        w,
        bias,
        residual,
        out,
        workspace,
        invariant: false,
        batch: None,
    });
    // SAFETY: the rig's buffers live as long as it does.
    unsafe { rig.stream.tune(&call, &|_| ()) }.unwrap();
    rig.run(&[call]);
    rig.get(out)
}

#[test]
#[ignore = "needs a GPU"]
fn cublaslt_adds_bias_and_residual() {
    let rig = Rig::new();
    for (rows, columns, depth, extras) in [(1, 8, 13, false), (77, 304, 1001, true)] {
        let (x, w) = (rig.random(rows, depth, 1.0), rig.random(columns, depth, 0.05));
        let added = [1, rows].map(|rows| extras.then(|| rig.random(rows, columns, 1.0)));
        let [bias, residual] = added.each_ref().map(Option::as_ref);
        product(&rig, [&x, &w].map(|of| Operand::Bf16(rig.put(of))), [bias, residual]).matches(
            &linear(&x, &w, bias, residual),
            BF16,
            rows,
        );
    }
}

/// Either kernel that quantises whole rows makes the input, with or without a norm to follow.
#[test]
#[ignore = "needs a GPU"]
fn cublaslt_multiplies_fp8() {
    let rig = Rig::new();
    for (rows, columns, depth) in [(1, 24, 21), (77, 296, 1001), (300, 512, 2048)] {
        let (x, w) = (rig.random(rows, depth, 0.7), rig.random_fp8(columns, depth, 0, 0.05));
        let (bias, residual) = (rig.random(1, columns, 0.2), rig.random(rows, columns, 0.2));
        let a = rig.blank_fp8(rows, depth, Quantized::whole(depth));
        let (operands, extras) = ([a, w].map(Operand::Fp8), [Some(&bias), Some(&residual)]);
        let twin = |x: &Host| linear(x, &rig.get_in(operands[1]), extras[0], extras[1]);

        let sums = rig.put(&x);
        for (finishes, normed) in [(false, false), (false, true), (true, false), (true, true)] {
            let squares =
                normed.then(|| Squares { ptr: rig.poison(4 * rows), parts: 1, sums: false });
            let writer =
                Finish { sums, out_fp8: Some(a), out_squares: squares, ..Finish::default() };
            rig.run(&[if finishes { writer.call() } else { prepare(sums, squares, Some(a)) }]);
            rig.check(operands[0], &x, rows);
            let finish = Finish {
                sums: rig.put(&product(&rig, operands, [None; 2])),
                scales: Some(a.scales()),
                input_norm: normed.then_some(InputNorm { input: operands[0], squares, eps: 0.5 }),
                bias: Some(rig.put(&bias).ptr),
                residual: Some(rig.put(&residual)),
                out: Some(rig.blank(rows, columns)),
                ..Finish::default()
            };
            rig.run(&[finish.call()]);
            let (input, tolerance) = match normed {
                true => (normalized(&x, false), FP8),
                false => (rig.get_in(operands[0]), BF16),
            };
            rig.get(finish.out.unwrap()).matches(
                &twin(&input),
                tolerance,
                (rows, finishes, normed),
            );
        }
    }
}

/// Rows take one warp, several, and more than four vectors in each thread.
fn check_finish(rig: &Rig, fp8: bool) {
    for (width, activation) in [72, 1048, 4096, 8200].into_iter().zip(ACTIVATIONS) {
        let (x, wide) = (rig.random(33, width - 3, 2.0), rig.random(33, 2 * width, 2.0));
        let plain = Host::of(33, x.width, |out| cpu::activate(x.view(), activation, out));
        for (sums, twin, gated) in
            [(&x, plain, false), (&wide, gate(&wide, width, activation), true)]
        {
            let out: Matrix = rig.blank(33, twin.width);
            let out_fp8 = fp8.then(|| rig.blank_fp8(33, twin.width, Quantized::whole(twin.width)));
            let (sums, activation) = (rig.put(sums), Some(activation));
            let finish =
                Finish { sums, activation, gated, out: Some(out), out_fp8, ..Finish::default() };
            rig.run(&[finish.call()]);
            rig.get(out).matches(&twin, BF16, (width, gated));
            out_fp8.iter().for_each(|&out| rig.check(Operand::Fp8(out), &twin, (width, gated)));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn sums_are_activated_and_gated() {
    check_finish(&Rig::new(), false);
}

#[test]
#[ignore = "needs a GPU"]
fn sums_are_scaled_by_the_norm_of_the_gemms_input() {
    let rig = Rig::new();
    for (depth, width) in [(21, 72), (1100, 2432)] {
        let (x, w) = (rig.random(33, depth, 0.7), rig.random(2 * width, depth, 0.05));
        let (bias, out) = (rig.random(1, 2 * width, 0.2), rig.blank(33, width));
        let finish = Finish {
            sums: rig.put(&linear(&x, &w, None, None)),
            input_norm: Some(InputNorm {
                input: Operand::Bf16(rig.put(&x)),
                squares: None,
                eps: 0.5,
            }),
            bias: Some(rig.put(&bias).ptr),
            activation: Some(Activation::Silu),
            gated: true,
            out: Some(out),
            ..Finish::default()
        };
        rig.run(&[finish.call()]);
        let sums = linear(&normalized(&x, false), &w, Some(&bias), None);
        // The gate, the up column and the result are each rounded.
        rig.get(out).matches(&gate(&sums, width, Activation::Silu), 2.0 * BF16, width);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn and_stored_in_fp8() {
    check_finish(&Rig::new(), true);
}
