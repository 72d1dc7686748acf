//! Catalogs as users' files hold them.

use std::{fs, path::Path, sync::LazyLock};

use proptest::{prelude::*, sample::select};
use recogem_build::{ArrayOptions, Listing, Quotes, ReadOptions, read_catalog};
use recogem_catalog::Catalog;
use recogem_contract::{Filter, Level};
use serde_json::json;

use super::damage::*;
use crate::{common::*, prompts::listing};

pub const CSV: &str = "item_id,sid,price,tags,day\nx,<a_10><b_3>,1.5,\"['a', \"\"é\\\"\"\"\"]\",2026-01-02\n\
                   y,<a_2>,,b|c,\n007,<a_10><b_3>,-2,{a},2026-01-02T03:04:05Z\n";
const ROWS: &str = r#"{"pid": 1, "sid": [1, 2], "tags": ["a", "\u00e9"], "price": 1e3, "more": {"a": [1]}}
{"pid": "2", "sid_0": 1, "sid_1": 3, "tags": [], "available": true}"#;
const MAP: &str = r#"{"5": ["<a_1>", "<b_2>"], "6": "<a_1><b_3>"}"#;
const PACKED: &str = r#"{"67133439": [{"pid": 5, "count": 9}, {"iid": "6"}]}"#;
const FILTER: &str = r#"{"tags": {"in": ["a", 1, true], "not": "b"}, "price": {"gt": -5, "lte": 2.5, "exists": true}}"#;
const COLUMNS: &str = r#"{"item_id": {"0": 17.0, "1": 18.0}, "sid": {"0": [1, 2], "1": "1 3"}, "price": {"0": NaN, "1": 2}}"#;
const KEYED_ROWS: &str = r#"{"0": {"item_id": "a", "sid": [1, 2], "price": -Infinity}, "1": {"item_id": "b", "sid": [3, 4]}}"#;
const BY_SID: &str = r#"{"1,2": [17, 18], "(3, 4)": "x"}"#;
const SHEET: &str = "A title\r\n\r\nItem ID;SID_0;sid 1;available;tags\r\n\"a b\";1.0;2;yes;\"['x'\n'y']\"\r\n[7, 8];3;NA;N;\r\n";
/// Those of the catalog crate that pandas and pyarrow wrote.
const FILES: &[&str] = &[
    "columns-none.parquet",
    "lists-snappy.parquet",
    "levels-zstd.parquet",
    "tokens-gzip.parquet",
    "range-ids.parquet",
    "decimal-ids.parquet",
    "uuid-ids.parquet",
    "pandas-dates.parquet",
    "pandas.csv.gz",
    "pandas-numpy.csv",
    "pandas-dates.json",
];
/// What cells, IDs and SIDs are made of.
const PIECES: &[&str] = &[
    "[",
    "]",
    "(",
    ")",
    "{",
    "}",
    "'",
    "\"",
    "\\",
    ",",
    ";",
    "|",
    " ",
    ".",
    "-",
    "_",
    "+",
    "<",
    ">",
    "0",
    "1",
    "299",
    "e",
    "e400",
    "a",
    "é",
    "€",
    "−",
    "np.int64(",
    "array([",
    "Decimal(",
    "None",
    "NaN",
    "true",
    "2026-01-02",
    "T03:04:05",
    "Z",
    "9999-12-31",
    "28.01.2020",
    "1700000000000",
    "<a_1>",
    "dtype=",
];
const KINDS: &[&str] = &[
    "",
    ":text",
    ":number",
    ":boolean",
    ":decimal-comma",
    ":decimal-point",
    ":date",
    ":date=%d.%m.%Y",
    ":date=%s",
    ":milliseconds",
    ":nanoseconds",
    ":serial-date",
];
const SHAPES: &[&str] = &["", ":single", ":list", ":comma-list", ":semicolon-list"];

/// Does all that a server does with a catalog.
pub fn exercise(catalog: &Catalog) {
    let ids: Vec<_> = (0..catalog.len() as u32).map(|item| catalog.id(item)).collect();
    for item in catalog.find_all(&ids).into_iter().flatten() {
        let shared = catalog.items(catalog.sid(item)).iter().copied();
        assert!(
            shared
                .chain(catalog.rank(item).map(|at| catalog.item_at(at)))
                .all(|item| (item as usize) < ids.len())
        );
    }
    for about in &catalog.schema().kept {
        for condition in
            [json!(["a", 1.5]), json!({"not": "b"}), json!({"gt": 0}), json!({"exists": true})]
        {
            let filter = serde_json::from_value(json!({&about.name: condition})).unwrap();
            if let Ok(selection) = catalog.select([&filter]) {
                assert!(catalog.mask(&selection).allowed() as usize <= catalog.available());
            }
        }
        let column = catalog.column(&about.name).unwrap();
        assert_eq!(column.boost_table(true).edges.len(), catalog.levels());
        assert!(
            (0..catalog.available() as u32)
                .map(column.order(false))
                .all(|key| key as usize <= about.values)
        );
    }
}

fn index_and_exercise(read: Result<Listing, impl Sized>) {
    if let Ok(Ok(catalog)) = read.map(|listing| listing.index(listing.levels())) {
        let any_code = Level { codes: usize::MAX, tokens: None };
        catalog.check(&vec![any_code; catalog.levels()]).unwrap();
        exercise(&catalog);
    }
}

fn read(bytes: &[u8], options: ReadOptions) -> Result<Listing, recogem_catalog::Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let options = ReadOptions { columns: Some(vec!["all".into()]), ..options };
    Listing::read_with(file.path(), &options, &|_, _| {})
}

fn read_and_exercise(bytes: Vec<u8>) {
    index_and_exercise(read(&bytes, ReadOptions::default()));
}

fn options() -> impl Strategy<Value = ReadOptions> {
    let quotes = prop::option::of(select(&[Quotes::Double, Quotes::Backslash, Quotes::None]));
    let encoding = prop::option::weighted(0.2, select(&["windows-1252", "shift_jis", "utf-16le"]));
    let rename = prop::option::weighted(0.2, select(&["key=sid", "key=item_id", "tags=available"]));
    (quotes, encoding, rename, any::<bool>()).prop_map(|(quotes, encoding, rename, exact_ids)| {
        let (encoding, rename) = (encoding.map(String::from), rename.map(|pair| vec![pair.into()]));
        ReadOptions { quotes, encoding, rename, exact_ids, ..ReadOptions::default() }
    })
}

/// `text` as one Zstandard frame with one block, which is not compressed.
fn zstandard(text: &str) -> Vec<u8> {
    let block = (text.len() as u32) << 3 | 1;
    let header = [0x28, 0xb5, 0x2f, 0xfd, 0x20, text.len() as u8];
    [&header, &block.to_le_bytes()[..3], text.as_bytes()].concat()
}

/// A `.npy` file with this header, and 80 bytes of zeros.
fn npy(header: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header, &[0; 80]].concat()
}

#[test]
fn the_originals_are_sound() {
    let length = |bytes: &[u8]| read(bytes, ReadOptions::default()).unwrap().len();
    let texts = [ROWS, MAP, PACKED, COLUMNS, KEYED_ROWS, BY_SID, SHEET];
    assert_eq!(texts.map(|text| length(text.as_bytes())), [2, 2, 2, 2, 2, 3, 3]);
    assert_eq!(length(&zstandard(CSV)), 3);
}

/// Some of these make the library panic.
#[test]
fn any_byte_of_parquets_first_pages_may_be_wrong() {
    let sound = fs::read("../catalog/tests/fixtures/columns-none.parquet").unwrap();
    for (at, byte) in (4..400).flat_map(|at| [(at, 0), (at, 0x7e)]) {
        read_and_exercise([&sound[..at], &[byte], &sound[at + 1..]].concat());
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn text(text in select(&[CSV, ROWS, MAP, PACKED, COLUMNS, KEYED_ROWS, BY_SID, SHEET]), edits in edits(), options in options()) {
        index_and_exercise(read(&spliced(text, &edits), options));
    }

    #[test]
    fn saved_file(name in select(FILES), edits in edits()) {
        let sound = fs::read(Path::new("../catalog/tests/fixtures").join(name)).unwrap();
        read_and_exercise(overwritten(sound, &edits));
    }

    #[test]
    fn zstandard_frame(edits in edits()) {
        read_and_exercise(spliced(zstandard(CSV), &edits));
    }

    #[test]
    fn cells(cells in prop::array::uniform2(phrase(PIECES, 6)), kind in select(KINDS), shape in select(SHAPES)) {
        index_and_exercise(Ok::<_, ()>(items(2, 0).with_column(&format!("day{kind}{shape}"), cells)));
    }

    #[test]
    fn ids_and_sids(id in phrase(PIECES, 4), sids in prop::array::uniform2(phrase(PIECES, 5))) {
        for row in [json!({"pid": id, "sid": 1}), json!({"pid": 1, "sid": sids[0]}), json!({&sids[0]: sids[1]})] {
            read_and_exercise(row.to_string().into());
        }
    }

    #[test]
    fn partition_folder(name in phrase(&["shop", "sid", "available", "=", "%", "%2F", "%ff", "_", "1", "é"], 5)) {
        let table = tempfile::tempdir().unwrap();
        fs::create_dir_all(table.path().join(&name)).unwrap();
        fs::write(table.path().join(name).join("part-0"), CSV).unwrap();
        index_and_exercise(Listing::read(table.path(), &|_, _| {}));
    }

    #[test]
    fn filter(edits in edits(), whole: bool) {
        static CATALOG: LazyLock<Catalog> = LazyLock::new(|| listing(CSV).index(2).unwrap());
        let text = if whole { reshaped(FILTER.as_bytes(), &edits) } else { spliced(FILTER, &edits) };
        let Ok(filter) = serde_json::from_slice::<Filter>(&text) else { return Ok(()) };
        prop_assert_eq!(&serde_json::from_value::<Filter>(json!(filter)).unwrap(), &filter);
        if let Ok(selection) = CATALOG.select([&filter]) {
            prop_assert!(CATALOG.mask(&selection).allowed() <= 3);
        }
    }

    #[test]
    fn array(name in select(&["npy", "npz:codes", "ckpt:model.codes"]), edits in edits()) {
        let (folder, file) = (tempfile::tempdir().unwrap(), format!("codes.{}", name.split(':').next().unwrap()));
        let read = || {
            let ids = name.starts_with("npz").then(|| folder.path().join("codes.npz:ids"));
            let array = ArrayOptions { first_id: ids.is_none().then_some(0), ids, item_axis: None };
            read_catalog(&folder.path().join(format!("codes.{name}")), &array, &Default::default(), &|_, _| {})
        };
        let bytes = fs::read(fixture("arrays").join(&file)).unwrap();
        fs::write(folder.path().join(&file), &bytes).unwrap();
        prop_assert!(read().unwrap().rows().eq(items(20, 0).rows()));
        fs::write(folder.path().join(&file), overwritten(bytes, &edits)).unwrap();
        index_and_exercise(read());
    }

    /// The file is read as the codes, and as the IDs of a sound array.
    #[test]
    fn array_header(
        kind in select(&["<i2", "|u1", "<f4", "<U1", "<U0", "<U4611686018427387904", "|O", ">i4"]),
        shape in prop::collection::vec(select(&[0, 1, 2, 20, 1 << 32, 1 << 63, u64::MAX]), 0..3),
        order in select(&["True", "False"]),
        edits in prop::option::weighted(0.3, edits()),
    ) {
        let shape: String = shape.iter().map(|length| format!("{length}, ")).collect();
        let header = format!("{{'descr': '{kind}', 'fortran_order': {order}, 'shape': ({shape}), }}");
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, npy(&spliced(header, &edits.unwrap_or_default()))).unwrap();
        for (codes, first_id, ids) in [(file.path().into(), Some(0), None), (fixture("arrays/codes.npy"), None, Some(file.path().into()))] {
            let array = ArrayOptions { first_id, ids, item_axis: None };
            index_and_exercise(read_catalog(&codes, &array, &Default::default(), &|_, _| {}));
        }
    }
}
