//! The fixed limits on what a client may send. `docs/api.md` lists them.

use std::time::Duration;

pub use recogem_api::{MAX_LIST, MAX_MANY, MAX_NAMES};

/// Bytes of an HTTP body, a gRPC message or a line of `recommend`.
pub const MAX_BODY: usize = 16 << 20;
pub const MAX_EXCLUDE: usize = 10_000;
/// Bytes of a `prompt`.
pub const MAX_PROMPT: usize = 1 << 20;
/// Bytes of a `filter` that is given as text, in the Open Inference Protocol.
pub const MAX_FILTER_TEXT: usize = 64 << 10;
/// Bytes of a `user`.
pub const MAX_USER: usize = 1024;
/// Bytes of all the large bodies that a server holds at once.
pub const MAX_BODIES: usize = 128 << 20;
/// A body of up to this many bytes is not large, so large ones cannot crowd it out.
pub const SMALL_BODY: usize = 64 << 10;
/// Bytes that all large calls take once they are parsed. A full body of one-digit IDs fits.
pub const MAX_PARSED: usize = 512 << 20;
/// Likewise a call that takes up to this many is not large.
pub const SMALL_PARSED: usize = 2 << 20;
/// Bytes that all large answers take, from when they are made until their clients have read them.
pub const MAX_ANSWERS: usize = 512 << 20;
/// Likewise an answer that takes up to this many is not large.
pub const SMALL_ANSWER: usize = 256 << 10;
/// Tensors of one call, in the Open Inference Protocol.
pub const MAX_TENSORS: usize = 1024;
/// Items, tokens or vectors of one such tensor, over all its rows.
pub const MAX_EVENTS: usize = 1 << 20;
/// Requests in progress on one HTTP/2 connection.
pub const MAX_STREAMS: u32 = 1024;
/// A connection is closed after this long without a request.
pub const IDLE: Duration = Duration::from_secs(120);
