//! What recogem relies on in a back end, and real ones started on loopback for one test.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Child, Command, Stdio},
    time::Duration,
};

use recogem_store::{
    Error, Keep, Reference, Store,
    files::{Entry, Place},
};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::common::*;

pub struct Server {
    process: Child,
    pub address: SocketAddr,
    _data: TempDir,
}

impl Server {
    pub async fn start(command: impl FnOnce(&Path, SocketAddr) -> Command) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let data = TempDir::new().unwrap();
        let process = command(data.path(), address).stdout(Stdio::null()).spawn().unwrap();
        let server = Self { process, address, _data: data };
        for _ in 0..600 {
            if TcpStream::connect(address).await.is_ok() {
                return server;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        panic!("the server did not start");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

pub async fn behaves(store: &Store) {
    let (large, prod) = (large_draft("large"), channel("prod"));
    store.publish(&large, Some("prod")).await.unwrap();
    assert_eq!(fetch(store, &prod).await.unwrap().digest, large.outline.digest);
    refused(store.publish(&draft("large", 2), None).await, "is taken");
    refused(store.resolve(&Reference::version("none")).await, "has no version \"none\"");

    let head = store.head("prod").await.unwrap();
    let rivals: Vec<_> = (0..8).map(|n| draft(&format!("rival-{n}"), n)).collect();
    let results =
        futures::future::join_all(rivals.iter().map(|d| publish_after(store, d, &head))).await;
    let (won, lost): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert!(won.len() == 1 && lost.iter().all(|r| matches!(r, Err(Error::Moved(_)))), "{lost:?}");

    let swept = store.sweep(&Keep::default()).await.unwrap();
    assert!(swept.bytes > 20_000_000 && swept.kept == 1);
    assert_eq!(names(store).await, [fetch(store, &prod).await.unwrap().name]);
    assert_eq!(store.garbage(&Keep::default()).await.unwrap().objects(), 0);

    let folder = Place::of(store.clone()).join("users' files").unwrap();
    tokio::task::spawn_blocking(move || keeps_files(&folder).unwrap()).await.unwrap();
}

fn keeps_files(folder: &Place) -> io::Result<()> {
    folder.make_folder()?;
    // The larger takes several requests, to write and to read.
    for size in [100, 18 << 20] {
        let (name, content) = (format!("a%20b#{size}"), b"0123456789".repeat(size / 10));
        let file = folder.join(&name)?;
        let written = |content: &[u8]| {
            file.write(folder).and_then(|mut writer| writer.write_all(content).map(|()| writer))
        };
        drop(written(&content)?);
        let (first, second) = (written(&content)?, written(&content[1..])?);
        assert_eq!(file.entry()?, None);
        assert!(first.commit()? && !second.commit()?);

        let [(listed, Entry::File(stat))] = &folder.list()?[..] else { panic!("one file") };
        let mut read = Vec::new();
        file.read(stat)?.at(7).read_to_end(&mut read)?;
        assert!(*listed == name && read == content[7..]);

        file.remove()?;
        assert!(written(&content[1..99])?.commit()?);
        let error = file.read(stat)?.read_to_end(&mut read).unwrap_err();
        assert_eq!(error.to_string(), "it changed while it was being read");
        file.remove()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_folder_behaves_like_a_bucket() {
    behaves(&folder_store().1).await;
}
