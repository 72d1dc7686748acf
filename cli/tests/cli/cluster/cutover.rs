//! A cutover of three pods under load.

use recogem_demo::Load;
use serde_json::json;

use super::{
    namespace::Namespace,
    pods::{container_ids, grpc},
};
use crate::{
    common::Run,
    fleet::{
        answers::{Answers, versions},
        pods::soon,
    },
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the local cluster and RECOGEM_BEAUTY"]
async fn three_pods_cut_over_under_load() {
    let (ns, answers) = (Namespace::new("cutover"), Answers::beauty());
    ns.store.publish_beauty();
    ns.apply(json!({"replicas": 3, "artifact": {"version": "lazy-moe-early"}}));
    assert_eq!(ns.health(), "Progressing");
    ns.rollout("status").succeeds();
    assert_eq!(ns.health(), "Healthy");
    ns.kubectl("wait grd/feed --for=condition=Ready --timeout=0");
    let pods = ns.pods();
    assert_eq!(pods.len(), 3);

    // The Service picks pods at random, so each pod gets a client of its own as well.
    let mut clients = ns.clients(&answers.requests);
    clients.targets.extend(pods.iter().map(|pod| grpc(&pod["status"]["podIP"])));
    let load = Load::start(clients.clone());
    soon(load.advance(12)).await;
    ns.apply(json!({"replicas": 3, "artifact": {"version": "lazy-moe"}}));
    ns.rollout("status").succeeds();
    soon(load.advance(12)).await;
    let calls = load.finish().await;
    answers.check(&calls, "cpu");
    (0..clients.targets.len())
        .for_each(|client| assert_eq!(versions(&calls, client), Answers::BEAUTY));

    let epoch = calls.last().unwrap().answer.as_ref().unwrap().epoch.to_string();
    let table = ns.kubectl("get grdeployments");
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().take(6).collect();
    assert_eq!(row, ["feed", "lazy-moe", &epoch, "3", "3", "UpToDate"], "{table}");

    ns.store.overflow();
    ns.store.publish("bad");
    ns.patch(json!({"artifact": {"version": "bad"}}));
    assert!(ns.rollout("status").fails().contains("stalled: Rejected"));
    assert_eq!(ns.health(), "Degraded");
    let status = ns.status();
    assert!(status.holds("Stalled").unwrap().message.starts_with("bad was rejected: pod feed-"));
    assert!(status.holds("Ready").is_some() && status.version.as_deref() == Some("lazy-moe"));
    let load = Load::start(clients);
    soon(load.advance(2)).await;
    assert!(
        load.finish().await.iter().all(|call| call.answer.as_ref().unwrap().version == "lazy-moe")
    );

    assert_eq!(container_ids(&ns.pods()), container_ids(&pods), "a container has restarted");
}
