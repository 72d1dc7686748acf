//! Attention over the context, on the workloads' shapes.

use recogem_kernels_cuda::{Operand, ops::*};
use serde_json::json;

use crate::{
    Line, random,
    rig::{Rig, after},
};

pub fn attention(rig: &Rig) -> Vec<Line> {
    let line = |(batch, kind, [heads, groups, head_dim, len]): (usize, Queries, [usize; 4])| {
        let rows = batch * if let Queries::Beams(beams) = kind { beams } else { len };
        let cached = || after(len, random(rig, (1 + batch) * len, groups * head_dim, 1.0));
        let (queries, keys) =
            (random(rig, rows, heads * head_dim, (head_dim as f32).powf(-0.5)), cached());
        let spans = |each: usize| {
            rig.raw(&Vec::from_iter((0..batch).map(|r| [r, r + 1].map(|r| (r * each) as u32))))
        };
        let attention = Attention {
            projection: None,
            queries,
            kind,
            keys,
            head_dim,
            batch,
            values: if heads == 16 { cached() } else { keys },
            scale: std::f32::consts::LN_2,
            spans: spans(len),
            query_spans: spans(rows / batch),
            runs: 1,
            max_len: len,
            bias: None,
            after: 0,
            activation: None,
            window: None,
            normalizers: None,
            backwards: false,
            out: Operand::Bf16(rig.blank(rows, queries.width)),
        };
        let mut ways = vec![
            ("chosen".into(), vec![attention.call(rig.target)]),
            ("portable".into(), vec![attention.call(rig.target.portable())]),
        ];
        let tilings: &[_] = if head_dim == 64 { &[(3, 128)] } else { &[(3, 64)] };
        ways.extend(tilings.iter().map(|&(warpgroups, keys)| {
            let call =
                attention.wgmma(rig.target, AttentionTiling { warpgroups, keys, split: false });
            (format!("{}x{keys}", 64 * warpgroups), vec![call])
        }));
        let kind = format!("{kind:?}");
        let shape = json!({"batch": batch, "queries": kind, "context": len, "heads": heads, "head_dim": head_dim});
        Line { shape, ways }
    };
    let (beams, prefill) = (Queries::Beams(512), Queries::Tokens { causal: true });
    let small = [(32, beams), (1, beams), (32, Queries::Beams(1))]
        .map(|(batch, kind)| (batch, kind, [14, 14, 64, 512]));
    let large = [
        (32, beams, [11, 11, 128, 512]),
        (32, beams, [14, 2, 128, 3000]),
        (8, prefill, [16, 8, 128, 1000]),
        (8, prefill, [16, 8, 128, 5000]),
    ];
    small.into_iter().chain(large).map(line).collect()
}
