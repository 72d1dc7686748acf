//! The operators that only this engine's passes make.

use recogem_engine::context_cache::Match;
use recogem_engine_stages::{Attention, Linear, Operator, Properties, ValueId, passes::TokenTable};

pub type Program = recogem_engine_stages::Program<Fused>;
pub type Node = recogem_engine_stages::Node<Fused>;
pub type Op = recogem_engine_stages::Op<Fused>;

#[derive(Debug, Clone, PartialEq)]
pub enum Fused {
    /// A context's keys with a column for each token, which is how attention reads them.
    Transpose(ValueId),
    CrossAttention(Box<CrossAttention>),
    TokenTable(TokenTable<Fused>),
    Resume(Resume),
}

/// All of each request's rows of a value: those in the context cache, and then those that `input` has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Resume {
    pub input: ValueId,
    /// Its position among the program's `Resume` nodes.
    pub index: usize,
    pub by: Match,
}

/// A step's attention to the context, with the projections before and after it.
#[derive(Debug, Clone, PartialEq)]
pub struct CrossAttention {
    pub query: Linear,
    pub attention: Attention,
    pub output: Linear,
    /// Equal in the steps that share this layer, and so can share its folded context.
    pub layer: usize,
    /// How many steps may run it from this one on.
    pub steps_left: usize,
}

impl From<TokenTable<Fused>> for Fused {
    fn from(table: TokenTable<Fused>) -> Self {
        Self::TokenTable(table)
    }
}

impl Operator for Fused {
    fn properties(&self) -> Properties {
        match self {
            Self::Transpose(_) | Self::Resume(_) => {
                Properties { row_wise: false, ..Properties::ROW_WISE }
            }
            Self::CrossAttention(_) => Properties::UNMASKED_ATTENTION,
            Self::TokenTable(_) => Properties::ROW_WISE,
        }
    }

    fn inputs_mut(&mut self) -> Vec<&mut ValueId> {
        match self {
            Self::Transpose(input) | Self::Resume(Resume { input, index: _, by: _ }) => vec![input],
            Self::CrossAttention(cross) => {
                let CrossAttention { query, attention, output, layer: _, steps_left: _ } =
                    &mut **cross;
                let context =
                    attention.context.iter_mut().flat_map(|kv| [&mut kv.keys, &mut kv.values]);
                [&mut query.input].into_iter().chain(context).chain(&mut output.residual).collect()
            }
            Self::TokenTable(_) => vec![],
        }
    }
}
