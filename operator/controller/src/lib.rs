//! The operator: all that is particular to Kubernetes in running a GRDeployment.
//!
//! | Noun | Meaning |
//! |---|---|
//! | Owner | A GRDeployment |
//! | Workload | The Deployment, Service and disruption budget that an owner stands for |
//! | Tenant | What this process holds for one owner, such as its connections to pods |
//! | Gate | The readiness gate of a pod, which is open while the pod is a member |
//! | Memory | The ConfigMap in which blocks and the newest catalog outlive an owner |
//!
//! `reconcile` reads top to bottom. It makes the workload, asks `recogem_rollout` for the next
//! state, stores that in the status conditionally, hands it to `recogem_fleet`, and sets the gates.
//! It never waits for a pod: a report that changes queues another reconcile. Reads come from the
//! caches that `watch` fills, and a reconcile that finds nothing to do writes nothing.
#![forbid(unsafe_code)]

mod certificates;
mod children;
mod config;
mod context;
mod deaths;
mod error;
mod events;
mod held;
mod lease;
mod measure;
mod memory;
mod monitor;
mod pods;
mod prometheus;
mod reconcile;
mod refresh;
mod remote;
mod status;
mod template;
mod text;
mod watch;
mod workload;

use std::sync::Arc;

pub use config::Config;
use config::{MANAGER, OWNER_LABEL};
pub use error::Error;
use error::Result;
use futures::future::BoxFuture;
use kube::Client;
use monitor::{Monitor, Role};
pub use prometheus::Prometheus;
pub use remote::{Remote, RemoteError, versions_in_use};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// Waits to lead, then runs until `shutdown`. The pods need no operator to go on serving.
/// Probes and metrics are answered on `http`.
///
/// The future is boxed so that it is compiled in this crate, which a release optimises less.
pub fn run(
    client: Client,
    config: Config,
    http: Option<TcpListener>,
    shutdown: CancellationToken,
) -> BoxFuture<'static, Result<()>> {
    Box::pin(async {
        let monitor = Arc::new(Monitor::new());
        tokio::select! {
            ended = contend(client, config, monitor.clone(), shutdown) => ended,
            never = monitor::serve(monitor, http) => match never {},
        }
    })
}

async fn contend(
    client: Client,
    config: Config,
    monitor: Arc<Monitor>,
    shutdown: CancellationToken,
) -> Result<()> {
    let lease = lease::Lease::open(client.clone(), &config).await?;
    monitor.set(Role::Standby);
    let lead = async {
        lease.until(true).await;
        tracing::info!(identity = config.identity, "leading");
        tokio::select! {
            result = watch::control(client, config, monitor) => result,
            () = lease.until(false) => Err(Error::Deposed),
        }
    };
    let result = shutdown.run_until_cancelled(lead).await.unwrap_or(Ok(()));
    lease.release().await;
    result
}
