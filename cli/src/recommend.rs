//! `recogem recommend`.

use std::{io, time::Instant};

use anyhow::{Context, Error, Result, ensure};
use recogem_batch::{Input, Job, Model, Output, Shard};
use recogem_runtime::lines;
use recogem_store::{Reference, Store};

use crate::{output, plural::counted, progress::Progress, source, store};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: source::Args,
    /// Parquet or JSON Lines: a file or a folder of them, here or in a bucket. [default: JSON Lines
    /// on standard input]
    #[arg(long, value_name = "PATH", requires = "output")]
    input: Option<String>,
    /// A .parquet or .jsonl file, or a folder for parts. A run that was stopped resumes.
    #[arg(long, value_name = "PATH", requires = "input")]
    output: Option<String>,
    /// Answers only one of N shares of the input, counted from 0.
    #[arg(long, value_name = "I/N", requires = "input")]
    shard: Option<Shard>,
    /// The rows of each part, which is the most that a stopped run loses. [default: a hundredth of
    /// the input, from 1,000 to 100,000]
    #[arg(long, value_name = "N", requires = "input")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    part_rows: Option<u32>,
    /// Succeeds even if some rows get an error in place of an answer.
    #[arg(long)]
    allow_errors: bool,
}

#[tokio::main]
pub async fn run(args: Args) -> Result<()> {
    let (store, reference) = args.source.version.open()?;
    let refusals = match args.input.as_ref().zip(args.output.as_ref()) {
        Some((input, output)) => answer_files(&args, &store, &reference, input, output).await?,
        None => answer_lines(&args, &store, &reference).await?,
    };
    if let Some(refusals) = refusals {
        ensure!(args.allow_errors, refusals);
        eprintln!("warning: {refusals}");
    }
    Ok(())
}

/// Returns what to say of the lines that were refused, if any were.
async fn answer_lines(args: &Args, store: &Store, reference: &Reference) -> Result<Option<String>> {
    let version = source::load(store, reference).await?;
    let runtime = source::offline(args.source.device.open()?, version).await?;
    let totals = lines::answer(runtime, io::stdin(), output::stdout_until_closed()).await;
    let lines::Totals { answered, refused } = match totals {
        // A reader such as `head` has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(None),
        totals => totals?,
    };
    let all = answered + refused;
    Ok((refused > 0)
        .then(|| format!("{refused} of {all} lines got an error in place of an answer")))
}

/// Returns what to say of the rows that were refused, if any were.
async fn answer_files(
    args: &Args,
    store: &Store,
    reference: &Reference,
    from: &str,
    to: &str,
) -> Result<Option<String>> {
    let counting = Progress::new();
    counting.wait("Counting rows");
    let input = Input::open(from, &[]).await?;
    counting.clear();
    let output = Output::open(to, &input).await?;
    let model = model(store, reference, &output).await?;
    let (name, pair) = (model.name.clone(), model.pair.parse().map_err(Error::msg)?);
    let (shard, part_rows) = (args.shard.unwrap_or(Shard::WHOLE), args.part_rows.map(u64::from));
    let job = Job::new(input, output, model, shard, part_rows).await?;

    let version = source::load_pair(store, pair).await.with_context(|| reference.to_string())?;
    let runtime = source::offline(args.source.device.open()?, version).await?;
    let (before, start, progress) = (job.totals(), Instant::now(), Progress::new());
    let left = before.rows - before.resumed;
    let show = |done| progress.count_or_log("Answering", done, left);
    let totals = job.run(runtime.clone(), show).await?;
    progress.clear();

    let (rows, seconds) = (counted(left, "row"), start.elapsed().as_secs_f64());
    let rate = left as f64 / seconds;
    eprintln!("{name} answered {rows} in {seconds:.2} s, {rate:.0} a second, into {to}");
    eprintln!(
        "The engine was busy for {:.0}% of that time",
        100.0 * runtime.engine_seconds() / seconds
    );
    if totals.resumed > 0 {
        eprintln!("Earlier runs had answered {}", counted(totals.resumed, "row"));
    }
    let example = totals.example.map(|why| format!(", such as {why}")).unwrap_or_default();
    let (refused, all) = (totals.refused, totals.rows);
    let refusals = format!("{refused} of {all} rows got an error in place of an answer{example}");
    Ok((refused > 0).then_some(refusals))
}

/// What `reference` stands for. A job that began on a channel keeps its version if the channel moves.
async fn model(store: &Store, reference: &Reference, output: &Output) -> Result<Model> {
    let channel = match reference {
        Reference::Channel(name) => Some(name.clone()),
        _ => None,
    };
    let located = store.locate(reference).await?;
    let now = Model { name: store::describe(&located), pair: located.pair().to_string(), channel };
    match output.begun_with() {
        Some(begun) if now.channel.is_some() && now.channel == begun.channel && now != *begun => {
            eprintln!(
                "{reference} has moved, but this output keeps {}, which began it",
                begun.name
            );
            Ok(begun.clone())
        }
        _ => Ok(now),
    }
}
