//! `x · Wᵀ + bias + residual`, with W laid out once in the order that the product reads it.

use std::ops::Range;

use rayon::prelude::*;

use crate::{
    Matrix, MatrixMut,
    buffer::Aligned,
    gemm::{Next, Onto, TILE_ROWS, gemm, tile_cols},
    simd::{add_scaled, with_simd},
    threads::{Axis, runs, share},
    transpose,
};

/// A block of `x` this high and deep stays in the L2 cache while every panel passes it.
pub(crate) const BLOCK_ROWS: usize = 24 * TILE_ROWS;
const BLOCK_DEPTH: usize = 512;
/// With fewer rows, reading the weights takes longer than multiplying by them.
const MEMORY_BOUND_ROWS: usize = 8;
/// The fewest weights that one thread packs.
const PACKED_ALONE: usize = 1 << 18;

/// A weight matrix as panels, each `[inputs, panel]`: the transpose of `panel` consecutive outputs.
#[derive(Debug)]
pub struct Packed {
    panels: Aligned,
    panel: usize,
    outputs: usize,
    inputs: usize,
}

impl Packed {
    /// `weight` is `[outputs, inputs]`.
    pub fn new(weight: Matrix) -> Self {
        let read = |row, out: &mut [f32]| out.copy_from_slice(weight.row(row));
        Self::from_rows(weight.rows(), weight.cols(), &read)
    }

    /// `read` fills in the weights of one output.
    pub fn from_rows(
        outputs: usize,
        inputs: usize,
        read: &(dyn Fn(usize, &mut [f32]) + Sync),
    ) -> Self {
        let panel = tile_cols();
        let mut panels = Aligned::zeroed(outputs.div_ceil(panel) * panel * inputs);
        let each = panels.get_mut().par_chunks_mut(panel * inputs).enumerate();
        let scratch = || vec![0.0; panel * inputs];
        each.with_min_len(PACKED_ALONE.div_ceil(panel * inputs)).for_each_init(
            scratch,
            |rows, (index, out)| {
                let first = index * panel;
                let rows = &mut rows[..panel.min(outputs - first) * inputs];
                rows.chunks_mut(inputs).zip(first..).for_each(|(row, output)| read(output, row));
                let rows = Matrix::new(rows, inputs);
                transpose(rows, MatrixMut::strided(out, inputs, rows.rows(), panel));
            },
        );
        Self { panels, panel, outputs, inputs }
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// Of a product with this many rows, in multiply-adds.
    pub(crate) fn cost(&self, rows: usize) -> usize {
        rows.max(MEMORY_BOUND_ROWS) * self.inputs * self.outputs
    }

    pub(crate) fn panel_width(&self) -> usize {
        self.panel
    }

    /// The panel that starts at `output`.
    pub(crate) fn panel(&self, output: usize) -> &[f32] {
        self.piece(output, &(0..self.inputs))
    }

    /// The weights of the panel that starts at `output`, for some of the inputs.
    fn piece(&self, output: usize, inputs: &Range<usize>) -> &[f32] {
        let start = output * self.inputs + inputs.start * self.panel;
        self.panels.get().get(start..start + inputs.len() * self.panel).unwrap_or_default()
    }

    /// Computes `outputs`, which start a panel, on this thread.
    pub(crate) fn multiply(
        &self,
        x: Matrix,
        outputs: Range<usize>,
        onto: Option<Matrix>,
        mut out: MatrixMut,
    ) {
        for rows in runs(x.rows(), BLOCK_ROWS, TILE_ROWS) {
            for depth in runs(self.inputs, BLOCK_DEPTH, 1) {
                let a = x.block(rows.clone(), depth.clone());
                for first in outputs.clone().step_by(self.panel) {
                    let cols = first..outputs.end.min(first + self.panel);
                    let piece = self.piece(first, &depth);
                    let b = Matrix::strided(piece, depth.len(), cols.len(), self.panel);
                    let onto = match onto {
                        _ if depth.start > 0 => Onto::Out,
                        Some(onto) => Onto::Matrix(onto.block(rows.clone(), cols.clone())),
                        None => Onto::Zero,
                    };
                    let own = cols.start - outputs.start..cols.end - outputs.start;
                    let next = Next::Floats(self.piece(first + self.panel, &depth));
                    gemm(a, b, onto, out.block(rows.clone(), own), next);
                }
            }
        }
    }
}

pub fn linear(
    x: Matrix,
    weight: &Packed,
    bias: Option<&[f32]>,
    residual: Option<Matrix>,
    out: MatrixMut,
) {
    let (rows, outputs, inputs) = (x.rows(), weight.outputs, weight.inputs);
    assert!(x.cols() == inputs && out.rows() == rows && out.cols() == outputs);
    let onto = residual.or(bias.map(|bias| Matrix::strided(bias, rows, outputs, 0)));
    let part = |rows: Range<usize>, cols: Range<usize>, mut out: MatrixMut| {
        let onto = onto.map(|onto| onto.row_range(rows.clone()));
        weight.multiply(
            x.row_range(rows.clone()),
            cols.clone(),
            onto,
            out.row_range(0..rows.len()),
        );
        if let (Some(bias), Some(_)) = (bias, residual) {
            for row in 0..rows.len() {
                with_simd!(|simd| add_scaled(simd, out.row(row), 1.0, &bias[cols.clone()]));
            }
        }
    };
    let cost = weight.cost(rows);
    if shares_rows(rows) {
        share(out, Axis::Rows, TILE_ROWS, cost, |rows, out| part(rows, 0..outputs, out));
    } else {
        share(out, Axis::Cols, weight.panel, cost, |cols, out| part(0..rows, cols, out));
    }
}

/// Whether there are rows enough for each thread to read all the weights. Threads that share rows
/// keep their activations in their own caches; threads that share columns read each weight once.
pub(crate) fn shares_rows(rows: usize) -> bool {
    rows >= 3 * MEMORY_BOUND_ROWS * rayon::current_num_threads()
}
