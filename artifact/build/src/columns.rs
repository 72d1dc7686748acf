//! The columns that a policy uses, and whether they hold what it means.

use anyhow::{Result, bail, ensure};
use recogem_catalog::{Catalog, ColumnInfo, Kind, Schema};
use recogem_contract::{Contract, Policy, Value};
use serde_json::json;

/// The names of the columns that a policy or any of its profiles uses. A catalog is read before its
/// policy can be planned, so they come from the policy's keys.
pub fn policy_columns(policy: &Policy) -> Vec<String> {
    let top = json!(policy);
    let profiles = top["profiles"].as_object().into_iter().flat_map(|profiles| profiles.values());
    let mut names = Vec::new();
    for keys in profiles.chain([&top]) {
        names.extend(
            keys["filter"].as_object().into_iter().flat_map(|filter| filter.keys().cloned()),
        );
        let ranked_by = [&keys["boost"]["column"], &keys["shared_sid"]["order_by"]];
        names.extend(ranked_by.into_iter().filter_map(|name| Some(name.as_str()?.to_owned())));
    }
    names
}

/// Refuses uses of a column that a server could follow, but that cannot be what was meant. The gate
/// lets them pass, since versions that are stored already must open.
pub(crate) fn check_uses(contract: &Contract, schema: &Schema) -> Result<()> {
    let column = |name: &str| schema.find(name).ok().map(|at| &schema.kept[at]);
    for flow in &contract.flows {
        if let Some(info) = flow.shared.by.as_deref().and_then(column) {
            let (name, holds) = (&info.name, info.explained());
            ensure!(
                info.kind != Kind::Text || info.format.is_text(),
                "the policy's `shared_sid` orders by `{name}`, which holds {holds}, and so would go \
                 letter by letter. If that is meant, build the catalog with {}",
                declaring_text(info)
            );
        }
        for (name, condition) in flow.filter.iter().flat_map(|filter| &filter.0) {
            let Some(info) = column(name) else { continue };
            let mut values = condition.any_of.iter().chain(&condition.none_of).flat_map(|v| &v.0);
            if let Some(value) = values.find(|value| !info.takes(value)) {
                let advice = match value {
                    Value::Boolean(_) => {
                        "Write the column as true and false, or quote the value if it is text"
                    }
                    _ => "Write numbers with a decimal point, and dates as in 2026-01-31",
                };
                let (value, holds) = (json!(value), info.explained());
                bail!(
                    "the policy's `filter` compares `{name}` with {value}, but it holds {holds}. \
                     {advice}"
                );
            }
        }
    }
    Ok(())
}

/// Text must match exactly, so a filter that hides `de` would let an item with `DE` through.
pub(crate) fn check_lookalikes(contract: &Contract, catalog: &Catalog) -> Result<()> {
    let conditions =
        contract.flows.iter().flat_map(|flow| &flow.filter).flat_map(|filter| &filter.0);
    for (name, condition) in conditions {
        let Some(column) = catalog.column(name).ok().filter(|c| !c.info.format.is_text()) else {
            continue;
        };
        let values = condition.any_of.iter().chain(&condition.none_of).flat_map(|values| &values.0);
        if let Some(cell) = column.lookalike(&Vec::from_iter(values.map(Value::to_string))) {
            bail!(
                "the catalog has {cell:?} in `{name}`, and the policy's `filter` spells it \
                 otherwise, so the two do not match. Mend one, list both in the filter, or build \
                 the catalog with {}",
                declaring_text(&column.info)
            );
        }
    }
    Ok(())
}

fn declaring_text(ColumnInfo { name, private, .. }: &ColumnInfo) -> String {
    format!("`--{}columns {name}:text`", if *private { "private-" } else { "" })
}

/// Checks that a catalog which is kept has the columns of a new policy.
pub(crate) fn check_kept(policy: &Policy, schema: &Schema) -> Result<()> {
    for name in policy_columns(policy) {
        if let Err(why) = schema.find(&name) {
            bail!("{why}. The new policy uses it, so pass --catalog too, with a file that has it");
        }
    }
    Ok(())
}
