//! Plain selection against a full sort of every candidate. The engine's tests compare the parts of
//! a policy with the reference search.

use recogem_kernels_cpu as cpu;
use recogem_kernels_cuda::{Ptr, ops::*};

use super::rows::summaries;
use crate::rig::{Host, Rig};

const LEVELS: usize = 3;
const STEP: usize = 1;
const BATCH: usize = 3;
/// The words before a beam's live row that only rules and parts use.
const UNUSED: usize = 5;
const NONE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Scores {
    Random,
    /// Every candidate has one score.
    Flat,
    /// A handful of scores.
    Tied,
    /// Most logits are minus infinity, most beams are dead, and one request's all are.
    Masked,
    /// Each candidate beats all before it, so the pool fills again and again.
    Ascending,
}

#[derive(Debug, Clone, Copy)]
struct Case {
    rows: usize,
    codes: usize,
    kept: usize,
    /// The most children of a beam in the catalog. One with none is finished.
    children: Option<usize>,
    mapped: bool,
    legal: bool,
    suffix: usize,
    summarized: bool,
}

const DENSE: Case = Case {
    rows: 1,
    codes: 8192,
    kept: 512,
    children: None,
    mapped: false,
    legal: false,
    suffix: 0,
    summarized: false,
};

fn select(rig: &Rig, case: Case, scores: Scores) {
    let Case { rows, codes, kept, .. } = case;
    let (all, width) = (BATCH * rows, if case.mapped { codes + 11 } else { codes });
    let random = rig.random(all, width, 3.0);
    let logits = Host::from_fn(all, width, |row, c| match (scores, random.row(row)[c]) {
        (Scores::Random, x) => x,
        (Scores::Flat, _) => 0.5,
        (Scores::Tied, _) => ((c + row) % width % 3) as f32,
        (Scores::Masked, x) => {
            if x > 4.5 {
                x
            } else {
                f32::NEG_INFINITY
            }
        }
        (Scores::Ascending, _) => (c * 100 / width) as f32 / 128.0,
    });
    let score = |row: usize| match scores {
        Scores::Random => -random.row(row)[0].abs(),
        Scores::Masked if row < rows || row % 4 == 3 => f32::NEG_INFINITY,
        Scores::Ascending => (row % rows) as f32 - 5000.0,
        _ => -1.0,
    };
    // In an unconstrained search, some codes have no token.
    let column = |code: usize| {
        if case.children.is_none() && code % 7 == 3 { NONE } else { (width - 1 - code) as u32 }
    };
    let columns: Vec<u32> =
        (0..codes).map(|code| if case.mapped { column(code) } else { code as u32 }).collect();
    let suffix: Vec<u32> = (0..case.suffix as u32).map(|i| i + 2).collect();

    let (mut edges, mut beams) = (Vec::new(), Vec::new());
    for row in 0..all {
        let (first, count) =
            (edges.len() as u32, case.children.map_or(codes, |most| rig.below(most + 1)));
        edges.extend((0..count).map(|i| (i * codes / count) as u32));
        let tail = if count == 0 { rig.below(case.suffix + 1) as u32 } else { 0 };
        let first_edge = if case.children.is_some() { first } else { 0 };
        beams.push((
            [score(row).to_bits(), row as u32, NONE, NONE, 9, first_edge, count as u32, tail, 77],
            first,
        ));
    }
    let next_first: Vec<u32> = (0..=edges.len() as u32).map(|edge| 2 * edge).collect();
    let caps = [NONE, kept as u32, kept as u32 / 2 + 1];
    let mut rules = vec![0; BATCH * Rules::words(LEVELS)];
    for (words, cap) in rules.chunks_mut(Rules::words(LEVELS)).zip(caps) {
        Rules { beam: cap, ..Rules::default() }.write(LEVELS, words);
    }
    let firsts = [rig.raw(&next_first)];
    // The rows of the logits are in reverse, and each has the ancestor 55.
    let reversed = Host::from_fn(all, width, |row, c| logits.row(all - 1 - row)[c]);
    let words = |(row, (beam, _)): (usize, &([u32; 9], u32))| {
        [&beam[..8], &[0; UNUSED], &[(all - 1 - row) as u32], &beam[8..]].concat()
    };
    let header = rig.raw(&vec![0u32; LiveRows::header_words(BATCH)]);
    let live = LiveRows { header, table: rig.poison(16 * BATCH * kept), step: STEP + 1 };
    let next = NextStep { beams: rig.poison(4 * (11 + UNUSED) * BATCH * kept), live, rows: kept };
    let selection = Selection {
        logits: rig.put(&reversed),
        beams: Beams {
            ptr: rig.raw(&Vec::from_iter(beams.iter().enumerate().flat_map(words))),
            levels: LEVELS,
            step: STEP,
            echo: false,
        },
        live: LiveRows { table: rig.raw(&[0u32, 0, 55].repeat(all)), step: STEP, ..live },
        requests: BATCH,
        rows,
        kept,
        codes,
        children: match case.children {
            None => Children::All { next_codes: 2 },
            Some(_) => Children::Catalog {
                codes: rig.raw(&edges),
                ranks: Ptr::default(),
                boosts: None,
                firsts: &firsts,
            },
        },
        legal: case.legal,
        columns: case.mapped.then(|| rig.raw(&columns)),
        tokens: case.mapped.then(|| rig.raw(&columns)),
        suffix: (rig.raw(&suffix), suffix.len()),
        parts: Parts::default(),
        rules: rig.raw(&rules),
        lists: Ptr::default(),
        summaries: case.summarized.then(|| rig.raw(&summaries(&reversed).values)),
        kept_before: 0,
        next: Some(next),
        outputs: (rig.poison(4 * BATCH * Report::words(LEVELS)), Report::words(LEVELS)),
        keys: (Ptr::default(), kept),
        scratch: Ptr::default(),
    };
    let selection = Selection { scratch: rig.poison(selection.scratch_bytes()), ..selection };
    rig.run(&selection.calls(rig.target));
    let survivors: Vec<[u32; 11 + UNUSED]> = rig.read(next.beams, BATCH * kept);
    check_live_rows(rig, next, &survivors, case);
    let survivors = Vec::from_iter(survivors.iter().map(|s| [&s[..8], &s[9 + UNUSED..]].concat()));
    let offsets = Vec::from_iter(rig.read(selection.scratch, 4 * all).into_iter().step_by(4));
    let offsets: &[f32] = &offsets;

    // The card's own offsets rank the candidates, once they are seen to be right: then the order
    // must agree to the bit.
    let mut candidates = vec![Vec::new(); BATCH];
    for (row, &([_, _, _, _, _, first_edge, count, tail, _], first)) in beams.iter().enumerate() {
        let children = &edges[first as usize..][..count as usize];
        let logit = |&code: &u32| {
            logits
                .row(row)
                .get(columns[code as usize] as usize)
                .copied()
                .unwrap_or(f32::NEG_INFINITY)
        };
        let (own, next) = (
            Vec::from_iter(children.iter().map(logit)),
            suffix.get(tail as usize).filter(|_| count == 0),
        );
        let mut normalizer = [0.0];
        if count > 0 || next.is_some() {
            let over = if case.legal { &own[..] } else { logits.row(row) };
            cpu::log_sum_exp(cpu::Matrix::new(over, over.len()), &mut normalizer);
        }
        let offset =
            score(row) - normalizer[0] + next.map_or(0.0, |&token| logits.row(row)[token as usize]);
        let right = if offset.is_finite() {
            (offsets[row] - offset).abs() < 1e-4 + 2e-7 * offset.abs()
        } else {
            offsets[row] == f32::NEG_INFINITY
        };
        assert!(right, "{case:?} {scores:?}: row {row} has offset {}, not {offset}", offsets[row]);
        let (at, list) = (row as u32, &mut candidates[row / rows]);
        if count == 0 {
            list.push([
                offsets[row].to_bits(),
                at,
                NONE,
                NONE,
                next.copied().unwrap_or(0),
                first_edge,
                0,
                tail + u32::from(next.is_some()),
                77,
                at,
            ]);
        }
        for (slot, (&code, logit)) in children.iter().zip(own).enumerate() {
            let next_edge = if case.children.is_some() { 2 * (first + slot as u32) } else { 0 };
            list.push([
                (offsets[row] + logit + 0.0).to_bits(),
                at,
                code,
                NONE,
                columns[code as usize],
                next_edge,
                2,
                0,
                77,
                at,
            ]);
        }
    }
    for (request, mut list) in candidates.into_iter().enumerate() {
        list.retain(|beam| f32::from_bits(beam[0]).is_finite());
        list.sort_by(|a, b| f32::from_bits(b[0]).total_cmp(&f32::from_bits(a[0])));
        list.truncate(kept.min(caps[request] as usize));
        for (rank, got) in survivors[request * kept..][..kept].iter().enumerate() {
            let dead = f32::from_bits(got[0]) == f32::NEG_INFINITY
                && got[4] == 0
                && (got[9] as usize) < all;
            assert!(
                list.get(rank).map_or(dead, |want| got == want),
                "{case:?} {scores:?}: request {request}, rank {rank}: {got:?}, not {:?}",
                list.get(rank)
            );
        }
    }
}

/// Each survivor that goes on has a row in its request's span, best first, and all other rows are zeros.
fn check_live_rows(rig: &Rig, next: NextStep, survivors: &[[u32; 11 + UNUSED]], case: Case) {
    let table: Vec<[u32; 4]> = rig.read(next.live.table, BATCH * case.kept);
    let spans: Vec<[u32; 2]> = rig.read(next.live.spans(), BATCH);
    for (request, (own, &[first, end])) in survivors.chunks(case.kept).zip(&spans).enumerate() {
        let goes_on = |s: &&[u32; 11 + UNUSED]| {
            f32::from_bits(s[0]).is_finite() && (s[6] > 0 || (s[7] as usize) < case.suffix)
        };
        assert!(own.iter().filter(goes_on).map(|s| s[8 + UNUSED]).eq(first..end), "{case:?}");
        for s in own.iter().filter(goes_on) {
            let parent = (BATCH * case.rows) as u32 - 1 - s[10 + UNUSED];
            assert_eq!(table[s[8 + UNUSED] as usize], [s[4], request as u32, 55, parent]);
        }
    }
    let count = rig.read::<u32>(next.live.count(), 1)[0];
    assert_eq!(count, spans.iter().map(|[first, end]| end - first).sum::<u32>());
    assert!(table[count as usize..].iter().all(|entry| *entry == [0; 4]));
}

fn on_all_scores(cases: &[Case]) {
    let rig = Rig::new();
    for &case in cases {
        for scores in
            [Scores::Random, Scores::Flat, Scores::Tied, Scores::Masked, Scores::Ascending]
        {
            select(&rig, case, scores);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn unconstrained() {
    on_all_scores(&[
        DENSE,
        Case { codes: 5, kept: 1, ..DENSE },
        Case { rows: 6, codes: 3, kept: 18, ..DENSE },
        Case { rows: 2, codes: 20_001, kept: 7, ..DENSE },
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn from_the_summaries_of_a_head() {
    let case = Case { rows: 70, codes: 1152, kept: 20, summarized: true, ..DENSE };
    on_all_scores(&[
        case,
        Case { rows: 2, codes: 257 * 128, kept: 7, ..case },
        Case { children: Some(900), ..case },
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn wide_beams() {
    on_all_scores(&[
        Case { rows: 130, codes: 517, kept: 4096, ..DENSE },
        Case { rows: 1100, codes: 97, kept: 700, ..DENSE },
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn under_a_catalog() {
    let case = Case { rows: 70, codes: 1003, kept: 128, children: Some(900), ..DENSE };
    on_all_scores(&[
        case,
        Case { children: Some(2), ..case },
        Case { rows: 3, legal: true, mapped: true, ..case },
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn with_tokens_and_a_suffix() {
    let case = Case { rows: 33, codes: 250, kept: 40, mapped: true, ..DENSE };
    on_all_scores(&[case, Case { children: Some(3), suffix: 2, ..case }]);
}
