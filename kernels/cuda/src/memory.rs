//! Memory that is owned.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use cudarc::driver::{CudaSlice, DevicePtr, PinnedHostSlice};

use crate::{Error, Gpu, Ptr, Stream};

/// Device memory. It is freed in the order of the stream that made it, which stalls no other, so
/// other streams must have finished with it by then.
pub struct Buffer {
    pub ptr: Ptr,
    bytes: CudaSlice<u8>,
    /// Dropped after `bytes`, so that the last buffer is free before the card's pool is trimmed.
    _gpu: Arc<Gpu>,
}

impl Buffer {
    pub fn zeros(stream: &Stream, bytes: usize) -> Result<Self, Error> {
        Ok(Self::new(stream, stream.raw.alloc_zeros(bytes.max(1))?))
    }

    pub fn holding<T: bytemuck::NoUninit>(stream: &Stream, values: &[T]) -> Result<Self, Error> {
        match bytemuck::cast_slice::<T, u8>(values) {
            [] => Self::zeros(stream, 0),
            bytes => Ok(Self::new(stream, stream.raw.clone_htod(bytes)?)),
        }
    }

    fn new(stream: &Stream, bytes: CudaSlice<u8>) -> Self {
        let ptr = Ptr(bytes.device_ptr(&stream.raw).0);
        Self { ptr, bytes, _gpu: stream.gpu.clone() }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

/// Words of host memory that the card copies without the driver's help.
pub struct Pinned {
    words: *mut u32,
    owner: PinnedHostSlice<u32>,
}

// SAFETY: the pointer is into `owner`, which is `Send`.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn zeros(gpu: &Gpu, words: usize) -> Result<Self, Error> {
        // SAFETY: it is filled before any read. No flags: write-combined memory is slow to read.
        let mut owner = unsafe { gpu.context.alloc_pinned_with_flags::<u32>(words, 0)? };
        let start = owner.as_mut_ptr()?;
        // SAFETY: that many words were allocated.
        unsafe { start.write_bytes(0, words) };
        Ok(Self { words: start, owner })
    }

    /// Where kernels find the words. Under unified addressing that is where the host does.
    pub fn ptr(&self) -> Ptr {
        Ptr(self.words as u64)
    }
}

impl Deref for Pinned {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        // SAFETY: `owner` keeps the words alive, and whoever starts a copy waits for it.
        unsafe { std::slice::from_raw_parts(self.words, self.owner.len()) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u32] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.words, self.owner.len()) }
    }
}
