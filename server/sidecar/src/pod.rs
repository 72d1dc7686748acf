//! The state that the sidecar's tasks share. What must survive its restart is saved in files.

use std::{
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use opentelemetry::{Context, trace::TraceContextExt};
use parking_lot::Mutex;
use prost::Message;
use recogem_api::{
    control::{Directive, Report, runtime_client::RuntimeClient},
    trace,
};
use serde_json::json;
use tokio::sync::watch;
use tonic::{Request, Status, service::interceptor::InterceptedService, transport::Channel};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::{
    credentials::CurrentStore,
    snapshot::{Snapshot, supersede},
};

const DIRECTIVE: &str = "directive.json";
const FAULTS: &str = "faults.pb";
const UNFINISHED: &str = "unfinished.json";
/// How long a version that the last sidecar died on waits once the operator is back. Kubernetes can take
/// seconds to say why a container ended, and the operator rejects the version only then.
pub(crate) const QUARANTINE: Duration = Duration::from_secs(10);

/// A connection to the pod's server.
pub(crate) type Client = RuntimeClient<InterceptedService<Channel, Propagate>>;
pub(crate) type Propagate = fn(Request<()>) -> Result<Request<()>, Status>;

#[derive(Clone)]
pub struct Config {
    pub store: CurrentStore,
    /// The folder that versions are pulled into, and that the server reads.
    pub volume: PathBuf,
    /// The most bytes that the volume may hold.
    pub volume_limit: Option<u64>,
    /// The server's control socket. The directive is kept beside it.
    pub socket: PathBuf,
    /// A folder with `ca.crt`, `tls.crt` and `tls.key`, which are read anew for each connection.
    pub tls: PathBuf,
}

pub(crate) struct Pod {
    pub config: Config,
    pub now: watch::Sender<Snapshot>,
    /// The trace that the directive came in.
    cause: Mutex<Context>,
}

/// Adds a file's path to an error.
fn naming(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

impl Pod {
    pub fn open(config: Config) -> io::Result<Self> {
        fs::create_dir_all(&config.volume).map_err(naming(&config.volume))?;
        let volume = config.volume.canonicalize()?;
        if config.store.get().is_ok_and(|store| store.folder() == Some(&volume)) {
            return Err(io::Error::other("the volume is pruned, so it cannot be the store itself"));
        }
        let pod = Self { config, now: watch::Sender::default(), cause: Mutex::default() };
        // Only a crash of the node can tear a file. The pod then waits, like a new one.
        let directive = serde_json::from_slice(&pod.read(DIRECTIVE)?).unwrap_or_default();
        let report = Report::decode(&pod.read(FAULTS)?[..]).unwrap_or_default();
        let report = Report { pairs: true, ..report };
        let quarantined = serde_json::from_slice(&pod.read(UNFINISHED)?).unwrap_or_default();
        pod.now.send_replace(Snapshot {
            directive,
            report,
            resumed: true,
            quarantined,
            ..Snapshot::default()
        });
        Ok(pod)
    }

    /// Notes in a file that a version is being staged, until the result is dropped.
    pub fn begin_staging<'a>(&'a self, listed: &'a str) -> impl Drop + 'a {
        struct Staging<'a>(&'a Pod, &'a str);
        impl Drop for Staging<'_> {
            fn drop(&mut self) {
                self.0.edit(|now| now.staging.remove(self.1));
            }
        }
        self.edit(|now| now.staging.insert(listed.into()));
        Staging(self, listed)
    }

    /// Lets the quarantined versions be staged, once the operator has had time to drop them.
    pub async fn end_quarantine(&self, after: Duration) -> Infallible {
        drop(self.now.subscribe().wait_for(|now| !now.resumed).await);
        tokio::time::sleep(after).await;
        self.edit(|now| now.quarantined.clear());
        std::future::pending().await
    }

    /// A state file's path. It is beside the socket and not on the versions' volume, so that a pull
    /// which fills that volume cannot stop the directive that drops it from being saved.
    fn file(&self, name: &str) -> PathBuf {
        self.config.socket.with_file_name(name)
    }

    /// A file that is not there is empty.
    fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        match fs::read(self.file(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            read => read.map_err(naming(&self.file(name))),
        }
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let partial = self.file(name).with_extension("partial");
        let written =
            fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, self.file(name)));
        written.map_err(naming(&self.file(name)))
    }

    /// Saves a directive and puts it in force, unless it is older than the current one.
    pub fn obey(&self, incoming: Directive) -> io::Result<()> {
        self.edit(|now| {
            let Some(next) = supersede(&now.directive, incoming) else { return Ok(()) };
            // A change of only the hold or the sequence is not saved. After a restart a stale hold
            // times out, and the leader sends only its newest directive.
            let Directive { hold_millis, sequence, .. } = next;
            if next != (Directive { hold_millis, sequence, ..now.directive.clone() }) {
                self.write(DIRECTIVE, &serde_json::to_vec(&next)?)?;
            }
            (now.directive, now.resumed) = (next, false);
            // Only the call's identity: holding its span would keep that from ending.
            let call = Span::current().context().span().span_context().clone();
            *self.cause.lock() = Context::new().with_remote_span_context(call);
            Ok(())
        })
    }

    /// A span for work that the directive has caused, if it came in a trace.
    pub fn span(&self, name: &str) -> Span {
        let cause = self.cause.lock().clone();
        if !cause.span().span_context().is_valid() {
            return Span::none();
        }
        let span =
            tracing::debug_span!(target: trace::TARGET, parent: None, "work", otel.name = name);
        let _ = span.set_parent(cause);
        span
    }

    /// Changes the snapshot, drops what the directive no longer names from the report, saves what
    /// must survive a restart, and wakes the watchers.
    pub fn edit<T>(&self, edit: impl FnOnce(&mut Snapshot) -> T) -> T {
        let mut result = None;
        self.now.send_if_modified(|now| {
            let before = now.clone();
            result = Some(edit(now));
            let Snapshot { directive, report, .. } = now;
            let listed = |d: &String| directive.stage.contains(d) || directive.keep.contains(d);
            report.versions.retain(|digest, _| listed(digest));
            let shadow = directive.shadow.as_ref().map(|shadow| &shadow.digest);
            report.shadows.retain(|digest, _| Some(digest) == shadow);
            if report.window != directive.window {
                (report.window, report.counts) = (directive.window, None);
            }
            if now.faults() != before.faults()
                && let Err(error) = self.write(FAULTS, &now.faults().encode_to_vec())
            {
                tracing::warn!(%error, "cannot save the rejections");
            }
            if now.unfinished() != before.unfinished()
                && let Err(error) =
                    self.write(UNFINISHED, &json!(now.unfinished()).to_string().into_bytes())
            {
                tracing::warn!(%error, "cannot save what is being staged");
            }
            *now != before
        });
        result.expect("the closure has run")
    }
}

#[cfg(test)]
mod tests {
    use recogem_api::control::{Route, Staging, staging::State};
    use recogem_damage::damaged;

    use super::*;

    fn config_in(folder: &Path) -> Config {
        let [store, volume, socket, tls] =
            ["store", "volume", "socket", "tls"].map(|name| folder.join(name));
        fs::create_dir(&store).unwrap();
        let store = recogem_store::Store::open(store.to_str().unwrap()).unwrap().into();
        Config { store, volume, volume_limit: None, socket, tls }
    }

    #[test]
    fn a_sidecar_with_a_damaged_state_file_starts_and_obeys_the_newest_operator() {
        let folder = tempfile::tempdir().unwrap();
        let config = config_in(folder.path());
        let route = Some(Route { stable: "a".into(), ..Route::default() });
        let stage = vec!["a".to_owned(), "b".to_owned()];
        let saved = Directive { term: 2, epoch: 3, route, stage, ..Directive::default() };
        let first = Pod::open(config.clone()).unwrap();
        first.obey(saved.clone()).unwrap();
        let rejected = Staging { state: Some(State::Rejected(Default::default())), crashed: true };
        first.edit(|now| now.report.versions.insert("b".into(), rejected));
        std::mem::forget(first.begin_staging("a"));

        let words = ["", "0", "-1", "99999999999999999999", "null", "\"", "[", "\x7f"];
        let newest = Directive { term: 1 << 40, epoch: 1 << 40, ..saved };
        let files = [DIRECTIVE, FAULTS, UNFINISHED].map(|name| (name, first.read(name).unwrap()));
        for (name, whole) in &files {
            assert!(!whole.is_empty(), "{name}");
            for bytes in damaged(whole, &words, 1).take(300) {
                files.iter().for_each(|(name, whole)| first.write(name, whole).unwrap());
                first.write(name, &bytes).unwrap();
                let pod = Pod::open(config.clone()).unwrap();
                pod.obey(newest.clone()).unwrap();
                assert_eq!(pod.now.borrow().directive, newest, "{}", bytes.escape_ascii());
            }
        }
    }

    #[tokio::test]
    async fn a_candidate_that_the_last_sidecar_died_on_waits_even_if_the_operator_asks() {
        let folder = tempfile::tempdir().unwrap();
        let config = config_in(folder.path());
        let candidates = vec!["fatal".to_owned(), "finished".to_owned()];
        let directive = Directive { stage: candidates.clone(), candidates, ..Directive::default() };
        let first = Pod::open(config.clone()).unwrap();
        drop(first.begin_staging("finished"));
        std::mem::forget(first.begin_staging("fatal"));

        let second = Pod::open(config).unwrap();
        second.obey(directive).unwrap();
        let wanted = || Vec::from_iter(second.now.borrow().wanted().cloned());
        assert_eq!(wanted(), ["finished"]);
        let mut changes = second.now.subscribe();
        tokio::select! {
            never = second.end_quarantine(Duration::ZERO) => match never {},
            _ = changes.changed() => {}
        }
        assert_eq!(wanted(), ["fatal", "finished"]);
    }
}
