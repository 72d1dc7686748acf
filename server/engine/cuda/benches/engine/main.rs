//! Times the engine on one workload, and prints a line of JSON for each result.
//!
//!     cargo bench -p recogem-engine-cuda -- costs lazy-0.2b --batch 32
//!
//! `python -m benchmarks.figures` runs many of these at once, and lets each take the card in turn.

mod in_turn;

use std::{fs, path::PathBuf, sync::OnceLock, time::Duration};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use in_turn::InTurn;
use recogem_bench::{Costs, Sweep, Workload};
use recogem_contract::Precision;
use recogem_engine::Device;
use recogem_engine_cpu::Cpu;
use recogem_engine_cuda::Cuda;
use serde_json::{Value, json};

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// Each batch size, and each kernel.
    Sweep,
    /// What each part of a policy and each rule of a request adds, at the first batch size.
    Costs,
}

#[derive(Parser)]
struct Args {
    kind: Kind,
    workload: String,
    /// Takes the workload from this file instead of the built-in ones.
    #[arg(long)]
    workloads: Option<PathBuf>,
    #[arg(long)]
    fp8: bool,
    #[arg(long, value_delimiter = ',', default_value = "32")]
    batch: Vec<usize>,
    /// For each point of a sweep, after as long a warm-up.
    #[arg(long, default_value = "0.5")]
    seconds: f64,
    /// In the catalog of `costs`.
    #[arg(long, default_value = "10000000")]
    items: usize,
    /// Batches for each case of `costs`.
    #[arg(long, default_value = "20")]
    rounds: usize,
    /// Runs on the CPU engine.
    #[arg(long)]
    cpu: bool,
    /// Once all is compiled, prints "ready" and waits for a line of input.
    #[arg(long)]
    wait: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let file = args.workloads.as_ref().map(fs::read_to_string).transpose()?;
    let workload = Workload::find(file.as_deref().unwrap_or(Workload::BUILT_IN), &args.workload)?;
    let cuda = (!args.cpu).then(Cuda::open).transpose()?;
    let cuda = cuda.map(|cuda| cuda.with_context_cache(Some(0)));
    let device = &InTurn {
        target: cuda.as_ref().map(Cuda::target),
        device: cuda.map_or_else(|| Box::new(Cpu::new()) as _, |cuda| Box::new(cuda) as _),
        wait: args.wait,
        bytes: OnceLock::new(),
    };
    let precision = if args.fp8 { Precision::Fp8 } else { Precision::Bf16 };
    let print = |mut line: Value| {
        (line["device"], line["device_bytes"]) = (json!(device.name()), json!(device.memory()));
        line["staging_bytes"] = json!(device.bytes.get());
        println!("{line}");
    };

    match args.kind {
        Kind::Sweep => {
            let sweep = Sweep { batches: args.batch.clone(), ..Sweep::default() };
            let staged = workload.stage(device, precision, &sweep)?;
            for measured in staged.sweep(Duration::from_secs_f64(args.seconds), true) {
                print(json!(measured?));
            }
        }
        Kind::Costs => {
            let (items, rounds) = (args.items, args.rounds);
            let costs = Costs::stage(device, &workload, precision, args.batch[0], items, rounds)?;
            for group in costs.compare() {
                group?.iter().for_each(|compared| print(json!(compared)));
            }
        }
    }
    Ok(())
}
