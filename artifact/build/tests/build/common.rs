use std::{
    collections::BTreeMap,
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use object_store::memory::InMemory;
use recogem_build::{Checkpoint, Draft, Listing, build};
use recogem_contract::{Digest, Dtype, Policy, Tensor, Weights};
use recogem_store::{Head, Lineage, Published, Reference, Store, Target};
use recogem_version::Version;
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures").join(name)
}

/// A lazy decoder with two levels of eight codes. `users` sets the size of one table.
pub fn config(users: usize) -> Value {
    let fields = json!([
        {"name": "item", "kind": "sid", "dim": 4, "vocab": 0},
        {"name": "user", "kind": "ids", "dim": 4, "vocab": users},
    ]);
    json!({
        "model_type": "lazy_decoder", "d_model": 8, "layers": 1, "heads": 1, "ffn_width": 8,
        "kv_groups": 1, "kv_layers": 1, "kv_split": 2, "norm_eps": 1e-6, "sid_vocab": [8, 8],
        "pathways": [{"name": "history", "max_len": 4, "fields": fields}],
    })
}

/// Tensors that differ from each other, and from those of any other seed.
pub fn weights(config: &Value, seed: u32) -> Weights {
    let graph = recogem_family::import(config, &BTreeMap::new()).unwrap();
    let tensor = |((name, shape), i): ((String, Vec<usize>), u32)| {
        let run =
            (0..1021).flat_map(|n| ((seed * 1000 + i) as f32 + n as f32 / 1024.).to_le_bytes());
        let size = shape.iter().product::<usize>() * 4;
        let mut bytes = run.collect::<Vec<_>>().repeat(size.div_ceil(4084));
        bytes.truncate(size);
        (name, Tensor::new(Dtype::F32, shape, bytes.into()))
    };
    graph.weights.into_iter().zip(0..).map(tensor).collect()
}

pub fn checkpoint(seed: u32) -> Checkpoint {
    Checkpoint::new(config(2), weights(&config(2), seed))
}

/// Items `0` to `count - 1`. Another `shift` gives each another SID.
pub fn items(count: u32, shift: u32) -> Listing {
    Listing::from_items((0..count).map(|i| (i.to_string(), [(i / 8 + shift) % 8, i % 8]))).unwrap()
}

pub fn policy(yaml: &str) -> Policy {
    Policy::from_yaml(yaml).unwrap()
}

pub fn draft(name: &str, seed: u32) -> Draft {
    build(name, &checkpoint(seed), &items(20, 0), &Policy::default()).unwrap()
}

/// A version with one blob of 20 MB, which travels in three pieces.
pub fn large_draft(name: &str) -> Draft {
    let config = config(1_250_000);
    let checkpoint = Checkpoint::new(config.clone(), weights(&config, 1));
    build(name, &checkpoint, &items(20, 0), &Policy::default()).unwrap()
}

pub fn largest_blob(draft: &Draft) -> Digest {
    draft.outline.manifest.blobs().keys().max_by_key(|blob| blob.size).unwrap().digest
}

pub fn folder_store() -> (TempDir, Store) {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path().to_str().unwrap()).unwrap();
    (folder, store)
}

pub fn memory_store() -> (Arc<InMemory>, Store) {
    let objects = Arc::new(InMemory::new());
    (objects.clone(), Store::over("memory", objects))
}

pub fn channel(name: &str) -> Reference {
    Reference::Channel(name.into())
}

/// Publishes a version only if its channel is still at `head`.
pub async fn publish_after(
    store: &Store,
    draft: &Draft,
    head: &Head,
) -> Result<Published, recogem_store::Error> {
    let upload = store.upload(draft).await?;
    let published = upload.commit(draft, Lineage::default(), Target::After(head)).await;
    upload.release().await;
    published
}

/// Pulls a version as a new pod would.
pub async fn fetch(store: &Store, reference: &Reference) -> Result<Version, recogem_store::Error> {
    store.load(store.resolve(reference).await?.digest, TempDir::new().unwrap().path()).await
}

pub async fn names(store: &Store) -> Vec<String> {
    store.versions().await.unwrap().into_iter().map(|named| named.version.name).collect()
}

pub fn copy_files(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::write(to.join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
}

/// A copy of a store whose files all look two days old, so that its claims and marks have expired.
pub fn aged_copy(store: &Path) -> TempDir {
    let (copy, mut folders) = (TempDir::new().unwrap(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        fs::create_dir_all(copy.path().join(&folder)).unwrap();
        for entry in fs::read_dir(store.join(&folder)).unwrap().map(Result::unwrap) {
            let path = folder.join(entry.file_name());
            if entry.path().is_dir() {
                folders.push(path);
                continue;
            }
            fs::copy(entry.path(), copy.path().join(&path)).unwrap();
            let written = SystemTime::now() - Duration::from_hours(48);
            fs::File::open(copy.path().join(path)).unwrap().set_modified(written).unwrap();
        }
    }
    copy
}

#[track_caller]
pub fn refused<T>(result: Result<T, impl Display>, cause: &str) {
    let message = format!("{:#}", result.err().unwrap_or_else(|| panic!("no error about {cause}")));
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}
