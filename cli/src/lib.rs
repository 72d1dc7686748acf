//! The `recogem` command: flags, progress and printing. Each subcommand is a module with its `Args`
//! and its `run`; the logic lives in the other crates.
//!
//! It is a library so that the binary and the Python extension both hold the command. The extension
//! also opens devices and follows channels as the command does.

// This comes first so that its `eprintln!` is the one that the other modules get.
#[macro_use]
mod output;

mod bench;
mod build;
mod cluster;
mod completions;
mod copy;
mod crds;
mod daemon;
mod demo;
pub mod device;
mod eval;
pub mod follow;
mod gc;
mod inspect;
mod load;
mod lookup;
mod operator;
mod plural;
mod progress;
mod promote;
mod recommend;
mod repair;
mod rollout;
mod serve;
mod sidecar;
mod source;
pub mod store;
pub mod telemetry;
mod versions;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use crate::telemetry::LogFormat;

/// Declares each subcommand's variant and its call. The doc comment is its help.
macro_rules! subcommands {
    ($($(#[$help:meta])* $variant:ident => $module:ident,)*) => {
        #[derive(Subcommand)]
        enum Command {
            $($(#[$help])* $variant(Box<$module::Args>),)*
        }

        impl Command {
            fn run(self) -> anyhow::Result<()> {
                match self {
                    $(Self::$variant(args) => $module::run(*args),)*
                }
            }
        }
    };
}

subcommands! {
    /// Builds a small model, serves it from three local servers, and cuts over under load.
    Demo => demo,
    /// Answers requests over HTTP and gRPC.
    Serve => serve,
    /// Answers the JSON Lines of standard input, in order.
    Recommend => recommend,
    /// Translates between item IDs and SIDs.
    Lookup => lookup,
    /// Measures a version's Recall and NDCG, or compares two.
    Eval => eval,
    /// Times the engine over batch sizes, or a running server under load.
    Bench => bench,
    /// Publishes a version from a checkpoint, a catalog and a policy.
    Build => build,
    /// Shows a version's contract and step shapes, or how two versions differ.
    Inspect => inspect,
    /// Lists a store's versions and channels.
    Versions => versions,
    /// Points a channel at a version.
    Promote => promote,
    /// Copies a version, with its signatures and engines, to another store.
    Copy => copy,
    /// Deletes from a store what no channel, kept version or cluster needs.
    Gc => gc,
    /// Mends a store's lost or damaged channel entries and names.
    Repair => repair,
    /// Follows and steers a GRDeployment's rollouts.
    Rollout => rollout,
    /// Runs the controller of GRDeployments.
    Operator => operator,
    /// Runs a pod's sidecar, which pulls versions and obeys the operator.
    Sidecar => sidecar,
    /// Prints the CustomResourceDefinition.
    Crds => crds,
    /// Prints a shell's completion script.
    Completions => completions,
}

/// Serves generative recommendation models.
#[derive(Parser)]
#[command(name = "recogem", version)]
struct Cli {
    /// How logs are written to standard error. RUST_LOG says which.
    #[arg(long, global = true, value_enum, default_value = "text", env = "RECOGEM_LOG_FORMAT")]
    #[arg(help_heading = "Logging")]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

/// Runs the command, once in a process, and returns its exit status. `args` start with its name.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = Cli::parse_from(args);
    // The demo prints its own progress.
    let quiet = matches!(cli.command, Command::Demo(_));
    let level = if quiet { tracing::Level::WARN } else { tracing::Level::INFO };
    let _traces = telemetry::start(cli.log_format, level);
    let result = cli.command.run();
    recogem_engine_cuda::stop_compiling();
    let Err(error) = result else { return 0 };
    match cli.log_format {
        LogFormat::Text => eprintln!("error: {}", explain(&error)),
        LogFormat::Json => tracing::error!("{}", explain(&error)),
    }
    1
}

/// An error and its causes, each said once. Many libraries put a cause in their own message too.
pub fn explain(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(|cause| cause.to_string());
    causes.fold(error.to_string(), |said, cause| match said.contains(&cause) {
        true => said,
        false => format!("{said}: {cause}"),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cause_is_said_once() {
        let error = anyhow::anyhow!("no file").context("config (no file)").context("no cluster");
        assert_eq!(super::explain(&error), "no cluster: config (no file)");
    }
}
