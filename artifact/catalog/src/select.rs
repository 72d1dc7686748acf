//! From filters to the mask of the ranks that they allow.

use std::{ops::Range, sync::Arc};

use rayon::prelude::*;
use recogem_contract::{Condition, Filter, MAX_FILTER_VALUES, Mask, Value, Values};

use crate::{
    Catalog, Column, Error,
    masks::{Selection, Term},
};

/// Most bytes of the masks that one catalog remembers, with their selections.
const REMEMBERED: usize = 256 << 20;

impl Catalog {
    /// The selection of the items that meet all of a policy's `filters`. It computes no mask, and
    /// refuses a filter that does not fit the columns.
    pub fn select<'a>(
        &self,
        filters: impl IntoIterator<Item = &'a Filter>,
    ) -> Result<Selection, Error> {
        let mut terms = Vec::new();
        for (name, condition) in filters.into_iter().flat_map(|filter| &filter.0) {
            let column = self.schema().find(name)?;
            let stated = self.columns[column].terms(condition)?.into_iter();
            terms.extend(stated.map(|(negated, codes)| Term { column, negated, codes }));
        }
        terms.sort_by_key(|term| (term.column, term.negated));
        Ok(Selection(terms))
    }

    /// Like [`Catalog::select`], for a request's filter together with its policy's. Only the
    /// policy's may name private columns.
    pub fn select_for_request(
        &self,
        request: &Filter,
        policy: Option<&Filter>,
    ) -> Result<Selection, Error> {
        request.0.keys().try_for_each(|name| self.schema().check_public(name))?;
        self.select(policy.into_iter().chain([request]))
    }

    /// Works out what the first filter on each column would otherwise wait for.
    pub fn prepare_filters(&self) {
        self.columns.par_iter().for_each(|column| _ = column.cuts());
    }

    /// The selection's mask, if it is there without any work.
    pub fn known_mask(&self, selection: &Selection) -> Option<Arc<Mask>> {
        self.masks.lock().find(selection)?.get().cloned()
    }

    /// The selection's mask. Callers that ask at once wait for one computation.
    pub fn mask(&self, selection: &Selection) -> Arc<Mask> {
        let largest = self.available() / 4 + 2 * MAX_FILTER_VALUES * size_of::<Range<u32>>();
        let slot = self.masks.lock().slot(selection, REMEMBERED / largest);
        slot.get_or_init(|| Arc::new(self.compute(selection))).clone()
    }

    fn compute(&self, selection: &Selection) -> Mask {
        let bitmaps = selection.0.iter().map(|Term { column, negated, codes }| {
            let mut bitmap = self.columns[*column].bitmap(codes);
            if *negated {
                bitmap.iter_mut().for_each(|word| *word = !*word);
            }
            bitmap
        });
        let both = |mut all: Vec<u32>, one: Vec<u32>| {
            all.iter_mut().zip(one).for_each(|(all, one)| *all &= one);
            all
        };
        match bitmaps.reduce(both) {
            Some(allowed) => Mask::from_bits(self.trie().items, allowed),
            None => Mask::from_bits(self.trie().items, std::iter::repeat(u32::MAX)),
        }
    }
}

/// Codes, and whether a rank must have none of them instead of one.
type Stated = (bool, Vec<Range<u32>>);

impl Column {
    fn terms(&self, condition: &Condition) -> Result<Vec<Stated>, Error> {
        let bounded = condition.bounds().map(|(lowest, highest)| {
            self.info.require_numbers().map(|()| self.between(lowest, highest))
        });
        let bounded = bounded.transpose()?;
        let wanted = match (&condition.any_of, bounded) {
            (Some(values), within) => Some(self.ranges(values, within.unwrap_or(0..u32::MAX))?),
            (None, within) => within.map(|within| vec![within]),
        };
        let unwanted = condition.none_of.as_ref().map(|values| self.ranges(values, 0..u32::MAX));
        let missing = self.missing()..self.missing() + 1;
        let terms = [
            wanted.map(|codes| (false, codes)),
            unwanted.transpose()?.map(|codes| (true, codes)),
            condition.exists.map(|exists| (exists, vec![missing])),
        ];
        Ok(terms.into_iter().flatten().collect())
    }

    /// The codes of those `values` that some item has.
    fn ranges(&self, values: &Values, within: Range<u32>) -> Result<Vec<Range<u32>>, Error> {
        let mut codes = Vec::new();
        for value in &values.0 {
            let found = match value {
                Value::Text(text) => self.codes_of(text),
                other => self.codes_of(&other.to_string()),
            };
            if found == [None; 2]
                && self.info.list
                && matches!(value, Value::Text(text) if text.contains('|'))
            {
                let name = &self.info.name;
                return Err(Error(format!(
                    "in the column `{name}`, `|` separates values; give them as a list"
                )));
            }
            codes.extend(found.into_iter().flatten().filter(|code| within.contains(code)));
        }
        codes.sort_unstable();
        Ok(codes.chunk_by(|a, b| b - a <= 1).map(|run| run[0]..run[run.len() - 1] + 1).collect())
    }
}
