//! The further columns of a table, which filters and boosts read.
//!
//! A column is stored inverted: its distinct values in order, and for each the set of ranks that
//! have it. A set is a bitmap, or a list of ranks where that is shorter. So a filter reads only
//! the sets that it names, and lists, gaps and rare values need no form of their own.

pub(crate) mod cell;
mod cells;
mod choice;
mod doubts;
mod format;
mod gather;
mod invert;
mod kind;
mod order;
mod schema;
mod sets;
mod text;
mod update;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
pub(crate) use cells::NESTED;
pub(crate) use choice::{Choice, Wanted};
pub use format::Format;
pub(crate) use gather::Gathered;
use recogem_contract::{BoostTable, Trie, Words};
pub(crate) use schema::key;
pub use schema::{ColumnInfo, Kind, Schema};
use sets::{Cut, Set};

use crate::{Error, ids::Ids, parts::CatalogParts};

/// Most columns that a catalog keeps.
pub const MAX_COLUMNS: usize = 64;
/// Most bytes of a column's name.
const MAX_NAME: usize = 128;
/// Most bytes of a value.
const MAX_VALUE: usize = 256;

const PARTS: [&str; 4] = ["values", "ends", "first", "sets"];

fn part_name(column: usize, part: &str) -> String {
    format!("column.{column}.{part}")
}

/// How many values the column with this number has in `parts`.
pub(crate) fn stored_values(column: usize, parts: &BTreeMap<String, Bytes>) -> usize {
    parts.get(&part_name(column, "first")).map_or(0, |first| (first.len() / 4).saturating_sub(2))
}

/// A value's *code* is its position among the column's values.
#[derive(Debug, Clone)]
pub struct Column {
    pub info: ColumnInfo,
    /// Ascending: texts end to end, or little-endian `f64`s.
    values: Bytes,
    /// Where each text ends.
    ends: Words,
    /// Set c is `sets[first[c]..first[c + 1]]`. One more after the values' has the ranks with none.
    first: Words,
    /// A set with a word for every 32 ranks is a bitmap. Any other lists ranks, in any order.
    sets: Words,
    trie: Trie,
    cuts: OnceLock<Vec<Cut>>,
    codes: OnceLock<Vec<u32>>,
    /// The tables that favour high values and low ones.
    boost_tables: [OnceLock<Arc<BoostTable>>; 2],
}

impl Column {
    pub(crate) fn new(
        number: usize,
        info: &ColumnInfo,
        parts: &CatalogParts,
        trie: &Trie,
    ) -> Result<Self, Error> {
        let [values, ends, first, sets] = PARTS.map(|part| part_name(number, part));
        Ok(Self {
            info: info.clone(),
            values: parts.bytes(&values)?,
            ends: parts.words(&ends)?,
            first: parts.words(&first)?,
            sets: parts.words(&sets)?,
            trie: trie.clone(),
            cuts: OnceLock::new(),
            codes: OnceLock::new(),
            boost_tables: Default::default(),
        })
    }

    /// Whether the values are in order, and no look-up can leave the arrays.
    pub(crate) fn is_sound(&self) -> bool {
        let (count, items, texts) = (self.info.values, self.trie.items, self.texts());
        let ordered = match self.info.kind {
            Kind::Text => {
                texts.ends.len() == count
                    && texts.is_text()
                    && (0..count as u32).map(|code| texts.get(code)).is_sorted_by(|a, b| a < b)
            }
            Kind::Number | Kind::Boolean => {
                let numbers = || self.numbers().iter().map(|raw| f64::from_le_bytes(*raw));
                self.numbers().len() == count
                    && numbers().all(f64::is_finite)
                    && numbers().is_sorted_by(|a, b| a < b)
            }
        };
        let within = |set: Set| match set {
            Set::Bitmap(words) => items % 32 == 0 || words[words.len() - 1] >> (items % 32) == 0,
            Set::Ranks(ranks) => ranks.iter().all(|&rank| rank < items),
        };
        ordered
            && self.first.len() == count + 2
            && self.first.is_sorted()
            && self.first[count + 1] as usize == self.sets.len()
            && self.sets(0..self.missing() + 1).all(within)
    }

    fn texts(&self) -> Ids<'_> {
        Ids { text: &self.values, ends: &self.ends }
    }

    fn numbers(&self) -> &[[u8; 8]] {
        self.values.as_chunks().0
    }

    /// The code that stands for no value.
    pub(crate) fn missing(&self) -> u32 {
        self.info.values as u32
    }

    /// The codes of a value that is written as a cell would have it. There may be two, since text that
    /// was stored as it was written need not be in its normal spelling.
    pub(crate) fn codes_of(&self, value: &str) -> [Option<u32>; 2] {
        if self.info.kind != Kind::Text {
            let number = cell::number_or_truth(value);
            return [number.and_then(|number| self.between(number, number).next()), None];
        }
        let (written, find) =
            (value.trim(), |text: &str| self.texts().search(text.as_bytes()).ok());
        let normal = Some(text::normal(written))
            .filter(|normal| normal != written && !self.info.format.is_text());
        [find(written), normal.and_then(|normal| find(&normal))]
    }

    /// A value of this column that `wanted` miss only by letter case, spaces or a last period.
    pub fn lookalike(&self, wanted: &[String]) -> Option<&str> {
        let count = if self.info.kind == Kind::Text { self.missing() } else { 0 };
        text::lookalike(
            (0..count).filter_map(|code| str::from_utf8(self.texts().get(code)).ok()),
            wanted,
        )
    }

    /// The codes of the numbers from `lowest` to `highest`.
    pub(crate) fn between(&self, lowest: f64, highest: f64) -> Range<u32> {
        let start = self.numbers().partition_point(|raw| f64::from_le_bytes(*raw) < lowest);
        let end = self.numbers().partition_point(|raw| f64::from_le_bytes(*raw) <= highest);
        start as u32..end.max(start) as u32
    }
}
