//! A column whose items have moved to other ranks, with the values of an update's rows merged in.

use std::ops::Range;

use bytes::Bytes;

use super::{Column, ColumnInfo, Kind, PARTS, part_name, sets::Set};
use crate::{NO_RANK, moves::Moves, parts::bytes};

impl Column {
    /// The parts of this column, number `number`, in a catalog of `available` ranks. `rows` is the
    /// same column of an update, with the new rank for each of the update's own.
    /// A value that no item has any more stays, with an empty set.
    pub(crate) fn updated(
        &self,
        number: usize,
        moves: &Moves,
        rows: Option<(&Column, &[u32])>,
        available: usize,
    ) -> (ColumnInfo, Vec<(String, Bytes)>) {
        // Room to grow, so that the large arrays are not copied a second time.
        let spare = |array: fn(&Column) -> &[u32]| rows.map_or(0, |(rows, _)| array(rows).len());
        let mut sets = Sets {
            first: Vec::with_capacity(self.first.len() + spare(|rows| &rows.first)),
            sets: Vec::with_capacity(
                self.sets.len() + self.sets.len() / 64 + spare(|rows| &rows.sets),
            ),
            bitmap: None,
            bitmap_words: available.div_ceil(32),
        };
        sets.first.push(0);
        // The values that the rows bring, each with the code that it goes before.
        let mut inserted = Vec::new();
        let mut next = 0;
        if let Some((rows, rows_moved)) = rows {
            for (code, set) in (0..).zip(rows.sets(0..rows.missing())) {
                let found = self.search(rows.value(code));
                let (Ok(at) | Err(at)) = found;
                sets.copy(self, next..at, moves);
                next = at + u32::from(found.is_ok());
                self.sets(at..next).for_each(|set| sets.add_moved(set, moves));
                sets.add_rows(set, rows_moved);
                sets.close();
                inserted.extend(found.is_err().then(|| (at, rows.value(code))));
            }
        }
        sets.copy(self, next..self.missing(), moves);
        self.sets(self.missing()..self.missing() + 1).for_each(|set| sets.add_moved(set, moves));
        if let Some((rows, rows_moved)) = rows {
            let none = rows.missing();
            rows.sets(none..none + 1).for_each(|set| sets.add_rows(set, rows_moved));
        }
        sets.close();

        let info = ColumnInfo { values: self.info.values + inserted.len(), ..self.info.clone() };
        let (values, ends) = self.values_with(&inserted);
        let names = PARTS.map(|part| part_name(number, part)).into_iter();
        (info, names.zip([values, ends, bytes(sets.first), bytes(sets.sets)]).collect())
    }

    /// A value as it is stored.
    fn value(&self, code: u32) -> &[u8] {
        match self.info.kind {
            Kind::Text => self.texts().get(code),
            Kind::Number | Kind::Boolean => &self.numbers()[code as usize],
        }
    }

    /// The code of a stored value, or else the code that it would go before.
    fn search(&self, value: &[u8]) -> Result<u32, u32> {
        match value.try_into().map(f64::from_le_bytes) {
            Ok(number) if self.info.kind != Kind::Text => {
                let equal = self.between(number, number);
                if equal.is_empty() { Err(equal.start) } else { Ok(equal.start) }
            }
            _ => self.texts().search(value),
        }
    }

    /// The parts `values` and `ends`, with further values.
    fn values_with(&self, inserted: &[(u32, &[u8])]) -> (Bytes, Bytes) {
        if inserted.is_empty() {
            return (self.values.clone(), self.ends.clone().into());
        }
        let size = self.values.len() + inserted.iter().map(|(_, value)| value.len()).sum::<usize>();
        let (mut values, mut ends) = (Vec::with_capacity(size), Vec::new());
        let mut push = |value: &[u8]| {
            values.extend_from_slice(value);
            ends.extend((self.info.kind == Kind::Text).then_some(values.len() as u32));
        };
        let mut next = 0;
        for &(before, value) in inserted {
            (next..before).for_each(|code| push(self.value(code)));
            push(value);
            next = before;
        }
        (next..self.missing()).for_each(|code| push(self.value(code)));
        (values.into(), bytes(ends))
    }
}

/// A column's `first` and `sets` while they are written, one set after another.
struct Sets {
    first: Vec<u32>,
    /// The closed sets, and then the ranks that are listed for the open one.
    sets: Vec<u32>,
    /// Further ranks of the open set, if it comes from a bitmap.
    bitmap: Option<Vec<u32>>,
    bitmap_words: usize,
}

impl Sets {
    fn copy(&mut self, column: &Column, codes: Range<u32>, moves: &Moves) {
        for set in column.sets(codes) {
            self.add_moved(set, moves);
            self.close();
        }
    }

    /// Adds to the open set the new ranks of those members of `set` that stay.
    #[inline]
    fn add_moved(&mut self, set: Set, moves: &Moves) {
        match set {
            Set::Bitmap(old) => {
                moves.move_bits(old, self.bitmap.get_or_insert_with(|| vec![0; self.bitmap_words]))
            }
            Set::Ranks(ranks) => ranks.iter().for_each(|&rank| self.add(moves.get(rank))),
        }
    }

    fn add_rows(&mut self, set: Set, new_ranks: &[u32]) {
        set.for_each(|rank| self.add(new_ranks[rank as usize]));
    }

    #[inline]
    fn add(&mut self, rank: u32) {
        if rank != NO_RANK {
            self.sets.push(rank);
        }
    }

    /// Ends the open set. A list that is no shorter than a bitmap becomes one.
    #[inline]
    fn close(&mut self) {
        let start = self.first[self.first.len() - 1] as usize;
        if self.bitmap.is_some() || self.sets.len() - start >= self.bitmap_words {
            let mut bitmap = self.bitmap.take().unwrap_or_else(|| vec![0; self.bitmap_words]);
            self.sets
                .drain(start..)
                .for_each(|rank| bitmap[rank as usize / 32] |= 1 << (rank % 32));
            self.sets.extend(bitmap);
        }
        self.first.push(self.sets.len() as u32);
    }
}
