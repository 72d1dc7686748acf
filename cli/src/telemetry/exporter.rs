//! The OTLP exporter that the `OTEL_*` variables describe.
//!
//! `opentelemetry-otlp` reads the endpoint and the headers itself. This file reads what it does not:
//! whether to export at all, and the files for TLS.

use std::{env, fs, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use opentelemetry_otlp::{
    Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::{Resource, error::OTelSdkResult, trace::SpanData};
use tokio::runtime::{Builder, Runtime};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

/// The standard's default for `OTEL_EXPORTER_OTLP_TIMEOUT`.
const TIMEOUT_MILLIS: u64 = 10_000;
/// The SDK allocates its whole queue of spans at once, and the process ends if that fails.
const MAX_QUEUE: u64 = 1_000_000;

#[derive(Debug)]
pub struct Exporter {
    otlp: SpanExporter,
    /// Runs the connection, apart from the threads that answer requests. It is never shut down,
    /// since that would wait for an export that hangs.
    tasks: &'static Runtime,
}

impl Exporter {
    /// `None` unless the variables name a collector or the `otlp` exporter.
    pub fn from_env() -> Result<Option<Self>> {
        let endpoint = setting("ENDPOINT");
        let wanted = match variable("OTEL_TRACES_EXPORTER").map(|names| names.to_lowercase()) {
            _ if is_true(variable("OTEL_SDK_DISABLED")) => false,
            None => endpoint.is_some(),
            Some(names) if names == "none" => false,
            Some(names) if names.split(',').any(|name| name.trim() == "otlp") => true,
            Some(names) => bail!("OTEL_TRACES_EXPORTER is {names:?}, but must be otlp or none"),
        };
        if !wanted {
            return Ok(None);
        }
        let queue = variable("OTEL_BSP_MAX_QUEUE_SIZE").and_then(|spans| spans.parse().ok());
        ensure!(
            queue <= Some(MAX_QUEUE),
            "OTEL_BSP_MAX_QUEUE_SIZE is past the limit of {MAX_QUEUE}"
        );
        let endpoint = endpoint.map_or("http://localhost".into(), |url| url.to_lowercase());
        let protocol = protocol(setting("PROTOCOL"), &endpoint)?;
        let plain = endpoint.starts_with("http://")
            || (!endpoint.contains("://") && is_true(setting("INSECURE")));
        let tls = if plain { None } else { Some(Tls::from_env()?) };

        let tasks = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let tasks: &Runtime = Box::leak(Box::new(tasks));
        let _inside = tasks.enter();
        let otlp = if protocol == Protocol::Grpc { grpc(tls)? } else { http(protocol, tls)? };
        Ok(Some(Self { otlp, tasks }))
    }
}

impl opentelemetry_sdk::trace::SpanExporter for Exporter {
    /// The SDK calls this on a thread of its own, outside tokio.
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.tasks.block_on(self.otlp.export(batch))
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

/// The standard's default is HTTP, but its port 4317 is for gRPC.
fn protocol(named: Option<String>, endpoint: &str) -> Result<Protocol> {
    Ok(match named.map(|name| name.to_lowercase()).as_deref() {
        Some("grpc") => Protocol::Grpc,
        None if endpoint.trim_end_matches('/').ends_with(":4317") => Protocol::Grpc,
        Some("http/protobuf") | None => Protocol::HttpBinary,
        Some("http/json") => Protocol::HttpJson,
        Some(other) => bail!(
            "OTEL_EXPORTER_OTLP_PROTOCOL is {other:?}, but must be grpc, http/protobuf or http/json"
        ),
    })
}

/// The contents of PEM files.
struct Tls {
    /// Trusted in place of the system's authorities.
    authority: Option<Vec<u8>>,
    /// The client's certificate and key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Tls {
    fn from_env() -> Result<Self> {
        let read = |name| {
            let read =
                |path| fs::read(&path).with_context(|| format!("OTEL_EXPORTER_OTLP_{name} {path}"));
            setting(name).map(read).transpose()
        };
        let (certificate, key) = (read("CLIENT_CERTIFICATE")?, read("CLIENT_KEY")?);
        ensure!(
            certificate.is_some() == key.is_some(),
            "set both or neither of OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY"
        );
        Ok(Self { authority: read("CERTIFICATE")?, identity: certificate.zip(key) })
    }
}

fn grpc(tls: Option<Tls>) -> Result<SpanExporter> {
    let exporter = SpanExporter::builder().with_tonic();
    let Some(Tls { authority, identity }) = tls else { return Ok(exporter.build()?) };
    let mut config = match authority {
        Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some((certificate, key)) = identity {
        config = config.identity(Identity::from_pem(certificate, key));
    }
    Ok(exporter.with_tls_config(config).build()?)
}

fn http(protocol: Protocol, tls: Option<Tls>) -> Result<SpanExporter> {
    // It fails only if a provider is installed already.
    #[expect(deprecated, reason = "ring is the one provider that the binary has")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let millis = setting("TIMEOUT").and_then(|millis| millis.parse().ok());
    let mut client =
        reqwest::Client::builder().timeout(Duration::from_millis(millis.unwrap_or(TIMEOUT_MILLIS)));
    match tls {
        // Plain HTTP must work on a system that has no authorities.
        None => client = client.tls_certs_only([]),
        Some(Tls { authority, identity }) => {
            if let Some(pem) = authority {
                client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
            }
            if let Some((certificate, key)) = identity {
                let pem = [certificate, key].join(&b'\n');
                client = client.identity(reqwest::Identity::from_pem(&pem)?);
            }
        }
    }
    let exporter = SpanExporter::builder().with_http().with_protocol(protocol);
    Ok(exporter.with_http_client(client.build()?).build()?)
}

/// A setting for traces, or else the same for all signals.
fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The standard reads an empty variable as one that is not set.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_protocol_is_the_one_named_or_else_goes_by_the_port() {
        for (named, endpoint, expected) in [
            (None, "http://collector:4317/", Protocol::Grpc),
            (None, "https://collector", Protocol::HttpBinary),
            (Some("http/json"), "http://collector:4317", Protocol::HttpJson),
            (Some("GRPC"), "http://collector:4318", Protocol::Grpc),
        ] {
            assert_eq!(protocol(named.map(Into::into), endpoint).unwrap(), expected);
        }
    }
}
