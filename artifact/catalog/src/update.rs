//! A catalog with a few items changed, made in linear time from the arrays of the old one.

use std::collections::BTreeMap;

use bytes::Bytes;
use rayon::prelude::*;
use recogem_contract::Mask;

use crate::{
    Catalog, Error, MAX_ITEMS, NO_RANK, Schema,
    ids::Ids,
    parts::{self, bytes},
    splice::{Added, Spliced, splice},
};

/// The rows of an update, and the number that each has in the updated catalog.
type Rows<'a> = Option<(&'a Catalog, &'a [u32])>;

impl Catalog {
    /// The same catalog, in which the items whose numbers are `withdrawn` are unavailable. This one
    /// must have passed [`Catalog::check_structure`].
    pub fn without(&self, withdrawn: impl Fn(u32) -> bool + Sync) -> Catalog {
        let (spliced, ranks) = self
            .reranked(self.len(), withdrawn, &[])
            .expect("no SID was added, so none is a prefix");
        self.assemble(self.parts().clone(), spliced, ranks, None)
            .expect("it has the parts and levels of a catalog that opened")
    }

    /// This catalog with each item of `rows` in place of the one with its ID. Those with new IDs go
    /// at the end. Both catalogs must have passed [`Catalog::check_structure`].
    pub fn updated(&self, rows: &Catalog) -> Result<Catalog, Error> {
        let kinds = |catalog: &Catalog| -> Vec<_> {
            catalog.columns.iter().map(|c| (c.info.name.clone(), c.info.kind)).collect()
        };
        if rows.levels() != self.levels() || kinds(rows) != kinds(self) {
            return Err(Error("an update has other levels or columns than its catalog".into()));
        }
        let ids: Vec<_> = (0..rows.len() as u32).map(|row| rows.id(row)).collect();
        let (mut numbers, mut new_ids) = (Vec::new(), Vec::new());
        for (found, id) in self.find_all(&ids).into_iter().zip(&ids) {
            numbers.push(found.unwrap_or((self.len() + new_ids.len()) as u32));
            new_ids.extend(found.is_none().then_some(*id));
        }
        let len = self.len() + new_ids.len();

        let mut replaced = vec![0u32; len.div_ceil(32)];
        numbers.iter().for_each(|&item| replaced[item as usize / 32] |= 1 << (item % 32));
        let is_replaced = |item: u32| replaced[item as usize / 32] >> (item % 32) & 1 == 1;
        let available = (0..).zip(&numbers).filter(|&(row, _)| rows.rank(row).is_some());
        let mut added: Vec<_> =
            available.map(|(row, &item)| Added { sid: rows.sid(row), item }).collect();
        added.par_sort_unstable();

        let (reranked, parts) = rayon::join(
            || self.reranked(len, is_replaced, &added),
            || self.with_rows(rows, &numbers, &new_ids),
        );
        let (spliced, ranks) = reranked.map_err(|(one, other)| {
            let [one, other] = [one, other].map(|item| {
                let row = numbers.iter().position(|&number| number == item);
                let (from, item) = row.map_or((self, item), |row| (rows, row as u32));
                format!("{:?} of item {:?}", from.sid(item), from.id(item))
            });
            Error(format!(
                "of the SIDs {one} and {other}, one is a prefix of the other; give it a further \
                 code"
            ))
        })?;
        self.assemble(parts?, spliced, ranks, Some((rows, &numbers)))
    }

    /// The trie without the items that are `removed` and with those `added`, and the rank in it of
    /// each of `len` items.
    fn reranked(
        &self,
        len: usize,
        removed: impl Fn(u32) -> bool + Sync,
        added: &[Added],
    ) -> Result<(Spliced, Vec<u32>), (u32, u32)> {
        let word = |items: &[u32]| {
            (0..).zip(items).fold(0, |word, (bit, &item)| word | u32::from(!removed(item)) << bit)
        };
        let words: Vec<u32> = self.items.par_chunks(32).map(word).collect();
        let staying = Mask::from_bits(self.trie().items, words);
        let spliced = splice(self.trie(), &self.items, &staying, added)?;
        let mut ranks = Vec::with_capacity(len);
        ranks.par_extend(self.ranks.par_iter().map(|&rank| spliced.moves.get(rank)));
        ranks.resize(len, NO_RANK);
        if !added.is_empty() {
            let is_added = |&(_, &item): &(u32, &u32)| item as usize >= self.len() || removed(item);
            for (rank, &item) in (0..).zip(&spliced.items).filter(is_added) {
                ranks[item as usize] = rank;
            }
        }
        Ok((spliced, ranks))
    }

    /// This catalog's parts with the IDs and SIDs of `rows`. Those that do not change are shared.
    fn with_rows(
        &self,
        rows: &Catalog,
        numbers: &[u32],
        new_ids: &[&str],
    ) -> Result<BTreeMap<String, Bytes>, Error> {
        let (mut parts, len) = (self.parts().clone(), self.len() + new_ids.len());
        let is_remapped = |(row, &item): (u32, &u32)| rows.sid(row) != self.sid(item);
        if !new_ids.is_empty() || (0..).zip(numbers).any(is_remapped) {
            let levels = self.levels();
            let mut sids = [&self.sids[..], &vec![0; new_ids.len() * levels]].concat();
            for (sid, &item) in rows.sids.chunks(levels).zip(numbers) {
                sids[item as usize * levels..][..levels].copy_from_slice(sid);
            }
            parts.insert(parts::SIDS.into(), bytes(sids));
        }
        if new_ids.is_empty() {
            return Ok(parts);
        }
        let mut end = self.ends.last().map_or(0, |&end| end as usize);
        let text = [&self.text[..end], new_ids.concat().as_bytes()].concat();
        if len > MAX_ITEMS || u32::try_from(text.len()).is_err() {
            return Err(Error(crate::too_large()));
        }
        let mut ends = Vec::with_capacity(len);
        ends.extend_from_slice(&self.ends);
        for id in new_ids {
            end += id.len();
            ends.push(end as u32);
        }
        let table = Ids { text: &text, ends: &ends }.extended_table(&self.table, self.len());
        let table = table.map_err(|_| Error("an update lists an item twice".into()))?;
        parts.insert(parts::ID_TEXT.into(), text.into());
        parts.insert(parts::ID_ENDS.into(), bytes(ends));
        parts.insert(parts::ID_TABLE.into(), bytes(table));
        Ok(parts)
    }

    /// Puts the new ranks into `parts`, and moves the columns' values to them.
    fn assemble(
        &self,
        mut parts: BTreeMap<String, Bytes>,
        Spliced { trie, items, moves }: Spliced,
        ranks: Vec<u32>,
        rows: Rows,
    ) -> Result<Catalog, Error> {
        let rows_moved: Vec<_> = rows
            .iter()
            .flat_map(|(rows, numbers)| rows.items.iter().map(|&row| numbers[row as usize]))
            .map(|item| ranks[item as usize])
            .collect();
        let columns = self.columns.par_iter().enumerate().map(|(at, column)| {
            let rows = rows.map(|(rows, _)| (&rows.columns[at], &rows_moved[..]));
            column.updated(at, &moves, rows, items.len())
        });
        let (kept, columns): (Vec<_>, Vec<_>) = columns.unzip();
        parts.extend(columns.into_iter().flatten());
        parts.extend(parts::of_ranking(trie, items, ranks));
        let schema = Schema { kept, ..self.schema().clone() };
        // What is made from sound arrays is sound, and checking it would take as long as making it.
        Catalog::from_parts(self.levels(), schema, parts).map(Catalog::assume_sound)
    }
}
