//! Cells that could be read in two ways. Each check refuses them, and says how to declare the way
//! that is meant.

use std::collections::HashMap;

use super::{cell, choice::Wanted, format::Notation};

/// The number of a gathered value, and what is wrong with it.
pub(super) type Refusal = (usize, String);

/// How to say what a word is, which is no number or boolean as it stands.
pub(super) fn advice(word: &str, wanted: &Wanted) -> String {
    let text = wanted.flag("text");
    if is_date(word) {
        let example = wanted.flag("date=%d.%m.%Y");
        format!("Give the dates' pattern, as in {example}, or declare {text}")
    } else if is_amount(word) {
        let [comma, point, list] =
            ["decimal-comma", "decimal-point", "comma-list"].map(|words| wanted.flag(words));
        format!("Declare {comma} for 1.299,50, {point} for 1,299.50, {list}, or {text}")
    } else {
        format!("Mend or empty the cell, or declare {text}")
    }
}

/// Text that mostly holds numbers would be filtered and ordered letter by letter. Codes such as
/// `007` are names, and make their column text without a doubt.
pub(super) fn check_mostly_numbers(
    words: &[&str],
    counts: &[usize],
    wanted: &Wanted,
) -> Result<(), Refusal> {
    let is_code =
        |word: &str| word.trim_start_matches(['+', '-']).bytes().all(|b| b.is_ascii_digit());
    let (mut numeric, mut all, mut odd) = (0, 0, None);
    for (at, (word, count)) in
        words.iter().zip(counts).enumerate().filter(|(_, (word, _))| !cell::is_gap(word))
    {
        let is_number = cell::number(word).is_some();
        if !is_number && !is_code(word) {
            odd.get_or_insert(at);
        }
        all += count;
        numeric +=
            count * usize::from(is_number || !is_code(word) && (is_amount(word) || is_date(word)));
    }
    match odd {
        Some(odd) if 2 * numeric >= all => {
            let word = words[odd];
            Err((
                odd,
                format!(
                    "seems to hold numbers or dates, but cannot read {word:?} as one. {}",
                    advice(word, wanted)
                ),
            ))
        }
        Some(_) => Ok(()),
        // Nanoseconds are too long to pass for numbers.
        None => {
            let long = |word: &&str| word.parse().ok().filter(|&n| n > 1e17).unwrap_or(f64::NAN);
            check_dates(&Vec::from_iter(words.iter().map(long)), wanted)
        }
    }
}

/// Such as `12,50`, `$5` or `1 299`.
fn is_amount(word: &str) -> bool {
    let word = word.trim_start_matches(['-', '−', '+', '(']).trim_end_matches(['%', ')']);
    word.contains(|c: char| c.is_ascii_digit())
        && word
            .chars()
            .all(|c| c.is_ascii_digit() || matches!(c, '.' | ',') || cell::is_ornament(c))
}

/// Such as `28.01.2020`, `1/2/24 10:00` or `Jan 5, 2024`.
fn is_date(word: &str) -> bool {
    const MONTHS: [&str; 12] =
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
    let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let is_month = |part: &str| {
        let start = part.get(..3).filter(|_| part.len() <= 9);
        start.is_some_and(|start| MONTHS.iter().any(|month| month.eq_ignore_ascii_case(start)))
    };
    let mut parts = word.split(['.', '/', '-', ',', ' ']).filter(|part| !part.is_empty());
    let [Some(a), Some(b), Some(c)] = [(); 3].map(|()| parts.next()) else { return false };
    let small = |part: &str| is_number(part) && part.len() <= 2 || is_month(part);
    let year = |part: &str| is_number(part) && matches!(part.len(), 2 | 4);
    small(b) && (small(a) && year(c) || year(a) && small(c))
}

/// `1.299` is a thousand and more in much of Europe. Any other number with a point settles it.
pub(super) fn check_thousands(words: &[&str], wanted: &Wanted) -> Result<(), Refusal> {
    let is_grouped = |word: &&str| {
        let (whole, rest) = word.trim_start_matches('-').split_once('.').unwrap_or_default();
        (1..=3).contains(&whole.len())
            && !whole.starts_with('0')
            && rest.len() == 3
            && !rest.contains(['e', 'E'])
    };
    let mut pointed = words.iter().filter(|word| word.contains('.'));
    match words.iter().position(is_grouped) {
        Some(at) if wanted.format.notation.is_none() && pointed.all(is_grouped) => {
            let [comma, number] = ["decimal-comma", "number"].map(|words| wanted.flag(words));
            Err((
                at,
                format!(
                    "has {:?}. Declare {comma} if the point groups thousands, or else {number}",
                    words[at]
                ),
            ))
        }
        _ => Ok(()),
    }
}

/// Filters give dates in Unix seconds, so numbers that look like dates in another unit are refused.
pub(super) fn check_dates(numbers: &[f64], wanted: &Wanted) -> Result<(), Refusal> {
    let known = || numbers.iter().copied().filter(|n| !n.is_nan());
    let (Some(least), Some(most)) = (known().reduce(f64::min), known().reduce(f64::max)) else {
        return Ok(());
    };
    // Small numbers have many uses. Once a column is in use, only its name can raise a doubt.
    let name = wanted.name.to_lowercase();
    let named = name.ends_with("_at")
        || ["date", "day", "time", "releas", "creat", "publish", "launch", "added", "expir"]
            .iter()
            .any(|word| name.contains(word));
    let suspect = named || wanted.kind.is_none();
    let is_day =
        |n: f64| (1..=12).contains(&(n as u32 / 100 % 100)) && (1..=31).contains(&(n as u32 % 100));
    // The latest is between about 1990 and 2100.
    let notation = match most {
        _ if wanted.format.notation.is_some() => return Ok(()),
        6e11..4.2e12 => Notation::Milliseconds,
        6e14..4.2e15 => Notation::Microseconds,
        6e17..4.2e18 => Notation::Nanoseconds,
        3e4..7.3e4 if suspect && least >= if named { 1e4 } else { 3e4 } => Notation::SerialDate,
        1.9e7..2.1e7 if suspect && least >= 1.9e7 && known().all(is_day) => {
            Notation::DateLike("%Y%m%d".into())
        }
        _ => return Ok(()),
    };
    let [date, number, text] =
        [&notation.to_string(), "number", "text"].map(|words| wanted.flag(words));
    let at = numbers.iter().position(|&n| n == most).unwrap_or(0);
    Err((
        at,
        format!(
            "has {most}, which may be a date. Declare {date} if it is one, or else {number} or \
             {text}"
        ),
    ))
}

/// `de,fr` may be one value or two. With a space after the comma it is prose, unless its pieces
/// come again elsewhere.
pub(super) fn check_separators(words: &[&str], wanted: &Wanted) -> Result<(), Refusal> {
    if !wanted.format.is_empty() {
        return Ok(());
    }
    for (separator, shape) in [(',', "comma-list"), (';', "semicolon-list")] {
        if !words.iter().any(|word| word.contains(separator)) {
            continue;
        }
        let mut counts = HashMap::<_, usize>::new();
        for piece in words.iter().flat_map(|word| word.split(separator)) {
            *counts.entry(piece.trim()).or_default() += 1;
        }
        let is_list = |word: &&str| {
            word.contains(separator)
                && (word.split(separator).skip(1).all(|piece| !piece.starts_with(' '))
                    || word.split(separator).any(|piece| counts[piece.trim()] > 1))
        };
        if let Some(at) = words.iter().position(is_list) {
            let (list, text) = (wanted.flag(shape), wanted.flag("text"));
            return Err((
                at,
                format!(
                    "has {:?}. Declare {list} if that is several values, or else {text}",
                    words[at]
                ),
            ));
        }
    }
    Ok(())
}
