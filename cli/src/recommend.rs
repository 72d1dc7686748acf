//! `recogem recommend`.

use std::io;

use anyhow::{Result, ensure};
use recogem_runtime::lines::{self, Totals};

use crate::source;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: source::Args,
}

#[tokio::main]
pub async fn run(Args { source }: Args) -> Result<()> {
    let (store, reference) = source.version.open()?;
    let version = source::load(&store, &reference).await?;
    let runtime = source::offline(source.device, version).await?;
    let Totals { answered, refused } = lines::answer(runtime, io::stdin(), io::stdout()).await?;
    ensure!(
        refused == 0,
        "{refused} of {} lines got an error in place of an answer",
        answered + refused
    );
    Ok(())
}
