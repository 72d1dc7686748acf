//! A column read rank by rank, as boosts and the order of a SID's items need it.

use std::sync::Arc;

use recogem_contract::BoostTable;

use super::Column;

impl Column {
    /// The largest absolute value among its numbers.
    pub fn magnitude(&self) -> f64 {
        let ends = self.numbers().first().into_iter().chain(self.numbers().last());
        ends.fold(0.0, |most, raw| f64::from_le_bytes(*raw).abs().max(most))
    }

    /// Each rank's code, worked out at the first call. Codes order as their values do, and no
    /// value comes last.
    fn codes(&self) -> &[u32] {
        self.codes.get_or_init(|| {
            let mut codes = vec![self.missing(); self.trie.items as usize];
            for (code, set) in (0..).zip(self.sets(0..self.missing())) {
                set.for_each(|rank| codes[rank as usize] = code);
            }
            codes
        })
    }

    /// Gives each rank a key that sorts it by its value, up if `lowest` and else down. Either way,
    /// ranks with no value come last.
    pub fn order(&self, lowest: bool) -> impl Fn(u32) -> u32 {
        let (codes, missing) = (self.codes(), self.missing());
        move |rank| match codes[rank as usize] {
            code if lowest || code == missing => code,
            code => missing - 1 - code,
        }
    }

    /// Each rank's number as a boost counts it: negated if `lowest`, and 0 if it has none. The table
    /// is made at the first call.
    pub fn boost_table(&self, lowest: bool) -> &Arc<BoostTable> {
        self.boost_tables[usize::from(lowest)].get_or_init(|| {
            let (mut values, sign) =
                (vec![0.0; self.trie.items as usize], if lowest { -1.0 } else { 1.0 });
            for (raw, set) in self.numbers().iter().zip(self.sets(0..self.missing())) {
                set.for_each(|rank| values[rank as usize] = sign * f64::from_le_bytes(*raw) as f32);
            }
            Arc::new(BoostTable::new(&self.trie, values))
        })
    }
}
