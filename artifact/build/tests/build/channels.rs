//! What a channel serves after promotions, and after damage to its log.

use std::{
    fs::{self, File},
    path::Path,
    time::{Duration, SystemTime},
};

use recogem_build::{Destination, Recipe, Update, build};
use recogem_contract::{Digest, Policy};
use recogem_store::{Fault, Keep, Lineage, OlderCatalog, Reference, Store, Target};
use serde::Deserialize;
use serde_json::json;

use crate::common::*;

/// Builds on `prod`, and moves it.
pub async fn update(store: &Store, recipe: Recipe<'_>) {
    let destination = Destination { store, from: Some(&channel("prod")), channel: Some("prod") };
    destination.publish(recipe, |_| Ok(Vec::new())).await.unwrap();
}

pub async fn refit(store: &Store, name: &str, seed: u32) {
    update(store, Recipe { name, checkpoint: Some(&checkpoint(seed)), ..Recipe::default() }).await;
}

pub async fn relist(store: &Store, name: &str, count: u32) {
    update(store, Recipe { name, catalog: Some(&items(count, 0)), ..Recipe::default() }).await;
}

pub async fn withdraw(store: &Store, name: &str, id: &str) {
    let ids = [id.to_owned()];
    update(store, Recipe { name, update: Some(Update::Withdraw(&ids)), ..Recipe::default() }).await;
}

async fn promote(store: &Store, name: &str, older: OlderCatalog) -> bool {
    store.promote_from(&Reference::version(name), "prod", older).await.unwrap().kept_catalog
}

/// Such as `v1`, or `v1+v3` for the model of v1 with the catalog of v3.
pub async fn serves(store: &Store, name: &str) -> String {
    let located = store.locate(&channel(name)).await.unwrap();
    let names: Vec<_> =
        [located.version].into_iter().chain(located.catalog).map(|v| v.name).collect();
    names.join("+")
}

async fn catalog_time(store: &Store, reference: &Reference) -> u64 {
    store.locate(reference).await.unwrap().catalog_time
}

/// v1 has 20 items, v2 is a refit, and v3 withdraws the last item.
pub async fn withdraw_after_a_refit(store: &Store) {
    store.publish(&draft("v1", 1), Some("prod")).await.unwrap();
    refit(store, "v2", 2).await;
    relist(store, "v3", 19).await;
}

fn reopen(folder: &Path) -> Store {
    Store::open(folder.to_str().unwrap()).unwrap()
}

#[tokio::test]
async fn an_older_model_keeps_the_channels_catalog_through_gc_and_a_refit() {
    let (store, prod) = (memory_store().1, channel("prod"));
    withdraw_after_a_refit(&store).await;
    let time = catalog_time(&store, &prod).await;
    assert!(promote(&store, "v1", OlderCatalog::Skip).await);
    assert!(promote(&store, "v1", OlderCatalog::Skip).await);
    assert_eq!(serves(&store, "prod").await, "v1+v3");
    assert_eq!(store.head("prod").await.unwrap().length, 4);
    store.promote_from(&prod, "other", OlderCatalog::Skip).await.unwrap();
    assert_eq!(serves(&store, "other").await, "v1+v3");

    store.sweep(&Keep::default()).await.unwrap();
    assert_eq!(names(&store).await, ["v1", "v3"]);
    update(&store, Recipe { name: "v4", policy: Some(&policy("beam: 4")), ..Recipe::default() })
        .await;
    refit(&store, "v5", 5).await;
    assert_eq!(serves(&store, "prod").await, "v5");
    let [v4, v5] = ["v4", "v5"].map(Reference::version);
    let v4 = fetch(&store, &v4).await.unwrap();
    assert_eq!(v4.manifest.weights, draft("v1", 1).outline.manifest.weights);
    assert_eq!((v4.catalog.len(), fetch(&store, &v5).await.unwrap().catalog.len()), (19, 19));
    assert_eq!([catalog_time(&store, &prod).await, catalog_time(&store, &v5).await], [time; 2]);
}

#[tokio::test]
async fn a_catalog_is_as_new_as_its_publication_or_its_return_by_name() {
    let (store, prod) = (memory_store().1, channel("prod"));
    withdraw_after_a_refit(&store).await;
    let mut times = vec![catalog_time(&store, &prod).await];
    assert!(!promote(&store, "v2", OlderCatalog::Take).await);
    assert_eq!(serves(&store, "prod").await, "v2");
    times.push(catalog_time(&store, &prod).await);
    // The catalog that was returned to is now the newer one.
    assert!(promote(&store, "v3", OlderCatalog::Skip).await);
    assert!(!promote(&store, "v1", OlderCatalog::Skip).await, "v1 has the same catalog as v2");
    assert_eq!(catalog_time(&store, &prod).await, times[1]);

    // v4 has the catalog digest of v3, and v5 that of v1.
    for (name, count) in [("v4", 19), ("v5", 20)] {
        relist(&store, name, count).await;
        assert_eq!(serves(&store, "prod").await, name);
        times.push(catalog_time(&store, &prod).await);
    }
    assert!(times.is_sorted_by(|a, b| a < b), "{times:?}");
    store.publish(&draft("v6", 6), None).await.unwrap();
    assert!(!promote(&store, "v6", OlderCatalog::Skip).await);
}

#[tokio::test]
async fn a_catalog_of_another_quantizer_is_never_built_into_a_refit() {
    let store = memory_store().1;
    store.publish(&draft("v1", 1), Some("prod")).await.unwrap();
    let requantized = build("v2", &checkpoint(2), &items(19, 1), &Policy::default()).unwrap();
    store.publish(&requantized, Some("prod")).await.unwrap();
    promote(&store, "v1", OlderCatalog::Skip).await;
    refit(&store, "v3", 3).await;
    assert_eq!(serves(&store, "prod").await, "v3+v2");
    let v3 = fetch(&store, &Reference::version("v3")).await.unwrap();
    assert_eq!(v3.manifest.catalog, draft("v1", 1).outline.manifest.catalog);
    withdraw(&store, "v4", "0").await;
    assert_eq!(serves(&store, "prod").await, "v3+v4");
    let pair = store.locate(&channel("prod")).await.unwrap().pair();
    let served = store.load(pair, tempfile::tempdir().unwrap().path()).await.unwrap();
    assert_eq!(
        (served.catalog.sid_of("1").unwrap(), served.catalog.available()),
        (&[0, 1][..], 18)
    );
    relist(&store, "v5", 18).await;
    assert_eq!(serves(&store, "prod").await, "v5");
}

#[tokio::test]
async fn running_an_old_build_again_does_not_bring_its_catalog_back() {
    let store = memory_store().1;
    withdraw_after_a_refit(&store).await;
    store.publish(&draft("v1", 1), Some("prod")).await.unwrap();
    assert_eq!(serves(&store, "prod").await, "v1+v3");
}

#[tokio::test]
async fn times_grow_after_a_publisher_whose_clock_was_ahead() {
    let (store, first, far) = (memory_store().1, draft("v1", 1), 1 << 52);
    let upload = store.upload(&first).await.unwrap();
    let lineage = Lineage { after: far, inherited_catalog_time: None };
    upload.commit(&first, lineage, Target::Channel("prod")).await.unwrap();
    upload.release().await;
    relist(&store, "a", 19).await;
    assert_eq!(catalog_time(&store, &Reference::version("a")).await, far + 2);
    assert_eq!(names(&store).await, ["v1", "a"]);
}

/// How release 0.1 parses a record or an entry.
#[derive(Debug, Deserialize)]
struct OldPointer {
    name: String,
    digest: Digest,
}

#[tokio::test]
async fn release_0_1_reads_all_but_a_pair_and_is_told_why() {
    let (folder, store) = folder_store();
    withdraw_after_a_refit(&store).await;
    promote(&store, "v1", OlderCatalog::Skip).await;
    let read = |path: &str| {
        serde_json::from_slice::<OldPointer>(&fs::read(folder.path().join(path)).unwrap())
    };
    assert_eq!(read("versions/v1").unwrap().digest, draft("v1", 1).outline.digest);
    assert_eq!(read("channels/prod/000000000003").unwrap().name, "v3");
    refused(read("channels/prod/000000000004"), "upgrade recogem");
}

/// Rewrites records or entries as release 0.1 wrote them, with files that look newer in this order.
pub fn as_release_0_1(folder: &Path, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
    for (path, seconds) in paths.into_iter().zip(0..) {
        let path = folder.join(path);
        let OldPointer { name, digest } =
            serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        fs::write(&path, json!({"name": name, "digest": digest}).to_string()).unwrap();
        let time = SystemTime::now() - Duration::from_secs(100 - seconds);
        File::open(path).unwrap().set_modified(time).unwrap();
    }
}

#[tokio::test]
async fn the_log_tells_which_of_release_0_1s_catalogs_is_older_when_files_times_do_not() {
    let (folder, store) = folder_store();
    withdraw_after_a_refit(&store).await;
    as_release_0_1(folder.path(), (1..=3).map(|n| format!("channels/prod/{n:012}")));
    as_release_0_1(folder.path(), ["versions/v3", "versions/v2", "versions/v1"]);
    promote(&store, "v1", OlderCatalog::Skip).await;
    assert_eq!(serves(&store, "prod").await, "v1+v3");
}

#[tokio::test]
async fn no_lost_entry_rolls_a_channel_back_and_the_gap_is_filled() {
    let (folder, store) = folder_store();
    for n in 1..=6 {
        store.publish(&draft(&format!("v{n}"), 1), Some("prod")).await.unwrap();
    }
    for lost in (1..6).map(|n| n..n + 1).chain(std::iter::once(1..6)) {
        let path = |n: u64| folder.path().join(format!("channels/prod/{n:012}"));
        lost.clone().for_each(|n| fs::remove_file(path(n)).unwrap());
        let store = reopen(folder.path());
        assert_eq!(serves(&store, "prod").await, "v6");
        let garbage = reopen(folder.path()).garbage(&Keep::default()).await.unwrap();
        assert!(garbage.versions.iter().all(|version| version.name != "v6"));
        let gap = Fault::Gap { channel: "prod".into(), numbers: lost.clone() };
        assert_eq!(store.faults().await.unwrap(), [gap]);
        store.fill_gap("prod", lost).await.unwrap();
        assert_eq!(store.faults().await.unwrap(), []);
    }
    fs::remove_file(folder.path().join("channels/prod/000000000003")).unwrap();
    refit(&reopen(folder.path()), "v7", 7).await;
    assert_eq!(reopen(folder.path()).head("prod").await.unwrap().length, 7);
}

#[tokio::test]
async fn an_empty_last_entry_offers_its_repair() {
    let (folder, store) = folder_store();
    withdraw_after_a_refit(&store).await;
    refit(&store, "v4", 4).await;
    refused(store.restore_channel("prod", &Reference::version("v1")).await, "is not damaged");
    File::create(folder.path().join("channels/prod/000000000004")).unwrap();
    let offer = "channels/prod/000000000004 is empty or damaged; `recogem repair --store";
    refused(store.locate(&channel("prod")).await, offer);
    refused(store.sweep(&Keep::default()).await, offer);
    let faults = store.faults().await.unwrap();
    let [Fault::LastEntry { number: 4, before: Some(before), .. }] = &faults[..] else {
        panic!("{faults:?}")
    };
    assert_eq!(before.version.version.name, "v3");
    store.restore_channel("prod", &Reference::version("v2")).await.unwrap();
    assert_eq!(serves(&store, "prod").await, "v2+v3");
    assert_eq!(store.faults().await.unwrap(), []);
}

#[tokio::test]
async fn an_impossible_name_or_time_is_damage_that_repair_mends() {
    let times =
        ["published", "catalog_time", "channel_catalog_time"].map(|key| (key, json!(u64::MAX)));
    for (key, value) in times.into_iter().chain([("name", json!("../v1"))]) {
        let (folder, store) = folder_store();
        store.publish(&draft("v1", 1), Some("prod")).await.unwrap();
        let path = folder.path().join("channels/prod/000000000001");
        let mut entry: serde_json::Value =
            serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        entry[key] = value;
        fs::write(path, entry.to_string()).unwrap();
        refused(store.publish(&draft("v2", 2), Some("prod")).await, "recogem repair");
        store.restore_channel("prod", &Reference::version("v1")).await.unwrap();
        store.publish(&draft("v2", 2), Some("prod")).await.unwrap();
        assert_eq!(serves(&store, "prod").await, "v2");
    }
}

#[tokio::test]
async fn an_empty_record_blocks_only_its_name_and_costs_no_version() {
    let (folder, store) = folder_store();
    withdraw_after_a_refit(&store).await;
    File::create(folder.path().join("versions/v1")).unwrap();
    refused(store.resolve(&Reference::version("v1")).await, "recogem repair");
    store.sweep(&Keep::default()).await.unwrap();
    let faults = store.faults().await.unwrap();
    let [Fault::Name { candidates, .. }] = &faults[..] else { panic!("{faults:?}") };
    store.restore_name(&candidates[0]).await.unwrap();
    assert_eq!(fetch(&store, &Reference::version("v1")).await.unwrap().catalog.len(), 20);
}
