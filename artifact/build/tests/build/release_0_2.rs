//! `fixtures/release-0.2` is a store that release 0.2.0 wrote. Every later one must open it, so it
//! is never written again. Its manifests are still in format 1, with the fields that 0.2 added.
//!
//! | Name | What is new in it |
//! |---|---|
//! | `exported` | A graph with a layout, a list of nodes for each step, and every new operator and function |
//! | `ids` | A policy that gives token IDs, and no tokenizer |
//! | `chat` | A chat template, slots of each kind, a profile's own prompt, and private and declared columns |
//! | `updated` | `chat` with two stored updates: one of rows, and one that withdraws an item |
//! | `prod` | A channel whose last entry pairs the model of `chat` with the catalog of `updated` |
//!
//! It also has a retired name, the claim of a publisher that died, and the mark and the journal of
//! a `gc` that died. `tests/release-0.2/answers.jsonl` holds the answers that these versions gave.

use std::{fs, time::SystemTime};

use recogem_catalog::Catalog;
use recogem_contract::{Digest, Filter};
use recogem_store::{Keep, Reference, Store};
use recogem_version::{
    Version,
    script::{Sids, Value, Values},
};
use serde_json::json;

use crate::common::*;

pub const VERSIONS: [&str; 4] = ["ids", "exported", "chat", "updated"];

pub fn store() -> Store {
    Store::open(fixture("release-0.2").to_str().unwrap()).unwrap()
}

async fn open(name: &str) -> Version {
    fetch(&store(), &Reference::version(name)).await.unwrap()
}

/// The IDs of the available items that meet `filter`.
fn allowed(catalog: &Catalog, filter: serde_json::Value) -> Vec<&str> {
    let filter: Filter = serde_json::from_value(filter).unwrap();
    let mask = catalog.mask(&catalog.select([&filter]).unwrap());
    let ranks = (0..catalog.available() as u32).filter(|&rank| mask.allows(rank));
    ranks.map(|rank| catalog.id(catalog.item_at(rank))).collect()
}

/// A refit compares these documents by their digests, and a rollout's blocks name the other two.
#[tokio::test]
async fn each_version_keeps_its_digests() {
    let mut remembered = Vec::new();
    for name in VERSIONS {
        let outline = open(name).await.outline().unwrap();
        let manifest = &outline.manifest;
        assert_eq!(Digest::of_json(manifest), outline.digest, "{name}");
        assert_eq!(outline.graph.digest(), manifest.graph.digest, "{name}");
        assert_eq!(Digest::of_json(&outline.policy), manifest.policy.digest, "{name}");
        let digests = [manifest.weights_digest(), manifest.catalog_digest()];
        remembered.push(digests.map(|digest| digest.hex()[..8].to_owned()).join(" "));
    }
    assert_eq!(
        remembered,
        ["73fd88d7 8123a797", "ea446378 8123a797", "9d4a8e8f d2edc9e3", "9d4a8e8f 45d70eb9"]
    );
}

#[tokio::test]
async fn an_exported_graph_is_planned_whole() {
    let version = open("exported").await;
    let (graph, plan) = (version.outline().unwrap().graph, &version.plan);
    assert_eq!(plan.context.nodes, graph.context);
    assert!(plan.steps.iter().map(|step| &step.nodes).eq(&graph.steps));
    assert_eq!((plan.contract.max_context(), plan.contract.inputs[0].min_len), (7, 1));
}

#[tokio::test]
async fn prompts_give_the_same_tokens() {
    let ids = open("ids").await.prompt.unwrap();
    assert!(ids.tokenizer().is_none());
    assert_eq!(ids.render(&[&[0, 1], &[2, 2]]), [95, 99, 103, 101, 104, 98]);

    let chat = open("chat").await.prompt.unwrap();
    let actions = ["buy", "click"].map(String::from);
    let one = |value: &'static str| Value::One(value.into());
    let values = Values::from([
        ("user", one("1")),
        ("query", one("hi")),
        ("bucket", one("7")),
        ("action", Value::List(&actions)),
    ]);
    let sids = Sids::from([
        ("history", vec![Some(&[0, 1][..]), Some(&[2, 2][..])]),
        ("cart", vec![Some(&[1, 0][..])]),
    ]);
    let text = |flow| {
        let tokens = chat.script(flow).unwrap().tokens(chat.speller(), &values, &sids).unwrap();
        let spelt =
            |id| chat.tokenizer().unwrap().spelling(id).map_or(format!("#{id}"), String::from);
        tokens.into_iter().map(spelt).collect::<String>()
    };
    assert_eq!(
        text(0),
        "<s>T<user><u_1>hi|B<a_0><b_1>,<click><a_2><b_2>|(<a_1><b_0>)#110<end><assistant>"
    );
    // Token 7 is an apostrophe.
    assert_eq!(text(1), "<s>':<a_2><b_2>");
}

#[tokio::test]
async fn columns_keep_their_values_and_declarations() {
    let catalog = open("chat").await.catalog;
    assert_eq!(allowed(&catalog, json!({"price": 1299.5})), ["x"]);
    assert_eq!(allowed(&catalog, json!({"tags": "b"})), ["x", "y"]);
    assert_eq!(allowed(&catalog, json!({"added": "2022-04-03"})), ["17.0"]);
    let schema = catalog.schema();
    refused(schema.check_public("added"), "no column `added` for requests");
    let formats = Vec::from_iter(schema.kept.iter().map(|column| column.format.to_string()));
    assert_eq!(formats, ["date=%d.%m.%Y", "decimal-comma", "text:comma-list"]);
    assert!(schema.exact_ids && schema.renamed["asin"] == "item_id");
}

#[tokio::test]
async fn a_channel_pairs_a_model_with_an_updated_catalog() {
    let (store, cache) = (store(), tempfile::tempdir().unwrap());
    let entry = store.look_up(&channel("prod")).await.unwrap();
    let times = Vec::from_iter(entry.records().map(|record| record.published));
    assert_eq!(times, [1_799_067_396_212_927, 1_799_067_396_265_441]);
    assert_eq!([entry.version.catalog_time, entry.catalog_time], times[..]);

    let pair = store.locate(&channel("prod")).await.unwrap().pair();
    let Version { name, catalog, catalog_origin, .. } =
        store.load(pair, cache.path()).await.unwrap();
    assert_eq!([name, catalog_origin.name], ["chat", "updated"]);
    assert_eq!(allowed(&catalog, json!({})), ["x", "w", "new", "17.0"]);
    assert_eq!(allowed(&catalog, json!({"tags": "d", "price": {"lt": 4}})), ["x"]);
    assert_eq!(catalog.sid_of("y").unwrap(), [1, 0]);
}

#[tokio::test]
async fn gc_understands_what_dead_runs_left() {
    let folder = aged_copy(&fixture("release-0.2"));
    let store = Store::open(folder.path().to_str().unwrap()).unwrap();
    let files =
        |name| fs::read_dir(folder.path().join(name)).unwrap().map(|file| file.unwrap().path());
    let claim = fs::File::open(files("claims").next().unwrap()).unwrap();
    let (expired, keep) =
        (claim.metadata().unwrap().modified().unwrap(), Keep { newest: 4, ..Keep::default() });
    let counts = || ["manifests", "claims", "sweeps", "garbage"].map(|name| files(name).count());
    assert_eq!((names(&store).await, counts()), (VERSIONS.map(String::from).into(), [5, 1, 1, 1]));

    claim.set_modified(SystemTime::now()).unwrap();
    let blobs = files("blobs").count();
    assert_eq!(store.sweep(&keep).await.unwrap().unknown, 0);
    assert_eq!(counts(), [5, 1, 0, 0]);
    assert!(files("blobs").count() < blobs, "only the journal lists some blobs");
    claim.set_modified(expired).unwrap();
    store.sweep(&keep).await.unwrap();
    assert_eq!(counts(), [4, 0, 0, 0]);

    for name in VERSIONS {
        fetch(&store, &Reference::version(name)).await.unwrap();
    }
    refused(store.publish(&draft("retired", 1), None).await, "is taken");
}
