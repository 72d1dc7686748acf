//! The list of a version's blobs.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use recogem_catalog::{Catalog, Schema};
use recogem_contract::{Digest, Dtype};
use serde::{Deserialize, Serialize};

use crate::{Error, Part};

/// The newest stored format that this release reads, and the one that it writes.
pub const FORMAT: u32 = 1;
/// Most bytes of a blob that is parsed: a manifest, graph, policy, contract or tokenizer.
pub const MAX_DOCUMENT: u64 = 256 << 20;
/// Most bytes of a whole version.
const MAX_VERSION: u64 = 4 << 40;

/// It holds no time or host, so the same inputs give the same digest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub format: u32,
    pub name: String,
    pub graph: Blob,
    pub policy: Blob,
    pub contract: Blob,
    pub weights: BTreeMap<String, TensorEntry>,
    /// The quantizer run that the weights were trained on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sid_space: Option<String>,
    /// A `tokenizer.json`, for a model that reads tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<Blob>,
    /// The policy's prompt as a [`Template`](crate::Template), for a model that reads tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<Blob>,
    pub catalog: CatalogEntry,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blob {
    pub digest: Digest,
    pub size: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TensorEntry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub blob: Blob,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CatalogEntry {
    pub items: usize,
    pub available: usize,
    pub levels: usize,
    /// How the catalog's file spelt each level, if it had tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Vec<String>>,
    /// The quantizer run that made the SIDs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sid_space: Option<String>,
    pub columns: Schema,
    pub parts: BTreeMap<String, Blob>,
}

impl CatalogEntry {
    /// How many edges each level of its trie has.
    pub fn edges(&self) -> Vec<usize> {
        let codes =
            (0..self.levels).map_while(|level| self.parts.get(&format!("trie.{level}.codes")));
        codes.map(|blob| blob.size as usize / size_of::<u32>()).collect()
    }

    /// The catalog of these `parts`, which has yet to pass the gate.
    pub fn open(&self, parts: BTreeMap<String, Bytes>) -> Result<Catalog, Error> {
        Catalog::from_parts(self.levels, self.columns.clone(), parts)
            .map_err(|why| Part::Catalog.error(why))
    }
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: Digest::of(bytes), size: bytes.len() as u64 }
    }

    /// Checks that `bytes` are this blob. `what` names it in the error.
    pub fn verify(&self, what: &str, bytes: &[u8]) -> Result<(), Error> {
        if Self::of(bytes) == *self {
            return Ok(());
        }
        Err(Error::Corrupt { what: what.into(), digest: self.digest })
    }
}

impl Manifest {
    /// Reads the manifest of the version `digest`.
    pub fn parse(digest: Digest, bytes: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Format {
            format: u32,
        }
        Blob { digest, size: bytes.len() as u64 }.verify("the manifest", bytes)?;
        let invalid = |why| Part::Manifest.error(why);
        let Format { format } = serde_json::from_slice(bytes).map_err(invalid)?;
        if format != FORMAT {
            return Err(Part::Manifest.error(format!(
                "it is in format {format}, and this release reads format {FORMAT}; upgrade recogem"
            )));
        }
        let manifest: Self = serde_json::from_slice(bytes).map_err(invalid)?;
        manifest.check().map_err(|why| Part::Manifest.error(why))?;
        Ok(manifest)
    }

    fn check(&self) -> Result<(), String> {
        check_name(&self.name)?;
        if let Some((what, blob)) = self.documents().find(|(_, blob)| blob.size > MAX_DOCUMENT) {
            return Err(format!("{what} has {} bytes; the limit is {MAX_DOCUMENT}", blob.size));
        }
        if self.size() > MAX_VERSION {
            return Err(format!(
                "its blobs have {} bytes; the limit is {MAX_VERSION}",
                self.size()
            ));
        }
        Ok(())
    }

    fn documents(&self) -> impl Iterator<Item = (&'static str, Blob)> {
        let documents = [
            ("the graph", Some(self.graph)),
            ("the policy", Some(self.policy)),
            ("the contract", Some(self.contract)),
            ("the tokenizer", self.tokenizer),
            ("the prompt", self.prompt),
        ];
        documents.into_iter().filter_map(|(what, blob)| Some((what, blob?)))
    }

    /// Each use of a blob: what it is, and its name if there are several of that kind.
    fn uses(&self) -> impl Iterator<Item = (Blob, &'static str, Option<&String>)> {
        let documents = self.documents().map(|(what, blob)| (blob, what, None));
        let tensors = self.weights.iter().map(|(name, t)| (t.blob, "tensor", Some(name)));
        let catalog = self.catalog.parts.iter();
        let catalog = catalog.map(|(name, blob)| (*blob, "catalog part", Some(name)));
        documents.chain(tensors).chain(catalog)
    }

    /// Each distinct blob, and what to call it in a message.
    pub fn blobs(&self) -> BTreeMap<Blob, String> {
        let named = |(blob, what, name): (_, &str, Option<_>)| {
            (blob, name.map_or_else(|| what.into(), |name| format!("{what} `{name}`")))
        };
        self.uses().map(named).collect()
    }

    /// The digests of all blobs, some perhaps twice.
    pub fn digests(&self) -> impl Iterator<Item = Digest> {
        self.uses().map(|(blob, ..)| blob.digest)
    }

    /// The bytes of all blobs.
    pub fn size(&self) -> u64 {
        let distinct: BTreeSet<_> = self.uses().map(|(blob, ..)| blob).collect();
        distinct.iter().fold(0, |sum, blob| sum.saturating_add(blob.size))
    }

    /// Names the model: its graph, tensors and tokenizer.
    pub fn weights_digest(&self) -> Digest {
        Digest::of_json(&(self.graph, &self.weights, self.tokenizer))
    }

    pub fn catalog_digest(&self) -> Digest {
        Digest::of_json(&(&self.catalog.parts, &self.catalog.columns.kept))
    }
}

/// Checks the name of a version or a channel. It becomes a file name, a header and a label.
pub fn check_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    if name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.len() <= 128
        && name.chars().all(allowed)
    {
        return Ok(());
    }
    Err(format!(
        "{name:?} cannot be a name: start with a letter or digit, and use up to 128 letters, \
         digits, `.`, `_` and `-`"
    ))
}
