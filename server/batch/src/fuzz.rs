//! Damaged inputs and saved plans. Each must be read whole, or refused with an error that names it.

use std::{env, fs, io::Write, iter, path::PathBuf, process, sync::Arc};

use arrow_array::{
    ArrayRef, BooleanArray, Decimal128Array, DictionaryArray, Float64Array, ListArray, RecordBatch,
    StringArray, StructArray,
    builder::{MapBuilder, StringBuilder},
    types::{Int8Type, Int64Type},
};
use parquet::{arrow::ArrowWriter, basic::Compression, file::properties::WriterProperties};
use recogem_damage::damaged;
use recogem_runtime::lines::Key;

use crate::{Input, Job, Model, Output, Result, Row, Shard, plan::Plan, table};

const WORDS: [&str; 10] =
    ["", "0", "-", "99999999999999999999", "null", "\"", "\n", "{", "\x01", "\x7f"];

/// A folder that is removed when it is dropped.
struct Folder(PathBuf);

impl Folder {
    fn new(name: &str) -> Self {
        let path = env::temp_dir().join(format!("recogem-batch-{name}-{}", process::id()));
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    fn url(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

async fn rows_in(url: &str) -> Result<Vec<Row>> {
    let input = Input::open(url, &[]).await?;
    let rows = input.rows(iter::once(0..input.count()).collect()).collect::<Result<Vec<_>>>()?;
    assert_eq!(rows.len() as u64, input.count());
    Ok(rows)
}

/// `file` must hold `count` valid requests.
async fn fuzz_input(name: &str, file: &[u8], count: usize) {
    let folder = Folder::new(name);
    let url = folder.url("in");
    fs::write(&url, file).unwrap();
    let whole = rows_in(&url).await.unwrap();
    let requests = Vec::from_iter(whole.iter().map(|row| row.request().unwrap()));
    assert_eq!(requests.len(), count);
    let mut read = 0;
    for bytes in damaged(file, &WORDS, 2).take(1000) {
        fs::write(&url, bytes).unwrap();
        match rows_in(&url).await {
            Err(why) => assert!(why.to_string().starts_with(&url), "{why}"),
            Ok(rows) => {
                read += 1;
                for row in rows {
                    match row.request() {
                        Ok(request) => assert_eq!(Key::find(&row.json).id, request.id),
                        Err(why) => assert_eq!(why.code(), "INVALID_ARGUMENT"),
                    }
                }
            }
        }
    }
    assert!(read > 50, "only {read} copies got as far as their rows");
}

#[tokio::test]
async fn damaged_json_lines() {
    let lines = r#"{"id": 1, "user": "é", "history": [4, "17"], "top_k": 3}

{"id": "b", "filter": {"price": {"lt": 9.5}}, "slots": {"query": "tent"}, "candidates": [1]}
{"features": {"seen": {"item": [4], "place": [[0.5, 1]]}}}"#;
    fuzz_input("lines", lines.as_bytes(), 3).await;
}

#[tokio::test]
async fn compressed_lines_with_a_checksum_are_read_unchanged_or_refused() {
    let lines = String::from_iter((0..40).map(|n| format!("{{\"id\": {n}, \"history\": [4]}}\n")));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    let mut zstandard = zstd::Encoder::new(Vec::new(), 0).unwrap();
    zstandard.include_checksum(true).unwrap();
    gzip.write_all(lines.as_bytes()).and(zstandard.write_all(lines.as_bytes())).unwrap();
    let folder = Folder::new("compressed");
    let url = folder.url("in");
    let read = async |bytes: &[u8]| {
        fs::write(&url, bytes).unwrap();
        rows_in(&url).await.map(|rows| Vec::from_iter(rows.into_iter().map(|row| row.json)))
    };
    let whole = read(lines.as_bytes()).await.unwrap();
    for file in [gzip.finish().unwrap(), zstandard.finish().unwrap()] {
        assert_eq!(read(&file).await.unwrap(), whole);
        let cut_short = (1..file.len()).map(|len| file[..len].to_vec());
        for bytes in damaged(&file, &WORDS, 1).take(1000).chain(cut_short) {
            match read(&bytes).await {
                Ok(rows) => assert_eq!(rows, whole, "{}", bytes.escape_ascii()),
                Err(why) => assert!(why.to_string().starts_with(&url), "{why}"),
            }
        }
    }
}

/// Three requests, with a column of each shape that a cell can have.
fn requests() -> RecordBatch {
    let lists = [Some(vec![Some(4), Some(17)]), None, Some(vec![])];
    let lists: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists));
    let nest = |name, inner: ArrayRef| -> ArrayRef {
        Arc::new(StructArray::try_from(vec![(name, inner)]).unwrap())
    };
    let mut slots = MapBuilder::new(None, StringBuilder::new(), StringBuilder::new());
    slots.keys().append_value("query");
    slots.values().append_value("tent");
    [true, false, true].into_iter().for_each(|present| slots.append(present).unwrap());
    let ids = Decimal128Array::from(vec![100, 200, 300]).with_precision_and_scale(20, 2).unwrap();
    let columns: [(_, ArrayRef); _] = [
        ("id", Arc::new(ids)),
        ("user", Arc::new(DictionaryArray::<Int8Type>::from_iter(["a", "b", "a"]))),
        ("history", lists.clone()),
        ("features", nest("seen", nest("item", lists))),
        ("slots", Arc::new(slots.finish())),
        ("filter", Arc::new(StringArray::from(vec![Some(r#"{"price": 5}"#), None, None]))),
        ("top_k", Arc::new(Float64Array::from(vec![Some(3.0), None, Some(1.0)]))),
        ("logprobs", Arc::new(BooleanArray::from(vec![true, false, true]))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

#[tokio::test]
async fn damaged_parquet() {
    for (name, compression) in
        [("plain", Compression::UNCOMPRESSED), ("snappy", Compression::SNAPPY)]
    {
        let properties = WriterProperties::builder().set_compression(compression).build();
        let mut writer =
            ArrowWriter::try_new(Vec::new(), requests().schema(), Some(properties)).unwrap();
        for _row_group in 0..2 {
            writer.write(&requests()).and_then(|()| writer.flush()).unwrap();
        }
        fuzz_input(name, &writer.into_inner().unwrap(), 6).await;
    }
}

/// Spark's default decimal has 18 digits after the point, and BigQuery's has 9.
#[test]
fn a_decimal_that_is_a_whole_number_is_exactly_that_id() {
    let ids = (1..2000u64).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (n % 64));
    for scale in [0, 2, 9, 18] {
        let digits = ids.clone().map(|id| i128::from(id) * 10i128.pow(scale));
        let column = Decimal128Array::from_iter_values(digits);
        let column: ArrayRef = Arc::new(column.with_precision_and_scale(38, scale as i8).unwrap());
        let rows = table::rows(iter::once(RecordBatch::try_from_iter([("id", column)])));
        for (row, id) in rows.zip(ids.clone()) {
            let read = row.unwrap().request().map(|request| request.id);
            assert_eq!(read, Ok(Some(id.to_string())), "at scale {scale}");
        }
    }
}

#[test]
fn a_decimal_with_a_fraction_stays_a_fraction() {
    let column = Decimal128Array::from(vec![1999, -50]).with_precision_and_scale(9, 2).unwrap();
    let table = RecordBatch::try_from_iter([("id", Arc::new(column) as ArrayRef)]);
    let rows = table::rows(iter::once(table)).map(|row| row.unwrap().json);
    assert!(rows.eq([&br#"{"id":19.99}"#[..], br#"{"id":-0.5}"#]));
}

#[tokio::test]
async fn a_damaged_plan_never_loses_a_row_of_its_job() {
    let folder = Folder::new("plan");
    fs::write(folder.url("in"), "{}\n".repeat(12)).unwrap();
    let input = Input::open(&folder.url("in"), &[]).await.unwrap();
    let model = Model { name: "v1".into(), pair: "pair".into(), channel: None };
    let plan = Plan {
        model: model.clone(),
        input: input.fingerprint(),
        rows: 12,
        part_rows: 5,
        holds: Shard::WHOLE,
    };
    for (url, name) in [("lines/", "_job.json"), ("parts.parquet/", "_job.parquet")] {
        let url = folder.url(url);
        let resume = async || {
            let output = Output::open(&url, &input).await?;
            Job::new(input.clone(), output, model.clone(), Shard::WHOLE, None).await
        };
        Output::open(&url, &input).await.unwrap().claim(&plan).unwrap();
        let (file, mut resumed) = (url.clone() + name, 0);
        for bytes in damaged(&fs::read(&file).unwrap(), &WORDS, 1).take(3000) {
            fs::write(&file, &bytes).unwrap();
            match resume().await {
                Err(why) => assert!(why.to_string().contains(url.trim_end_matches('/')), "{why}"),
                Ok(job) => {
                    assert_eq!(job.totals().rows, 12, "{}", String::from_utf8_lossy(&bytes));
                    resumed += 1;
                }
            }
        }
        assert!(resumed > 0);
    }
}

#[tokio::test]
async fn only_a_parts_exact_name_marks_it_as_done() {
    let folder = Folder::new("names");
    fs::write(folder.url("in"), "{}\n").unwrap();
    let input = Input::open(&folder.url("in"), &[]).await.unwrap();
    let output = Output::open(&folder.url("out"), &input).await.unwrap();
    let model = Model { name: String::new(), pair: String::new(), channel: None };
    let plan = Plan { model, input: String::new(), rows: 12, part_rows: 5, holds: Shard::WHOLE };
    output.claim(&plan).unwrap();
    let parts = [0, 1, 2].map(|part| output.part_name(&plan, part));
    for original in [parts[1].clone(), format!("_{}.3-errors", parts[1])] {
        let names = damaged(original.as_bytes(), &WORDS, 1).flat_map(String::from_utf8);
        for name in names.filter(|name| !name.contains(['/', '\0'])).take(500) {
            let file = folder.url(&format!("out/{name}"));
            fs::write(&file, "").unwrap();
            let done = Vec::from_iter(output.done(&plan).unwrap().into_keys());
            let named = parts.iter().position(|part| *part == name).map(|part| part as u64);
            assert_eq!(done, named.as_slice(), "{name:?}");
            fs::remove_file(file).unwrap();
        }
    }
}

#[test]
fn a_shard_that_parses_is_one_of_the_job() {
    let model = Model { name: String::new(), pair: String::new(), channel: None };
    let plan = Plan { model, input: String::new(), rows: 99, part_rows: 1, holds: Shard::WHOLE };
    let texts = damaged(b"3/16", &WORDS, 2).take(2000).flat_map(String::from_utf8);
    let shards = Vec::from_iter(texts.flat_map(|text| text.parse::<Shard>()));
    assert!(shards.len() > 10 && shards.iter().all(|&shard| plan.parts_of(shard).end <= 99));
}
