//! The chart, the operator and real pods on a real cluster. `.ci/cluster` runs these, one at a
//! time, inside the network of `tests/local-cluster`.
//!
//! `tools`, `pods`, `namespace`, `publish` and `users` are the harness, and the rest are tests.

mod batch_job;
mod commands;
mod cutover;
mod faults;
mod figures;
mod limits;
mod manual;
mod monitoring;
mod namespace;
mod pods;
mod publish;
mod restore;
mod scope;
mod service_and_volume;
mod signing;
mod stores;
mod tools;
mod upgrade;
mod users;
mod validation;
mod withdrawals;
mod writes_at_rest;
