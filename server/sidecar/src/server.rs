//! Keeps the server on the directive's route, through its restarts.

use std::{convert::Infallible, time::Duration};

use recogem_api::{
    control::{
        AttachRequest, Directive, FenceRequest, Rejection, ReleaseRequest, Staging, SwitchRequest,
        TakeCountsRequest, runtime_client::RuntimeClient, staging::State,
    },
    trace,
};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status, transport::Endpoint};
use tracing::Instrument;

use crate::{
    pod::{Client, Pod, Propagate},
    schedule,
};

/// How many of the server's crashes are reported.
const CRASHES: usize = 16;

/// Connects to the server, and connects again whenever it is lost.
pub(crate) async fn attend(pod: &Pod) -> Infallible {
    let mut changes = pod.now.subscribe();
    let address = format!("unix://{}", pod.config.socket.display());
    loop {
        let directive = changes.borrow_and_update().directive.clone();
        match async { Endpoint::new(address.clone())?.connect().await }.await {
            Ok(channel) => {
                let mut client =
                    RuntimeClient::with_interceptor(channel, trace::propagate as Propagate);
                let Err(status) = converse(pod, client.clone()).await;
                tracing::warn!(why = status.message(), "lost the server");
                // A server that was told to shut down takes its socket with it.
                let gone = client.attach(AttachRequest {}).await.is_err();
                forget(pod, gone && pod.config.socket.exists());
            }
            // The next server starts fenced, and from this directive or a later one.
            Err(_) => confirm(pod, &directive, None),
        }
        let _ = timeout(Duration::from_millis(50), changes.changed()).await;
    }
}

async fn converse(pod: &Pod, mut client: Client) -> Result<Infallible, Status> {
    let mut alive = client.attach(AttachRequest {}).await?.into_inner();
    let ended = async {
        while alive.message().await?.is_some() {}
        Err(Status::unavailable("it has ended"))
    };
    tokio::select! {
        fault = ended => fault,
        fault = steer(pod, client.clone()) => fault,
        fault = schedule::keep_staged(pod, client.clone()) => fault,
        fault = count(pod, client) => fault,
    }
}

/// What a server had staged is gone with it. A crash is blamed on what it was staging, if anything.
fn forget(pod: &Pod, crashed: bool) {
    pod.edit(|now| {
        let (report, loading) = (&mut now.report, std::mem::take(&mut now.loading));
        report.versions.retain(|_, version| !matches!(version.state, Some(State::Staged(_))));
        match (crashed, loading.into_values().next(), std::mem::take(&mut report.serving)) {
            (true, Some(listed), _) => {
                let reason =
                    "the server stopped while staging it; see the server's previous log".into();
                let state = Some(State::Rejected(Rejection { reason, ..Rejection::default() }));
                report.versions.insert(listed, Staging { state, crashed });
            }
            (true, None, epoch @ 1..) => {
                report.crashes.push(epoch);
                report.crashes.drain(..report.crashes.len().saturating_sub(CRASHES));
            }
            _ => {}
        }
    });
}

/// Switches, releases or fences the server at each change of the directive.
async fn steer(pod: &Pod, mut client: Client) -> Result<Infallible, Status> {
    let mut changes = pod.now.subscribe();
    // Unknown at first: the server may have outlived the last sidecar, and must not be disturbed.
    let mut applied = None;
    let mut released = 0;
    loop {
        let directive = changes.borrow_and_update().directive.clone();
        let Directive { route, hold_millis, slow_millis, .. } = directive.clone();
        let mut wanted = route.map(|route| (route, slow_millis));
        if let Some((route, _)) = &wanted
            && applied.as_ref() != Some(&wanted)
        {
            let request = SwitchRequest { route: Some(route.clone()), hold_millis, slow_millis };
            match client.switch(request).instrument(pod.span("switch")).await {
                Ok(_) => {}
                // Not staged yet. Staging changes the report, which brings the loop back here.
                Err(status) if status.code() == Code::FailedPrecondition => wanted = None,
                Err(status) => return Err(status),
            }
        }
        if wanted.is_none() && applied != Some(None) {
            client.fence(FenceRequest {}).await?;
        }
        let serving = wanted.as_ref().map_or(0, |(route, _)| route.epoch);
        applied = Some(wanted);
        confirm(pod, &directive, Some(serving));
        if hold_millis == 0 && serving > released {
            let held = client.release(ReleaseRequest { epoch: serving });
            let held = held.instrument(pod.span("release")).await?.into_inner();
            pod.edit(|now| now.report.held_micros = held.held_micros);
            tracing::info!(epoch = serving, held_micros = held.held_micros, "serving");
            released = serving;
        }
        let _ = changes.changed().await;
    }
}

/// Reports that `directive` is in force. `serving` is the server's epoch: 0 if it is fenced, and
/// `None` if there is no server.
fn confirm(pod: &Pod, directive: &Directive, serving: Option<u64>) {
    pod.edit(|now| {
        let report = &mut now.report;
        (report.term, report.sequence) = (directive.term, directive.sequence);
        (report.told, report.serving) = (directive.epoch, serving.unwrap_or(0));
        report.memo = if directive.ahead { directive.memo.clone() } else { String::new() };
        report.server_down = serving.is_none();
        now.informed = true;
    });
}

/// Adds up what the watched version has answered, for automatic rollback.
async fn count(pod: &Pod, mut client: Client) -> Result<Infallible, Status> {
    loop {
        let mut taken = client.take_counts(TakeCountsRequest {}).await?.into_inner().counts;
        pod.edit(|now| {
            if let Some(counts) = taken.remove(&now.directive.count) {
                let sum = now.report.counts.get_or_insert_default();
                sum.requests += counts.requests;
                sum.errors += counts.errors;
                sum.slow += counts.slow;
            }
        });
        sleep(Duration::from_secs(1)).await;
    }
}
