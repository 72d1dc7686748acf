//! Operators that pick a row's columns, or combine runs of them.

use super::Reduction;
use crate::{
    Call, Matrix, Ptr,
    call::{args, kernel, row_count},
    padded,
};

/// `columns` has a `u32` for each column of `out` and of its padding: a column of `input`, or
/// `u32::MAX` for zeros.
pub fn pick(input: Matrix, columns: Ptr, out: Matrix) -> Call {
    let vecs = out.width.div_ceil(8);
    kernel!("pick", VECS = vecs)
        .spread(out.rows * vecs, args![out, input, columns, row_count(out.rows)])
}

/// Each column of `out` stands for a run of consecutive columns of `input`.
pub fn reduce(input: Matrix, kind: Reduction, out: Matrix) -> Call {
    let run = input.width / out.width;
    let lanes = run.div_ceil(8).next_power_of_two().min(32);
    kernel!("reduce", RUN = run, WIDTH = out.width, LANES = lanes, MAXIMUM = kind == Reduction::Max)
        .spread(out.rows * padded(out.width) * lanes, args![out, input, row_count(out.rows)])
}
