//! `recogem operator`.

use recogem_operator::Config;

use crate::daemon;

#[derive(clap::Args)]
pub struct Args {
    /// The image of pods whose GRDeployment names none.
    #[arg(long)]
    image: String,
    /// Watch this namespace only, and not the whole cluster.
    #[arg(long)]
    namespace: Option<String>,
    /// The name of the operator's Lease and Secret, in its own namespace.
    #[arg(long, default_value = "recogem-operator")]
    name: String,
    /// This replica's name in leader election.
    #[arg(long, env = "HOSTNAME")]
    identity: String,
    /// Answer /healthz, /readyz and /metrics on this port, at all addresses.
    #[arg(long, value_name = "PORT")]
    http_port: Option<u16>,
}

#[tokio::main]
pub async fn run(Args { image, namespace, name, identity, http_port }: Args) -> anyhow::Result<()> {
    let kube = crate::cluster::config(None).await?;
    // A cluster whose API server has an IPv6 address gives such addresses to its pods.
    let ipv6 = kube.cluster_url.host().is_some_and(|host| host.starts_with('['));
    let shutdown = daemon::shutdown()?;
    let config = Config { namespace, image, name, identity, ipv6 };
    let http = match http_port.map(|port| format!("{}:{port}", config.any_address())) {
        Some(at) => Some(daemon::bind("--http-port", at).await?),
        None => None,
    };
    Ok(recogem_operator::run(kube.try_into()?, config, http, shutdown).await?)
}
