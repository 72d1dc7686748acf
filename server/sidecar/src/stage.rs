//! Pulls one version and has the server stage it, making room for it if need be.

use std::{
    collections::{BTreeSet, HashMap},
    time::Instant,
};

use recogem_api::control::{
    AttachRequest, Part, Rejection, RetainRequest, ShadowRequest, StageRequest, Staging,
    staging::{Staged, State},
};
use recogem_contract::Digest;
use recogem_version::{Blob, Manifest, Pair};
use tokio::sync::Mutex;
use tonic::Status;

use crate::{
    disk,
    pod::{Client, Pod},
    snapshot::Loading,
};

/// Stages versions on one server process. Each call fails only if that server is lost.
pub(crate) struct Stager<'a> {
    pod: &'a Pod,
    client: Client,
    /// The versions that the server and the volume were last trimmed to, unless more have come.
    retained: Mutex<Option<Vec<String>>>,
    /// The server loads one new model at a time, and beside it one catalog for a model that it has.
    model_turn: Mutex<()>,
    catalog_turn: Mutex<()>,
    /// The blobs of the pulls that are under way, whose room on the volume is spoken for.
    pulling: parking_lot::Mutex<HashMap<Pair, BTreeSet<Blob>>>,
}

/// Where room is short.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Short {
    Memory,
    Disk,
}

impl<'a> Stager<'a> {
    pub fn new(pod: &'a Pod, client: Client) -> Self {
        let (retained, model_turn, catalog_turn, pulling) = Default::default();
        Self { pod, client, retained, model_turn, catalog_turn, pulling }
    }

    pub async fn stage(&self, listed: &String) -> Result<(), Status> {
        let (started, mut changes) = (Instant::now(), self.pod.now.subscribe());
        let pair: Pair = match listed.parse() {
            Ok(pair) => pair,
            Err(why) => {
                self.record(listed, State::Failed(why));
                return Ok(());
            }
        };
        self.drop_unlisted().await?;
        let _staging = self.pod.begin_staging(listed);
        let pulled = tokio::select! {
            pulled = self.pull(listed, pair) => Some(pulled),
            _ = changes.wait_for(|now| !now.directive.stage.contains(listed)) => None,
        };
        self.pulling.lock().remove(&pair);
        let state = match pulled.transpose()? {
            Some(Ok(hashed)) => self.load(listed, pair, &hashed).await?,
            Some(Err(state)) => Some(state),
            None => None,
        };
        if let Some(state) = state {
            match &state {
                State::Staged(_) => {
                    tracing::info!(digest = listed, took = ?started.elapsed(), "staged")
                }
                State::Failed(why) => tracing::warn!(digest = listed, why, "cannot stage"),
                State::Rejected(Rejection { reason, .. }) => {
                    tracing::warn!(digest = listed, why = reason, "rejected");
                }
            }
            self.record(listed, state);
        }
        // The directive may have dropped it meanwhile, before the server had it to drop.
        if !self.pod.now.borrow().directive.stage.contains(listed) {
            *self.retained.lock().await = None;
        }
        self.drop_unlisted().await
    }

    /// Downloads a version. Returns the blobs that it hashed, which the server then need not hash,
    /// or else the state to report.
    async fn pull(
        &self,
        listed: &str,
        pair: Pair,
    ) -> Result<Result<BTreeSet<Blob>, State>, Status> {
        let config = &self.pod.config;
        // A version that is whole on the volume needs no store. A retry pulls in case it is damaged.
        let whole = recogem_store::is_whole(&config.volume, pair);
        if whole && self.pod.now.borrow().state(listed).is_none() {
            return Ok(Ok(BTreeSet::new()));
        }
        let failed =
            |why: String| if whole { Ok(BTreeSet::new()) } else { Err(State::Failed(why)) };
        let store = match config.store.get() {
            Ok(store) => store,
            Err(why) => return Ok(failed(why)),
        };
        match store.blobs(pair).await {
            Ok(blobs) => drop(self.pulling.lock().insert(pair, blobs)),
            Err(error) => return Ok(failed(error.to_string())),
        }
        let fits = || {
            let blobs = self.pulling.lock().values().flatten().copied().collect();
            disk::check(&config.volume, config.volume_limit, &blobs)
        };
        if fits().is_err() {
            self.make_room(Short::Disk).await?;
            if let Err(reason) = fits() {
                let new = store.manifest(pair.model).await.ok();
                let part = self.new_part(new.as_ref().map(|(manifest, _)| manifest));
                let rejection = Rejection { part: part.into(), reason, no_room: true };
                return Ok(Err(State::Rejected(rejection)));
            }
        }
        Ok(store.pull(pair, &config.volume).await.or_else(|e| failed(e.to_string())))
    }

    /// `None` if the directive dropped the version before its turn came.
    async fn load(
        &self,
        listed: &String,
        pair: Pair,
        hashed: &BTreeSet<Blob>,
    ) -> Result<Option<State>, Status> {
        let manifest = self.manifest(pair.model);
        let part = self.new_part(manifest.as_ref());
        let (turn, loading) = match part {
            Part::Catalog => (&self.catalog_turn, Loading::Catalog),
            _ => (&self.model_turn, Loading::Model),
        };
        let _turn = turn.lock().await;
        if !self.pod.now.borrow().directive.stage.contains(listed) {
            return Ok(None);
        }
        self.pod.edit(|now| now.loading.insert(loading, listed.clone()));
        let mut state = self.ask(listed, hashed).await?;
        if matches!(state, State::Failed(_) | State::Rejected(Rejection { no_room: true, .. })) {
            self.make_room(Short::Memory).await?;
            state = self.ask(listed, hashed).await?;
        }
        self.pod.edit(|now| now.loading.remove(&loading));
        if let State::Rejected(rejection @ Rejection { no_room: true, .. }) = &mut state {
            rejection.set_part(part);
        }
        Ok(Some(state))
    }

    async fn ask(&self, listed: &str, hashed: &BTreeSet<Blob>) -> Result<State, Status> {
        let hashed = hashed.iter().map(|blob| (blob.digest.to_string(), blob.size)).collect();
        Ok(match self.client.clone().stage(StageRequest { digest: listed.into(), hashed }).await {
            Ok(staged) => {
                staged.into_inner().rejection.map_or(State::Staged(Staged {}), State::Rejected)
            }
            Err(status) => self.failure(status.message().into()).await?,
        })
    }

    /// A failed call's state, if the server refused it and did not die of it.
    async fn failure(&self, why: String) -> Result<State, Status> {
        self.client.clone().attach(AttachRequest {}).await.map(|_| State::Failed(why))
    }

    /// The part of a version that the server does not hold yet. If both weights and policy are
    /// new, either may be what does not fit, and neither is named.
    fn new_part(&self, new: Option<&Manifest>) -> Part {
        let Some(new) = new else { return Part::Unspecified };
        let now = self.pod.now.borrow().clone();
        let staged = now.report.versions.keys().filter(|listed| now.is_staged(listed));
        let held: Vec<_> =
            staged.filter_map(|listed| self.manifest(listed.parse::<Pair>().ok()?.model)).collect();
        let any = |same: fn(&Manifest, &Manifest) -> bool| held.iter().any(|old| same(old, new));
        match (any(|a, b| a.weights == b.weights), any(|a, b| a.policy == b.policy)) {
            _ if any(Manifest::same_model) => Part::Catalog,
            (false, true) => Part::Weights,
            (true, false) => Part::Policy,
            _ => Part::Unspecified,
        }
    }

    fn manifest(&self, digest: Digest) -> Option<Manifest> {
        Manifest::read(&self.pod.config.volume, digest).ok()
    }

    pub async fn shadow(&self, request: &ShadowRequest) -> Result<(), Status> {
        let (_turn, listed) = (self.model_turn.lock().await, &request.digest);
        self.pod.edit(|now| now.loading.insert(Loading::Model, listed.clone()));
        match self.client.clone().shadow(request.clone()).await {
            Ok(replay) => {
                self.pod.edit(|now| now.report.shadows.insert(listed.clone(), replay.into_inner()));
            }
            Err(status) => {
                let why = format!("the shadow check: {}", status.message());
                self.record(listed, self.failure(why).await?);
            }
        }
        self.pod.edit(|now| now.loading.remove(&Loading::Model));
        Ok(())
    }

    fn record(&self, listed: &str, state: State) {
        let staging = Staging { state: Some(state), crashed: false };
        self.pod.edit(|now| now.report.versions.insert(listed.into(), staging));
    }

    /// Drops what the directive no longer lists, from the server and from the volume.
    pub async fn drop_unlisted(&self) -> Result<(), Status> {
        let mut retained = self.retained.lock().await;
        let directive = self.pod.now.borrow().directive.clone();
        let mut listed = [directive.stage, directive.keep].concat();
        listed.sort();
        listed.dedup();
        // Freeing can wait for a hold to end.
        if retained.as_ref() != Some(&listed) && directive.hold_millis == 0 && directive.term > 0 {
            self.client.clone().retain(RetainRequest { digests: listed.clone() }).await?;
            self.prune(&listed).await;
            *retained = Some(listed);
        }
        Ok(())
    }

    /// Drops the versions that are merely kept for an undo. The volume keeps them unless it is short.
    async fn make_room(&self, short: Short) -> Result<(), Status> {
        let _alone = self.retained.lock().await;
        let needed = self.pod.edit(|now| {
            now.report.versions.retain(|listed, _| now.directive.stage.contains(listed));
            now.directive.stage.clone()
        });
        self.client.clone().retain(RetainRequest { digests: needed.clone() }).await?;
        if short == Short::Disk {
            self.prune(&needed).await;
        }
        Ok(())
    }

    async fn prune(&self, listed: &[String]) {
        let keep = listed.iter().filter_map(|listed| listed.parse().ok()).collect();
        if let Err(error) = recogem_store::prune(&self.pod.config.volume, keep).await {
            tracing::warn!(%error, "cannot free the volume");
        }
    }
}
