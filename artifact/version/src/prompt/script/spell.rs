//! From a prompt's pieces to token IDs.
//!
//! A tokenizer first cuts a text at its added tokens, and then encodes each *gap* between them on
//! its own. So the whole prompt's IDs are those of its gaps, and SIDs need no tokenizing. A gap is
//! encoded between its two neighbours, since those can take its spaces, or keep it from counting as
//! the text's start. If a request's text then gives a SID's or an added token, the gap is encoded
//! again as plain text.

use std::collections::HashMap;

use recogem_contract::{Level, SpecialTokens};

use super::Piece;
use crate::Tokenizer;

/// The tokenizer's own message may quote the text.
const UNREADABLE: &str = "this model's tokenizer cannot read the prompt";

#[derive(Clone)]
pub struct Speller {
    tokenizer: Option<Tokenizer>,
    levels: Vec<Level>,
    /// Whether the policy spells codes as text, and does not give their token IDs.
    spells_codes: bool,
    /// The tokens of all codes, in order.
    codes: Vec<u32>,
}

/// The text between two tokens.
#[derive(Default)]
struct Gap {
    /// The token before it, if that is spelt.
    left: Option<u32>,
    words: String,
    has_text: bool,
}

/// The IDs of the gaps so far, by their neighbours' flags and their words. A list has the same gaps
/// around each item, and they are encoded once.
type Encoded = HashMap<[Option<[bool; 4]>; 2], HashMap<String, Vec<u32>>>;

impl Speller {
    pub fn new(tokenizer: Option<Tokenizer>, levels: &[Level], spells_codes: bool) -> Self {
        let mut codes: Vec<_> = levels.iter().flat_map(Level::spelt).collect();
        codes.sort_unstable();
        Self { tokenizer, levels: levels.into(), spells_codes, codes }
    }

    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.tokenizer.as_ref()
    }

    pub fn levels(&self) -> &[Level] {
        &self.levels
    }

    pub fn sid<'a>(&self, sid: &[u32]) -> impl Iterator<Item = Piece<'a>> {
        let piece = if self.spells_codes { Piece::Spelt } else { Piece::Id };
        sid.iter().zip(&self.levels).map(move |(&code, level)| piece(level.token(code)))
    }

    pub(super) fn piece(&self, token: u32) -> Piece<'static> {
        if self.flags(token).is_some() { Piece::Spelt(token) } else { Piece::Id(token) }
    }

    /// Adds a piece to `text` as a policy would write it.
    pub fn write(&self, piece: &Piece, text: &mut String) {
        match *piece {
            Piece::Spelt(id) if let Some(token) = self.tokenizer().and_then(|t| t.spelling(id)) => {
                *text += &token;
            }
            Piece::Spelt(id) | Piece::Id(id) => *text += &format!("{{#{id}}}"),
            _ => *text += piece.words().unwrap_or_default(),
        }
    }

    /// Cuts a policy's or a chat template's words at their added tokens.
    pub fn cut(&self, mut words: &str) -> Result<Vec<Piece<'static>>, String> {
        let (tokenizer, mut pieces) = (self.needed()?, Vec::new());
        let own = |words: &str| (!words.is_empty()).then(|| Piece::Words(words.to_owned().into()));
        for id in tokenizer.encode(words, false).map_err(|_| UNREADABLE)? {
            // A token that only appears once the text is normalized stays among the words.
            let found = tokenizer.added(id).and_then(|token| words.split_once(&token.content));
            if let Some((before, after)) = found {
                pieces.extend(own(before).into_iter().chain([Piece::Spelt(id)]));
                words = after;
            }
        }
        pieces.extend(own(words));
        Ok(pieces)
    }

    pub fn tokens(&self, pieces: &[Piece]) -> Result<Vec<u32>, String> {
        let (mut ids, mut gap) = (Vec::with_capacity(pieces.len()), Gap::default());
        let mut encoded = Encoded::new();
        for piece in pieces {
            let (token, spelt) = match *piece {
                Piece::Spelt(token) => (token, Some(token)),
                Piece::Id(token) => (token, None),
                _ => {
                    gap.words += piece.words().unwrap_or_default();
                    gap.has_text |= matches!(piece, Piece::Text(_));
                    continue;
                }
            };
            self.close(&mut gap, spelt, &mut encoded, &mut ids)?;
            ids.push(token);
        }
        self.close(&mut gap, None, &mut encoded, &mut ids)?;
        Ok(ids)
    }

    /// A whole prompt's `ids`, with the start and end tokens that `mode` asks for.
    pub fn wrap(&self, ids: Vec<u32>, mode: SpecialTokens) -> Vec<u32> {
        match &self.tokenizer {
            Some(tokenizer) => tokenizer.wrap(ids, mode),
            None => ids,
        }
    }

    /// Adds the gap's tokens to `ids`, and starts the gap after `right`.
    fn close(
        &self,
        gap: &mut Gap,
        right: Option<u32>,
        encoded: &mut Encoded,
        ids: &mut Vec<u32>,
    ) -> Result<(), String> {
        if gap.has_text {
            ids.extend(self.encode(gap, right)?);
        } else if !gap.words.is_empty() {
            let flags = [gap.left, right].map(|token| Some(self.flags(token?).unwrap_or_default()));
            let alike = encoded.entry(flags).or_default();
            if !alike.contains_key(&gap.words) {
                alike.insert(gap.words.clone(), self.encode(gap, right)?);
            }
            ids.extend(&alike[&gap.words]);
        }
        gap.words.clear();
        (gap.left, gap.has_text) = (right, false);
        Ok(())
    }

    fn encode(&self, gap: &Gap, right: Option<u32>) -> Result<Vec<u32>, String> {
        let tokenizer = self.needed()?;
        let spelt = |token: Option<u32>| token.and_then(|id| tokenizer.spelling(id));
        let [before, after] = [gap.left, right].map(|token| spelt(token).unwrap_or_default());
        let ids = tokenizer.encode(&format!("{before}{}{after}", gap.words), false);
        let ids = ids.map_err(|_| UNREADABLE)?;
        let inner = ids.strip_prefix(gap.left.as_slice());
        let inner = inner.and_then(|ids| ids.strip_suffix(right.as_slice()));
        // The unknown token is what the tokenizer gives for a rare character, so only its name is out.
        let names_unknown =
            || spelt(tokenizer.unknown()).is_some_and(|name| gap.words.contains(&*name));
        let is_text = |ids: &[u32]| !ids.iter().any(|&id| self.is_reserved(id)) && !names_unknown();
        if let Some(ids) = inner.filter(|ids| !gap.has_text || is_text(ids)) {
            return Ok(ids.into());
        }
        // A vocabulary can hold these tokens as ordinary words too, as T5's does with `</s>`.
        let mut plain = Vec::new();
        for id in tokenizer.encode_plain(&gap.words).map_err(|_| UNREADABLE)? {
            if !self.is_reserved(id) {
                plain.push(id);
                continue;
            }
            for letter in spelt(Some(id)).unwrap_or_default().chars() {
                let id = tokenizer.id(letter.encode_utf8(&mut [0; 4]));
                let id = id.filter(|&id| !self.is_reserved(id)).or(tokenizer.unknown());
                plain.push(id.ok_or(UNREADABLE)?);
            }
        }
        Ok(plain)
    }

    /// Whether a request's text may never give this token.
    fn is_reserved(&self, token: u32) -> bool {
        let is_code = self.codes.binary_search(&token).is_ok();
        let is_unknown = || self.tokenizer().and_then(Tokenizer::unknown) == Some(token);
        is_code || self.flags(token).is_some() && !is_unknown()
    }

    fn flags(&self, token: u32) -> Option<[bool; 4]> {
        Some(self.tokenizer()?.added(token)?.flags)
    }

    fn needed(&self) -> Result<&Tokenizer, String> {
        self.tokenizer().ok_or_else(|| "the prompt has text, and there is no tokenizer".into())
    }
}
