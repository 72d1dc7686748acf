//! The list of a version's blobs.

use std::collections::{BTreeMap, BTreeSet};

use recogem_contract::{Digest, Dtype};
use serde::{Deserialize, Serialize};

use crate::{Blob, CatalogEntry, Error, Part};

/// The newest stored format that this release reads, and the one that it writes.
pub const FORMAT: u32 = 1;
/// Most bytes of a blob that is parsed: a manifest, graph, policy, contract or tokenizer.
pub const MAX_DOCUMENT: u64 = 256 << 20;
/// Most bytes of a whole version.
const MAX_VERSION: u64 = 4 << 40;

/// Lists a version's blobs. It holds no time or host, so the same inputs give the same digest.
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
    /// A `tokenizer.json`, for a model that reads tokens, unless its policy has only token IDs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<Blob>,
    /// The policy's prompt as a [`Template`](crate::Template), for a model that reads tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<Blob>,
    pub catalog: CatalogEntry,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TensorEntry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub blob: Blob,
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
        let manifest: Self = serde_json::from_slice(bytes).map_err(|why| {
            let newer = why.to_string().starts_with("unknown field");
            Part::Manifest.error(format!("{why}{}", if newer { "; upgrade recogem" } else { "" }))
        })?;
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

    /// Whether the two versions differ at most in their names and catalogs.
    pub fn same_model(&self, other: &Self) -> bool {
        (self.graph, self.policy, self.tokenizer) == (other.graph, other.policy, other.tokenizer)
            && self.weights == other.weights
    }

    /// The blobs that this model needs when it is paired with the catalog of `other`, and what to
    /// call each in a message. Of `other`, those are the catalog's alone.
    pub fn blobs_with(&self, other: Option<&Self>) -> BTreeMap<Blob, String> {
        let mut blobs = other.map(Self::catalog_blobs).unwrap_or_default();
        blobs.append(&mut self.blobs());
        blobs
    }

    /// The blobs of its catalog, and what to call each in a message.
    pub fn catalog_blobs(&self) -> BTreeMap<Blob, String> {
        let parts = self.catalog.parts.iter();
        parts
            .map(|(name, blob)| (*blob, format!("catalog part `{name}` of {}", self.name)))
            .collect()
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

    /// Names the catalog's content, updates included.
    pub fn catalog_digest(&self) -> Digest {
        let CatalogEntry { parts, columns, updates, .. } = &self.catalog;
        // Rollouts remember this digest, so that of a catalog with no update must not change.
        match updates.is_empty() {
            true => Digest::of_json(&(parts, &columns.kept)),
            false => Digest::of_json(&(parts, &columns.kept, updates)),
        }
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
