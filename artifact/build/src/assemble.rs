//! The steps of a build, from scratch or on top of a published version.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use recogem_contract::{Digest, Plan};
use recogem_version::{
    Blob, Content, Documents, Draft, FORMAT, Manifest, TensorEntry, check_name, gate,
};
use serde::Serialize;

use crate::{
    Base, Built, Checkpoint, Recipe, catalog::BuiltCatalog, checkpoint::Model, prompt::Prompted,
    tensors,
};

/// The blobs that a build has made.
#[derive(Default)]
struct Blobs(BTreeMap<Digest, Content>);

impl Blobs {
    fn add(&mut self, bytes: &Bytes) -> Blob {
        let blob = Blob::of(bytes);
        self.0.insert(blob.digest, Content::Memory(bytes.clone()));
        blob
    }
}

fn json(value: &impl Serialize) -> Result<Bytes> {
    Ok(serde_json::to_vec(value)?.into())
}

impl Recipe<'_> {
    /// Imports the model's graph, plans the steps, binds the tensors and indexes the catalog.
    pub fn build(&self) -> Result<Built> {
        check_name(self.name).map_err(|why| anyhow!(why))?;
        let inherited = self.base.map(|base| &base.outline.graph);
        let model = self.checkpoint.map(|new| new.model(inherited)).transpose()?;
        let (graph, tokenizer, sid_space) = match self.checkpoint.zip(model.as_ref()) {
            Some((new, Model { graph, .. })) => {
                let refitted = self.base.filter(|base| base.outline.graph == *graph);
                let tokenizer = match refitted {
                    Some(base) if !new.has_tokenizer() => &base.tokenizer,
                    _ => &new.tokenizer,
                };
                (graph, tokenizer, new.sid_space.as_deref().or(self.sid_space).map(String::from))
            }
            None => {
                let Base { outline, tokenizer, .. } = self.base_for("a checkpoint")?;
                (&outline.graph, tokenizer, outline.manifest.sid_space.clone())
            }
        };
        let policy = match self.policy {
            Some(policy) => policy,
            None => &self.base_for("a policy")?.outline.policy,
        };
        let tokenizer = tokenizer.as_ref().filter(|_| graph.codes.is_none());
        if graph.codes.is_none() && !policy.has_token_ids() {
            self.checkpoint.map_or(Ok(()), Checkpoint::check_tokenizer)?;
        }
        let tokens = self.catalog_tokens();
        let kept =
            self.base.filter(|_| self.policy.is_none()).map(|base| &base.outline.plan.contract);
        let prompted = Prompted::new(graph, tokenizer, policy, tokens.as_deref(), kept)?;
        let plan = Plan::new(graph, policy, prompted.as_ref().map(|p| &p.vocabulary))?;
        if let Some(prompted) = &prompted {
            prompted.template.check(&plan)?;
        }
        crate::prompt::check_exclude_history(&plan.contract)?;
        self.check_contract(&plan)?;

        let mut blobs = Blobs::default();
        let spellings = prompted.as_ref().and_then(|prompted| prompted.spellings.as_deref());
        let weights = self.weights(model.as_ref(), &plan, &mut blobs)?;
        // A checkpoint that is given again unchanged keeps the weights too.
        let same_weights = self.base.is_some_and(|base| base.outline.manifest.weights == weights);
        let BuiltCatalog { entry, blobs: parts, whole: catalog, rows } =
            self.build_catalog(&plan.contract, spellings, same_weights)?;
        blobs.0.extend(parts.into_iter().map(|(digest, bytes)| (digest, Content::Memory(bytes))));
        let (graph, policy_json, contract) = (json(graph)?, json(policy)?, json(&plan.contract)?);
        let template = prompted.as_ref().map(|prompted| json(&prompted.template)).transpose()?;
        let manifest = json(&Manifest {
            format: FORMAT,
            name: self.name.into(),
            graph: blobs.add(&graph),
            policy: blobs.add(&policy_json),
            contract: blobs.add(&contract),
            weights,
            sid_space,
            tokenizer: tokenizer.map(|tokenizer| blobs.add(tokenizer)),
            prompt: template.map(|template| blobs.add(&template)),
            catalog: entry,
        })?;

        let documents = Documents { manifest, graph, policy: policy_json, contract };
        let outline = gate(Digest::of(&documents.manifest), &documents)?;
        catalog.iter().try_for_each(|catalog| outline.check_catalog(catalog))?;
        rows.iter().try_for_each(|rows| outline.check_update(rows))?;
        let example = |flow| prompted.as_ref()?.example(catalog.as_ref()?, flow);
        let profiles = plan.contract.flows.iter().enumerate().skip(1);
        let profiles = profiles.filter_map(|(at, flow)| Some((flow.name.clone(), example(at)?)));
        let mut checkpoint_notes = model.map(|model| model.notes).unwrap_or_default();
        checkpoint_notes.extend(prompted.as_ref().and_then(Prompted::note));
        let (manifest, engines) = (documents.manifest, Vec::new());
        let draft = Draft { outline, manifest, blobs: blobs.0, engines };
        Ok(Built {
            draft,
            example: example(0),
            profile_examples: profiles.collect(),
            checkpoint_notes,
        })
    }

    /// Pods swap weights and catalogs under the contract that they run.
    fn check_contract(&self, plan: &Plan) -> Result<()> {
        let Some(base) = self.base.filter(|_| self.policy.is_none()) else { return Ok(()) };
        let (old, new) = (&base.outline.plan.contract, &plan.contract);
        let reshaped =
            new.weights.iter().find(|(name, shape)| old.weights.get(*name) != Some(shape));
        let difference = match reshaped {
            _ if old == new => return Ok(()),
            Some((name, shape)) => format!("it has no tensor `{name}` of shape {shape:?}"),
            None if old.graph != new.graph => "its model has another config".into(),
            None => "its SIDs or its prompt have other tokens".into(),
        };
        bail!(
            "this does not fit the contract of {}: {difference}. Pass --policy too, to bring a \
             new contract",
            base.outline.manifest.name
        )
    }

    fn weights(
        &self,
        model: Option<&Model>,
        plan: &Plan,
        blobs: &mut Blobs,
    ) -> Result<BTreeMap<String, TensorEntry>> {
        let Some(model) = model else {
            return Ok(self.base_for("a checkpoint")?.outline.manifest.weights.clone());
        };
        let progress = |done, total| self.report("checking weights", done, total);
        let bound = tensors::bind(model, &plan.contract, progress)?;
        let keep = |(name, (entry, content)): (String, (TensorEntry, Content))| {
            blobs.0.insert(entry.blob.digest, content);
            (name, entry)
        };
        Ok(bound.into_iter().map(keep).collect())
    }
}
