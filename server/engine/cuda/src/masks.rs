//! A cache on the card for the masks of a catalog's filters, and for their boosts' [`MaxTree`]s. The
//! least recently used is evicted, so a filter that comes again costs no upload.

use std::sync::Arc;

use recogem_contract::{BoostTable, Contract, Mask, MaxTree};
use recogem_engine::Query;

use crate::{
    kernels::{
        Buffer, Error, Ptr, Stream,
        ops::{Filter, PackedMask},
    },
    mask_upload::MaskUpload,
};

/// One batch's filters always fit. Up to `BATCHES` batches' are kept, if they fit in `BYTES`.
const BATCHES: usize = 8;
const BYTES: usize = 256 << 20;

pub struct Masks {
    buffer: Buffer,
    slots: Vec<Slot>,
    /// How many batches have used the cache.
    batches: u64,
    slot_bytes: usize,
}

/// What a batch needs in a slot that does not hold it yet.
pub struct Missing<'a> {
    slot: usize,
    source: Source<'a>,
}

enum Source<'a> {
    Mask(&'a Mask),
    Tree(Arc<MaxTree>),
}

/// Holds a mask or a tree, which are of one size.
#[derive(Clone, Copy, Default)]
struct Slot {
    content: Option<Content>,
    /// The last batch that used it.
    batch: u64,
    /// Whether the upload of `content` has been enqueued.
    filled: bool,
}

/// A mask or a tree, by its ID.
#[derive(Clone, Copy, PartialEq)]
enum Content {
    Mask(u64),
    Tree(u64),
}

/// The size of the cache that a version needs. Versions that need the same size share one cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct MaskCapacity {
    slots: usize,
    slot_bytes: usize,
}

impl MaskCapacity {
    pub fn new(contract: &Contract, items: usize, filterable: bool) -> Self {
        let slot_bytes = 4 * MaxTree::len_for(items);
        let boosts = contract.flows.iter().any(|flow| flow.boost.is_some());
        let per_batch = contract.max_batch * if boosts { 2 } else { 1 };
        let slots = (BYTES / slot_bytes).clamp(per_batch, BATCHES * per_batch);
        Self { slots: if filterable { slots } else { 0 }, slot_bytes }
    }

    pub fn bytes(self) -> usize {
        self.slots * self.slot_bytes
    }

    /// The size of a mask, unless the catalog has no filters.
    pub fn mask(self) -> Option<PackedMask> {
        (self.slots > 0).then_some(PackedMask(self.slot_bytes / size_of::<[u32; 2]>()))
    }
}

#[allow(unsafe_code, reason = "uploads go to raw device addresses")]
impl Masks {
    pub fn new(stream: &Stream, capacity: MaskCapacity) -> Result<Self, Error> {
        let MaskCapacity { slots, slot_bytes } = capacity;
        let buffer = Buffer::zeros(stream, capacity.bytes())?;
        Ok(Self { buffer, slots: vec![Slot::default(); slots], batches: 0, slot_bytes })
    }

    /// Where each query's filter will be, once what is missing has been uploaded. `boosts` is the table
    /// of the batch's flow, if that has a boost.
    pub fn place<'a>(
        &mut self,
        queries: &[&'a Query],
        boosts: Option<&BoostTable>,
    ) -> Result<(Vec<Filter>, Vec<Missing<'a>>), Error> {
        self.batches += 1;
        let mut missing = Vec::new();
        let mut place = |content, source| {
            let content = Some(content);
            let hit_or_oldest = |(_, slot): &(_, &mut Slot)| (slot.content != content, slot.batch);
            // A whole batch fits, so the oldest slot is not this batch's.
            let (number, slot) = (self.slots.iter_mut().enumerate().min_by_key(hit_or_oldest))
                .ok_or_else(|| {
                    Error::Unavailable("this catalog has no columns to filter".into())
                })?;
            let filled = slot.content == content && slot.filled;
            if !filled && slot.batch != self.batches {
                missing.push(Missing { slot: number, source });
            }
            *slot = Slot { content, batch: self.batches, filled };
            Ok::<_, Error>(self.address(number))
        };
        let filter = |query: &&'a Query| {
            let Some(mask) = &query.rules.mask else { return Ok(Filter::default()) };
            let tree = boosts.map(|table| table.tree(Some(mask)));
            let tree = tree.map(|tree| place(Content::Tree(tree.id()), Source::Tree(tree)));
            let mask = place(Content::Mask(mask.id()), Source::Mask(mask))?;
            Ok(Filter { mask: Some(mask), boost_tree: tree.transpose()? })
        };
        let filters = queries.iter().map(filter).collect::<Result<_, Error>>()?;
        Ok((filters, missing))
    }

    fn address(&self, slot: usize) -> Ptr {
        self.buffer.ptr.offset(slot * self.slot_bytes)
    }

    /// Enqueues the uploads.
    ///
    /// # Safety
    /// `missing` is for a checked batch of a version with this [`MaskCapacity`]. Its masks and their
    /// boosts' table live until the stream has been waited for. No earlier batch still runs.
    pub unsafe fn upload(
        &mut self,
        stream: &Stream,
        way: &mut MaskUpload,
        missing: Vec<Missing>,
    ) -> Result<(), Error> {
        let mut masks = Vec::new();
        for Missing { slot, source } in &missing {
            match source {
                Source::Mask(mask) => masks.push((*mask, self.address(*slot))),
                // SAFETY: the caller's promise. A table keeps a tree for as long as its mask lives.
                Source::Tree(tree) => unsafe {
                    stream.upload(self.address(*slot), bytemuck::cast_slice(tree.nodes()))?;
                },
            }
        }
        // SAFETY: the caller's promise.
        unsafe { way.send(stream, &masks) }?;
        missing.iter().for_each(|missing| self.slots[missing.slot].filled = true);
        Ok(())
    }
}
