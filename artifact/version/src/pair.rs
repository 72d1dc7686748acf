//! The name of what a server serves: one version's model, perhaps with another version's catalog.

use std::{fmt, str::FromStr};

use recogem_contract::Digest;

/// The model of one published version, and the catalog of the same one or of another.
///
/// Models and catalogs move apart, so that holding a model back never holds back a takedown. A
/// pair is written `sha256:MODEL+sha256:CATALOG`, or as one digest if the two are the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pair {
    /// The version whose weights and policy answer.
    pub model: Digest,
    /// The version whose catalog says what is available. `None` if that is `model` itself.
    pub catalog: Option<Digest>,
}

impl Pair {
    pub fn new(model: Digest, catalog: Digest) -> Self {
        Self { model, catalog: (catalog != model).then_some(catalog) }
    }

    /// The version whose catalog says what is available.
    pub fn catalog_version(&self) -> Digest {
        self.catalog.unwrap_or(self.model)
    }
}

impl From<Digest> for Pair {
    fn from(model: Digest) -> Self {
        Self { model, catalog: None }
    }
}

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.model)?;
        self.catalog.map_or(Ok(()), |catalog| write!(f, "+{catalog}"))
    }
}

impl FromStr for Pair {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (model, catalog) = text.split_once('+').unwrap_or((text, text));
        Ok(Self::new(model.parse()?, catalog.parse()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_is_read_as_it_is_written() {
        let [a, b] = [b"a", b"b"].map(|content| Digest::of(content));
        assert_eq!(Pair::new(a, b).to_string().parse(), Ok(Pair::new(a, b)));
        assert_eq!(Pair::new(a, a).to_string(), a.to_string());
        assert_eq!(a.to_string().parse(), Ok(Pair::from(a)));
        assert!(format!("{a}+").parse::<Pair>().is_err());
    }
}
