//! Whether this machine's driver and cards can be used, found without making a context.

use std::env;

use cudarc::{
    driver::{
        CudaContext, DriverError, result,
        sys::{self, CUdevice_attribute::*, CUresult::*},
    },
    nvrtc,
};

use crate::{Error, Target};

/// CUDA 12.2, as driver 535 writes it.
const OLDEST_CUDA: i32 = 12_020;

/// Whether the machine has a card. An error says why its first card cannot be used.
pub fn has_card() -> Result<bool, Error> {
    Ok(visible_cards()? > 0 && architecture(0).map(|_| true)?)
}

/// What to compile for, on the visible card of this number.
pub(crate) fn target(card: usize) -> Result<Target, Error> {
    match visible_cards()? {
        0 => unavailable("no NVIDIA driver with a visible card was found"),
        count if card >= count => {
            unavailable(format!("there is no card {card}: {count} are visible"))
        }
        _ => narrowed(architecture(card)?),
    }
}

fn visible_cards() -> Result<usize, Error> {
    // SAFETY: this only tries to open the library, without which every other call panics.
    if !unsafe { sys::is_culib_present() } {
        return Ok(0);
    }
    let code = match CudaContext::device_count() {
        Ok(count) => return Ok(count as usize),
        Err(DriverError(CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY)) => return Ok(0),
        Err(DriverError(code)) => code,
    };
    let remedy = match code {
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH | CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "libcuda.so does not match the kernel's module; reboot if the driver was upgraded, and \
             take CUDA's `compat` folder off the library path"
        }
        CUDA_ERROR_SYSTEM_NOT_READY => "start NVIDIA's Fabric Manager",
        _ => "check that `nvidia-smi` works here, and that this user can open /dev/nvidia-uvm",
    };
    unavailable(format!("the NVIDIA driver did not start ({code:?}): {remedy}"))
}

fn architecture(card: usize) -> Result<Target, Error> {
    let device = result::device::get(card as i32)?;
    // SAFETY: the driver has just given out the device.
    let read = |attribute| unsafe { result::device::get_attribute(device, attribute) };
    let arch = 10 * read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    // The card's age is checked first, since no newer driver would help.
    let target = Target::new(arch as u32)?;
    let version = cuda_version()?;
    if version < OLDEST_CUDA {
        return unavailable(format!(
            "the NVIDIA driver is for CUDA {}.{}, but 12.2 is needed; install driver 535 or newer",
            version / 1000,
            version % 1000 / 10
        ));
    }
    // SAFETY: this only tries to open the library.
    if version < 13_000 && unsafe { nvrtc::sys::is_culib_present() } {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: NVRTC only writes the numbers.
        unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
        check_library("NVRTC", major)?;
    }
    let multiprocessors = read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
    Ok(Target { multiprocessors, ..target })
}

fn cuda_version() -> Result<i32, Error> {
    let mut version = 0;
    // SAFETY: the driver only writes the number.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

/// A driver runs what any library of its own major version of CUDA makes, or of an older one.
pub(crate) fn check_library(name: &str, major: i32) -> Result<(), Error> {
    let own = cuda_version()? / 1000;
    if major <= own {
        return Ok(());
    }
    unavailable(format!(
        "the NVIDIA driver is for CUDA {own}, but the library path has {name} {major}; install driver \
         580 or newer, or put CUDA {own}'s libraries in its place"
    ))
}

/// Applies `RECOGEM_KERNELS`, which lets one card test the kernels and limits of another.
fn narrowed(card: Target) -> Result<Target, Error> {
    let Some(value) = env::var_os("RECOGEM_KERNELS") else { return Ok(card) };
    match &*value.to_string_lossy() {
        "portable" => Ok(card.portable()),
        other => other.parse().map(|other| card.imitating(other)).or_else(|_| {
            unavailable(format!(
                "RECOGEM_KERNELS is {value:?}; set it to \"portable\" or to an architecture from \
                 sm_80 on, or unset it"
            ))
        }),
    }
}

fn unavailable<T>(why: impl Into<String>) -> Result<T, Error> {
    Err(Error::Unavailable(why.into()))
}
