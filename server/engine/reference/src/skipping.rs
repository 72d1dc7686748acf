//! A floor from `top_k` skips rows, and changes no result.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use recogem_engine::{
    Artifacts, Device, Error, Model, Query, Ranking, Scoring,
    benchmark::{BenchDevice, BenchModel},
};

use crate::{Sizes, check_random_cases};

/// For each batch, the rows that it ran, and those that it runs if the engine is not told its `top_k`.
type Rows = Vec<[u64; 2]>;

struct Counting<'a>(&'a dyn BenchDevice, Arc<Mutex<Rows>>);
struct Counted(Box<dyn BenchModel>, Arc<Mutex<Rows>>);

impl Device for Counting<'_> {
    fn name(&self) -> String {
        self.0.name()
    }

    fn stage(&self, artifacts: &Artifacts) -> Result<Box<dyn Model>, Error> {
        Ok(Box::new(Counted(self.0.stage_for(artifacts, &[])?, self.1.clone())))
    }
}

impl Model for Counted {
    fn search(&self, flow: usize, queries: &[&Query]) -> Result<Vec<Ranking>, Error> {
        let mut whole = Vec::from_iter(queries.iter().copied().cloned());
        whole.iter_mut().for_each(|query| query.rules.top_k = None);
        let rows = || self.0.rows().unwrap();
        let (before, rankings, between) = (rows(), self.0.search(flow, queries), rows());
        self.0.search(flow, &Vec::from_iter(&whole))?;
        self.1.lock().unwrap().push([between - before, rows() - between]);
        rankings
    }

    fn score(&self, flow: usize, batch: &[Scoring]) -> Result<Vec<Ranking>, Error> {
        self.0.score(flow, batch)
    }
}

/// Compares requests for a few results of a wide beam with the reference, and counts their rows.
pub fn check_floor(device: &dyn BenchDevice, requests: usize, seeds: Range<u64>) -> Rows {
    let (levels, codes, beam, items) = (2..=4, 8..=40, 40..=120, 500..=3000);
    let sizes = Sizes { levels, codes, beam, items, requests, top_k: 8, ..Sizes::SMALL };
    let device = Counting(device, Arc::default());
    println!("{:?}", check_random_cases(&device, &sizes, seeds));
    std::mem::take(&mut device.1.lock().unwrap())
}
