//! Decides when each of the directive's versions is staged, tried again, replayed on and dropped.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use recogem_api::control::{ShadowRequest, staging::State};
use tokio::time::{Instant, sleep};
use tonic::Status;
use tracing::Instrument;

use crate::{
    pod::{Client, Pod},
    snapshot::Snapshot,
    stage::Stager,
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(30);

enum Job {
    Stage(String),
    Shadow(ShadowRequest),
}

/// When a version first failed, and when to try it again.
struct Retry {
    since: Instant,
    at: Instant,
}

/// Ends only when the server is lost.
pub(crate) async fn keep_staged(pod: &Pod, client: Client) -> Result<Infallible, Status> {
    let stager = Stager::new(pod, client);
    tokio::select! {
        lost = drop_unlisted(pod, &stager) => lost,
        lost = run_jobs(pod, &stager) => lost,
    }
}

async fn drop_unlisted(pod: &Pod, stager: &Stager<'_>) -> Result<Infallible, Status> {
    let mut changes = pod.now.subscribe();
    loop {
        stager.drop_unlisted().await?;
        let _ = changes.changed().await;
    }
}

/// Versions are staged side by side, so that a takedown does not wait for a slow model.
async fn run_jobs(pod: &Pod, stager: &Stager<'_>) -> Result<Infallible, Status> {
    let run = async |job: Job| match job {
        Job::Stage(pair) => {
            stager.stage(&pair).instrument(pod.span("pull and stage")).await.map(|()| pair)
        }
        Job::Shadow(request) => {
            stager.shadow(&request).instrument(pod.span("shadow")).await.map(|()| request.digest)
        }
    };
    let (mut changes, mut store) = (pod.now.subscribe(), pod.config.store.clone());
    let (mut jobs, mut busy) = (FuturesUnordered::new(), HashSet::<String>::new());
    let mut retries: HashMap<String, Retry> = HashMap::new();
    loop {
        let now = changes.borrow_and_update().clone();
        retries.retain(|pair, _| retriable(&now, pair));
        for pair in now.directive.stage.iter().filter(|pair| retriable(&now, pair)) {
            let first = Retry { since: Instant::now(), at: Instant::now() + FIRST_RETRY };
            retries.entry(pair.clone()).or_insert(first);
        }
        // Untried versions go first, so one that crashes the server cannot block its own fix.
        let untried = |pair: &String| now.state(pair).is_none();
        let any_untried = now.wanted().any(untried);
        let due = |pair: &String| {
            let crashed = now.report.versions.get(pair).is_some_and(|version| version.crashed);
            retries.get(pair).is_some_and(|retry| retry.at <= Instant::now())
                && !(crashed && any_untried)
        };
        for pair in now.wanted().filter(|pair| untried(pair) || due(pair)) {
            if busy.insert(pair.clone()) {
                jobs.push(run(Job::Stage(pair.clone())));
            }
        }
        if let Some(request) =
            unshadowed(&now).filter(|request| busy.insert(request.digest.clone()))
        {
            jobs.push(run(Job::Shadow(request)));
        }
        tokio::select! {
            Some(ended) = jobs.next() => {
                let pair = ended?;
                if let Some(Retry { since, at }) = retries.get_mut(&pair) {
                    *at = Instant::now() + since.elapsed().clamp(FIRST_RETRY, LAST_RETRY);
                }
                busy.remove(&pair);
            }
            () = store.changed() => {
                let at = Instant::now();
                retries.values_mut().for_each(|retry| *retry = Retry { since: at, at });
            }
            _ = changes.changed() => {}
            () = sleep(FIRST_RETRY), if !retries.is_empty() => {}
        }
    }
}

/// A rejected candidate is the operator's to drop. A rejected version that the fleet serves has
/// passed on other pods, so this pod keeps trying.
fn retriable(now: &Snapshot, pair: &String) -> bool {
    let Snapshot { directive, .. } = now;
    directive.stage.contains(pair)
        && match now.state(pair) {
            Some(State::Failed(_)) => true,
            Some(State::Rejected(_)) => !now.is_candidate(pair),
            Some(State::Staged(_)) | None => false,
        }
}

fn unshadowed(now: &Snapshot) -> Option<ShadowRequest> {
    let request = now.directive.shadow.as_ref().filter(|_| now.report.serving > 0)?;
    (now.is_staged(&request.digest) && now.report.shadows.is_empty()).then(|| request.clone())
}
