//! Ways to damage text, binary files and JSON.

use std::{fs, path::Path};

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::{Value, json};

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Up to `most` of `words`, end to end. It reaches deeper into a small grammar than edits do.
pub fn phrase(words: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(words), 0..=most).prop_map(|words| words.concat())
}

const WORDS: &[&str] = &[
    "",
    "0",
    "-1",
    "4294967295",
    "99999999999999999999",
    "e99",
    ".nan",
    "null",
    "[",
    "]",
    "{",
    "}",
    "\"",
    "'",
    "\\",
    ",",
    ":",
    "|",
    "\n",
    "é",
    "&a ",
    "*a",
    "\u{7f}",
];

/// Where to cut, how much, and what to put there: a word, or else the byte.
pub type Edit = (Index, usize, Option<&'static str>, u8);

pub fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let word = prop::option::of(prop::sample::select(WORDS));
    prop::collection::vec((any::<Index>(), 0..3usize, word, any::<u8>()), 1..4)
}

pub fn spliced(text: impl Into<Vec<u8>>, edits: &[Edit]) -> Vec<u8> {
    edits.iter().fold(text.into(), |mut bytes: Vec<u8>, (at, cut, word, byte)| {
        let (at, byte) = (at.index(bytes.len()), [byte & 127]);
        let put = word.map_or(&byte[..], str::as_bytes);
        bytes.splice(at..bytes.len().min(at + cut), put.iter().copied());
        bytes
    })
}

/// A binary file keeps its length, or its offsets would hide all else.
pub fn overwritten(mut bytes: Vec<u8>, edits: &[Edit]) -> Vec<u8> {
    for (at, run, _, byte) in edits {
        let at = at.index(bytes.len());
        bytes[at..].iter_mut().take(run * run + 1).for_each(|old| *old = *byte);
    }
    bytes
}

/// JSON stays JSON: some of its values give way to an extreme one, to another of its own, or to none.
pub fn reshaped(json: &[u8], edits: &[Edit]) -> Vec<u8> {
    fn pointers(value: &Value, here: String, all: &mut Vec<String>) {
        for (key, inner) in value.as_object().into_iter().flatten() {
            pointers(inner, format!("{here}/{}", key.replace('~', "~0").replace('/', "~1")), all);
        }
        for (at, inner) in value.as_array().into_iter().flatten().enumerate() {
            pointers(inner, format!("{here}/{at}"), all);
        }
        all.push(here);
    }
    let extremes = json!([
        0,
        1,
        2,
        3,
        7,
        -1,
        0.5,
        1e30,
        1u64 << 31,
        1u64 << 32,
        1u64 << 62,
        u64::MAX,
        "",
        "x",
        [],
        {},
        null,
        true
    ]);
    let (mut value, extremes): (Value, _) =
        (serde_json::from_slice(json).unwrap(), extremes.as_array().unwrap());
    for (at, how, _, byte) in edits {
        let mut all = Vec::new();
        pointers(&value, String::new(), &mut all);
        let (at, byte) = (at.index(all.len()), usize::from(*byte));
        let new = if *how == 0 {
            value.pointer(&all[(at + byte) % all.len()]).unwrap()
        } else {
            &extremes[byte % extremes.len()]
        };
        match (new.clone(), value.pointer_mut(&all[at]).unwrap()) {
            (_, Value::Array(list)) if *how == 1 && !list.is_empty() => {
                drop(list.remove(byte % list.len()))
            }
            (new, old) => *old = new,
        }
    }
    value.to_string().into()
}

/// Damages one of a folder's files.
pub fn damage_one(folder: &Path, file: Index, edits: &[Edit]) {
    let mut files: Vec<_> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    files.retain(|file| !file.ends_with("expected.json"));
    files.sort();
    let (file, bytes) = (file.get(&files), fs::read(file.get(&files)).unwrap());
    let is_json = file.extension().is_some_and(|extension| extension == "json");
    fs::write(file, if is_json { reshaped(&bytes, edits) } else { overwritten(bytes, edits) })
        .unwrap();
}
