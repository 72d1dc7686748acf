//! The routes of the HTTP port.

use axum::{
    Extension, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequest, Request, State},
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use prometheus_client::encoding::prometheus_text;
use recogem_api::{
    OPENAPI,
    v1::{RecommendManyRequest, RecommendRequest, Refusal},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::{
    Error, Runtime, json,
    memory::{self, Share},
    staged::Staged,
};

pub(super) fn routes(runtime: Runtime) -> Router {
    let metrics = async |State(runtime): State<Runtime>| {
        ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], runtime.metrics())
    };
    Router::new()
        .route("/v1/recommend", post(recommend))
        .route("/v1/recommend/many", post(recommend_many))
        .route("/v1/version", get(version))
        .route("/healthz", get(live))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route(
            "/openapi.json",
            get(async || ([(header::CONTENT_TYPE, "application/json")], OPENAPI)),
        )
        .merge(super::inference::http::routes())
        .fallback(async || {
            Error::NotFound("no such path; requests go to POST /v1/recommend".into())
        })
        .layer(DefaultBodyLimit::disable())
        .with_state(runtime)
}

/// A JSON body, whatever its content type claims, since `curl -d` claims a form.
pub(super) struct Json<T>(pub T);

impl<T: DeserializeOwned + Send + 'static> FromRequest<Runtime> for Json<T> {
    type Rejection = Error;

    async fn from_request(request: Request, runtime: &Runtime) -> Result<Self, Error> {
        let share = Share::of(request.extensions());
        let body = Bytes::from_request(request, runtime).await;
        let body = body.map_err(|error| Error::Invalid(error.body_text()))?;
        let parsed = share.parse(move |share| {
            share.claim(memory::of_json(&body))?;
            json::parse(&body)
        });
        parsed.await.map(Self).map_err(|error| runtime.refuse(error))
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let kind = HeaderValue::from_static("application/json");
        ([(header::CONTENT_TYPE, kind)], json::write(&self.0)).into_response()
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.http_status()).expect("the table holds statuses");
        let challenge =
            (self == Error::Unauthenticated).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(Refusal::from(self))).into_response()
    }
}

async fn recommend(
    State(runtime): State<Runtime>,
    Extension(share): Extension<Share>,
    Json(request): Json<RecommendRequest>,
) -> impl IntoResponse {
    runtime.recommend_within(request, Some(&share)).await.map(Json)
}

async fn recommend_many(
    State(runtime): State<Runtime>,
    Extension(share): Extension<Share>,
    Json(many): Json<RecommendManyRequest>,
) -> impl IntoResponse {
    runtime.recommend_many(many, Some(&share)).await.map(Json)
}

async fn version(State(runtime): State<Runtime>) -> Result<impl IntoResponse, Error> {
    let route = runtime.admit(0).await?;
    // This names an epoch like any response, so it too waits for the fleet.
    runtime.0.live.wait_out(&route.hold).await;
    let name =
        |staged: &Staged| json!({"version": staged.version.name, "digest": staged.version.digest});
    let mut answer = name(&route.stable);
    answer["epoch"] = route.epoch.into();
    answer["device"] = runtime.device().into();
    if let Some((canary, percent)) = &route.canary {
        answer["canary"] = name(canary);
        answer["canary"]["percent"] = (*percent).into();
    }
    Ok(Json(answer))
}

pub(super) async fn live(State(runtime): State<Runtime>) -> Result<(), Error> {
    runtime.failure().map_or(Ok(()), |why| Err(Error::Engine(why)))
}

pub(super) async fn ready(State(runtime): State<Runtime>) -> Result<(), Error> {
    if runtime.is_ready() { Ok(()) } else { Err(Error::Fenced) }
}
