//! Where each request's events and tokens lie among the rows of a group.

use std::{cell::RefCell, collections::HashMap, ops::Range};

use recogem_contract::{Contract, Rows, Start};
use recogem_engine::{
    Events, Query,
    context_cache::{Cached, Match},
};
use recogem_kernels_cpu::{Folded, Span};

use crate::reuse::{Contexts, Reuse};

/// Rows are packed: each request's follow the last one's, with no padding.
pub struct Context<'a> {
    contract: &'a Contract,
    queries: &'a [&'a Query],
    /// Each request's context tokens, cached or not.
    pub tokens: Vec<Range<usize>>,
    /// What each request has from the context cache.
    pub reuse: Vec<Reuse>,
    /// For each layer of cross-attention that has been folded so far, each request's folded context.
    pub folds: RefCell<HashMap<usize, Vec<Folded>>>,
    /// Whether the tokens include the one that step 0 reads.
    prefilled: bool,
    /// Whether a request that has anything from the cache has its whole context.
    matches_whole: bool,
}

impl<'a> Context<'a> {
    pub fn new(
        contract: &'a Contract,
        queries: &'a [&'a Query],
        prefilled: bool,
        cache: Option<(&Contexts, Cached)>,
    ) -> Self {
        let lens = queries.iter().map(|query| query.token_count(contract) + usize::from(prefilled));
        let reuse = queries.iter().map(|query| {
            let len = |input| query.context_len(contract, input) + usize::from(prefilled);
            let look_up = |(all, cached)| Reuse::look_up(all, cached, contract, query, len);
            cache.map(look_up).unwrap_or_default()
        });
        Self {
            contract,
            queries,
            tokens: back_to_back(lens),
            reuse: reuse.collect(),
            folds: RefCell::default(),
            prefilled,
            matches_whole: cache.is_some_and(|(_, cached)| cached.by == Match::Whole),
        }
    }

    /// Which of its rows of a value the context stage computes for a request. They are its last.
    pub fn computed(&self, request: usize, rows: Rows) -> Range<usize> {
        let cached = self.reuse[request].tokens;
        match rows {
            Rows::Sequence(input) => {
                let events = self.queries[request].context_len(self.contract, input);
                let len = events + usize::from(self.prefilled);
                if self.matches_whole && cached > 0 { len..len } else { 0..len }
            }
            Rows::Context => cached..self.tokens[request].len(),
            Rows::Requests | Rows::Beams => 0..1,
        }
    }

    /// [`Context::computed`] for each request.
    pub fn all_computed(&self, rows: Rows) -> impl Iterator<Item = Range<usize>> {
        (0..self.queries.len()).map(move |request| self.computed(request, rows))
    }

    /// Where each request's computed rows lie in a value. `layout` is the running stage's.
    pub fn ranges(&self, rows: Rows, layout: &Layout) -> Vec<Range<usize>> {
        match rows {
            Rows::Beams => layout.spans.iter().map(|span| span.queries.clone()).collect(),
            _ => back_to_back(self.all_computed(rows).map(|own| own.len())),
        }
    }

    /// The position of each request's beam in step 0.
    pub fn start_positions(&self) -> Vec<u32> {
        let in_context = self.prefilled || self.contract.start == Start::Context;
        self.tokens.iter().map(|tokens| tokens.len() as u32 - u32::from(in_context)).collect()
    }

    /// One entry for each computed row of a sequence's embedding, which has these `rows`.
    pub fn events(&self, sequence: usize, rows: Rows) -> Vec<Event<'a>> {
        let of_request = |(query, own): (&&'a Query, Range<usize>)| {
            let events = &query.inputs[sequence];
            own.map(move |index| Event { events, index })
        };
        self.queries.iter().zip(self.all_computed(rows)).flat_map(of_request).collect()
    }

    /// The context stage's own layout: each computed token is a query.
    pub fn layout(&self) -> Layout {
        let computed = self.ranges(Rows::Context, &Layout::default());
        // A context that is cached whole takes no part in this stage's attention.
        let keys = if self.matches_whole { &computed } else { &self.tokens };
        let spans = computed.iter().cloned().zip(keys.iter().cloned());
        Layout {
            spans: spans.map(|(queries, tokens)| Span { queries, tokens }).collect(),
            positions: self.all_computed(Rows::Context).flatten().map(|at| at as u32).collect(),
            ..Layout::default()
        }
    }
}

fn back_to_back(lens: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0;
    let range = |len| {
        end += len;
        end - len..end
    };
    lens.map(range).collect()
}

pub struct Event<'a> {
    pub events: &'a Events,
    pub index: usize,
}

/// The rows of the stage that is running: context tokens, or one step's beams.
#[derive(Default)]
pub struct Layout {
    /// One per request.
    pub spans: Vec<Span>,
    pub positions: Vec<u32>,
    /// The token that each beam reads.
    pub fed: Vec<u32>,
    /// `[beams, steps so far]`: the row of each beam's ancestor in each step, its own last.
    pub ancestors: Vec<u32>,
}
