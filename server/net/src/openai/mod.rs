//! OpenAI's API, as the clients of FlashRec, vllm-gr and SGLang use it for beam search.
//!
//! A call's JSON is read as `fields`, into its `options` and its `prompts`. Each prompt then runs as
//! one of the runtime's requests, and each SID that it finds becomes a choice of the `answer`.

mod answer;
mod fields;
mod options;
mod prompts;

use axum::{
    Extension, Router,
    extract::State,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures::{StreamExt, TryStreamExt, stream};
use recogem_api::v1::RecommendRequest;
use recogem_runtime::{Error, Runtime, flow_named, memory::AnswerMemory, require};
use recogem_version::{Prompt, Version};
use serde_json::{Map, Value, json};

use self::{answer::Answer, fields::Fields, options::Options, prompts::Prompts};
use crate::{json::Json, memory::Reservation, refusal::Refused};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const MODELS: &str = "/v1/models";

type Body = Result<Json<Map<String, Value>>, Refused>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Endpoint {
    Chat,
    Completions,
}

pub(crate) fn routes() -> Router<Runtime> {
    let route = |endpoint| {
        post(async move |State(runtime), Extension(memory), body: Body| {
            let answer =
                async { complete(endpoint, &runtime, &memory, body.map_err(|e| e.0)?.0).await };
            answer.await.unwrap_or_else(refusal)
        })
    };
    let list = async |State(runtime)| {
        model(&runtime).await.map(|model| Json(json!({"object": "list", "data": [model]})))
    };
    Router::new()
        .route(CHAT, route(Endpoint::Chat))
        .route(COMPLETIONS, route(Endpoint::Completions))
        .route(MODELS, get(list))
        .route("/health", get(health))
        .route("/v1/models/{*name}", get(async |State(runtime)| model(&runtime).await.map(Json)))
}

/// Whether a path's errors take OpenAI's shape.
pub(crate) fn serves(path: &str) -> bool {
    [CHAT, COMPLETIONS].contains(&path) || path.starts_with(MODELS)
}

pub(crate) fn refusal(error: Error) -> Response {
    let message = error.to_string();
    let is_ours = matches!(error.code(), "UNAVAILABLE" | "DEADLINE_EXCEEDED" | "INTERNAL");
    // A message about one field starts with its name.
    let named = message.strip_prefix('`').and_then(|rest| rest.split_once('`'));
    let body = json!({"error": {
        "message": message,
        "type": if is_ours { "server_error" } else { "invalid_request_error" },
        "param": named.map(|(name, _)| name),
        "code": error.code(),
    }});
    // OpenAI's clients retry every 500 unless told not to, and this request may be the cause.
    let retry = matches!(error, Error::Engine(_)).then_some([("x-should-retry", "false")]);
    (retry, Refused(error).with_body(&body)).into_response()
}

/// The readiness check that clients of vLLM and SGLang poll.
async fn health(State(runtime): State<Runtime>) -> Result<Json<Value>, Refused> {
    runtime.is_ready().then(|| Json(json!({"status": "ok"}))).ok_or(Refused(Error::Fenced))
}

/// The server's one model, which answers to any name.
async fn model(runtime: &Runtime) -> Result<Value, Response> {
    let served = runtime.admit(0).await.map_err(refusal)?;
    let version = served.stable();
    Ok(json!({
        "id": version.name,
        "object": "model",
        "created": 0,
        "owned_by": "recogem",
        "max_model_len": version.plan.contract.max_context(),
    }))
}

/// All prompts of a call run on one version, and one that fails fails the call.
async fn complete(
    endpoint: Endpoint,
    runtime: &Runtime,
    memory: &Reservation,
    body: Map<String, Value>,
) -> Result<Response, Error> {
    let refuse = |error| runtime.refuse(error);
    let read = memory.parse(move |_| {
        let mut fields = Fields::new(body);
        let prompts = Prompts::read(endpoint, &mut fields)?;
        Ok((prompts, Options::read(endpoint, fields)?))
    });
    let (prompts, options) = read.await.map_err(refuse)?;
    let served = runtime.admit(options.request.min_epoch).await?;
    runtime.check_capacity()?;
    let pinned = served.clone();
    let prepared = memory.parse(move |memory| {
        prepare(endpoint, pinned.version_for(&options.request.user), prompts, options, memory)
    });
    let answer = prepared.await.map_err(refuse)?;

    let request = |tokens: &Vec<u32>| RecommendRequest {
        input_ids: tokens.clone(),
        attention_mask: vec![1; tokens.len()],
        ..answer.options.request.clone()
    };
    let responses = stream::iter(0..answer.prompts.len())
        .map(|at| runtime.recommend_sids_on(served.clone(), request(&answer.prompts[at]), memory));
    let responses: Vec<_> = responses.buffered(runtime.window()).try_collect().await?;
    memory.reserve_answer(answer.bytes(&responses)).await.map_err(refuse)?;
    let prompt = prompt_of(served.version_for(&answer.options.request.user))?;
    Ok(memory.encode(|| answer.write(prompt.speller(), &responses)))
}

/// Fits a call to the version that answers it.
fn prepare(
    endpoint: Endpoint,
    version: &Version,
    prompts: Prompts,
    mut options: Options,
    memory: &Reservation,
) -> Result<Answer, Error> {
    let (prompt, contract) = (prompt_of(version)?, &version.plan.contract);
    let flow = flow_named(contract, &options.request.profile)?;
    options.fit(&contract.flows[flow], &contract.levels)?;
    let mut markers = prompt.markers(flow);
    if options.markers.iter().any(Option::is_some) {
        for (at, name) in ["begin_token", "end_token"].into_iter().enumerate() {
            let id = options.markers[at].as_ref().map(|token| prompt.tokenizer()?.id(token));
            require!(id != Some(None), "`vllm_xargs.{name}` is no token of this model's tokenizer");
            markers[at] = id.flatten();
        }
    }
    let prompts = prompts.tokenize(version, prompt, markers[0], memory)?;
    // Each further prompt gets a copy of the request.
    memory.reserve_parsed((prompts.len() - 1) * options.bytes)?;
    Ok(Answer { endpoint, options, markers, prompts })
}

fn prompt_of(version: &Version) -> Result<&Prompt, Error> {
    let why = "this model reads no tokens, so it takes no prompt; use POST /v1/recommend";
    version.prompt.as_ref().ok_or_else(|| Error::Invalid(why.into()))
}
