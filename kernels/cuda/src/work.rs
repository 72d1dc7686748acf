//! The FLOPs and bytes that a call needs at least, which give its time a floor.

use crate::{BlasGemm, Call, Matrix, Operand, ops::Groups};

/// It is zero for a call that an ideal engine would fuse into its neighbours.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Work {
    /// Of matrix multiplications.
    pub flops: f64,
    /// Whether those are in FP8.
    pub fp8: bool,
    /// Each operand read once, and each result written once.
    pub bytes: f64,
}

impl Work {
    pub(crate) fn moving(operands: impl IntoIterator<Item = Operand>) -> Self {
        Self { bytes: operands.into_iter().map(|o| o.bytes() as f64).sum(), ..Self::default() }
    }

    /// `a · wᵀ`, which also reads or writes `others`. Rows that only pad tiles do not count.
    pub(crate) fn gemm(
        a: Operand,
        w: Operand,
        groups: Option<Groups>,
        others: impl IntoIterator<Item = Operand>,
    ) -> Self {
        let (rows, experts) = groups.map_or((a.rows(), 1), |of| (of.choices(), of.experts));
        let used = |all: usize| if groups.is_some() { all.min(rows) } else { all };
        let moved = |of: Operand| (of.bytes() / of.rows() * used(of.rows())) as f64;
        // The share of the experts that some row chooses, if rows choose at random.
        let chosen = 1.0 - (1.0 - 1.0 / experts as f64).powf(rows as f64);
        Self {
            flops: 2.0 * rows as f64 * (w.rows() / experts * a.width()) as f64,
            fp8: a.fp8().is_some(),
            bytes: others.into_iter().chain([a]).map(moved).sum::<f64>()
                + chosen * w.bytes() as f64,
        }
    }

    /// Each query attends to `keys` positions, of `stored` bf16 values in all.
    pub(crate) fn attention(queries: Matrix, keys: usize, stored: usize, out: Operand) -> Self {
        Self {
            flops: 4.0 * (queries.rows * queries.width) as f64 * keys as f64,
            fp8: false,
            bytes: Self::moving([Operand::Bf16(queries), out]).bytes + 2.0 * stored as f64,
        }
    }
}

impl Call {
    pub fn work(&self) -> Work {
        match *self {
            Call::Kernel(ref launch) => launch.work,
            Call::Sequence(ref calls) | Call::Choice(ref calls) => calls[0].work(),
            Call::Blas(BlasGemm { a, w, residual, out, .. }) => {
                let others = residual.into_iter().chain([out]).map(Operand::Bf16);
                Work::gemm(a, w, None, others)
            }
        }
    }

    pub(crate) fn doing(mut self, work: Work) -> Self {
        if let Call::Kernel(launch) = &mut self {
            launch.work = work;
        }
        self
    }
}
