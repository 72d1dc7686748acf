//! The way of a batch's new masks to the card.
//!
//! Threads pack them into pinned memory, and the card reads each as soon as it is there. The driver
//! would copy from pageable memory on one thread, which takes several times as long.
#![allow(unsafe_code, reason = "masks go to raw device addresses")]

use std::sync::LazyLock;

use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};
use recogem_contract::Mask;

use crate::kernels::{Error, Gpu, Pinned, Ptr, Stream, ops::PackedMask};

/// The most pinned memory, unless one mask needs more.
const MOST_WORDS: usize = 16 << 20;
/// Fewer words are packed before threads would wake.
const THREADED_WORDS: usize = 1 << 19;

/// Not the shared pool, in which a batch would queue behind a new version's staging.
static THREADS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let pool = ThreadPoolBuilder::new().num_threads(rayon::current_num_threads().min(16));
    pool.thread_name(|i| format!("masks-{i}")).build().ok()
});

pub struct MaskUpload(Pinned);

impl MaskUpload {
    /// The size for a batch of such masks. It is rounded, so that most new catalogs fit the last one's.
    pub fn words_for(mask: PackedMask, batch: usize) -> usize {
        (batch * mask.words()).min(MOST_WORDS).max(mask.words()).next_power_of_two()
    }

    pub fn new(gpu: &Gpu, words: usize) -> Result<Self, Error> {
        Pinned::zeros(gpu, words).map(Self)
    }

    pub fn words(&self) -> usize {
        self.0.len()
    }

    /// Enqueues each mask's upload to its address.
    ///
    /// # Safety
    /// The masks are of one size, for which this and each address have room. The stream has been
    /// waited for since the last call.
    pub unsafe fn send(&mut self, stream: &Stream, masks: &[(&Mask, Ptr)]) -> Result<(), Error> {
        let Some(packed) = masks.first().map(|(mask, _)| PackedMask(mask.bits().len())) else {
            return Ok(());
        };
        let (words, first) = (packed.words(), self.0.ptr());
        let send = |(nth, (&(mask, to), pinned)): (usize, (&(&Mask, Ptr), &mut [u32]))| {
            packed.pack(mask.bits(), mask.counts(), pinned);
            // SAFETY: the pinned words stay as they are until the stream has been waited for.
            unsafe { stream.enqueue(&[packed.unpack(first.offset(4 * nth * words), to)]) }
        };
        for (round, masks) in masks.chunks(self.words() / words).enumerate() {
            if round > 0 {
                stream.wait()?;
            }
            let (pinned, many) = (&mut self.0[..], masks.len() * words > THREADED_WORDS.max(words));
            match many.then(|| THREADS.as_ref()).flatten() {
                Some(threads) => threads.install(|| {
                    let each = masks.par_iter().zip(pinned.par_chunks_mut(words)).enumerate();
                    each.with_max_len(1).try_for_each(send)
                }),
                None => masks.iter().zip(pinned.chunks_mut(words)).enumerate().try_for_each(send),
            }?;
        }
        Ok(())
    }
}
