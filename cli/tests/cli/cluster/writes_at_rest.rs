//! Its name sorts last, so no other test waits for its hundred pods to end.

use std::{env, fs, thread::sleep, time::Duration};

use serde_json::json;

use super::{
    namespace::Namespace,
    pods::proc_file,
    tools::{SYSTEM, apply, eventually, operator, run},
};

/// The operator's lines in the API server's audit log, which has every write, even one that changes
/// nothing. Kubernetes' own writes are left out: a kubelet may report on a pod at any time.
fn operator_writes() -> Vec<String> {
    let cluster = env::var("LOCAL_CLUSTER_DIR").unwrap();
    let log = fs::read_to_string(format!("{cluster}/state/log/audit.log")).unwrap();
    let user = format!(r#""username":"system:serviceaccount:{SYSTEM}:recogem-operator""#);
    log.lines().filter(|line| line.contains(&user)).map(String::from).collect()
}

#[test]
#[ignore = "needs the local cluster"]
fn a_hundred_deployments_at_rest_cause_no_writes() {
    let ns = Namespace::new("rest");
    ns.store.publish("v1");
    let resource = |n: usize| {
        let pod = json!({"sidecar": {"resources": {}}});
        let spec = json!({"artifact": {"channel": "prod"}, "pod": pod});
        let mut resource = ns.resource(spec);
        resource["metadata"]["name"] = format!("feed-{n}").into();
        resource
    };
    for end in [25, 50, 75, 100] {
        let items: Vec<_> = (end - 25..end).map(resource).collect();
        apply(json!({"apiVersion": "v1", "kind": "List", "items": items}));
        eventually("all to rest", || {
            sleep(Duration::from_secs(2));
            (ns.kubectl("get grd").matches("UpToDate").count() == end).then_some(())
        });
    }
    eventually("the namespaces of other tests to go", || {
        (!run("kubectl get namespaces").contains("Terminating")).then_some(())
    });

    sleep(Duration::from_secs(15));
    let before = operator_writes().len();
    sleep(Duration::from_secs(30));
    assert!(before > 400);
    assert_eq!(operator_writes()[before..], [""; 0]);

    let status = proc_file(&operator(), "operator", "status");
    let peak = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    println!("100 deployments of one pod: no writes in 30 s; the operator's {peak}");
}
