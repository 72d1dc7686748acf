//! The commands of "Run a fleet" that follow the operator's install, as the manual has them.

use std::{env, fs, path::Path, process::Command};

use super::{namespace::Namespace, tools::run};
use crate::common::{Run, recogem};

#[test]
#[ignore = "needs the local cluster"]
fn the_manuals_commands_serve_a_model_replace_it_and_go_back() {
    let ns = Namespace::new("manual");
    ns.kubectl("delete secret models");
    let blocks = include_str!("../../../../docs/kubernetes.md").split("```sh\n").skip(2);
    let mut script = String::from_iter(blocks.map(|block| block.split("```").next().unwrap()));
    for (shown, typed) in [
        ("CHECKPOINT", "v1"),
        ("NEXT", "v2"),
        ("CATALOG", "catalog.json"),
        ("POLICY", "policy.yaml"),
        ("AWS_REGION=…", "AWS_ENDPOINT=$AWS_ENDPOINT"),
        ("KEY_ID=…", "KEY_ID=$AWS_ACCESS_KEY_ID"),
        ("ACCESS_KEY=…", "ACCESS_KEY=$AWS_SECRET_ACCESS_KEY"),
        ("replicas: 8", "replicas: 2"),
        ("device: cuda", "device: cpu"),
    ] {
        assert!(script.contains(shown), "the manual no longer has {shown}");
        script = script.replace(shown, typed);
    }

    // The commands name no namespace, so they get a context of their own.
    let config = ns.store.folder().join("kubeconfig");
    fs::write(&config, run("kubectl config view --flatten")).unwrap();
    let choose = format!("kubectl config set-context --current --namespace {}", ns.name);
    let binaries = Path::new(recogem().get_program()).parent().unwrap().to_owned();
    let printed = Command::new("bash")
        .args(["-ec", &format!("{choose}\n{script}")])
        .current_dir(ns.store.folder())
        .envs(ns.store.env.clone())
        .env("KUBECONFIG", config)
        .env("PATH", format!("{}:{}", binaries.display(), env::var("PATH").unwrap()))
        .succeeds();
    let served = printed.lines().filter_map(|line| line.strip_prefix("Serving:"));
    let served = Vec::from_iter(served.filter_map(|rest| rest.trim().split(',').next()));
    assert_eq!(served, ["v41", "v42", "v41"], "{printed}");
}
