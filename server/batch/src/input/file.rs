//! One file of requests. What it holds decides how it is read, not its name.

use std::{
    io::{self, BufReader, Read},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

use arrow_schema::SchemaRef;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use recogem_catalog::Compression;
use recogem_runtime::{json::without_mark, lines};
use recogem_store::files::{Place, Reader, Stat};
use xxhash_rust::xxh3::Xxh3Default;

use super::overlap;
use crate::{Error, Result, Row, chunks::Chunks, table};

/// A Parquet file is decoded in batches of at most this many rows, and about this many values.
const BATCH_ROWS: u64 = 256;
const BATCH_VALUES: u64 = 1 << 18;

type Take<'a> = &'a mut dyn FnMut(Row) -> Result<()>;
type Failure = Box<dyn std::error::Error>;

pub(super) struct File {
    pub place: Place,
    stat: Stat,
    pub rows: u64,
    /// A bucket's ETag, or else a hash of the content.
    pub fingerprint: String,
    /// Only Parquet has one.
    pub schema: Option<SchemaRef>,
}

impl File {
    pub fn open(place: Place, stat: Stat, also: &[&str]) -> Result<Self> {
        let (rows, fingerprint, schema) = guarded(&place, || {
            let file = place.read(&stat)?;
            let (rows, schema) = if start(&file)? == b"PAR1" {
                let about = ArrowReaderMetadata::load(&Chunks(file.clone()), Default::default())?;
                table::check(about.schema(), also)?;
                let mut groups = about.metadata().row_groups().iter();
                let rows = groups.try_fold(0u64, |sum, group| {
                    sum.checked_add(group.num_rows().try_into().ok()?)
                });
                (rows.ok_or("it is damaged")?, Some(about.schema().clone()))
            } else {
                (count_lines(&file)?, None)
            };
            Ok((rows, stat.tag.clone().map_or_else(|| hash(file), Ok)?, schema))
        })?;
        Ok(Self { place, stat, rows, fingerprint, schema })
    }

    /// Passes on the rows in `wanted`, whose ranges ascend.
    pub fn read(&self, wanted: &[Range<u64>], take: Take) -> Result<()> {
        let mut left: u64 = wanted.iter().map(|range| range.end - range.start).sum();
        if left == 0 {
            return Ok(());
        }
        guarded(&self.place, || {
            let file = self.place.read(&self.stat)?;
            let mut counted = |row| {
                left -= 1;
                take(row)
            };
            match self.schema {
                Some(_) => read_parquet(Chunks(file), wanted, &mut counted)?,
                None => read_lines(&file, wanted, &mut counted)?,
            }
            if left == 0 { Ok(()) } else { Err("it has fewer rows than it says".into()) }
        })
    }
}

/// Names the file in an error. The Parquet library panics on some damaged pages.
fn guarded<T>(place: &Place, work: impl FnOnce() -> Result<T, Failure>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(work));
    result.unwrap_or_else(|_| Err("it is damaged".into())).map_err(Error::at(place))
}

fn start(file: &Reader) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    file.at(0).take(4).read_to_end(&mut start).map(|_| start)
}

fn hash(mut file: Reader) -> io::Result<String> {
    let (mut hash, mut buffer) = (Xxh3Default::new(), vec![0; 1 << 20]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(format!("{:032x}", hash.digest128()))
}

fn lines(file: &Reader) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
    let text = match Compression::of(&start(file)?) {
        Some(compression) => compression.unpack(file.at(0))?,
        None => Box::new(file.at(0)),
    };
    Ok(lines::read(BufReader::with_capacity(1 << 18, text)).map(|line| Ok(line?.1)))
}

/// A file in another format is refused whole, rather than with an error for each of its lines.
fn count_lines(file: &Reader) -> Result<u64, Failure> {
    let (mut count, mut any_object) = (0, false);
    for line in lines(file)? {
        let line = line?;
        any_object |= matches!(without_mark(&line).trim_ascii_end(), [b'{', .., b'}']);
        count += 1;
    }
    let why = "it is neither Parquet nor JSON Lines, which has an object on each line, in UTF-8";
    if any_object || count == 0 { Ok(count) } else { Err(why.into()) }
}

fn read_lines(file: &Reader, wanted: &[Range<u64>], take: Take) -> Result<(), Failure> {
    let (mut lines, mut next) = (lines(file)?, 0);
    for range in wanted {
        for (number, line) in (next..range.end).zip(&mut lines) {
            let line = line?;
            if number >= range.start {
                take(line.into())?;
            }
        }
        next = range.end;
    }
    Ok(())
}

fn read_parquet(file: Chunks, wanted: &[Range<u64>], take: Take) -> Result<(), Failure> {
    let (about, mut first) = (ArrowReaderMetadata::load(&file, Default::default())?, 0);
    for (number, group) in about.metadata().row_groups().iter().enumerate() {
        let rows = group.num_rows() as u64;
        let values = group.columns().iter().map(|column| column.num_values() as u64);
        let values = values.fold(0, u64::saturating_add);
        let batch = (BATCH_VALUES.saturating_mul(rows) / values.max(1)).clamp(1, BATCH_ROWS);
        for range in overlap(wanted, first..first + rows) {
            let batches =
                ParquetRecordBatchReaderBuilder::new_with_metadata(file.clone(), about.clone())
                    .with_row_groups(vec![number])
                    .with_offset(range.start as usize)
                    .with_limit((range.end - range.start) as usize)
                    .with_batch_size(batch as usize)
                    .build()?;
            table::rows(batches).try_for_each(|row| take(row?))?;
        }
        first += rows;
    }
    Ok(())
}
