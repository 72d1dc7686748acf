//! A server's memory over swaps of its weights. The test has a process to itself.
#![cfg(target_os = "linux")]

use std::{
    fs,
    sync::{Arc, Barrier},
};

use recogem_runtime::blocking;
use recogem_testing::{models, spy::Spy};

const THREADS: usize = 32;

fn anonymous_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// Reading a store leaves a server with many idle threads. Each would keep the memory of any
/// version that it staged.
async fn start_idle_threads() {
    let barrier = Arc::new(Barrier::new(THREADS));
    let meet = |barrier: Arc<Barrier>| blocking::run(move || barrier.wait());
    futures::future::join_all(vec![barrier; THREADS].into_iter().map(meet)).await;
}

#[tokio::test]
async fn swaps_among_many_idle_threads_leave_memory_flat() {
    let versions = ["a", "b"].map(models::with_many_weights);
    let weights: usize = versions[0].weights.values().map(|tensor| tensor.bytes.len()).sum();
    let (_, runtime) = Spy::serving(versions[1].clone()).await;
    start_idle_threads().await;
    let mut footprints = Vec::new();
    for version in versions.iter().cycle().take(THREADS) {
        // This waits until the dropped version is freed, so two are held at each measurement.
        runtime.activate(version.clone()).await.unwrap();
        footprints.push(anonymous_bytes());
        runtime.retain(&[]);
    }
    let grown = footprints[THREADS - 1].saturating_sub(footprints[3]);
    assert!(grown < weights / 2, "{grown} bytes more, with {weights} in a version: {footprints:?}");
}
