"""A store, a server that follows its channel, and load on that server: what benchmarks share."""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import time
import traceback
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--binary", default="recogem")
    parser.add_argument("--port", type=int, default=18080, help="and the next, on loopback")
    parser.add_argument("--server-cpus", help="pins the server, as taskset does")
    parser.add_argument("--client-cpus", help="pins the load generator")
    parser.add_argument("--every", type=float, default=4, help="seconds between updates")


def report(name: str, figures: Figures) -> Figures:
    print(json.dumps({"run": name, **figures}), flush=True)
    return figures


@contextmanager
def keep_going(name: str) -> Iterator[None]:
    """Reports a part's failure as its result, so that the later parts still run."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report(name, {"error": f"{type(error).__name__}: {error}"})


def get(address: str, path: str) -> str:
    """Fetches a page from a server on this machine, without any proxy."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}{path}") as response:
        return str(response.read().decode())


def post(address: str, path: str, body: Figures) -> Figures:
    """Sends JSON to a server on this machine, without any proxy."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}{path}", json.dumps(body).encode(), 30) as response:
        return dict(json.load(response))


def metrics(address: str) -> dict[str, float]:
    """A server's metrics that have no labels, by their names after `recogem_`."""
    found = re.findall(r"^recogem_(\w+) (\S+)$", get(address, "/metrics"), re.MULTILINE)
    return {name: float(value) for name, value in found}


class Testbed:
    """A store and a server. The version `base` is served first, and requests are drawn from it."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.pid = args, folder, 0
        self.addresses = {"http": f"127.0.0.1:{args.port}", "grpc": f"127.0.0.1:{args.port + 1}"}

    def command(self, words: tuple[object, ...], cpus: str | None) -> list[str]:
        pin = ["taskset", "-c", cpus] if cpus else []
        return [*pin, self.args.binary, *map(str, words), "--store", str(self.folder / "store")]

    def run(self, *words: object, check: bool = True) -> str:
        command = self.command(words, self.args.client_cpus)
        return subprocess.run(command, check=check, stdout=subprocess.PIPE, text=True).stdout

    def build(self, name: str, policy: str, *words: object) -> None:
        (self.folder / f"{name}.yaml").write_text(policy)
        self.run("build", *words, "--policy", self.folder / f"{name}.yaml", "--version", name)

    @contextmanager
    def serving(self, *flags: str) -> Iterator[None]:
        self.run("promote", "--version", "base", "--channel", "live")
        ports = ["--http", self.addresses["http"], "--grpc", self.addresses["grpc"]]
        words = ("serve", "--channel", "live", "--poll", "20ms", *ports, *flags)
        with subprocess.Popen(self.command(words, self.args.server_cpus)) as server:
            try:
                self.pid = server.pid
                self.wait_for("base")
                yield
            finally:
                server.terminate()

    def metric(self, name: str) -> float:
        return metrics(self.addresses["http"])[name]

    def memory(self) -> dict[str, int]:
        host = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]
        device = self.metric("device_memory_bytes")
        return {"device_mb": round(device / 1e6), "host_mb": round(int(host) * 1024 / 1e6)}

    def wait_for(self, version: str) -> float:
        """Returns the seconds until the server answers with it."""
        start = time.monotonic()
        while time.monotonic() < start + 120:
            try:
                if json.loads(get(self.addresses["http"], "/v1/version"))["version"] == version:
                    return time.monotonic() - start
            except OSError:  # The server has no version yet.
                pass
            time.sleep(0.01)
        raise TimeoutError(f"{version} did not go live")

    def promote(self, version: str) -> float:
        self.run("promote", "--version", version, "--channel", "live")
        return self.wait_for(version)

    def load(self, seconds: float, *flags: object, protocol: str = "grpc") -> Figures:
        """Runs `recogem bench` with these flags. Times are in milliseconds."""
        endpoint = ["--endpoint", f"{protocol}://{self.addresses[protocol]}"]
        words = ["--version", "base", "--duration", f"{seconds * 1000:.0f}ms", *endpoint, *flags]
        # Failed requests are a figure too.
        load = json.loads(self.run("bench", "--json", *words, check=False))
        figures = {key: round(load[key]) for key in ("offered_qps", "qps", "refused", "failed")}
        figures |= {key: round(load["latency_ms"][key], 3) for key in ("p50", "p99", "max")}
        if load["refusal_ms"]:
            figures["refusal_p99"] = round(load["refusal_ms"]["p99"], 3)
        return figures | self.memory()

    def load_with_updates(
        self, seconds: float, rate: float, update: Callable[[int], str]
    ) -> Figures:
        """`update` gives the version for each swap's number."""
        start, waits, used = time.monotonic(), [], []
        with ThreadPoolExecutor() as pool:
            load = pool.submit(self.load, seconds, "--rate", rate)
            for number in count():
                upcoming = update(number)
                time.sleep(max(0, start + (number + 0.5) * self.args.every - time.monotonic()))
                if load.done():
                    break
                waits.append(self.promote(upcoming))
                used.append(self.memory())
        live = {"median": round(statistics.median(waits), 2), "max": round(max(waits), 2)}
        quarters = [used[len(used) * quarter // 4] for quarter in (1, 2, 3)]
        return load.result() | {"swaps": len(waits), "live_after_s": live, "on_the_way": quarters}
