//! The epochs of a server with no operator, when the clock has gone back.

use std::{fs, path::Path, sync::Arc};

use recogem_runtime::Runtime;
use recogem_testing::{models, spy::Spy};

/// In the year 2255, so today's clock is one that has been set back.
const LATER: u64 = 9_000_000_000_000;

fn start(file: &Path) -> std::io::Result<Runtime> {
    let runtime = Runtime::new(Arc::new(Spy::default()));
    runtime.keep_epochs_in(file.into()).map(|()| runtime)
}

#[tokio::test]
async fn an_epoch_never_goes_back_across_restarts_or_when_it_cannot_be_saved() {
    let folder = tempfile::tempdir().unwrap();
    let (file, version) = (folder.path().join("state/epoch"), models::version("v1"));
    let first = start(&file).unwrap().activate(version.clone()).await.unwrap();
    assert_eq!(fs::read_to_string(&file).unwrap(), format!("{first}\n"));

    fs::write(&file, format!("  {LATER}\r\n")).unwrap();
    for restarts in 1..=3 {
        assert_eq!(
            start(&file).unwrap().activate(version.clone()).await.unwrap(),
            LATER + restarts
        );
    }
    let runtime = start(&file).unwrap();
    fs::remove_file(&file).and_then(|()| fs::create_dir(&file)).unwrap();
    for swaps in 4..=5 {
        assert_eq!(runtime.activate(version.clone()).await.unwrap(), LATER + swaps);
    }
}

#[test]
fn a_file_that_holds_something_else_is_named_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("notes");
    fs::write(&file, "17 things to do").unwrap();
    let why = start(&file).err().unwrap().to_string();
    assert!(why.contains("notes: it holds something other than an epoch"), "{why}");
    assert_eq!(fs::read_to_string(file).unwrap(), "17 things to do");
}

#[test]
fn a_damaged_file_keeps_its_number_or_is_refused_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (file, words) = (folder.path().join("epoch"), ["", " ", "+", "-", "\r\n", "9999999", "é"]);
    let number = |bytes: &[u8]| str::from_utf8(bytes).ok()?.trim().parse::<i64>().ok();
    for before in recogem_damage::damaged(format!("{LATER}\n").as_bytes(), &words, 2).take(200) {
        fs::write(&file, &before).unwrap();
        let (started, after) = (start(&file).is_ok(), fs::read(&file).unwrap());
        match started {
            true => assert_eq!(number(&after), Some(number(&before).unwrap())),
            false => assert_eq!(after, before),
        }
    }
}
