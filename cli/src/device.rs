//! `--device`.

use std::{env, sync::Arc};

use anyhow::{Context, Result};
use clap::ValueEnum;
use recogem_engine::{Device, benchmark::BenchDevice};
use recogem_engine_cpu::Cpu;
use recogem_engine_cuda::Cuda;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Choice {
    /// A GPU if there is one that can be used, and else the CPU.
    Auto,
    Cpu,
    Cuda,
}

impl Choice {
    pub fn open(self) -> Result<Arc<dyn Device>> {
        Ok(self.open_with(context_cache()?, Cuda::open)?)
    }

    /// It has no context cache, so a request takes as long the second time as the first.
    pub fn open_for_bench(self) -> Result<Arc<dyn BenchDevice>> {
        self.open_with(Some(0), Cuda::open)
    }

    /// For a process that is someone else's. A GPU is the visible card of this number.
    pub fn open_as_guest(self, card: usize) -> Result<Arc<dyn Device>> {
        // The process may need the card's memory itself, so by default the cache takes no more than on a CPU.
        let limit = context_cache()?.or(Some(Cpu::CONTEXT_CACHE));
        Ok(self.open_with(limit, || Cuda::open_as_guest(card))?)
    }

    fn open_with(
        self,
        context_cache: Option<u64>,
        gpu: impl FnOnce() -> Result<Cuda, recogem_engine::Error>,
    ) -> Result<Arc<dyn BenchDevice>> {
        match self {
            Self::Auto if has_usable_card() => Self::Cuda.open_with(context_cache, gpu),
            Self::Auto | Self::Cpu => {
                Ok(Arc::new(Cpu::with_context_cache(context_cache.unwrap_or(Cpu::CONTEXT_CACHE))))
            }
            Self::Cuda => {
                Ok(Arc::new(gpu().context("opening the GPU")?.with_context_cache(context_cache)))
            }
        }
    }
}

/// The limit of the context cache in bytes, if one is set.
pub fn context_cache() -> Result<Option<u64>> {
    let Some(value) = env::var_os("RECOGEM_CONTEXT_CACHE_MIB") else {
        return Ok(None);
    };
    let mib = value.to_string_lossy().parse::<u32>().with_context(|| {
        format!("RECOGEM_CONTEXT_CACHE_MIB is {value:?}; set it to a whole number, or unset it")
    })?;
    Ok(Some(u64::from(mib) << 20))
}

fn has_usable_card() -> bool {
    let warn = |why: &_| tracing::warn!("running on the CPU, since the GPU cannot be used: {why}");
    Cuda::present().inspect_err(warn).unwrap_or(false)
}
