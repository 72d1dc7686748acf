//! Between queries and rankings on the host, and the words that cross to the card and back.

use std::ops::Range;

use half::bf16;
use recogem_contract::{Flow, Plan, Rows};
use recogem_engine::{Backpointers, Query, Ranking, context_cache::events_within};

use crate::{
    backpointers,
    floor::Narrowing,
    inputs::{Inputs, List, first_beams_shape},
    kernels::{
        Matrix, Ptr,
        ops::{Beams, Filter, LiveRows, Root, Rules},
    },
    layout::Layout,
};

/// Checked queries of one flow.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub plan: &'a Plan,
    pub layout: &'a Layout,
    pub flow: &'a Flow,
    pub queries: &'a [&'a Query],
    /// How many of each one's first tokens come from the context cache. If it is empty, none do.
    pub cached: &'a [usize],
}

/// One request of a run of the steps.
#[derive(Default)]
pub struct Search<'a> {
    /// Its number in the batch.
    pub query: usize,
    pub narrowing: Narrowing,
    /// Survivors to score, in place of those that selection would choose.
    pub given: Option<&'a Backpointers>,
}

/// Where a run of the steps finds things on the card.
#[derive(Clone, Copy)]
pub struct OnCard<'a> {
    /// The catalog's.
    pub root: &'a Root,
    /// Each query's, if any has one.
    pub filters: &'a [Filter],
    /// The first request's.
    pub backpointers: Ptr,
}

impl Batch<'_> {
    /// How many of these rows a query has.
    pub fn len(&self, query: usize, rows: Rows) -> usize {
        let (contract, prefilled) = (&self.plan.contract, self.layout.prefilled_tokens);
        match rows {
            Rows::Sequence(input) => self.queries[query].context_len(contract, input) + prefilled,
            Rows::Context => self.queries[query].token_count(contract) + prefilled,
            Rows::Requests | Rows::Beams => 1,
        }
    }

    /// For each of the contract's segments, how many of a query's events come from the cache.
    fn cached_events(&self, query: usize) -> impl Iterator<Item = usize> {
        let len = move |input| self.len(query, Rows::Sequence(input));
        events_within(&self.plan.contract, len, self.cached.get(query).copied().unwrap_or(0))
    }

    /// Which of its rows the context stage computes for a query. They are its last.
    fn computed(&self, query: usize, rows: Rows) -> Range<usize> {
        let first = match (rows, self.cached.get(query)) {
            (Rows::Context, Some(&tokens)) => tokens,
            (Rows::Sequence(input), Some(1..)) => {
                let mut segments = self.plan.contract.segments().zip(self.cached_events(query));
                segments.find(|((of, _), _)| *of == Some(input)).map_or(0, |(_, events)| events)
            }
            _ => 0,
        };
        first..self.len(query, rows)
    }

    pub fn computed_tokens(&self) -> usize {
        (0..self.queries.len()).map(|query| self.computed(query, Rows::Context).len()).sum()
    }

    /// The number of the smallest bucket that holds the computed tokens.
    pub fn context_bucket(&self) -> usize {
        let tokens = self.computed_tokens();
        self.layout.tokens.partition_point(|&size| size < tokens)
    }

    /// The number of the bucket with the fewest rows that holds these searches.
    pub fn steps_bucket(&self, searches: &[Search]) -> usize {
        let width = |search: &Search| {
            let earlier = self.flow.steps[..self.flow.steps.len() - 1].iter().enumerate();
            let rows = earlier.map(|(step, shape)| {
                let (widths, beam) = (&search.narrowing.widths, self.queries[search.query].beam);
                let narrowed =
                    widths.get(step).or(widths.last()).map_or(beam, |&w| beam.min(w as usize));
                search.given.map_or(narrowed, |given| given.0[step].len()).min(shape.survivors)
            });
            rows.max().unwrap_or(1)
        };
        let width = searches.iter().map(width).max().unwrap_or(1);
        let sizes = self.layout.sizes(self.flow).into_iter().enumerate();
        let holding =
            sizes.filter(|(_, size)| size.requests >= searches.len() && size.width >= width);
        let fewest = holding.min_by_key(|(_, size)| (size.requests * size.width, size.requests));
        fewest.expect("the largest bucket holds any batch").0
    }

    /// Each query's rows in the context's outputs. Contexts that are cached whole come last, so that
    /// the others lie where they are computed.
    pub fn output_rows(&self) -> Vec<Range<usize>> {
        let mut order = Vec::from_iter(0..self.queries.len());
        order.sort_by_key(|&query| self.computed(query, Rows::Context).is_empty());
        let (mut spans, mut end) = (vec![0..0; order.len()], 0);
        for query in order {
            spans[query] = end..end + self.len(query, Rows::Context);
            end = spans[query].end;
        }
        spans
    }

    /// Writes the requests' events. Rows that only pad the bucket get valid IDs and are not joined, and
    /// requests that only pad it get an empty context.
    pub fn pack_contexts(&self, at: &Inputs, words: &mut [u32]) {
        let contract = &self.plan.contract;
        let spans = &mut words[at.spans..][..2 * contract.max_batch];
        self.pack_spans(Rows::Context, spans);
        for (index, (input, sequence)) in contract.inputs.iter().zip(&at.sequences).enumerate() {
            let (columns, mut row) = (input.id_bounds.len(), 0);
            words[sequence.dense..][..Matrix::bytes(sequence.rows, input.dense_width) / 4].fill(0);
            for (number, query) in self.queries.iter().enumerate() {
                let (events, own) =
                    (&query.inputs[index], self.computed(number, Rows::Sequence(index)));
                let len = own.len();
                words[sequence.ids + row * columns..][..len * columns]
                    .copy_from_slice(&events.ids[own.start * columns..own.end * columns]);
                if input.dense_width > 0 {
                    let dense: &mut [bf16] = bytemuck::cast_slice_mut(&mut words[sequence.dense..]);
                    let to = dense.chunks_mut(Matrix::stride(input.dense_width)).skip(row);
                    for (to, from) in to.zip(events.dense.chunks(input.dense_width).skip(own.start))
                    {
                        to.iter_mut().zip(from).for_each(|(to, &from)| *to = bf16::from_f32(from));
                    }
                }
                row += len;
            }
            words[sequence.ids..][row * columns..sequence.rows * columns].fill(0);
        }
        at.lists.iter().for_each(|(&list, range)| self.pack_list(list, &mut words[range.clone()]));
    }

    /// Gives each query the rows that are computed for it, and any other request none.
    fn pack_spans(&self, rows: Rows, words: &mut [u32]) {
        let mut end = 0;
        for (query, span) in words.chunks_mut(2).enumerate() {
            span[0] = end;
            if query < self.queries.len() {
                end += self.computed(query, rows).len() as u32;
            }
            span[1] = end;
        }
    }

    fn pack_list(&self, list: List, mut rest: &mut [u32]) {
        let contract = &self.plan.contract;
        if let List::Spans(sequence) = list {
            return self.pack_spans(Rows::Sequence(sequence), rest);
        }
        let (rows, mut token) = (list.rows(contract), 0);
        for query in 0..self.queries.len() {
            let computed = self.computed(query, rows);
            let own = rest.split_off_mut(..computed.len()).expect("the bucket has room");
            match list {
                List::Positions(_) => count(computed.start, 1, own.iter_mut()),
                List::Ages(_) => count(0, 1, own.iter_mut().rev()),
                List::Requests(_) | List::Spans(_) => own.fill(query as u32),
                List::OutputRows => {
                    count(token + computed.start, 1, own.iter_mut());
                    token += computed.end;
                }
                List::TokenRows(segment) => {
                    // A segment of fixed tokens has its one row even if those come from the cache.
                    own.fill(u32::MAX);
                    let segments = contract.segments().zip(self.cached_events(query));
                    for (index, ((sequence, each), cached)) in segments.enumerate() {
                        let rows = sequence.map_or(Rows::Requests, Rows::Sequence);
                        let events = self.len(query, rows) - cached;
                        if index == segment {
                            count(token, each, own.iter_mut().take(events));
                        }
                        token += each * events;
                    }
                }
            }
        }
        rest.fill(if matches!(list, List::TokenRows(_) | List::OutputRows) { u32::MAX } else { 0 });
    }

    /// Writes all that the steps read of the upload, and returns how much of `lists` that uses.
    pub fn pack_searches(
        &self,
        at: &Inputs,
        searches: &[Search],
        OnCard { root, filters, backpointers }: OnCard,
        words: &mut [u32],
        lists: &mut [u32],
    ) -> usize {
        let Self { plan: Plan { contract, .. }, layout, flow, queries, .. } = *self;
        let (beam_words, bit_words) =
            (first_beams_shape(contract).words(), layout.repetition_bits.words(flow));
        let children = if flow.constrain { root.children } else { contract.levels[0].codes as u32 };
        let (levels, [header, table]) = (contract.levels.len(), at.live);
        words[..at.step_words].fill(0);
        let full = LiveRows::full_header(contract.max_batch, 1);
        words[header..].iter_mut().zip(full).for_each(|(to, word)| *to = word);
        let (contexts, mut used, each) = (self.output_rows(), 0, 4 * backpointers::words(flow));
        for request in 0..contract.max_batch {
            let (mut first, mut token) = (Root::default(), 0);
            if let Some(Search { query: number, narrowing, given }) = searches.get(request) {
                let (query, context) = (queries[*number], &contexts[*number]);
                let recogem_engine::Rules {
                    excluded,
                    prefix,
                    seed,
                    logprobs,
                    mask: _,
                    top_k: _,
                    reuses_context: _,
                } = &query.rules;
                let span = [context.start as u32, context.end as u32];
                words[at.step_spans + 2 * request..][..2].copy_from_slice(&span);
                let (seen, start) = (used as u32, used + bit_words);
                self.mark_context_tokens(query, &mut lists[used..start]);
                used = start + excluded.len();
                lists[start..used].copy_from_slice(excluded);
                let (beam, given) =
                    (u32::try_from(query.beam).unwrap_or(u32::MAX), given.is_some());
                Rules {
                    filter: filters.get(*number).copied().unwrap_or_default(),
                    backpointers: (given || *logprobs).then(|| backpointers.offset(request * each)),
                    given,
                    beam,
                    top_k: narrowing.top_k,
                    floor: narrowing.floor,
                    widths: &narrowing.widths,
                    seed: *seed,
                    seen,
                    prefix,
                }
                .write(levels, &mut words[at.rules + request * Rules::words(levels)..]);
                token = query.start(contract);
                first = Root { children, excluded: start as u32..used as u32, ..*root };
            }
            first.write(request, &mut words[at.beams + request * beam_words..][..beam_words]);
            let entry = LiveRows::first_entry(token, request);
            words[table + request * entry.len()..][..entry.len()].copy_from_slice(&entry);
        }
        used
    }

    fn mark_context_tokens(&self, query: &Query, bits: &mut [u32]) {
        if bits.is_empty() {
            return;
        }
        bits.fill(0);
        for (step, first) in self.layout.repetition_bits.first.iter().enumerate() {
            let mark = |token: u32| bits[first + token as usize / 32] |= 1 << (token % 32);
            query.context_tokens(&self.plan.contract, step).for_each(mark);
        }
    }
}

fn count<'a>(first: usize, step: usize, words: impl Iterator<Item = &'a mut u32>) {
    words.enumerate().for_each(|(i, word)| *word = (first + i * step) as u32);
}

/// Up to `most` of one request's survivors of the last step, which are sorted with the dead last.
pub fn unpack(levels: usize, survivors: &[u32], most: usize) -> Ranking {
    let (scores, codes) = survivors.split_at(survivors.len() / Beams::result_words(levels));
    let scores: &[f32] = bytemuck::cast_slice(scores);
    let alive = scores.iter().take(most).take_while(|score| score.is_finite()).count();
    let (codes, scores) = (codes[..alive * levels].to_vec(), scores[..alive].to_vec());
    Ranking { codes, scores, logprobs: Vec::new() }
}
