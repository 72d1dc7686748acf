//! A version that has passed the whole gate.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use rayon::prelude::*;
use recogem_catalog::Catalog;
use recogem_contract::{Digest, Plan, Policy, Tensor, Weights};

use crate::{Blob, Error, Manifest, Outline, Part, Prompt, Tokenizer, check_finite, folder, gate};

#[derive(Clone)]
pub struct Version {
    pub name: String,
    pub digest: Digest,
    pub manifest: Manifest,
    pub policy: Policy,
    pub plan: Arc<Plan>,
    pub weights: Weights,
    pub catalog: Arc<Catalog>,
    /// Present if the model reads tokens.
    pub prompt: Option<Prompt>,
    /// Compiled engines of the contract.
    pub engines: Vec<Bytes>,
    blobs: BTreeMap<Blob, Bytes>,
}

impl Version {
    /// Maps a version from a folder store or a pod's volume, verifies each blob, and gates it.
    pub fn open(folder: &Path, digest: Digest) -> Result<Self, Error> {
        Self::open_with(folder, digest, None, &BTreeSet::new())
    }

    /// Opens another version, without reading again what it shares with this one.
    pub fn open_next(&self, folder: &Path, digest: Digest) -> Result<Self, Error> {
        Self::open_with(folder, digest, Some(self), &BTreeSet::new())
    }

    /// Like [`Version::open_next`], and trusts the files of `hashed`, which the caller has just
    /// verified.
    pub fn open_with(
        folder: &Path,
        digest: Digest,
        live: Option<&Self>,
        hashed: &BTreeSet<Blob>,
    ) -> Result<Self, Error> {
        let outline = gate(digest, &folder::documents(folder, digest)?)?;
        let mut version = Self::assemble(outline, live, |blob, what| {
            let bytes = folder::blob(folder, blob)?;
            if !hashed.contains(&blob) {
                blob.verify(what, &bytes)?;
            }
            Ok(bytes)
        })?;
        version.engines = folder::engines(folder, version.manifest.contract.digest)?;
        Ok(version)
    }

    /// The rest of the gate. `fetch` gives a blob's verified bytes.
    pub(crate) fn assemble(
        outline: Outline,
        live: Option<&Self>,
        fetch: impl Fn(Blob, &str) -> Result<Bytes, Error> + Sync,
    ) -> Result<Self, Error> {
        let manifest = &outline.manifest;
        let load = |(blob, what): (Blob, String)| {
            let held = live.and_then(|live| live.blobs.get(&blob)).cloned();
            Ok((blob, held.map_or_else(|| fetch(blob, &what), Ok)?))
        };
        let blobs: BTreeMap<Blob, Bytes> =
            manifest.blobs().into_par_iter().map(load).collect::<Result<_, Error>>()?;

        let tensors = manifest.weights.par_iter().map(|(name, entry)| {
            let bytes = blobs[&entry.blob].clone();
            if live.is_none_or(|live| live.manifest.weights.get(name) != Some(entry)) {
                check_finite(name, entry.dtype, &bytes)?;
            }
            let (dtype, shape, digest) = (entry.dtype, entry.shape.clone(), entry.blob.digest);
            Ok((name.clone(), Tensor { dtype, shape, bytes, digest }))
        });
        let weights = tensors.collect::<Result<_, Error>>()?;

        let same_catalog = |live: &&Self| {
            live.manifest.catalog == manifest.catalog
                && live.plan.contract.levels == outline.plan.contract.levels
        };
        let catalog = match live.filter(same_catalog) {
            Some(live) => outline.check_columns(&live.catalog).map(|()| live.catalog.clone())?,
            None => {
                let parts = manifest.catalog.parts.iter();
                let parts = parts.map(|(name, blob)| (name.clone(), blobs[blob].clone())).collect();
                let catalog = manifest.catalog.open(parts)?;
                outline.check_catalog(&catalog)?;
                Arc::new(catalog)
            }
        };

        let prompt = manifest.tokenizer.zip(manifest.prompt).map(|(tokenizer, template)| {
            let held = live.filter(|live| live.manifest.tokenizer == manifest.tokenizer);
            let tokenizer = match held.and_then(|live| live.prompt.as_ref()) {
                Some(prompt) => prompt.tokenizer().clone(),
                None => Tokenizer::new(&blobs[&tokenizer])?,
            };
            let template =
                serde_json::from_slice(&blobs[&template]).map_err(|e| Part::Policy.error(e))?;
            Prompt::new(tokenizer, template, outline.plan.clone())
        });
        let prompt = prompt.transpose()?;

        let Outline { digest, manifest, policy, plan, .. } = outline;
        let (name, engines) = (manifest.name.clone(), Vec::new());
        Ok(Self { name, digest, manifest, policy, plan, weights, catalog, prompt, engines, blobs })
    }
}

impl std::fmt::Debug for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} ({})", self.name, self.digest)
    }
}
