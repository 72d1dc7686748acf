//! Building into a store, where others publish too.

mod start;
mod withdrawals;

use anyhow::{Result, bail};
use recogem_contract::{Digest, Plan};
use recogem_store::{Error, Head, Published, Reference, Store, Target, Upload};
use recogem_version::{CatalogEntry, Draft, Engine, Manifest, Outline};
use start::Start;
use withdrawals::carry_over;

use crate::{Base, Built, CatalogUse, Recipe, Update, base::read_base};

/// Where a recipe's version goes, and where the parts that it leaves out come from.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub store: &'a Store,
    pub from: Option<&'a Reference>,
    /// The channel to point at the new version.
    pub channel: Option<&'a str>,
}

impl Destination<'_> {
    /// Builds and publishes. If another publisher moves the channel meanwhile, the version gets that
    /// one's changes too. `compile` gives the engines to publish beside it. The build itself blocks.
    pub async fn publish(
        &self,
        recipe: Recipe<'_>,
        compile: impl Fn(&Plan) -> Result<Vec<Engine>>,
    ) -> Result<(Built, Published)> {
        let store = self.store;
        let build = |base: Option<&Base>| {
            let mut built = Recipe { base, ..recipe }.build()?;
            built.draft.engines = compile(&built.draft.outline.plan)?;
            anyhow::Ok(built)
        };
        let Some(from) = self.from else {
            let built = build(None)?;
            let published = store.publish(&built.draft, self.channel).await?;
            return Ok((built, published));
        };
        // The catalog that was on the channel when the build began.
        let mut first = None;
        loop {
            let source = store.look_up(from).await?;
            let prepare = async {
                let (start, outline) = Start::read(store, &recipe, &source).await?;
                if let Some(channel) = self.channel.filter(|_| !self.follows_channel()) {
                    self.check_undoes_nothing(&recipe, &start, &store.head(channel).await?).await?;
                }
                let built = build(Some(&read_base(store, &recipe, outline).await?))?;
                let upload = store.upload(&built.draft).await?;
                anyhow::Ok((start, built, upload))
            };
            let (start, mut built, mut upload) = store.holding(&source, Box::pin(prepare)).await?;
            let first = first.get_or_insert_with(|| start.base.catalog.clone()).clone();
            let commit = self.commit(&recipe, start, first, &mut built.draft, &mut upload);
            let published = Box::pin(commit).await;
            upload.release().await;
            if let Some(published) = published? {
                return Ok((built, published));
            }
        }
    }

    /// The version that a recipe would now be built on. If a channel's catalog does not fit its
    /// model, a recipe that `edits` the catalog is built on the catalog's version, and any other on
    /// the model's.
    pub async fn base(&self, edits: bool) -> Result<Option<Outline>> {
        let Some(from) = self.from else { return Ok(None) };
        let recipe = Recipe { update: edits.then_some(Update::Withdraw(&[])), ..Recipe::default() };
        Ok(Some(Start::read(self.store, &recipe, &self.store.look_up(from).await?).await?.1))
    }

    /// Whether the channel that is built on is the one that is moved.
    fn follows_channel(&self) -> bool {
        matches!(self.from, Some(Reference::Channel(name)) if Some(name.as_str()) == self.channel)
    }

    /// Tries until it wins the channel. `None` if the channel has changed so that the draft must be
    /// built again. A whole new catalog keeps what has been withdrawn since the catalog `seen`.
    async fn commit(
        &self,
        recipe: &Recipe<'_>,
        mut start: Start,
        mut seen: CatalogEntry,
        draft: &mut Draft,
        upload: &mut Upload<'_>,
    ) -> Result<Option<Published>> {
        let Some(channel) = self.channel else {
            return Ok(Some(upload.commit(draft, start.lineage(recipe), Target::NoChannel).await?));
        };
        loop {
            let head = self.store.head(channel).await?;
            let mut target = Target::After(&head);
            if self.follows_channel() {
                let Some(entry) = &head.entry else { return Ok(None) };
                if !start.rebase(self.store, recipe, draft, entry).await? {
                    return Ok(None);
                }
                if let Some(listing) = recipe.catalog {
                    let catalogs = [&seen, &start.base.catalog];
                    if let Some(amended) = carry_over(self.store, listing, draft, catalogs).await? {
                        upload.replace(&amended).await?;
                        *draft = amended;
                    }
                    seen = start.base.catalog.clone();
                }
                if start.is_catalog_alone() {
                    target = Target::CatalogAfter(&head);
                }
            } else {
                self.check_undoes_nothing(recipe, &start, &head).await?;
            }
            match upload.commit(draft, start.lineage(recipe), target).await {
                Err(Error::Moved(_)) => continue,
                published => return Ok(Some(published?)),
            }
        }
    }

    /// Refuses to keep a part of the base that the channel has replaced.
    async fn check_undoes_nothing(
        &self,
        recipe: &Recipe<'_>,
        start: &Start,
        Head { channel, entry, .. }: &Head,
    ) -> Result<()> {
        let Some(entry) = entry else { return Ok(()) };
        let (model, catalog) = (&entry.version.version, &entry.catalog_version().version);
        let keeps_catalog = recipe.catalog_use() != CatalogUse::Replaced;
        type DigestOf = fn(&Manifest) -> Digest;
        let parts: [(_, _, _, DigestOf); 3] = [
            ("weights", recipe.checkpoint.is_none(), model, Manifest::weights_digest),
            ("catalog", keeps_catalog, catalog, Manifest::catalog_digest),
            ("policy", recipe.policy.is_none(), model, |manifest| manifest.policy.digest),
        ];
        for (part, kept, current, digest) in parts {
            if kept && digest(&start.base) != digest(&self.store.manifest(current.digest).await?.0)
            {
                bail!(
                    "channel {channel} points at {}, whose {part} a build on {} would undo. Use \
                     --from-channel {channel}, or leave out --channel and promote the result",
                    current.name,
                    start.base.name
                );
            }
        }
        Ok(())
    }
}
