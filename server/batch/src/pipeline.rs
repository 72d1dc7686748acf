//! Keeps an engine busy with rows, and gives their answers in order.
//!
//! One thread reads rows and cuts them into *groups* of about a batch. Each group is one task, which
//! parses its rows, waits for the engine and makes their items. Several groups are in flight, so a
//! full batch always waits when the engine comes free, and threads wake once a group, not once a row.

use std::{sync::Arc, thread};

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_schema::SchemaRef;
use futures::{Stream, StreamExt, TryStreamExt, executor::block_on, future::join_all};
use recogem_runtime::{
    Error::{Engine, Fenced},
    Runtime,
    lines::{BUDGET, Estimate},
};
use tokio::{runtime::Handle, sync::Semaphore, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use crate::{Answer, Error, Result, Row, table};

/// The fewest rows of a full group.
const GROUP_ROWS: usize = 64;
const GROUPS_IN_FLIGHT: usize = 8;
/// The rows of each record batch that [`answer_table`] returns.
const TABLE_ROWS: usize = 4096;

/// The answers to `rows`, a group at a time. It reads ahead on a thread of its own, within a budget
/// of memory. An error of `rows` or of the device ends it, and dropping it withdraws its requests.
/// Call it within a Tokio runtime.
pub fn answers(
    runtime: Runtime,
    rows: impl Iterator<Item = Result<Row>> + Send + 'static,
) -> impl Stream<Item = Result<Vec<Answer>>> + Send + 'static {
    start(runtime, Box::new(rows))
}

/// Not generic, so that it is optimised with this crate, whatever its caller's level.
fn start(
    runtime: Runtime,
    mut rows: Box<dyn Iterator<Item = Result<Row>> + Send>,
) -> impl Stream<Item = Result<Vec<Answer>>> + Send + 'static {
    let (started, in_order) = mpsc::channel(GROUPS_IN_FLIGHT);
    let (tasks, budget) = (Handle::current(), Arc::new(Semaphore::new(BUDGET)));
    let reader = thread::spawn(move || {
        let (mut estimate, most) = (Estimate::new(&runtime), GROUP_ROWS.max(runtime.window() / 2));
        loop {
            let (mut group, mut bytes) = (Vec::new(), 0);
            while group.len() < most
                && bytes < BUDGET / GROUPS_IN_FLIGHT
                && let Some(row) = rows.next().transpose()?
            {
                bytes += estimate.bytes(&row.json);
                group.push(row);
            }
            if group.is_empty() {
                return Ok(());
            }
            // A row that is larger than the whole budget runs alone.
            let reserved = block_on(budget.clone().acquire_many_owned(bytes.min(BUDGET) as u32));
            let task = AbortOnDropHandle::new(tasks.spawn(answer_group(runtime.clone(), group)));
            if started.blocking_send((task, reserved)).is_err() {
                return Ok(());
            }
        }
    });
    let groups = ReceiverStream::new(in_order).then(|(task, reserved)| async move {
        let _reserved = reserved;
        task.await.map_err(Error::of)?
    });
    // The channel closes only as the reader ends, so this does not wait.
    let end = futures::stream::once(async move {
        reader.join().unwrap_or_else(|_| Err(Error::of("the input is damaged")))
    });
    groups.chain(end.filter_map(|end| std::future::ready(end.err().map(Err))))
}

async fn answer_group(runtime: Runtime, rows: Vec<Row>) -> Result<Vec<Answer>> {
    let answers = join_all(rows.into_iter().map(|row| row.answer(&runtime))).await;
    // These are not the rows' fault, so they must not be kept as the rows' answers.
    let failed = answers.iter().find_map(|answer| match &answer.result {
        Err(error @ (Engine(_) | Fenced)) => Some(runtime.failure().unwrap_or(error.to_string())),
        _ => None,
    });
    failed.map_or(Ok(answers), |why| Err(Error(format!("the engine failed: {why}"))))
}

/// A table with a row for each of `input`'s, in order. A bad row has an `error` and a `code`.
pub async fn answer_table(
    runtime: Runtime,
    input: impl RecordBatchReader + Send + 'static,
) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    table::check(&input.schema(), &[])?;
    let layout = table::Layout::of([&*input.schema()]);
    let mut groups = std::pin::pin!(answers(runtime, table::rows(input)));
    let (mut batches, mut waiting) = (Vec::new(), Vec::new());
    while let Some(group) = groups.try_next().await? {
        waiting.extend(group);
        if waiting.len() >= TABLE_ROWS {
            batches.push(layout.batch(&std::mem::take(&mut waiting)));
        }
    }
    batches.extend((!waiting.is_empty()).then(|| layout.batch(&waiting)));
    Ok((layout.schema(), batches))
}
