//! What a model takes from a newer version's catalog.
//!
//! It takes the whole catalog if that passes the gate with it and has the SIDs that it was trained
//! on. Otherwise, as after a new quantizer, it keeps its own catalog and hides the items that the
//! newer one has withdrawn. The choice rests on the two versions alone, so all servers agree.

use recogem_catalog::Catalog;

use crate::{Error, Manifest, Part};

/// Of a larger catalog, about this many evenly spaced items are compared.
const SAMPLE: usize = 20_000;

/// Whether `newer`, the catalog of `other`, comes from the same quantizer as the model's `own`.
pub fn same_sids(model: &Manifest, own: &Catalog, other: &Manifest, newer: &Catalog) -> bool {
    // A catalog that was published with these weights fits them. If both have a `sid_space`, the
    // gate has compared the two.
    if model.weights == other.weights
        || model.sid_space.is_some() && other.catalog.sid_space.is_some()
    {
        return true;
    }
    let drift = own.drift(newer, SAMPLE);
    2 * drift.remapped < drift.compared - drift.dropped
}

/// `own`, with every item unavailable that `newer` lacks or has as unavailable.
pub(crate) fn hide_withdrawn(own: &Catalog, newer: &Catalog) -> Result<Catalog, Error> {
    // Its codes are another model's, so any code will do, but its index must be sound.
    newer.check_structure().map_err(|why| Part::Catalog.error(why))?;
    let offered = |item| newer.find(own.id(item)).and_then(|found| newer.rank(found)).is_some();
    let left = own.without(|item| !offered(item));
    if left.available() == 0 {
        let why = "the newest catalog has other SIDs than this model, and none of its items";
        return Err(Part::Pairing.error(why));
    }
    Ok(left)
}
