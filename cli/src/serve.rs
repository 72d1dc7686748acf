//! `recogem serve`.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::builder::ArgPredicate;
use recogem_net::{Listeners, Options, Tls, Tokens, control};
use recogem_runtime::{Runtime, Timeouts};
use tokio_util::sync::CancellationToken;

use crate::{
    daemon::{self, bind},
    follow::Follower,
    source,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: source::Args,
    /// Serve what a sidecar on this Unix socket says, from the folder that --store names.
    #[arg(long, value_name = "SOCKET", group = "reference", conflicts_with = "public_key")]
    control: Option<PathBuf>,
    /// Where HTTP is answered.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    http: String,
    /// Where gRPC is answered.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50051")]
    grpc: String,
    /// How often a channel is looked up.
    #[arg(long, value_name = "TIME", default_value = "500ms")]
    poll: humantime::Duration,
    /// Where the last epoch is kept, so that none goes back after a restart, whatever the clock says.
    /// The default is recogem/epoch in $XDG_STATE_HOME or ~/.local/state.
    #[arg(long, value_name = "FILE", conflicts_with = "control")]
    epoch_file: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Load")]
    load: Load,
    #[command(flatten, next_help_heading = "Security")]
    security: Security,
}

#[derive(clap::Args)]
struct Load {
    /// Refuse a request that would queue for longer. Two batches may always queue.
    #[arg(long, value_name = "TIME", default_value_t = Timeouts::default().max_wait.into())]
    max_wait: humantime::Duration,
    /// Past this many connections, close the one that has been idle longest.
    #[arg(long, value_name = "N", default_value_t = Options::default().max_connections)]
    max_connections: usize,
    /// Ask a client to reconnect between this age and twice it, so new replicas get traffic.
    /// The default is 1m with --control, and else never.
    #[arg(long, value_name = "TIME", default_value_if("control", ArgPredicate::IsPresent, "1m"))]
    connection_age: Option<humantime::Duration>,
    /// How long a client may take to send a body, or its first request's head.
    #[arg(long, value_name = "TIME", default_value_t = Options::default().read_timeout.into())]
    read_timeout: humantime::Duration,
    /// After SIGTERM, go on answering for this long while load balancers catch up.
    #[arg(long, value_name = "TIME", default_value_t = Options::default().linger.into())]
    linger: humantime::Duration,
    /// Then give admitted requests this long to finish.
    #[arg(long, value_name = "TIME", default_value_t = Options::default().drain.into())]
    drain: humantime::Duration,
}

#[derive(clap::Args)]
struct Security {
    /// Speak TLS on both ports, with this PEM certificate chain.
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Take only requests with one of this file's bearer tokens, one a line. # starts a comment.
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let tasks = tokio::runtime::Runtime::new()?;
    let ended = tasks.block_on(serve(args));
    // A staging may be under way, or stuck on a failed device.
    tasks.shutdown_timeout(Duration::from_secs(5));
    ended
}

async fn serve(args: Args) -> Result<()> {
    let Args { source, control: socket, http, grpc, poll, epoch_file, load, security } = args;
    let tls = security.tls_cert.zip(security.tls_key).map(|(cert, key)| Tls::open(cert, key));
    let options = Options {
        max_connections: load.max_connections,
        connection_age: load.connection_age.map(Into::into),
        read_timeout: *load.read_timeout,
        linger: *load.linger,
        drain: *load.drain,
        tls: tls.transpose()?,
        tokens: security.token_file.map(Tokens::open).transpose()?,
    };
    let shutdown = daemon::shutdown()?;
    let listeners =
        Listeners { http: bind("--http", &http).await?, grpc: bind("--grpc", &grpc).await? };
    let (device, http, grpc) = (
        source.device.open_to_serve()?,
        listeners.http.local_addr()?,
        listeners.grpc.local_addr()?,
    );
    tracing::info!(%http, %grpc, device = device.name(), "listening");
    let runtime = Runtime::with_timeouts(
        device,
        Timeouts { max_wait: *load.max_wait, ..Timeouts::default() },
    );

    // This outlasts the drain, so a pod that is leaving still cuts over with its fleet.
    let follow = async {
        match &socket {
            Some(socket) => {
                let never = CancellationToken::new();
                let served = control::serve(
                    runtime.clone(),
                    source.version.store.url.clone().into(),
                    socket,
                    never,
                );
                served.await.with_context(|| format!("--control {}", socket.display()))?;
            }
            None => {
                keep_epochs(&runtime, epoch_file)?;
                let (store, reference) = source.version.open()?;
                Follower::start(runtime.clone(), store, reference).await?.follow(*poll).await;
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = follow => ended,
        ended = recogem_net::serve(runtime.clone(), listeners, options, shutdown) => Ok(ended?),
    }
}

/// A file that the user names must work. The default one need not, as on a read-only file system.
fn keep_epochs(runtime: &Runtime, file: Option<PathBuf>) -> Result<()> {
    if let Some(file) = file {
        return runtime.keep_epochs_in(file).context("--epoch-file");
    }
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(env::home_dir()?.join(".local/state")));
    let kept = state
        .context("there is no home folder")
        .and_then(|state| Ok(runtime.keep_epochs_in(state.join("recogem/epoch"))?));
    if let Err(why) = kept {
        tracing::warn!("epochs are not saved across restarts; give --epoch-file: {why}");
    }
    Ok(())
}
