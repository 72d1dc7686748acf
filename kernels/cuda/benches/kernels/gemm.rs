//! The workloads' GEMMs, each beside the tilings that were not chosen and cuBLASLt.

use recogem_kernels_cuda::{BlasGemm, Call, Matrix, Operand, Quantized, Squares, ops::*};
use serde_json::json;

use crate::{Line, random, rig::Rig};

fn operand(rig: &Rig, rows: usize, width: usize, span: Option<usize>, deviation: f32) -> Operand {
    let Some(span) = span else { return Operand::Bf16(random(rig, rows, width, deviation)) };
    let pattern: Vec<u8> =
        (0..100_003).map(|_| (0x58 + rig.below(0x27) + 0x80 * rig.below(2)) as u8).collect();
    let mut bytes = pattern.repeat((rows * width).div_ceil(pattern.len()));
    bytes.truncate(rows * width);
    bytes.extend(
        (deviation / 200.0)
            .to_le_bytes()
            .repeat((Quantized::bytes(rows, width, span) - rows * width) / 4),
    );
    Operand::Fp8(Quantized { ptr: rig.raw(&bytes), rows, width, span })
}

/// `role` is `plain` after a norm, `gated` after a norm, or `add` onto the residual stream.
fn shape_line(
    rig: &Rig,
    [rows, columns, depth]: [usize; 3],
    role: &str,
    span: Option<usize>,
) -> Line {
    let (gated, add, fp8) = (role == "gated", role == "add", span.is_some());
    let (a, w) =
        (operand(rig, rows, depth, span, 1.0), operand(rig, columns, depth, span.map(|_| 0), 0.02));
    let (width, out_fp8) = (columns >> u8::from(gated), fp8 && role != "plain");
    let (out, bytes) =
        (random(rig, rows, columns, 1.0), rig.poison(Quantized::bytes(rows, width, 32)));
    let squares = rig.raw(&[depth as f32 / 4.0].repeat(rows * columns.div_ceil(32)));
    let work = GemmShape { rows, columns, depth, gated, fp8, ..GemmShape::default() };
    let mut tilings = Vec::from_iter(Tiling::all(work));
    tilings.sort_by_key(|tiling| tiling.cycles(work));
    let way = |&tiling: &Tiling| {
        let gemm = Gemm {
            norm: (!add).then_some((Squares { ptr: squares, parts: 4, sums: false }, 1e-6)),
            epilogue: match gated {
                true => Epilogue::Gated(Activation::Silu),
                false => Epilogue::Linear {
                    residual_norm: None,
                    activation: None,
                    residual: add.then_some(out),
                    expert_rows: None,
                },
            },
            out: (!(gated && fp8)).then_some(Matrix::new(out.ptr, rows, width)),
            out_fp8: out_fp8.then(|| Quantized {
                ptr: bytes,
                rows,
                width,
                span: tiling.columns >> u8::from(gated),
            }),
            out_squares: add.then_some(Squares {
                ptr: squares,
                parts: columns.div_ceil(tiling.columns),
                sums: false,
            }),
            ..Gemm::new(a, w, tiling)
        };
        (
            format!("{}x{}c{}", 64 * tiling.warpgroups, tiling.columns, tiling.cluster),
            vec![gemm.call(rig.target)],
        )
    };
    let mut ways: Vec<_> = tilings[..if rows > 512 { 2 } else { 6 }].iter().map(way).collect();
    let bare = BlasGemm {
        a,
        w,
        bias: None,
        residual: add.then_some(out),
        out,
        workspace: rig.poison(BlasGemm::WORKSPACE),
        invariant: false,
        batch: None,
    };
    ways.push(("cuBLASLt".into(), vec![Call::Blas(bare)]));
    let shape =
        json!({"rows": rows, "columns": columns, "depth": depth, "role": role, "fp8_span": span});
    Line { shape, ways }
}

pub fn all(rig: &Rig) -> Vec<Line> {
    let mut lines = Vec::new();
    for rows in [16384, 512, 32] {
        let layer = [
            (896, 896, "plain", 224),
            (896, 896, "add", 64),
            (2688, 896, "plain", 224),
            (4864, 896, "gated", 224),
            (896, 2432, "add", 128),
        ];
        for (columns, depth, role, span) in layer {
            let spans = [None, Some(span)].into_iter().take(if rows > 512 { 2 } else { 1 });
            lines.extend(spans.map(|span| shape_line(rig, [rows, columns, depth], role, span)));
        }
    }
    lines.push(shape_line(rig, [16384, 896, 2432], "add", Some(2432)));
    lines.push(shape_line(rig, [16384, 8192, 896], "plain", None));
    for rows in [8192, 256] {
        lines.extend(
            [(12288, 2048, "gated"), (2048, 6144, "add")]
                .map(|(columns, depth, role)| shape_line(rig, [rows, columns, depth], role, None)),
        );
    }
    lines
}
