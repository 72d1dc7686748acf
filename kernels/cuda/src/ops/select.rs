//! Exact beam selection in two stages, `precut` and `merge`, fused with log-softmax, the catalog's
//! constraint, a request's rules and the parts of a policy.

use super::{Beams, LiveRows, Parts, Quota, Report, parts::DeviceParts};
use crate::{
    Call, Matrix, Operand, Ptr, Target, Work,
    call::{args, kernel},
    layout::device_struct,
};

/// What `precut` leaves for each beam. Its first word is what the beam's candidates' keys have in common.
const ROW_BYTES: usize = 16;
/// Covers `merge`'s list of chunks and its sort's counters.
const MERGE_STATIC_SHARED: usize = 30 << 10;

/// Where a beam's candidates come from.
#[derive(Debug, Clone, Copy)]
pub enum Children<'a> {
    /// Every code. The next level has `next_codes`, or zero if there is none.
    All { next_codes: usize },
    /// This level's edges of the catalog.
    Catalog {
        codes: Ptr,
        /// The rank of the first item under each.
        ranks: Ptr,
        boosts: Option<Boosts>,
        /// For each later level, where the edges of each node start.
        firsts: &'a [Ptr],
    },
}

/// A catalog's boost values, in f32.
#[derive(Debug, Clone, Copy)]
pub struct Boosts {
    /// The highest value under each edge of this level.
    pub edges: Ptr,
    /// Each item's value, by rank.
    pub items: Ptr,
    /// A segment tree of the highest value in each 32 ranks, laid out as `boosts.cuh` says.
    pub tree: Ptr,
}

#[derive(Debug, Clone, Copy)]
pub struct Selection<'a> {
    /// A row for each of `live`.
    pub logits: Matrix,
    /// For each [`Selection::SUMMARY`] logits, two f32: the highest, and the sum of exponentials below
    /// that. They are of no use with a temperature, or if `legal`.
    pub summaries: Option<Ptr>,
    pub beams: Beams,
    pub live: LiveRows,
    pub requests: usize,
    /// The beams of each request.
    pub rows: usize,
    pub kept: usize,
    /// How many codes this level has; one in a step that only scores the suffix.
    pub codes: usize,
    pub children: Children<'a>,
    /// Normalises over a beam's children, not over all its logits.
    pub legal: bool,
    /// Each code's column of the logits, or `u32::MAX` if it has none.
    pub columns: Option<Ptr>,
    /// Each code's token.
    pub tokens: Option<Ptr>,
    /// The suffix's tokens, and how many.
    pub suffix: (Ptr, usize),
    pub parts: Parts,
    /// Each request's [`super::Rules`].
    pub rules: Ptr,
    /// The batch's exclusions, as ascending ranks, and its bits of seen tokens.
    pub lists: Ptr,
    /// The sum of `kept` over the earlier steps, which is where this step's backpointers start.
    pub kept_before: usize,
    /// `None` in the last step.
    pub next: Option<NextStep>,
    /// The first request's output, and the words to the next. It is a [`super::Report`], and then the
    /// last step's survivors, best first.
    pub outputs: (Ptr, usize),
    /// Room for so many f32 for each request and each step but the last, which all steps share. No
    /// step keeps more survivors.
    pub keys: (Ptr, usize),
    /// [`Selection::scratch_bytes`] of it.
    pub scratch: Ptr,
}

/// Where a selection leaves its survivors.
#[derive(Debug, Clone, Copy)]
pub struct NextStep {
    /// [`Selection::kept`] for each request, best first.
    pub beams: Ptr,
    pub live: LiveRows,
    /// The most live rows of one request.
    pub rows: usize,
}

device_struct! {
    struct Packing {
        table: Ptr,
        next_header: Ptr,
        next_table: Ptr,
        outputs: Ptr,
        keys: Ptr,
        firsts: [Ptr; 16],
        most: usize,
        output_words: usize,
        widest: usize,
    }
}

device_struct! {
    struct Candidates {
        logits: Matrix,
        beams: Ptr,
        all_rules: Ptr,
        lists: Ptr,
        edge_codes: Option<Ptr>,
        edge_ranks: Option<Ptr>,
        edge_best: Option<Ptr>,
        item_boosts: Option<Ptr>,
        boost_tree: Option<Ptr>,
        columns: Option<Ptr>,
        tokens: Option<Ptr>,
        suffix: Ptr,
        rows: Ptr,
        peaks: Ptr,
        normalizers: Ptr,
        tallies: Ptr,
        parts: DeviceParts,
        seen: Option<usize>,
    }
}

/// How a beam's candidates fall into chunks; see `candidates.cuh`.
struct Chunks {
    dense: bool,
    run: usize,
    count: usize,
    threads: usize,
}

impl Selection<'_> {
    pub const SUMMARY: usize = 128;

    /// Enough chunks that the best `kept` candidates seldom share one, and no more.
    fn chunks(&self) -> Chunks {
        let logits = self.logits.width;
        let threads = if self.rows >= 64 { (logits / 64).min(512) } else { (logits / 8).min(1024) };
        let threads = threads.max(32).next_power_of_two();
        let wanted = (16 * self.kept).div_ceil(self.rows).min(2048);
        let wanted = wanted.max(self.parts.max_siblings().map_or(0, |most| (2 * most).min(128)));
        let dense = matches!(self.children, Children::All { .. })
            && self.beams.step < self.beams.levels
            && self.columns.is_none()
            && self.codes == logits;
        if dense {
            let run = (logits / wanted)
                .next_power_of_two()
                .clamp(8, if logits > 1 << 15 { 256 } else { 128 });
            return Chunks { dense, run, count: logits.div_ceil(run).next_multiple_of(4), threads };
        }
        let count = wanted.min(self.codes).max(32).next_power_of_two();
        Chunks { dense, run: (threads / count).max(1), count, threads }
    }

    fn all_rows(&self) -> usize {
        self.requests * self.rows
    }

    fn rows_bytes(&self) -> usize {
        ROW_BYTES * self.all_rows()
    }

    fn peaks_bytes(&self) -> usize {
        4 * self.all_rows() * self.chunks().count
    }

    fn normalizers_bytes(&self) -> usize {
        (4 * self.all_rows()).next_multiple_of(8)
    }

    /// The size of one request's `Tallies`, in `limits.cuh`. Zero if the policy needs none.
    fn tallies_bytes(&self) -> usize {
        let Self { rows, parts, .. } = *self;
        let limited = parts.max_siblings().is_some() || parts.sibling_penalty.is_some();
        let groups = rows.max(parts.quota.map_or(0, |(_, prefixes)| prefixes));
        if limited { (8 * rows + 12 * groups).next_multiple_of(8) } else { 0 }
    }

    pub fn scratch_bytes(&self) -> usize {
        let tallies = self.requests * self.tallies_bytes();
        self.rows_bytes() + self.peaks_bytes() + self.normalizers_bytes() + tallies
    }

    fn packing(&self, later: &[Ptr]) -> Packing {
        let next = self.next.map(|next| next.live).unwrap_or_default();
        let mut firsts = Packing::default().firsts;
        firsts[..later.len()].copy_from_slice(later);
        Packing {
            table: self.live.table,
            next_header: next.header,
            next_table: next.table,
            outputs: self.outputs.0,
            keys: self.keys.0,
            firsts,
            most: self.next.map_or(0, |next| next.rows),
            output_words: self.outputs.1,
            widest: self.keys.1,
        }
    }

    pub fn calls(self, target: Target) -> [Call; 2] {
        let Self { logits, beams, rows, kept, suffix, parts, .. } = self;
        let chunks = self.chunks();
        let plain = chunks.dense && parts.repetition.is_none() && !parts.sample;
        let summaries = self.summaries.filter(|_| !plain || chunks.run >= Self::SUMMARY);
        let threads = match summaries {
            Some(_) if plain => (chunks.count / 4).next_power_of_two().clamp(32, 256),
            _ => chunks.threads,
        };
        let (edges, boosts, firsts, next_codes) = match self.children {
            Children::All { next_codes } => ([None; 2], None, &[][..], next_codes),
            Children::Catalog { codes, ranks, boosts, firsts } => {
                ([Some(codes), Some(ranks)], boosts, firsts, 0)
            }
        };
        let shape = [
            ("LEVELS", beams.levels),
            ("STEP", beams.step),
            ("ROWS", rows),
            ("LOGITS", logits.width),
            ("CONSTRAIN", edges[0].is_some().into()),
            ("LEGAL", self.legal.into()),
            ("MAPPED", self.columns.is_some().into()),
            ("SUFFIX", suffix.1),
            ("DENSE", chunks.dense.into()),
            ("RUN", chunks.run),
            ("CHUNKS", chunks.count),
            ("SCALED", parts.temperature.or(parts.weight).is_some().into()),
            ("REPEAT", parts.repetition.is_some().into()),
            ("ECHO", beams.echo.into()),
            ("BOOST", parts.boost.is_some().into()),
            ("SAMPLE", parts.sample.into()),
        ];
        let peaks = self.scratch.offset(self.rows_bytes());
        let normalizers = peaks.offset(self.peaks_bytes());
        let candidates = Candidates {
            logits,
            beams: beams.ptr,
            all_rules: self.rules,
            lists: self.lists,
            edge_codes: edges[0],
            edge_ranks: edges[1],
            edge_best: boosts.map(|boosts| boosts.edges),
            item_boosts: boosts.map(|boosts| boosts.items),
            boost_tree: boosts.map(|boosts| boosts.tree),
            columns: self.columns,
            tokens: self.tokens,
            suffix: suffix.0,
            rows: self.scratch,
            peaks,
            normalizers,
            tallies: normalizers.offset(self.normalizers_bytes()),
            parts: parts.on_device(),
            seen: parts.repetition.map(|(_, seen)| seen),
        };

        let precut = kernel!(
            "precut",
            MAX_SIBLINGS = parts.max_siblings().unwrap_or(0),
            SUMMARY = summaries.map_or(0, |_| Self::SUMMARY),
            THREADS = threads
        );
        let pool = (2 * kept).next_power_of_two().max(2048);
        let (Quota { max, depth }, prefixes) =
            parts.quota.unwrap_or((Quota { depth: 0, max: 0 }, 0));
        let tallies = self.tallies_bytes();
        let global = MERGE_STATIC_SHARED + 8 * pool + tallies > target.capabilities.shared_bytes;
        let mut merge = kernel!(
            "merge",
            SLOTS = self.codes,
            SURVIVORS = kept,
            LAST = self.next.is_none(),
            NEXT_CODES = next_codes,
            POOL = pool,
            MAX_CHILDREN = parts.max_children.unwrap_or(0),
            SIBLING_PENALTY = parts.sibling_penalty.is_some(),
            QUOTA = max,
            DEPTH = depth,
            PREFIXES = prefixes,
            GLOBAL_TALLIES = global,
            PRUNE = parts.margin.or(parts.top_p).is_some(),
        );
        merge.static_shared = MERGE_STATIC_SHARED;
        let [precut, merge] = [precut, merge].map(|mut kernel| {
            kernel.shape.extend(shape);
            beams.expected_by(kernel).expecting([("sizeof(Row)", ROW_BYTES)])
        });
        let result_words = if self.next.is_none() {
            Beams::result_words(beams.levels)
        } else {
            Beams { step: beams.step + 1, ..beams }.words()
        };
        let merge = self
            .live
            .expected_by(merge)
            .expecting([("SURVIVOR_WORDS", result_words), ("TALLIES_BYTES", tallies)]);
        let shared = 8 * pool + if global { 0 } else { tallies };
        let results = self.outputs.0.offset(4 * Report::words(beams.step + 1));
        let survivors = self.next.map_or(results, |next| next.beams);
        let merge_args = args![candidates, self.packing(firsts), survivors, self.kept_before];
        [
            precut
                .launch([self.all_rows(), 1, 1], threads, args![candidates, summaries])
                .doing(Work::moving(summaries.is_none().then_some(Operand::Bf16(logits)))),
            merge.shared(shared).launch([self.requests, 1, 1], 1024, merge_args),
        ]
    }
}
