//! The calls that the operator makes.

use std::sync::Arc;

use futures::{StreamExt, future, stream::BoxStream};
use recogem_api::control::{
    DirectRequest, DirectResponse, ResolveRequest, ResolveResponse, WatchRequest, WatchResponse,
    resolve_request, sidecar_server::Sidecar,
};
use recogem_store::Reference;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Result, Status};

use crate::{pod::Pod, snapshot::Snapshot};

pub(crate) struct Service(pub Arc<Pod>);

#[tonic::async_trait]
impl Sidecar for Service {
    async fn resolve(&self, request: Request<ResolveRequest>) -> Result<Response<ResolveResponse>> {
        use resolve_request::Reference::{Channel, Digest, Version};
        let ResolveRequest { reference, known, known_catalog } = request.into_inner();
        let reference = match reference.ok_or_else(|| Status::invalid_argument("no reference"))? {
            Version(name) => Reference::Version(name),
            Channel(name) => Reference::Channel(name),
            Digest(text) => Reference::Digest(text.parse().map_err(Status::invalid_argument)?),
        };
        let store = self.0.config.store.get().map_err(Status::unavailable)?;
        let resolve = async {
            let located = store.locate(&reference).await?;
            let (digest, catalog) = (located.version.digest, located.pair().catalog_version());
            let mut answer = ResolveResponse {
                digest: digest.to_string(),
                catalog: catalog.to_string(),
                catalog_time: located.catalog_time.max(1),
                ..Default::default()
            };
            if answer.catalog != known_catalog {
                answer.catalog_manifest = store.manifest(catalog).await?.1.into();
            }
            if answer.digest != known {
                let documents = store.documents(digest).await?;
                answer.manifest = documents.manifest.into();
                answer.graph = documents.graph.into();
                answer.policy = documents.policy.into();
                answer.contract = documents.contract.into();
            }
            Ok::<_, recogem_store::Error>(Response::new(answer))
        };
        resolve.await.map_err(|error| Status::unavailable(error.to_string()))
    }

    async fn direct(&self, request: Request<DirectRequest>) -> Result<Response<DirectResponse>> {
        let obeyed = self.0.obey(request.into_inner().directive.unwrap_or_default());
        obeyed.map_err(|error| Status::internal(format!("cannot write to the volume: {error}")))?;
        Ok(Response::new(DirectResponse {}))
    }

    type WatchStream = BoxStream<'static, Result<WatchResponse>>;

    async fn watch(&self, _: Request<WatchRequest>) -> Result<Response<Self::WatchStream>> {
        let mut sent = None;
        let fresh = move |Snapshot { report, informed, .. }| {
            let changed = informed && sent.replace(report.clone()).as_ref() != Some(&report);
            future::ready(changed.then_some(Ok(WatchResponse { report: Some(report) })))
        };
        Ok(Response::new(WatchStream::new(self.0.now.subscribe()).filter_map(fresh).boxed()))
    }
}
