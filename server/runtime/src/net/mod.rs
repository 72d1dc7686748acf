//! The public ports. Both run the same `connection`s and the same `front` checks, and differ only
//! in their routes: `http` or `grpc`.

mod connection;
mod front;
mod grpc;
mod http;
mod inference;
mod secrets;
mod wire;

use std::{sync::Arc, time::Duration};

pub use secrets::{Tls, Tokens};
use tokio::{net::TcpListener, time};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{connection::Connections, front::Protocol};
use crate::{Runtime, memory::Memory};

pub struct Listeners {
    pub http: TcpListener,
    pub grpc: TcpListener,
}

#[derive(Clone)]
pub struct Options {
    /// Past this, the connection that has been idle longest is closed.
    pub max_connections: usize,
    /// Between this age and twice it, a client is asked to reconnect, so new replicas get traffic.
    pub connection_age: Option<Duration>,
    /// How long a client may take over its first request's head, or over any body.
    pub read_timeout: Duration,
    /// After `shutdown`, how long new requests are still answered while load balancers catch up.
    pub linger: Duration,
    /// After that, how long admitted requests get to finish.
    pub drain: Duration,
    pub tls: Option<Tls>,
    pub tokens: Option<Tokens>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_connections: 8192,
            connection_age: None,
            read_timeout: Duration::from_secs(10),
            linger: Duration::ZERO,
            drain: Duration::from_secs(20),
            tls: None,
            tokens: None,
        }
    }
}

/// What all connections share.
struct Server {
    runtime: Runtime,
    options: Options,
    connections: Connections,
    memory: Memory,
    tasks: TaskTracker,
    /// No more connections are accepted, and open ones close after their requests.
    draining: CancellationToken,
}

/// Answers on both ports until `shutdown`, then drains.
pub async fn serve(
    runtime: Runtime,
    listeners: Listeners,
    options: Options,
    shutdown: CancellationToken,
) -> std::io::Result<()> {
    let (http, grpc) = (http::routes(runtime.clone()), grpc::routes(runtime.clone()));
    let server = Arc::new(Server {
        runtime,
        options,
        connections: Connections::default(),
        memory: Memory::new(),
        tasks: TaskTracker::new(),
        draining: CancellationToken::new(),
    });
    let leave = async {
        shutdown.cancelled().await;
        server.runtime.0.live.state.send_modify(|state| state.leaving = true);
        time::sleep(server.options.linger).await;
        server.draining.cancel();
    };
    tokio::join!(
        leave,
        connection::accept(&server, listeners.http, Protocol::Http, http),
        connection::accept(&server, listeners.grpc, Protocol::Grpc, grpc),
    );
    server.tasks.close();
    if time::timeout(server.options.drain, server.tasks.wait()).await.is_err() {
        let cut = server.connections.cut_all();
        if cut > 0 {
            return Err(std::io::Error::other(format!("{cut} requests outlasted the drain")));
        }
    }
    Ok(())
}
