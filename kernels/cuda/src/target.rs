//! The cards that kernels are compiled for, and what each architecture can do.

use std::{fmt, str::FromStr};

use crate::Error;

/// The card that kernels are chosen and compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Target {
    /// The compute capability, such as 90. Only NVRTC and messages use it: code that chooses
    /// kernels asks `capabilities`.
    pub arch: u32,
    pub capabilities: Capabilities,
    /// Sizes persistent grids. It never shapes a kernel, so cards of one `arch` share them all.
    pub multiprocessors: usize,
}

/// What our kernels can use on an architecture, and its limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether the kernels built on wgmma and TMA run: [`crate::ops::Gemm`] with its epilogues, and
    /// the faster attention.
    pub wgmma: bool,
    /// Whether the tensor cores take FP8.
    pub fp8: bool,
    /// Whether `mma.sync` is well below the tensor cores' full rate. In FP8 it is then only the
    /// compiler's emulation, which is slower than widening to f16.
    pub slow_mma: bool,
    /// Whether a kernel can start while the one before it ends (programmatic dependent launch).
    pub dependent_launch: bool,
    /// The most shared memory of one block, static and dynamic together.
    pub shared_bytes: usize,
}

impl Capabilities {
    /// An architecture that is not listed gets what all others of its age have.
    const fn of(arch: u32) -> Self {
        let (wgmma, fp8, dependent_launch, shared_kib) = match arch {
            80 | 87 => (false, false, false, 163),
            ..89 => (false, false, false, 99),
            89 => (false, true, false, 99),
            90 => (true, true, true, 227),
            100 | 103 | 110 => (false, true, true, 227),
            _ => (false, true, true, 99),
        };
        let slow_mma = matches!(arch, 90..120);
        Self { wgmma, fp8, slow_mma, dependent_launch, shared_bytes: shared_kib << 10 }
    }
}

impl Target {
    /// The count that tiles are chosen for: an H100's or H200's.
    pub(crate) const USUAL_MULTIPROCESSORS: usize = 132;

    pub const HOPPER: Self = Self::of(90);

    const fn of(arch: u32) -> Self {
        let capabilities = Capabilities::of(arch);
        Self { arch, capabilities, multiprocessors: Self::USUAL_MULTIPROCESSORS }
    }

    pub fn new(arch: u32) -> Result<Self, Error> {
        if arch < 80 {
            return Err(Error::Unavailable(format!(
                "sm_{arch} has no bf16 tensor cores; a card of sm_80 or newer is needed, such as an A10G or L4"
            )));
        }
        Ok(Self::of(arch))
    }

    /// The same card, without Hopper's own kernels.
    pub fn portable(self) -> Self {
        let capabilities = Capabilities { wgmma: false, ..self.capabilities };
        Self { capabilities, ..self }
    }

    /// The same card, with only what `other` can do too. Its kernels are still compiled for this
    /// architecture, from the source that `other` would get.
    pub fn imitating(self, other: Self) -> Self {
        let (own, other) = (self.capabilities, other.capabilities);
        let capabilities = Capabilities {
            wgmma: own.wgmma && other.wgmma,
            fp8: own.fp8 && other.fp8,
            slow_mma: own.slow_mma && other.slow_mma,
            dependent_launch: own.dependent_launch && other.dependent_launch,
            shared_bytes: own.shared_bytes.min(other.shared_bytes),
        };
        Self { capabilities, ..self }
    }

    /// NVRTC's name for it. wgmma needs the variant for exactly this architecture, such as `sm_90a`.
    pub(crate) fn nvrtc_name(self) -> String {
        format!("{self}{}", if Capabilities::of(self.arch).wgmma { "a" } else { "" })
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let arch = text.strip_prefix("sm_").and_then(|digits| digits.parse().ok());
        Self::new(arch.ok_or_else(|| {
            Error::Unavailable(format!("{text:?} is no architecture, such as sm_90"))
        })?)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sm_{}", self.arch)
    }
}
