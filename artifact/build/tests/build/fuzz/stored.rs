//! What a store holds: a version's blobs, records, channel entries, claims and journals.

use std::{collections::BTreeMap, fs, ops::Range, sync::LazyLock};

use bytes::Bytes;
use futures::executor::block_on;
use proptest::{
    prelude::*,
    sample::{Index, select},
};
use recogem_build::{Draft, build};
use recogem_catalog::{RemoteCatalog, RemoteParts};
use recogem_contract::Digest;
use recogem_store::{Fault, Keep, Reference, Store};
use recogem_version::{Blob, Content, Documents, Manifest, Version, gate, layout, script::Sample};
use tokio::runtime::{Builder, Runtime};

use super::{
    catalogs::{CSV, exercise},
    damage::*,
    documents::POLICY,
};
use crate::{
    common::*,
    prompts::{ADDED, listing, llama},
    release_0_2,
};

/// A version that reads tokens, and whose policy uses its columns.
pub static COLUMNS: LazyLock<Draft> =
    LazyLock::new(|| build("v1", &llama(ADDED), &listing(CSV), &policy(POLICY)).unwrap());
pub static EXPORTED: LazyLock<Draft> = LazyLock::new(|| of_release_0_2("exported"));
/// A version with slots, a chat template and stored updates.
static UPDATED: LazyLock<Draft> = LazyLock::new(|| of_release_0_2("updated"));

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn of_release_0_2(name: &str) -> Draft {
    let (store, runtime) = (release_0_2::store(), runtime());
    let digest = runtime.block_on(store.resolve(&Reference::version(name))).unwrap().digest;
    let outline = runtime.block_on(store.outline(digest)).unwrap();
    let read = |path| Bytes::from(fs::read(fixture("release-0.2").join::<String>(path)).unwrap());
    let blobs =
        outline.manifest.digests().map(|blob| (blob, Content::Memory(read(layout::blob(blob)))));
    Draft {
        blobs: blobs.collect(),
        manifest: read(layout::manifest(digest)),
        outline,
        engines: Vec::new(),
    }
}

fn drafts() -> [&'static Draft; 3] {
    [&COLUMNS, &UPDATED, &EXPORTED]
}

/// Does all that a server does with a version's catalog and prompts.
pub fn exercise_version(version: &Version) {
    exercise(&version.catalog);
    exercise(&version.catalog.without(|item| item == 0));
    let (Some(prompt), contract) = (&version.prompt, &version.plan.contract) else { return };
    let sid = version.catalog.sid(0);
    for flow in 0..contract.flows.len() {
        let Some(script) = prompt.script(flow) else {
            assert!(prompt.render(&[sid]).len() <= contract.max_context());
            continue;
        };
        let sample = Sample::new(script, prompt.speller(), |_| vec![sid; 2]);
        let _ = script.tokens(prompt.speller(), &sample.values(), &sample.sids);
    }
}

/// Stores other bytes for a blob, and gives it their digest.
type Change<'a> = &'a mut dyn FnMut(&mut Blob, &dyn Fn(&[u8]) -> Vec<u8>);

/// Opens `draft` after `damage` has changed its blobs, or has returned another manifest.
fn open_damaged(draft: &Draft, damage: impl FnOnce(&mut Manifest, Change) -> Option<Vec<u8>>) {
    let (mut manifest, mut blobs) = (draft.outline.manifest.clone(), draft.blobs.clone());
    let whole = damage(&mut manifest, &mut |blob, change| {
        let bytes = change(&blobs[&blob.digest].read().unwrap());
        *blob = Blob::of(&bytes);
        blobs.insert(blob.digest, Content::Memory(bytes.into()));
    });
    let [graph, policy, contract] = [manifest.graph, manifest.policy, manifest.contract]
        .map(|blob| blobs[&blob.digest].read().unwrap());
    let manifest = Bytes::from(whole.unwrap_or_else(|| serde_json::to_vec(&manifest).unwrap()));
    let documents = Documents { manifest: manifest.clone(), graph, policy, contract };
    let Ok(outline) = gate(Digest::of(&manifest), &documents) else { return };
    if let Ok(version) = (Draft { outline, manifest, blobs, engines: Vec::new() }).to_version() {
        exercise_version(&version);
    }
}

/// A word to put in place of another, or `None` to cut that out.
fn words() -> impl Strategy<Value = Option<u32>> {
    prop::option::weighted(0.8, prop_oneof![0..9u32, Just(u32::MAX), any::<u32>()])
}

fn with_word(bytes: &[u8], at: Index, word: Option<u32>) -> Vec<u8> {
    let (at, word) = (at.index(bytes.len() / 4 + 1) * 4, word.map(u32::to_le_bytes));
    [&bytes[..at], word.as_slice().as_flattened(), bytes.get(at + 4..).unwrap_or_default()].concat()
}

struct InMemory(BTreeMap<String, Bytes>);

impl RemoteParts for InMemory {
    type Error = recogem_catalog::Error;

    fn size(&self, part: &str) -> u64 {
        self.0.get(part).map_or(0, |bytes| bytes.len() as u64)
    }

    async fn read(&self, part: &str, range: Range<u64>) -> Result<Bytes, Self::Error> {
        Ok(self.0[part].slice(range.start as usize..range.end as usize))
    }
}

/// Uses a store in which one small file is damaged, and mends it as `recogem repair` would.
async fn use_and_repair(store: &Store) {
    let _ = store.garbage(&Keep::default()).await;
    for record in store.versions().await.unwrap() {
        assert!(
            record.published < 1 << 58,
            "`recogem versions` can show dates up to the year 9999"
        );
    }
    for fault in store.faults().await.unwrap() {
        match fault {
            Fault::Name { candidates, .. } => store.restore_name(&candidates[0]).await.unwrap(),
            _ => drop(store.restore_channel("prod", &Reference::version("chat")).await.unwrap()),
        }
    }
    let chat = store.resolve(&Reference::version("chat")).await;
    let _ = async { store.promote(&chat?, "prod").await }.await;
    let published = store.publish(&COLUMNS, Some("prod")).await.unwrap();
    assert_eq!(store.resolve(&channel("prod")).await.unwrap(), published.version);
}

#[test]
fn the_originals_are_sound() {
    for draft in drafts() {
        exercise_version(&draft.to_version().unwrap());
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    /// Two parts are damaged, so that an update and the arrays under it can both be.
    #[test]
    fn catalog_parts(draft: Index, changes in prop::collection::vec((any::<(Index, Index)>(), words()), 1..3)) {
        open_damaged(drafts()[draft.index(3)], |manifest, change| {
            let parts = &mut manifest.catalog.parts;
            for ((part, at), word) in changes {
                let part = part.index(parts.len());
                change(parts.values_mut().nth(part).unwrap(), &|bytes| with_word(bytes, at, word));
            }
            None
        });
    }

    #[test]
    fn catalog_updates(changes in prop::collection::vec((0..2, any::<Index>(), words()), 1..4)) {
        open_damaged(&UPDATED, |manifest, change| {
            for (number, at, word) in changes {
                change(manifest.catalog.parts.get_mut(&format!("update.{number}")).unwrap(), &|bytes| with_word(bytes, at, word));
            }
            None
        });
    }

    /// An update reads ranges of a catalog, which no digest covers.
    #[test]
    fn remote_catalog(part: Index, at: Index, word in words()) {
        let mut parts = items(20, 0).index(2).unwrap().parts().clone();
        let part = part.index(parts.len());
        let part = parts.values_mut().nth(part).unwrap();
        *part = with_word(part, at, word).into();
        let remote = RemoteCatalog { parts: InMemory(parts), levels: 2 };
        for item in 0..24u32 {
            let state = block_on(remote.state_of(&item.to_string())).ok().flatten();
            prop_assert!(state.is_none_or(|state| state.sid.len() <= 2));
            let _ = block_on(remote.has_prefix_clash(&[item / 8, item % 8]));
        }
    }

    #[test]
    fn manifest(draft: Index, edits in edits()) {
        let draft = drafts()[draft.index(3)];
        open_damaged(draft, |_, _| Some(reshaped(&draft.manifest, &edits)));
    }

    #[test]
    fn documents(draft: Index, which in 0..5usize, edits in edits()) {
        open_damaged(drafts()[draft.index(3)], |Manifest { graph, policy, contract, prompt, tokenizer, .. }, change| {
            let documents = [Some(graph), Some(policy), Some(contract), prompt.as_mut(), tokenizer.as_mut()];
            change(documents.into_iter().nth(which)??, &|json| reshaped(json, &edits));
            None
        });
    }

    #[test]
    fn scripts(edits in edits()) {
        open_damaged(&UPDATED, |manifest, change| {
            change(manifest.prompt.as_mut().unwrap(), &|json| reshaped(json, &edits));
            None
        });
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn small_files(folder in select(&["channels/prod", "channels/prod", "versions", "claims", "garbage"]), edits in edits()) {
        let copy = aged_copy(&fixture("release-0.2"));
        let files = fs::read_dir(copy.path().join(folder)).unwrap().map(|file| file.unwrap().path());
        let last = files.max().unwrap();
        fs::write(&last, reshaped(&fs::read(&last).unwrap(), &edits[..1])).unwrap();
        runtime().block_on(use_and_repair(&Store::open(copy.path().to_str().unwrap()).unwrap()));
    }
}
