//! What benchmarks ask of an engine beyond serving. The runtime uses none of it.

use crate::{Artifacts, Device, Error, Model, Query};

pub trait BenchDevice: Device {
    /// Like [`Device::stage`], but only batches of these sizes need run at full speed, so a card
    /// compiles and captures far less.
    fn stage_for(
        &self,
        artifacts: &Artifacts,
        sizes: &[BatchSize],
    ) -> Result<Box<dyn BenchModel>, Error>;
}

pub trait BenchModel: Model {
    /// How many rows its steps have run so far, if the engine skips any.
    fn rows(&self) -> Option<u64> {
        None
    }

    /// Runs a batch kernel by kernel, and times each. An engine without kernel launches reports none.
    fn time_kernels(&self, _flow: usize, _queries: &[&Query]) -> Result<Vec<Timing>, Error> {
        Ok(Vec::new())
    }
}

/// The size of a batch, which picks its CUDA graphs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct BatchSize {
    pub queries: usize,
    /// The sum of [`Query::token_count`] over all queries.
    pub tokens: usize,
    /// Whether its queries may want less than the flow's whole beam.
    pub narrow: bool,
}

/// One launch of a kernel, and how long it took.
#[derive(Debug, Clone, PartialEq)]
pub struct Timing {
    /// `None` in the context stage.
    pub step: Option<usize>,
    /// Such as `products` or `selection`.
    pub class: &'static str,
    pub kernel: String,
    pub ms: f32,
    /// The matrix FLOPs that it has to do, and whether they are in FP8.
    pub flops: f64,
    pub fp8: bool,
    /// The bytes that it has to read and write.
    pub bytes: f64,
}
