//! Selection from 8,192 codes, on the shapes of the paper's figure 19 and of a lone request.

use std::f32::consts::TAU;

use half::bf16;
use recogem_kernels_cuda::{Matrix, Ptr, ops::*};
use serde_json::json;

use crate::{Line, rig::Rig};

const CODES: usize = 8192;

/// Normal, with a deviation of 3. What a selection can skip depends on the tail, so no request's
/// logits repeat.
fn logits(rig: &Rig) -> Ptr {
    let uniform = || (1 + rig.below(1 << 24)) as f32 / (1 << 24) as f32;
    let normal = |_| 3.0 * (-2.0 * uniform().ln()).sqrt() * (TAU * uniform()).cos();
    rig.raw(&Vec::from_iter((0..1024 * CODES + 17).map(normal).map(bf16::from_f32)).repeat(32))
}

pub fn selection(rig: &Rig) -> Vec<Line> {
    let logits = logits(rig);
    let line = |(batch, rows, kept): (usize, usize, usize)| {
        // A beam's probability falls as one over its rank.
        let score = |row: usize| -((1 + row % rows) as f32).ln();
        let beam = |row| {
            [score(row).to_bits(), 0, 0, 0, 0, 0, CODES as u32, 0, 0, 0, 0, 0, 0, row as u32, 0]
        };
        let mut rules = vec![0; Rules::words(3)];
        Rules { beam: u32::MAX, ..Rules::default() }.write(3, &mut rules);
        let header = rig.raw(&vec![0u32; LiveRows::header_words(batch)]);
        let live = LiveRows { header, table: rig.poison(16 * batch * kept), step: 2 };
        let selection = Selection {
            logits: Matrix::new(logits, batch * rows, CODES),
            summaries: None,
            beams: Beams {
                ptr: rig.raw(&(0..batch * rows).map(beam).collect::<Vec<_>>()),
                levels: 3,
                step: 1,
                echo: false,
            },
            live: LiveRows { table: rig.poison(12 * batch * rows), step: 1, ..live },
            requests: batch,
            rows,
            kept,
            codes: CODES,
            children: Children::All { next_codes: CODES },
            legal: false,
            columns: None,
            tokens: None,
            suffix: (Ptr::default(), 0),
            parts: Parts::default(),
            rules: rig.raw(&rules.repeat(batch)),
            lists: Ptr::default(),
            kept_before: 0,
            next: Some(NextStep { beams: rig.poison(64 * batch * kept), live, rows: kept }),
            outputs: (rig.poison(4 * batch * Report::words(3)), Report::words(3)),
            keys: (Ptr::default(), kept),
            scratch: Ptr::default(),
        };
        let calls = Selection { scratch: rig.poison(selection.scratch_bytes()), ..selection }
            .calls(rig.target);
        let ways = vec![
            ("both".into(), calls.to_vec()),
            ("precut".into(), calls[..1].to_vec()),
            ("merge".into(), calls[1..].to_vec()),
        ];
        Line { shape: json!({"batch": batch, "rows": rows, "beam": kept}), ways }
    };
    let swept = [4, 8, 16, 32].into_iter().flat_map(|batch| [512, 1024].map(|k| (batch, k, k)));
    swept.chain([(1, 512, 512), (1, 1, 512)]).map(line).collect()
}
