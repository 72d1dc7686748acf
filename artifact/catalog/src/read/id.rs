//! An ID as a file has it: text, or a whole number that went through a float.

use crate::column::cell::{self, Cell};

/// From here on, a double no longer holds every whole number.
const EXACT_BELOW: u64 = 1 << 53;

#[derive(Debug, Clone, Default)]
pub(crate) struct IdParser {
    /// Whether every ID stays as it is written.
    pub exact: bool,
    /// The first ID like `17.0`, and the first like `17.5`.
    whole: Option<String>,
    fractional: Option<String>,
}

impl IdParser {
    /// pandas turns whole numbers into floats as soon as one is missing, so `17.0` is item `17`.
    pub fn read<'a>(&mut self, Cell { text, typed }: Cell<'a>) -> Result<&'a str, String> {
        let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
        if self.exact || is_digits(text) {
            return Ok(text);
        }
        let refuse = |why: &str| {
            Err(format!(
                "the ID {text:?} {why}, or pass --exact-ids to take IDs as they are written"
            ))
        };
        const ROUNDED: &str =
            "went through a float, and may have lost digits. Export the IDs as integers or text";
        if !text.is_empty() && cell::is_null(text) {
            return refuse("stands for no value. Drop the row");
        }
        // `12e45` may well be a hash.
        let exponent = text.contains(['e', 'E']) && (typed || text.contains('+'));
        if exponent && text.replace(',', ".").parse::<f64>().is_ok() {
            return refuse(ROUNDED);
        }
        let halves = text.split_once('.');
        let Some((whole, fraction)) =
            halves.filter(|(a, b)| is_digits(a.trim_start_matches('-')) && is_digits(b))
        else {
            return Ok(text);
        };
        // `1.000` may be a thousand.
        let is_whole = fraction.len() != 3 && fraction.bytes().all(|digit| digit == b'0');
        let first = if is_whole { &mut self.whole } else { &mut self.fractional };
        first.get_or_insert_with(|| text.into());
        match (&self.whole, &self.fractional) {
            (Some(whole), Some(fractional)) => refuse(&format!(
                "is unclear: {whole:?} looks like a float, and {fractional:?} does not. Mend the \
                 file"
            )),
            _ if !is_whole => Ok(text),
            _ if whole.parse::<i64>().is_ok_and(|id| id.unsigned_abs() < EXACT_BELOW) => Ok(whole),
            _ => refuse(ROUNDED),
        }
    }
}
