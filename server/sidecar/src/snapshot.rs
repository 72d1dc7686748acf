//! The sidecar's directive and report at one moment, and the rules that follow from them.

use std::collections::{BTreeMap, BTreeSet};

use recogem_api::control::{Directive, Report, staging::State};

/// Directive and report change together, so the report never names a version that a directive has
/// dropped, and that the server may be about to free.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Snapshot {
    pub directive: Directive,
    pub report: Report,
    /// False until the sidecar has found out whether a server is running, and on what.
    pub informed: bool,
    /// Whether the directive is one that an earlier sidecar saved, and the operator has sent none since.
    pub resumed: bool,
    /// The versions that are being pulled or loaded.
    pub staging: BTreeSet<String>,
    /// Those that the last sidecar was staging when it died.
    pub quarantined: BTreeSet<String>,
    /// The versions that the server is staging or replaying requests on.
    pub loading: BTreeMap<Loading, String>,
}

/// What is new in a version that is being staged. A crash is blamed on a model before a catalog.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Loading {
    Model,
    Catalog,
}

impl Snapshot {
    /// `None` until the version has been tried.
    pub fn state(&self, listed: &str) -> Option<&State> {
        self.report.versions.get(listed)?.state.as_ref()
    }

    pub fn is_staged(&self, listed: &str) -> bool {
        matches!(self.state(listed), Some(State::Staged(_)))
    }

    /// Whether the version is on trial: the fleet does not serve it yet.
    pub fn is_candidate(&self, listed: &String) -> bool {
        self.directive.candidate == *listed || self.directive.candidates.contains(listed)
    }

    /// The versions to stage. A saved directive's candidates wait for the operator, and quarantined ones
    /// for longer: one may have killed the last sidecar, which could not record that.
    pub fn wanted(&self) -> impl Iterator<Item = &String> {
        let waits = |listed| self.resumed || self.quarantined.contains(listed);
        self.directive
            .stage
            .iter()
            .filter(move |&listed| !(waits(listed) && self.is_candidate(listed)))
    }

    /// What the next sidecar must quarantine if this one dies now.
    pub fn unfinished(&self) -> BTreeSet<&String> {
        self.staging.union(&self.quarantined).collect()
    }

    /// The part of the report that a restarted sidecar must not forget, or the same version would
    /// crash the server again.
    pub fn faults(&self) -> Report {
        let mut versions = self.report.versions.clone();
        versions.retain(|_, version| matches!(version.state, Some(State::Rejected(_))));
        Report { versions, crashes: self.report.crashes.clone(), ..Report::default() }
    }
}

/// The directive in force once `incoming` has arrived, unless that is older than `current`.
pub fn supersede(current: &Directive, mut incoming: Directive) -> Option<Directive> {
    let rank = |d: &Directive| (d.term, d.sequence, d.hold_millis == 0);
    if rank(&incoming) < rank(current) {
        return None;
    }
    incoming.ahead = incoming.epoch < current.epoch;
    if incoming.ahead || incoming.memo.is_empty() {
        incoming.memo.clone_from(&current.memo);
    }
    if incoming.ahead {
        // The operator has lost its state. Go on serving until it decides on a newer epoch.
        (incoming.epoch, incoming.route) = (current.epoch, current.route.clone());
        let served = current.route.iter().flat_map(|route| [&route.stable, &route.canary]);
        let served = served.filter(|digest| !digest.is_empty() && !incoming.stage.contains(digest));
        incoming.stage = served.chain(&incoming.stage).cloned().collect();
    }
    Some(incoming)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restarted_sidecar_stages_no_candidate_until_the_operator_asks_again() {
        let (stage, candidate) = (vec!["served".into(), "new".into()], "new".into());
        let directive = Directive { stage, candidate, ..Directive::default() };
        let mut now = Snapshot { directive, resumed: true, ..Snapshot::default() };
        assert_eq!(Vec::from_iter(now.wanted()), ["served"]);
        now.resumed = false;
        assert_eq!(Vec::from_iter(now.wanted()), ["served", "new"]);
    }
}
