//! Tensor maps: how Hopper's copy engine cuts a matrix into swizzled tiles 128 bytes wide.

use std::mem::MaybeUninit;

use cudarc::driver::sys::{self, CUtensorMap};

use crate::{
    Error, Matrix, Operand,
    layout::{Kind, Layout},
};

/// Whatever lies outside the matrix reads as zeros.
#[derive(Debug, Clone)]
pub(crate) struct TileMap {
    address: u64,
    element: usize,
    /// Innermost first. Every dimension after the first steps by one row.
    sizes: Vec<u64>,
    row_bytes: u64,
    tile_rows: usize,
}

impl TileMap {
    pub const LAYOUT: Layout = Layout {
        size: size_of::<CUtensorMap>(),
        align: align_of::<CUtensorMap>(),
        kind: Kind::Opaque,
    };

    pub fn new(matrix: Operand, tile_rows: usize) -> Self {
        let element = if matrix.bf16().is_some() { 2 } else { 1 };
        let sizes = vec![matrix.width() as u64, matrix.rows() as u64];
        let row_bytes = (element * matrix.stride()) as u64;
        Self { address: matrix.ptr().0, element, sizes, row_bytes, tile_rows }
    }

    /// For runs of up to `max_len` rows that lie back to back. Row r of the run of `len` rows that
    /// ends before row `end` is at `(max_len - len + r, end)`, so rows past its end are outside.
    ///
    /// The map starts `max_len` rows before the matrix. Those rows never reach a tile, but must be
    /// mapped memory: a load faults if its map's start is not.
    pub fn ragged(matrix: Matrix, max_len: usize, tile_rows: usize) -> Self {
        let map = Self::new(Operand::Bf16(matrix), tile_rows);
        let address = map.address.checked_sub(max_len as u64 * map.row_bytes);
        Self {
            address: address.expect("a context's length of rows lies before the keys and values"),
            sizes: vec![matrix.width as u64, max_len as u64, matrix.rows as u64 + 1],
            ..map
        }
    }

    pub fn encode(&self) -> Result<CUtensorMap, Error> {
        let mut map = MaybeUninit::uninit();
        let kind = match self.element {
            1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        };
        // SAFETY: the arrays are as long as the rank, and the driver fills `map` when it succeeds.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                map.as_mut_ptr(),
                kind,
                self.sizes.len() as u32,
                self.address as *mut _,
                self.sizes.as_ptr(),
                [self.row_bytes; 2].as_ptr(),
                [(128 / self.element) as u32, self.tile_rows as u32, 1].as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
            .result()?;
            Ok(map.assume_init())
        }
    }
}
