//! `--device`.

use std::{env, sync::Arc};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use recogem_engine::{Device, benchmark::BenchDevice};
use recogem_engine_cpu::Cpu;
use recogem_engine_cuda::{Cuda, EarlyStart};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Choice {
    /// A GPU if there is one that can be used, and else the CPU.
    Auto,
    Cpu,
    Cuda,
}

impl Choice {
    pub fn open(self) -> Result<Arc<dyn Device>> {
        Ok(self.open_with(context_cache()?, Cuda::open)?.shared())
    }

    /// A card's first version answers before all its kernels are compiled.
    pub fn open_to_serve(self) -> Result<Arc<dyn Device>> {
        Ok(match self.open_with(context_cache()?, Cuda::open)? {
            Opened::Cuda(cuda) => Arc::new(EarlyStart::new(cuda)),
            cpu => cpu.shared(),
        })
    }

    /// It has no context cache, so a request takes as long the second time as the first.
    pub fn open_for_bench(self) -> Result<Arc<dyn BenchDevice>> {
        Ok(self.open_with(Some(0), Cuda::open)?.shared())
    }

    /// For a process that is someone else's. A GPU is the visible card of this number.
    pub fn open_as_guest(self, card: usize) -> Result<Arc<dyn Device>> {
        // The process may need the card's memory itself, so by default the cache takes no more than on a CPU.
        let limit = context_cache()?.or(Some(Cpu::CONTEXT_CACHE));
        Ok(self.open_with(limit, || Cuda::open_as_guest(card))?.shared())
    }

    fn open_with(
        self,
        context_cache: Option<u64>,
        gpu: impl FnOnce() -> Result<Cuda, recogem_engine::Error>,
    ) -> Result<Opened> {
        match self {
            Self::Auto if has_usable_card() => Self::Cuda.open_with(context_cache, gpu),
            Self::Auto | Self::Cpu => Ok(Opened::Cpu(Cpu::with_context_cache(
                context_cache.unwrap_or(Cpu::CONTEXT_CACHE),
            ))),
            Self::Cuda => {
                let cuda = gpu().context("opening the GPU")?.with_context_cache(context_cache);
                Ok(Opened::Cuda(cuda.checked_against(exact()?)))
            }
        }
    }
}

enum Opened {
    Cpu(Cpu),
    Cuda(Cuda),
}

impl Opened {
    fn shared(self) -> Arc<dyn BenchDevice> {
        match self {
            Self::Cpu(cpu) => Arc::new(cpu),
            Self::Cuda(cuda) => Arc::new(cuda),
        }
    }
}

/// What a card is checked against.
fn exact() -> Result<Option<Box<dyn Device>>> {
    match env::var_os("RECOGEM_CARD_CHECK") {
        None => Ok(Some(Box::new(Cpu::streaming()))),
        Some(value) if value == "off" => Ok(None),
        Some(value) => bail!("RECOGEM_CARD_CHECK is {value:?}; set it to `off`, or unset it"),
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
