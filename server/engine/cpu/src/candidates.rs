//! One step's candidates: which a beam has, what each adds to its score, and what a survivor becomes.

use std::{ops::Range, sync::Arc};

use recogem_contract::{BoostTable, Flow, MaxTree, NO_TOKEN, Parts, Plan, Real, TrieLevel};
use recogem_engine::{Artifacts, Query, Ranking};
use recogem_kernels_cpu::{self as kernels, Noise, Selection, Selector};

use crate::{
    allowed::Allowed,
    beams::{Beam, Beams, Progress, Survivor},
    head::{Head, Logits, Source},
    repeats::{Repeats, Seen},
    weights::Cache,
};

pub struct Candidates {
    pub head: Head,
    plan: Arc<Plan>,
    step: usize,
    survivors: usize,
    /// Whether this is the flow's last step.
    is_last: bool,
    pub parts: Parts,
    suffix: Vec<u32>,
    codes: Codes,
    /// The values of the flow's boost, if it has one.
    boosts: Option<Arc<BoostTable>>,
    /// The previous step's boost weight. This step's boost replaces that one's in a score.
    last_boost: f32,
    repeats: Option<Repeats>,
}

/// The codes that can follow an unfinished SID.
enum Codes {
    /// Its edges on this level of the catalog's trie.
    Catalog { level: TrieLevel, later: Vec<TrieLevel> },
    /// Any code that has a token.
    Free(Vec<u32>),
}

/// One request's share of a step.
pub struct Request<'a> {
    pub beams: Range<usize>,
    pub selector: Selector,
    pub asked: &'a Asked<'a>,
    seen: Option<Seen<'a>>,
    /// A value for each of one beam's candidates, and the same before their boosts.
    scratch: [Vec<f32>; 2],
}

/// What a request asks of the search.
pub struct Asked<'a> {
    pub query: &'a Query,
    /// The boost table's tree for the query's mask.
    tree: Option<Arc<MaxTree>>,
}

impl Candidates {
    pub fn new(artifacts: &Artifacts, flow: &Flow, step: usize, cache: &Cache) -> Self {
        let (plan, shape) = (artifacts.plan.clone(), &flow.steps[step]);
        let edges = artifacts.trie.levels.get(step..).filter(|_| flow.constrain);
        let codes = match (edges.and_then(<[_]>::split_first), plan.contract.levels.get(step)) {
            (Some((level, later)), _) => {
                Codes::Catalog { level: level.clone(), later: later.to_vec() }
            }
            (None, Some(level)) => Codes::Free(
                (0..level.codes as u32).filter(|&c| level.token(c) != NO_TOKEN).collect(),
            ),
            (None, None) => Codes::Free(Vec::new()),
        };
        let penalised = shape.parts.repetition_penalty != Real::ONE;
        Self {
            head: Head::new(artifacts, flow, step, cache),
            step,
            survivors: shape.survivors,
            is_last: step + 1 == flow.steps.len(),
            parts: shape.parts,
            suffix: flow.suffix.clone(),
            codes,
            boosts: flow.boost.as_ref().map(|boost| artifacts.boosts[boost].clone()),
            last_boost: flow.steps[..step].last().map_or(0.0, |last| last.parts.boost.get()),
            repeats: penalised.then(|| Repeats::new(plan.clone(), flow, step)),
            plan,
        }
    }

    /// The most survivors that a query needs of this step.
    pub fn keep(&self, query: &Query) -> usize {
        // `top_p` cuts where it does because of all the survivors.
        let wanted = query.rules.top_k.filter(|_| self.is_last && self.parts.top_p.is_none());
        query.beam.min(self.survivors).min(wanted.unwrap_or(usize::MAX))
    }

    /// False if the model cannot change what becomes of a beam or its descendants: its SID is finished and
    /// its suffix scored, or under `softmax: legal` only one SID is under it. Step 0 always runs whole.
    pub fn needs_row(&self, beam: &Beam) -> bool {
        match (&beam.progress, &self.codes) {
            (&Progress::Finished { steps }, _) => steps < self.suffix.len(),
            (Progress::Open { node, ranks }, Codes::Catalog { level, later })
                if self.step > 0 && self.head.is_legal_only() =>
            {
                let (mut node, mut levels) = (*node, [level].into_iter().chain(later));
                let edges = |level: &TrieLevel| {
                    let edges = level.edges(node);
                    node = edges.start as u32;
                    edges.len()
                };
                ranks.len() > 1 && levels.by_ref().map(edges).find(|&count| count != 1) > Some(1)
            }
            (Progress::Open { .. }, _) => true,
        }
    }

    /// Whether a beam that has a row needs the whole head, and not only its children's logits.
    pub fn needs_all_logits(&self, beam: &Beam) -> bool {
        !self.head.is_sparse_for(self.codes_of(beam).len())
    }

    /// The codes of a beam's candidates. A finished one has none.
    fn codes_of(&self, beam: &Beam) -> &[u32] {
        match (&beam.progress, &self.codes) {
            (Progress::Finished { .. }, _) => &[],
            (Progress::Open { node, .. }, Codes::Catalog { level, .. }) => {
                &level.codes[level.edges(*node)]
            }
            (Progress::Open { .. }, Codes::Free(codes)) => codes,
        }
    }

    /// A request's selection among the children of `own`. It keeps nothing with a key below `floor`.
    pub fn request<'a>(
        &'a self,
        asked: &'a Asked,
        floor: f32,
        beams: &Beams,
        own: Range<usize>,
    ) -> Request<'a> {
        let Parts { max_children, sibling_penalty, quota, margin, top_p, .. } = self.parts;
        let mut selector = Selector::new(Selection {
            keep: self.keep(asked.query),
            max_children,
            sibling_penalty: sibling_penalty.get(),
            quota: quota.map(|quota| (quota, beams.groups(own.clone(), quota.depth))),
            margin: margin.map(Real::get),
            top_p: top_p.map(Real::get),
        });
        selector.keep_from(floor);
        let repeats = self.repeats.as_ref().filter(|_| !own.is_empty());
        let seen = repeats.map(|repeats| repeats.seen(asked.query));
        Request { beams: own, selector, asked, seen, scratch: Default::default() }
    }

    pub fn asked<'a>(&self, query: &'a Query) -> Asked<'a> {
        let tree = self.boosts.as_ref().map(|table| table.tree(query.rules.mask.as_ref()));
        Asked { query, tree }
    }

    /// Fills in the log-probabilities of some of a beam's children, before any weight or penalty.
    pub fn logprobs(
        &self,
        beams: &Beams,
        logits: Logits,
        children: &mut [&mut Survivor],
        scratch: &mut Vec<f32>,
    ) {
        let beam = &beams.all[logits.beam];
        let (codes, mut normaliser) = (self.codes_of(beam), logits.normaliser);
        if let Progress::Finished { steps } = beam.progress {
            return children[0].logprob = self.suffix_logprob(steps, logits).unwrap_or(0.0);
        } else if self.head.is_legal_only() {
            self.head.gather(logits.source, codes, scratch);
            normaliser = self.head.normaliser(scratch, normaliser);
        }
        for child in children {
            self.head.gather(logits.source, &codes[child.slot as usize..][..1], scratch);
            child.logprob = scratch[0] - normaliser;
        }
    }

    /// The log-probability of the suffix's token number `i`, if it has one.
    fn suffix_logprob(&self, i: usize, Logits { source, normaliser, .. }: Logits) -> Option<f32> {
        let Source::All(logits) = source else { return None };
        Some(logits[*self.head.suffix.get(i)? as usize] - normaliser)
    }

    /// [`Backpointer::slot`] is a code if the search has no constraint, and here it counts only the
    /// codes that have a token.
    ///
    /// [`Backpointer::slot`]: recogem_engine::Backpointer::slot
    pub fn own_slot(&self, slot: u32) -> u32 {
        match &self.codes {
            Codes::Free(codes) => codes.partition_point(|&code| code < slot) as u32,
            Codes::Catalog { .. } => slot,
        }
    }

    /// Offers the candidates of a beam.
    pub fn offer(&self, request: &mut Request, beams: &Beams, logits: Logits) {
        let (seed, sid) = (request.asked.query.rules.seed, beams.codes(logits.beam));
        self.score(request, beams, logits, |selector, scored, sampled| match sampled {
            Some(codes) => selector.sample(scored, codes, Noise::new(seed, sid)),
            None => selector.offer(scored),
        });
    }

    /// False only if [`Self::offer`] would keep nothing, with this normaliser or any higher one:
    /// no part makes a less likely candidate score more.
    pub fn may_keep(&self, request: &mut Request, beams: &Beams, logits: Logits) -> bool {
        let test = |selector: &mut Selector, scored: kernels::Beam, sampled: Option<&[u32]>| {
            sampled.is_some() || selector.may_keep(scored)
        };
        self.score(request, beams, logits, test).unwrap_or(false)
    }

    /// Gives `take` a beam's candidates, with their codes if they are to be sampled. `None` if it has
    /// none that could survive.
    fn score<T>(
        &self,
        request: &mut Request,
        beams: &Beams,
        logits: Logits,
        take: impl FnOnce(&mut Selector, kernels::Beam, Option<&[u32]>) -> T,
    ) -> Option<T> {
        let (beam, sid) = (&beams.all[logits.beam], beams.codes(logits.beam));
        let (Survivor { key, score, .. }, normaliser) = (beam.from, logits.normaliser);
        let parent = (logits.beam - request.beams.start) as u32;
        let scored = kernels::Beam { parent, key, score, values: &[], normaliser, rules: None };
        match beam.progress {
            Progress::Finished { .. } if self.step < request.asked.query.rules.prefix.len() => None,
            Progress::Finished { steps } => {
                let forced = self.suffix_logprob(steps, logits).map_or(0.0, |logprob| {
                    let factor = request.seen.as_ref().map_or(1.0, |s| s.of_suffix(sid, steps));
                    self.parts.weight.get() * logprob * factor
                });
                let values = &[forced + self.boost(beam, beam.best)];
                let scored = kernels::Beam { values, normaliser: 0.0, ..scored };
                Some(take(&mut request.selector, scored, None))
            }
            Progress::Open { node, ref ranks } => {
                // A log-probability is never positive, and no child is better than its parent.
                let gain = if self.parts.sample { 0.0 } else { self.boost(beam, beam.best) };
                if key + gain <= request.selector.floor() {
                    return None;
                }
                self.score_codes(request, (beam, sid), (node, ranks), logits.source, scored, take)
            }
        }
    }

    /// [`Self::score`] for an unfinished SID. It fills in the values of `scored`.
    fn score_codes<T>(
        &self,
        request: &mut Request,
        (beam, sid): (&Beam, &[u32]),
        (node, ranks): (u32, &Range<u32>),
        source: Source,
        scored: kernels::Beam,
        take: impl FnOnce(&mut Selector, kernels::Beam, Option<&[u32]>) -> T,
    ) -> Option<T> {
        let Request { selector, asked, seen, scratch: [scratch, unboosted], .. } = request;
        let (level, edges, codes) = match &self.codes {
            Codes::Catalog { level, .. } => {
                (Some(level), level.edges(node), &level.codes[level.edges(node)])
            }
            Codes::Free(codes) => (None, 0..0, &codes[..]),
        };
        if codes.is_empty() {
            return None;
        }
        let mut normaliser = scored.normaliser;
        let allowed = Allowed::new(&asked.query.rules, self.step, ranks);
        // `values` get the boosts of all items, and so are upper bounds if the request hides some.
        let reboosts = self.parts.boost != Real::ZERO && allowed.hides_items();
        let reweighs = self.parts.weight != Real::ONE || seen.is_some() || self.boosts.is_some();
        let values = if let (Source::All(logits), None, false) = (source, level, reweighs)
            && self.head.is_by_code()
        {
            // These can be a whole vocabulary, so they are not copied.
            &logits[..codes.len()]
        } else {
            self.head.gather(source, codes, scratch);
            normaliser = self.head.normaliser(scratch, normaliser);
            if reweighs {
                let weight = self.parts.weight.get();
                scratch.iter_mut().for_each(|logit| *logit = weight * (*logit - normaliser));
                seen.iter().for_each(|seen| seen.penalise(sid, codes, scratch));
                if reboosts {
                    unboosted.clone_from(scratch);
                }
                let bests =
                    self.boosts.as_ref().map_or(&[][..], |t| &t.edges[self.step][edges.clone()]);
                scratch.iter_mut().zip(bests).for_each(|(term, &b)| *term += self.boost(beam, b));
                normaliser = 0.0;
            }
            scratch
        };
        let under_rules = |i: usize| {
            let edge = edges.start + i;
            let under = level.map(|level| level.ranks_under(edge, &edges, ranks.end));
            if !allowed.code(codes[i]) || under.clone().is_some_and(|under| !allowed.any(under)) {
                return None;
            }
            Some(match under.filter(|_| reboosts) {
                Some(under) => unboosted[i] + self.boost(beam, self.best(asked, edge, || under)),
                None => values[i],
            })
        };
        let rules = (!allowed.everything()).then_some(&under_rules as _);
        let scored = kernels::Beam { values, normaliser, rules, ..scored };
        Some(take(selector, scored, self.parts.sample.then_some(codes)))
    }

    /// The highest boost value among the request's allowed items `under` an edge, or 0 without a boost.
    fn best(&self, asked: &Asked, edge: usize, under: impl FnOnce() -> Range<u32>) -> f32 {
        let (Some(table), Some(tree)) = (&self.boosts, &asked.tree) else { return 0.0 };
        let (rules, of_all) = (&asked.query.rules, table.edges[self.step][edge]);
        if rules.mask.is_none() && rules.excluded.is_empty() {
            return of_all;
        }
        let under = under();
        if under.len() == 1 {
            return of_all;
        }
        Allowed::new(rules, self.step, &under).best(table, tree, under, of_all)
    }

    /// What the boost adds to the score of a child of `parent` with `best` under it.
    fn boost(&self, parent: &Beam, best: f32) -> f32 {
        self.parts.boost.get() * best - self.last_boost * parent.best
    }

    pub fn child(&self, asked: &Asked, parent: &Beam, from: Survivor) -> Beam {
        let index = from.slot as usize;
        let levels = &self.plan.contract.levels;
        let (code, best, open) = match (&parent.progress, &self.codes) {
            (&Progress::Finished { steps }, _) => {
                // Past its suffix a beam has no row, so any token will do.
                let token = self.suffix.get(steps).copied().unwrap_or(0);
                let progress = Progress::Finished { steps: steps + 1 };
                return Beam { from, progress, best: parent.best, code: Ranking::END, token };
            }
            (_, Codes::Free(codes)) => {
                let open = Progress::Open { node: 0, ranks: 0..0 };
                (codes[index], 0.0, (self.step + 1 < levels.len()).then_some(open))
            }
            (Progress::Open { node, ranks }, Codes::Catalog { level, later }) => {
                let edges = level.edges(*node);
                let edge = edges.start + index;
                let goes_on = later.first().is_some_and(|next| !next.edges(edge as u32).is_empty());
                let under = || level.ranks_under(edge, &edges, ranks.end);
                let open = goes_on.then(|| Progress::Open { node: edge as u32, ranks: under() });
                (level.codes[edge], self.best(asked, edge, under), open)
            }
        };
        let progress = open.unwrap_or(Progress::Finished { steps: 0 });
        Beam { from, progress, best, code, token: levels[self.step].token(code) }
    }
}
