//! What a column's values are: as declared, as inherited, or as all its cells show.

use std::borrow::Cow;

use super::{
    Kind,
    cell::{self, TRUTHS},
    cells::{Cells, Values},
    choice::Wanted,
    doubts::{
        Refusal, advice, check_dates, check_mostly_numbers, check_separators, check_thousands,
    },
    format::Notation,
    text,
};

/// A column's gathered values, by their numbers.
pub(super) enum Settled<'a> {
    /// NaN stands for no value.
    Numbers(Kind, Cow<'a, [f64]>),
    Texts(Vec<&'a str>),
}

pub(super) fn settle<'a>(cells: &'a Cells, wanted: &Wanted) -> Result<Settled<'a>, Refusal> {
    let words = match &cells.values {
        Values::Numbers(numbers) => {
            check_dates(numbers, wanted)?;
            return Ok(Settled::Numbers(Kind::Number, numbers.into()));
        }
        Values::Texts(texts) => texts.words(),
    };
    let kind = wanted.format.notation.as_ref().map(Notation::kind).or(wanted.kind);
    let numbers = match (kind, cells.read_all(&words, wanted)) {
        (Some(Kind::Text), _) => {
            if cells.list {
                check_separators(&words, wanted)?;
            }
            return Ok(Settled::Texts(words));
        }
        (Some(_), Err(odd)) => return Err((odd, misfit(words[odd], wanted))),
        (Some(Kind::Boolean), Ok(truths)) => {
            return Ok(Settled::Numbers(Kind::Boolean, truths.into()));
        }
        (Some(Kind::Number), Ok(numbers)) => numbers,
        (None, Ok(numbers)) if words.is_empty() || numbers.iter().any(|n| !n.is_nan()) => numbers,
        (None, _) => return booleans_or_text(words, cells, wanted),
    };
    if !cells.typed {
        check_thousands(&words, wanted)?;
    }
    check_dates(&numbers, wanted)?;
    Ok(Settled::Numbers(Kind::Number, numbers.into()))
}

fn booleans_or_text<'a>(
    words: Vec<&'a str>,
    cells: &Cells,
    wanted: &Wanted,
) -> Result<Settled<'a>, Refusal> {
    // One pair of words for the whole column, since `f` and `n` may be two categories.
    for pair in TRUTHS {
        let truth = |word: &str| pair.iter().position(|truth| truth.eq_ignore_ascii_case(word));
        let has = |wanted| words.iter().any(|word| truth(word) == Some(wanted));
        match words.iter().position(|word| truth(word).is_none() && !cell::is_gap(word)) {
            None if has(0) || has(1) => {
                let truths = words.iter().map(|word| truth(word).map_or(f64::NAN, |at| at as f64));
                return Ok(Settled::Numbers(Kind::Boolean, truths.collect()));
            }
            Some(odd)
                if words.len() <= FEW
                    && (has(0) && has(1) || pair == TRUTHS[0] && (has(0) || has(1))) =>
            {
                let (word, boolean, text) =
                    (words[odd], wanted.flag("boolean"), wanted.flag("text"));
                let why = format!(
                    "has {word:?} among booleans. Mend or empty the cell, or declare {boolean} \
                     for mixed spellings, or {text}"
                );
                return Err((odd, why));
            }
            _ => {}
        }
    }
    check_mostly_numbers(&words, &cells.counts(), wanted)?;
    check_separators(&words, wanted)?;
    if let Some((first, second)) = text::lookalike_pair(&words) {
        let why = format!(
            "has {:?} and {:?}, which filters would tell apart. Mend one, or declare {}",
            words[first],
            words[second],
            wanted.flag("text")
        );
        return Err((second, why));
    }
    Ok(Settled::Texts(words))
}

/// A column with more distinct values is not one of booleans with some odd cells.
const FEW: usize = 12;

/// Why a word does not fit the column's declared or inherited kind.
fn misfit(word: &str, wanted: &Wanted) -> String {
    let holds = match (&wanted.format.notation, wanted.kind) {
        (Some(notation), _) => format!("is declared as {notation}"),
        (None, Some(Kind::Boolean)) => "holds booleans".into(),
        (None, _) => "holds numbers".into(),
    };
    format!("{holds}, but has {word:?}. {}", advice(word, wanted))
}
