//! What the state and a view of the fleet mean for its rollout, in words for people.

use std::fmt::Write;

use recogem_rollout::{Contact, Ground, Hold, Observed, Pod, Proposal, State};

use crate::Resolution;

/// How far the fleet is from serving what is wanted: a reason in one word, and a sentence.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Progress {
    Done,
    Underway(&'static str, String),
    /// It is where someone has asked it to stay.
    Resting(&'static str, String),
    /// It gets no further until something changes.
    Stalled(&'static str, String),
}

impl Progress {
    pub fn of(state: &State, seen: &Observed, resolution: &Resolution) -> Self {
        if let Some(proposal) = &state.proposal {
            return staging(state, seen, proposal);
        }
        if state.switching.is_some() {
            return Self::Underway("Switching", format!("switching to epoch {}", state.epoch));
        }
        if let Some(why) = &resolution.unresolved {
            return Self::Stalled("Unresolved", why.clone());
        }
        if let Some(Err(why)) = &resolution.found {
            return Self::Stalled("Rejected", why.clone());
        }
        match state.hold(seen.wanted) {
            Some(Hold::Paused) => Self::Resting("Paused", "rollouts are paused".into()),
            Some(Hold::Canary(canary)) => {
                let (name, percent) = (&canary.version.name, canary.percent);
                Self::Underway("Canary", format!("{name} is a canary for {percent}% of users"))
            }
            Some(Hold::Barred(bar)) => {
                let reason = bar.ground.word();
                let what = match bar.ground {
                    Ground::Rejected => "was rejected",
                    Ground::ShadowFailed => "failed the shadow check",
                    Ground::RolledBack => "was rolled back",
                    Ground::Undone => "was undone",
                };
                let mut message = format!("{} {what}: {}", bar.version.name, bar.reason);
                if let Some(wanted) = seen.wanted.filter(|v| v.digest != bar.version.digest) {
                    let _ = write!(message, "; {} has the same {}", wanted.name, bar.part);
                }
                match bar.ground {
                    Ground::Undone => Self::Resting(reason, message),
                    _ => Self::Stalled(reason, message),
                }
            }
            None if seen.wanted.is_some_and(|wanted| state.serves(wanted)) => Self::Done,
            None => Self::Underway("Resolving", "waiting for a pod to resolve the version".into()),
        }
    }
}

fn staging(state: &State, seen: &Observed, proposal: &Proposal) -> Progress {
    let name = &proposal.route.newest().name;
    let mut pods = seen.pods.iter().filter(|(_, pod)| !pod.terminating);
    if let Some((pod, why)) =
        pods.find_map(|(name, pod)| Some((name, pod.failure(&proposal.route)?)))
    {
        return Progress::Stalled("StageFailed", format!("pod {pod} cannot stage {name}: {why}"));
    }
    let late = seen.elapsed(proposal.since, seen.settings.stage_timeout_seconds);
    let missing = |pod: &Pod| pod.contact == Contact::Lost || late && !pod.holds(&proposal.route);
    let missing = state.members.iter().filter(|name| seen.pods.get(*name).is_some_and(missing));
    let missing: Vec<_> = missing.map(String::as_str).collect();
    let least = seen.settings.min_available(seen.replicas) as usize;
    if !missing.is_empty() && state.members.len() - missing.len() < least {
        let (count, first) = (missing.len(), missing[0]);
        let why = format!(
            "{count} pods, such as {first}, are out of reach or have not staged {name} in time, \
             and maxUnavailable does not allow fencing them"
        );
        return Progress::Stalled("PodsBehind", why);
    }
    match proposal.scouting.as_ref().and_then(|scouting| scouting.pod.as_ref()) {
        Some(pod) => Progress::Underway("Staging", format!("trying {name} on pod {pod} first")),
        None => Progress::Underway("Staging", format!("staging {name}")),
    }
}
