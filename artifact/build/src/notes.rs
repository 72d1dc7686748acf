//! What a build tells its user about input that is valid, but may not do what was meant.

use recogem_contract::Flow;

use crate::Built;

impl Built {
    /// Weights that were left in the checkpoint's file, and each profile whose `top_k` is more than
    /// its beam can fill.
    pub fn notes(&self) -> Vec<String> {
        let outline = &self.draft.outline;
        let note = |flow: &Flow| {
            let (last, top_k) = (flow.steps.last()?, flow.top_k);
            let by_default = outline.policy.top_k.is_none() && top_k == last.beam;
            let of = match &flow.name[..] {
                Flow::DEFAULT => String::new(),
                name => format!(" of profile `{name}`"),
            };
            (top_k > last.survivors && !by_default).then(|| {
                format!(
                    "`top_k`{of} is {top_k}, but the search keeps only {} SIDs, so lists come out \
                     short unless items share SIDs; widen `beam` or lower `top_k`",
                    last.survivors
                )
            })
        };
        let of_policy = outline.plan.contract.flows.iter().filter_map(note);
        self.checkpoint_notes.iter().cloned().chain(of_policy).collect()
    }
}
