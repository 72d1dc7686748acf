//! Where a job's answers go.
//!
//! ```text
//! _job.parquet                            the plan; `_job.json` among JSON Lines
//! part-00003-of-00100.parquet
//! _part-00003-of-00100.parquet.7-errors   empty, and there if rows of that part were refused
//! _SUCCESS                                empty, and there once every part is
//! ```
//!
//! That is the output if it is a folder. If it is the file `NAME`, that is in `NAME.parts` until the
//! parts are joined, and `_SUCCESS` says that `NAME` is this job's, in case the run is killed while it
//! removes them. Nothing is ever replaced, and only files with these names are removed.

mod format;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read, Write},
    path::Path,
};

use recogem_runtime::blocking;
use recogem_store::files::{Entry, Place, Reader, unfinished};

pub(crate) use self::format::{Format, Joined};
use crate::{
    Error, Input, Model, Result,
    plan::{Plan, Shard},
    table::Layout,
};

const SUCCESS: &str = "_SUCCESS";
/// The most bytes of a saved plan.
const MAX_PLAN: u64 = 1 << 20;

#[derive(Clone)]
pub struct Output {
    /// The folder of parts.
    pub(crate) folder: Place,
    /// The file that they are joined into, if the output is one.
    pub(crate) file: Option<Place>,
    pub(crate) format: Format,
    pub(crate) layout: Layout,
    /// The plan of the job that an earlier run began here.
    pub(crate) begun: Option<Plan>,
    /// Whether that run made the file, and left only its parts to remove.
    pub(crate) joined: bool,
}

impl Output {
    /// A name with an extension is a file, and any other, or one that ends in `/`, a folder. The
    /// format is the extension's, or else the input's. Nothing is written yet.
    pub async fn open(url: &str, input: &Input) -> Result<Self> {
        let extension = Path::new(url).extension().map(|extension| extension.to_string_lossy());
        let is_file = extension.is_some() && !url.ends_with('/');
        let format = match extension.and_then(|extension| Format::named(&extension)) {
            Some(format) => format,
            None if is_file => {
                return Err(Error::at(url)(
                    "a file's name must end in .parquet or .jsonl, and such a folder's in /",
                ));
            }
            None if input.is_parquet() => Format::Parquet,
            None => Format::Lines,
        };
        let open = |url: &str| Place::open(url).map_err(Error::of);
        let (folder, file) = match is_file {
            true => (open(&format!("{url}.parts"))?, Some(open(url)?)),
            false => (open(url)?, None),
        };
        if folder.is_within(&input.place) {
            return Err(Error::at(url)("it would become part of the input; put it elsewhere"));
        }
        let layout = input.layout();
        let mut output = Self { folder, file, format, layout, begun: None, joined: false };
        blocking::run(move || {
            if let Some(file) = &output.file
                && file.entry().map_err(Error::at(file))?.is_some()
            {
                output.begun = output.saved_plan().map_err(Error::at(&output.folder))?;
                output.joined =
                    output.begun.is_some() && matches!(output.read(SUCCESS), Ok(Some(_)));
                return if output.joined { Ok(output) } else { Err(taken(file)) };
            }
            output.begun = output.look().map_err(Error::at(&output.folder))?;
            Ok(output)
        })
        .await
    }

    /// The version that began the job here, if an earlier run did.
    pub fn begun_with(&self) -> Option<&Model> {
        self.begun.as_ref().map(|plan| &plan.model)
    }

    fn plan_name(&self) -> &'static str {
        if self.format == Format::Parquet { "_job.parquet" } else { "_job.json" }
    }

    /// The saved plan. A folder that has none must be empty.
    fn look(&self) -> io::Result<Option<Plan>> {
        // Listed first, since another shard saves the plan before it writes anything else.
        let mut names = self.folder.list()?.into_iter().map(|(name, _)| name);
        let other = names.find(|name| !name.starts_with('.') && name != "lost+found");
        match (self.saved_plan()?, other) {
            (None, Some(name)) => Err(io::Error::other(format!(
                "it holds {name:?}, which is not this job's; name a new or empty folder"
            ))),
            (plan, _) => Ok(plan),
        }
    }

    fn saved_plan(&self) -> io::Result<Option<Plan>> {
        let Some(file) = self.read(self.plan_name())? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.take(MAX_PLAN).read_to_end(&mut bytes)?;
        let plan = self.format.read_note(bytes.into()).and_then(|n| serde_json::from_str(&n).ok());
        let plan = plan.filter(|plan: &Plan| plan.part_rows > 0);
        let why = format!("its {} is damaged, or is not a job's", self.plan_name());
        plan.map(Some).ok_or(io::Error::other(why))
    }

    pub(crate) fn read(&self, name: &str) -> io::Result<Option<Reader>> {
        let place = self.folder.join(name)?;
        let Some(Entry::File(stat)) = place.entry()? else { return Ok(None) };
        place.read(&stat).map(Some)
    }

    fn create(&self, name: &str, bytes: &[u8]) -> io::Result<bool> {
        let mut file = self.folder.join(name)?.write(&self.folder)?;
        file.write_all(bytes).and_then(|()| file.commit())
    }

    /// Saves `plan`, unless another run has saved one. Returns the one that holds.
    pub(crate) fn claim(&self, plan: &Plan) -> io::Result<Plan> {
        if let Some(saved) = self.look()? {
            return Ok(saved);
        }
        self.folder.make_folder()?;
        let note = self.format.write_note(self.layout, serde_json::to_string(plan)? + "\n")?;
        self.create(self.plan_name(), &note)?;
        self.saved_plan()?.ok_or(io::ErrorKind::NotFound.into())
    }

    pub(crate) fn part_name(&self, plan: &Plan, part: u64) -> String {
        format!("part-{part:05}-of-{:05}.{}", plan.parts(), self.format.extension())
    }

    fn part_number(&self, plan: &Plan, name: &str) -> Option<u64> {
        let part = name.strip_prefix("part-")?.split_once('-')?.0.parse().ok()?;
        (part < plan.parts() && name == self.part_name(plan, part)).then_some(part)
    }

    /// Call it before the part appears, so that a later run knows of every part's errors.
    pub(crate) fn note_errors(&self, plan: &Plan, part: u64, count: u64) -> io::Result<()> {
        self.create(&format!("_{}.{count}-errors", self.part_name(plan, part)), &[]).map(drop)
    }

    /// The part that such a note is about, and its count.
    fn errors_noted(&self, plan: &Plan, name: &str) -> Option<(u64, u64)> {
        let (part, count) = name.strip_prefix('_')?.strip_suffix("-errors")?.rsplit_once('.')?;
        self.part_number(plan, part).zip(count.parse().ok())
    }

    fn names(&self) -> io::Result<BTreeSet<String>> {
        Ok(self.folder.list()?.into_iter().map(|(name, _)| name).collect())
    }

    /// The parts that are done, each with its number of errors.
    pub(crate) fn done(&self, plan: &Plan) -> io::Result<BTreeMap<u64, u64>> {
        let names = self.names()?;
        let errors: BTreeMap<_, _> =
            names.iter().flat_map(|n| self.errors_noted(plan, n)).collect();
        let parts: Vec<_> = match self.joined {
            true => plan.parts_of(plan.holds).collect(),
            false => names.iter().filter_map(|name| self.part_number(plan, name)).collect(),
        };
        Ok(parts.into_iter().map(|part| (part, errors.get(&part).copied().unwrap_or(0))).collect())
    }

    /// Removes the hidden files that killed runs of `shard` left, and `_SUCCESS` if it is untrue.
    pub(crate) fn tidy(&self, plan: &Plan, shard: Shard) -> io::Result<()> {
        let names = self.names()?;
        let is_ours = |name: &str| {
            let part = self.part_number(plan, name).or(self.errors_noted(plan, name).map(|n| n.0));
            self.file.is_some() || part.is_some_and(|part| plan.parts_of(shard).contains(&part))
        };
        for name in names.iter().filter(|name| unfinished(name).is_some_and(is_ours)) {
            self.folder.join(name)?.remove()?;
        }
        if names.contains(SUCCESS) && (self.file.is_some() || !self.is_complete(plan)?) {
            self.folder.join(SUCCESS)?.remove()?;
        }
        Ok(())
    }

    fn is_complete(&self, plan: &Plan) -> io::Result<bool> {
        Ok(self.done(plan)?.len() as u64 == plan.parts())
    }

    /// Marks a folder that has every part, or removes the parts of a file that has been joined.
    pub(crate) fn finish(&self, plan: &Plan) -> io::Result<()> {
        if self.file.is_some() || self.is_complete(plan)? {
            self.create(SUCCESS, &[])?;
        }
        if self.file.is_none() {
            return Ok(());
        }
        let names = self.names()?;
        let names = || names.iter().map(String::as_str);
        let parts = names().filter(|name| self.part_number(plan, name).is_some());
        let notes = names().filter(|name| self.errors_noted(plan, name).is_some());
        for name in parts.chain(notes).chain([SUCCESS, self.plan_name()]) {
            self.folder.join(name)?.remove()?;
        }
        self.folder.remove_if_empty();
        Ok(())
    }
}

pub(crate) fn taken(file: &Place) -> Error {
    Error::at(file)("it exists already; name another output, or delete this one")
}
