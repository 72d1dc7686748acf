//! Damaged settings for logs and traces. None may stop a command, or change what it prints.

use std::{ffi::OsString, net::TcpListener, os::unix::ffi::OsStringExt};

use recogem_damage::damaged;

use crate::common::{Run, recogem};

const SETTINGS: [(&str, &str); 11] = [
    ("RUST_LOG", "warn,recogem_store[pull{n=1}]=debug"),
    ("OTEL_TRACES_EXPORTER", "otlp,console"),
    ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
    ("OTEL_EXPORTER_OTLP_HEADERS", "api-key=a%20b,team=shop"),
    ("OTEL_EXPORTER_OTLP_TIMEOUT", "1000"),
    ("OTEL_EXPORTER_OTLP_COMPRESSION", "none"),
    ("OTEL_RESOURCE_ATTRIBUTES", "service.name=shop,zone=a"),
    ("OTEL_TRACES_SAMPLER_ARG", "0.5"),
    ("OTEL_BSP_MAX_QUEUE_SIZE", "2048"),
    ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "512"),
    ("OTEL_BSP_SCHEDULE_DELAY", "5000"),
];

#[test]
fn no_damaged_setting_stops_a_command() {
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    let list = || {
        let mut command = recogem();
        command.args(["versions", "--store", "../artifact/build/tests/fixtures/release-0.2"]);
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint);
        command.env("OTEL_TRACES_SAMPLER", "traceidratio");
        command
    };
    let expected = list().succeeds();
    let words = ["", "0", "-", "999999999999", "9999999999999999", "=", ",", "%", "\n", "é"];
    for (name, value) in SETTINGS {
        let values = damaged(value.as_bytes(), &words, 1).filter(|bytes| !bytes.contains(&0));
        for (value, protocol) in values.take(30).zip(["grpc", "http/protobuf"].iter().cycle()) {
            let mut command = list();
            command.env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
            assert_eq!(command.env(name, OsString::from_vec(value)).succeeds(), expected);
        }
    }
}
