//! A catalog that was changed in place equals one that was built from the changed file.

use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};
use recogem_catalog::{Catalog, Listing};
use serde_json::json;

use crate::{common::listing, index::levels};

#[derive(Debug, Clone)]
struct Row {
    id: u32,
    sid: Vec<u32>,
    available: bool,
    price: Option<i32>,
    tags: Vec<u8>,
}

/// Rows with distinct IDs, the first of them available. A SID ends at its first 0, so none is a
/// prefix of another.
fn rows(most: usize) -> impl Strategy<Value = Vec<Row>> {
    let price = option::of(prop_oneof![0..2, -20..20]);
    let tags = vec(prop_oneof![0..2u8, 0..40u8], 0..3);
    let row = (0..200u32, vec(0..4u32, 4), prop::bool::weighted(0.8), price, tags);
    vec(row, 1..most).prop_map(|rows| {
        let mut rows = rows.into_iter().fold(Vec::new(), |rows, row| {
            let (id, mut sid, available, price, tags) = row;
            sid.truncate(sid.iter().position(|&code| code == 0).map_or(4, |end| end + 1));
            replaced(rows, &[Row { id, sid, available, price, tags }])
        });
        rows[0].available = true;
        rows[0].tags.push(0);
        rows
    })
}

fn replaced(mut rows: Vec<Row>, update: &[Row]) -> Vec<Row> {
    for new in update {
        match rows.iter_mut().find(|row| row.id == new.id) {
            Some(row) => *row = new.clone(),
            None => rows.push(new.clone()),
        }
    }
    rows
}

fn built(rows: &[Row]) -> Catalog {
    let line = |Row { id, sid, available, price, tags }: &Row| {
        let tags: Vec<_> = tags.iter().map(|tag| format!("tag{tag}")).collect();
        let row =
            json!({"pid": id, "sid": sid, "available": available, "price": price, "tags": tags});
        format!("{row}\n")
    };
    listing(rows.iter().map(line).collect::<String>()).unwrap().index(4).unwrap()
}

/// The index is compared byte by byte. A column may keep values that no item has, so it is compared
/// by all that can be asked of it.
fn assert_same(changed: &Catalog, built: &Catalog) {
    // A changed catalog is taken to be sound, so its parts are opened anew for the check.
    let reopened = Catalog::from_parts(4, changed.schema().clone(), changed.parts().clone());
    reopened.unwrap().check(&levels(4, 4)).unwrap();
    for (name, part) in built.parts().iter().filter(|(name, _)| !name.starts_with("column.")) {
        assert_eq!(&changed.parts()[name], part, "{name}");
    }
    let prices = (-20..20).map(|price| json!({"price": price}));
    let tags = (0..40).map(|tag| json!({"tags": format!("tag{tag}")}));
    let others = ["price", "tags"].map(|name| json!({name: {"exists": false}}));
    for filter in prices.chain(tags).chain(others).chain([json!({"price": {"gt": -9, "lt": 12}})]) {
        let filter = serde_json::from_value(filter).unwrap();
        let [changed, built] = [changed, built].map(|c| c.mask(&c.select([&filter]).unwrap()));
        assert_eq!(changed.bits(), built.bits(), "{filter:?}");
    }
    let [changed, built] = [changed, built].map(|catalog| {
        let price = catalog.column("price").unwrap();
        let mut ranks = Vec::from_iter(0..catalog.available() as u32);
        ranks.sort_by_key(|&rank| price.order(false)(rank));
        (ranks, &price.boost_table(true).edges)
    });
    assert_eq!(changed, built);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn withdrawing_gives_what_a_build_would(mut rows in rows(200), gone in vec(0..6, 200), share in 0..7) {
        let is_gone = |item: u32| item > 0 && gone[item as usize] < share;
        let changed = built(&rows).without(is_gone);
        (0..).zip(&mut rows).for_each(|(item, row)| row.available &= !is_gone(item));
        assert_same(&changed, &built(&rows));
    }

    #[test]
    fn updating_gives_what_a_build_would(base in rows(200), first in rows(40), second in rows(40)) {
        let expected = built(&replaced(replaced(base.clone(), &first), &second));
        let [base, first, second] = [base, first, second].map(|rows| built(&rows));
        assert_same(&base.updated(&first).unwrap().updated(&second).unwrap(), &expected);
        assert_same(&base.updated(&first.updated(&second).unwrap()).unwrap(), &expected);
    }
}

#[test]
fn a_catalog_without_any_item_still_knows_them() {
    let listing = Listing::from_items([("a", [0, 1]), ("b", [1, 1])]).unwrap();
    let none = listing.with_column("c", ["1", "2"]).index(2).unwrap().without(|_| true);
    none.check(&levels(2, 2)).unwrap();
    assert_eq!((none.available(), none.sid_of("b")), (0, Some(&[1, 1][..])));
}

#[test]
fn a_changed_catalog_is_still_checked_for_codes_that_the_model_lacks() {
    let of = |id, sid| Listing::from_items([(id, sid)]).unwrap().index(2).unwrap();
    let changed = of("a", [0, 1]).updated(&of("b", [0, 2])).unwrap();
    assert!(changed.check(&levels(2, 3)).is_ok() && changed.check(&levels(3, 3)).is_err());
    assert!(changed.check(&levels(2, 2)).unwrap_err().to_string().contains("code 2"));
}

#[test]
fn an_update_may_not_leave_one_sid_a_prefix_of_another() {
    let of = |items: &[(&str, &[u32])]| {
        Listing::from_items(items.iter().copied()).unwrap().index(3).unwrap()
    };
    let base = of(&[("short", &[0, 1]), ("long", &[1, 1, 1])]);
    for (sid, other) in [(&[0, 1, 2][..], "[0, 1] of item \"short\""), (&[1], "of item \"long\"")] {
        let error = base.updated(&of(&[("new", sid)])).unwrap_err().to_string();
        assert!(error.contains(other) && error.contains("of item \"new\""), "{error}");
    }
    let both = base.updated(&of(&[("short", &[0, 1, 0]), ("new", &[0, 1, 1])])).unwrap();
    assert_eq!([both.items(&[0, 1, 0]), both.items(&[0, 1, 1])], [[0], [2]]);
}
