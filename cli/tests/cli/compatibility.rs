//! Versions that release 0.2 stored give the answers that they gave then.

use std::fs::{self, File};

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::common::{Run, recogem};

const STORE: &str = "../artifact/build/tests/fixtures/release-0.2";

#[test]
fn versions_of_release_0_2_give_the_same_answers() {
    let cases: Vec<_> = include_str!("../../../tests/release-0.2/answers.jsonl").lines().collect();
    assert!(!cases.is_empty());
    for case in cases {
        let (old, input): (Value, _) =
            (serde_json::from_str(case).unwrap(), NamedTempFile::new().unwrap());
        fs::write(&input, old["request"].to_string()).unwrap();
        let new = recogem()
            .args(["recommend", "--device=cpu", "--store", STORE, old["of"].as_str().unwrap()])
            .stdin(File::open(&input).unwrap())
            .succeeds();
        let new: Value = serde_json::from_str(&new).unwrap();
        assert_eq!([&new["version"], &new["catalog"]], [&old["version"], &old["catalog"]]);
        let [new, old] = [&new, &old].map(|answer| answer["items"].as_array().unwrap());
        assert_eq!(new.len(), old.len(), "{case}");
        for (new, old) in new.iter().zip(old) {
            assert_eq!([&new["id"], &new["sid"]], [&old["id"], &old["sid"]], "{case}");
            let error = new["score"].as_f64().unwrap() - old["score"].as_f64().unwrap();
            assert!(error.abs() <= 0.001, "{case}: {new}");
        }
    }
}
