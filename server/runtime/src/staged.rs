//! The gate's last part: a version is loaded on the device, and must answer probe requests.

use std::{
    borrow::Borrow,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use recogem_api::v1::RecommendRequest;
use recogem_contract::{Contract, Flow, Mask};
use recogem_engine::{Artifacts, Device, Model, Query, Ranking, Rules};
use recogem_version::{Part, Version, check_memory};

use crate::{
    card_check::Expected,
    context::context,
    items::{boost_table, column},
    slots::make_up_slots,
};

/// Why a version was not staged. The live versions go on serving unless the device failed.
#[derive(Debug, thiserror::Error)]
pub enum StageError {
    #[error(transparent)]
    Version(#[from] recogem_version::Error),
    #[error(transparent)]
    Engine(#[from] recogem_engine::Error),
    #[error("this server's engine failed earlier: {0}")]
    Broken(String),
    #[error(transparent)]
    Switch(#[from] crate::SwitchError),
}

impl StageError {
    /// Whether freeing another version may let this one in.
    pub fn is_lack_of_room(&self) -> bool {
        matches!(
            self,
            Self::Version(recogem_version::Error::Memory(_))
                | Self::Engine(recogem_engine::Error::NoRoom(_))
        )
    }
}

/// A version that is ready to answer.
pub(crate) struct Staged {
    pub version: Version,
    pub model: Box<dyn Model>,
    pub since: Instant,
    /// How long the slowest probe request took, which sets when a batch counts as hung.
    pub probe_time: Duration,
}

impl Borrow<Version> for Staged {
    fn borrow(&self) -> &Version {
        &self.version
    }
}

impl Staged {
    /// Loads and probes a version. If `exact` is given, the answers must also be close to its f32 ones.
    pub fn new(
        device: &dyn Device,
        exact: Option<&dyn Device>,
        version: Version,
    ) -> Result<Self, StageError> {
        let stage = || {
            version.catalog.prepare_filters();
            let artifacts = artifacts(&version);
            check_memory(device.host_bytes(&artifacts)).map_err(recogem_version::Error::from)?;
            let expect = |exact| Expected::new(exact, &artifacts, &version.catalog);
            let (model, expected) = thread::scope(|scope| {
                let expected = exact.map(|exact| scope.spawn(move || expect(exact)));
                let model = device.stage(&artifacts);
                (model, expected.map(|job| job.join().unwrap_or_else(|why| resume_unwind(why))))
            });
            let (model, expected) = (model?, expected.transpose()?);
            let mut staged =
                Self { version, model, since: Instant::now(), probe_time: Duration::ZERO };
            staged.probe_time = staged.probe()?;
            expected.map_or(Ok(()), |expected| expected.check(&*staged.model, &artifacts))?;
            Ok(staged)
        };
        let panicked = recogem_engine::Error::Unsupported("the engine panicked on it".into());
        catch_unwind(AssertUnwindSafe(stage)).unwrap_or(Err(panicked.into()))
    }

    pub fn contract(&self) -> &Contract {
        &self.version.plan.contract
    }

    /// Puts the fixed start of each profile's prompt into the context cache.
    pub fn compute_templates(&self) -> Result<(), StageError> {
        let flows = self.contract().flows.iter().filter(|_| self.version.prompt.is_some());
        for (number, flow) in flows.enumerate() {
            let mut request = RecommendRequest { profile: flow.name.clone(), ..Default::default() };
            make_up_slots(&self.version, &mut request);
            // A prompt that is nothing without a history has no fixed start.
            let Ok(context) = context(&self.version, &request, number) else { continue };
            let rules = Rules { reuses_context: true, ..Rules::default() };
            let query = Query { inputs: context.inputs, beam: 1, rules };
            if query.check(self.contract(), flow, self.version.catalog.trie().items).is_ok() {
                self.model.search(number, &[&query])?;
            }
        }
        Ok(())
    }

    fn probe(&self) -> Result<Duration, StageError> {
        let (contract, mut slowest) = (self.contract(), Duration::ZERO);
        for (number, flow) in contract.flows.iter().enumerate() {
            let query = |beam, events: usize, mask| {
                let rules = Rules { mask, ..Rules::default() };
                Query { beam, rules, ..Query::synthetic(contract, number as u64, |_| events) }
            };
            // Only the smallest has the flow's filter, which may leave nothing to judge the model by.
            let smallest = query(1, 1, self.prepare(flow));
            for query in [smallest, query(flow.widest(), usize::MAX, None)] {
                let start = Instant::now();
                let rankings = self.model.search(number, &[&query])?;
                slowest = slowest.max(start.elapsed());
                let mask = query.rules.mask.as_deref();
                rankings.iter().try_for_each(|ranking| self.check(flow, mask, ranking))?;
            }
        }
        Ok(slowest)
    }

    /// Works out what the flow's first request would otherwise wait for, and gives its filter's mask.
    fn prepare(&self, flow: &Flow) -> Option<Arc<Mask>> {
        let catalog = &self.version.catalog;
        if let Some(by) = &flow.shared.by {
            let _ = column(catalog, by).order(flow.shared.lowest);
        }
        let selection = catalog.select([flow.filter.as_ref()?]);
        Some(catalog.mask(&selection.expect("the gate has tried the policy's filters")))
    }

    fn check(
        &self,
        flow: &Flow,
        mask: Option<&Mask>,
        ranking: &Ranking,
    ) -> Result<(), recogem_version::Error> {
        let trie = self.version.catalog.trie();
        let allowed =
            |ranks: Range<u32>| mask.map_or(ranks.len(), |mask| mask.count(ranks) as usize);
        let (part, why) = if flow.constrain && trie.items == 0 {
            (Part::Catalog, "none of its items is available")
        } else if ranking.scores.is_empty() && mask.is_none_or(|mask| mask.allowed() > 0) {
            (Part::Weights, "a probe request got no finite score, so the model's values overflow")
        } else if flow.constrain && ranking.iter().any(|(sid, _)| allowed(trie.ranks_of(sid)) == 0)
        {
            (Part::Catalog, "a probe request got a SID that has no item")
        } else {
            return Ok(());
        };
        Err(recogem_version::Error::Invalid { part, why: why.into() })
    }
}

/// The parts of a version that an engine stages.
pub fn artifacts(version: &Version) -> Artifacts {
    let boosts = version.plan.contract.flows.iter().filter_map(|flow| flow.boost.as_ref());
    Artifacts {
        plan: version.plan.clone(),
        weights: version.weights.clone(),
        trie: version.catalog.trie().clone(),
        catalog: version.catalog_origin.content,
        filterable: crate::exclusions::needs_masks(
            !version.catalog.schema().kept.is_empty(),
            version.catalog.available(),
        ),
        boosts: boosts
            .map(|boost| (boost.clone(), boost_table(&version.catalog, boost).clone()))
            .collect(),
        engines: version.engines.clone(),
    }
}
