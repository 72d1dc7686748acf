//! A version's way from a checkpoint through a store to a pod's folder.

mod azurite;
mod backend;
mod bad_input;
mod catalog_updates;
mod channels;
mod checkpoints;
mod columns;
mod common;
mod copying;
mod counting;
mod derived;
mod faults;
mod faulty;
mod format;
mod fuzz;
mod gc;
mod minio;
mod network;
mod prompts;
mod races;
mod release_0_2;
mod signing;
mod slots;
mod transfers;
mod updates;
