//! What people expect of any operator.

use recogem_demo::Load;
use serde_json::{Value, json};

use super::site::{
    IMAGE, ROOT, SYSTEM, Site, ask_operators, command, eventually, helm_install, run, with_input,
};
use crate::{
    common::{Run, recogem},
    fleet::{pods::soon, shop::Shop},
};

#[test]
#[ignore = "needs the local cluster"]
fn a_wrong_spec_is_refused_at_apply_or_explained_in_the_status() {
    let site = Site::new("specs");
    site.kubectl("apply --dry-run=server -f crds/examples -f tests/release-0.1/grdeployment.yaml");
    assert!(site.kubectl("explain grdeployment.spec.rollout.canary").contains("share of users"));
    let good = site.resource(json!({"artifact": {"version": "v1"}}));
    for (path, value, complaint) in [
        ("metadata.name", json!("1.feed"), "becomes a Service's"),
        ("spec.device", json!("gpu"), "supported values"),
        ("spec.replicas", json!(-1), "greater than or equal to 0"),
        ("spec.replicas", json!(1u64 << 40), "less than or equal"),
        ("spec.artifact.channel", json!("prod"), "exactly one of"),
        ("spec.artifact.version", json!("../v1"), "should match"),
        ("spec.artifact.store", json!("models/feed"), "absolute path"),
        ("spec.rollout.canary", json!([{"percent": 50}, {"percent": 5}]), "above the one before"),
        ("spec.pod.hostNetwork", json!(true), "unknown field"),
        ("spec.pod.sidecar.volumes", json!([{"mountPath": "/x"}]), "exactly one of"),
    ] {
        let mut wrong = good.clone();
        *path.split('.').fold(&mut wrong, |at, key| &mut at[key]) = value;
        let error = with_input("kubectl apply -f -", &wrong).fails();
        assert!(error.contains(complaint), "{path}: {error}");
    }

    let says = |kind: &str, text: &str| {
        site.until(text, |status| status.holds(kind).is_some_and(|c| c.message.contains(text)));
    };
    site.kubectl("create service clusterip feed --tcp=80");
    site.apply(json!({"artifact": {"version": "v1"}, "pod": {"affinity": {"nodeAfinity": {}}}}));
    says("Stalled", "Service feed exists and is not the operator's");
    site.kubectl("delete service feed");
    says("Stalled", "nodeAfinity");
    site.apply(json!({"artifact": {"version": "v1"}, "pod": {"server": {"args": ["--wrong"]}}}));
    says("Stalled", "v1");
    site.shop.publish("v1");
    says("Reconciling", "server: CrashLoopBackOff");
    // Pods that crash do not keep the fix out.
    site.apply(json!({"artifact": {"version": "v1"}}));
    site.until("the fix", |status| status.holds("Ready").is_some());
    let mut moved = good.clone();
    moved["spec"]["artifact"]["store"] = "/models".into();
    assert!(with_input("kubectl apply -f -", &moved).fails().contains("cannot change"));

    let may = |what: &str| {
        let operator = format!("system:serviceaccount:{SYSTEM}:recogem-operator");
        let line = format!("kubectl auth can-i -n {} --as {operator} {what}", site.namespace);
        command(&line).output().unwrap().status.success()
    };
    assert!(may("get secret/recogem-control") && !may("get secret/models") && !may("list secrets"));

    site.kubectl("delete grd feed");
    let left = || site.kubectl("get deployment,service,pdb,secret -o name");
    eventually("its objects to go with it", || (left() == "secret/models\n").then_some(()));
    assert!(!ask_operators("/metrics").concat().contains(&site.namespace));

    // A leader that may not list what it watches says so, and is not ready.
    run(&format!("kubectl delete clusterrolebinding recogem-operator-{SYSTEM}"));
    run(&format!("kubectl -n {SYSTEM} delete pods --all"));
    let blind = r#"recogem_operator_watch_errors_total{kind="Pod"}"#;
    eventually(blind, || ask_operators("/metrics").concat().contains(blind).then_some(()));
    assert_eq!(ask_operators("/readyz"), [""]);
    helm_install("");
}

#[test]
#[ignore = "needs the local cluster"]
fn a_store_on_a_volume_gives_only_signed_versions_even_after_a_new_authority() {
    let site = Site::new("volume");
    let (shop, keys) = (Shop::new(), format!("{ROOT}/artifact/build/tests/fixtures/keys"));
    shop.publish("v1");
    let mut build = shop.command("build");
    build
        .args(["v2", "--catalog=catalog.json", "--version=v2", &format!("--sign-key={keys}/a.pem")])
        .succeeds();
    run(&format!("chmod -R a+rX {}", shop.url));
    let (name, size) = (&site.namespace, json!({"storage": "1Gi"}));
    for (kind, spec) in [
        (
            "PersistentVolume",
            json!({"accessModes": ["ReadOnlyMany"], "capacity": size, "hostPath": {"path": shop.url}}),
        ),
        (
            "PersistentVolumeClaim",
            json!({"accessModes": ["ReadOnlyMany"], "resources": {"requests": size}, "volumeName": name}),
        ),
    ] {
        let object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": name}, "spec": spec});
        with_input("kubectl apply -f -", &object).succeeds();
    }
    let key = std::fs::read_to_string(format!("{keys}/a.pub")).unwrap();
    let pod = json!({"sidecar": {"volumes": [{"mountPath": "/models", "claim": name}]}});
    let mut resource =
        site.resource(json!({"artifact": {"version": "v1", "publicKey": key}, "pod": pod}));
    resource["spec"]["artifact"]["store"] = "/models".into();
    with_input("kubectl apply -f -", &resource).succeeds();
    site.until("a refusal", |status| {
        status.holds("Stalled").is_some_and(|c| c.message.contains("sign"))
    });

    let (pod, secret) =
        (site.pods()[0]["metadata"]["uid"].take(), site.get("secret recogem-control"));
    run(&format!("kubectl -n {SYSTEM} delete secret recogem-operator"));
    run(&format!("kubectl -n {SYSTEM} delete pods --all"));
    site.patch(json!({"artifact": {"version": "v2"}}));
    assert!(site.rollout("status").succeeds().contains("Serving:     v2"));
    assert_ne!(site.get("secret recogem-control")["data"]["ca.crt"], secret["data"]["ca.crt"]);

    // A certificate that is due is renewed. A new operator looks at once, and not at its next round.
    let before = site.get("secret recogem-control")["data"].take();
    site.kubectl("annotate --overwrite secret recogem-control serving.recogem.dev/renew-at=1");
    run(&format!("kubectl -n {SYSTEM} delete pods --all"));
    let renewed = eventually("a new certificate", || {
        let now = site.get("secret recogem-control")["data"].take();
        (now["tls.crt"] != before["tls.crt"]).then_some(now)
    });
    assert_eq!(renewed["ca.crt"], before["ca.crt"]);
    assert!(site.rollout("status").succeeds().contains("Serving:     v2"));
    assert_eq!(site.pods()[0]["metadata"]["uid"], pod);
}

#[test]
#[ignore = "needs the local cluster"]
fn an_operator_for_one_namespace_needs_no_cluster_role() {
    let site = Site::new("scope");
    helm_install("--set scope=namespace");
    assert!(!run("kubectl get clusterroles,clusterrolebindings -o name").contains("recogem"));
    let mut resource = site.resource(json!({"replicas": 0, "artifact": {"version": "v1"}}));
    resource["spec"]["device"] = "cuda".into();
    with_input("kubectl apply -f -", &resource).succeeds();
    resource["metadata"]["namespace"] = SYSTEM.into();
    with_input("kubectl apply -f -", &resource).succeeds();

    // The binary is a kubectl plugin under this name.
    let plugins = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(recogem().get_program(), plugins.path().join("kubectl-recogem"))
        .unwrap();
    let path = format!("{}:{}", plugins.path().display(), std::env::var("PATH").unwrap());
    command(&format!("kubectl recogem rollout status feed -n {SYSTEM}"))
        .env("PATH", path)
        .succeeds();
    let limits = "jsonpath={.spec.template.spec.containers[0].resources.limits}";
    assert_eq!(
        run(&format!("kubectl -n {SYSTEM} get deploy feed -o {limits}")),
        r#"{"nvidia.com/gpu":"1"}"#
    );
    assert_eq!(site.kubectl("get deploy -o name"), "");
    run(&format!("kubectl -n {SYSTEM} delete grd feed"));
    helm_install("--reset-values");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the local cluster"]
async fn a_fleet_is_paused_undone_and_resumed_with_no_failed_request() {
    let (site, answers) = (Site::new("steer"), Shop::answers());
    site.shop.publish("v1");
    let spec =
        json!({"artifact": {"channel": "prod"}, "rollout": {"rollback": {"windowSeconds": 0}}});
    site.apply(spec.clone());
    // As an autoscaler does it. Applying the spec again must not take it back.
    site.kubectl("scale grd/feed --replicas=2");
    site.apply(spec.clone());
    assert!(site.rollout("status").succeeds().contains("2 of 2 answer"));
    let scale = site.get("grd feed --subresource=scale")["status"].take();
    assert_eq!(scale, json!({"replicas": 2, "selector": "serving.recogem.dev/deployment=feed"}));
    assert_eq!(site.get("pdb feed")["spec"]["maxUnavailable"], 1);
    let ready = site.status().condition("Ready").cloned();
    let load = Load::start(site.clients(&answers.requests));
    let serves =
        |version: &str| site.until(version, |status| status.version.as_deref() == Some(version));

    assert!(site.rollout("undo").fails().contains("no earlier version"));
    let resume = format!("`recogem rollout resume feed -n {}`", site.namespace);
    assert!(site.rollout("pause").succeeds().contains(&resume));
    assert_eq!(site.health(), "Suspended");
    let (page, fleet) = (
        ask_operators("/metrics").concat(),
        format!(r#"namespace="{}",fleet="feed""#, site.namespace),
    );
    for series in [
        "leading 1\n".into(),
        r#"events_total{reason="Serving"}"#.into(),
        r#"reconciles_total{outcome="done"}"#.into(),
        format!("fleet_condition{{{fleet},condition=\"Held\"}} 1\n"),
        format!("fleet_condition{{{fleet},condition=\"Stalled\"}} 0\n"),
        format!("fleet_pods{{{fleet},state=\"ready\"}} 2\n"),
        format!("fleet_epoch{{{fleet}}} {}\n", site.status().epoch.unwrap()),
    ] {
        assert!(page.contains(&format!("recogem_operator_{series}")), "{series}: {page}");
    }
    site.shop.publish("v2");
    soon(load.advance(30)).await;
    serves("v1");
    assert!(site.rollout("resume").succeeds().contains("Serving:     v2"));

    assert!(site.rollout("undo").succeeds().contains("Serving:     v1"));
    site.apply(spec);
    site.shop.publish("v2.catalog");
    let undone = |status: &recogem_crds::Status| {
        status.condition("Reconciling").unwrap().message.contains("v2.catalog has the same model")
    };
    assert!(
        site.until("the undo to last", undone).holds("Held").unwrap().message.contains(&resume)
    );
    site.rollout("resume").succeeds();
    serves("v2.catalog");
    assert!(site.rollout("resume").fails().contains("no pause, canary, undo or rejection"));
    answers.check(&load.finish().await, "cpu");

    let history = site.rollout("history").succeeds();
    let causes: Vec<_> =
        history.lines().map(|line| line.split_whitespace().nth(4).unwrap()).collect();
    assert_eq!(causes, ["CAUSE", "First", "NewModel", "Undo", "NewModel"]);
    let events = site.kubectl("events --for grd/feed");
    assert!(
        ["Paused", "Resumed", "Staging", "Serving", "Undone"].iter().all(|e| events.contains(e)),
        "{events}"
    );
    assert!(["(First)", "(NewModel)", "(Undo)"].iter().all(|e| events.contains(e)), "{events}");
    assert_eq!(site.status().condition("Ready").cloned(), ready, "Ready has changed");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the local cluster"]
async fn upgrades_leave_pods_alone_and_an_image_rolls_with_no_card_to_spare() {
    let (site, answers) = (Site::new("upgrade"), Shop::answers());
    let cards = json!({"status": {"capacity": {"example.com/card": "2"}}});
    run(&format!("kubectl patch node local-cluster --subresource=status --type=merge -p {cards}"));
    run(&format!("ctr images tag --force {IMAGE} localhost/recogem:next"));
    site.shop.publish_all(&["v1", "v2"]);
    let pod = json!({"server": {"resources": {"limits": {"example.com/card": 1}}}});
    site.apply(json!({"replicas": 2, "artifact": {"version": "v1"}, "pod": pod}));
    site.rollout("status").succeeds();
    let names = || -> Vec<Value> {
        site.pods().iter().map(|pod| pod["metadata"]["name"].clone()).collect()
    };
    let (before, term) = (names(), site.status().rollout.term);
    let load = Load::start(site.clients(&answers.requests));

    let crd = "crd grdeployments.serving.recogem.dev";
    run(&format!("helm uninstall recogem -n {SYSTEM} --wait"));
    run(&format!(
        "kubectl patch {crd} --type=merge -p {}",
        json!({"spec": {"names": {"shortNames": ["grd", "old"]}}})
    ));
    helm_install("--set image.tag=next,replicas=2,networkPolicy.enabled=true --force-conflicts");
    assert_eq!(site.get(crd)["spec"]["names"]["shortNames"], json!(["grd"]));
    site.until("the new operator", |status| status.rollout.term > term);
    let mut roles = ask_operators("/readyz");
    roles.sort();
    assert_eq!(roles, ["leading\n", "standing by\n"]);
    site.patch(json!({"artifact": {"version": "v2"}}));
    site.rollout("status").succeeds();
    assert_eq!(names(), before);

    site.patch(json!({"image": "localhost/recogem:next"}));
    site.rollout("status").succeeds();
    assert!(names().iter().all(|name| !before.contains(name)));
    soon(load.advance(2)).await;
    answers.check(&load.finish().await, "cpu");
    helm_install("--reset-values");
}
