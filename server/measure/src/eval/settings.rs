//! What is evaluated, and how.

use std::sync::Arc;

use recogem_api::v1::RecommendRequest;
use recogem_contract::{Flow, Precision};
use recogem_runtime::{Runtime, flow_named};
use recogem_version::Version;
use serde::Serialize;

/// What counts as one rank, and as a hit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum By {
    Sid,
    Item,
}

pub struct Settings {
    /// If empty, the usual cutoffs, lowered to what the answers can fill.
    pub cutoffs: Vec<usize>,
    pub by: By,
    /// For cases that name no `top_k` of their own.
    pub top_k: Option<u32>,
    pub exclude_history: bool,
}

impl Settings {
    /// How many ranks of an answer count.
    pub(super) fn ranks(&self) -> usize {
        self.cutoffs.iter().copied().max().unwrap_or(0)
    }

    /// A case's request, as it is sent to `subject`.
    pub(super) fn request(&self, subject: &Subject, own: RecommendRequest) -> RecommendRequest {
        RecommendRequest {
            beam: own.beam.or(subject.beam.filter(|_| own.candidates.is_none())),
            top_k: own.top_k.or(self.top_k),
            exclude_history: own.exclude_history.or(self.exclude_history.then_some(true)),
            profile: subject.profile.clone().unwrap_or(own.profile),
            ..own
        }
    }
}

/// A version, a runtime that serves it, and how it is asked.
pub struct Subject {
    pub version: Version,
    pub runtime: Runtime,
    /// Replaces each case's own profile.
    pub profile: Option<String>,
    /// For cases that name no beam of their own.
    pub beam: Option<u32>,
}

impl Subject {
    pub fn on_cpu(&self) -> bool {
        self.runtime.device() == "cpu"
    }

    /// The flow of a profile. The runtime refuses an unknown one, and lists those that there are.
    pub(super) fn flow(&self, profile: &str) -> Option<&Flow> {
        let contract = &self.version.plan.contract;
        contract.flows.get(flow_named(contract, profile).ok()?)
    }

    fn own_flow(&self) -> Option<&Flow> {
        self.flow(self.profile.as_deref().unwrap_or_default())
    }

    /// The beam of its widest step.
    pub fn widest_beam(&self) -> Option<usize> {
        self.beam.map(|beam| beam as usize).or(self.own_flow().map(Flow::widest))
    }

    /// What it computes in.
    pub fn precision(&self) -> &'static str {
        let steps = self.own_flow().map_or(&[][..], |flow| &flow.steps);
        match steps.iter().filter(|step| step.precision == Precision::Fp8).count() {
            _ if self.on_cpu() => "f32",
            0 => "bf16",
            count if count == steps.len() => "fp8",
            _ => "mixed",
        }
    }
}

/// The number of the subject that searches the most rows. Of several, it is the first of those that
/// compute most precisely.
pub fn widest(subjects: &[Subject]) -> usize {
    let merit = |subject: &Subject| {
        let steps = subject.own_flow().map_or(&[][..], |flow| &flow.steps);
        let cap = subject.beam.map_or(usize::MAX, |beam| beam as usize);
        let rows: usize = steps.iter().map(|step| step.survivors.min(cap)).sum();
        (rows, steps.iter().filter(|step| step.precision != Precision::Fp8).count())
    };
    (0..subjects.len()).rev().max_by_key(|&number| merit(&subjects[number])).unwrap_or(0)
}

/// `version` as if each profile of its policy had this `precision`. No weight depends on it.
pub fn in_precision(mut version: Version, precision: Precision) -> Version {
    let flows = &mut Arc::make_mut(&mut version.plan).contract.flows;
    flows.iter_mut().flat_map(|flow| &mut flow.steps).for_each(|step| step.precision = precision);
    version
}
