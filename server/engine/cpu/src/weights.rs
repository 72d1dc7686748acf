//! Tensors in the form that kernels read, shared by content among all staged versions.
//!
//! A matrix is kept in bf16 if that holds all its values exactly, which halves what a lone request reads.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use recogem_contract::{Digest, Dtype, Tensor};
use recogem_engine::Artifacts;
use recogem_kernels_cpu::{Packed, Rotary};

use crate::reuse::{Contexts, Store};

/// Holds nothing alive: a value is freed with the last version that uses it.
struct Shared<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for Shared<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> Shared<K, V> {
    /// The sum of the sizes of the keys that have no value here.
    fn lacks(&self, sizes: &HashMap<K, usize>) -> usize {
        let held = self.0.lock();
        let is_missing = |key| held.get(key).is_none_or(|value| value.strong_count() == 0);
        sizes.iter().filter(|&(key, _)| is_missing(key)).map(|(_, size)| size).sum()
    }

    fn get(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        if let Some(value) = self.0.lock().get(&key).and_then(Weak::upgrade) {
            return value;
        }
        // Not under the lock: while rayon waits, it may run other work on this thread.
        let value = Arc::new(make());
        let mut held = self.0.lock();
        held.retain(|_, value| value.strong_count() > 0);
        held.insert(key, Arc::downgrade(&value));
        value
    }
}

/// A digest covers a tensor's bytes alone, so this adds how they are read.
#[derive(PartialEq, Eq, Hash)]
struct Content(Digest, Dtype, Vec<usize>);

impl Content {
    fn of(tensor: &Tensor) -> Self {
        Self(tensor.digest, tensor.dtype, tensor.shape.clone())
    }
}

/// The tensor, its rows, and the bits of its scale.
type HeadKey = (Content, Option<Vec<u32>>, u32);
/// The bits of the frequencies, and the number of positions.
type RotaryKey = (Vec<u32>, usize);

fn rotary_key(frequencies: &[f32], len: usize) -> RotaryKey {
    (frequencies.iter().map(|f| f.to_bits()).collect(), len)
}

#[derive(Default)]
pub struct Cache {
    stacks: Shared<Vec<Content>, Packed>,
    experts: Shared<Content, Vec<Packed>>,
    heads: Shared<HeadKey, Packed>,
    rotaries: Shared<RotaryKey, Rotary>,
    /// By contract and weights.
    contexts: Shared<(Digest, Vec<Content>), Contexts>,
}

impl Cache {
    /// Matrices one below the other.
    pub fn stack(&self, tensors: &[&Tensor]) -> Arc<Packed> {
        self.stacks.get(tensors.iter().map(|tensor| Content::of(tensor)).collect(), || {
            let rows = tensors.iter().flat_map(|&t| (0..t.shape[0]).map(move |row| (t, row)));
            let rows: Vec<_> = rows.collect();
            let read = |i: usize, out: &mut [f32]| read_row(rows[i].0, rows[i].1, out);
            Packed::from_rows(rows.len(), tensors[0].shape[1], &read)
        })
    }

    /// Each matrix of an `[experts, outputs, inputs]` tensor.
    pub fn experts(&self, tensor: &Tensor) -> Arc<Vec<Packed>> {
        let (outputs, inputs) = (tensor.shape[1], tensor.shape[2]);
        let pack = |expert: usize| {
            let read = |i, out: &mut [f32]| read_row(tensor, expert * outputs + i, out);
            Packed::from_rows(outputs, inputs, &read)
        };
        self.experts.get(Content::of(tensor), || (0..tensor.shape[0]).map(pack).collect())
    }

    /// The given rows of a head, or all of them, times `scale`.
    pub fn head(&self, tensor: &Tensor, rows: Option<Vec<u32>>, scale: f32) -> Arc<Packed> {
        self.heads.get((Content::of(tensor), rows.clone(), scale.to_bits()), || {
            let rows = rows.unwrap_or_else(|| (0..tensor.shape[0] as u32).collect());
            Packed::from_rows(rows.len(), tensor.shape[1], &|i, out| {
                read_row(tensor, rows[i] as usize, out);
                out.iter_mut().for_each(|weight| *weight *= scale);
            })
        })
    }

    pub fn rotary(&self, frequencies: &[f32], len: usize) -> Arc<Rotary> {
        self.rotaries.get(rotary_key(frequencies, len), || Rotary::new(frequencies, len))
    }

    /// A version's part of the context cache. It is the same for any catalog.
    pub fn contexts(&self, artifacts: &Artifacts, store: &Arc<Store>) -> Arc<Contexts> {
        let weights = artifacts.weights.values().map(Content::of).collect();
        self.contexts.get((artifacts.plan.contract.digest(), weights), || Contexts::new(store))
    }

    pub fn uncached(&self) -> Uncached<'_> {
        let (stacks, experts, heads, rotaries) = Default::default();
        Uncached { cache: self, stacks, experts, heads, rotaries }
    }
}

/// Takes the same requests as a [`Cache`], and adds up the bytes of what that would have to make.
pub struct Uncached<'a> {
    cache: &'a Cache,
    stacks: HashMap<Vec<Content>, usize>,
    experts: HashMap<Content, usize>,
    heads: HashMap<HeadKey, usize>,
    rotaries: HashMap<RotaryKey, usize>,
}

impl Uncached<'_> {
    pub fn stack(&mut self, tensors: &[&Tensor]) {
        let count: usize = tensors.iter().map(|t| t.shape.iter().product::<usize>()).sum();
        let size = || count * tensors.iter().map(|t| packed_size(t, 1.0)).max().unwrap_or(0);
        self.stacks.entry(tensors.iter().map(|t| Content::of(t)).collect()).or_insert_with(size);
    }

    pub fn experts(&mut self, tensor: &Tensor) {
        let size = || tensor.shape.iter().product::<usize>() * packed_size(tensor, 1.0);
        self.experts.entry(Content::of(tensor)).or_insert_with(size);
    }

    pub fn head(&mut self, tensor: &Tensor, rows: Option<Vec<u32>>, scale: f32) {
        let count = rows.as_ref().map_or(tensor.shape[0], Vec::len) * tensor.shape[1];
        let size = || count * packed_size(tensor, scale);
        self.heads.entry((Content::of(tensor), rows, scale.to_bits())).or_insert_with(size);
    }

    pub fn rotary(&mut self, frequencies: &[f32], len: usize) {
        self.rotaries.insert(rotary_key(frequencies, len), 2 * size_of_val(frequencies) * len);
    }

    pub fn bytes(&self) -> usize {
        let Cache { stacks, experts, heads, rotaries, contexts: _ } = self.cache;
        stacks.lacks(&self.stacks)
            + experts.lacks(&self.experts)
            + heads.lacks(&self.heads)
            + rotaries.lacks(&self.rotaries)
    }
}

/// The bytes that each of a tensor's weights takes once it is scaled and packed, judged from a few
/// runs of them, so that few of the file's pages are read.
fn packed_size(tensor: &Tensor, scale: f32) -> usize {
    const RUNS: usize = 4;
    let count: usize = tensor.shape.iter().product();
    let mut run = vec![0.0; count.min(64)];
    let fits_bf16 = (0..RUNS).all(|i| {
        read_row(tensor, count / run.len() * i / RUNS, &mut run);
        run.iter().all(|weight| (weight * scale).to_bits() as u16 == 0)
    });
    if fits_bf16 { 2 } else { 4 }
}

/// Tables are read like this on each request, straight from the version's mapped file.
pub fn read_row(tensor: &Tensor, row: usize, out: &mut [f32]) {
    let size = out.len() * tensor.dtype.size();
    tensor.dtype.widen(&tensor.bytes[row * size..][..size], out);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(dtype: Dtype, shape: [usize; 2], byte: u8) -> Tensor {
        Tensor::new(dtype, shape.into(), vec![byte; 24].into())
    }

    #[test]
    fn equal_content_is_packed_once_and_freed_with_its_last_user() {
        let cache = Cache::default();
        let first = cache.stack(&[&tensor(Dtype::F16, [3, 4], 1)]);
        assert!(Arc::ptr_eq(&first, &cache.stack(&[&tensor(Dtype::F16, [3, 4], 1)])));
        let others = [(Dtype::F16, [3, 4], 2), (Dtype::Bf16, [3, 4], 1), (Dtype::F16, [4, 3], 1)];
        for (dtype, shape, byte) in others {
            assert!(!Arc::ptr_eq(&first, &cache.stack(&[&tensor(dtype, shape, byte)])));
        }
        assert!(Arc::into_inner(first).is_some());
    }
}
