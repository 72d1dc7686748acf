//! What every operator's emitter needs, and what it makes.

use std::sync::Arc;

use recogem_contract::Tensor;
use recogem_engine::Artifacts;
use recogem_kernels_cpu::Packed;

use crate::{
    context::{Context, Layout},
    fused::Program,
    value::Value,
    weights::Cache,
};

/// An operator with its weights bound. It is given the operator's inputs, in their order.
pub type Kernel = Box<dyn Fn(&Context, &Layout, &[&Value]) -> Value + Send + Sync>;

pub struct Instruction {
    pub kernel: Kernel,
    /// The indices of the instructions whose results it reads.
    pub inputs: Vec<usize>,
}

pub struct Emitter<'a> {
    pub program: &'a Program,
    pub artifacts: &'a Artifacts,
    pub cache: &'a Cache,
    /// If given, matrices are packed from these each time that they are used, and then freed.
    pub streaming: Option<Arc<(Program, Artifacts)>>,
}

impl Emitter<'_> {
    pub fn tensor(&self, name: &str) -> &Tensor {
        &self.artifacts.weights[name]
    }

    /// Vectors one after another, or `None` if there are none.
    pub fn floats<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> Option<Vec<f32>> {
        let floats = Vec::from_iter(names.into_iter().flat_map(|name| self.tensor(name).to_f32()));
        (!floats.is_empty()).then_some(floats)
    }

    /// Matrices one below the other, packed for GEMMs.
    pub fn stack(&self, names: &[String]) -> Arc<Packed> {
        self.cache.stack(&names.iter().map(|name| self.tensor(name)).collect::<Vec<_>>())
    }
}
