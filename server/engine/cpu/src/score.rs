//! Scores given SIDs: a search whose survivors are known before each step.

use std::sync::atomic::Ordering;

use recogem_engine::{Backpointer, Backpointers, Query};

use crate::{
    beams::{Beam, Survivor, Tree},
    search::BeamSearch,
};

impl BeamSearch {
    /// Fills in the log-probabilities of each query's pieces. The contexts run once, and then each
    /// round takes one piece of each query, which bounds the keys and values held at once.
    pub fn score(&self, queries: &[&Query], pieces: &mut [Vec<Backpointers>]) {
        let contract = &self.plan.contract;
        let (context, mut slots) = self.executable.encode(contract, queries);
        slots.keep_for_more_runs(true);
        let asked = Vec::from_iter(queries.iter().map(|query| self.steps[0].asked(query)));
        for round in 0..pieces.iter().map(Vec::len).max().unwrap_or(0) {
            self.executable.forget_steps(&mut slots);
            let (mut tree, mut last) = (Tree::new(self.steps.len()), Vec::<Vec<Survivor>>::new());
            for (step, candidates) in self.steps.iter().enumerate() {
                let new = asked.iter().enumerate().map(|(request, asked)| match step {
                    0 => vec![Beam::root(asked.query.start(contract), self.items)],
                    _ => last[request].iter().map(|&s| self.beam(step, &tree, asked, s)).collect(),
                });
                let new = new.collect();
                let (_, beams) = tree.grow(step, new, &context, |beam| candidates.needs_row(beam));
                let hidden = self.executable.step(step, &context, &beams.layout, &mut slots);
                self.rows.fetch_add(beams.layout.fed.len() as u64, Ordering::Relaxed);
                let mut given = Vec::from_iter(pieces.iter_mut().map(|pieces| {
                    pieces.get_mut(round).map_or(&mut [][..], |piece| &mut piece.0[step][..])
                }));
                last = Vec::from_iter(given.iter().zip(&beams.requests).map(|(given, own)| {
                    let survivor = |&Backpointer { parent, slot, .. }: &Backpointer| Survivor {
                        parent: own.start as u32 + parent,
                        slot: candidates.own_slot(slot),
                        ..Survivor::default()
                    };
                    given.iter().map(survivor).collect()
                }));
                candidates.fill_logprobs(hidden.as_ref(), &beams, last.iter_mut().flatten());
                let given = given.iter_mut().flat_map(|given| given.iter_mut());
                given.zip(last.iter().flatten()).for_each(|(to, from)| to.logprob = from.logprob);
            }
        }
    }
}
