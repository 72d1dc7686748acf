"""Requests far past each limit, on a server whose memory and processor time are capped."""

import json
import re
import resource
from pathlib import Path

import httpx
from conftest import TENT


def listing(field, value, count):
    return f'{{"{field}": [{",".join([value] * count)}]}}'


def nested():
    return "[" * 8_000_000 + "]" * 8_000_000


def columns():
    return '{"filter": {' + ",".join(f'"{name:x}":1' for name in range(1_500_000)) + "}}"


def overfull():
    data = listing("data", "1", 8_000_000)[1:]
    return '{"inputs": [{"name": "history", "datatype": "INT8", "shape": [1], ' + data + "]}"


# Parsed whole, the first three would each take more memory than the server is allowed.
PAST = [
    ("/v1/recommend", lambda: listing("history", "1", 8_000_000), "history.* 131072"),
    ("/v1/recommend/many", lambda: listing("requests", "{}", 5_000_000), "requests.* 256"),
    ("/v1/recommend", columns, "once parsed"),
    ("/v2/models/feed/infer", overfull, "more values than its shape"),
    ("/v1/recommend", lambda: listing("exclude", "1", 8_000_000), "exclude.* limit"),
    ("/v1/recommend", lambda: listing("input_ids", "1", 8_000_000), "input_ids.* 131072"),
    ("/v1/recommend", lambda: json.dumps({"prompt": "a " * 8_000_000}), "prompt"),
    ("/v1/recommend", lambda: json.dumps({"user": "a" * 16_000_000}), "user.* 1024"),
    ("/v1/recommend", lambda: f'{{"history": {nested()}}}', "history"),
    ("/v2/models/feed/infer", lambda: f'{{"parameters": {{"a": {nested()}}}}}', "limit"),
    ("/v1/recommend", lambda: (b" " * (1 << 20) for _ in range(512)), "16777216 bytes"),
]


def test_each_limit_is_named_and_costs_little(serve):
    server = serve()
    pid = server.process.pid
    used = int(re.findall(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10
    resource.prlimit(pid, resource.RLIMIT_DATA, (used + (192 << 20),) * 2)
    resource.prlimit(pid, resource.RLIMIT_CPU, (30, 30))
    for path, body, named in PAST:
        response = httpx.post(server.url + path, content=body(), timeout=60)
        assert response.status_code in (400, 413), response.text
        assert re.search(named, response.json()["error"]), response.text
    assert server.recommend(history=TENT)["items"]
