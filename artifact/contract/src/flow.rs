//! A flow: one profile of a policy, as the engines and the runtime see it.
//! `docs/policies.md` defines a step exactly.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Filter, Quota, Real};

/// Most steps of a flow: SID levels and suffix tokens together.
pub const MAX_STEPS: usize = 16;

/// One search, from the start token to ranked SIDs.
///
/// A beam's candidates are the children of its prefix in the catalog, or with `constrain` off all
/// of the level's codes. A beam whose SID is finished has one candidate: itself with the next
/// token of `suffix` scored, or itself unchanged once that is used up. Each step keeps the best
/// candidates; ties go to the better parent, then to the lower code.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Flow {
    /// [`Flow::DEFAULT`], or a profile's name.
    pub name: String,
    pub top_k: usize,
    pub softmax: Softmax,
    pub constrain: bool,
    /// Empty unless `softmax` is `model`: in the other modes a forced token has probability one.
    pub suffix: Vec<u32>,
    /// One per level, then one per token of `suffix`.
    pub steps: Vec<Step>,
    /// Present if, and only if, some step's [`Parts::boost`] is not zero.
    pub boost: Option<Boost>,
    /// Goes into the seed of each request.
    pub seed: u32,
    pub shared: Shared,
    /// For requests that do not say.
    pub exclude_history: bool,
    /// Holds for every request, beside the request's own.
    pub filter: Option<Filter>,
    /// The flow to run in its place under overload. It has the same `constrain`, and following
    /// fallbacks never leads back.
    pub fallback: Option<String>,
}

impl Flow {
    /// The name of the flow that a policy's top level describes.
    pub const DEFAULT: &str = "default";

    /// Whether a search may drop the beams that rank below its `top_k`th result. That is safe if
    /// no step raises a beam's key, as a changing boost can, and no beam affects whether a better
    /// one survives, as it does under `top_p`.
    pub fn has_floor(&self) -> bool {
        let boost = self.steps[0].parts.boost;
        self.steps.iter().all(|step| step.parts.boost == boost && step.parts.top_p.is_none())
    }

    /// The widest beam that a request may ask for.
    pub fn widest(&self) -> usize {
        self.steps.iter().map(|step| step.beam).max().unwrap_or(0)
    }

    pub fn samples(&self) -> bool {
        self.steps.iter().any(|step| step.parts.sample)
    }
}

/// The shape of one step, per request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// Beams that enter: the last step's `survivors`.
    pub rows: usize,
    /// Positions of the SID prefix that a beam attends to, its own included.
    pub prefix: usize,
    /// Columns of the head that are computed.
    pub logits: usize,
    /// Most candidates of one beam.
    pub candidates: usize,
    /// The policy's beam.
    pub beam: usize,
    /// Most survivors: `beam`, or fewer if the candidates, `max_children` or `quota` allow no more.
    #[serde(rename = "kept")]
    pub survivors: usize,
    pub precision: Precision,
    pub parts: Parts,
}

/// What a step does beyond plain beam search, in the order in which it acts. The default does
/// nothing, and the planner resets to it any part that could have no effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Parts {
    /// Divides the logits before the softmax. Above zero.
    pub temperature: Real,
    /// Multiplies the log-probability. Not negative.
    pub weight: Real,
    /// Multiplies the log-probability of a token that the context or the beam holds. Above zero.
    pub repetition_penalty: Real,
    /// A survivor's score holds this many times the best value of [`Flow::boost`] under it. Not
    /// negative.
    pub boost: Real,
    /// Ranks by Gumbel-perturbed keys, which samples without replacement.
    pub sample: bool,
    /// Most candidates of one beam that go on.
    #[serde(rename = "children")]
    pub max_children: Option<usize>,
    /// A candidate loses this much for each better sibling. Not negative.
    pub sibling_penalty: Real,
    /// Its depth is at most the step's number, so siblings always count together.
    pub quota: Option<Quota>,
    /// Drops survivors that are more than this below the first.
    pub margin: Option<Real>,
    /// Keeps the fewest survivors that hold this share of all survivors' probability.
    #[serde(rename = "mass")]
    pub top_p: Option<Real>,
}

impl Default for Parts {
    fn default() -> Self {
        Self {
            temperature: Real::ONE,
            weight: Real::ONE,
            repetition_penalty: Real::ONE,
            boost: Real::ZERO,
            sample: false,
            max_children: None,
            sibling_penalty: Real::ZERO,
            quota: None,
            margin: None,
            top_p: None,
        }
    }
}

/// The values that boosts multiply.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Boost {
    /// A column of the catalog.
    pub column: String,
    /// Whether low values are the good ones, so that the column is negated.
    pub lowest: bool,
}

/// Which of the items that share a SID are returned, and in what order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shared {
    /// A column of the catalog. Without one, and on a tie, the catalog's order holds.
    pub by: Option<String>,
    /// Whether the lowest value of `by` comes first.
    pub lowest: bool,
    /// Most items of one SID.
    #[serde(rename = "most")]
    pub max: Option<usize>,
}

/// What a step's log-probabilities are normalised over.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Softmax {
    /// The model's whole vocabulary.
    Model,
    /// The level's codes.
    Level,
    /// The prefix's children in the catalog.
    Legal,
}

/// The precision of a step's matrix products on a GPU. A CPU always computes in f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Bf16,
    Fp8,
}
