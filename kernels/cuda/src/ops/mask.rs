//! A filter's way to the card. Only its bits cross, which halves the bytes, and the card counts them.

use crate::{
    Call, Ptr,
    call::{args, kernel},
};

/// The words of bits that share one count.
const RUN: usize = 128;

/// The size of a mask, in entries of [`super::Filter::mask`].
#[derive(Debug, Clone, Copy)]
pub struct PackedMask(pub usize);

impl PackedMask {
    /// The words of the packed form.
    pub fn words(self) -> usize {
        (self.0.div_ceil(RUN) * (RUN + 1)).next_multiple_of(RUN)
    }

    /// `before` has, for each word of `bits`, the number of bits that are set before it.
    pub fn pack(self, bits: &[u32], before: &[u32], packed: &mut [u32]) {
        let (words, counts) = packed.split_at_mut(self.0.next_multiple_of(RUN));
        words[..bits.len()].copy_from_slice(bits);
        counts.iter_mut().zip(before.iter().step_by(RUN)).for_each(|(to, count)| *to = *count);
    }

    /// `packed` may be pinned host memory.
    pub fn unpack(self, packed: Ptr, out: Ptr) -> Call {
        let counts = packed.offset(4 * self.0.next_multiple_of(RUN));
        kernel!("mask").spread(self.0.div_ceil(4), args![out, packed, counts, self.0])
    }
}
