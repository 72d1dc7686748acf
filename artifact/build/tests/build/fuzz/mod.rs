//! Damaged inputs and stored parts. Each must be refused, or be safe to use.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or another run.

mod catalogs;
mod checkpoints;
mod damage;
mod documents;
mod stored;
