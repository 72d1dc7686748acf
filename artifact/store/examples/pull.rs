//! Pulls a version into a folder, as a pod's sidecar does: `pull STORE VERSION FOLDER`.

use recogem_store::{Reference, Store};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, url, version, folder] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: pull STORE VERSION FOLDER".into());
    };
    let store = Store::open(url)?;
    let digest = store.resolve(&Reference::version(version)).await?.digest;
    store.pull(digest, folder.as_ref()).await?;
    Ok(())
}
