//! Which column of a table holds what, whatever its file format.

use super::names::{self, Role};
use crate::{
    Listing,
    column::{
        cell::{self, Cell},
        key,
    },
    sid::SidParser,
};

/// Where in a row each column is.
#[derive(Debug, Clone)]
pub(super) struct Layout {
    id: usize,
    sid: Sid,
    available: Option<usize>,
    /// The further columns that are read, each with its number in the listing.
    further: Vec<(usize, usize)>,
    /// How many cells a row has in the file. The values of `partition` follow them.
    width: usize,
    partition: Vec<String>,
    /// The SID being read, kept for its capacity.
    codes: Vec<u32>,
}

#[derive(Debug, Clone)]
enum Sid {
    Whole(usize),
    ByLevel(Vec<usize>),
}

/// Why some names are not those of a catalog's columns.
pub(super) struct Unfit {
    /// How many of the ID and the SID they lack.
    pub lacks: usize,
    pub why: String,
}

impl From<String> for Unfit {
    fn from(why: String) -> Self {
        Self { lacks: 0, why }
    }
}

impl Layout {
    /// The layout of rows with these columns. It opens the listing's columns that they fill.
    pub fn new<'a>(
        names: impl IntoIterator<Item = &'a str>,
        listing: &mut Listing,
    ) -> Result<Self, Unfit> {
        let mut written: Vec<&str> = names.into_iter().map(|name| -> &str { name }).collect();
        let (width, mut partition) = (written.len(), Vec::new());
        for (name, value) in &listing.partition {
            if written.iter().all(|other| key(other) != key(name)) {
                written.push(name);
                partition.push(value.clone());
            }
        }
        let names: Vec<_> = written.iter().map(|name| listing.names.of(name)).collect();
        let mut roles: Vec<_> = names
            .iter()
            .enumerate()
            .filter_map(|(at, name)| Some((Role::named(name)?, at)))
            .collect();
        roles.sort();
        let at = |wanted: fn(Role) -> bool| roles.iter().find(|c| wanted(c.0)).map(|c| c.1);
        let (id, whole) = (at(|role| matches!(role, Role::Id(_))), at(|role| role == Role::Sid));
        let has_sid = at(|role| matches!(role, Role::Sid | Role::Code(_))).is_some();
        let Some(id) = id.filter(|_| has_sid) else {
            return Err(lacking(&written, id.is_some(), has_sid));
        };
        if let Some(pair) = roles.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(format!("the column `{}` is there twice", names[pair[1].1]).into());
        }
        let mut levels = Vec::new();
        for &(role, at) in roles.iter().filter(|c| matches!(c.0, Role::Code(_))) {
            if role != Role::Code(levels.len()) {
                let (name, level) = (names[at], levels.len());
                let why = format!(
                    "there is a column `{name}`, but no `sid_{level}`; number the levels from 0, \
                     with --rename if need be"
                );
                return Err(why.into());
            }
            levels.push(at);
        }
        let sid = match whole {
            Some(_) if !levels.is_empty() => {
                return Err(
                    "there are both `sid` and `sid_0`; keep one, or pass --rename sid=other"
                        .to_string()
                        .into(),
                );
            }
            Some(at) => Sid::Whole(at),
            None => Sid::ByLevel(levels),
        };
        let available = at(|role| role == Role::Available);
        let mut layout =
            Self { id, sid, available, further: Vec::new(), width, partition, codes: Vec::new() };
        let further: Vec<_> =
            names.into_iter().enumerate().filter(|(at, _)| !layout.needs(*at)).collect();
        layout.further = listing.columns.open(&further)?;
        written.into_iter().for_each(|name| listing.names.note(name));
        Ok(layout)
    }

    /// [`Layout::new`] for a file whose rows all have the same columns, so that it must have the
    /// required ones even if another file of its folder has them.
    pub fn of_table(names: &[&str], listing: &mut Listing) -> Result<Self, Unfit> {
        let layout = Self::new(names.iter().copied(), listing)?;
        let all = names.iter().copied().chain(listing.partition.iter().map(|(name, _)| &**name));
        let keys: Vec<_> = all.map(|name| key(listing.names.of(name))).collect();
        let absent =
            listing.columns.choice.named.iter().filter(|wanted| !keys.contains(&key(&wanted.name)));
        names::check_absent(absent, names)?;
        Ok(layout)
    }

    /// Whether the cell at `at` is the ID, part of the SID, or `available`.
    pub fn needs(&self, at: usize) -> bool {
        self.in_sid(at) || self.id == at || self.available == Some(at)
    }

    pub fn in_sid(&self, at: usize) -> bool {
        match &self.sid {
            Sid::Whole(sid) => *sid == at,
            Sid::ByLevel(levels) => levels.contains(&at),
        }
    }

    /// The listing's column that the cell at `at` goes to.
    pub fn further(&self, at: usize) -> Option<usize> {
        self.further.iter().find(|further| further.0 == at).map(|further| further.1)
    }

    /// Whether these cells have an ID and a SID where a row has them.
    pub fn fits(&self, cells: &[&str], listing: &Listing) -> bool {
        let cell = |at: usize| cells.get(at).map_or("", |cell| cell.trim());
        let mut codes = Vec::new();
        let read = self.sid.read(&mut listing.parser.clone(), &mut codes, cell);
        read.is_ok() && !codes.is_empty() && !cell(self.id).is_empty()
    }

    /// Adds the row whose cells `cell` gives. A missing value is empty.
    pub fn push<'a>(
        &mut self,
        listing: &mut Listing,
        line: u32,
        cell: impl Fn(usize) -> Cell<'a>,
    ) -> Result<(), String> {
        let (width, partition) = (self.width, &self.partition);
        let cell =
            |at: usize| if at < width { cell(at) } else { Cell::text(&partition[at - width]) };
        let id = cell(self.id);
        let about = |why: String| format!("item {:?}: {why}", id.text);
        self.codes.clear();
        self.sid.read(&mut listing.parser, &mut self.codes, |at| cell(at).text).map_err(about)?;
        let available = self.available.map(|at| {
            let word = cell(at).text.trim();
            cell::boolean(word)
                .ok_or_else(|| format!("`available` is {word:?}; write true or false"))
        });
        let first = listing.len() as u32;
        listing.push_ids(line, id, &self.codes, available.transpose().map_err(about)?)?;
        for item in first..listing.len() as u32 {
            for &(at, column) in &self.further {
                listing.columns.push(column, item, || cell(at))?;
            }
        }
        Ok(())
    }
}

impl Sid {
    fn read<'a>(
        &self,
        parser: &mut SidParser,
        codes: &mut Vec<u32>,
        cell: impl Fn(usize) -> &'a str,
    ) -> Result<(), String> {
        let columns = match self {
            Self::Whole(at) => return parser.list(cell(*at), codes),
            Self::ByLevel(columns) => columns,
        };
        let cells = columns.iter().map(|&at| cell(at).trim()).enumerate();
        for (level, word) in cells.filter(|(_, word)| !cell::is_null(word) && !cell::is_gap(word)) {
            if level != codes.len() {
                return Err(format!("`sid_{}` is empty", codes.len()));
            }
            parser.code(word, codes)?;
        }
        Ok(())
    }
}

fn lacking(names: &[&str], has_id: bool, has_sid: bool) -> Unfit {
    let id = (!has_id).then_some(("`item_id`, `pid` or `iid`", "NAME=item_id"));
    let sid = (!has_sid).then_some(("`sid` or `sid_0`", "NAME=sid"));
    let (lacked, pairs): (Vec<_>, Vec<_>) = id.into_iter().chain(sid).unzip();
    let found = if names.is_empty() { "the row is empty".into() } else { names::has(names) };
    let why = format!(
        "no column is named {}; {found}. Say which it is with --rename {}",
        lacked.join(", and none "),
        pairs.join(",")
    );
    Unfit { lacks: lacked.len(), why }
}

impl Listing {
    /// Adds the item that a cell names. A list in square brackets names several, which share the SID.
    pub(super) fn push_ids(
        &mut self,
        line: u32,
        ids: Cell,
        sid: &[u32],
        available: Option<bool>,
    ) -> Result<(), String> {
        let push = |listing: &mut Self, text: &str| {
            let id = listing.id_parser.read(Cell { text, ..ids })?;
            listing.push(line, id, sid, available)
        };
        if self.id_parser.exact || !(ids.text.starts_with('[') && ids.text.ends_with(']')) {
            return push(self, ids.text);
        }
        let mut list = Vec::new();
        cell::list(ids.text, ',', &mut list).map_err(|_| "an ID must be text or a number")?;
        list.iter().try_for_each(|id| push(self, id))
    }
}
