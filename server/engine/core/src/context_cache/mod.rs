//! The context cache: what the runtime asks of it, and the bookkeeping that engines share.
//!
//! An engine decides where rows are kept, and describes some of them by a value of its own type `B`.

mod lookup;
mod store;

pub use lookup::{BLOCK_TOKENS, Cached, Lookup, Match, events_within};
pub use store::{Block, Blocks, Contexts, Store};

/// The keys and values of recent contexts, for all of a device's models. An answer is the same, bit
/// for bit, whatever the cache holds.
pub trait ContextCache: Send + Sync {
    /// Keeps the cache within `bytes` of host memory, as well as within its own limit. It evicts at once.
    fn set_room(&self, bytes: u64);

    fn usage(&self) -> ContextUsage;
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ContextUsage {
    /// What the cache holds now.
    pub bytes: u64,
    /// The context tokens of all queries that have looked in it.
    pub tokens: u64,
    /// Those of `tokens` that did not have to be computed.
    pub reused: u64,
}
