//! The beams that a group's search has taken up, and those of them that a step is about to run on.

use std::{cmp::Ordering, collections::HashMap, iter, ops::Range};

use recogem_kernels_cpu::Span;

use crate::context::{Context, Layout};

/// A candidate that a step's selection kept. It becomes a [`Beam`] only if the search goes on with it.
#[derive(Clone, Copy, Default)]
pub struct Survivor {
    /// Its parent's index in the [`Tree`], among the beams of the step that selected it.
    pub parent: u32,
    /// Which of its parent's candidates it is.
    pub slot: u32,
    /// What it is ranked by. This is `score` unless some step has sampled.
    pub key: f32,
    pub score: f32,
    /// The log-probability of the token that it adds, if the request asked for that.
    pub logprob: f32,
}

pub struct Beam {
    pub from: Survivor,
    /// The highest value of the flow's boost among the allowed items under its prefix.
    pub best: f32,
    pub progress: Progress,
    /// Its last code, or [`recogem_engine::Ranking::END`] if its SID was finished before.
    pub code: u32,
    /// The token that its step reads.
    pub token: u32,
}

pub enum Progress {
    /// The SID goes on. In a constrained search, its prefix is this node of the catalog's trie,
    /// with these ranks under it.
    Open { node: u32, ranks: Range<u32> },
    /// The SID is finished, and this many steps have passed since.
    Finished { steps: usize },
}

impl Beam {
    /// A request's one beam in step 0, in a catalog of so many `items`.
    pub fn root(token: u32, items: u32) -> Self {
        let progress = Progress::Open { node: 0, ranks: 0..items };
        Self { from: Survivor::default(), best: 0.0, progress, code: 0, token }
    }
}

/// For each step, every beam that has entered it.
pub struct Tree(Vec<Level>);

#[derive(Default)]
struct Level {
    beams: Vec<Beam>,
    /// For each beam, how many before it have a row in the step's keys and values.
    rows: Vec<u32>,
    row_count: u32,
}

/// The beams of one run of a step. Each request's are consecutive, best first.
pub struct Beams<'a> {
    pub all: &'a [Beam],
    /// The index in the [`Tree`] of the first.
    pub first: usize,
    /// Each request's range of `all`.
    pub requests: Vec<Range<usize>>,
    /// Each one's row in `layout`, unless the model need not run on it.
    pub rows: Vec<Option<usize>>,
    pub layout: Layout,
    /// `[beams, step]`: each beam's codes so far.
    codes: Vec<u32>,
    step: usize,
}

impl Tree {
    pub fn new(steps: usize) -> Self {
        Self(iter::repeat_with(Level::default).take(steps).collect())
    }

    /// The parent of a survivor that `step` selected.
    pub fn parent(&self, step: usize, survivor: &Survivor) -> &Beam {
        &self.0[step].beams[survivor.parent as usize]
    }

    /// The step and the index of each ancestor of a survivor that `step` selected, its parent first.
    pub fn ancestors(
        &self,
        step: usize,
        survivor: &Survivor,
    ) -> impl Iterator<Item = (usize, usize)> {
        let parent = |&(step, index): &(usize, usize)| {
            Some((step.checked_sub(1)?, self.0[step].beams[index].from.parent as usize))
        };
        iter::successors(Some((step, survivor.parent as usize)), parent)
    }

    /// The beams that led to a survivor that `step` selected, its parent first and without the root.
    pub fn path(&self, step: usize, survivor: &Survivor) -> impl Iterator<Item = &Beam> {
        self.ancestors(step, survivor).take(step).map(|(step, index)| &self.0[step].beams[index])
    }

    /// How two survivors that `step` selected rank: by key, then as their parents do, then by slot.
    pub fn order(&self, step: usize, a: &Survivor, b: &Survivor) -> Ordering {
        let parents = || match a.parent == b.parent {
            true => a.slot.cmp(&b.slot),
            false => self.order(step - 1, &self.parent(step, a).from, &self.parent(step, b).from),
        };
        b.key.partial_cmp(&a.key).expect("a survivor's key is finite").then_with(parents)
    }

    /// Adds each request's `new` beams to `step`. Those that `needs_row` turns down get no row, and
    /// nor may any of their descendants.
    pub fn grow(
        &mut self,
        step: usize,
        new: Vec<Vec<Beam>>,
        context: &Context,
        needs_row: impl Fn(&Beam) -> bool,
    ) -> (&Self, Beams<'_>) {
        let (first, mut layout) = (self.0[step].beams.len(), Layout::default());
        let (mut requests, mut rows, mut codes) = (Vec::new(), Vec::new(), Vec::new());
        let starts = context.start_positions().into_iter().zip(&context.tokens);
        for (beams, (position, tokens)) in new.into_iter().zip(starts) {
            let first_row = layout.fed.len();
            requests.push(rows.len()..rows.len() + beams.len());
            for beam in beams {
                let (row, earlier) = (needs_row(&beam).then_some(layout.fed.len()), codes.len());
                if step > 0 {
                    codes.push(beam.code);
                    codes.extend(self.path(step - 1, &beam.from).map(|ancestor| ancestor.code));
                    codes[earlier..].reverse();
                }
                if let Some(row) = row {
                    self.push_ancestors(step, &beam, row, &mut layout.ancestors);
                    layout.positions.push(position + step as u32);
                    layout.fed.push(beam.token);
                }
                let level = &mut self.0[step];
                level.rows.push(level.row_count);
                level.row_count += u32::from(row.is_some());
                level.beams.push(beam);
                rows.push(row);
            }
            layout
                .spans
                .push(Span { queries: first_row..layout.fed.len(), tokens: tokens.clone() });
        }
        let all = &self.0[step].beams[first..];
        (self, Beams { all, first, requests, rows, layout, codes, step })
    }

    /// Earlier steps' values hold the rows of all their runs, and this step's only those of this run.
    fn push_ancestors(&self, step: usize, beam: &Beam, row: usize, ancestors: &mut Vec<u32>) {
        let earlier = ancestors.len();
        ancestors.push(row as u32);
        if step > 0 {
            let row_of = |(step, index): (usize, usize)| self.0[step].rows[index];
            ancestors.extend(self.ancestors(step - 1, &beam.from).map(row_of));
        }
        ancestors[earlier..].reverse();
    }
}

impl Beams<'_> {
    /// A beam's codes, one for each step taken.
    pub fn codes(&self, beam: usize) -> &[u32] {
        &self.codes[beam * self.step..][..self.step]
    }

    /// Numbers `beams` so that those with the same first `depth` codes have the same number.
    pub fn groups(&self, beams: Range<usize>, depth: usize) -> Vec<u32> {
        let mut firsts = HashMap::new();
        let group = |(beam, i)| *firsts.entry(&self.codes(beam)[..depth]).or_insert(i);
        beams.zip(0..).map(group).collect()
    }
}
