//! `recogem demo`: a cutover of three local servers under load.

use std::{
    io::{self, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use recogem_api::v1::RecommendRequest;
use recogem_demo::{Call, Clients, Load, Pod, Publisher, model, stale};
use recogem_fleet::{Authority, Local, Reference};

const SERVERS: usize = 3;
const CLIENTS_EACH: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// Afterwards, keep the servers up until Ctrl-C.
    #[arg(long)]
    keep: bool,
}

#[tokio::main]
pub async fn run(args: Args) -> Result<()> {
    let out = &mut crate::output::stdout();
    let publisher = Publisher::new()?;
    writeln!(out, "Building two versions of a small shop's model")?;
    for (name, season) in [("v1", "trained in summer"), ("v2", "refitted in winter")] {
        publisher.publish(name).await?;
        writeln!(out, "  {name}  {season}")?;
    }

    writeln!(out, "\nStarting {SERVERS} servers, each with a sidecar")?;
    let authority = Arc::new(Authority::generate()?);
    let mut pods = Vec::new();
    for _ in 0..SERVERS {
        let pod = Pod::start(&publisher.store, &authority).await?;
        writeln!(out, "  http://{}", pod.http)?;
        pods.push(pod);
    }
    let mut operator =
        Local::new(authority, &pods.iter().map(|pod| pod.control).collect::<Vec<_>>());
    let version = |name: &str| Reference::Version(name.into());
    operator.roll_out(&version("v1")).await.map_err(|why| anyhow!(why))?;

    let requests = model::requests()?;
    let targets = pods.iter().flat_map(|pod| [pod.grpc; CLIENTS_EACH]).collect();
    let load = Load::start(Clients { targets, requests: requests.clone(), ..Clients::default() });
    writeln!(
        out,
        "\nCutting over from v1 to v2 while {} clients send requests",
        SERVERS * CLIENTS_EACH
    )?;
    let settle = async || {
        tokio::join!(
            load.advance(requests.len() as u64 + 1),
            tokio::time::sleep(Duration::from_millis(500))
        )
    };
    settle().await;
    let started = Instant::now();
    operator.roll_out(&version("v2")).await.map_err(|why| anyhow!(why))?;
    let took = started.elapsed();
    settle().await;
    let calls = load.finish().await;

    let held = operator.view().pods.values().map(|pod| pod.report.held_micros).max().unwrap_or(0);
    let held = Duration::from_micros(held);
    let (failed, stale) =
        (calls.iter().filter(|call| call.answer.is_err()).count(), stale(&calls).len());
    let [old, new] = ["v1", "v2"].map(|name| calls.iter().filter(|call| by(call, name)).count());
    writeln!(
        out,
        "  pulled, staged and switched in {took:.1?}; responses were held for {held:.1?}"
    )?;
    writeln!(out, "  {old} answers from v1, then {new} from v2")?;
    writeln!(out, "  {failed} requests failed, and {stale} got v1 after any client had seen v2")?;
    for (index, request) in requests.iter().enumerate() {
        recommendations(out, request, calls.iter().filter(|call| call.request == index))?;
    }
    ensure!(failed == 0 && stale == 0, "the cutover broke its promises");

    if args.keep {
        let body = serde_json::json!({"history": requests[0].history});
        writeln!(out, "\nServing until Ctrl-C. Try:")?;
        writeln!(out, "  curl http://{}/v1/recommend --json '{body}'", pods[0].http)?;
        tokio::signal::ctrl_c().await?;
    }
    Ok(())
}

fn by(call: &Call, version: &str) -> bool {
    call.answer.as_ref().is_ok_and(|answer| answer.version == version)
}

fn recommendations<'a>(
    out: &mut impl Write,
    request: &RecommendRequest,
    calls: impl Iterator<Item = &'a Call> + Clone,
) -> io::Result<()> {
    writeln!(out, "\nAfter {}", request.history.join(", "))?;
    for version in ["v1", "v2"] {
        let answer = calls.clone().find(|call| by(call, version)).map(|call| &call.answer);
        let items = answer.into_iter().flatten().flat_map(|answer| &answer.items);
        writeln!(
            out,
            "  {version}  {}",
            items.map(|item| item.id()).collect::<Vec<_>>().join(", ")
        )?;
    }
    Ok(())
}
