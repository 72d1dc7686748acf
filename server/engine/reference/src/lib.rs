//! A plain search that every engine's selection is tested against.
//!
//! A *case* is a model with its policy, a catalog and a request, all drawn at random.
//! [`check_random_cases`] compares a [`Device`](recogem_engine::Device)'s rankings of such cases with
//! those of a slow search in f64. That search reads a list of items and the policy's own values, so
//! the planner and the trie are tested too. The models' logits are exact in bf16, so that all engines
//! select from the same numbers. The other checks each test one promise.
//!
//! The checks panic with the seed, policy and request of the first case that fails.
#![forbid(unsafe_code)]

mod case;
mod compare;
mod contexts;
mod hidden;
mod random;
mod sampling;
mod scoring;
mod search;
mod skipping;
mod stage;

pub use compare::{Tally, check_random_cases};
pub use contexts::{check_cached_traffic, fresh_query, small_catalog, starting_like};
pub use hidden::check_hidden_items;
pub use random::Sizes;
pub use sampling::check_sampling;
pub use scoring::check_scoring;
pub use skipping::check_floor;
