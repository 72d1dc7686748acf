//! Recent contexts of all staged models, within one limit. The least recently used goes first.
//!
//! An entry's key is its model's number and then the context itself, so two contexts are never
//! confused. Keys are sorted, which makes the longest match of a prefix one of a key's two neighbours.
//! Entries that start alike share the blocks of that start.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Included, Unbounded},
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{ContextCache, ContextUsage};

/// About what an entry or a block takes besides its contents.
const OVERHEAD: usize = 256;
/// Storing a token costs up to a tenth of computing it, which traffic without repeats never earns back.
/// So storing takes credit, and each token that is reused earns the credit for this many.
const PAYBACK: usize = 8;
/// One token in this many is stored for free, so that the cache notices when repeats begin.
const SAMPLE: usize = 32;
/// The credit at the start, and the most that can be saved up.
const FIRST_CREDIT: usize = 1 << 13;
const MAX_CREDIT: usize = 1 << 16;

pub type Blocks<B> = Arc<[Arc<Block<B>>]>;

pub struct Store<B> {
    limit: u64,
    state: Mutex<State<B>>,
    /// The bytes of all entries and blocks, with those that only a running search still holds.
    held: Arc<AtomicU64>,
    models: AtomicU32,
}

struct State<B> {
    /// Each entry with the time of its last use.
    entries: BTreeMap<Arc<[u32]>, (u64, Entry<B>)>,
    by_age: BTreeMap<u64, Arc<[u32]>>,
    now: u64,
    room: u64,
    /// How many tokens may be stored.
    credit: usize,
    usage: ContextUsage,
}

struct Entry<B> {
    blocks: Blocks<B>,
    _charge: Charge,
}

/// Some consecutive rows of each value that the cache keeps.
pub struct Block<B> {
    pub rows: B,
    _charge: Charge,
}

/// Counts as held until it is dropped.
struct Charge(Arc<AtomicU64>, u64);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl<B> Store<B> {
    pub fn new(limit: u64) -> Self {
        let (entries, by_age, usage, held, models) = Default::default();
        let state = State { entries, by_age, now: 0, room: limit, credit: FIRST_CREDIT, usage };
        Self { limit, state: Mutex::new(state), held, models }
    }

    fn charge(&self, bytes: usize) -> Charge {
        let bytes = (bytes + OVERHEAD) as u64;
        self.held.fetch_add(bytes, Relaxed);
        Charge(self.held.clone(), bytes)
    }

    fn evict(&self, state: &mut State<B>) {
        while self.held.load(Relaxed) > state.room && state.evict_oldest() {}
    }
}

impl<B> State<B> {
    fn evict_oldest(&mut self) -> bool {
        self.by_age.pop_first().and_then(|(_, key)| self.entries.remove(&key)).is_some()
    }
}

impl<B: Send + Sync> ContextCache for Store<B> {
    fn set_room(&self, bytes: u64) {
        let mut state = self.state.lock();
        state.room = bytes.min(self.limit);
        self.evict(&mut state);
    }

    fn usage(&self) -> ContextUsage {
        ContextUsage { bytes: self.held.load(Relaxed), ..self.state.lock().usage }
    }
}

/// One model's part of the store. Versions with the same weights and contract share it, and its entries
/// go with the last of them.
pub struct Contexts<B> {
    store: Arc<Store<B>>,
    model: u32,
}

impl<B> Contexts<B> {
    pub fn new(store: &Arc<Store<B>>) -> Self {
        Self { store: store.clone(), model: store.models.fetch_add(1, Relaxed) }
    }

    pub(super) fn is_off(&self) -> bool {
        self.store.limit == 0
    }

    /// What every key must start with.
    pub(super) fn empty_key(&self) -> Vec<u32> {
        vec![self.model]
    }

    /// The entry whose key has the longest prefix in common with `key`, and how many tokens it gives.
    /// `usable` turns that prefix's words, less the model's number, into that count of tokens.
    pub(super) fn find(
        &self,
        key: &[u32],
        usable: impl Fn(usize) -> usize,
    ) -> Option<(Blocks<B>, usize)> {
        let mut state = self.store.state.lock();
        let State { entries, by_age, now, .. } = &mut *state;
        let before = entries.range::<[u32], _>((Unbounded, Excluded(key))).next_back();
        let after = entries.range::<[u32], _>((Included(key), Unbounded)).next();
        let common = |other: &[u32]| other.iter().zip(key).take_while(|(a, b)| a == b).count();
        let neighbours = before.into_iter().chain(after).map(|(other, _)| (common(other), other));
        let (words, best) = neighbours.max_by_key(|&(words, _)| words)?;
        let (tokens, best) = (usable(words.checked_sub(1)?), best.clone());
        let (used, entry) = entries.get_mut(&best).filter(|_| tokens > 0)?;
        *now += 1;
        by_age.remove(used);
        by_age.insert(*now, best);
        *used = *now;
        Some((entry.blocks.clone(), tokens))
    }

    /// Counts a query's tokens, and says whether to store its `new` ones. `bytes` is the size of its
    /// whole context.
    pub(super) fn admit(&self, tokens: usize, reused: usize, new: usize, bytes: usize) -> bool {
        let mut state = self.store.state.lock();
        state.usage.tokens += tokens as u64;
        state.usage.reused += reused as u64;
        let earned = PAYBACK * reused + new.div_ceil(SAMPLE);
        state.credit = (state.credit + earned).min(MAX_CREDIT.max(new));
        let admitted = 0 < new && new <= state.credit && bytes as u64 <= state.room;
        state.credit -= if admitted { new } else { 0 };
        admitted
    }

    /// A block of `rows`, which counts as `bytes` against the limit until it is dropped.
    pub fn block(&self, rows: B, bytes: usize) -> Arc<Block<B>> {
        Arc::new(Block { _charge: self.store.charge(bytes), rows })
    }

    /// Evicts the entry of any model that was used longest ago, and says whether there was one.
    pub fn evict_oldest(&self) -> bool {
        self.store.state.lock().evict_oldest()
    }

    pub(super) fn insert(&self, key: Arc<[u32]>, blocks: Blocks<B>) {
        let _charge = self.store.charge(size_of_val(&*key) + size_of_val(&*blocks));
        let mut state = self.store.state.lock();
        state.now += 1;
        let now = state.now;
        if let Some((used, _)) = state.entries.insert(key.clone(), (now, Entry { blocks, _charge }))
        {
            state.by_age.remove(&used);
        }
        state.by_age.insert(now, key);
        self.store.evict(&mut state);
    }
}

impl<B> Drop for Contexts<B> {
    fn drop(&mut self) {
        let mut state = self.store.state.lock();
        state.by_age.retain(|_, key| key[0] != self.model);
        let own = Vec::from_iter(state.entries.extract_if(.., |key, _| key[0] == self.model));
        // Freeing them takes a while, and searches wait for the lock.
        drop(state);
        drop(own);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_without_repeats_is_only_sampled_until_a_hit_pays_for_more() {
        let contexts = Contexts::new(&Arc::new(Store::<()>::new(u64::MAX)));
        let stored = |count| (0..count).filter(|_| contexts.admit(64, 0, 64, 1)).count();
        assert_eq!(stored(FIRST_CREDIT / 64), FIRST_CREDIT / 64);
        stored(1000);
        assert_eq!(stored(10 * SAMPLE), 10);
        assert!(!contexts.admit(64, 64, 0, 1));
        assert_eq!(stored(PAYBACK), PAYBACK);
    }
}
