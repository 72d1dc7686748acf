//! A compiled engine as it is published: a safetensors file with a cubin under each kernel's key.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use rayon::prelude::*;
use recogem_contract::Plan;
use recogem_engine::Error;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::{
    error::failure,
    kernels::{KernelCache, Target},
    schedule::kernels,
};

/// Compiles every kernel that staging this plan loads. It needs NVRTC, but no card.
/// `progress` is told how many are done, and how many there are.
pub fn compile(
    plan: &Plan,
    target: Target,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Vec<u8>, Error> {
    let kernels = kernels(plan, target)?;
    let (done, disk) = (AtomicU64::new(0), KernelCache::from_env());
    let compiled = kernels.par_iter().with_max_len(1).map(|kernel| {
        let (cubin, _) = disk.cubin(kernel, target).map_err(failure)?;
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, kernels.len() as u64);
        Ok((kernel.key(target), cubin))
    });
    let cubins: Vec<_> = compiled.collect::<Result<_, Error>>()?;
    disk.trim();
    serialize(&cubins)
}

fn serialize(cubins: &[(String, Vec<u8>)]) -> Result<Vec<u8>, Error> {
    let views = cubins.iter().map(|(key, bytes)| {
        (
            key,
            TensorView::new(Dtype::U8, vec![bytes.len()], bytes).expect("the shape is the length"),
        )
    });
    safetensors::serialize(views, None).map_err(|error| Error::Unsupported(error.to_string()))
}

/// The cubins of published engines, by key. They are a cache, so one that cannot be read is left out.
pub fn cubins(engines: &[Bytes]) -> HashMap<String, &[u8]> {
    let bundles = engines.iter().filter_map(|engine| {
        SafeTensors::deserialize(engine)
            .inspect_err(|error| tracing::warn!(%error, "a compiled engine is unreadable"))
            .ok()
    });
    bundles.flat_map(|bundle| bundle.tensors()).map(|(key, cubin)| (key, cubin.data())).collect()
}

#[cfg(test)]
mod tests {
    use recogem_damage::damaged;

    use super::*;

    #[test]
    fn a_damaged_engine_is_left_out_or_read_whole_and_hides_no_other() {
        let of = |keys: &[&str]| {
            let cubins = keys.iter().map(|&key| (key.into(), key.repeat(9).into_bytes()));
            serialize(&Vec::from_iter(cubins)).unwrap()
        };
        let (original, intact) = (of(&["a", "bb", "ccc"]), Bytes::from(of(&["intact"])));
        let words = ["", "0", "-1", "1e9", "18446744073709551615", "F32", "[", "\"", "null"];
        let mut refused = 0;
        for bytes in damaged(&original, &words, 1).take(5000) {
            let engines = [bytes.into(), intact.clone()];
            let mut found = cubins(&engines);
            assert_eq!(found.remove("intact"), Some("intact".repeat(9).as_bytes()));
            let size: usize = found.values().map(|cubin| cubin.len()).sum();
            assert!(found.is_empty() || size == 9 * "abbccc".len(), "{:?}", engines[0]);
            refused += usize::from(found.is_empty());
        }
        assert!((1000..4900).contains(&refused), "{refused}");
    }
}
