//! Clients that record every call, and the check of those calls for stale answers.

use std::{
    error::Error,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use recogem_api::v1::{RecommendRequest, RecommendResponse, recommender_client::RecommenderClient};
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, transport::Endpoint};

/// Clients that each send one request after another, over a connection of their own.
#[derive(Debug, Clone, Default)]
pub struct Clients {
    /// One client for each entry.
    pub targets: Vec<SocketAddr>,
    /// Sent in turn.
    pub requests: Vec<RecommendRequest>,
    /// Between an answer and the next request.
    pub pause: Duration,
    /// How long to retry a refusal or a broken connection, on a new connection.
    pub patience: Duration,
    /// Whether requests carry the newest epoch that any client has seen.
    pub min_epoch: bool,
}

#[derive(Debug)]
pub struct Call {
    /// Indices into `targets` and `requests`.
    pub client: usize,
    pub request: usize,
    pub retries: u32,
    /// Of the last try.
    pub start: Instant,
    pub end: Instant,
    pub answer: Result<RecommendResponse, Status>,
}

pub struct Load {
    tasks: JoinSet<Vec<Call>>,
    shared: Arc<Shared>,
}

struct Shared {
    clients: Clients,
    newest: AtomicU64,
    calls: Vec<AtomicU64>,
    stop: CancellationToken,
}

impl Load {
    pub fn start(clients: Clients) -> Self {
        let calls = clients.targets.iter().map(|_| AtomicU64::new(0)).collect();
        let shared =
            Arc::new(Shared { clients, calls, newest: 0.into(), stop: Default::default() });
        let clients = (0..shared.calls.len()).map(|index| client(shared.clone(), index));
        Self { tasks: clients.collect(), shared }
    }

    /// Waits until every client has made `count` more calls.
    pub async fn advance(&self, count: u64) {
        let goals: Vec<_> = self.shared.calls.iter().map(|n| n.load(SeqCst) + count).collect();
        while self.shared.calls.iter().zip(&goals).any(|(n, goal)| n.load(SeqCst) < *goal) {
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Lets the calls under way end, and returns all in the order in which they started.
    pub async fn finish(self) -> Vec<Call> {
        self.shared.stop.cancel();
        let mut calls: Vec<_> = self.tasks.join_all().await.into_iter().flatten().collect();
        calls.sort_by_key(|call| call.start);
        calls
    }
}

async fn client(shared: Arc<Shared>, client: usize) -> Vec<Call> {
    let Clients { targets, requests, pause, patience, min_epoch } = &shared.clients;
    let endpoint = Endpoint::from_shared(format!("http://{}", targets[client]))
        .expect("a socket address makes a URL")
        .connect_timeout(Duration::from_secs(2))
        .timeout(Duration::from_secs(10));
    let mut connection = RecommenderClient::new(endpoint.connect_lazy());
    let mut calls = Vec::new();
    // Spread out, or the clients would all send at the same moments.
    sleep(pause.mul_f64(client as f64 / targets.len() as f64)).await;
    while !shared.stop.is_cancelled() {
        let request = (client + calls.len()) % requests.len();
        let (began, mut retries, mut resent) = (Instant::now(), 0, false);
        calls.push(loop {
            let start = Instant::now();
            let min_epoch = if *min_epoch { shared.newest.load(SeqCst) } else { 0 };
            let sent = RecommendRequest { min_epoch, ..requests[request].clone() };
            let answer = connection.recommend(sent).await.map(tonic::Response::into_inner);
            match &answer {
                Ok(answer) => _ = shared.newest.fetch_max(answer.epoch, SeqCst),
                Err(status) if unsent(status) && !resent => {
                    resent = true;
                    continue;
                }
                Err(status) if retryable(status) && began.elapsed() < *patience => {
                    sleep(Duration::from_millis(50)).await;
                    connection = RecommenderClient::new(endpoint.connect_lazy());
                    retries += 1;
                    continue;
                }
                Err(_) => {}
            }
            break Call { client, request, retries, start, end: Instant::now(), answer };
        });
        shared.calls[client].fetch_add(1, SeqCst);
        sleep(*pause).await;
    }
    calls
}

/// The server was closing the connection gracefully, and never took the call. Other gRPC libraries
/// send such a call again unasked.
fn unsent(status: &Status) -> bool {
    let mut causes = std::iter::successors(status.source(), |&cause| cause.source());
    let turned_away = |e: &h2::Error| e.is_go_away() && e.reason() == Some(h2::Reason::NO_ERROR);
    status.message() == "operation was canceled"
        || causes.any(|cause| cause.downcast_ref().is_some_and(turned_away))
}

/// A refusal, or a failure of the connection, which has a source and no word from the server.
fn retryable(status: &Status) -> bool {
    status.code() == Code::Unavailable || status.source().is_some()
}

/// The calls that got an older epoch than one that some client had received before they started.
pub fn stale(calls: &[Call]) -> Vec<&Call> {
    let epoch = |call: &Call| call.answer.as_ref().ok().map(|answer| answer.epoch);
    let mut seen: Vec<_> = calls.iter().filter_map(|call| Some((call.end, epoch(call)?))).collect();
    seen.sort();
    let mut newest = 0;
    for (_, epoch) in &mut seen {
        newest = newest.max(*epoch);
        *epoch = newest;
    }
    let known = |at| seen[..seen.partition_point(|(end, _)| *end < at)].last().map_or(0, |s| s.1);
    calls.iter().filter(|call| epoch(call).is_some_and(|epoch| epoch < known(call.start))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_starts_after_a_newer_answer_is_stale() {
        let zero = Instant::now();
        let call = |(request, (start, end, epoch))| Call {
            client: 0,
            request,
            retries: 0,
            start: zero + Duration::from_secs(start),
            end: zero + Duration::from_secs(end),
            answer: Ok(RecommendResponse { epoch, ..Default::default() }),
        };
        let times = [(0, 2, 8), (1, 3, 7), (4, 5, 7), (4, 5, 8)];
        let calls: Vec<_> = times.into_iter().enumerate().map(call).collect();
        assert_eq!(stale(&calls).iter().map(|call| call.request).collect::<Vec<_>>(), [2]);
    }
}
