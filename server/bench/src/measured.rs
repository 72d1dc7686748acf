//! The figures of one batch size, and their tables.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use recogem_engine::benchmark::Timing;
use serde::Serialize;

use crate::floor;

#[derive(Debug, Serialize)]
pub struct Measured {
    /// The file of real requests, or `None` for random contexts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests: Option<String>,
    pub batch: usize,
    /// The mean context tokens of a request.
    pub context: usize,
    /// The mean rows that a request's steps ran, if the engine counts them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<f64>,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub qps: f64,
    /// Matrix TFLOP/s, with every beam counted as alive. Like the floor, it is only for random contexts.
    pub tflops: Option<f64>,
    /// On an H100, from the model's FLOPs and the bytes of its weights.
    pub floor_ms: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kernels: Vec<Share>,
}

/// All launches of one kernel in one step, each timed apart and so without their usual overlap.
#[derive(Debug, Serialize)]
pub struct Share {
    /// `None` in the context part.
    pub step: Option<usize>,
    pub class: &'static str,
    pub kernel: String,
    #[serde(flatten)]
    pub cost: Cost,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Cost {
    pub launches: usize,
    pub ms: f64,
    /// On an H100, from each launch's FLOPs and bytes.
    pub floor_ms: f64,
}

impl Cost {
    /// The sum for each key.
    fn by<K: Ord>(costs: impl Iterator<Item = (K, Self)>) -> BTreeMap<K, Self> {
        let mut sums = BTreeMap::<K, Self>::new();
        for (key, cost) in costs {
            let sum = sums.entry(key).or_default();
            sum.launches += cost.launches;
            sum.ms += cost.ms;
            sum.floor_ms += cost.floor_ms;
        }
        sums
    }
}

impl Share {
    pub(crate) fn of(timings: Vec<Timing>) -> Vec<Self> {
        let cost = |Timing { step, class, kernel, ms, flops, fp8, bytes }| {
            let floor_ms = floor::ms(flops, fp8, bytes);
            ((step, class, kernel), Cost { launches: 1, ms: ms.into(), floor_ms })
        };
        let share = |((step, class, kernel), cost)| Self { step, class, kernel, cost };
        Cost::by(timings.into_iter().map(cost)).into_iter().map(share).collect()
    }
}

/// Shows each class by step, then each kernel, the furthest above its floor first.
pub struct Breakdown<'a>(pub &'a [Share]);

impl fmt::Display for Breakdown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shares = || self.0.iter();
        let steps = BTreeSet::from_iter(shares().map(|share| share.step));
        let cells = Cost::by(shares().map(|share| ((share.class, share.step), share.cost)));
        write!(f, "{:18}", "ms")?;
        for step in &steps {
            write!(f, "{:>9}", step.map_or("context".into(), |step| format!("step {step}")))?;
        }
        writeln!(f, "      all  H100 floor")?;
        for (class, all) in Cost::by(shares().map(|share| (share.class, share.cost))) {
            write!(f, "{class:18}")?;
            for &step in &steps {
                write!(f, "{:9.3}", cells.get(&(class, step)).map_or(0.0, |cell| cell.ms))?;
            }
            writeln!(f, "{:9.3}{:12.3}", all.ms, all.floor_ms)?;
        }

        let kernels = Cost::by(shares().map(|share| (&share.kernel, share.cost)));
        let mut kernels = Vec::from_iter(kernels);
        kernels.sort_by(|(_, a), (_, b)| (b.ms - b.floor_ms).total_cmp(&(a.ms - a.floor_ms)));
        writeln!(f, "\n     ms  H100 floor  launches  kernel")?;
        kernels.iter().try_for_each(|(kernel, Cost { launches, ms, floor_ms })| {
            writeln!(f, "{ms:7.3}{floor_ms:12.3}{launches:10}  {kernel}")
        })
    }
}
