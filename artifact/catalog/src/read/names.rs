//! The names of a table's columns: which of them mean something, and which the user has mapped to
//! others.

use std::collections::BTreeMap;

use crate::{
    ReadOptions,
    column::{Format, Wanted, key},
};

/// Most names that are remembered, and most that a message lists.
const REMEMBERED: usize = 1024;
const LISTED: usize = 40;

/// What a column holds, if it is more than values to filter on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// Of several such columns, the one with the lowest number holds the IDs.
    Id(usize),
    Sid,
    Code(usize),
    Available,
}

impl Role {
    pub fn named(name: &str) -> Option<Self> {
        let name = key(name);
        let id = ["itemid", "pid", "iid", "itemids"].iter().position(|id| *id == name);
        id.map(Self::Id).or_else(|| match &*name {
            "sid" => Some(Self::Sid),
            "available" => Some(Self::Available),
            other => other.strip_prefix("sid")?.parse().ok().map(Self::Code),
        })
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Names {
    /// From the [`key`] of a name in the file to the name that it is read under.
    pub renamed: BTreeMap<String, String>,
    /// Whether `renamed` comes from the version built on, so that a file need not use it.
    inherited: bool,
    /// The names in the file, as they came.
    pub found: Vec<String>,
}

impl Names {
    pub fn new(options: &ReadOptions) -> Result<Self, String> {
        let Some(pairs) = &options.rename else {
            let renamed = options.base.as_ref().map(|base| base.renamed.clone());
            return Ok(Self {
                renamed: renamed.unwrap_or_default(),
                inherited: true,
                found: Vec::new(),
            });
        };
        let mut renamed = BTreeMap::new();
        for pair in pairs.iter().filter(|pair| !pair.is_empty()) {
            let halves = pair.rsplit_once('=').filter(|(_, new)| !key(new).is_empty());
            let (old, new) = halves.ok_or_else(|| {
                format!("--rename takes OLD=NEW, such as asin=item_id, not {pair:?}")
            })?;
            if renamed.insert(key(old), new.trim().into()).is_some() {
                return Err(format!("--rename names `{old}` twice"));
            }
        }
        Ok(Self { renamed, ..Self::default() })
    }

    /// The name that a column of the file is read under.
    pub fn of<'a>(&'a self, name: &'a str) -> &'a str {
        self.renamed.get(&key(name)).map_or(name, |new| new)
    }

    pub(super) fn role(&self, name: &str) -> Option<Role> {
        Role::named(self.of(name))
    }

    pub fn note(&mut self, name: &str) {
        let matters = self.found.len() < REMEMBERED || self.renamed.contains_key(&key(name));
        if matters && !self.found.iter().any(|found| found == name) {
            self.found.push(name.into());
        }
    }

    /// Checks that the file had each column that it was to rename.
    pub fn check_renamed(&self) -> Result<(), String> {
        let has_available = self.found.iter().any(|name| self.role(name) == Some(Role::Available));
        for (old, new) in &self.renamed {
            // Without `available`, the items that it kept from users would come back.
            let needed =
                !self.inherited || Role::named(new) == Some(Role::Available) && !has_available;
            if needed && !self.found.iter().any(|name| key(name) == *old) {
                return Err(format!(
                    "there is no column `{old}` to rename to `{new}`; {}",
                    has(&self.found)
                ));
            }
        }
        Ok(())
    }
}

/// Checks that none of the `absent` columns is required. The file has those `found`.
pub(super) fn check_absent<'a>(
    mut absent: impl Iterator<Item = &'a Wanted>,
    found: &[impl AsRef<str>],
) -> Result<(), String> {
    let Some((name, why)) = absent.find_map(|wanted| Some((&wanted.name, wanted.required?))) else {
        return Ok(());
    };
    if Role::named(name).is_some() && found.iter().any(|found| key(found.as_ref()) == key(name)) {
        return Err(format!(
            "`{name}` is part of the item itself, and no filter or boost can use it"
        ));
    }
    let kinds = name
        .contains(':')
        .then(|| format!(". A name may be followed by one of {}", Format::words()));
    Err(format!("there is no column `{name}` {why}; {}{}", has(found), kinds.unwrap_or_default()))
}

/// Such as "the file has `a`, `b`".
pub(super) fn has(names: &[impl AsRef<str>]) -> String {
    let quoted = |name: &str| format!("`{:.64}`", name.trim().escape_debug().to_string());
    let listed: Vec<_> = names.iter().take(LISTED).map(|name| quoted(name.as_ref())).collect();
    match names.len() - listed.len() {
        _ if names.is_empty() => "the file has only IDs and SIDs".into(),
        0 => format!("the file has {}", listed.join(", ")),
        more => format!("the file has {} and {more} more", listed.join(", ")),
    }
}
