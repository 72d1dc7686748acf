//! After each fault the old version is whole, and the next good one goes live unaided.

use std::{
    fs,
    future::ready,
    sync::atomic::{AtomicUsize, Ordering},
};

use object_store::ObjectStoreExt;
use recogem_build::Engine;
use recogem_store::{Error, Reference, prune};
use recogem_version::{Version, layout};
use tempfile::TempDir;

use crate::{common::*, faulty};

#[tokio::test]
async fn a_publisher_killed_at_any_request_leaves_nothing_half_made() {
    let ([v1, v2, v3], prod) = ([1, 2, 3].map(|n| draft(&format!("v{n}"), n)), channel("prod"));
    for follows_channel in [false, true] {
        for survives in 0.. {
            let (objects, store) = memory_store();
            store.publish(&v1, Some("prod")).await.unwrap();
            let requests = AtomicUsize::new(0);
            let dying = faulty::store(&objects, move |kind, _| {
                let made = requests.fetch_add(usize::from(kind == "put"), Ordering::Relaxed);
                ready(if made < survives { Ok(()) } else { faulty::failure() })
            });
            let published = match follows_channel {
                true => publish_after(&dying, &v2, &store.head("prod").await.unwrap()).await,
                false => dying.publish(&v2, Some("prod")).await,
            };
            let served = fetch(&store, &prod).await.unwrap().name;
            publish_after(&store, &v3, &store.head("prod").await.unwrap()).await.unwrap();
            assert_eq!(fetch(&store, &prod).await.unwrap().name, "v3");
            let names = names(&store).await;
            assert!(names.contains(&served));
            for name in names {
                fetch(&store, &Reference::version(&name)).await.unwrap();
            }
            if published.is_ok() {
                assert!(served == "v2" && survives > v2.outline.manifest.weights.len());
                break;
            }
            refused(published, "the connection was lost");
        }
    }
}

#[tokio::test]
async fn a_flipped_bit_in_any_blob_is_named() {
    let ((objects, store), (folder, local)) = (memory_store(), folder_store());
    let draft = draft("v1", 1);
    let digest = draft.outline.digest;
    let blobs = draft.outline.manifest.blobs().into_iter().filter(|(blob, _)| blob.size > 0);
    let paths = blobs.map(|(blob, what)| (layout::blob(blob.digest), what));
    let store = store.with_repair(true);
    store.publish(&draft, None).await.unwrap();
    local.publish(&draft, None).await.unwrap();
    for (path, what) in paths.chain([(layout::manifest(digest), "the manifest".into())]) {
        let intact = fs::read(folder.path().join(&path)).unwrap();
        let mut flipped = intact.clone();
        flipped[intact.len() / 2] ^= 1;
        fs::write(folder.path().join(&path), &flipped).unwrap();
        refused(Version::open(folder.path(), digest), &format!("{what} is corrupt"));
        local.publish(&draft, None).await.unwrap();
        Version::open(folder.path(), digest).unwrap();

        let pod = TempDir::new().unwrap();
        objects.put(&path.into(), flipped.into()).await.unwrap();
        refused(store.pull(digest, pod.path()).await, &format!("{what} is corrupt"));
        assert!(!pod.path().join(layout::manifest(digest)).exists());
        store.publish(&draft, None).await.unwrap();
        store.load(digest, pod.path()).await.unwrap();
    }
}

#[tokio::test]
async fn a_blob_damaged_on_the_pod_is_pulled_again() {
    let ((objects, store), pod, draft) = (memory_store(), TempDir::new().unwrap(), draft("v1", 1));
    let digest = store.publish(&draft, None).await.unwrap().version.digest;
    store.pull(digest, pod.path()).await.unwrap();
    let restarted = recogem_store::Store::over("memory", objects);
    for store in [store, restarted] {
        let blob = fs::File::create(pod.path().join(layout::blob(largest_blob(&draft)))).unwrap();
        blob.set_modified(std::time::UNIX_EPOCH).unwrap();
        store.load(digest, pod.path()).await.unwrap();
    }
}

#[tokio::test]
async fn a_blob_that_rots_unwritten_is_mended_by_pulling_its_version_again() {
    let (store, pod, draft) = (memory_store().1, TempDir::new().unwrap(), draft("v1", 1));
    let digest = store.publish(&draft, None).await.unwrap().version.digest;
    store.pull(digest, pod.path()).await.unwrap();
    let path = pod.path().join(layout::blob(largest_blob(&draft)));
    let written = path.metadata().unwrap().modified().unwrap();
    fs::File::create(path).unwrap().set_modified(written).unwrap();
    refused(Version::open(pod.path(), digest), "is corrupt");
    store.pull(digest, pod.path()).await.unwrap();
    Version::open(pod.path(), digest).unwrap();
}

#[tokio::test]
async fn a_damaged_engine_is_left_to_be_compiled() {
    let ((objects, store), (folder, local)) = (memory_store(), folder_store());
    let mut draft = draft("v1", 1);
    draft.engines = ["sm_80", "sm_90"].map(|a| Engine { arch: a.into(), bytes: a.into() }).into();
    let contract = draft.outline.manifest.contract.digest;
    let path = layout::engine(contract, "sm_80", recogem_contract::Digest::of(b"sm_80"));
    for store in [&store, &local] {
        store.publish(&draft, Some("prod")).await.unwrap();
        assert_eq!(store.engines(contract).await.unwrap(), ["sm_80", "sm_90"]);
    }
    fs::write(folder.path().join(&path), "damage").unwrap();
    objects.put(&path.into(), "damage".into()).await.unwrap();
    for store in [&store, &local] {
        assert_eq!(fetch(store, &channel("prod")).await.unwrap().engines, ["sm_90"]);
    }
}

#[tokio::test]
async fn a_store_that_vanishes_is_told_from_a_bad_version() {
    let ((objects, store), pod) = (memory_store(), TempDir::new().unwrap());
    let digest = store.publish(&draft("v1", 1), None).await.unwrap().version.digest;
    let gone = faulty::store(&objects, |_, _| ready(faulty::failure()));
    let error = gone.pull(digest, pod.path()).await.unwrap_err();
    assert!(matches!(error, Error::Unavailable { why, .. } if why.contains("connection was lost")));
    objects.delete(&layout::blob(largest_blob(&draft("v1", 1))).into()).await.unwrap();
    refused(store.pull(digest, pod.path()).await, "memory has no blob sha256:");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_is_named() {
    let ((_, store), pod) = (memory_store(), TempDir::new().unwrap());
    let (v1, v2) = (draft("v1", 1), draft("v2", 2));
    let [old, new] = [&v1, &v2].map(|draft| draft.outline.digest);
    store.publish(&v1, None).await.unwrap();
    store.publish(&v2, None).await.unwrap();
    store.pull(old, pod.path()).await.unwrap();
    let tensor = v2.outline.manifest.weights.values().next().unwrap().blob.digest;
    let partial = pod.path().join(layout::PARTIAL).join(tensor.hex());
    std::os::unix::fs::symlink("/dev/full", partial).unwrap();
    let error = store.pull(new, pod.path()).await.unwrap_err();
    assert!(error.to_string().contains("No space left"), "{error}");
    assert!(matches!(error, Error::Version(recogem_version::Error::Io { .. })));
    prune(pod.path(), vec![old.into()]).await.unwrap();
    Version::open(pod.path(), old).unwrap();
    store.load(new, pod.path()).await.unwrap();
}

#[tokio::test]
async fn a_folder_that_cannot_be_written_names_the_file() {
    for version in [draft("v1", 1), large_draft("v1")] {
        let (folder, store) = folder_store();
        let path = folder.path().canonicalize().unwrap().join(layout::blob(largest_blob(&version)));
        fs::create_dir_all(path.join("in the way")).unwrap();
        refused(store.publish(&version, None).await, &format!("cannot write {}: ", path.display()));
    }
}

#[tokio::test]
async fn nothing_done_to_a_folder_store_changes_a_loaded_version() {
    let ((folder, store), cache, pod) =
        (folder_store(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut draft = draft("v1", 1);
    draft.engines.push(Engine { arch: "sm_90".into(), bytes: "code".into() });
    let digest = store.publish(&draft, None).await.unwrap().version.digest;
    let served = store.load(digest, cache.path()).await.unwrap();
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0, "a killed server would leave files");
    // As a sidecar and its server do.
    store.pull(digest, pod.path()).await.unwrap();
    let staged = Version::open(pod.path(), digest).unwrap();

    let engines = layout::engines(draft.outline.manifest.contract.digest);
    for part in [layout::BLOBS, layout::MANIFESTS, &engines] {
        for entry in fs::read_dir(folder.path().join(part)).unwrap().map(Result::unwrap) {
            fs::write(entry.path(), vec![b'?'; entry.metadata().unwrap().len() as usize / 2])
                .unwrap();
        }
    }
    for version in [served, staged] {
        assert_eq!(version.engines, ["code"]);
        assert_eq!(version.catalog.id(version.catalog.items(&[2, 3])[0]), "19");
        for tensor in version.weights.values() {
            assert_eq!(recogem_contract::Digest::of(&tensor.bytes), tensor.digest);
        }
    }
}
