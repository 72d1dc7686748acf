//! Damaged test sets. Each must be refused with an error that names it, or lose only the cases
//! that the damage touched.

use std::{env, fs, path::Path, process};

use super::{Case, delimited::Table, read_rows, read_sequences};
use crate::Error;
use recogem_damage::damaged;

const WORDS: [&str; 14] =
    ["", "\"", "'", ",", "\t", "\n", "\r", "[", "{", ".0", "e999", "nan", "\u{feff}", "é"];
/// The cases in each file.
const CASES: usize = 6;

/// `header`, and then a `row` for each case.
fn file(header: &str, row: impl Fn(usize) -> String) -> String {
    (0..CASES).map(row).fold(header.into(), |text, row| text + &row)
}

async fn fuzz(name: &str, text: &str, read: impl AsyncFn(&str) -> Result<Vec<Case>, Error>) {
    let path = env::temp_dir().join(format!("recogem-eval-{name}-{}", process::id()));
    let path = path.to_str().unwrap();
    fs::write(path, text).unwrap();
    assert_eq!(read(path).await.unwrap().len(), CASES);
    for bytes in damaged(text.as_bytes(), &WORDS, 1).take(1500) {
        fs::write(path, &bytes).unwrap();
        match read(path).await {
            Err(why) => assert!(why.to_string().starts_with(path), "{why}"),
            Ok(cases) => {
                // One edit may join two rows.
                assert!(cases.len() >= CASES - 2, "{}", String::from_utf8_lossy(&bytes));
                assert!(cases.iter().all(|case| !case.targets.is_empty()));
            }
        }
    }
    fs::remove_file(path).unwrap();
}

async fn sequences(path: &str) -> Result<Vec<Case>, Error> {
    read_sequences(Path::new(path)).map(|(cases, _)| cases)
}

#[tokio::test]
async fn damaged_rows() {
    let json = file("", |n| format!("{{\"history\": [{n}, \"a\"], \"targets\": [7, [0, 1]]}}\n"));
    let minionerec = file("user_id,history_item_id,item_id,item_sid\r\n", |n| {
        format!("A{n},\"['a', '{n}']\",7,<a_0>\r\n")
    });
    let recbole = file("user_id:token\titem_id_list:token_seq\titem_id:token\n", |n| {
        format!("{n}\t4 17\t7\n")
    });
    for (name, text) in [("json", json), ("minionerec", minionerec), ("recbole", recbole)] {
        fuzz(name, &text, read_rows).await;
    }
}

#[tokio::test]
async fn damaged_sequences() {
    let json = file("{", |n| format!("\"u{n}\": [{n}, \"a\", 7],")) + "\"short\": []}";
    let inter = file("user_id:token\titem_id:token\ttimestamp:float\ttitle:token_seq\n", |n| {
        format!("{n}\t4\t881250949\tA tent\n{n}\t17\t881251949\tA lens\n")
    });
    for (name, text) in [("users", json), ("inter", inter)] {
        fuzz(name, &text, sequences).await;
    }
}

#[test]
fn a_quote_that_is_never_closed_is_refused_but_a_cell_may_have_several_lines() {
    let read = |title: &str| {
        let text = format!("history_item_id,item_id,title\n[1],2,{title}\n[3],4,Lens");
        Table::find(&text, "").and_then(Table::cases).map(|cases| cases.len())
    };
    assert_eq!([read("\"A\ntent\""), read("A 12\" tent")], [Ok(2), Ok(2)]);
    assert!(read("\"A tent").unwrap_err().starts_with("line 2: a quote"));
}

#[test]
fn an_error_names_its_line_whatever_ends_the_lines() {
    for end in ["\n", "\r\n"] {
        let text = ["A title", "history_item_id,item_id", "[1],2", "", "[1],2.0"].join(end);
        let why = Table::find(&text, "").and_then(Table::cases).unwrap_err();
        assert!(why.starts_with("line 5:"), "{end:?}: {why}");
    }
}
