//! One request's survivors so far, and which of them the search takes up next.
//!
//! Where keys only fall from step to step, a beam whose key is below the `top_k`-th result's cannot
//! lead to a result, nor push one out of any step's beam. So the search makes several *passes* over
//! the steps. The first takes up only the best few survivors of each step, and its results give a
//! *floor*. Later passes take up the other survivors that reach the floor, which rises as they go. No
//! beam runs twice, and the results are those of the plain search.

use std::collections::HashMap;

use recogem_contract::Parts;

use crate::beams::{Survivor, Tree};

/// The second pass takes up this many times as many of a step's survivors as the first.
const WIDENING: usize = 2;

pub struct Frontier {
    /// For each step, the best that it has selected so far, in order, and whether each has been taken up.
    steps: Vec<Vec<(Survivor, bool)>>,
    /// No survivor with a lower key matters.
    floor: f32,
    /// How many of each step's best survivors this pass takes up.
    width: usize,
    /// How many results are wanted, if the search looks for a floor.
    top_k: Option<usize>,
}

impl Frontier {
    /// Without `top_k`, one pass takes up every survivor.
    pub fn new(steps: usize, top_k: Option<usize>) -> Self {
        let width = top_k.unwrap_or(usize::MAX);
        Self { steps: vec![Vec::new(); steps], floor: f32::NEG_INFINITY, width, top_k }
    }

    pub fn floor(&self) -> f32 {
        self.floor
    }

    /// Takes up the survivors of `step` that this pass is to go on with, best first.
    pub fn take(&mut self, step: usize) -> impl Iterator<Item = Survivor> {
        let wanted = self.steps[step].iter_mut().take(self.width);
        let wanted = wanted.take_while(|(survivor, _)| survivor.key >= self.floor);
        wanted
            .filter_map(|(survivor, taken)| (!std::mem::replace(taken, true)).then_some(*survivor))
    }

    /// Adds what `step` selected among the children of this pass's beams. It keeps `keep` at most.
    pub fn add(
        &mut self,
        step: usize,
        new: Vec<Survivor>,
        keep: usize,
        parts: &Parts,
        tree: &Tree,
    ) {
        let all = &mut self.steps[step];
        let merges = !all.is_empty() && !new.is_empty();
        all.extend(new.into_iter().map(|survivor| (survivor, false)));
        if !merges {
            return;
        }
        all.sort_by(|a, b| tree.order(step, &a.0, &b.0));
        let (best, mut kept, mut counts, mut misled) = (all[0].0.key, 0, HashMap::new(), false);
        all.retain(|(survivor, taken)| {
            let stays = kept < keep
                && parts.margin.is_none_or(|margin| best - survivor.key <= margin.get())
                && parts.quota.is_none_or(|quota| {
                    let prefix = tree.ancestors(step, survivor).nth(step - quota.depth);
                    let count = counts.entry(prefix).or_insert(0);
                    *count += 1;
                    *count <= quota.max
                });
            kept += usize::from(stays);
            misled |= !stays && *taken && survivor.key >= self.floor;
            stays
        });
        if misled {
            self.start_again();
        }
    }

    /// An earlier pass went on with a beam that the plain search drops, so the floor may be too high.
    fn start_again(&mut self) {
        let first = Vec::from_iter(self.steps[0].iter().map(|&(survivor, _)| (survivor, false)));
        *self = Self::new(self.steps.len(), None);
        self.steps[0] = first;
    }

    /// Ends a pass, and says whether it needs another.
    pub fn end_pass(&mut self) -> bool {
        let (results, earlier) = self.steps.split_last().expect("a flow has a step");
        if let Some((last, _)) = self.top_k.and_then(|top_k| results.get(top_k - 1)) {
            self.floor = self.floor.max(last.key);
        }
        // The second pass leaves a floor that is nearly the final one, so the third takes all.
        self.width =
            if self.top_k == Some(self.width) { WIDENING * self.width } else { usize::MAX };
        earlier.iter().flatten().any(|(survivor, taken)| !taken && survivor.key >= self.floor)
    }

    /// The last step's survivors.
    pub fn results(&self) -> impl Iterator<Item = &Survivor> {
        self.steps.last().into_iter().flatten().map(|(survivor, _)| survivor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_key(key: f32) -> Survivor {
        Survivor { key, ..Survivor::default() }
    }

    #[test]
    fn a_result_under_a_beam_that_is_pushed_out_gives_no_floor() {
        let (mut frontier, tree, parts) =
            (Frontier::new(3, Some(1)), Tree::new(3), Parts::default());
        let pass = |frontier: &mut Frontier, keys: [&[f32]; 3]| {
            for (step, keys) in keys.into_iter().enumerate() {
                frontier.add(step, keys.iter().copied().map(with_key).collect(), 2, &parts, &tree);
                frontier.take(step).take(if step < 2 { 9 } else { 0 }).for_each(drop);
            }
        };
        pass(&mut frontier, [&[-1.0, -1.1], &[-3.0], &[-3.5]]);
        assert!(frontier.end_pass() && frontier.floor() == -3.5);
        // The second beam's two children fill the next step's beam.
        pass(&mut frontier, [&[], &[-1.5, -2.0], &[]]);
        assert!(frontier.floor() == f32::NEG_INFINITY && frontier.results().next().is_none());
        assert!(frontier.end_pass() && frontier.take(0).count() == 2);
    }
}
