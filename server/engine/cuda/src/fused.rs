//! The operators that only this engine's passes make. The files in `passes/` say when they do.

use std::sync::Arc;

use recogem_engine_stages::{
    Attention, Experts, Ffn, Head, Linear, Norm, Operator, Properties, Rotate, ValueId,
};

pub type Program = recogem_engine_stages::Program<Fused>;
pub type Node = recogem_engine_stages::Node<Fused>;
pub type Op = recogem_engine_stages::Op<Fused>;

#[derive(Debug, Clone, PartialEq)]
pub enum Fused {
    /// A norm whose gain and bias are left to the GEMMs that read it.
    FoldedNorm {
        norm: Norm,
        /// Whether they also apply each row's scale, which leaves the norm no kernel of its own.
        entirely: bool,
    },
    Rotary(Rotary),
    /// A projection to queries, with `factor` in its weights and biases.
    ScaledQueries {
        linear: Linear,
        factor: f32,
    },
    /// An attention to the context that makes its own queries.
    QueryProjection {
        linear: Linear,
        factor: f32,
        attention: Box<Attention>,
    },
    QkvAttention(QkvAttention),
    /// Routed experts, and the shared expert that is their residual.
    SharedExpert {
        routed: Experts,
        shared: Ffn,
    },
    /// A head that also writes summaries of its logits for selection.
    LogitSummaries(Head),
}

/// Rotary positions for one or more values in one launch. The node's own value is the last part's.
#[derive(Debug, Clone, PartialEq)]
pub struct Rotary {
    pub frequencies: Arc<[f32]>,
    pub parts: Vec<RotaryPart>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RotaryPart {
    pub input: ValueId,
    /// If not, the part is only copied.
    pub rotates: bool,
    /// The weight and epsilon of a norm of each head, which comes first.
    pub norm: Option<(String, f32)>,
    /// Multiplies the result.
    pub factor: f32,
    pub out: ValueId,
}

impl Rotary {
    /// A rotation with nothing fused into it.
    pub fn plain(Rotate { input, frequencies }: &Rotate, out: ValueId) -> Self {
        let part = RotaryPart { input: *input, rotates: true, norm: None, factor: 1.0, out };
        Self { frequencies: frequencies.clone(), parts: vec![part] }
    }
}

/// A projection to queries, keys and values, and their attention over the SID prefix.
#[derive(Debug, Clone, PartialEq)]
pub struct QkvAttention {
    pub linear: Linear,
    pub scale: f32,
    /// The columns of a head that one tile holds: all of them, or half if `halved`.
    pub tile: usize,
    pub halved: bool,
    /// Each earlier step's `kv_out`.
    pub earlier: Vec<ValueId>,
    /// A second value that the node defines: this step's keys and values, if a step follows.
    pub kv_out: Option<ValueId>,
}

impl Operator for Fused {
    fn properties(&self) -> Properties {
        match self {
            Self::FoldedNorm { .. }
            | Self::ScaledQueries { .. }
            | Self::SharedExpert { .. }
            | Self::LogitSummaries(_) => Properties::ROW_WISE,
            Self::Rotary(_) => Properties { reads_positions: true, ..Properties::ROW_WISE },
            Self::QueryProjection { .. } | Self::QkvAttention(_) => Properties::UNMASKED_ATTENTION,
        }
    }

    fn inputs_mut(&mut self) -> Vec<&mut ValueId> {
        match self {
            Self::FoldedNorm { norm: Norm { input, .. }, .. }
            | Self::ScaledQueries { linear: Linear { input, .. }, .. }
            | Self::LogitSummaries(Head { input, .. }) => vec![input],
            Self::Rotary(rotary) => rotary.parts.iter_mut().map(|part| &mut part.input).collect(),
            Self::QueryProjection { linear, attention, .. } => {
                let context = attention.context.iter_mut();
                let context = context.flat_map(|kv| [&mut kv.keys, &mut kv.values]);
                [&mut linear.input].into_iter().chain(context).collect()
            }
            Self::QkvAttention(QkvAttention { linear, earlier, .. }) => {
                [&mut linear.input].into_iter().chain(earlier).collect()
            }
            Self::SharedExpert { routed, shared } => {
                let inputs = [&mut routed.input, &mut shared.input];
                inputs.into_iter().chain(&mut shared.residual).collect()
            }
        }
    }
}
