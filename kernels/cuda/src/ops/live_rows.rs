//! The rows that the model runs on in a step.
//!
//! Selection keeps each request's beams in a fixed range. The model's values have a row only for the
//! beams that need one, and these *live* rows come first. `live_rows.cuh` writes them.

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use crate::{Kernel, Ptr};

/// The words of the header before its spans.
const HEADER_WORDS: usize = 4;
/// The words of a row's entry before its ancestors: its token and its request.
const ENTRY_WORDS: usize = 2;

/// Where one step's rows are described.
#[derive(Debug, Clone, Copy, Default)]
pub struct LiveRows {
    /// [`LiveRows::header_words`], which start as zeros. Kernels read them before they wait for the
    /// kernel before, so no other data may share their cache lines.
    pub header: Ptr,
    /// An entry of [`LiveRows::words`] for each row. A dead row's is zeros.
    pub table: Ptr,
    pub step: usize,
}

impl LiveRows {
    pub fn header_words(requests: usize) -> usize {
        HEADER_WORDS + 2 * requests
    }

    /// The header that gives each request so many rows, all live.
    pub fn full_header(requests: usize, each: usize) -> impl Iterator<Item = u32> {
        let spans = (0..requests).flat_map(move |request| [request, request + 1].map(|r| r * each));
        [requests * each, 0, 0, 0].into_iter().chain(spans).map(|word| word as u32)
    }

    pub fn words(&self) -> usize {
        ENTRY_WORDS + self.step
    }

    /// A row's entry in step 0.
    pub fn first_entry(token: u32, request: usize) -> [u32; ENTRY_WORDS] {
        [token, request as u32]
    }

    /// For [`crate::Call::on_live_rows`].
    pub fn count(&self) -> Ptr {
        self.header
    }

    /// For [`super::Attention::query_spans`].
    pub fn spans(&self) -> Ptr {
        self.header.offset(4 * HEADER_WORDS)
    }

    /// The first row's token, and the words to the next.
    pub fn tokens(&self) -> (Ptr, usize) {
        (self.table, self.words())
    }

    /// Likewise for its request.
    pub fn requests(&self) -> (Ptr, usize) {
        (self.table.offset(4), self.words())
    }

    /// Likewise for its ancestors' rows from step `first` on.
    pub fn ancestors(&self, first: usize) -> (Ptr, usize) {
        (self.table.offset(4 * (ENTRY_WORDS + first)), self.words())
    }

    pub(super) fn expected_by(&self, kernel: Kernel) -> Kernel {
        kernel.expecting([
            ("sizeof(Header)", 4 * HEADER_WORDS),
            ("OFFSET_OF(Header, count)", 0),
            ("ROW_TOKEN", 0),
            ("ROW_REQUEST", 1),
            ("ROW_WORDS", self.words()),
            ("sizeof(Report)", 4),
            ("sizeof(StepReport)", size_of::<StepReport>()),
        ])
    }
}

/// A request's rows in one step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct StepReport {
    pub ran: u32,
    /// How many would have run without [`super::Rules::widths`].
    pub wanted: u32,
    /// Those of `wanted` that reach the report's floor.
    pub needed: u32,
}

/// What a search tells of one request besides its results.
#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    /// Just below the key of result number [`super::Rules::top_k`], or minus infinity if there is none.
    pub floor: f32,
    /// For each step after the first.
    pub steps: SmallVec<[StepReport; 4]>,
}

impl Report {
    pub fn words(steps: usize) -> usize {
        1 + (steps - 1) * size_of::<StepReport>() / 4
    }

    pub fn read(words: &[u32]) -> Self {
        Self {
            floor: f32::from_bits(words[0]),
            steps: SmallVec::from_slice(bytemuck::cast_slice(&words[1..])),
        }
    }
}
