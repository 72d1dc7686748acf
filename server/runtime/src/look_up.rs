//! Translates between item IDs and SIDs.

use std::sync::Arc;

use recogem_api::v1::{Items, LookupRequest, LookupResponse, Sid};
use recogem_version::Version;

use crate::{
    blocking::OnePerCore,
    error::{Error, require},
    limits::{MAX_CANDIDATES, MAX_LIST},
    memory::{AnswerMemory, VALUE},
    served::Names,
    staged::Staged,
};

/// Looks up off the async threads, and reserves the answer's memory. The caller sets the epoch.
pub(crate) async fn look_up(
    staged: Arc<Staged>,
    request: LookupRequest,
    memory: &impl AnswerMemory,
) -> Result<LookupResponse, Error> {
    static THREADS: OnePerCore = OnePerCore::new();
    let response = THREADS.run(move || translate(&staged.version, &request)).await?;
    let ids = response.items.iter().flat_map(|of_sid| &of_sid.items);
    let lists = response.sids.len() + response.items.len();
    let bytes = 2 * (lists * VALUE + ids.map(|id| VALUE + id.len()).sum::<usize>());
    memory.reserve_answer(bytes).await?;
    Ok(response)
}

/// A look-up in a version that need not be staged. Its epoch is 0.
pub fn translate(version: &Version, request: &LookupRequest) -> Result<LookupResponse, Error> {
    let (catalog, levels) = (&version.catalog, version.catalog.levels());
    require!(
        request.items.len().max(request.sids.len()) <= MAX_CANDIDATES,
        "a look-up is past the limit of {MAX_CANDIDATES} items or SIDs"
    );
    if let Some(at) = request.sids.iter().position(|sid| !(1..=levels).contains(&sid.codes.len())) {
        return Err(Error::Invalid(format!("`sids[{at}]` must have from 1 to {levels} codes")));
    }
    let ranks = Vec::from_iter(request.sids.iter().map(|sid| catalog.trie().ranks_of(&sid.codes)));
    require!(
        ranks.iter().map(ExactSizeIterator::len).sum::<usize>() <= MAX_LIST,
        "these SIDs are past the limit of {MAX_LIST} items together; look up fewer at once"
    );
    let items = ranks.into_iter().map(|ranks| {
        let numbers = Vec::from_iter(ranks.map(|rank| catalog.item_at(rank)));
        Items { items: catalog.ids_of(&numbers).map(Into::into).collect() }
    });
    let sid = |item: Option<u32>| Sid {
        codes: item.map_or(Vec::new(), |item| catalog.sid(item).to_vec()),
    };
    let (items, sids) =
        (items.collect(), catalog.find_all(&request.items).into_iter().map(sid).collect());
    let Names { version, digest, catalog, catalog_digest } = Names::of(version);
    Ok(LookupResponse { version, digest, catalog, catalog_digest, epoch: 0, sids, items })
}
