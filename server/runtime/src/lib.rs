//! Answers requests with staged versions, on any [`Device`](recogem_engine::Device).
//!
//! - A *version* is a model, a catalog and a policy. It is *staged* once it is loaded on the device
//!   and has answered probe requests.
//! - An *epoch* is a numbered period in which one *route* holds: a stable version, and perhaps a
//!   canary for some of the users. Those are the two *tracks*.
//! - A *query* is a request in the engine's terms: tensors, and the rules of its search.
//! - A *batch* is the queries that the engine runs together. Each gets a *ranking* of SIDs.
//!
//! A request is admitted (`admission`) on the current epoch (`live`), which pins its version. On its
//! own task it takes a profile (`profile`) and becomes a query (`query`, `context`, `exclusions`, `candidates`).
//! It waits for a batch (`rank`, `queue`), and its task then turns the ranking into items (`items`), so the
//! engine thread only ever calls the engine. Versions are staged beside the live one (`staged`),
//! then switched to and freed (`versions`).
//!
//! `recogem-net` puts HTTP and gRPC in front of a [`Runtime`], and [`lines`] JSON Lines. The runtime
//! knows a model only by its contract, and knows nothing of object stores or Kubernetes.

mod admission;
pub mod blocking;
mod candidates;
mod card_check;
mod context;
mod context_room;
mod epoch;
mod error;
mod exclusions;
mod items;
pub mod json;
pub mod limits;
pub mod lines;
mod live;
mod look_up;
pub mod memory;
mod metrics;
mod observe;
mod profile;
mod query;
mod queue;
mod rank;
mod registry;
mod runtime;
mod scrape;
mod served;
mod slots;
mod staged;
mod switch;
mod timeouts;
mod tracks;
mod traffic;
mod versions;

pub use context::longest_history;
pub use context_room::ContextCachePause;
pub use error::{Error, quoted};
pub use exclusions::needs_masks;
pub use look_up::translate;
pub use profile::flow_named;
pub use query::query_of;
pub use runtime::Runtime;
pub use served::ServedEpoch;
pub use slots::make_up_slots;
pub use staged::{StageError, artifacts};
pub use switch::{Switch, SwitchError};
pub use timeouts::Timeouts;
pub use versions::Source;
