//! The class behind `recogem.Engine`.

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{Arc, Once},
    time::Duration,
};

use clap::ValueEnum;
use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyList};
use recogem::{device::Choice, follow::Follower, store, telemetry};
use recogem_api::v1::{RecommendRequest, RecommendResponse};
use recogem_runtime::{Error, Runtime, Timeouts, blocking, memory::Unlimited};
use recogem_store::Reference;
use recogem_version::Version;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    errors::{invalid, refused, unable},
    requests, responses,
    session::{self, Session},
    table::{self, Table},
    weights::Weights,
};

#[pyclass(frozen, module = "recogem._native")]
pub struct Engine {
    /// `None` once it is closed. The lock is never held while Python runs.
    session: Mutex<Option<Arc<Session>>>,
    /// Held while new weights are staged, since those of one call would free those of another.
    refitting: tokio::sync::Mutex<()>,
}

#[pymethods]
impl Engine {
    /// `device` is a kind and a card's number. With `poll`, it looks the channel up again
    /// every so many seconds.
    #[new]
    fn load(
        py: Python,
        url: String,
        version: Option<&str>,
        channel: Option<&str>,
        device: (String, usize),
        public_key: Option<PathBuf>,
        poll: Option<f64>,
    ) -> PyResult<Self> {
        session::refuse_fork()?;
        static LOGS: Once = Once::new();
        LOGS.call_once(|| telemetry::start_without_traces(tracing::Level::WARN));
        let reference: Reference = store::reference(version, channel)
            .ok_or_else(|| invalid("give `version` or `channel`"))?;
        let (device, card) = (Choice::from_str(&device.0, false).map_err(invalid)?, device.1);
        let poll = poll.map(Duration::try_from_secs_f64).transpose().map_err(invalid)?;
        let open = async move {
            let store = store::Args { url, public_key }.open()?;
            let device = blocking::run(move || device.open_as_guest(card)).await?;
            let runtime = Runtime::with_timeouts(device, Timeouts::OFFLINE);
            let follower = Follower::start(runtime.clone(), store, reference).await?;
            if let Some(poll) = poll {
                tokio::spawn(follower.follow(poll));
            }
            Ok(runtime)
        };
        let session = Arc::new(Session::start(py, open)?);
        Ok(Self { session: Some(session).into(), refitting: Default::default() })
    }

    fn recommend<'py>(&self, request: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, session) = (request.py(), self.session()?);
        let request = requests::read(request)?.map_err(refused)?;
        let response = session.wait_awake(py, answer(session.runtime(), request))?;
        responses::response(py, response.map_err(refused)?)
    }

    /// This thread converts requests and answers while the engine runs the batches between them.
    fn recommend_many<'py>(&self, requests: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
        let (py, session) = (requests.py(), self.session()?);
        let (mut requests, results) = (requests.try_iter()?.fuse(), PyList::empty(py));
        let mut running = VecDeque::new();
        loop {
            let room = (2 * session.runtime().window()).saturating_sub(running.len());
            for request in requests.by_ref().take(room) {
                let (request, runtime) = (requests::read(&request?)?, session.runtime().clone());
                let task = async move { answer(&runtime, request?).await };
                running.push_back(AbortOnDropHandle::new(session.tasks().spawn(task)));
            }
            // Taking the GIL back may take long, so it is done once for all that are ready.
            let ready = async {
                let mut ready = Vec::new();
                while let Some(task) = running.pop_front_if(|t| ready.is_empty() || t.is_finished())
                {
                    ready.push(task.await);
                }
                ready
            };
            let ready = session.wait(py, ready)?;
            if ready.is_empty() {
                return Ok(results);
            }
            for result in ready {
                match result.map_err(unable)? {
                    Ok(response) => results.append(responses::response(py, response)?)?,
                    Err(error) => results.append(refused(error).into_value(py))?,
                }
            }
            py.check_signals()?;
        }
    }

    fn recommend_table(&self, table: &Bound<PyAny>) -> PyResult<Table> {
        let session = self.session()?;
        let answers = recogem_batch::answer_table(session.runtime().clone(), table::reader(table)?);
        // As a task, it goes on while this thread waits for the GIL to look for signals.
        let answers = AbortOnDropHandle::new(session.tasks().spawn(answers));
        let answers = session.wait(table.py(), answers)?.map_err(unable)?;
        let (schema, batches) = answers.map_err(invalid)?;
        Ok(Table { schema, batches })
    }

    fn look_up<'py>(&self, request: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, session) = (request.py(), self.session()?);
        let request = requests::read(request)?.map_err(refused)?;
        let found = session.wait(py, session.runtime().look_up(request, &Unlimited))?;
        responses::lookup(py, found.map_err(refused)?)
    }

    /// Serves `weights` as the version `name`, and frees the weights before them.
    fn refit(&self, py: Python, name: String, weights: Weights) -> PyResult<()> {
        let session = self.session()?;
        let (runtime, live) = (session.runtime(), live(&session));
        let refit = async {
            let _turn = self.refitting.lock().await;
            let version = blocking::run(move || weights.into_version(&live, &name)).await?;
            runtime.activate(version).await?;
            runtime.retain(&[]);
            Ok(())
        };
        session.wait(py, refit)?.map_err(|error| {
            invalid(recogem::explain(&error).replace("--ignore-tensors", "`ignore_tensors`"))
        })
    }

    /// The live version's name and digest, and the device's name.
    fn serving(&self) -> PyResult<(String, String, String)> {
        let session = self.session()?;
        let Version { name, digest, .. } = live(&session);
        Ok((name, digest.to_string(), session.runtime().device()))
    }

    /// The live version's graph, as JSON.
    fn graph(&self) -> PyResult<String> {
        let outline = live(&*self.session()?).outline().map_err(unable)?;
        serde_json::to_string(&outline.graph).map_err(unable)
    }

    fn metrics(&self, py: Python) -> PyResult<String> {
        let session = self.session()?;
        let runtime = session.runtime().clone();
        // It asks the device about its memory, which Python's threads must not do.
        session.wait(py, blocking::run(move || runtime.metrics()))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        let session = self.session.lock().take();
        session.map_or(Ok(()), |session| session.close(py))
    }
}

impl Engine {
    fn session(&self) -> PyResult<Arc<Session>> {
        session::refuse_fork()?;
        let session = self.session.lock().clone();
        let session = session.ok_or_else(session::closed)?;
        match session.runtime().failure() {
            Some(why) => Err(unable(format!("the engine has failed; restart the process: {why}"))),
            None => Ok(session),
        }
    }
}

/// Callers bound their own requests, so none is refused for a full queue.
async fn answer(runtime: &Runtime, request: RecommendRequest) -> Result<RecommendResponse, Error> {
    runtime.recommend_on(runtime.admit(request.min_epoch).await?, request, &Unlimited).await
}

fn live(session: &Session) -> Version {
    session.runtime().stable().expect("a session starts with a version")
}
