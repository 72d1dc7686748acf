//! The sidecar: the one process of a pod that reaches the store, and the operator's only way in.
//!
//! It keeps the newest directive on the pod's volume and brings the server in line with it, again
//! after either of them restarts, so a member goes on serving with operator and store both down.
//!
//! A *directive* is all that the operator wants the pod to hold and serve, and a *report* is what
//! has come of it. `service` takes directives over `tls`. `server` switches, releases and fences.
//! `schedule` decides which versions to pull and load, and `stage` does so, which never holds
//! `server` up. All of them share one [`pod::Pod`].
#![forbid(unsafe_code)]

mod credentials;
mod disk;
mod pod;
mod schedule;
mod server;
mod service;
mod snapshot;
mod stage;
mod tls;

use std::{io, sync::Arc};

pub use credentials::{Credentials, CurrentStore, Settings};
pub use pod::Config;
use recogem_api::control::sidecar_server::SidecarServer;
pub use snapshot::supersede;
use tokio::net::TcpListener;

/// Runs until it is dropped. There is nothing to drain: the server does not need it to answer.
pub async fn run(config: Config, listener: TcpListener) -> io::Result<()> {
    let incoming = tls::incoming(listener, config.tls.clone())?;
    let pod = Arc::new(pod::Pod::open(config)?);
    let service = SidecarServer::new(service::Service(pod.clone()));
    // Ends the report streams of an operator that has vanished.
    let server = tonic::transport::Server::builder()
        .trace_fn(recogem_api::trace::continued)
        .http2_keepalive_interval(Some(std::time::Duration::from_secs(30)));
    tokio::select! {
        served = server.serve_with_incoming(service, incoming) => served.map_err(io::Error::other),
        never = server::attend(&pod) => match never {},
        never = pod.end_quarantine(pod::QUARANTINE) => match never {},
    }
}
