//! From a request to a query: its context, and the rules that its search must keep.

use std::{borrow::Borrow, mem, sync::Arc};

use prost::Message;
use recogem_api::v1::RecommendRequest;
use recogem_catalog::{Catalog, Selection};
use recogem_contract::{Boost, Flow, MAX_TOP_K, Mask};
use recogem_engine::{Events, MAX_EXCLUDED, Query, Rules, SidTree};
use recogem_version::Version;
use xxhash_rust::xxh3::Xxh3Default;

use crate::{
    Error,
    blocking::OnePerCore,
    candidates::Candidates,
    context::{Context, context, count},
    error::require,
    exclusions,
    items::{Wanted, boost_table},
    limits::{MAX_CANDIDATES, MAX_EXCLUDE, MAX_USER},
    profile::Choice,
};

/// A request with more values than this, or a quarter as many bytes of text, is read off the async
/// threads.
const LONG: usize = 4096;
/// So is a filter over more items than this.
const LARGE_CATALOG: usize = 1 << 16;

pub(crate) struct Prepared {
    pub query: Query,
    pub wanted: Wanted,
    /// How many of the request's items the catalog lacks.
    pub unknown: usize,
    pub candidates: Option<(Candidates, SidTree)>,
}

/// What an engine gets for a request, for benchmarks: its flow, its query and any SIDs to score.
pub async fn query_of(
    version: &Arc<Version>,
    request: RecommendRequest,
) -> Result<(usize, Query, Option<SidTree>), Error> {
    let choice = Choice::named(&version.plan.contract, &request.profile)?;
    let Prepared { query, candidates, .. } = prepare(version, choice, &Arc::new(request)).await?;
    Ok((choice.taken, query, candidates.map(|(_, sids)| sids)))
}

pub(crate) async fn prepare<V: Borrow<Version> + Send + Sync + 'static>(
    holder: &Arc<V>,
    choice: Choice,
    request: &Arc<RecommendRequest>,
) -> Result<Prepared, Error> {
    let (long, version, own) =
        (is_long(request), V::borrow(holder), (holder.clone(), request.clone()));
    let Search { mut query, mut wanted, unknown, selection } =
        compute(long, move || read(V::borrow(&own.0), choice, &own.1)).await?;
    let (catalog, excluded) = (&version.catalog, &mut query.rules.excluded);
    let boost = version.plan.contract.flows[choice.taken].boost.as_ref();
    if let Some(selection) = selection {
        let mask = mask(catalog, selection, boost).await;
        excluded.retain(|&rank| mask.allows(rank));
        wanted.mask = Some(mask);
    }
    if request.candidates.is_some() {
        // The request's rules only leave candidates out, so the engine gets none.
        let Rules { excluded, prefix, .. } = mem::take(&mut query.rules);
        let (wanted, own) = (Wanted { excluded, ..wanted }, (holder.clone(), request.clone()));
        return compute(long, move || {
            let (Version { catalog, plan, .. }, ids) = (V::borrow(&own.0), candidate_ids(&own.1));
            let flow = &plan.contract.flows[choice.taken];
            let candidates = Some(Candidates::new(catalog, flow, ids, &wanted, &prefix)?);
            Ok(Prepared { query, wanted, unknown, candidates })
        })
        .await;
    }
    if excluded.len() > MAX_EXCLUDED {
        let (items, filter, ranks) =
            (catalog.trie().items, wanted.mask.take(), mem::take(excluded));
        let table = boost.map(|boost| boost_table(catalog, boost).clone());
        let make = move || {
            let mask = Arc::new(exclusions::mask_without(items, filter.as_deref(), &ranks));
            if let Some(table) = table {
                table.tree(Some(&mask));
            }
            mask
        };
        wanted.mask = Some(compute(true, make).await);
    }
    (wanted.excluded, query.rules.mask) = (excluded.clone(), wanted.mask.clone());
    Ok(Prepared { query, wanted, unknown, candidates: None })
}

/// Runs `work` here, or off the async threads if it is `long`.
pub(crate) async fn compute<T: Send + 'static>(
    long: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    static THREADS: OnePerCore = OnePerCore::new();
    if long { THREADS.run(work).await } else { work() }
}

fn candidate_ids(request: &RecommendRequest) -> &[String] {
    request.candidates.as_ref().map_or(&[], |candidates| &candidates.items)
}

pub(crate) fn is_long(request: &RecommendRequest) -> bool {
    let columns = request.features.values().flat_map(|pathway| pathway.fields.values());
    let lists = [&request.history[..], &request.exclude, candidate_ids(request)];
    let values = lists.iter().map(|list| list.len()).chain(columns.map(count)).sum::<usize>();
    let slots = request.slots.values().map(Message::encoded_len).sum::<usize>();
    values > LONG || request.prompt().len() + slots > LONG / 4
}

/// A search without its mask, which is to be made from `selection`. Until then, the query may
/// exclude more items than an engine takes.
struct Search {
    query: Query,
    wanted: Wanted,
    unknown: usize,
    selection: Option<Selection>,
}

fn read(version: &Version, choice: Choice, request: &RecommendRequest) -> Result<Search, Error> {
    let (contract, catalog) = (&version.plan.contract, &version.catalog);
    // A request is judged by the flow that it asked for, and keeps that flow's rules.
    let (asked, flow) = (&contract.flows[choice.asked], &contract.flows[choice.taken]);
    let widest = asked.widest();
    let beam = request.beam.map_or(usize::MAX, |beam| beam as usize);
    require!(
        request.beam.is_none() || (1..=widest).contains(&beam),
        "`beam` must be from 1 to {widest}, the policy's widest"
    );
    require!(
        candidate_ids(request).len() <= MAX_CANDIDATES,
        "`candidates` is past the limit of {MAX_CANDIDATES} items"
    );
    let usual = if request.candidates.is_some() { MAX_CANDIDATES } else { flow.top_k };
    let top_k = request.top_k.map_or(usual, |top_k| top_k as usize);
    require!((1..=MAX_TOP_K).contains(&top_k), "`top_k` must be from 1 to {MAX_TOP_K}");
    require!(
        request.exclude.len() <= MAX_EXCLUDE,
        "`exclude` is past the limit of {MAX_EXCLUDE} items"
    );
    require!(request.user.len() <= MAX_USER, "`user` is past the limit of {MAX_USER} bytes");
    require!(request.id().len() <= MAX_USER, "`id` is past the limit of {MAX_USER} bytes");
    let selection = selection(catalog, asked, request)?;

    let Context { inputs, items, unknown } = context(version, request, choice.asked)?;
    let mut unwanted: Vec<_> = catalog.find_all(&request.exclude).into_iter().flatten().collect();
    if request.exclude_history.unwrap_or(asked.exclude_history) {
        let why = "`exclude_history` needs item IDs, which `prompt` and `input_ids` lack; set it to \
                   false, and list the items in `exclude`";
        unwanted.extend(items.ok_or_else(|| Error::Invalid(why.into()))?);
    }
    let ranks = exclusions::ranks(catalog, unwanted.into_iter());
    // A search with no trie knows no items, so they are left out of its ranking afterwards.
    let (excluded, late) = if flow.constrain { (ranks, Vec::new()) } else { (Vec::new(), ranks) };

    let logprobs = request.logprobs;
    let suffix = logprobs.then_some(flow.suffix.len());
    // Each SID that a search finds has an item that the request allows, or one of `late`.
    let sids = Some(top_k + late.len());
    let wanted = Wanted { top_k, logprobs: suffix, late, ..Wanted::default() };
    let seed = if flow.samples() { seed(flow, request, &inputs) } else { 0 };
    let rules =
        Rules { prefix: request.prefix.clone(), seed, top_k: sids, logprobs, ..Rules::default() };
    let mut query = Query { inputs, beam: beam.min(flow.widest()), rules };
    query
        .check(contract, flow, catalog.trie().items)
        .map_err(|why| Error::Invalid(why.to_string()))?;
    query.rules.excluded = excluded;
    Ok(Search { query, wanted, unknown, selection })
}

/// What meets the filters of the request and of its flow, if there is any filter.
fn selection(
    catalog: &Catalog,
    flow: &Flow,
    request: &RecommendRequest,
) -> Result<Option<Selection>, Error> {
    let own = request.checked_filter().map_err(Error::Invalid)?;
    require!(own.is_empty() || flow.constrain, "`filter` needs a policy with `constrain: true`");
    let filtered = flow.filter.iter().chain([&own]).any(|filter| !filter.is_empty());
    let selection = filtered.then(|| catalog.select_for_request(&own, flow.filter.as_ref()));
    selection.transpose().map_err(|why| Error::Invalid(format!("filter: {why}")))
}

/// The mask of the items in `selection`. In a large catalog it is made off the async threads,
/// together with the boost's tree, which the engine's thread would otherwise have to make.
async fn mask(catalog: &Arc<Catalog>, selection: Selection, boost: Option<&Boost>) -> Arc<Mask> {
    static THREADS: OnePerCore = OnePerCore::new();
    if catalog.available() <= LARGE_CATALOG {
        return catalog.mask(&selection);
    }
    let table = boost.map(|boost| boost_table(catalog, boost));
    if let Some(mask) = catalog.known_mask(&selection)
        && table.is_none_or(|table| table.has_tree(&mask))
    {
        return mask;
    }
    let (catalog, table) = (catalog.clone(), table.cloned());
    let make = move || {
        let mask = catalog.mask(&selection);
        if let Some(table) = table {
            table.tree(Some(&mask));
        }
        mask
    };
    THREADS.run(make).await
}

/// The seed for sampling. It depends only on the request and the policy, so every replica draws the same.
fn seed(flow: &Flow, request: &RecommendRequest, inputs: &[Events]) -> u32 {
    let mut hash = Xxh3Default::new();
    hash.update(&flow.seed.to_le_bytes());
    match request.seed {
        Some(seed) => hash.update(&seed.to_le_bytes()),
        None => {
            for Events { len, ids, dense } in inputs {
                hash.update(&(*len as u64).to_le_bytes());
                hash.update(bytemuck::cast_slice(ids));
                hash.update(bytemuck::cast_slice(dense));
            }
            hash.update(request.user.as_bytes());
        }
    }
    hash.digest() as u32
}
