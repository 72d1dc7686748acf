//! JSON Lines in, JSON Lines out, in order.
//!
//! Lines are read ahead to fill batches, but only while they and their answers fit in a budget, so
//! memory grows neither with the input nor with `max_batch`.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    sync::Arc,
};

use recogem_api::{
    ItemId,
    v1::{RecommendRequest, Refusal},
};
use recogem_contract::MAX_TOP_K;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::value::RawValue;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::{JoinHandle, spawn_blocking},
};

use crate::{error::Error, json, limits::MAX_BODY, memory, runtime::Runtime};

/// The bytes that lines may take from when they are read until their answers are written.
pub const BUDGET: usize = 64 << 20;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Totals {
    pub answered: u64,
    pub refused: u64,
}

/// An output line, which is an error if it stands in for a request that was refused.
type Line = Result<Vec<u8>, Vec<u8>>;

/// Writes a line for each line of `input` that is not blank: its response, or why it has none.
/// Output is flushed whenever nothing more is ready, so a caller may wait for each answer.
pub async fn answer(
    runtime: Runtime,
    input: impl Read + Send + 'static,
    output: impl Write + Send + 'static,
) -> io::Result<Totals> {
    start(runtime, Box::new(input), Box::new(output)).await?
}

/// Neither generic nor async, so that it is optimised with this crate, whatever its caller's level.
fn start(
    runtime: Runtime,
    input: Box<dyn Read + Send>,
    mut output: Box<dyn Write + Send>,
) -> JoinHandle<io::Result<Totals>> {
    let (started, mut in_order) =
        mpsc::channel::<(JoinHandle<Line>, OwnedSemaphorePermit)>(2 * runtime.window());
    let (tasks, budget) = (Handle::current(), Arc::new(Semaphore::new(BUDGET)));
    let mut estimate = Estimate::new(&runtime);
    // Not one of tokio's threads: those are waited for at exit, and input may never end.
    let reader = std::thread::spawn(move || {
        for line in read(BufReader::with_capacity(1 << 16, input)) {
            let (number, line) =
                line.map_err(|why| io::Error::other(format!("cannot read the requests: {why}")))?;
            // A line that is larger than the whole budget runs alone.
            let bytes = estimate.bytes(&line).min(BUDGET) as u32;
            let reserved = futures::executor::block_on(budget.clone().acquire_many_owned(bytes));
            let task = tasks.spawn(respond(runtime.clone(), number, line));
            if started.blocking_send((task, reserved.expect("the budget is never closed"))).is_err()
            {
                break;
            }
        }
        Ok(())
    });
    spawn_blocking(move || {
        let (mut totals, mut output) =
            (Totals::default(), io::BufWriter::with_capacity(1 << 16, &mut output));
        while let Some((task, _reserved)) = in_order.blocking_recv() {
            if !task.is_finished() {
                output.flush()?;
            }
            let line = Handle::current().block_on(task)?;
            *(if line.is_ok() { &mut totals.answered } else { &mut totals.refused }) += 1;
            output.write_all(&line.unwrap_or_else(|refusal| refusal))?;
            output.write_all(b"\n")?;
            if in_order.is_empty() {
                output.flush()?;
            }
        }
        reader.join().expect("reading lines does not panic").map(|()| totals)
    })
}

/// Estimates the memory that a line takes as a request, a query and an answer.
#[derive(Default)]
pub struct Estimate {
    /// The largest of the policy's.
    top_k: usize,
    /// The bytes of a filter's mask.
    mask: usize,
    last_filter: String,
}

impl Estimate {
    pub fn new(runtime: &Runtime) -> Self {
        let Some(epoch) = runtime.current_epoch() else { return Self::default() };
        let (flows, catalog) = (&epoch.stable().plan.contract.flows, &epoch.stable().catalog);
        let top_k = flows.iter().map(|flow| flow.top_k).max().unwrap_or(0);
        Self { top_k, mask: catalog.available() / 4, last_filter: String::new() }
    }

    pub fn bytes(&mut self, line: &[u8]) -> usize {
        /// The fields that cost more than their text shows.
        #[derive(Default, Deserialize)]
        struct Costly<'a> {
            top_k: Option<usize>,
            #[serde(borrow)]
            filter: Option<&'a RawValue>,
            candidates: Option<Vec<IgnoredAny>>,
        }
        let Costly { top_k, filter, candidates } =
            serde_json::from_slice(json::without_mark(line)).unwrap_or_default();
        let top_k = top_k.or(candidates.map(|all| all.len())).unwrap_or(self.top_k);
        let answer = top_k.min(MAX_TOP_K) * 2 * memory::ITEM;
        // Lines with the same filter share its mask.
        let new_filter = filter.map(RawValue::get).filter(|filter| *filter != self.last_filter);
        let mask = new_filter.map_or(0, |filter| {
            filter.clone_into(&mut self.last_filter);
            self.mask
        });
        line.len() + memory::of_json(line) + answer + mask
    }
}

/// The lines that are not blank, each with its number from 1. Of a line that is too long, only the
/// start is kept.
pub fn read(mut input: impl BufRead) -> impl Iterator<Item = io::Result<(u64, Vec<u8>)>> {
    let mut number = 0;
    let mut next = move || loop {
        let mut line = Vec::new();
        if input.by_ref().take(MAX_BODY as u64 + 1).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        number += 1;
        let too_long = line.pop_if(|last| *last == b'\n').is_none() && line.len() > MAX_BODY;
        if too_long {
            input.skip_until(b'\n')?;
        }
        if too_long || !json::without_mark(&line).trim_ascii().is_empty() {
            return Ok(Some((number, line)));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

pub fn parse(line: &[u8]) -> Result<RecommendRequest, Error> {
    if line.len() > MAX_BODY {
        return Err(Error::TooLarge(format!("the line is past the limit of {MAX_BODY} bytes")));
    }
    json::parse(line)
}

/// What tells the caller which request an answer or a refusal belongs to.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize)]
pub struct Key {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

impl Key {
    pub fn of(request: &RecommendRequest) -> Self {
        let user = (!request.user.is_empty()).then(|| request.user.clone());
        Self { user, id: request.id.clone() }
    }

    /// As much of it as can be read from a line that is no request.
    pub fn find(line: &[u8]) -> Self {
        #[derive(Default, Deserialize)]
        struct Fields {
            user: Option<Box<RawValue>>,
            id: Option<Box<RawValue>>,
        }
        let Fields { user, id } = json::parse(line).unwrap_or_default();
        let [user, id] =
            [user, id].map(|raw| Some(serde_json::from_str::<ItemId>(raw?.get()).ok()?.0));
        Self { user, id }
    }
}

async fn respond(runtime: Runtime, number: u64, line: Vec<u8>) -> Line {
    let request = parse(&line);
    let id = request.as_ref().map_or_else(|_| Key::find(&line).id, |request| request.id.clone());
    drop(line);
    let response = async move { runtime.recommend(request?).await };
    response.await.map(|response| json::write(&response)).map_err(|error| {
        let Refusal { error, code } = error.into();
        let mut refusal = serde_json::json!({"line": number, "error": error, "code": code});
        if let Some(id) = id {
            refusal["id"] = id.into();
        }
        json::write(&refusal)
    })
}
