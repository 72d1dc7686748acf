//! What a build starts from, and how its draft is moved onto the winner of a race.

use anyhow::{Result, ensure};
use recogem_contract::Digest;
use recogem_store::{Entry, Lineage, Store};
use recogem_version::{Blob, Documents, Draft, Manifest, Outline, gate, same_sids};

use crate::{CatalogUse, Recipe, base::fetch_catalog, guards};

/// The base of a build. A channel may pair one version's model with another's catalog.
pub(super) struct Start {
    source: Entry,
    /// The manifest that the parts which are kept come from.
    pub base: Manifest,
    taken: Taken,
}

/// Which of the source's versions make up the base.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Taken {
    /// Its model and its catalog.
    Both,
    /// Its catalog does not fit its model, which is built on with its own catalog. The channel goes
    /// on naming the newer one, so servers go on hiding what that has withdrawn.
    ModelAlone,
    /// Its catalog does not fit its model, and is edited in the version that it came with.
    CatalogAlone,
}

impl Start {
    pub async fn read(
        store: &Store,
        recipe: &Recipe<'_>,
        source: &Entry,
    ) -> Result<(Self, Outline)> {
        let model = &source.version.version;
        let own = store.outline(model.digest).await?;
        let (taken, outline) = match source.catalog.as_ref().map(|record| &record.version) {
            None => (Taken::Both, own),
            Some(other) => match combine(store, &own, other.digest).await? {
                Some(both) => (Taken::Both, both),
                None if recipe.catalog_use() == CatalogUse::Edited => {
                    ensure!(
                        recipe.checkpoint.is_none() && recipe.policy.is_none(),
                        "the catalog of {} does not fit the model of {}, so change the two in \
                         separate builds",
                        other.name,
                        model.name
                    );
                    (Taken::CatalogAlone, store.outline(other.digest).await?)
                }
                None => (Taken::ModelAlone, own),
            },
        };
        Ok((Self { source: source.clone(), base: outline.manifest.clone(), taken }, outline))
    }

    pub fn is_catalog_alone(&self) -> bool {
        self.taken == Taken::CatalogAlone
    }

    pub fn lineage(&self, recipe: &Recipe) -> Lineage {
        let catalog = match self.taken {
            Taken::ModelAlone => &self.source.version,
            Taken::Both | Taken::CatalogAlone => self.source.catalog_version(),
        };
        let kept = recipe.catalog_use() == CatalogUse::Kept;
        Lineage {
            after: self.source.latest(),
            inherited_catalog_time: kept.then_some(catalog.catalog_time),
        }
    }

    /// Makes `draft` what the recipe would give on `winner`, by changing only its manifest. Returns
    /// false if that takes another build, which also reports whatever does not fit.
    pub async fn rebase(
        &mut self,
        store: &Store,
        recipe: &Recipe<'_>,
        draft: &mut Draft,
        winner: &Entry,
    ) -> Result<bool> {
        if *winner == self.source {
            return Ok(true);
        }
        let same_catalog = winner.catalog == self.source.catalog;
        match self.taken {
            Taken::CatalogAlone if same_catalog => {}
            Taken::CatalogAlone => return Ok(false),
            Taken::Both if winner.catalog.is_some() => return Ok(false),
            Taken::ModelAlone if !same_catalog => return Ok(false),
            Taken::Both | Taken::ModelAlone => {
                let base = store.manifest(winner.version.version.digest).await?.0;
                let Some(manifest) = self.merge(store, recipe, draft, &base).await? else {
                    return Ok(false);
                };
                let documents = documents(store, draft, &manifest).await?;
                let Ok(outline) = gate(Digest::of(&documents.manifest), &documents) else {
                    return Ok(false);
                };
                (draft.outline, draft.manifest, self.base) = (outline, documents.manifest, base);
            }
        }
        self.source = winner.clone();
        Ok(true)
    }

    /// The draft's manifest, with the parts that it keeps taken from `new` in place of the base.
    async fn merge(
        &self,
        store: &Store,
        recipe: &Recipe<'_>,
        draft: &Draft,
        new: &Manifest,
    ) -> Result<Option<Manifest>> {
        let (old, mut merged) = (&self.base, draft.outline.manifest.clone());
        let frame = |m: &Manifest| {
            (m.graph, m.policy, m.contract, m.tokenizer, m.prompt, m.catalog.tokens.clone())
        };
        if frame(old) != frame(new) {
            return Ok(None);
        }
        if recipe.checkpoint.is_none() {
            (merged.weights, merged.sid_space) = (new.weights.clone(), new.sid_space.clone());
        }
        let fits = match recipe.catalog_use() {
            _ if old.catalog == new.catalog => true,
            CatalogUse::Kept => {
                merged.catalog = new.catalog.clone();
                // The winner checked its catalog against its own contract, and no other.
                merged.contract == new.contract
            }
            CatalogUse::Edited => false,
            CatalogUse::Replaced => {
                // The file was read with the columns of `old`, and the winner may have hidden one.
                old.catalog.columns.reads_like(&new.catalog.columns)
                    && guards::check_columns(&new.catalog.columns, &merged.catalog.columns).is_ok()
                    && (recipe.force || self.can_follow(store, &merged, new).await?)
            }
        };
        Ok(fits.then_some(merged))
    }

    /// Whether the catalog of `ours`, which could follow the base's, can follow that of `new`.
    async fn can_follow(&self, store: &Store, ours: &Manifest, new: &Manifest) -> Result<bool> {
        let trie = |manifest: &Manifest| -> Vec<Blob> {
            let parts = manifest.catalog.parts.iter();
            parts.filter(|(name, _)| name.starts_with("trie.")).map(|(_, blob)| *blob).collect()
        };
        // A new quantizer brings both other weights and other SIDs, and `ours` may bring its own.
        if new.weights == self.base.weights
            || trie(new) == trie(&self.base)
            || ours.weights != new.weights
        {
            return Ok(true);
        }
        let (theirs, ours) =
            (fetch_catalog(store, &new.catalog).await?, fetch_catalog(store, &ours.catalog).await?);
        Ok(guards::check_continuity(&theirs, &ours).is_ok())
    }
}

/// The documents of `manifest`, which has the graph, policy and contract of `draft`.
async fn documents(store: &Store, draft: &Draft, manifest: &Manifest) -> Result<Documents> {
    let read = async |blob: Blob, what| match draft.blobs.get(&blob.digest) {
        Some(content) => anyhow::Ok(content.read()?),
        None => Ok(store.read(blob, what).await?),
    };
    Ok(Documents {
        manifest: serde_json::to_vec(manifest)?.into(),
        graph: read(manifest.graph, "the graph").await?,
        policy: read(manifest.policy, "the policy").await?,
        contract: read(manifest.contract, "the contract").await?,
    })
}

/// `model` with the catalog of the version `other`, if a server would take that catalog whole.
async fn combine(store: &Store, model: &Outline, other: Digest) -> Result<Option<Outline>> {
    let other = store.manifest(other).await?.0;
    let manifest = Manifest { catalog: other.catalog.clone(), ..model.manifest.clone() };
    let documents = Documents {
        manifest: serde_json::to_vec(&manifest)?.into(),
        ..store.documents(model.digest).await?
    };
    let Ok(both) = gate(Digest::of(&documents.manifest), &documents) else { return Ok(None) };
    let own = fetch_catalog(store, &model.manifest.catalog).await?;
    let newer = fetch_catalog(store, &other.catalog).await?;
    model.check_catalog(&own)?;
    let fits =
        both.check_catalog(&newer).is_ok() && same_sids(&model.manifest, &own, &other, &newer);
    Ok(fits.then_some(both))
}
