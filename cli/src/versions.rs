//! `recogem versions`: what a store holds, and where its channels point.

use std::{
    collections::HashMap,
    io::{BufWriter, Write},
};

use anyhow::Result;
use recogem_store::{Entry, Store};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// A folder, or an s3://, gs://, az:// or file:// URL.
    #[arg(long, value_name = "URL")]
    store: String,
    /// Prints JSON Lines.
    #[arg(long)]
    json: bool,
}

#[tokio::main]
pub async fn run(args: Args) -> Result<()> {
    let store = Store::open(&args.store)?;
    let (versions, channels) = tokio::try_join!(store.versions(), store.channels())?;
    let mut out = BufWriter::new(crate::output::stdout());
    let width = versions.iter().map(|record| record.version.name.len()).fold(7, usize::max);
    if versions.is_empty() {
        eprintln!("{} has no versions", args.store);
    } else if !args.json {
        writeln!(out, "{:width$}  {:20}  {:71}  CHANNELS", "VERSION", "PUBLISHED", "DIGEST")?;
    }
    // For each version, the channels that serve its model, and those that serve only its catalog.
    let mut serving = HashMap::<_, [Vec<&str>; 2]>::new();
    for (channel, head) in &channels {
        let entry = head.as_ref().inspect_err(|error| tracing::warn!("{error}")).ok();
        let records =
            entry.and_then(|head| head.entry.as_ref()).into_iter().flat_map(Entry::records);
        for (role, record) in records.enumerate() {
            serving.entry(record.version.digest).or_default()[role].push(channel);
        }
    }
    for record in &versions {
        let (name, digest) = (&record.version.name, record.version.digest);
        let [channels, catalog_of] = serving.remove(&digest).unwrap_or_default();
        let published = format!("{:.0}", jiff::Timestamp::try_from(record.published_at())?);
        let line = if args.json {
            json!({
                "version": name, "digest": digest, "published": published,
                "channels": channels, "catalog_of": catalog_of,
            })
            .to_string()
        } else {
            let catalog_of = catalog_of.iter().map(|channel| format!("{channel} (catalog)"));
            let all: Vec<_> = channels.into_iter().map(String::from).chain(catalog_of).collect();
            format!("{name:width$}  {published}  {digest}  {}", all.join(","))
        };
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(out.flush()?)
}
