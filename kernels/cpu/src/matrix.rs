//! Row-major views whose rows may lie further apart than they are long.

#![allow(unsafe_code)]

use std::{marker::PhantomData, ops::Range};

/// The floats from a view's first to its last.
fn extent(rows: usize, cols: usize, stride: usize) -> usize {
    let before_last = rows.saturating_sub(1).checked_mul(stride);
    let all = before_last.and_then(|n| n.checked_add(cols)).expect("a matrix fits in memory");
    if rows == 0 || cols == 0 { 0 } else { all }
}

#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    data: &'a [f32],
    rows: usize,
    cols: usize,
    stride: usize,
}

impl<'a> Matrix<'a> {
    /// All of `data`, as rows of `cols` with no gaps.
    pub fn new(data: &'a [f32], cols: usize) -> Self {
        assert!(data.len().is_multiple_of(cols));
        Self::strided(data, data.len() / cols, cols, cols)
    }

    /// Row r starts at `data[r * stride]`. A stride of zero repeats one row.
    pub fn strided(data: &'a [f32], rows: usize, cols: usize, stride: usize) -> Self {
        // A view of no columns holds no floats, so all its rows start at 0.
        let stride = if cols == 0 { 0 } else { stride };
        Self { data: &data[..extent(rows, cols, stride)], rows, cols, stride }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    #[inline]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.data[row * self.stride..][..self.cols]
    }

    #[inline]
    pub fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let data = self.data.get(rows.start * self.stride + cols.start..).unwrap_or_default();
        Self::strided(data, rows.len(), cols.len(), self.stride)
    }

    pub fn row_range(&self, rows: Range<usize>) -> Self {
        self.block(rows, 0..self.cols)
    }

    pub(crate) fn raw(&self) -> (*const f32, usize) {
        (self.data.as_ptr(), self.stride)
    }
}

/// Holds a pointer, not a slice, so that two threads can own different columns of the same rows.
///
/// Invariant: for `'a`, each of the `rows` runs of `cols` floats is valid and this view's alone.
#[derive(Debug)]
pub struct MatrixMut<'a> {
    data: *mut f32,
    rows: usize,
    cols: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the view is an exclusive borrow of floats, as `&mut [f32]` is.
unsafe impl Send for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    /// All of `data`, as rows of `cols` with no gaps.
    pub fn new(data: &'a mut [f32], cols: usize) -> Self {
        assert!(data.len().is_multiple_of(cols));
        Self::strided(data, data.len() / cols, cols, cols)
    }

    /// Row r starts at `data[r * stride]`.
    pub fn strided(data: &'a mut [f32], rows: usize, cols: usize, stride: usize) -> Self {
        assert!(cols <= stride && extent(rows, cols, stride) <= data.len());
        Self { data: data.as_mut_ptr(), rows, cols, stride, borrow: PhantomData }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        let start = self.data.wrapping_add(row * self.stride);
        // SAFETY: the row is one of this view's, and `self` stays borrowed while the slice lives.
        unsafe { std::slice::from_raw_parts_mut(start, self.cols) }
    }

    #[inline]
    pub fn block(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatrixMut<'_> {
        self.alias(rows, cols)
    }

    pub fn row_range(&mut self, rows: Range<usize>) -> MatrixMut<'_> {
        self.alias(rows, 0..self.cols)
    }

    pub(crate) fn split_rows(self, at: usize) -> (Self, Self) {
        (self.alias(0..at, 0..self.cols), self.alias(at..self.rows, 0..self.cols))
    }

    pub(crate) fn split_cols(self, at: usize) -> (Self, Self) {
        (self.alias(0..self.rows, 0..at), self.alias(0..self.rows, at..self.cols))
    }

    pub(crate) fn raw(&mut self) -> (*mut f32, usize) {
        (self.data, self.stride)
    }

    /// Callers uphold the invariant: they borrow or consume `self`, and make disjoint blocks.
    #[inline]
    fn alias(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let data = self.data.wrapping_add(rows.start * self.stride + cols.start);
        Self { data, rows: rows.len(), cols: cols.len(), ..*self }
    }
}
