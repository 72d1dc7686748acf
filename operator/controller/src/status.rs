//! The status, with conditions as `kubectl wait`, Flux and Argo CD read them.

use k8s_openapi::{
    api::apps::v1::Deployment,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::ResourceExt;
use recogem_crds::{GRDeployment, Status};
use recogem_fleet::{Progress, Resolution};
use recogem_rollout::{Contact, Hold, Observed, Pod, State};

use crate::{OWNER_LABEL, Result};

/// Pods and stores write parts of the messages.
const MESSAGE_CHARS: usize = 2000;

pub(crate) struct Facts<'a> {
    pub seen: &'a Observed<'a>,
    pub resolution: &'a Resolution,
    pub workload: &'a Result<Deployment>,
    /// Why some pod cannot run.
    pub trouble: Option<String>,
}

pub(crate) fn of(owner: &GRDeployment, state: State, facts: &Facts) -> Status {
    let old = owner.status.clone().unwrap_or_default();
    let seen = facts.seen;
    let running = || seen.pods.iter().filter(|(_, pod)| !pod.terminating);
    // Kubernetes' word can be stale, so the pod's own counts too where it can be had.
    let answers = |pod: &Pod| pod.ready && (pod.contact != Contact::Live || pod.report.serving > 0);
    let ready = running().filter(|(name, pod)| state.members.contains(*name) && answers(pod));
    let ready = ready.count() as u32;
    let count = format!("{ready} of {} pods answer", seen.replicas);

    let progress = progress(&state, facts, ready, &count);
    let (reason, message) = match &progress {
        Progress::Done => ("UpToDate", ""),
        Progress::Underway(reason, message)
        | Progress::Resting(reason, message)
        | Progress::Stalled(reason, message) => (*reason, message.as_str()),
    };
    let available = ready >= seen.settings.min_available(seen.replicas);
    let stalled = matches!(progress, Progress::Stalled(..));
    let held = held(owner, &state, seen);
    let (held_reason, held_message) = held.clone().unwrap_or(("NotHeld", String::new()));
    let conditions = [
        ("Ready", available, if available { "Serving" } else { "TooFewPods" }, count.as_str()),
        ("Reconciling", matches!(progress, Progress::Underway(..)), reason, message),
        if stalled {
            ("Stalled", true, reason, message)
        } else {
            ("Stalled", false, "NotStalled", "")
        },
        ("Held", held.is_some(), held_reason, &held_message),
    ];
    let condition = |(kind, truth, reason, message): (&str, bool, &str, &str)| {
        let status = if truth { "True" } else { "False" };
        let same = old.condition(kind).filter(|old| old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.chars().take(MESSAGE_CHARS).collect(),
            observed_generation: owner.metadata.generation,
            last_transition_time: same
                .map_or_else(|| Time(Timestamp::now()), |old| old.last_transition_time.clone()),
        }
    };

    let mut status = Status {
        observed_generation: owner.metadata.generation.unwrap_or(0),
        conditions: conditions.map(condition).into(),
        replicas: running().count() as u32,
        ready_replicas: ready,
        selector: format!("{OWNER_LABEL}={}", owner.name_any()),
        ..old.clone()
    };
    if let Some(route) = state.route.as_ref().filter(|_| state.switching.is_none()) {
        status.version = Some(route.stable.name.clone());
        status.digest = Some(route.stable.digest.clone());
        status.epoch = Some(state.epoch);
    }
    Status { rollout: state, ..status }
}

fn progress(state: &State, facts: &Facts, ready: u32, count: &str) -> Progress {
    let deployment = match facts.workload {
        Ok(deployment) => deployment,
        Err(error) => return Progress::Stalled("WorkloadRefused", error.to_string()),
    };
    let rollout = match facts.seen.replicas {
        0 => Progress::Resting("ScaledToZero", "there is no pod to resolve the version".into()),
        _ => Progress::of(state, facts.seen, facts.resolution),
    };
    let status = deployment.status.clone().unwrap_or_default();
    let wanted = facts.seen.replicas;
    let settled = status.observed_generation == deployment.metadata.generation
        && [status.replicas, status.updated_replicas].map(|n| n.unwrap_or(0) as u32) == [wanted; 2]
        && ready == wanted;
    let waits_for_pods = match rollout {
        Progress::Done => true,
        Progress::Underway(..) => ready == 0,
        Progress::Resting(..) | Progress::Stalled(..) => false,
    };
    if settled || !waits_for_pods {
        return rollout;
    }
    let failed = status.conditions.iter().flatten().find(|condition| {
        let (kind, status) = (condition.type_.as_str(), condition.status.as_str());
        matches!((kind, status), ("ReplicaFailure", "True") | ("Progressing", "False"))
    });
    let unstaged = || {
        let route = state.route.as_ref()?;
        let mut pods = facts.seen.pods.iter();
        pods.find_map(|(name, pod)| Some(format!("pod {name}: {}", pod.failure(route)?)))
    };
    match (failed, facts.trouble.clone().or_else(unstaged)) {
        (Some(failed), why) => {
            Progress::Stalled("PodsFailing", why.or(failed.message.clone()).unwrap_or_default())
        }
        (None, Some(why)) => Progress::Underway("WaitingForPods", format!("{count}; {why}")),
        (None, None) if rollout == Progress::Done => {
            Progress::Underway("WaitingForPods", count.into())
        }
        (None, None) => rollout,
    }
}

fn held(owner: &GRDeployment, state: &State, seen: &Observed) -> Option<(&'static str, String)> {
    let (name, namespace) = (owner.name_any(), owner.namespace().unwrap_or_default());
    let command = |verb| format!("`recogem rollout {verb} {name} -n {namespace}`");
    let (resume, undo) = (command("resume"), command("undo"));
    Some(match state.hold(seen.wanted)? {
        Hold::Paused => (
            "Paused",
            format!("no new version or catalog reaches any user; {resume} ends the pause"),
        ),
        Hold::Canary(canary) => {
            let (name, rest) = (&canary.version.name, 100 - canary.percent);
            let message = format!(
                "{rest}% of users get no new catalog until {name} is promoted; {resume} takes it \
                 to its next step, and {undo} ends the canary"
            );
            ("Canary", message)
        }
        Hold::Barred(bar) => {
            let (name, part) = (&bar.version.name, bar.part);
            let message = format!(
                "nothing with the same {part} as {name} reaches any user, nor does its catalog; \
                 publish another, or run {resume} to try it again"
            );
            (bar.ground.word(), message)
        }
    })
}
