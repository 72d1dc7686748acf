//! `world` puts the real decision code in a model of pods and a network. `proof` searches that
//! model for a broken promise. The other tests walk it, as a `story`, through what the manual says.

mod analysis;
mod catalogs;
mod crashes;
mod fuzz;
mod models;
mod pod;
mod promises;
mod proof;
mod recovery;
mod rules;
mod story;
mod world;
