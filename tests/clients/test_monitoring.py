"""Metrics through a real Prometheus, and traces through an OTLP receiver."""

import json
import re
import socket
import subprocess

import httpx
import yaml
from conftest import ROOT, TENT, run, until
from spans import Receiver

FILES = ROOT / "charts/recogem/files"


def test_metrics_and_alerts_pass_promtool(serve):
    run("promtool", "check", "metrics", stdin=httpx.get(f"{serve().url}/metrics").text)
    run("promtool", "check", "rules", FILES / "alerts.yaml")


def test_alerts_fire_when_they_should():
    run("promtool", "test", "rules", ROOT / "tests/clients/alerts_test.yaml")


def queries():
    for panel in json.loads((FILES / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$__rate_interval", "1m")
            yield query.replace("$namespace", "shop").replace("$job", "feed")
    # The second group is about the operator, and the cluster tests run it.
    for rule in yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]:
        # Without its threshold, an alert's query has a result on a healthy server.
        yield re.sub(r" (==|>) [0-9.]+$", "", rule["expr"])


def test_every_query_of_the_chart_finds_its_series(serve, tmp_path):
    server = serve()
    target = {"targets": [server.http], "labels": {"namespace": "shop"}}
    job = {"job_name": "feed", "scrape_interval": "200ms", "static_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    prometheus = subprocess.Popen(["prometheus", *flags], cwd=tmp_path)

    def found(query):
        server.recommend(history=TENT)
        try:
            response = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
        except httpx.ConnectError:
            return None
        assert response.status_code != 400, response.text
        return response.is_success and response.json()["data"]["result"]

    try:
        for query in queries():
            print(query, until(lambda query=query: found(query)))
    finally:
        prometheus.terminate()
        prometheus.wait()


def test_spans_continue_the_callers_trace_and_hold_no_request(serve):
    receiver = Receiver()
    env = receiver.env | {"RUST_LOG": "debug"}
    server, parent = serve(env=env), "cd" * 8
    request = {"history": ["secret"], "user": "secret"}

    def post(trace, request, flags="01"):
        headers = {
            "traceparent": f"00-{trace * 16}-{parent}-{flags}",
            "authorization": "Bearer secret",
        }
        httpx.post(f"{server.url}/v1/recommend", json=request, headers=headers)

    post("01", request)
    header, method = f"traceparent: 00-{'02' * 16}-{parent}-01", "recogem.v1.Recommender/Recommend"
    run(
        "grpcurl",
        "-plaintext",
        "-rpc-header",
        header,
        "-d",
        json.dumps(request),
        server.grpc,
        method,
    )
    post("03", {"history": "secret"})
    post("04", request, flags="00")
    server.stop()
    receiver.stop()

    def trace(byte):
        return {span.name: span for span in receiver.spans if span.trace_id.hex() == byte * 16}

    for spans, name in [(trace("01"), "/v1/recommend"), (trace("02"), f"/{method}")]:
        call, queue, engine = spans[name], spans["queue"], spans["engine"]
        assert call.parent_span_id.hex() == parent
        assert queue.parent_span_id == engine.parent_span_id == call.span_id
        assert (
            call.start_time_unix_nano <= queue.start_time_unix_nano <= engine.start_time_unix_nano
        )
    refused = trace("03")["/v1/recommend"].status
    assert refused.code == refused.STATUS_CODE_ERROR
    assert not trace("04")
    assert "secret" not in str(receiver.spans) + server.log.read_text()
