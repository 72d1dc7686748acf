//! A cached context gives the answer of a computed one, bit for bit.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use recogem_contract::{Contract, Digest, Mask, Trie};
use recogem_engine::{
    Artifacts, ContextUsage, Device, Events, Model, Query, Ranking, Rules, Scoring, SidTree,
};

/// Forty SIDs of three levels of five codes, which differ with `number`.
pub fn small_catalog(number: u32) -> Vec<[u32; 3]> {
    (0..40).map(|i| [i / 8, i % 8 / 2, i % 2 + number]).collect()
}

/// A random query that uses the cache, with up to `len` events in each input.
pub fn fresh_query(contract: &Contract, seed: u64, len: usize) -> Query {
    let rules = Rules { reuses_context: true, logprobs: true, ..Rules::default() };
    Query { rules, ..Query::synthetic(contract, seed, |_| len) }
}

/// `query` with the first `len` events of its first input taken from `from`.
pub fn starting_like(mut query: Query, from: &Query, len: usize) -> Query {
    let (Events { ids, len: own, .. }, from) = (&mut query.inputs[0], &from.inputs[0]);
    let words = len.min(*own).min(from.len) * ids.len().checked_div(*own).unwrap_or(0);
    ids[..words].copy_from_slice(&from.ids[..words]);
    query
}

/// Sends new, repeated and branching contexts with random rules to two sets of weights of one plan, and
/// to two catalogs. Each batch is searched or scored with the cache and without it. The cache must
/// be hit, and stay within `limit`.
pub fn check_cached_traffic(device: &dyn Device, weights: [&Artifacts; 2], limit: u64, seed: u64) {
    let (contract, rng) = (&weights[0].plan.contract, &mut StdRng::seed_from_u64(seed));
    let versions = [(0, 0), (0, 1), (1, 0)].map(|(which, catalog)| {
        let (sids, catalog) = (small_catalog(catalog), Digest::of(&catalog.to_le_bytes()));
        let trie = Trie::from_sorted(3, sids.iter().map(|sid| &sid[..]));
        let version = Artifacts { trie, catalog, filterable: true, ..weights[which].clone() };
        (device.stage(&version).unwrap(), version, sids)
    });
    let usage = || device.context_cache().unwrap().usage();
    let longest = contract.inputs.iter().map(|input| input.max_len).max().unwrap();
    let (before, mut sent) = (usage(), vec![fresh_query(contract, 0, longest)]);
    for round in 0..60 {
        let ((model, version, sids), number) =
            (versions.choose(rng).unwrap(), rng.random_range(0..contract.flows.len()));
        let (flow, scores) = (&contract.flows[number], round % 3 == 0);
        let mut batch = Vec::new();
        for _ in 0..1 + round % contract.max_batch {
            let earlier = sent[sent.len().saturating_sub(5)..].choose(rng).unwrap();
            let new = fresh_query(contract, rng.random(), rng.random_range(0..=longest));
            let mut query = match rng.random_range(0..4) {
                0 => new,
                1 => starting_like(new, earlier, rng.random_range(0..longest)),
                _ => earlier.clone(),
            };
            sent.push(query.clone());
            if flow.constrain && !scores && rng.random() {
                let hidden = rng.random_range(1..4);
                query.rules.mask = Some(Mask::from_fn(40, |rank| rank % 4 != hidden).into());
                (query.rules.excluded, query.beam) = (vec![0, 4], rng.random_range(1..9));
            }
            batch.push(query);
        }
        let sids = sids.iter().step_by(7).map(|sid| &sid[..]);
        let sids = scores.then(|| SidTree::new(&version.trie, flow, sids).unwrap());
        let found = answer(&**model, number, &batch, sids.as_ref());
        batch.iter_mut().for_each(|query| query.rules.reuses_context = false);
        let expected = answer(&**model, number, &batch, sids.as_ref());
        assert!(expected.iter().all(|ranking| !ranking.scores.is_empty()));
        assert_eq!(found, expected, "seed {seed}, round {round}");
        assert!(usage().bytes <= limit);
    }
    let ContextUsage { tokens, reused, .. } = usage();
    let (tokens, reused) = (tokens - before.tokens, reused - before.reused);
    assert!(tokens / 10 < reused && reused < tokens, "seed {seed}: {reused} of {tokens}");
}

fn answer(model: &dyn Model, flow: usize, batch: &[Query], sids: Option<&SidTree>) -> Vec<Ranking> {
    match sids {
        Some(sids) => {
            model.score(flow, &Vec::from_iter(batch.iter().map(|query| Scoring { query, sids })))
        }
        None => model.search(flow, &Vec::from_iter(batch)),
    }
    .unwrap()
}
