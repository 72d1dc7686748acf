//! Versions that release 0.2 stored give the answers that they gave then, and its batch jobs resume.

use std::{
    fs::{self, File},
    path::Path,
};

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

/// Each job has the first of its two parts, in which one row was refused.
#[test]
fn batch_jobs_of_release_0_2_resume() {
    let jobs = Path::new("../tests/release-0.2/jobs");
    for (name, extension) in [("lines", "jsonl"), ("parts.parquet", "parquet")] {
        let folder = tempfile::tempdir().unwrap();
        let output = folder.path().join(name);
        fs::create_dir(&output).unwrap();
        for file in fs::read_dir(jobs.join(name)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), output.join(file.file_name())).unwrap();
        }
        let said = recogem()
            .args(["recommend", "--device=cpu", "--store", STORE, "--version=ids", "--input"])
            .args([jobs.join("requests.jsonl"), "--output".into(), output.join("")])
            .fails();
        assert!(said.contains("answered 1 row ") && said.contains("1 of 3 rows got"), "{said}");
        let last = format!("part-00001-of-00002.{extension}");
        assert!(output.join(last).exists() && output.join("_SUCCESS").exists());
    }
}
