//! `recogem sidecar`.

use std::{net::SocketAddr, path::PathBuf};

use recogem_sidecar::Config;

use crate::daemon;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: crate::store::Args,
    /// The folder to pull versions into. Versions that are not wanted are deleted from it.
    #[arg(long, value_name = "FOLDER")]
    volume: PathBuf,
    /// The server's control socket. What the pod serves is kept beside it, for restarts.
    #[arg(long)]
    socket: PathBuf,
    /// A folder with ca.crt, tls.crt and tls.key. Only clients certified by ca.crt are obeyed.
    #[arg(long, value_name = "FOLDER")]
    tls: PathBuf,
    /// The control port.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7070")]
    listen: SocketAddr,
}

#[tokio::main]
pub async fn run(Args { store, volume, socket, tls, listen }: Args) -> anyhow::Result<()> {
    let store = store.open()?;
    let shutdown = daemon::shutdown()?;
    let listener = daemon::bind("--listen", listen).await?;
    tracing::info!(control = %listener.local_addr()?, "listening");
    tokio::select! {
        ended = recogem_sidecar::run(Config { store, volume, socket, tls }, listener) => Ok(ended?),
        () = shutdown.cancelled() => Ok(()),
    }
}
