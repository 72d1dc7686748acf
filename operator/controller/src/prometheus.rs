//! Instant queries to the one Prometheus that the operator's administrator has named.

use std::{error::Error, fs, path::PathBuf, time::Duration};

use reqwest::{Certificate, Client, Url, redirect};
use serde::Deserialize;

use crate::text::plain;

const TIMEOUT: Duration = Duration::from_secs(10);
/// A GRDeployment's author writes the query, and must not be able to fill the operator's memory.
const MAX_REPLY_BYTES: usize = 256 << 10;
/// The reason for a missing measurement goes into the status, which must stay small.
const MAX_REASON_BYTES: usize = 1000;

#[derive(Debug, Clone)]
pub struct Prometheus {
    endpoint: Url,
    client: Client,
    token_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum Reply {
    Success { data: Data },
    Error { error: String },
}

#[derive(Deserialize)]
#[serde(tag = "resultType", rename_all = "lowercase")]
enum Data {
    Scalar { result: Sample },
    Vector { result: Vec<Series> },
    Matrix {},
    String {},
}

#[derive(Deserialize)]
struct Series {
    value: Sample,
}

/// A time, and a number as text.
type Sample = (f64, String);

impl Prometheus {
    /// `url` is what comes before `/api/v1`. `token_file` holds a bearer token, and is read for
    /// each query. `ca_file` holds PEM certificates to trust in place of the system's.
    pub fn new(
        url: &str,
        token_file: Option<PathBuf>,
        ca_file: Option<PathBuf>,
    ) -> Result<Self, String> {
        let mut url = Url::parse(url).map_err(|error| format!("the URL is not valid: {error}"))?;
        let web = matches!(url.scheme(), "http" | "https");
        let path = url.path_segments_mut().ok().filter(|_| web);
        path.ok_or("the URL must start with http:// or https://")?
            .pop_if_empty()
            .extend(["api", "v1", "query"]);
        // An error means that a provider is installed already.
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but needs no CMake")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut client = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
        if let Some(path) = ca_file {
            let pem = fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
            let certificates = Certificate::from_pem_bundle(&pem).ok().filter(|c| !c.is_empty());
            let invalid = || format!("{} holds no PEM certificate", path.display());
            client = client.tls_certs_only(certificates.ok_or_else(invalid)?);
        }
        Ok(Self { endpoint: url, client: client.build().map_err(root_cause)?, token_file })
    }

    /// The present value of each series that `query` gives. A scalar counts as one series.
    ///
    /// `namespace` goes along as a parameter. Prometheus ignores it, and prom-label-proxy confines
    /// the query to it. Errors go into a status that tenants read, so they leave the URL out.
    pub async fn query(&self, namespace: &str, query: &str) -> Result<Vec<f64>, String> {
        let mut url = self.endpoint.clone();
        url.query_pairs_mut().append_pair("query", query).append_pair("namespace", namespace);
        let mut request = self.client.get(url);
        if let Some(path) = &self.token_file {
            let unreadable = |error| format!("cannot read the token for Prometheus: {error}");
            let token = tokio::fs::read_to_string(path).await.map_err(unreadable)?;
            request = request.bearer_auth(token.trim());
        }
        let unreachable = |error| format!("cannot reach Prometheus: {}", root_cause(error));
        let mut response = request.send().await.map_err(unreachable)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            body.extend(chunk);
            if body.len() > MAX_REPLY_BYTES {
                return Err("the query gives too many series; aggregate them, as with sum".into());
            }
        }
        let foreign = |_| format!("Prometheus answered {}, with no result", response.status());
        values(serde_json::from_slice(&body).map_err(foreign)?)
    }
}

fn values(reply: Reply) -> Result<Vec<f64>, String> {
    let samples = match reply {
        Reply::Error { error } => {
            return Err(format!(
                "Prometheus refused the query: {}",
                plain(&error, MAX_REASON_BYTES)
            ));
        }
        Reply::Success { data: Data::Scalar { result } } => vec![result],
        Reply::Success { data: Data::Vector { result } } => {
            result.into_iter().map(|series| series.value).collect()
        }
        Reply::Success { .. } => {
            return Err("the query must give a scalar or an instant vector".into());
        }
    };
    let number = |(_, text): Sample| {
        text.parse()
            .map_err(|_| format!("Prometheus gave {:?}, which is not a number", plain(&text, 40)))
    };
    samples.into_iter().map(number).collect()
}

/// reqwest's own message names only the step that failed.
fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let mut cause: &dyn Error = &error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    cause.to_string()
}

/// The cluster tests put queries to a real Prometheus. These cover what may stand in front of one.
#[cfg(test)]
mod tests {
    use axum::{
        Router,
        extract::RawQuery,
        http::{HeaderMap, StatusCode},
        routing::get,
    };

    use super::*;
    use recogem_damage::damaged;

    async fn proxy(headers: HeaderMap, RawQuery(query): RawQuery) -> (StatusCode, String) {
        if headers["authorization"] != "Bearer right" {
            return (StatusCode::FORBIDDEN, "<html>no</html>".into());
        }
        let body = match query.unwrap().as_str() {
            "query=a%26namespace%3Dother&namespace=shop" => {
                r#"{"status":"success","data":{"resultType":"scalar","result":[1.5,"+Inf"]}}"#
                    .into()
            }
            _ => " ".repeat(2 * MAX_REPLY_BYTES),
        };
        (StatusCode::OK, body)
    }

    #[tokio::test]
    async fn a_proxy_gets_the_current_token_and_the_true_namespace() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/metrics/", listener.local_addr().unwrap());
        let routes = Router::new().route("/metrics/api/v1/query", get(proxy));
        tokio::spawn(axum::serve(listener, routes).into_future());
        let token = tempfile::NamedTempFile::new().unwrap();
        let prometheus = Prometheus::new(&url, Some(token.path().into()), None).unwrap();

        fs::write(&token, "wrong").unwrap();
        let refused = prometheus.query("shop", "a").await.unwrap_err();
        assert_eq!(refused, "Prometheus answered 403 Forbidden, with no result");
        fs::write(&token, "right\n").unwrap();
        assert_eq!(prometheus.query("shop", "a&namespace=other").await.unwrap(), [f64::INFINITY]);
        assert!(prometheus.query("shop", "all").await.unwrap_err().contains("too many series"));
    }

    #[test]
    fn a_damaged_reply_gives_a_number_for_each_series_or_a_reason() {
        let vector = r#"{"status":"success","data":{"resultType":"vector","result":[
            {"metric":{"track":"canary"},"value":[1.5,"0.25"]},{"metric":{},"value":[2,"NaN"]}]}}"#;
        let scalar = r#"{"status":"success","data":{"resultType":"scalar","result":[1,"-Inf"]}}"#;
        let words = ["", "0", "-", "e999", "null", "[]", "\"", "\\u0000"];
        for (reply, series) in [(vector, 2), (scalar, 1)] {
            let copies = damaged(reply.as_bytes(), &words, 1).take(2000);
            let replies = copies.flat_map(|body| serde_json::from_slice(&body));
            let (numbers, reasons): (Vec<_>, Vec<_>) = replies.map(values).partition(Result::is_ok);
            assert!(!numbers.is_empty() && !reasons.is_empty());
            assert!(numbers.iter().flatten().all(|numbers| numbers.len() == series));
        }
    }

    #[test]
    fn a_long_reason_is_cut_to_fit_the_status() {
        let text = "x".repeat(MAX_REPLY_BYTES / 2);
        let data = Data::Scalar { result: (0.0, text.clone()) };
        for reply in [Reply::Error { error: text }, Reply::Success { data }] {
            assert!(values(reply).unwrap_err().len() < 1100);
        }
    }

    #[test]
    fn a_url_must_be_a_web_address() {
        for url in ["prometheus:9090", "file:///etc", "//prometheus"] {
            assert!(Prometheus::new(url, None, None).unwrap_err().contains("URL"), "{url}");
        }
    }
}
