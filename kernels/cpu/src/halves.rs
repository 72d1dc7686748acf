//! Weights that bf16 holds exactly, in half the memory. A vector stands for two: the first in the low
//! halves of its lanes, and the second in the high halves.

use pulp::Simd;

use crate::simd::with_simd;

const HIGH: u32 = 0xffff_0000;

/// `floats` is pairs of whole vectors. `None` if any of them would lose a bit.
pub(crate) fn narrow(floats: &[f32], out: &mut [f32]) -> Option<()> {
    #[inline(always)]
    fn all<S: Simd>(_: S, floats: &[f32], out: &mut [f32]) -> u32 {
        let (lanes, mut bits) = (S::F32_LANES, 0);
        for (pair, out) in floats.chunks_exact(2 * lanes).zip(out.chunks_exact_mut(lanes)) {
            for (lane, out) in out.iter_mut().enumerate() {
                let (low, high) = (pair[lane].to_bits(), pair[lanes + lane].to_bits());
                *out = f32::from_bits(low >> 16 | high);
                bits |= low | high;
            }
        }
        bits
    }
    (with_simd!(|simd| all(simd, floats, out)) & !HIGH == 0).then_some(())
}

pub(crate) fn widen(halves: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn all<S: Simd>(simd: S, halves: &[f32], out: &mut [f32]) {
        let pairs = S::as_mut_simd_f32s(out).0.as_chunks_mut().0;
        for (pair, &both) in pairs.iter_mut().zip(S::as_simd_f32s(halves).0) {
            *pair = split(simd, both);
        }
    }
    with_simd!(|simd| all(simd, halves, out));
}

#[inline(always)]
pub(crate) fn split<S: Simd>(simd: S, both: S::f32s) -> [S::f32s; 2] {
    let bits = simd.transmute_u32s_f32s(both);
    let low = simd.wrapping_dyn_shl_u32s(bits, simd.splat_u32s(16));
    let high = simd.and_u32s(bits, simd.splat_u32s(HIGH));
    [simd.transmute_f32s_u32s(low), simd.transmute_f32s_u32s(high)]
}
