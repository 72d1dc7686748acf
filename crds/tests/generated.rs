use std::{fs, path::Path};

use recogem_crds::GRDeployment;
use serde_json::{Value, json};

fn here() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_chart_holds_the_definition_that_the_types_give() {
    let committed = fs::read_to_string(here().join("../charts/recogem/files/grdeployment.yaml"));
    assert!(
        committed.unwrap() == recogem_crds::yaml(),
        "run `cargo run -- crds > charts/recogem/files/grdeployment.yaml`"
    );
}

#[test]
fn the_examples_are_read() {
    let examples: Vec<_> = fs::read_dir(here().join("examples")).unwrap().collect();
    assert!(!examples.is_empty());
    for example in examples {
        let text = fs::read_to_string(example.unwrap().path()).unwrap();
        serde_saphyr::from_str::<GRDeployment>(&text).unwrap();
    }
}

/// Checks that `new` has each number, text and boolean of `old`, in the same place.
fn assert_kept(old: &Value, new: &Value, path: &str) {
    match old {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(key, old)| assert_kept(old, &new[key], &format!("{path}.{key}")));
        }
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, old)| assert_kept(old, &new[at], path));
        }
        _ => assert_eq!(old, new, "{path}"),
    }
}

/// The API server drops any field that the definition does not name.
fn assert_named(value: &Value, schema: &Value, path: &str) {
    for item in value.as_array().into_iter().flatten() {
        assert_named(item, &schema["items"], path);
    }
    if schema["x-kubernetes-preserve-unknown-fields"] != true
        && schema["additionalProperties"].is_null()
    {
        for (key, inner) in value.as_object().into_iter().flatten() {
            let (schema, path) = (&schema["properties"][key], format!("{path}.{key}"));
            assert!(schema.is_object(), "the definition lacks {path}");
            assert_named(inner, schema, &path);
        }
    }
}

#[test]
fn a_resource_of_each_release_opens_and_loses_no_field() {
    let definition: Value = serde_saphyr::from_str(&recogem_crds::yaml()).unwrap();
    let schema = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    for text in [
        include_str!("../../tests/release-0.1/grdeployment.yaml"),
        include_str!("../../tests/release-0.2/grdeployment.yaml"),
    ] {
        let resource: GRDeployment = serde_saphyr::from_str(text).unwrap();
        let old: Value = serde_saphyr::from_str(text).unwrap();
        assert_kept(&old, &json!(resource), "");
        for part in ["spec", "status"] {
            assert_named(&old[part], &schema["properties"][part], part);
        }
    }
}
