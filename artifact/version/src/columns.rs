//! Whether a catalog has the columns that a policy uses.

use recogem_catalog::{Catalog, Schema};
use recogem_contract::{Contract, Flow};

/// A boost larger than this could make a score infinite.
const MAX_BOOST: f64 = 1e30;

/// A column as a policy uses it.
struct Use<'a> {
    key: &'static str,
    column: &'a str,
    needs_numbers: bool,
    takes_lists: bool,
}

fn uses(flow: &Flow) -> impl Iterator<Item = Use<'_>> {
    let used =
        |key, column, needs_numbers, takes_lists| Use { key, column, needs_numbers, takes_lists };
    let conditions = flow.filter.iter().flat_map(|filter| &filter.0);
    conditions
        .map(move |(column, condition)| used("filter", column, condition.bounds().is_some(), true))
        .chain(flow.boost.iter().map(move |boost| used("boost", &boost.column, true, false)))
        .chain(flow.shared.by.iter().map(move |column| used("shared_sid", column, false, false)))
}

fn error_in(flow: &Flow, key: &str, why: impl std::fmt::Display) -> String {
    match &*flow.name {
        Flow::DEFAULT => format!("the policy's `{key}`: {why}"),
        profile => format!("the `{key}` of profile `{profile}`: {why}"),
    }
}

/// Checks that each column which the policy uses is there, and is of a kind that suits the use.
/// The manifest alone can tell.
pub(crate) fn check_named(contract: &Contract, schema: &Schema) -> Result<(), String> {
    for flow in &contract.flows {
        for Use { key, column, needs_numbers, takes_lists } in uses(flow) {
            let found =
                &schema.kept[schema.find(column).map_err(|why| error_in(flow, key, why))?];
            if needs_numbers {
                found.require_numbers().map_err(|why| error_in(flow, key, why))?;
            }
            if found.list && !takes_lists {
                let why =
                    format!("`{column}` holds {found}, but this needs one value for each item");
                return Err(error_in(flow, key, why));
            }
        }
    }
    Ok(())
}

/// Checks the policy's filters and boosts against the columns' values. A profile's filter may leave
/// nothing, as one for a sale does between sales, but the default's may not.
pub(crate) fn check_values(contract: &Contract, catalog: &Catalog) -> Result<(), String> {
    for flow in &contract.flows {
        let selection =
            catalog.select(&flow.filter).map_err(|why| error_in(flow, "filter", why))?;
        if flow.name == Flow::DEFAULT
            && flow.filter.is_some()
            && catalog.mask(&selection).allowed() == 0
        {
            return Err(error_in(flow, "filter", "no available item meets it"));
        }
    }
    check_boosts(contract, catalog)
}

pub(crate) fn check_boosts(contract: &Contract, catalog: &Catalog) -> Result<(), String> {
    for flow in &contract.flows {
        let Some(boost) = &flow.boost else { continue };
        let weight = flow.steps.iter().map(|step| step.parts.boost.get()).fold(1.0, f32::max);
        let largest =
            catalog.column(&boost.column).map_err(|why| error_in(flow, "boost", why))?.magnitude();
        if largest * f64::from(weight) > MAX_BOOST {
            let why =
                format!("`{}` has a value of {largest:e}, too large for a score", boost.column);
            return Err(error_in(flow, "boost", why));
        }
    }
    Ok(())
}
