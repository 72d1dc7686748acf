//! Damaged requests, on both ports, and damaged token files. Each request must be answered or
//! refused as invalid.

use prost::Message;
use recogem_api::{
    inference::{ModelInferRequest, model_infer_request::InferInputTensor},
    v1::{LookupRequest, RecommendManyRequest},
};
use recogem_damage::damaged;
use recogem_net::{Options, tokens_in};
use recogem_testing::{columns, models, spy::Spy};
use recogem_version::Version;
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::{
    inference,
    server::{Server, http_client},
};

/// Damaged copies of `original`, half with one edit and half with two.
fn copies<'a>(original: &'a [u8], words: &'a [&str]) -> impl Iterator<Item = Vec<u8>> + 'a {
    [1, 2].into_iter().flat_map(move |edits| damaged(original, words, edits).take(200))
}

/// What replaces a stretch of a binary message.
const BYTES: [&str; 4] = ["", "\0", "\x01", "\x7f"];

/// A server, and a client that waits for each of its answers.
struct Target {
    server: Server,
    client: reqwest::Client,
    tasks: tokio::runtime::Runtime,
}

impl Target {
    fn new(version: Version) -> Self {
        let tasks = tokio::runtime::Runtime::new().unwrap();
        let server = tasks.block_on(async {
            let (spy, runtime) = Spy::serving(version).await;
            Server::around(spy, runtime, Options::default()).await
        });
        Self { server, client: http_client().http2_prior_knowledge().build().unwrap(), tasks }
    }

    /// With `json_length`, binary tensors follow that many bytes of JSON.
    fn fuzz_http(&self, path: &str, body: Vec<u8>, json_length: Option<usize>, words: &[&str]) {
        let post = |body: Vec<u8>| {
            let mut call = self.client.post(format!("http://{}/{path}", self.server.http));
            if let Some(length) = json_length {
                call = call.header("inference-header-content-length", length);
            }
            self.tasks.block_on(async { call.body(body).send().await.unwrap() })
        };
        let whole = post(body.clone());
        assert_eq!(whole.status(), 200, "{path}: {:?}", self.tasks.block_on(whole.text()));
        for body in copies(&body, words) {
            let status = post(body.clone()).status();
            assert!(status == 200 || status == 400, "{status} for {}", body.escape_ascii());
        }
    }

    fn fuzz_grpc(&self, method: &str, message: impl Message) {
        let refusal = |message: Vec<u8>| {
            let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
            let call = self.client.post(format!("http://{}/{method}", self.server.grpc));
            let response = self.tasks.block_on(async { call.body(frame).send().await.unwrap() });
            Status::from_header_map(response.headers()).map(|status| status.code())
        };
        assert_eq!(refusal(message.encode_to_vec()), None, "{method}");
        // Damage may make a call of the Open Inference Protocol name a version.
        let names_version = method.ends_with("ModelInfer");
        for message in copies(&message.encode_to_vec(), &BYTES) {
            match refusal(message.clone()) {
                None | Some(Code::InvalidArgument) => {}
                Some(Code::NotFound) if names_version => {}
                code => panic!("{code:?} for {}", message.escape_ascii()),
            }
        }
    }
}

/// Damages our own request, and the same as tensors of the Open Inference Protocol.
fn fuzz(version: Version, request: Value, inputs: Value) {
    let call = json!({"inputs": inputs, "parameters": {"beam": 4}});
    fuzz_routes(version, request, &[("v2/models/m/infer", call)]);
}

/// Damages our own request on both ports, and the bodies of `others` over HTTP.
fn fuzz_routes(version: Version, request: Value, others: &[(&str, Value)]) {
    let target = Target::new(version);

    let words = [
        "",
        "0",
        "9",
        "-",
        "99999999999999999999",
        "e99",
        ".5",
        "null",
        "[]",
        "[",
        "\"",
        ",1",
        "\\u0000",
    ];
    for (path, json) in [("v1/recommend", request.clone())].iter().chain(others) {
        target.fuzz_http(path, json.to_string().into(), None, &words);
    }
    target.fuzz_grpc("recogem.v1.Recommender/Recommend", models::request(request));
    assert!(target.server.runtime.is_ready() && target.server.spy.sizes().len() > 10);
}

#[test]
fn damaged_features() {
    let seen = json!({"item": [4, 17], "action": [2, 0], "place": [[0.5, 1], [0, -1]]});
    let features = json!({"seen": seen, "profile": {"action": [1]}});
    fuzz(
        models::with_features(),
        json!({"features": features, "top_k": 3, "beam": 4, "exclude": ["4"]}),
        inference::features(),
    );
}

#[test]
fn damaged_tokens_and_prompts() {
    fuzz(
        models::with_tokens(),
        json!({"input_ids": [1, 4, 10, 2], "beam": 4}),
        inference::tokens(),
    );
    fuzz(
        models::with_tokens(),
        json!({"prompt": "liked <a_1><b_1> next", "user": "u1"}),
        inference::prompts(),
    );
}

#[test]
fn damaged_rules() {
    let filter = json!({"regions": ["de", "fr"], "price": {"gte": 5, "not": 7}, "in_stock": true});
    let rules = json!({"history": [4], "filter": filter, "prefix": [1], "seed": 1, "profile": "b", "exclude_history": true});
    let inputs = json!([
        {"name": "filter", "datatype": "BYTES", "shape": [1], "data": [filter.to_string()]},
        {"name": "prefix", "datatype": "INT32", "shape": [1, 2], "data": [1, -1]},
    ]);
    fuzz(columns::version("beam: 4\nprofiles: {b: {sample: true}}"), rules, inputs);
}

#[test]
fn damaged_candidates_and_lookups() {
    let request =
        json!({"history": [4], "candidates": ["0", 17, "twin", "0"], "logprobs": true, "id": "a"});
    let lookup = json!({"items": ["0", 17], "sids": [[0, 0], [4, 5]]});
    fuzz_routes(models::version("v1"), request, &[("v1/lookup", lookup)]);
}

#[test]
fn damaged_slots() {
    let policy =
        "prompt: '{bucket} {query} liked {liked} {history} next'\nitem: '{action}{sid}'\nslots:
  query: {kind: text, max: 4}
  liked: {kind: items, max: 2, item: '{sid}'}
  bucket: {kind: token, tokens: '<a_{code}>'}
  action: {kind: choice, values: {click: liked, buy: next}, default: click}";
    let slots =
        json!({"query": "liked <a_1>", "liked": ["9"], "bucket": 3, "action": ["click", "buy"]});
    let request = json!({"history": ["17", "4"], "slots": slots});
    fuzz_routes(models::with_prompt(policy), request, &[]);
}

#[test]
fn damaged_calls_of_openais_api() {
    let template = "{% for m in messages %}{{ m.role }} {{ m.content * times }} {% endfor %}next";
    let messages = json!([
        {"role": "system", "content": "liked"},
        {"role": "user", "content": [{"type": "text", "text": "<a_1><b_2>"}]},
    ]);
    let chat = json!({"messages": messages, "n": 3, "best_of": 4, "max_tokens": 2, "logprobs": true,
        "chat_template_kwargs": {"times": 2}, "stream": true, "vllm_xargs": {"result_width": 2}});
    let completion = json!({"prompt": [[1, 4, 10], [2]], "n": 2, "temperature": 0, "logprobs": 0,
        "return_token_ids": true, "prefix": [1], "exclude": ["7"]});
    fuzz_routes(
        models::with_chat("prompt: liked {history} next\nmax_context: 32", Some(template)),
        json!({"input_ids": [0, 4, 10, 2], "attention_mask": [0, 1, 1, 1]}),
        &[("v1/chat/completions", chat), ("v1/completions", completion)],
    );
}

#[test]
fn damaged_calls_of_many_requests_and_lookups() {
    let target = Target::new(models::version("v1"));
    let many = json!({"requests": [{"history": [4], "top_k": 2}, {"candidates": [0, 17]}]});
    target.fuzz_http("v1/recommend/many", many.to_string().into(), None, &["", "{}", ",", "0"]);
    let many: RecommendManyRequest = serde_json::from_value(many).unwrap();
    target.fuzz_grpc("recogem.v1.Recommender/RecommendMany", many);
    let lookup = json!({"items": ["0", 17], "sids": [[0, 0], [4]]});
    let lookup: LookupRequest = serde_json::from_value(lookup).unwrap();
    target.fuzz_grpc("recogem.v1.Recommender/Lookup", lookup);
}

#[test]
fn damaged_binary_tensors() {
    let target = Target::new(models::version("v1"));
    let history = ("history", "INT16", [2, 1], &b"\x04\0\xff\xff"[..]);
    let candidates = ("candidates", "BYTES", [2, 1], &b"\x04\0\0\0twin\x01\0\0\x007"[..]);
    let sids = ("sids", "UINT8", [2, 2], &b"\0\0\x04\x05"[..]);
    for tensors in [&[history, candidates][..], &[sids]] {
        let (mut inputs, mut call) = (Vec::new(), ModelInferRequest::default());
        for &(name, datatype, shape, raw) in tensors {
            let size = json!({"binary_data_size": raw.len()});
            inputs.push(
                json!({"name": name, "datatype": datatype, "shape": shape, "parameters": size}),
            );
            let (name, datatype, shape) = (name.into(), datatype.into(), shape.into());
            call.inputs.push(InferInputTensor { name, datatype, shape, ..Default::default() });
            call.raw_input_contents.push(raw.into());
        }
        let head = json!({"inputs": inputs}).to_string().into_bytes();
        let body = [head.clone(), call.raw_input_contents.concat()].concat();
        target.fuzz_http("v2/models/m/infer", body, Some(head.len()), &["", "0", "9", "\0"]);
        target.fuzz_grpc("inference.GRPCInferenceService/ModelInfer", call);
    }
}

#[test]
fn a_damaged_token_file_admits_only_words_that_start_a_line() {
    let file = "\u{feff}# the shop\r\nfirst\r\n\n  second # since May\n#old\nnot one\n";
    assert_eq!(tokens_in("file".as_ref(), file.as_bytes()), ["first", "second"]);
    let words = ["", "#", " ", "\n", "\r", "\t", "\0", "\u{a0}", "é"];
    for bytes in copies(file.as_bytes(), &words) {
        let text = String::from_utf8_lossy(&bytes);
        let lines = text.trim_start_matches('\u{feff}').lines();
        let starts = Vec::from_iter(lines.filter_map(|line| line.split_whitespace().next()));
        for token in tokens_in("file".as_ref(), &bytes) {
            assert!(starts.contains(&&*token) && !token.starts_with('#'), "{token:?}");
            assert!(token.bytes().all(|byte| byte.is_ascii_graphic()), "{token:?}");
        }
    }
}
