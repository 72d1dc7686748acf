//! CSV and TSV.

use csv::{ReaderBuilder, StringRecord};

use super::{
    layout::{Layout, Unfit},
    lines::{Lines, Progress},
};
use crate::{Error, Listing, Quotes, column::cell::Cell};

/// How far down the header may stand, below titles and empty rows.
const HEADER_WITHIN: usize = 100;

const QUOTING: &str = "Mend the cell, or pass --quotes none if this file quotes no cells, or \
                       --quotes backslash if it writes a quote as \\\"";

pub(super) fn read(
    text: &str,
    quotes: Option<Quotes>,
    listing: &mut Listing,
    progress: Progress,
) -> Result<(), Error> {
    let Some(Header { mut layout, width, delimiter, line, end }) = header(text, quotes, listing)?
    else {
        return Ok(());
    };
    let text = &text[end..];
    let (mut lines, mut rows) = (Lines::new(text, line + 1), reader(text, delimiter, quotes));
    let mut record = StringRecord::new();
    while rows.read_record(&mut record).map_err(|e| listing.in_file(e))? {
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let written = text[start..rows.position().byte() as usize].trim_matches(['\r', '\n']);
        if written.is_empty() {
            continue;
        }
        let line = lines.of(written);
        // The library lets a stray quote take the rows after it into one cell.
        if quotes != Some(Quotes::None) && written.contains('"') {
            if !is_well_quoted(written.as_bytes(), delimiter, quotes) {
                let why =
                    format!("a cell opens a quote, and does not end where that closes. {QUOTING}");
                return Err(listing.at(line, why));
            }
            let is_row = |line: &str| {
                let cells: Vec<_> = line.split(char::from(delimiter)).collect();
                cells.len() >= width && layout.fits(&cells, listing)
            };
            if quotes.is_none() && written.split(['\n', '\r']).skip(1).any(is_row) {
                let why = format!(
                    "a quoted cell runs on over lines that look like rows. {QUOTING}. If it is \
                     one cell, pass --quotes double"
                );
                return Err(listing.at(line, why));
            }
        }
        if record.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        if record.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            let why =
                "there are more cells than columns; put a cell that holds the separator in quotes";
            return Err(listing.at(line, why));
        }
        if record.len() < width {
            let why = format!("there are {} cells, but {width} columns", record.len());
            return Err(listing.at(line, why));
        }
        layout
            .push(listing, line, |at| Cell::text(record[at].trim()))
            .map_err(|e| listing.at(line, e))?;
        lines.report(listing.len(), progress);
    }
    Ok(())
}

/// Whether each cell of a record that starts with a quote also ends with the one that closes it.
fn is_well_quoted(mut record: &[u8], delimiter: u8, quotes: Option<Quotes>) -> bool {
    loop {
        let quoted = record.first() == Some(&b'"');
        if quoted {
            record = &record[1..];
            loop {
                record = match record {
                    [] => return false,
                    [b'\\', _, rest @ ..] if quotes == Some(Quotes::Backslash) => rest,
                    [b'"', b'"', rest @ ..] => rest,
                    [b'"', ..] => break,
                    [_, rest @ ..] => rest,
                };
            }
        }
        let end = record.iter().position(|&byte| byte == delimiter);
        if quoted && !record[1..end.unwrap_or(record.len())].trim_ascii().is_empty() {
            return false;
        }
        let Some(end) = end else { return true };
        record = &record[end + 1..];
    }
}

struct Header {
    layout: Layout,
    /// Cells up to the last that has a name.
    width: usize,
    delimiter: u8,
    line: u32,
    /// The offset of the next line.
    end: usize,
}

/// The first line that names the columns, and the delimiter under which it does. An empty file has
/// none. The error is about the line that comes closest.
fn header(
    text: &str,
    quotes: Option<Quotes>,
    listing: &mut Listing,
) -> Result<Option<Header>, Error> {
    let (mut end, mut line) = (0, 1);
    let mut closest: Option<((usize, bool), u32, String)> = None;
    for row in text.split_inclusive(['\n', '\r']).take(2 * HEADER_WITHIN) {
        end += row.len();
        let ends_line = !(row.ends_with('\r') && text[end..].starts_with('\n'));
        for delimiter in *b",\t;|" {
            let Some(Ok(names)) = reader(row, delimiter, quotes).into_records().next() else {
                continue;
            };
            let width =
                names.len() - names.iter().rev().take_while(|n| n.trim().is_empty()).count();
            match Layout::of_table(&Vec::from_iter(names.iter().take(width)), listing) {
                Ok(layout) => {
                    let end = end + usize::from(!ends_line);
                    return Ok(Some(Header { layout, width, delimiter, line, end }));
                }
                Err(Unfit { lacks: 0, why }) => return Err(listing.at(line, why)),
                Err(Unfit { lacks, why }) => {
                    // A title has one cell.
                    let distance = (lacks, width < 2);
                    if width > 0 && closest.as_ref().is_none_or(|(least, ..)| distance < *least) {
                        closest = Some((distance, line, why));
                    }
                }
            }
        }
        line += u32::from(ends_line);
    }
    match closest {
        Some((_, line, why)) => {
            Err(listing.at(line, format!("taking this line for the header, {why}")))
        }
        None if text.trim().is_empty() => Ok(None),
        None => Err(listing.in_file(format!("its first {HEADER_WITHIN} lines are empty"))),
    }
}

fn reader(text: &str, delimiter: u8, quotes: Option<Quotes>) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .quoting(quotes != Some(Quotes::None))
        .escape((quotes == Some(Quotes::Backslash)).then_some(b'\\'))
        .from_reader(text.as_bytes())
}
