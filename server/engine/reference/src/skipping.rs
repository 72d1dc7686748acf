//! A floor from `top_k` skips rows, and changes no result.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use recogem_engine::{
    Artifacts, Device, Error, Model, Query, Ranking, Scoring,
    benchmark::{BenchDevice, BenchModel},
};

use crate::{Sizes, check_random_cases};

/// Counts the rows that a device's models run.
struct Counting<'a> {
    device: &'a dyn BenchDevice,
    rows: Arc<AtomicU64>,
    /// Whether the engine is told that every request wants its whole beam.
    hides_top_k: bool,
}

struct Counted {
    model: Box<dyn BenchModel>,
    rows: Arc<AtomicU64>,
    hides_top_k: bool,
}

impl Device for Counting<'_> {
    fn name(&self) -> String {
        self.device.name()
    }

    fn stage(&self, artifacts: &Artifacts) -> Result<Box<dyn Model>, Error> {
        let model = self.device.stage_for(artifacts, &[])?;
        Ok(Box::new(Counted { model, rows: self.rows.clone(), hides_top_k: self.hides_top_k }))
    }
}

impl Model for Counted {
    fn search(&self, flow: usize, queries: &[&Query]) -> Result<Vec<Ranking>, Error> {
        let mut queries = Vec::from_iter(queries.iter().copied().cloned());
        queries.iter_mut().filter(|_| self.hides_top_k).for_each(|query| query.rules.top_k = None);
        self.model.search(flow, &Vec::from_iter(&queries))
    }

    fn score(&self, flow: usize, batch: &[Scoring]) -> Result<Vec<Ranking>, Error> {
        self.model.score(flow, batch)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.rows.fetch_add(self.model.rows().unwrap(), Relaxed);
    }
}

/// Compares requests for a few results of a wide beam with the reference. They must run fewer rows
/// than they do if the engine is not told their `top_k`.
pub fn check_floor(device: &dyn BenchDevice, requests: usize, seeds: Range<u64>) {
    let (levels, codes, beam, items) = (2..=4, 8..=40, 40..=120, 500..=3000);
    let sizes = Sizes { levels, codes, beam, items, requests, top_k: 8, ..Sizes::SMALL };
    let [floored, plain] = [false, true].map(|hides_top_k| {
        let device = Counting { device, rows: Arc::default(), hides_top_k };
        println!("{:?}", check_random_cases(&device, &sizes, seeds.clone()));
        device.rows.load(Relaxed)
    });
    println!("{floored} rows, and {plain} with no floor");
    assert!(10 * floored < 9 * plain);
}
