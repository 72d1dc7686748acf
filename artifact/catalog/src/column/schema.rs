//! Which columns a catalog has, and of what kinds. A version's manifest holds this.

use std::{collections::BTreeMap, fmt};

use recogem_contract::Value;
use serde::{Deserialize, Serialize};

use super::{Format, MAX_NAME, cell};
use crate::Error;

/// A name without what does not count in it: letter case, spaces, `_`, `-` and `.`.
pub(crate) fn key(name: &str) -> String {
    name.chars().filter(|c| !" \t_-.".contains(*c)).flat_map(char::to_lowercase).collect()
}

/// A catalog's columns, and how its file was read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Schema {
    /// In the order of their numbers, which name their parts.
    pub kept: Vec<ColumnInfo>,
    /// Those that were chosen and could not be kept, and why.
    pub left_out: BTreeMap<String, String>,
    /// The names that the file's columns were read under, for the next file to inherit.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub renamed: BTreeMap<String, String>,
    /// Whether IDs were taken as written. The next file inherits this too.
    #[serde(default, skip_serializing_if = "is_false")]
    pub exact_ids: bool,
}

/// A column's name and kind, and who may use it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ColumnInfo {
    pub name: String,
    pub kind: Kind,
    /// Whether an item may have several values.
    pub list: bool,
    /// How many distinct values there are.
    pub values: usize,
    /// For a column of text, a value that made it one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub example: Option<String>,
    /// Whether only policies may use it. To a request it does not exist.
    #[serde(default, skip_serializing_if = "is_false")]
    pub private: bool,
    /// What was declared of it, for the next file to inherit.
    #[serde(default, skip_serializing_if = "Format::is_empty")]
    pub format: Format,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Text,
    /// Also an undeclared column with no value at all, which so fits every use.
    Number,
    /// Stored as the numbers 0 and 1.
    Boolean,
}

impl Schema {
    /// The number of the column with this name, private or not. The error says what there is instead.
    pub fn find(&self, name: &str) -> Result<usize, Error> {
        self.position(name).ok_or_else(|| {
            let left_out = self.left_out.iter().find(|(other, _)| key(other) == key(name));
            let instead = match (left_out, self.names(|_| true)) {
                (Some((_, why)), _) => format!("it was left out, since {why}"),
                (None, None) => "it keeps only IDs and SIDs".into(),
                (None, Some(names)) => format!("it has {names}"),
            };
            Error(format!("the catalog has no column `{}`; {instead}", shown(name)))
        })
    }

    /// Checks that a request may filter on this column. The error is the same whether the column is
    /// private, left out or unknown.
    pub fn check_public(&self, name: &str) -> Result<(), Error> {
        if self.position(name).is_some_and(|at| !self.kept[at].private) {
            return Ok(());
        }
        let instead = self.names(|column| !column.private).map_or_else(
            || "none was named in `recogem build --columns`".into(),
            |names| format!("it has {names}"),
        );
        Err(Error(format!("the catalog has no column `{}` for requests; {instead}", shown(name))))
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.kept.iter().position(|column| column.name == name).or_else(|| {
            let name = key(&name[..name.floor_char_boundary(2 * MAX_NAME)]);
            self.kept.iter().position(|column| key(&column.name) == name)
        })
    }

    fn names(&self, listed: impl Fn(&ColumnInfo) -> bool) -> Option<String> {
        let names = self.kept.iter().filter(|column| listed(column));
        names
            .map(|column| format!("`{}`", column.name))
            .reduce(|all, name| format!("{all}, {name}"))
    }

    /// Whether a file is read in the same way on top of either, whatever values their columns have.
    pub fn reads_like(&self, other: &Self) -> bool {
        let same = |(a, b): (&ColumnInfo, &ColumnInfo)| {
            (key(&a.name), a.kind, a.list, a.private, &a.format)
                == (key(&b.name), b.kind, b.list, b.private, &b.format)
        };
        (self.kept.len(), &self.renamed, self.exact_ids)
            == (other.kept.len(), &other.renamed, other.exact_ids)
            && self.kept.iter().zip(&other.kept).all(same)
    }
}

/// A name from outside, fit for a message.
fn shown(name: &str) -> impl fmt::Display {
    name[..name.floor_char_boundary(2 * MAX_NAME)].escape_debug()
}

impl ColumnInfo {
    /// What the column holds, and for text what kept it from being anything else.
    pub fn explained(&self) -> String {
        let such = self.example.as_ref().map(|text| format!(" such as {text:?}"));
        format!("{self}{}", such.unwrap_or_default())
    }

    /// Whether anything has settled its kind: a value, or a declaration.
    pub fn is_settled(&self) -> bool {
        self.values > 0 || self.kind != Kind::Number || self.format.notation.is_some()
    }

    /// Whether a filter's value is of the column's kind, so that a cell could equal it.
    pub fn takes(&self, value: &Value) -> bool {
        match (self.kind, value) {
            (Kind::Text, Value::Boolean(_)) => false,
            (Kind::Number | Kind::Boolean, Value::Text(text)) => {
                !self.is_settled() || cell::number_or_truth(text).is_some()
            }
            _ => true,
        }
    }

    pub fn require_numbers(&self) -> Result<(), Error> {
        if self.kind != Kind::Text {
            return Ok(());
        }
        Err(Error(format!("`{}` holds {}, not numbers", self.name, self.explained())))
    }
}

/// What the column holds, such as `lists of text`.
impl fmt::Display for ColumnInfo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.kind {
            Kind::Text => "text",
            Kind::Number => "numbers",
            Kind::Boolean => "booleans",
        };
        write!(f, "{}{kind}", if self.list { "lists of " } else { "" })
    }
}
