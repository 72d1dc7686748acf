//! A model's shape with random weights, for timing without a checkpoint.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use recogem_contract::{Digest, Level, PerStep, Plan, Policy, Precision, Trie, Vocabulary};
use recogem_engine::{Artifacts, benchmark::BenchDevice};
use serde::Deserialize;

use crate::{Staged, Sweep, weights};

/// One entry of a workloads file. The PyTorch peer reads the same file.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub beam: usize,
    /// For a model of tokens, every one of which is then a code on each level.
    levels: Option<usize>,
    /// For a model of tokens, the prompt lengths to time.
    #[serde(default)]
    pub context: Vec<usize>,
    /// The checkpoint's `config.json`.
    config: serde_json::Value,
}

impl Workload {
    pub const BUILT_IN: &str = include_str!("../workloads.json");

    pub fn find(json: &str, name: &str) -> Result<Self> {
        let mut all: BTreeMap<String, Self> = serde_json::from_str(json)?;
        all.remove(name).with_context(|| {
            format!("no workload is named {name:?}; there are {:?}", Vec::from_iter(all.keys()))
        })
    }

    /// An unconstrained search. `policy` gives the rest.
    pub fn plan(&self, policy: &Policy) -> Result<Plan> {
        let graph = recogem_family::import(&self.config, &BTreeMap::new())?;
        let vocabulary = || {
            let codes = self.config["vocab_size"].as_u64()? as usize;
            let (levels, max_context) =
                (vec![Level { codes, tokens: None }; self.levels?], *self.context.iter().max()?);
            Some(Vocabulary { levels, suffix: Vec::new(), max_context })
        };
        let policy = Policy { beam: PerStep::All(self.beam), constrain: false, ..policy.clone() };
        Ok(Plan::new(&graph, &policy, vocabulary().as_ref())?)
    }

    /// With random weights and an empty catalog.
    pub fn randomized(plan: Plan) -> Artifacts {
        Artifacts {
            weights: weights::random(&plan),
            trie: Trie::from_sorted(plan.contract.levels.len(), []),
            plan: Arc::new(plan),
            catalog: Digest::of(&[]),
            filterable: false,
            boosts: BTreeMap::new(),
            engines: Vec::new(),
        }
    }

    /// A sweep without context lengths takes the workload's.
    pub fn stage(
        mut self,
        device: &dyn BenchDevice,
        precision: Precision,
        sweep: &Sweep,
    ) -> Result<Staged> {
        if !sweep.contexts.is_empty() {
            self.context.clone_from(&sweep.contexts);
        }
        let artifacts = Self::randomized(self.plan(&policy(precision, &sweep.batches))?);
        Staged::new(device, &artifacts, &Sweep { contexts: self.context, ..sweep.clone() })
    }
}

pub(crate) fn policy(precision: Precision, batches: &[usize]) -> Policy {
    let policy = Policy { precision: PerStep::All(precision), ..Policy::default() };
    Policy { max_batch: batches.iter().copied().max().unwrap_or(policy.max_batch), ..policy }
}
