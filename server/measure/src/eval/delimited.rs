//! The CSV and TSV files of MiniOneRec and RecBole.
//!
//! | File | Columns |
//! |---|---|
//! | MiniOneRec's test CSV | `history_item_id`, a Python list, and `item_id` |
//! | RecBole's `NAME.test.inter` | `item_id_list:token_seq`, with spaces between items, and `item_id:token` |
//! | RecBole's `NAME.inter` | `user_id:token`, `item_id:token` and `timestamp:float` |

use std::{collections::HashMap, io::Read};

use csv::{ReaderBuilder, StringRecord, Trim};

use super::cases::Case;

/// How far down the header may stand, below titles and empty rows.
const HEADER_WITHIN: usize = 100;
const ITEM: &str = "item_id";
const PYTHON_HISTORY: &str = "history_item_id";
const SPACED_HISTORY: &str = "item_id_list";

pub(super) struct Table<'a> {
    /// From the header on.
    text: &'a str,
    delimiter: u8,
    /// In lower case, and without RecBole's types.
    names: Vec<String>,
    lines_above: u64,
}

fn records(text: impl Read, delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut reader = ReaderBuilder::new();
    reader.has_headers(false).flexible(true).trim(Trim::All).delimiter(delimiter);
    reader.from_reader(text).into_records()
}

impl<'a> Table<'a> {
    /// `expected` says what else the file might have been.
    pub fn find(mut text: &'a str, expected: &str) -> Result<Self, String> {
        for (lines_above, line) in (0..).zip(text.split_inclusive('\n').take(HEADER_WITHIN)) {
            for delimiter in *b"\t,;|" {
                let Some(Ok(header)) = records(line.as_bytes(), delimiter).next() else { continue };
                let name = |cell: &str| cell.split(':').next().unwrap_or(cell).to_lowercase();
                let names: Vec<_> = header.iter().map(name).collect();
                if names.len() > 1 && names.iter().any(|name| name == ITEM) {
                    return Ok(Self { text, delimiter, names, lines_above });
                }
            }
            text = &text[line.len()..];
        }
        Err(format!("it is not JSON, nor a table with the column `{ITEM}`; {expected}"))
    }

    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|ours| ours == name)
    }

    /// The line on which `record` starts, and the text from there on. The reader's own position is
    /// before any empty lines, and before the `\n` of the last `\r\n`.
    fn locate(&self, record: &StringRecord) -> (u64, &'a [u8]) {
        let position = record.position().expect("the reader gives each record a position");
        let rest = &self.text.as_bytes()[position.byte() as usize..];
        let line_ends = rest.iter().take_while(|byte| matches!(byte, b'\r' | b'\n'));
        let skipped = line_ends.filter(|&&byte| byte == b'\n').count() as u64;
        (self.lines_above + position.line() + skipped, rest)
    }

    /// Whether the last record would swallow one more line. The reader does not report a quote that
    /// is never closed, but takes all later rows for the text of that cell.
    fn ends_in_quotes(&self, last_record: &[u8]) -> bool {
        records(last_record.chain(&b"\nmore"[..]), self.delimiter).count() == 1
    }

    /// Parses the cells in `columns` of each row that is not empty, given its line.
    fn rows<T, const N: usize>(
        &self,
        columns: [&str; N],
        parse: impl Fn(u64, [&str; N]) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let mut places = [0; N];
        for (place, name) in places.iter_mut().zip(columns) {
            let found: Vec<_> = (0..self.names.len()).filter(|&i| self.names[i] == name).collect();
            let [only] = found[..] else {
                return Err(format!("it needs one column `{name}`, and has {}", found.len()));
            };
            *place = only;
        }
        let mut rows = Vec::new();
        let mut records = records(self.text.as_bytes(), self.delimiter).skip(1).peekable();
        while let Some(record) = records.next() {
            let record = record.map_err(|why| why.to_string())?;
            let (line, rest) = self.locate(&record);
            let (count, width) = (record.len(), self.names.len());
            let cells = places.map(|place| record.get(place).unwrap_or_default());
            let row = if records.peek().is_none() && self.ends_in_quotes(rest) {
                Err("a quote opens a cell and is never closed".into())
            } else if record.iter().all(str::is_empty) {
                continue;
            } else if count < width || record.iter().skip(width).any(|cell| !cell.is_empty()) {
                Err(format!("there are {count} cells, but {width} columns"))
            } else if cells.iter().any(|cell| cell.contains(char::REPLACEMENT_CHARACTER)) {
                Err("it is not UTF-8 text".into())
            } else {
                parse(line, cells)
            };
            rows.push(row.map_err(|why| format!("line {line}: {why}"))?);
        }
        Ok(rows)
    }

    /// A case for each row.
    pub fn cases(self) -> Result<Vec<Case>, String> {
        let column = [PYTHON_HISTORY, SPACED_HISTORY].into_iter().find(|name| self.has(name));
        let column = column.ok_or(format!(
            "it has no column `{PYTHON_HISTORY}` or `{SPACED_HISTORY}`; if it lists all of each \
             user's interactions, give it to --sequences"
        ))?;
        self.rows([column, ITEM], |line, [history, target]| {
            let history = match column {
                PYTHON_HISTORY => python_list(history)
                    .ok_or(format!("`{column}` is not a list of IDs, such as [17, 4]"))?,
                _ => history
                    .split_whitespace()
                    .map(|item| id(column, item))
                    .collect::<Result<_, _>>()?,
            };
            Ok(Case::next_item(format!("line {line}"), history, id(ITEM, target)?))
        })
    }

    /// Each user's items, oldest first. Those of one time keep the order of the file.
    pub fn sequences(self) -> Result<Vec<(String, Vec<String>)>, String> {
        if self.has(PYTHON_HISTORY) || self.has(SPACED_HISTORY) {
            return Err("each of its rows has a history of its own, so give it to --rows".into());
        }
        // RecBole sorts its times as 32-bit floats, so events a minute apart may tie. Sorting them
        // more finely would test some users on an item that the model was trained on.
        let is_recbole =
            self.text.lines().next().is_some_and(|line| line.contains("timestamp:float"));
        let mut events = self.rows(["user_id", ITEM, "timestamp"], |_, [user, item, time]| {
            let time = time.parse().ok().filter(|time: &f64| time.is_finite());
            let time = time.ok_or("`timestamp` is not a number, such as 881250949")?;
            let time = if is_recbole { f64::from(time as f32) } else { time };
            Ok((time, id("user_id", user)?, id(ITEM, item)?))
        })?;
        events.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut users = HashMap::<_, Vec<_>>::new();
        events.into_iter().for_each(|(_, user, item)| users.entry(user).or_default().push(item));
        Ok(users.into_iter().collect())
    }
}

/// An ID that a spreadsheet or pandas has turned into `17.0` or `1.2E+11` would match no item.
fn id(column: &str, cell: &str) -> Result<String, String> {
    if cell.is_empty() {
        Err(format!("`{column}` is empty"))
    } else if cell.contains(['.', ',']) && cell.replace(',', ".").parse::<f64>().is_ok() {
        Err(format!("`{column}` holds a decimal number; save its IDs as text or whole numbers"))
    } else {
        Ok(cell.into())
    }
}

/// Such as `[17, 4]` or `['a', 'b']`.
fn python_list(cell: &str) -> Option<Vec<String>> {
    let json = if cell.contains(['"', '\\']) { cell.into() } else { cell.replace('\'', "\"") };
    let items: Vec<recogem_api::ItemId> = serde_json::from_str(&json).ok()?;
    Some(items.into_iter().map(|item| item.0).collect())
}
