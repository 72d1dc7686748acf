//! One column's cells while a table is read. Each distinct value is held once.

use std::collections::HashMap;

use foldhash::fast::RandomState;
use smallvec::SmallVec;

use super::{
    Kind, MAX_VALUE,
    cell::{self, Cell, Nested},
    choice::Wanted,
    format::{Notation, Shape},
    text,
};

/// Most bytes of a column's distinct values, unless they are numbers.
const MAX_DISTINCT: usize = 16 << 20;
/// What a distinct value counts for beside its text.
const OVERHEAD: usize = 8;

/// In [`Cells::entries`], marks a further value of the same item.
const FURTHER: u32 = 1 << 31;
/// In [`Cells::entries`], an item with no value.
const EMPTY: u32 = FURTHER - 1;

pub(crate) const NESTED: &str = "it holds nested values";
const TOO_MANY: &str = "it holds more than 16 MiB of distinct text";

#[derive(Debug, Clone)]
pub(super) struct Cells {
    pub list: bool,
    /// Whether the file held every value as a number, and none as text.
    pub typed: bool,
    /// Numbered in the order in which they first came.
    pub values: Values,
    /// Numbers of `values`, item by item. Items at the end may be missing.
    entries: Vec<u32>,
    items: u32,
}

#[derive(Debug, Clone)]
pub(super) enum Values {
    Texts(Texts),
    /// Too many to look up, so they may repeat. NaN stands for no value.
    Numbers(Vec<f64>),
}

#[derive(Debug, Clone, Default)]
pub(super) struct Texts {
    /// A short text lies in the table itself, which saves its look-ups a cache miss.
    numbers: HashMap<SmallVec<[u8; 16]>, u32, RandomState>,
    size: usize,
}

impl Texts {
    /// Each text, by its number.
    pub fn words(&self) -> Vec<&str> {
        let mut words = vec![""; self.numbers.len()];
        for (text, &number) in &self.numbers {
            words[number as usize] = str::from_utf8(text).expect("it came as a `str`");
        }
        words
    }
}

impl Cells {
    pub fn new(wanted: &Wanted) -> Self {
        let (list, values) = (wanted.takes_lists() == Some(true), Values::Texts(Texts::default()));
        Self { list, typed: true, values, entries: Vec::new(), items: 0 }
    }

    /// Items come in order, and one that is passed over has no value. The error says why the column
    /// cannot be kept.
    pub fn push(&mut self, item: u32, cell: Cell, wanted: &Wanted) -> Result<(), String> {
        let text = cell.text.trim();
        if cell::is_null(text) {
            return Ok(());
        }
        self.entries.resize(self.entries.len() + (item - self.items) as usize, EMPTY);
        self.items = item;
        self.typed &= cell.typed;
        let separator = match wanted.format.shape {
            Some(Shape::Single) => return self.add(item, text, wanted),
            Some(Shape::List(separator)) => separator,
            None => '|',
        };
        let mut values = Vec::new();
        if !cell::list(text, separator, &mut values).map_err(|Nested| NESTED)? {
            return self.add(item, text, wanted);
        }
        if wanted.takes_lists() == Some(false) {
            let (list, single) = (wanted.flag("list"), wanted.flag("single"));
            return Err(format!(
                "it had one value for each item, and {text:.60} looks like a list. Declare {list} \
                 or {single}"
            ));
        }
        self.list = true;
        let mut values = values.iter().filter(|value| !cell::is_null(value));
        values.try_for_each(|value| self.add(item, value, wanted))
    }

    fn add(&mut self, item: u32, value: &str, wanted: &Wanted) -> Result<(), String> {
        let value = if wanted.format.is_text() { value.into() } else { text::normal(value) };
        let number = self.number_of(&value, wanted)?;
        let crowded = self.list && matches!(self.values, Values::Numbers(_));
        if crowded || self.entries.len() == EMPTY as usize {
            return Err("its lists hold too many values".into());
        }
        self.entries.push(if self.items > item { number | FURTHER } else { number });
        self.items = item + 1;
        Ok(())
    }

    fn number_of(&mut self, value: &str, wanted: &Wanted) -> Result<u32, String> {
        let texts = match &mut self.values {
            Values::Texts(texts) => texts,
            Values::Numbers(numbers) => {
                let number = read(value, self.typed, wanted);
                numbers
                    .push(number.ok_or_else(|| {
                        format!("{value:?} is no number, and as text {TOO_MANY}")
                    })?);
                return Ok(numbers.len() as u32 - 1);
            }
        };
        if let Some(&number) = texts.numbers.get(value.as_bytes()) {
            return Ok(number);
        }
        if value.len() > MAX_VALUE {
            return Err(format!("it holds a value of more than {MAX_VALUE} bytes"));
        }
        let number = texts.numbers.len() as u32;
        texts.numbers.insert(value.as_bytes().into(), number);
        texts.size += value.len() + OVERHEAD;
        if texts.size > MAX_DISTINCT {
            let numbers = texts.words().into_iter().map(|word| read(word, self.typed, wanted));
            self.values = Values::Numbers(numbers.collect::<Option<_>>().ok_or(TOO_MANY)?);
        }
        Ok(number)
    }

    /// The number that each of `words` stands for. The error is the first word that has none.
    pub fn read_all(&self, words: &[&str], wanted: &Wanted) -> Result<Vec<f64>, usize> {
        words
            .iter()
            .enumerate()
            .map(|(at, word)| read(word, self.typed, wanted).ok_or(at))
            .collect()
    }

    /// For each item in turn, the numbers of its values.
    pub fn by_item(&self) -> impl Iterator<Item = impl Iterator<Item = usize>> {
        self.entries.chunk_by(|_, entry| entry & FURTHER != 0).map(|entries| {
            entries.iter().filter(|&&entry| entry != EMPTY).map(|entry| (entry & !FURTHER) as usize)
        })
    }

    /// How often each value comes.
    pub fn counts(&self) -> Vec<usize> {
        let mut counts = match &self.values {
            Values::Texts(texts) => vec![0; texts.numbers.len()],
            Values::Numbers(numbers) => vec![0; numbers.len()],
        };
        self.by_item().flatten().for_each(|value| counts[value] += 1);
        counts
    }
}

/// The number that a word stands for in this column, or NaN if it stands for no value.
fn read(word: &str, typed: bool, wanted: &Wanted) -> Option<f64> {
    let number = match (&wanted.format.notation, wanted.kind) {
        (Some(notation), _) => notation.read(word, typed),
        (None, Some(Kind::Boolean)) => Notation::Boolean.read(word, typed),
        (None, Some(Kind::Text)) => None,
        (None, _) => cell::number(word),
    };
    number.or_else(|| cell::is_gap(word).then_some(f64::NAN))
}
