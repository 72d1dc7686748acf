//! The protobuf definitions under `proto/`, and the types generated from them.
//!
//! [`v1`] is the public API. Its messages are also the JSON that HTTP and `recogem recommend` take,
//! so the interfaces cannot drift apart. [`inference`] is the Open Inference Protocol, and
//! [`control`] is how the operator drives a pod.

mod filter;
mod item;
mod json;
pub mod trace;

pub use json::{ItemId, Object};

/// Most items of a history, and most events of a pathway, in one request.
pub const MAX_LIST: usize = 1 << 17;
/// Most pathways of a request, and most fields of a pathway.
pub const MAX_NAMES: usize = 256;
/// Most requests in one call.
pub const MAX_MANY: usize = 256;

pub mod v1 {
    pub use crate::item::Item;

    tonic::include_proto!("recogem.v1");
}

pub mod inference {
    tonic::include_proto!("inference");
}

pub mod control {
    tonic::include_proto!("recogem.control.v1");
}

/// Every definition, as an encoded `FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// The HTTP form of [`v1`].
pub const OPENAPI: &str = include_str!("../openapi.json");
