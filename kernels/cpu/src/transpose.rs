//! Rows to columns, for weights at staging and for keys once per request.

use crate::{Matrix, MatrixMut, buffer::LINE};

const SIDE: usize = 4;
type Square = [[f32; SIDE]; SIDE];

/// A good stride for rows of `cols`: whole cache lines, and an odd number of them, so that a
/// column's lines spread over all of the cache's sets.
pub fn transposed_stride(cols: usize) -> usize {
    (cols.div_ceil(LINE) | 1) * LINE
}

pub fn transpose(x: Matrix, mut out: MatrixMut) {
    assert!(out.rows() == x.cols() && out.cols() == x.rows());
    let (rows, cols) = (x.rows() / LINE * LINE, x.cols() / SIDE * SIDE);
    // A band of rows is as high as a line is long, so that `out` is written in whole lines.
    for first in (0..rows).step_by(LINE) {
        let band: [_; LINE] = std::array::from_fn(|i| x.row(first + i).as_chunks::<SIDE>().0);
        for col in (0..cols).step_by(SIDE) {
            let squares: [Square; LINE / SIDE] = std::array::from_fn(|i| {
                flip(std::array::from_fn(|j| band[i * SIDE + j][col / SIDE]))
            });
            for i in 0..SIDE {
                let line = &mut out.row(col + i)[first..first + LINE];
                line.copy_from_slice(squares.map(|square| square[i]).as_flattened());
            }
        }
    }
    // What lies below the last band or right of the last square.
    for row in 0..x.rows() {
        for col in if row < rows { cols } else { 0 }..x.cols() {
            out.row(col)[row] = x.row(row)[col];
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
#[allow(unsafe_code)]
fn flip(square: Square) -> Square {
    use std::arch::x86_64::{__m128, _MM_TRANSPOSE4_PS};
    let [mut a, mut b, mut c, mut d]: [__m128; SIDE] = pulp::bytemuck::cast(square);
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    pulp::bytemuck::cast([a, b, c, d])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn flip(square: Square) -> Square {
    std::array::from_fn(|i| square.map(|row| row[i]))
}
