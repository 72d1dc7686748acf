//! The one check of a version against its contract. Build, operator and server all pass it.

use std::sync::Arc;

use bytes::Bytes;
use recogem_catalog::Catalog;
use recogem_contract::{Contract, Digest, Dtype, Graph, Plan, Policy};
use serde::de::DeserializeOwned;

use crate::{Blob, CatalogEntry, Error, Manifest, Part, columns};

/// The small blobs of a version, as they are stored.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Documents {
    pub manifest: Bytes,
    pub graph: Bytes,
    pub policy: Bytes,
    pub contract: Bytes,
}

/// A version whose documents have passed the gate.
#[derive(Debug, Clone)]
pub struct Outline {
    pub digest: Digest,
    pub manifest: Manifest,
    pub graph: Graph,
    pub policy: Policy,
    pub plan: Arc<Plan>,
}

/// Checks all that can be checked without tensors and catalog. Whoever holds those goes on to
/// [`check_finite`] and [`Outline::check_catalog`], as opening a [`Version`](crate::Version) does.
pub fn gate(digest: Digest, documents: &Documents) -> Result<Outline, Error> {
    let manifest = Manifest::parse(digest, &documents.manifest)?;
    let graph: Graph = parse(Part::Graph, manifest.graph, &documents.graph)?;
    let policy: Policy = parse(Part::Policy, manifest.policy, &documents.policy)?;
    let contract: Contract = parse(Part::Contract, manifest.contract, &documents.contract)?;
    let plan = Plan::restore(&graph, &policy, &contract)?;
    check_bindings(&manifest, &contract).map_err(|why| Part::Weights.error(why))?;
    let reads_tokens = graph.codes.is_none();
    if manifest.prompt.is_some() != reads_tokens || manifest.tokenizer.is_some() && !reads_tokens {
        let why = "a model that reads tokens has a prompt, and no other has that or a tokenizer";
        return Err(Part::Tokenizer.error(why));
    }
    let outline = Outline { digest, manifest, graph, policy, plan: Arc::new(plan) };
    outline.check_entry(&outline.manifest.catalog)?;
    Ok(outline)
}

fn parse<T: DeserializeOwned>(part: Part, blob: Blob, bytes: &[u8]) -> Result<T, Error> {
    blob.verify(&format!("the {part}"), bytes)?;
    serde_json::from_slice(bytes).map_err(|why| part.error(why))
}

fn check_bindings(manifest: &Manifest, contract: &Contract) -> Result<(), String> {
    for (name, wanted) in &contract.weights {
        let tensor = manifest.weights.get(name).ok_or(format!("tensor `{name}` is missing"))?;
        if tensor.shape != *wanted {
            let shape = &tensor.shape;
            return Err(format!("tensor `{name}` has the shape {shape:?}, not {wanted:?}"));
        }
        let size = wanted.iter().try_fold(tensor.dtype.size(), |size, &n| size.checked_mul(n));
        if size.map(|size| size as u64) != Some(tensor.blob.size) {
            let size = tensor.blob.size;
            return Err(format!("tensor `{name}` of shape {wanted:?} cannot have {size} bytes"));
        }
    }
    Ok(())
}

fn check_sid_layout(
    catalog: &CatalogEntry,
    manifest: &Manifest,
    contract: &Contract,
) -> Result<(), String> {
    let (have, want) = (catalog.levels, contract.levels.len());
    if have != want {
        return Err(format!("its SIDs have {have} levels, but the model's have {want}"));
    }
    match (&catalog.sid_space, &manifest.sid_space) {
        (Some(catalog), Some(weights)) if catalog != weights => Err(format!(
            "its SIDs are of the space {catalog:?}, but the weights were trained on {weights:?}"
        )),
        _ => Ok(()),
    }
}

impl Outline {
    /// Checks that a catalog suits this model, as far as its entry in a manifest shows.
    pub(crate) fn check_entry(&self, entry: &CatalogEntry) -> Result<(), Error> {
        check_sid_layout(entry, &self.manifest, &self.plan.contract)
            .and_then(|()| columns::check_named(&self.plan.contract, &entry.columns))
            .map_err(|why| Part::Catalog.error(why))
    }

    pub fn check_catalog(&self, catalog: &Catalog) -> Result<(), Error> {
        catalog.check(&self.plan.contract.levels).map_err(|why| Part::Catalog.error(why))?;
        match self.graph.codes.as_ref().and_then(|_| catalog.first_short()) {
            Some(item) => Err(Part::Catalog.error(format!(
                "item {:?} lacks a code, and this model needs one on every level",
                catalog.id(item)
            ))),
            None => self.check_columns(catalog),
        }
    }

    /// The part of [`Outline::check_catalog`] that the rows of an update can fail on their own.
    pub fn check_update(&self, rows: &Catalog) -> Result<(), Error> {
        columns::check_boosts(&self.plan.contract, rows).map_err(|why| Part::Catalog.error(why))
    }

    /// The part of [`Outline::check_catalog`] that depends on the policy.
    pub(crate) fn check_columns(&self, catalog: &Catalog) -> Result<(), Error> {
        columns::check_values(&self.plan.contract, catalog).map_err(|why| Part::Catalog.error(why))
    }
}

/// Checks a tensor, or any run of whole values of it.
pub fn check_finite(name: &str, dtype: Dtype, bytes: &[u8]) -> Result<(), Error> {
    // A value is NaN or infinite if its exponent is all ones. No early exit, so this vectorises.
    let halves = |mask: u16| {
        let values = bytes.as_chunks().0.iter().map(|raw| u16::from_le_bytes(*raw));
        values.fold(false, |any, value| any | (value & mask == mask))
    };
    let any = match dtype {
        Dtype::Bf16 => halves(0x7f80),
        Dtype::F16 => halves(0x7c00),
        Dtype::F32 => {
            let values = bytes.as_chunks().0.iter().map(|raw| f32::from_le_bytes(*raw));
            values.fold(false, |any, value| any | !value.is_finite())
        }
    };
    if any {
        return Err(Part::Weights.error(format!("tensor `{name}` holds NaN or infinite values")));
    }
    Ok(())
}
