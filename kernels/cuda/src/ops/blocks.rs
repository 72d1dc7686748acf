//! Copies between a batch's contexts and the context cache, whose memory is slots of one size. A slot
//! holds the same few rows of several values.

use bytemuck::{Pod, Zeroable};

use crate::{
    Call, Ptr,
    call::{args, kernel},
};

/// The unit of sizes on the card.
const VECTOR: usize = 16;

/// A matrix of bf16, some of whose rows a slot holds.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct KeptValue {
    rows: u64,
    stride: u32,
    start: u32,
}

impl KeptValue {
    /// Its rows lie from byte `start` of a slot on.
    pub fn new(rows: Ptr, row_bytes: usize, start: usize) -> Self {
        Self { rows: rows.0, stride: (row_bytes / VECTOR) as u32, start: (start / VECTOR) as u32 }
    }
}

/// The first `rows` of a slot, and where they start in each value.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct BlockCopy {
    pub slot: u32,
    pub row: u32,
    pub rows: u32,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct CopyBlocks {
    pub slots: Ptr,
    pub slot_bytes: usize,
    /// So many [`KeptValue`]s.
    pub values: (Ptr, usize),
    /// So many [`BlockCopy`]s. They may be in pinned host memory.
    pub copies: (Ptr, usize),
    /// If given, rows go into the slots, and this word is set if one holds a number that is not
    /// finite. Otherwise they come out.
    pub overflowed: Option<Ptr>,
}

impl CopyBlocks {
    pub fn call(self) -> Call {
        let Self { slots, slot_bytes, values, copies, overflowed } = self;
        let args = args![slots, (slot_bytes / VECTOR) as u64, values.0, copies.0, overflowed];
        kernel!("blocks")
            .expecting([
                ("sizeof(KeptValue)", size_of::<KeptValue>()),
                ("sizeof(BlockCopy)", size_of::<BlockCopy>()),
            ])
            .launch([copies.1, values.1, 1], 256, args)
    }
}
