//! Damaged copies of an input, for fuzzing a parser. Every run gets the same copies.

/// Endless copies of `original`. In each, `edits` short stretches are replaced by a random byte or
/// by one of `words`. Half of the edits keep the length, so that a binary file's offsets stay valid.
pub fn damaged<'a>(
    original: &'a [u8],
    words: &'a [&str],
    edits: usize,
) -> impl Iterator<Item = Vec<u8>> + 'a {
    // A linear congruential generator, of which only the high bits are good.
    let mut state = 1u64;
    let mut below = move |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    };
    std::iter::repeat_with(move || {
        let mut bytes = original.to_vec();
        for _ in 0..edits {
            let insert = match below(2) {
                0 => words[below(words.len())].as_bytes().to_vec(),
                _ => vec![below(256) as u8],
            };
            let cut = if below(2) == 0 { insert.len() } else { below(3) };
            let at = below(bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + cut), insert);
        }
        bytes
    })
}
