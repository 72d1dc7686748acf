//! Where each step's survivors came from, and how likely the model found each.

/// One survivor of a step.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Backpointer {
    /// Its parent's position among the previous step's survivors.
    pub parent: u32,
    /// Which of its parent's candidates it is: a child in the catalog, a code if the search has no
    /// constraint, or 0 once the SID is finished.
    pub slot: u32,
    /// The log-probability of the code or the suffix's token that it adds, or 0 if it adds none.
    pub logprob: f32,
}

/// The survivors of each step, for one request.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Backpointers(pub Vec<Vec<Backpointer>>);

impl Backpointers {
    /// `[last step's survivors, steps]`: the log-probability of each step on each one's path.
    pub fn logprobs(&self) -> Vec<f32> {
        let (steps, count) = (self.0.len(), self.0.last().map_or(0, Vec::len));
        let mut logprobs = vec![0.0; count * steps];
        for (mut position, path) in logprobs.chunks_mut(steps.max(1)).enumerate() {
            for (logprob, survivors) in path.iter_mut().zip(&self.0).rev() {
                *logprob = survivors[position].logprob;
                position = survivors[position].parent as usize;
            }
        }
        logprobs
    }
}
