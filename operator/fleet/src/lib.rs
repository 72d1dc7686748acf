//! The operator's hands: its connections to one deployment's sidecars. No Kubernetes here either.
//!
//! A [`Fleet`] gathers a [`View`] to decide on, and carries each stored decision to the pods. Its
//! tasks never wait for the controller: when the last pod has switched, the release goes out at
//! once. [`Local`] is the smallest controller, with its state in memory, and [`Authority`] issues
//! the certificates that keep everyone else off the control port.
#![forbid(unsafe_code)]

mod authority;
mod fleet;
mod link;
mod local;
mod progress;
mod resolve;
mod view;

pub use authority::{Authority, CertificateError};
pub use fleet::{Endpoint, Fleet};
pub use local::Local;
pub use progress::Progress;
pub use recogem_api::control::resolve_request::Reference;
pub use view::{Resolution, View};

/// Unix milliseconds.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}
