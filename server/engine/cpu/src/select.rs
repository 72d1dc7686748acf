//! Runs a step's head, and then selects each request's survivors or scores the given ones.

use recogem_kernels_cpu::Normalisers;

use crate::{
    beams::{Beams, Survivor},
    candidates::{Asked, Candidates, Request},
    head::{HEAD_ROWS, Logits, Source},
    value::Value,
};

impl Candidates {
    /// Each request's survivors among the children of `beams`, down to its floor. `hidden` is the
    /// step's result, if any beam has a row.
    pub fn select<'a>(
        &self,
        hidden: Option<&Value>,
        beams: &Beams,
        requests: impl Iterator<Item = (&'a Asked<'a>, f32)>,
    ) -> Vec<Vec<Survivor>> {
        let request = |((asked, floor), own)| self.request(asked, floor, beams, own);
        let mut requests = Vec::from_iter(requests.zip(beams.requests.clone()).map(request));
        self.offer_all(hidden, beams, &mut requests);
        let finish = |Request { beams: own, selector, asked, .. }: Request| {
            let survivor = |one: recogem_kernels_cpu::Survivor| Survivor {
                parent: (beams.first + own.start) as u32 + one.parent,
                slot: one.index,
                key: one.key,
                score: one.score,
                logprob: 0.0,
            };
            (
                Vec::from_iter(selector.finish().into_iter().map(survivor)),
                asked.query.rules.logprobs,
            )
        };
        let mut selected = Vec::from_iter(requests.into_iter().map(finish));
        let wanted = selected.iter_mut().filter(|(_, logprobs)| *logprobs);
        self.fill_logprobs(hidden, beams, wanted.flat_map(|(survivors, _)| survivors));
        selected.into_iter().map(|(survivors, _)| survivors).collect()
    }

    /// Offers each beam's candidates to its request's selector. All requests' best beams go first, so
    /// that the head can give up on later ones whose candidates would fall below those.
    fn offer_all(&self, hidden: Option<&Value>, beams: &Beams, requests: &mut [Request]) {
        let mut order = Vec::with_capacity(beams.all.len());
        for rank in 0..requests.iter().map(|request| request.beams.len()).max().unwrap_or(0) {
            let own = requests.iter().map(|request| request.beams.clone().nth(rank)).enumerate();
            order.extend(own.filter_map(|(request, beam)| Some((request, beam?))));
        }
        let (blocks, mut normalisers) = (order.len().div_ceil(HEAD_ROWS), Normalisers::default());
        let blocks = order.chunks(order.len().div_ceil(blocks.max(1)).max(1));
        for (number, block) in blocks.enumerate() {
            if number > 0 {
                requests.iter_mut().for_each(|request| request.selector.raise_floor());
            }
            let own = Vec::from_iter(block.iter().map(|&(_, beam)| beam));
            self.with_logits(hidden, beams, &own, &mut normalisers, |i, logits, is_exact| {
                let request = &mut requests[block[i].0];
                if is_exact {
                    self.offer(request, beams, logits);
                }
                is_exact || self.may_keep(request, beams, logits)
            });
        }
    }

    /// Fills in the log-probabilities of some children of `beams`.
    pub fn fill_logprobs<'a>(
        &self,
        hidden: Option<&Value>,
        beams: &Beams,
        survivors: impl Iterator<Item = &'a mut Survivor>,
    ) {
        let mut survivors = Vec::from_iter(survivors);
        survivors.sort_by_key(|survivor| survivor.parent);
        let mut families = Vec::from_iter(survivors.chunk_by_mut(|a, b| a.parent == b.parent));
        let (mut normalisers, mut scratch) = (Normalisers::default(), Vec::new());
        for block in families.chunks_mut(HEAD_ROWS) {
            let parents = block.iter().map(|siblings| siblings[0].parent as usize - beams.first);
            let parents = Vec::from_iter(parents);
            self.with_logits(hidden, beams, &parents, &mut normalisers, |i, logits, is_exact| {
                if is_exact {
                    self.logprobs(beams, logits, block[i], &mut scratch);
                }
                true
            });
        }
    }

    /// Calls `take` with each position in `block`, in order, and that beam's logits. Before that, it
    /// may be given a beam's logits with only a lower bound of their normaliser, which the last argument
    /// tells apart. If it then returns false, that beam is left out.
    fn with_logits(
        &self,
        hidden: Option<&Value>,
        beams: &Beams,
        block: &[usize],
        normalisers: &mut Normalisers,
        mut take: impl FnMut(usize, Logits, bool) -> bool,
    ) {
        let row = |i: usize| Some((hidden?.matrix(), beams.rows[block[i]]?));
        let needs_all =
            |&i: &usize| row(i).is_some() && self.needs_all_logits(&beams.all[block[i]]);
        let dense = Vec::from_iter((0..block.len()).filter(needs_all));
        let head = hidden.filter(|_| !dense.is_empty()).map(|hidden| {
            let rows = dense.iter().map(|&i| beams.rows[block[i]].expect("it has a row"));
            let wanted = |at: usize, values: &[f32], normaliser| {
                let (i, source) = (dense[at], Source::All(values));
                take(i, Logits { beam: block[i], source, normaliser }, false)
            };
            self.head.run(Value::rows_of(hidden.matrix(), rows).matrix(), normalisers, wanted)
        });
        let mut dense = dense.iter().enumerate().peekable();
        for (i, &beam) in block.iter().enumerate() {
            let (source, normaliser) = match (dense.next_if(|&(_, &next)| next == i), &head) {
                (Some((at, _)), Some((logits, found))) => {
                    (Source::All(logits.matrix().row(at)), found[at])
                }
                _ => (
                    row(i).map_or(Source::Forced, |(x, row)| Source::Hidden(x.row(row))),
                    Some(0.0),
                ),
            };
            if let Some(normaliser) = normaliser {
                take(i, Logits { beam, source, normaliser }, true);
            }
        }
    }
}
