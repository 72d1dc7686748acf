//! Tests that run the binary: the one named by `RECOGEM_BIN`, or else the one that Cargo built.

mod batches;
mod cards;
mod catalogs;
mod cluster;
mod common;
mod compatibility;
mod eval;
mod fleet;
mod publishing;
mod scores;
mod serving;
mod streams;
mod swaps;
mod takedowns;
mod telemetry;
