//! `recommend --input --output`, against the answers that standard input gets.
//! `python/tests/test_batches.py` has the files that other programs write and read.

use std::{
    collections::BTreeMap,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::Command,
};

use serde_json::{Value, json};

use crate::{common::Run, serving::Workdir};

/// Requests that differ from their neighbours, each with its number as its `id`.
pub fn requests(count: usize) -> Vec<Value> {
    let items = ["camping/pro-tent", "photo/pro-lens", "cycling/budget-bike"];
    let request = |n: usize| json!({"id": n, "history": [items[n % 3]], "top_k": 1 + n % 4});
    (0..count).map(request).collect()
}

pub fn lines(requests: &[Value]) -> String {
    requests.iter().map(|request| format!("{request}\n")).collect()
}

/// Each line's `id`, its version and its items' IDs.
pub fn answers(text: &str) -> Vec<Value> {
    let answer = |line: &str| {
        let line: Value = line.parse().unwrap();
        let items = line["items"].as_array().into_iter().flatten().map(|item| &item["id"]);
        json!([line["id"], line["version"], items.collect::<Vec<_>>()])
    };
    text.lines().map(answer).collect()
}

impl Workdir {
    fn at(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn batch(&self, words: &str) -> Command {
        self.command(&format!("recommend --version v1 {words}"))
    }

    /// Writes `requests` to `in.jsonl`, and returns their answers.
    fn input(&self, requests: &[Value]) -> Vec<Value> {
        let file = self.write("in.jsonl", lines(requests));
        answers(&self.batch("--allow-errors").stdin(file).succeeds())
    }

    fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let files = fs::read_dir(self.at(folder)).unwrap().map(Result::unwrap);
        files.map(|f| (f.file_name().into_string().unwrap(), fs::read(f.path()).unwrap())).collect()
    }

    /// The answers in a file, or in a folder's parts.
    fn answers(&self, name: &str) -> Vec<Value> {
        let text = fs::read(self.at(name)).unwrap_or_else(|_| {
            let parts = self.files(name).into_iter().filter(|(name, _)| name.starts_with("part-"));
            parts.flat_map(|(_, part)| part).collect()
        });
        answers(&String::from_utf8(text).unwrap())
    }
}

/// The system kills `command` in the middle of the write that takes any file past 1 MiB.
fn kill_while_writing(command: Command) {
    let mut limited = Command::new("bash");
    limited.args(["-c", r#"ulimit -c 0 -f 1024; exec "$@""#, "-"]).arg(command.get_program());
    limited.args(command.get_args()).current_dir(command.get_current_dir().unwrap());
    let ended = limited.output().unwrap();
    assert!(ended.status.signal().is_some(), "{ended:?}");
}

/// Text that does not compress.
fn noise(seed: usize, bytes: usize) -> String {
    let mut hash = DefaultHasher::new();
    let word = |n| {
        (seed, n).hash(&mut hash);
        format!("{:016x}", hash.finish())
    };
    (0..bytes / 16).map(word).collect()
}

/// Requests whose last 1,200 answers take more than 1 MiB, in either format.
fn growing_requests() -> Vec<Value> {
    let mut requests = requests(2400);
    (1200..2400).for_each(|n| requests[n]["user"] = noise(n, 1024).into());
    requests
}

#[test]
fn a_run_that_is_killed_while_it_writes_leaves_only_whole_parts_and_resumes() {
    let dir = Workdir::demo();
    let expected = dir.input(&growing_requests());
    for (output, parts) in [("out", "out"), ("out.jsonl", "out.jsonl.parts")] {
        let job = || dir.batch(&format!("--input in.jsonl --output {output} --part-rows 1200"));
        // Parts are written side by side, so the second may kill the run before the first is saved.
        for _ in 0..10 {
            kill_while_writing(job());
            if !dir.answers(parts).is_empty() {
                break;
            }
        }
        assert_eq!(dir.answers(parts), expected[..1200]);
        assert!(dir.files(parts).keys().any(|name| name.ends_with(".unfinished")));
        assert!(!dir.at("out.jsonl").exists() && !dir.files(parts).contains_key("_SUCCESS"));

        let said = String::from_utf8(job().output().unwrap().stderr).unwrap();
        assert!(said.contains("answered 1200 rows in") && said.contains("Earlier runs"), "{said}");
        assert_eq!(dir.answers(output), expected);
    }
    let names = ["_SUCCESS", "_job.json", "part-00000-of-00002.jsonl", "part-00001-of-00002.jsonl"];
    assert!(dir.files("out").keys().eq(names));
    assert!(!dir.at("out.jsonl.parts").exists());
}

#[test]
fn a_run_that_is_killed_while_it_removes_its_parts_resumes() {
    let dir = Workdir::demo();
    let expected = dir.input(&requests(4));
    let job = |output| dir.batch(&format!("--input in.jsonl --part-rows 2 --output {output}"));
    job("out.jsonl").succeeds();
    // A finished folder is what such a run has before it removes the first part.
    job("out.jsonl.parts/").succeeds();
    fs::remove_file(dir.at("out.jsonl.parts/part-00000-of-00002.jsonl")).unwrap();
    job("out.jsonl").succeeds();
    assert!(dir.answers("out.jsonl") == expected && !dir.at("out.jsonl.parts").exists());

    // A file that came to be there in another way is not taken for the job's.
    job("out.jsonl.parts/").succeeds();
    fs::remove_file(dir.at("out.jsonl.parts/_SUCCESS")).unwrap();
    assert!(job("out.jsonl").fails().contains("exists already"));
}

#[test]
fn shards_share_a_folder_or_have_a_file_each() {
    let dir = Workdir::demo();
    let requests = requests(100);
    let expected = dir.input(&requests);
    // Parts cross the files of a folder, and those that a writer leaves beside them are passed over.
    fs::create_dir_all(dir.at("in/day=2")).unwrap();
    dir.write("in/a.jsonl", format!("\u{feff}{}\n", lines(&requests[..33]).replace('\n', "\r\n")));
    dir.write("in/day=2/b.jsonl", lines(&requests[33..]).trim_end());
    dir.write("in/empty.jsonl", "");
    dir.write("in/_committed", "{}");
    let shard = |shard: &str, output: &str| {
        dir.batch(&format!("--input in --part-rows 7 --shard {shard} --output {output}"))
    };
    for mut run in ["0/4", "1/4", "3/4"].map(|i| shard(i, "out").spawn().unwrap()) {
        assert!(run.wait().unwrap().success());
    }
    assert!(!dir.at("out/_SUCCESS").exists());
    let before = dir.files("out");
    // The number of shards may change, and a lost part is made again.
    fs::remove_file(dir.at("out/part-00001-of-00015.jsonl")).unwrap();
    dir.batch("--input in --output out").succeeds();
    assert_eq!(dir.answers("out"), expected);
    let after = dir.files("out");
    assert!(after.contains_key("_SUCCESS"));
    assert!(before.iter().all(|(name, part)| name.contains("00001-") || after[name] == *part));

    let own = |i| {
        shard(&format!("{i}/2"), &format!("{i}.jsonl")).succeeds();
        dir.answers(&format!("{i}.jsonl"))
    };
    assert_eq!([own(0), own(1)].concat(), expected);
    assert!(shard("1/2", "0.jsonl").fails().contains("exists already"));
    assert!(shard("2/2", "out").fails().contains("from 0 to N - 1"));
}

#[test]
fn an_output_never_mixes_two_versions_or_two_inputs() {
    let dir = Workdir::demo();
    let expected = dir.input(&requests(20));
    let job = |words| dir.command(&format!("recommend --input in.jsonl --output out {words}"));
    job("--channel prod --part-rows 5 --shard 0/2").succeeds();
    let before = dir.files("out");
    assert!(job("--version v2").fails().contains("another version, v1"));
    assert!(job("--version v1 --part-rows 6").fails().contains("parts of 5 rows"));
    dir.write("in.jsonl", lines(&requests(20)).replace("\"id\":19", "\"id\":91"));
    assert!(job("--version v1").fails().contains("another input"));
    assert_eq!(dir.files("out"), before);

    // The same content is the same input, and a channel that moves leaves a job on its version.
    dir.write("in.jsonl", lines(&requests(20)));
    dir.command("promote --version v2 --channel prod").succeeds();
    job("--channel prod").succeeds();
    assert_eq!(dir.answers("out"), expected);
}

#[test]
fn a_bad_row_gets_an_error_in_its_place_and_is_remembered() {
    let dir = Workdir::demo();
    let text = "{\"id\": 1}\n\n{\"id\": 2, \"user\": \"u\", \"histroy\": []}\n{\"id\n{\"id\": 4, \"beam\": 99}\n{}";
    dir.write("in.jsonl", text);
    let job = || dir.batch("--input in.jsonl --output out --part-rows 2");
    let said = job().fails();
    assert!(said.contains("3 of 5 rows") && said.contains("in.jsonl, row 2: histroy"), "{said}");
    let ids: Vec<_> = dir.answers("out").iter().map(|a| json!([a[0], a[1]])).collect();
    assert_eq!(
        json!(ids),
        json!([["1", "v1"], ["2", null], [null, null], ["4", null], [null, "v1"]])
    );
    let part = String::from_utf8(dir.files("out")["part-00000-of-00003.jsonl"].clone()).unwrap();
    let refusal: Value = part.lines().nth(1).unwrap().parse().unwrap();
    assert_eq!([&refusal["user"], &refusal["code"]], ["u", "INVALID_ARGUMENT"]);

    assert!(job().fails().contains("3 of 5 rows"));
    job().arg("--allow-errors").succeeds();
}

#[test]
fn what_is_not_a_job_is_refused_before_anything_is_written() {
    let dir = Workdir::demo();
    dir.write("in.jsonl", "{}\n".repeat(100_001));
    dir.write("empty", "");
    dir.write("in.csv", "user,history\n1,2\n");
    dir.write("list.json", "[\n  {\n  }\n]\n");
    dir.write("cut.parquet", "PAR1 and no more");
    for folder in ["mine", "by/profile=lite", "delta/_delta_log"] {
        fs::create_dir_all(dir.at(folder)).unwrap();
        dir.write(&format!("{folder}/part-00000-of-00001.jsonl"), "{}");
    }
    for (words, why) in [
        ("in.jsonl --output in.jsonl", "exists already"),
        ("in.jsonl --output mine", "which is not this job's"),
        ("in.jsonl --output out.csv", "must end in .parquet or .jsonl"),
        ("in.jsonl --output out --part-rows 1", "past the limit of 100000"),
        ("mine --output mine/out", "part of the input"),
        ("empty --output out", "it is empty"),
        ("absent --output out", "no such file"),
        ("in.csv --output out", "neither Parquet nor JSON Lines"),
        ("list.json --output out", "neither Parquet nor JSON Lines"),
        ("cut.parquet --output out", "cut.parquet: Parquet error"),
        ("/dev/null --output out", "a pipe, a device"),
        ("by --output out", "partitioned by `profile`"),
        ("delta --output out", "a table with a log"),
    ] {
        let said = dir.batch(&format!("--input {words}")).fails();
        assert!(said.contains(why), "{words}: {said}");
    }
    assert!(!dir.at("out").exists() && dir.files("mine").len() == 1);
}
