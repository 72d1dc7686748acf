//! Weights, tokenizers and adapters as users' files hold them.

use std::{
    fs,
    io::{Cursor, Read, Write},
    path::Path,
};

use proptest::{
    prelude::*,
    sample::{Index, select},
};
use recogem_build::{Checkpoint, OpenOptions, build};
use recogem_contract::Policy;
use recogem_version::Tokenizer;
use serde_json::{Value, json};
use tempfile::TempDir;
use zip::{ZipArchive, ZipWriter, write::SimpleFileOptions};

use super::damage::*;
use crate::{
    checkpoints::{slow_cases, with_graph, with_slow_tokenizer},
    common::*,
    prompts::{ADDED, llama},
};

/// Each opcode of a pickle that takes no bytes after it, and some with their bytes.
const OPCODES: &[&[u8]] = &[
    b"(",
    b")",
    b"]",
    b"}",
    b"t",
    b"a",
    b"e",
    b"s",
    b"u",
    b"b",
    b"R",
    b"Q",
    b"N",
    b"0",
    b"1",
    b"2",
    b".",
    b"\x81",
    b"\x85",
    b"\x86",
    b"\x87",
    b"\x90",
    b"\x92",
    b"\x93",
    b"\x94",
    b"h\x00",
    b"h\x05",
    b"q\x01",
    b"K\x00",
    b"J\xff\xff\xff\xff",
    b"\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x7f",
    b"U\x010",
];

/// The `torch` fixture with another pickle in its archive.
fn with_pickle(change: impl Fn(Vec<u8>) -> Vec<u8>) -> TempDir {
    let folder = with_graph("torch");
    let path = folder.path().join("pytorch_model.bin");
    let mut old = ZipArchive::new(Cursor::new(fs::read(&path).unwrap())).unwrap();
    let mut new = ZipWriter::new(fs::File::create(path).unwrap());
    for index in 0..old.len() {
        let (mut entry, mut bytes) = (old.by_index(index).unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        let name = str::from_utf8(entry.name_raw()).unwrap();
        new.start_file(name, SimpleFileOptions::default()).unwrap();
        new.write_all(&if name.ends_with("data.pkl") { change(bytes) } else { bytes }).unwrap();
    }
    new.finish().unwrap();
    folder
}

/// Reads all the tensors of the folder's graph. False if the folder is refused.
fn read_tensors(folder: &Path) -> bool {
    let read = || {
        let checkpoint = Checkpoint::open(folder)?;
        let graph = checkpoint.import()?;
        for (name, tensor) in checkpoint.weights(graph.weights.keys())? {
            assert_eq!(tensor.to_f32().len(), graph.weights[&name].iter().product::<usize>());
        }
        anyhow::Ok(())
    };
    read().is_ok()
}

/// Puts `value` into the dictionary that `pickle` holds, under the key `more`.
fn with_entry(pickle: Vec<u8>, value: &[u8]) -> Vec<u8> {
    [pickle.strip_suffix(b".").unwrap(), b"U\x04more", value, b"s."].concat()
}

/// Python writes a text once, and then refers to it, as in a list of each item's category.
#[test]
fn a_pickle_may_repeat_a_value_often_but_not_exponentially() {
    let labels = [b"](U\x04tentq\xff", &b"h\xff".repeat(50_000)[..], b"e"].concat();
    assert!(read_tensors(with_pickle(|pickle| with_entry(pickle, &labels)).path()));
    // Each of 60 tuples holds the one before it twice.
    let doubling = [&b")"[..], &b"2\x86".repeat(60)].concat();
    let folder = with_pickle(|pickle| with_entry(pickle, &doubling));
    refused(Checkpoint::open(folder.path()), "its pickle repeats too much");
}

#[test]
fn a_charsmap_cannot_claim_more_than_it_has() {
    let mut tokenizer: Value = serde_json::from_slice(&llama(ADDED).tokenizer.unwrap()).unwrap();
    let mut with = |charsmap| {
        tokenizer["normalizer"] = json!({"type": "Precompiled", "precompiled_charsmap": charsmap});
        Tokenizer::new(tokenizer.to_string().as_bytes())
    };
    refused(with("8P///wAAAAA="), "`precompiled_charsmap` is damaged");
    refused(
        with("BAAAAAAAAAA=").and_then(|tokenizer| tokenizer.encode("a", false)),
        "its tables are damaged",
    );
}

#[test]
fn one_token_cannot_claim_a_huge_vocabulary() {
    let model = json!({"type": "BPE", "vocab": {"a": 1 << 24}, "merges": []});
    refused(
        Tokenizer::new(json!({"model": model}).to_string().as_bytes()),
        "the token ID 16777216",
    );
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn checkpoint_files(form in select(&["safetensors", "torch", "torch-shards"]), file: Index, tokens in prop::bool::weighted(0.25), edits in edits()) {
        let folder = with_graph(form);
        if tokens {
            copy_files(&fixture("sentencepiece"), folder.path());
        }
        damage_one(folder.path(), file, &edits);
        let Ok(checkpoint) = Checkpoint::open(folder.path()) else { return Ok(()) };
        let _ = checkpoint.tokenizer.as_ref().map(|json| Tokenizer::new(json)?.encode("a ｂ é <a_1>", true));
        let _ = build("v1", &checkpoint, &items(20, 0), &Policy::default());
    }

    #[test]
    fn pickle(changes in prop::collection::vec((any::<Index>(), 0..3usize, select(OPCODES)), 1..4)) {
        read_tensors(with_pickle(|mut pickle| {
            for (at, cut, opcode) in &changes {
                let at = at.index(pickle.len());
                pickle.splice(at..pickle.len().min(at + cut), opcode.iter().copied());
            }
            pickle
        }).path());
    }

    #[test]
    fn safetensors_header(dtype in select(&["F32", "F64", "F8_E4M3", "F4", "I32", "BOOL"]), edits in edits()) {
        let folder = with_graph("safetensors");
        let path = folder.path().join("model.safetensors");
        let file = fs::read(&path).unwrap();
        let (header, data) = file[8..].split_at(u64::from_le_bytes(*file.first_chunk().unwrap()) as usize);
        let header = reshaped(String::from_utf8_lossy(header).replacen("F32", dtype, 1).as_bytes(), &edits);
        fs::write(path, [&header.len().to_le_bytes()[..], &header, data].concat()).unwrap();
        read_tensors(folder.path());
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn slow_tokenizer(case: Index, file: Index, edits in edits()) {
        let case = case.get(&slow_cases()).clone();
        let folder = with_slow_tokenizer(&case["files"], &case["config"]);
        damage_one(folder.path(), file, &edits);
        let Ok(checkpoint) = Checkpoint::open(folder.path()) else { return Ok(()) };
        let _ = checkpoint.tokenizer.as_ref().map(|json| Tokenizer::new(json)?.encode("a  é <a_1>", true));
    }

    #[test]
    fn files_beside_a_fast_tokenizer(listed: bool, file: Index, edits in edits()) {
        let folder = with_graph("safetensors");
        let mut config = json!({
            "tokenizer_class": "LlamaTokenizer", "add_bos_token": false, "eos_token": "<end>",
            "extra_special_tokens": {"user_token": "<user>"},
            "chat_template": [{"name": "default", "template": "{{ eos_token }}"}],
        });
        if listed {
            config["added_tokens_decoder"] = json!({"134": {"content": "<new>", "lstrip": true}});
        }
        for (name, json) in [
            ("tokenizer.json", serde_json::from_slice(&llama(ADDED).tokenizer.unwrap()).unwrap()),
            ("tokenizer_config.json", config),
            ("added_tokens.json", json!({"<new>": 134})),
            ("special_tokens_map.json", json!({"pad_token": {"content": "<pad>"}, "additional_special_tokens": ["<x>"]})),
            ("generation_config.json", json!({"do_sample": true, "top_k": 3, "decoder_start_token_id": 0})),
        ] {
            fs::write(folder.path().join(name), json.to_string()).unwrap();
        }
        prop_assert!(Checkpoint::open(folder.path()).is_ok());
        damage_one(folder.path(), file, &edits);
        let Ok(checkpoint) = Checkpoint::open(folder.path()) else { return Ok(()) };
        let _ = (checkpoint.notes(), checkpoint.import());
        let _ = checkpoint.tokenizer.as_ref().map(|json| Tokenizer::new(json)?.encode("a <new><a_0>", true));
    }

    /// A header keeps its length, or nothing after it would be read.
    #[test]
    fn adapter(of_header: bool, edits in edits()) {
        let (saved, folder) = (Path::new("../../python/tests/fixtures/lc-rec"), tempfile::tempdir().unwrap());
        let [mut config, mut weights] = ["adapter_config.json", "adapter_model.safetensors"].map(|file| fs::read(saved.join("lora").join(file)).unwrap());
        if of_header {
            let header = overwritten(weights[..4000].into(), &edits);
            weights[..4000].copy_from_slice(&header);
        } else {
            config = reshaped(&config, &edits);
        }
        fs::write(folder.path().join("adapter_config.json"), config).unwrap();
        fs::write(folder.path().join("adapter_model.safetensors"), weights).unwrap();
        let options = OpenOptions { adapter: Some(folder.path()), config: None };
        let Ok(checkpoint) = Checkpoint::open_with(&saved.join("base"), &options) else { return Ok(()) };
        let Ok(graph) = checkpoint.import() else { return Ok(()) };
        for (name, tensor) in checkpoint.weights(graph.weights.keys()).unwrap_or_default() {
            prop_assert_eq!(tensor.to_f32().len(), graph.weights[&name].iter().product::<usize>());
        }
    }
}
