//! Drivers and cards that fail, played by `mock.c`. It runs no kernel, so answers here mean nothing.

use std::{fs, os::unix::fs::symlink, process::Command, thread, time::Duration};

use crate::{
    common::{Run, number_after},
    serving::{Server, TENT, Workdir},
};

/// The demo's store, and a mock card with these settings.
fn machine(device: &str, settings: &[(&str, i32)]) -> Workdir {
    let mut dir = Workdir { device: device.into(), ..Workdir::demo() };
    let folder = dir.folder.path().to_owned();
    dir.write("mock.c", include_str!("mock.c"));
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-fPIC", "-o", "libcuda.so", "mock.c"])
        .current_dir(&folder)
        .succeeds();
    symlink("libcuda.so", folder.join("libnvrtc.so")).unwrap();
    dir.env.push(("LD_LIBRARY_PATH", folder.display().to_string()));
    // The mock's cubins must stay out of the user's cache.
    dir.env.push(("RECOGEM_KERNEL_CACHE", folder.join("kernels").display().to_string()));
    dir.env.push(("RECOGEM_CARD_CHECK", "off".into()));
    settings.iter().for_each(|&(name, value)| set(&dir, name, value));
    dir
}

fn set(dir: &Workdir, name: &str, value: i32) {
    let folder = dir.folder.path();
    dir.write("setting", value.to_string());
    fs::rename(folder.join("setting"), folder.join(name)).unwrap();
}

fn recommend(dir: &Workdir) -> Command {
    let mut command = dir.command("recommend --version v1");
    command.env_remove("RUST_LOG").stdin(dir.write("requests", TENT));
    command
}

/// Puts a version with a contract of its own on the channel.
fn publish_other_beam(dir: &Workdir) {
    dir.write("other.yaml", "beam: 17");
    dir.command("build --from-channel prod --policy other.yaml --version other --channel prod")
        .succeeds();
}

#[test]
fn auto_says_why_a_card_cannot_be_used_and_takes_the_cpu() {
    let mut dir = machine("cpu", &[]);
    let on_cpu = recommend(&dir).succeeds();
    let items = |answer: &str| answer.parse::<serde_json::Value>().unwrap()["items"].take();
    for (name, value, remedy) in [
        ("arch", 75, "a card of sm_80 or newer"),
        ("cuda", 12_000, "CUDA 12.0, but 12.2 is needed; install driver 535"),
        ("cuda", 12_020, "has NVRTC 13; install driver 580 or newer, or put CUDA 12's libraries"),
        ("init", 803, "reboot"),
        ("init", 802, "Fabric Manager"),
        ("init", 999, "nvidia-smi"),
    ] {
        set(&dir, name, value);
        dir.device = "auto".into();
        let output = recommend(&dir).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(said.contains("running on the CPU") && said.contains(remedy), "{said}");
        assert_eq!(items(str::from_utf8(&output.stdout).unwrap()), items(&on_cpu));
        dir.device = "cuda".into();
        assert!(recommend(&dir).fails().contains(remedy));
        fs::remove_file(dir.folder.path().join(name)).unwrap();
    }
}

#[test]
fn auto_is_silent_if_the_driver_has_no_card() {
    let output = recommend(&machine("auto", &[("init", 100)])).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && !said.contains("GPU"), "{said}");
}

#[test]
fn a_misspelt_choice_of_kernels_is_an_error_under_auto() {
    let said = recommend(&machine("auto", &[])).env("RECOGEM_KERNELS", "sm86").fails();
    assert!(said.contains(r#"RECOGEM_KERNELS is "sm86""#), "{said}");
}

#[test]
fn a_card_without_memory_pools_swaps_versions() {
    let dir = machine("cuda", &[("pools", 0)]);
    let server = Server::start(&dir, "--channel prod --poll 10ms");
    server.answers_on("v1", TENT);
    publish_other_beam(&dir);
    server.answers_on("other", TENT);
}

#[test]
fn driver_535_serves_with_the_libraries_of_cuda_12() {
    let dir = machine("cuda", &[("cuda", 12_020), ("nvrtc", 12)]);
    Server::start(&dir, "--channel prod").answers_on("v1", TENT);
}

/// How many kernels a run compiles.
fn compiled(dir: &Workdir) -> Option<u64> {
    let output = recommend(dir).args(["--log-format", "json"]).output().unwrap();
    let mut lines = serde_json::Deserializer::from_slice(&output.stderr).into_iter();
    lines.find_map(|line: Result<serde_json::Value, _>| line.unwrap()["compiled"].as_u64())
}

#[test]
fn a_restart_compiles_nothing() {
    let dir = machine("cuda", &[]);
    assert!(compiled(&dir) > Some(0));
    assert_eq!(compiled(&dir), Some(0));
}

#[test]
fn a_card_whose_answers_are_wrong_is_refused_with_the_figures() {
    let said = recommend(&machine("cuda", &[])).env_remove("RECOGEM_CARD_CHECK").fails();
    let figure = |after: &str| said.split_once(after).unwrap().1[..4].parse::<f32>().unwrap();
    assert!(figure("are off by ") > figure("rounding explains "), "{said}");
}

#[test]
fn a_first_start_serves_while_it_compiles() {
    let all_but_one = compiled(&machine("cuda", &[])).unwrap() as i32 - 1;
    let dir = machine("cuda", &[("compiles", all_but_one)]);
    let server = Server::start(&dir, "--channel prod --poll 10ms");
    server.answers_on("v1", TENT);
    dir.command("promote --version v2 --channel prod").succeeds();
    server.answers_on("v2", TENT);
    set(&dir, "compiles", i32::MAX);
    server.logged("all buckets are ready");
    server.answers_on("v2", TENT);
}

#[test]
fn a_server_that_is_stopped_while_it_compiles_ends_cleanly() {
    let all_but_one = compiled(&machine("cuda", &[])).unwrap() as i32 - 1;
    let dir = machine("cuda", &[("compiles", all_but_one)]);
    let mut server = Server::start(&dir, "--channel prod");
    // The compiling thread needs this long to reach the kernel that waits, and the server to exit.
    let pause = || thread::sleep(Duration::from_millis(500));
    pause();
    Command::new("sh").args(["-c", &format!("kill {}", server.process.id())]).succeeds();
    server.logged("shutting down");
    pause();
    set(&dir, "compiles", i32::MAX);
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_refused_launch_rejects_only_the_new_version() {
    let dir = machine("cuda", &[]);
    let server = Server::start(&dir, "--channel prod --poll 10ms");
    set(&dir, "launch", 701);
    publish_other_beam(&dir);
    server.logged("the card refused this version: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES");
    server.answers_on("v1", TENT);
    set(&dir, "launch", 0);
    dir.command("promote --version v2 --channel prod").succeeds();
    server.answers_on("v2", TENT);
}

#[test]
fn a_kernels_fault_at_staging_fails_the_health_check() {
    let dir = machine("cuda", &[]);
    let server = Server::start(&dir, "--channel prod --poll 10ms");
    set(&dir, "launch", 700);
    publish_other_beam(&dir);
    server.logged("device failure: CUDA_ERROR_ILLEGAL_ADDRESS");
    assert!(server.call("GET /healthz", "").contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
}

/// The version before the live one stays staged, so that going back is instant.
#[test]
fn only_a_lack_of_memory_costs_the_previous_version() {
    for (setting, value, said, kept) in
        [("launch", 701, "refused", true), ("free_mib", 1, "MB are free", false)]
    {
        let dir = machine("cuda", &[]);
        let server = Server::start(&dir, "--channel prod --poll 10ms");
        dir.command("promote --version v2 --channel prod").succeeds();
        server.answers_on("v2", TENT);
        let memory = || {
            let metrics = server.call("GET /metrics", "");
            number_after(&metrics, "recogem_device_memory_bytes ")
        };
        let of_both = memory();
        set(&dir, setting, value);
        publish_other_beam(&dir);
        server.logged(said);
        assert_eq!(memory() == of_both, kept, "{setting}");
    }
}
