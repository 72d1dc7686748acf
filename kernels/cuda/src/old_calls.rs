//! Two calls of the driver by their older names. cudarc uses newer ones, which driver 535 lacks.

use std::{ptr, sync::Arc};

use cudarc::driver::{
    CudaContext, CudaEvent, DriverError, result,
    sys::{self, CUcontext, CUdevice, CUevent, CUresult},
};

/// # Safety
/// `F` is that function's type.
unsafe fn function<F: Copy>(name: &str) -> F {
    // SAFETY: the caller's promise. The library stays loaded.
    *unsafe { sys::culib().get::<F>(name) }.expect("every driver for CUDA 12 and 13 has it")
}

/// Waits for `end`, which was recorded after `start` on one stream of the current context.
pub fn elapsed_ms(start: &CudaEvent, end: &CudaEvent) -> Result<f32, DriverError> {
    type Elapsed = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;
    end.synchronize()?;
    let mut ms = 0.0;
    // SAFETY: the events are alive, and the driver only writes the number.
    unsafe { function::<Elapsed>("cuEventElapsedTime")(&mut ms, start.cu_event(), end.cu_event()) }
        .result()?;
    Ok(ms)
}

/// A context other than the card's primary one.
pub fn own_context(card: usize) -> Result<Arc<CudaContext>, DriverError> {
    type Create = unsafe extern "C" fn(*mut CUcontext, u32, CUdevice) -> CUresult;
    let (device, mut context) = (result::device::get(card as i32)?, ptr::null_mut());
    // SAFETY: the new context is for that device, and has no other owner.
    unsafe {
        function::<Create>("cuCtxCreate_v2")(&mut context, 0, device).result()?;
        CudaContext::from_raw_context(card, device, context)
    }
}
