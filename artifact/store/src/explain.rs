//! A back end's error as one plain sentence.
//!
//! The sentence reaches a GRDeployment's conditions, so it must be the same from try to try.
//! object_store's own messages hold durations, request IDs and XML. It keeps the status and the
//! body of a refusal private, so those are read from its text.

use std::{error::Error, io, iter::successors};

use object_store::client::{HttpError, HttpErrorKind};

use crate::http::WrongRegion;

/// Paths at which AWS, Google and Azure hand a machine its credentials.
const METADATA_PATHS: [&str; 4] =
    ["/latest/api/token", "/latest/meta-data/", "/computeMetadata/", "/metadata/identity/"];
const NO_BUCKET: [&str; 2] = ["NoSuchBucket", "ContainerNotFound"];
const OTHER_REGION: &str = "the bucket is in another region; set AWS_REGION to its own";

/// An answer with a status other than success.
pub(crate) struct Refusal {
    pub status: u16,
    body: String,
}

impl Refusal {
    pub fn of(error: &object_store::Error) -> Option<Self> {
        let text = error.to_string();
        let (status, body) = match text.split_once("non-2xx status code: ") {
            Some((_, rest)) => (rest.get(..3)?.parse().ok()?, rest),
            // S3 may fail a request after it has begun to answer with 200.
            None => (500, text.split_once("Server returned error response: ")?.1),
        };
        Some(Self { status, body: body.into() })
    }

    /// The text of an XML element, if it is one short word.
    fn word(&self, element: &str) -> Option<&str> {
        let text = self.body.split_once(&format!("<{element}>"))?.1.split_once('<')?.0;
        let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
        (plain && (1..=64).contains(&text.len())).then_some(text)
    }

    pub fn is_missing_bucket(&self) -> bool {
        self.word("Code").is_some_and(|code| NO_BUCKET.contains(&code))
    }

    fn explain(&self) -> String {
        let (status, code) = (self.status, self.word("Code"));
        if let (Some("AuthorizationHeaderMalformed"), Some(region)) = (code, self.word("Region")) {
            return WrongRegion(region.into()).to_string();
        }
        let cause = match (code.unwrap_or_default(), status) {
            _ if self.is_missing_bucket() => "the bucket does not exist",
            ("InvalidAccessKeyId", _) => "the access key is unknown; check AWS_ACCESS_KEY_ID",
            ("SignatureDoesNotMatch", _) => "the secret key is wrong; check AWS_SECRET_ACCESS_KEY",
            ("ExpiredToken" | "InvalidToken", _) => "the session token has expired or is wrong",
            ("AuthenticationFailed", _) | (_, 401) => "the credentials are wrong or have expired",
            ("RequestTimeTooSkewed", _) => {
                "this machine's clock is wrong, or a request was stalled"
            }
            ("IllegalLocationConstraintException", _) => OTHER_REGION,
            ("XMinioStorageFull" | "QuotaExceeded", _) | (_, 507) => "the store is full",
            (_, 403) => "access is denied; check the credentials, and what they are allowed to do",
            (_, 429 | 503) => "the store is overloaded or down",
            (_, 500..) => "the store failed",
            _ => "the store refused a request",
        };
        format!(
            "{cause} (HTTP {status}{})",
            code.map(|code| format!(" {code}")).unwrap_or_default()
        )
    }
}

pub(crate) fn explain(error: &object_store::Error) -> String {
    let causes = || successors(Some(error as &(dyn Error + 'static)), |&cause| cause.source());
    let text = error.to_string();
    // As in `Error performing GET https://host/path in 2s, after 6 retries`.
    let request = text.split_once("Error performing ").map(|(_, rest)| rest);
    let url = request.and_then(|rest| url::Url::parse(rest.split(' ').nth(1)?).ok());
    if url.as_ref().is_some_and(|url| METADATA_PATHS.iter().any(|p| url.path().starts_with(p))) {
        return "no credentials are set, and this machine's cloud gave it none".into();
    }
    if let Some(region) = causes().find_map(|cause| cause.downcast_ref::<WrongRegion>()) {
        return region.to_string();
    }
    if let Some(refusal) = Refusal::of(error) {
        return refusal.explain();
    }
    if text.contains("Received redirect without LOCATION") {
        return OTHER_REGION.into();
    }
    let root = causes().last().unwrap_or(error);
    let kinds = || causes().filter_map(|cause| Some(cause.downcast_ref::<HttpError>()?.kind()));
    let host = url
        .as_ref()
        .map_or("the store", |url| &url[url::Position::BeforeHost..url::Position::AfterPort]);
    let broke = |kind| matches!(kind, HttpErrorKind::Interrupted | HttpErrorKind::Request);
    match kinds().last() {
        Some(HttpErrorKind::Timeout) => format!("{host} does not answer"),
        Some(HttpErrorKind::Connect) => format!("cannot connect to {host}: {root}"),
        Some(kind) if broke(kind) => format!("the connection to {host} keeps breaking"),
        Some(_) => format!("a request to {host} failed: {root}"),
        // A folder's errors name their files.
        None if root.is::<io::Error>() => error.source().unwrap_or(root).to_string(),
        None => root.to_string(),
    }
}
