use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime},
};

use recogem_store::{Keep, Reference, Store};
use tokio::sync::Notify;

use crate::{common::*, faulty};

async fn all_open(store: &Store) {
    for name in names(store).await {
        fetch(store, &Reference::version(&name)).await.unwrap();
    }
}

#[tokio::test]
async fn what_is_needed_stays_and_the_rest_goes() {
    let (folder, store) = folder_store();
    for n in 1..=6 {
        let name = format!("v{n}");
        store.publish(&draft(&name, n), (n == 1).then_some("prod")).await.unwrap();
        let published = SystemTime::now() - Duration::from_hours(10 - u64::from(n));
        File::open(folder.path().join("versions").join(name))
            .unwrap()
            .set_modified(published)
            .unwrap();
    }
    let notes = folder.path().join("blobs/notes.txt");
    File::create(&notes).unwrap();
    let in_use = vec![
        Reference::version("v2"),
        Reference::Digest(draft("v3", 3).outline.digest),
        Reference::Digest(draft("elsewhere", 3).outline.digest),
    ];
    let recent = Keep { within: Duration::from_mins(330), in_use: in_use.clone(), newest: 0 };
    assert_eq!(store.garbage(&recent).await.unwrap().versions.len(), 1);
    let keep = Keep { newest: 1, in_use, ..Keep::default() };
    let planned = store.garbage(&keep).await.unwrap();
    assert_eq!(names(&store).await.len(), 6);
    assert_eq!(store.sweep(&keep).await.unwrap(), planned);
    assert_eq!(planned.objects(), 2 * (1 + draft("v1", 1).outline.manifest.weights.len()));
    assert_eq!(names(&store).await, ["v1", "v2", "v3", "v6"]);
    all_open(&store).await;
    assert!(notes.exists());
    assert_eq!(store.garbage(&keep).await.unwrap().objects(), 0);

    refused(store.publish(&draft("v4", 9), None).await, "\"v4\" is taken");
    refused(store.promote(&planned.versions[0], "prod").await, "has no version sha256:");
}

#[tokio::test]
async fn what_the_dead_left_behind_expires() {
    let (folder, store) = folder_store();
    let dead = draft("dead", 2);
    store.publish(&dead, None).await.unwrap();
    let (claim, mark) = (folder.path().join("claims/1"), folder.path().join("sweeps/1"));
    std::fs::remove_file(folder.path().join("versions/dead")).unwrap();
    std::fs::write(&claim, &dead.manifest).unwrap();
    assert_eq!(store.sweep(&Keep::default()).await.unwrap().objects(), 0);
    let long_ago = SystemTime::now() - Duration::from_hours(25);
    File::open(&claim).unwrap().set_modified(long_ago).unwrap();
    let upload = folder.path().join(format!("blobs/{}#1", dead.outline.digest.hex()));
    File::create(&upload).unwrap().set_modified(long_ago).unwrap();
    File::create(&mark).unwrap().set_modified(long_ago).unwrap();
    store.publish(&draft("v1", 1), Some("prod")).await.unwrap();
    let swept = store.sweep(&Keep::default()).await.unwrap();
    assert_eq!(swept.objects(), 3 + dead.outline.manifest.weights.len());
    assert!(!claim.exists() && !mark.exists() && !upload.exists());
    all_open(&store).await;
}

/// A store that stops before request number `at`, tells `reached`, and goes on at `resume`.
fn pausing(
    objects: &Arc<object_store::memory::InMemory>,
    at: usize,
) -> (Store, Arc<Notify>, Arc<Notify>) {
    let (reached, resume) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    let (requests, signals) = (AtomicUsize::new(0), (reached.clone(), resume.clone()));
    let store = faulty::store(objects, move |_, _| {
        let (pause, (reached, resume)) =
            (requests.fetch_add(1, Ordering::Relaxed) == at, signals.clone());
        async move {
            if pause {
                reached.notify_one();
                resume.notified().await;
            }
            Ok(())
        }
    });
    (store, reached, resume)
}

/// The new version has the blobs of one that is garbage, so it uploads nothing if it finds them.
#[tokio::test]
async fn a_sweep_at_any_point_of_a_build_spares_it() {
    let (old, new) = (draft("old", 1), draft("new", 1));
    for at in 0.. {
        let (objects, store) = memory_store();
        store.publish(&old, None).await.unwrap();
        let (publisher, reached, resume) = pausing(&objects, at);
        let sweep = async {
            reached.notified().await;
            store.sweep(&Keep::default()).await.unwrap();
            resume.notify_one();
            std::future::pending().await
        };
        tokio::select! {
            published = publisher.publish(&new, Some("prod")) => drop(published.unwrap()),
            () = sweep => {}
        }
        fetch(&store, &channel("prod")).await.unwrap();
        if names(&store).await.contains(&"old".into()) {
            assert!(at > new.blobs.len());
            break;
        }
    }
}

#[tokio::test]
async fn a_build_at_any_point_of_a_sweep_is_whole() {
    let (old, new) = (&draft("old", 1), &draft("new", 1));
    let race = async |at| {
        let (objects, store) = memory_store();
        store.publish(old, None).await.unwrap();
        let ((sweeper, reached, resume), keep) = (pausing(&objects, at), Keep::default());
        let sweep = async {
            sweeper.sweep(&keep).await.unwrap();
            reached.notify_one();
        };
        let publish = async {
            reached.notified().await;
            // A publisher that did not wait would be done by the time the sweep goes on.
            let later = async {
                tokio::time::sleep(Duration::from_millis(300)).await;
                resume.notify_one();
            };
            tokio::join!(store.publish(new, Some("prod")), later).0.unwrap();
        };
        tokio::join!(sweep, publish);
        fetch(&store, &channel("prod")).await.unwrap();
        assert_eq!(names(&store).await, ["new"]);
    };
    futures::future::join_all((0..new.blobs.len() + 20).map(race)).await;
}

#[tokio::test]
async fn another_programs_entries_are_no_versions_or_channels() {
    let (folder, store) = folder_store();
    store.publish(&draft("v1", 1), Some("prod")).await.unwrap();
    std::fs::create_dir(folder.path().join("channels/.ipynb_checkpoints")).unwrap();
    std::fs::write(folder.path().join("versions/.DS_Store"), "icons").unwrap();
    assert_eq!(Vec::from_iter(store.channels().await.unwrap().into_keys()), ["prod"]);
    let swept = store.sweep(&Keep::default()).await.unwrap();
    assert_eq!((swept.kept, swept.objects()), (1, 0));
}
