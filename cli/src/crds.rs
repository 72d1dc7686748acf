//! `recogem crds`.

use std::io::Write;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<()> {
    Ok(crate::output::stdout().write_all(recogem_crds::yaml().as_bytes())?)
}
