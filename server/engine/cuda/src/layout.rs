//! The buckets of a contract, and the part of its arena that every bucket sees at one address.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::successors,
};

use recogem_contract::{Contract, Flow, Plan, Rows};
use recogem_engine::{
    MAX_EXCLUDED,
    benchmark::BatchSize,
    context_cache::{Cached, Match},
};
use recogem_engine_stages::ValueId;

use crate::{
    backpointers,
    bucket::{Size, has_context_attention},
    context_cache::matched_by,
    fused::{Op, Program},
    inputs::{Inputs, List, RepetitionBits, reserver},
    kernels::{
        BlasGemm, Matrix, Target,
        ops::{Beams, Groups, LiveRows, Report},
    },
};

/// A flow's beam is halved up to so many times, for narrow buckets.
const NARROWINGS: usize = 4;
/// With fewer rows a step takes about as long in any bucket.
const LEAST_NARROW_ROWS: usize = 1024;

/// Offsets are in bytes from the arena's start, where a batch's input is uploaded.
pub struct Layout {
    /// The buckets of batch size.
    pub batches: Vec<usize>,
    /// Those that also have narrower buckets.
    narrow_batches: Vec<usize>,
    /// The buckets of a batch's context tokens, which are packed back to back.
    pub tokens: Vec<usize>,
    /// How many tokens each request's context has beyond the graph's: 1 if the prefill does step 0.
    pub prefilled_tokens: usize,
    pub input_words: usize,
    pub list_words: usize,
    pub output_words: usize,
    pub backpointer_words: usize,
    /// A batch's exclusions and repetition bits, which are uploaded only if it has any.
    pub lists: usize,
    pub output: usize,
    /// Written only for requests that score, or that ask for log-probabilities.
    pub backpointers: usize,
    pub repetition_bits: RepetitionBits,
    /// The header of the [`LiveRows`] of each step after the first.
    pub live_headers: Vec<usize>,
    pub expert_counts: usize,
    /// cuBLASLt's workspace.
    pub blas: usize,
    /// Where the context stage leaves the values that steps read.
    pub context_outputs: BTreeMap<ValueId, Columns>,
    /// The matrices among those that have a row for each request: each one's offset, and a row's bytes.
    pub request_outputs: Vec<(usize, usize)>,
    /// Likewise, those that have a row for each token.
    pub token_outputs: Vec<(usize, usize)>,
    /// What the context cache keeps, if anything.
    pub cached: Option<Cached>,
    /// Where the values that come and go begin.
    pub end: usize,
    input_lists: BTreeSet<List>,
}

/// A value that is the columns from `start` on of a matrix.
#[derive(Clone, Copy)]
pub struct Columns {
    /// Where the matrix is, and how wide.
    pub offset: usize,
    pub width: usize,
    pub start: usize,
}

/// `first`, and then sizes up to `most`. There are `divisions` of them between two powers of two,
/// but they are at least `least` apart.
fn buckets(first: &[usize], least: usize, divisions: usize, most: usize) -> Vec<usize> {
    let next = |&size: &usize| Some(size + least.max((1 << size.ilog2()) / divisions));
    let later = successors(Some(least), next).filter(|size| first.last() < Some(size));
    first.iter().copied().chain(later).take_while(|&size| size < most).chain([most]).collect()
}

/// A value, and those of its slices that lie in its memory, each with its first column.
type Stored = (ValueId, Vec<(ValueId, usize)>);

/// The matrices that hold the context's outputs. If outputs are slices that leave nothing of a value
/// over, as keys and values may be, that value is stored in their place, and nothing is copied.
fn stored_matrices(program: &Program) -> Vec<Stored> {
    let context = &program.stages[0];
    let mut sliced: BTreeMap<ValueId, Vec<_>> = BTreeMap::new();
    for node in context.nodes.iter().filter(|node| context.outputs.contains(&node.out)) {
        if let Op::Slice { input, start, width } = node.op
            && Matrix::can_slice(program.width(input), start, width)
            && !context.outputs.contains(&input)
        {
            sliced.entry(input).or_default().push((node.out, start));
        }
    }
    sliced.retain(|&whole, slices| {
        slices.iter().map(|&(slice, _)| program.width(slice)).sum::<usize>() >= program.width(whole)
    });
    let is_slice = |value: &ValueId| sliced.values().flatten().any(|(slice, _)| slice == value);
    let own = context.outputs.iter().filter(|value| !is_slice(value));
    let mut stored = Vec::from_iter(own.map(|&value| (value, Vec::new())));
    stored.extend(sliced);
    stored.sort_by_key(|&(value, _)| &program[value].name);
    stored
}

/// The bytes of the arena that must lie before any matrix of keys or values, as attention demands.
fn room_before_keys(contract: &Contract, program: &Program, target: Target) -> usize {
    let of_tokens = program.values().filter(|&value| program[value].shape.rows == Rows::Context);
    let widest = of_tokens.map(|value| program.width(value)).max().unwrap_or(0);
    usize::from(target.capabilities.wgmma) * Matrix::bytes(contract.max_context(), widest)
}

impl Layout {
    pub fn new(plan: &Plan, program: &Program, target: Target) -> Self {
        let contract = &plan.contract;
        let (batch, most) = (contract.max_batch, contract.max_batch * contract.max_context());
        let (mut input_lists, repetition_bits) =
            (List::read_by(program, contract), RepetitionBits::new(contract));
        let matched = matched_by(program, contract);
        input_lists.extend((matched == Some(Match::Prefix)).then_some(List::OutputRows));
        let input_words = Inputs::new(contract, &input_lists, most).words;
        let list_words =
            |flow: &Flow| usize::from(flow.constrain) * MAX_EXCLUDED + repetition_bits.words(flow);
        let list_words = batch * contract.flows.iter().map(list_words).max().unwrap_or(0);
        let output_words = |flow| Self::output_words_of(contract, flow);
        let output_words = batch * contract.flows.iter().map(output_words).max().unwrap_or(1);
        let backpointer_words =
            batch * contract.flows.iter().map(backpointers::words).max().unwrap_or(0);
        let experts = program.nodes().filter_map(|node| match &node.op {
            Op::Experts(experts) => Some(contract.weights[&experts.router][0]),
            _ => None,
        });
        let (per_token, per_request): (Vec<_>, Vec<_>) = stored_matrices(program)
            .into_iter()
            .partition(|(value, _)| program[*value].shape.rows == Rows::Context);

        let (mut reserve, mut context_outputs) = (reserver(1024), BTreeMap::new());
        let mut place = |matrices: Vec<Stored>, rows, reserve: &mut dyn FnMut(usize) -> usize| {
            let place = |(value, slices): Stored| {
                let width = program.width(value);
                let offset = reserve(Matrix::bytes(rows, width));
                let views = slices.into_iter().chain([(value, 0)]);
                context_outputs
                    .extend(views.map(|(id, start)| (id, Columns { offset, width, start })));
                (offset, Matrix::bytes(1, width))
            };
            Vec::from_iter(matrices.into_iter().map(place))
        };
        reserve(4 * input_words);
        let request_outputs = place(per_request, batch, &mut reserve);
        let (lists, output) = (reserve(4 * list_words), reserve(4 * output_words));
        let backpointers = reserve(4 * backpointer_words);
        let header = |_| reserve(4 * LiveRows::header_words(batch));
        let live_headers = (1..plan.steps.len()).map(header).collect();
        let expert_counts = reserve(experts.max().map_or(0, Groups::counts_bytes));
        let blas = reserve(if target.capabilities.wgmma { 0 } else { BlasGemm::WORKSPACE });
        let before_keys = room_before_keys(contract, program, target).saturating_sub(reserve(0));
        reserve(before_keys);
        let token_outputs = place(per_token, most, &mut reserve);
        let bytes = |outputs: &[(usize, usize)]| outputs.iter().map(|(_, bytes)| bytes).sum();
        let cached = matched.map(|by| Cached {
            by,
            bytes_per_token: bytes(&token_outputs),
            // A prefix never holds the last token, from which these are computed.
            bytes_per_request: if by == Match::Whole { bytes(&request_outputs) } else { 0 },
        });
        // A resumed context may have only a few new tokens. With under 64 rows, a GEMM would round its
        // norms differently.
        let fewest: &[_] = if matched == Some(Match::Prefix) { &[64] } else { &[] };
        Self {
            batches: buckets(&[1, 2, 3], 2, 16, batch),
            narrow_batches: successors(Some(batch), |&n| (n > 1).then(|| n.div_ceil(4))).collect(),
            // Padding costs a prefill far more than it costs a few lookups and projections.
            tokens: buckets(fewest, 128, if has_context_attention(plan) { 8 } else { 1 }, most),
            prefilled_tokens: program.prefills_first_step.into(),
            input_words,
            list_words,
            output_words,
            backpointer_words,
            lists,
            output,
            backpointers,
            repetition_bits,
            live_headers,
            expert_counts,
            blas,
            context_outputs,
            request_outputs,
            token_outputs,
            cached,
            end: reserve(0),
            input_lists,
        }
    }

    /// The words of one request's output: its report, and then its results.
    pub fn output_words_of(contract: &Contract, flow: &Flow) -> usize {
        let results = flow.steps[flow.steps.len() - 1].survivors;
        Report::words(flow.steps.len()) + results * Beams::result_words(contract.levels.len())
    }

    /// Whether the context's outputs have rows from the cache between those that are computed.
    pub fn resumes(&self) -> bool {
        self.cached.is_some_and(|cached| cached.by == Match::Prefix)
    }

    /// The buckets of a flow's steps. Kernels skip dead rows in any bucket, but a narrow one has
    /// tiles that suit few rows.
    pub fn sizes(&self, flow: &Flow) -> Vec<Size> {
        let width = flow.steps.iter().map(|step| step.rows).max().unwrap_or(1);
        let whole = self.batches.iter().map(|&requests| Size { requests, width });
        let narrow = self.narrow_batches.iter().flat_map(|&requests| {
            let halves = (1..=NARROWINGS).map(move |n| Size { requests, width: width >> n });
            halves.filter(|size| size.requests * size.width >= LEAST_NARROW_ROWS)
        });
        narrow.chain(whole).collect()
    }

    /// The upload of a batch in the bucket of `tokens`.
    pub fn inputs(&self, contract: &Contract, tokens: usize) -> Inputs {
        Inputs::new(contract, &self.input_lists, tokens)
    }

    /// Keeps the largest buckets and those that `sizes` fall in, or all if there are no sizes.
    pub fn only(mut self, sizes: &[BatchSize]) -> Self {
        let keep = |buckets: &mut Vec<usize>, of: &dyn Fn(&BatchSize) -> usize| {
            let holding = |size| buckets.iter().find(|&&bucket| bucket >= of(size));
            let kept = sizes.iter().filter_map(holding).chain(buckets.last()).copied();
            *buckets = Vec::from_iter(BTreeSet::from_iter(kept));
        };
        let prefilled = self.prefilled_tokens;
        if !sizes.is_empty() {
            let holding = |size: &BatchSize| {
                self.narrow_batches.iter().rfind(|&&bucket| size.narrow && bucket >= size.queries)
            };
            let narrow = BTreeSet::from_iter(sizes.iter().filter_map(holding).copied());
            self.narrow_batches = narrow.into_iter().rev().collect();
            keep(&mut self.batches, &|size| size.queries);
            keep(&mut self.tokens, &|size| size.tokens + prefilled * size.queries);
        }
        self
    }
}
