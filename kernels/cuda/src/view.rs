//! Views of device memory. They own nothing.

/// Rounds a width up to whole 16-byte vectors of bf16.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(8)
}

/// The bytes from one row to the next. A tile whose rows straddle cache lines loads more slowly.
fn in_lines(bytes: usize) -> usize {
    if bytes <= 128 { bytes } else { bytes.next_multiple_of(128) }
}

/// The size of L2 on an H100, which cache hints are chosen for.
pub(crate) const L2_BYTES: usize = 50 << 20;

/// A device address.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Ptr(pub u64);

impl Ptr {
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// Rows of bf16. Columns from `width` up to [`padded`] are zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Matrix {
    pub ptr: Ptr,
    pub rows: usize,
    pub width: usize,
    /// In elements; a multiple of eight.
    pub stride: usize,
}

impl Matrix {
    pub fn new(ptr: Ptr, rows: usize, width: usize) -> Self {
        Self { ptr, rows, width, stride: Self::stride(width) }
    }

    pub fn stride(width: usize) -> usize {
        in_lines(2 * padded(width)) / 2
    }

    pub fn bytes(rows: usize, width: usize) -> usize {
        2 * rows * Self::stride(width)
    }

    /// Whether some columns of rows that are `whole` wide start on a vector, and have only zeros in
    /// their padding.
    pub fn can_slice(whole: usize, start: usize, width: usize) -> bool {
        start.is_multiple_of(8) && (width.is_multiple_of(8) || start + width == whole)
    }

    /// Only if [`Matrix::can_slice`], or for a lookup's table.
    pub fn columns(self, start: usize, width: usize) -> Self {
        Self { ptr: self.ptr.offset(2 * start), width, ..self }
    }
}

/// Rows of FP8 (e4m3), then their scales. For any GEMM but the wgmma one, columns from `width`
/// up to a multiple of 16 must be zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Quantized {
    pub ptr: Ptr,
    pub rows: usize,
    pub width: usize,
    /// The columns of a row that share a scale: a multiple of 32. Zero in a weight, which has one
    /// scale for all, stored as its largest magnitude.
    pub span: usize,
}

impl Quantized {
    /// The largest value of e4m3.
    pub const MAX: f32 = 448.0;

    /// The span that gives each row one scale.
    pub fn whole(width: usize) -> usize {
        width.next_multiple_of(32)
    }

    pub fn stride(&self) -> usize {
        in_lines(Self::whole(self.width))
    }

    /// `[spans, rows]` of f32.
    pub fn scales(&self) -> Ptr {
        self.ptr.offset(self.rows * self.stride())
    }

    pub fn bytes(rows: usize, width: usize, span: usize) -> usize {
        rows * in_lines(Self::whole(width))
            + 4 * if span == 0 { 1 } else { rows * width.div_ceil(span) }
    }
}

/// A matrix in either precision.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operand {
    Bf16(Matrix),
    Fp8(Quantized),
}

impl Operand {
    pub fn rows(&self) -> usize {
        match self {
            Operand::Bf16(matrix) => matrix.rows,
            Operand::Fp8(quantized) => quantized.rows,
        }
    }

    pub fn width(&self) -> usize {
        match self {
            Operand::Bf16(matrix) => matrix.width,
            Operand::Fp8(quantized) => quantized.width,
        }
    }

    pub(crate) fn ptr(&self) -> Ptr {
        match self {
            Operand::Bf16(matrix) => matrix.ptr,
            Operand::Fp8(quantized) => quantized.ptr,
        }
    }

    /// In elements.
    pub(crate) fn stride(&self) -> usize {
        match self {
            Operand::Bf16(matrix) => matrix.stride,
            Operand::Fp8(quantized) => quantized.stride(),
        }
    }

    /// Its width with the zeros that pad a row to whole 16-byte vectors.
    pub(crate) fn padded_width(&self) -> usize {
        self.width().next_multiple_of(if self.bf16().is_some() { 8 } else { 16 })
    }

    /// The same with other rows. That moves the scales, so they must not be read.
    pub(crate) fn with_rows(self, rows: usize) -> Self {
        match self {
            Operand::Bf16(matrix) => Operand::Bf16(Matrix { rows, ..matrix }),
            Operand::Fp8(quantized) => Operand::Fp8(Quantized { rows, ..quantized }),
        }
    }

    /// Its size without padding and scales.
    pub(crate) fn bytes(&self) -> usize {
        (self.rows() * self.width()) << u8::from(self.bf16().is_some())
    }

    /// Whether it is large enough to push other values out of L2.
    pub(crate) fn crowds_l2(&self) -> bool {
        self.bytes() > L2_BYTES / 6
    }

    pub fn bf16(&self) -> Option<Matrix> {
        match self {
            Operand::Bf16(matrix) => Some(*matrix),
            Operand::Fp8(_) => None,
        }
    }

    pub fn fp8(&self) -> Option<Quantized> {
        match self {
            Operand::Bf16(_) => None,
            Operand::Fp8(quantized) => Some(*quantized),
        }
    }
}

/// `[parts, rows]` of f32 that add up to each row's sum of squares.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Squares {
    pub ptr: Ptr,
    pub parts: usize,
    /// Whether as many parts follow that add up to each row's sum. A norm that is given those is a
    /// LayerNorm.
    pub sums: bool,
}

impl Squares {
    pub fn bytes(rows: usize, parts: usize, sums: bool) -> usize {
        (4 * rows * parts) << u8::from(sums)
    }
}
