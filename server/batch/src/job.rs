//! One run of a job: it answers those of a shard's parts that no earlier run has finished.

use std::{collections::BTreeMap, io, mem, ops::Range, pin::pin, sync::Arc};

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use recogem_runtime::{Runtime, blocking};
use recogem_store::files::Place;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, mpsc},
    task::{JoinHandle, spawn_blocking},
};

use crate::{
    Answer, Error, Input, MAX_PARTS, Model, Output, Result, Shard, answers,
    chunks::Chunks,
    output::{Joined, taken},
    plan::Plan,
};

/// The memory of a piece's answers. A piece is a row group in Parquet.
const PIECE_BYTES: usize = 8 << 20;
/// How far the engine may be ahead of the files: in pieces of one part, and in parts.
const PIECES_AHEAD: usize = 4;
const PARTS_AHEAD: usize = 4;

pub struct Job {
    input: Input,
    output: Output,
    plan: Plan,
    shard: Shard,
    /// The shard's parts that earlier runs finished, each with its number of errors.
    done: BTreeMap<u64, u64>,
}

/// The counts of one shard's rows.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Totals {
    pub rows: u64,
    /// The rows that earlier runs answered.
    pub resumed: u64,
    /// The rows that got an error, in any run.
    pub refused: u64,
    /// One of this run's errors, with its file and row.
    pub example: Option<String>,
}

type Pieces = mpsc::Sender<JoinHandle<io::Result<Piece>>>;

struct Piece {
    file: Bytes,
    rows: u64,
    errors: u64,
}

impl Job {
    /// Refuses an output that another job began. Nothing is written yet.
    pub async fn new(
        input: Input,
        output: Output,
        model: Model,
        shard: Shard,
        part_rows: Option<u64>,
    ) -> Result<Self> {
        let (rows, begun) = (input.count(), output.begun.as_ref());
        let part_rows =
            part_rows.or(begun.map(|plan| plan.part_rows)).unwrap_or(Plan::usual_part_rows(rows));
        let holds = if output.file.is_some() { shard } else { Shard::WHOLE };
        let plan = Plan { model, input: input.fingerprint(), rows, part_rows, holds };
        if plan.parts() > MAX_PARTS {
            return Err(Error(format!(
                "{} parts are past the limit of {MAX_PARTS}; give each at least {} rows",
                plan.parts(),
                rows.div_ceil(MAX_PARTS)
            )));
        }
        let mut done = BTreeMap::new();
        if let Some(begun) = begun {
            plan.check_continues(begun).map_err(Error::at(&output.folder))?;
            let (ours, its_plan) = (output.clone(), plan.clone());
            done = blocking::run(move || ours.done(&its_plan))
                .await
                .map_err(Error::at(&output.folder))?;
            done.retain(|part, _| plan.parts_of(shard).contains(part));
        }
        Ok(Self { input, output, plan, shard, done })
    }

    /// What earlier runs have done.
    pub fn totals(&self) -> Totals {
        let count = |part| self.plan.rows_of(part).count() as u64;
        Totals {
            rows: self.plan.parts_of(self.shard).map(count).sum(),
            resumed: self.done.keys().copied().map(count).sum(),
            refused: self.done.values().sum(),
            example: None,
        }
    }

    /// The rows that are left, in as few ranges as can be.
    fn left(&self) -> Vec<Range<u64>> {
        let parts = self.plan.parts_of(self.shard).filter(|part| !self.done.contains_key(part));
        let parts: Vec<_> = parts.map(|part| self.plan.rows_of(part)).collect();
        let runs = parts.chunk_by(|a, b| a.end == b.start);
        runs.map(|run| run[0].start..run[run.len() - 1].end).collect()
    }

    /// `runtime` must serve the job's model. `progress` is told how many rows this run has answered.
    pub async fn run(self, runtime: Runtime, progress: impl Fn(u64)) -> Result<Totals> {
        let job = Arc::new(self);
        let ours = job.clone();
        if job.output.joined {
            let finished = blocking::run(move || ours.output.finish(&ours.plan)).await;
            return finished.map(|()| job.totals()).map_err(Error::at(&job.output.folder));
        }
        blocking::run(move || ours.begin().map_err(Error::at(&ours.output.folder))).await?;

        let mut answered = 0;
        let groups = answers(runtime, job.input.rows(job.left())).inspect_ok(|group| {
            answered += group.len() as u64;
            progress(answered);
        });
        let rows = groups.map_ok(|group| stream::iter(group.into_iter().map(Ok))).try_flatten();
        let (started, parts) = mpsc::unbounded_channel();
        let ours = job.clone();
        let collector = spawn_blocking(move || ours.collect(parts));
        let totals = job.cut(rows, started).await;
        // If the answers fail, the parts before that are still written.
        let collected = collector.await.map_err(Error::of)?;
        let totals = totals?;
        collected.map(|()| totals)
    }

    fn begin(&self) -> io::Result<()> {
        let saved = self.output.claim(&self.plan)?;
        self.plan.check_continues(&saved).map_err(io::Error::other)?;
        self.output.tidy(&self.plan, self.shard)
    }

    /// Cuts answers into pieces and parts, and starts a writer for each part. It stops early if a
    /// writer fails, whose error [`Job::collect`] then has.
    async fn cut(
        self: &Arc<Self>,
        answers: impl Stream<Item = Result<Answer>>,
        started: mpsc::UnboundedSender<JoinHandle<io::Result<()>>>,
    ) -> Result<Totals> {
        let (mut answers, mut totals) = (pin!(answers), self.totals());
        let writers = Arc::new(Semaphore::new(PARTS_AHEAD));
        for part in self.plan.parts_of(self.shard).filter(|part| !self.done.contains_key(part)) {
            let (pieces, received) = mpsc::channel(PIECES_AHEAD);
            let (job, turn) = (self.clone(), writers.clone().acquire_owned().await);
            let writer = spawn_blocking(move || {
                let _turn = turn;
                job.write_part(part, received)
            });
            if started.send(writer).is_err() {
                break;
            }
            let (rows, mut piece, mut bytes) = (self.plan.rows_of(part), Vec::new(), 0);
            for row in rows.clone() {
                let answer = answers.try_next().await?.expect("the input checks its count");
                if let Err(why) = &answer.result {
                    totals.refused += 1;
                    totals
                        .example
                        .get_or_insert_with(|| format!("{}: {why}", self.input.locate(row)));
                }
                bytes += answer.bytes();
                piece.push(answer);
                if bytes >= PIECE_BYTES || row + 1 == rows.end {
                    bytes = 0;
                    if !self.encode(mem::take(&mut piece), &pieces).await {
                        return Ok(totals);
                    }
                }
            }
        }
        Ok(totals)
    }

    /// Starts to encode a piece, and says whether its part's writer still runs.
    async fn encode(&self, answers: Vec<Answer>, pieces: &Pieces) -> bool {
        let (format, layout) = (self.output.format, self.output.layout);
        let Ok(room) = pieces.reserve().await else { return false };
        room.send(spawn_blocking(move || {
            let errors = answers.iter().filter(|answer| answer.result.is_err()).count() as u64;
            Ok(Piece { file: format.encode(layout, &answers)?, rows: answers.len() as u64, errors })
        }));
        true
    }

    fn write_part(
        &self,
        part: u64,
        mut pieces: mpsc::Receiver<JoinHandle<io::Result<Piece>>>,
    ) -> io::Result<()> {
        let Self { output, plan, .. } = self;
        let place = output.folder.join(&output.part_name(plan, part))?;
        let mut file = Joined::new(output.format, output.layout, place.write(&output.folder)?)?;
        let (mut missing, mut errors) = (plan.rows_of(part), 0);
        while !missing.is_empty() {
            let piece =
                Handle::current().block_on(pieces.blocking_recv().ok_or_else(cut_short)?)??;
            file.append(&piece.file)?;
            missing.start += piece.rows;
            errors += piece.errors;
        }
        if errors > 0 {
            output.note_errors(plan, part, errors)?;
        }
        // If the name is taken, another run of this job has written the same rows.
        file.commit().map(drop)
    }

    /// Waits for each part in turn. If the output is a file, it joins them as they come, so that
    /// little is left to do when the engine ends.
    fn collect(
        &self,
        mut started: mpsc::UnboundedReceiver<JoinHandle<io::Result<()>>>,
    ) -> Result<()> {
        let Self { output, plan, .. } = self;
        let mut collect = || -> io::Result<bool> {
            let start = |file: &Place| {
                Joined::new(output.format, output.layout, file.write(&output.folder)?)
            };
            let mut joined = output.file.as_ref().map(start).transpose()?;
            for part in plan.parts_of(self.shard) {
                if !self.done.contains_key(&part) {
                    Handle::current()
                        .block_on(started.blocking_recv().ok_or_else(cut_short)?)??;
                }
                if let Some(joined) = &mut joined {
                    let name = output.part_name(plan, part);
                    let gone = || io::Error::from(io::ErrorKind::NotFound);
                    (output.read(&name)?.ok_or_else(gone))
                        .and_then(|file| joined.append(&Chunks(file)))
                        .map_err(|why| io::Error::other(format!("joining {name}: {why}")))?;
                }
            }
            joined.map_or(Ok(true), Joined::commit)
        };
        match (collect().map_err(Error::at(&output.folder))?, &output.file) {
            (false, Some(file)) => Err(taken(file)),
            _ => output.finish(plan).map_err(Error::at(&output.folder)),
        }
    }
}

fn cut_short() -> io::Error {
    io::Error::other("the answers ended too soon")
}
