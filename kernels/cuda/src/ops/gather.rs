use crate::{
    Call, Matrix, Ptr,
    call::{Arg, args, kernel, row_count},
    layout::device_struct,
};

/// Some columns of each row of a gather.
#[derive(Debug, Clone, Copy)]
pub struct Lookup {
    /// Unlike other matrices, it may start at any column.
    pub table: Matrix,
    pub index: Index,
}

/// Which row of its table a lookup reads for each row of the result.
#[derive(Debug, Clone, Copy)]
pub enum Index {
    /// The first row's `u32` index, and the words to the next.
    Listed(Ptr, usize),
    /// The table's rows in turn, each so many times.
    Repeated(usize),
    /// A beam's position, as in [`super::Positions::After`].
    Position { requests: (Ptr, usize), spans: Ptr, step: usize },
}

device_struct! {
    struct DeviceLookup as Lookup {
        table: Matrix,
        index: Ptr,
        spans: Ptr,
        index_stride: usize,
        width: usize,
        rows_each: usize,
        step: usize,
    }
}

/// Writes the lookups side by side.
pub fn gather(lookups: &[Lookup], out: Matrix) -> Call {
    let aligned =
        lookups.iter().all(|l| l.table.width.is_multiple_of(8) && l.table.ptr.0.is_multiple_of(16));
    let on_device = |&Lookup { table, index }: &Lookup| {
        let blank = DeviceLookup { table, width: table.width, ..DeviceLookup::default() };
        match index {
            Index::Listed(index, index_stride) => DeviceLookup { index, index_stride, ..blank },
            Index::Repeated(rows_each) => DeviceLookup { rows_each, ..blank },
            Index::Position { requests: (index, index_stride), spans, step } => {
                DeviceLookup { index, index_stride, spans, step, ..blank }
            }
        }
    };
    let listed = Arg::array(&Vec::from_iter(lookups.iter().map(on_device)));
    kernel!("gather", LOOKUPS = lookups.len(), ALIGNED = aligned)
        .spread(32 * out.rows, args![out, row_count(out.rows), listed])
}
