"""Times each command at a usual size and at ten times that, beside a plain tool where there is one.

It prints a Markdown table. The plain tool does only the least part of the same job: its floor.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.json
import pyarrow.parquet

import recogem
from benchmarks import prompts, transformer
from benchmarks.catalogs import item_id, write_catalog
from benchmarks.served import metrics
from benchmarks.waits import inputs
from benchmarks.waits.rig import Cost, curl, free_address, minio, run, running

# What was done, on what, what it cost, and its floor in seconds.
Row = tuple[str, str, Cost, float | None]
CODES = [256] * 4
CORES = len(os.sched_getaffinity(0))
IN_PROCESS = """
import sys, pyarrow.parquet, recogem
with recogem.load(sys.argv[1], version="first", device="cpu") as engine:
    engine.recommend_table(pyarrow.parquet.read_table(sys.argv[2]))
"""


class Waits:
    """Each public method is a group of rows. It works in a folder of its own."""

    def __init__(self, binaries: Path, folder: Path, scale: int) -> None:
        self.binary, self.puller = binaries / "recogem", binaries / "examples/pull"
        self.folder, self.scale = folder, scale
        self.store = ["--store", folder / "store"]
        self.first = [*self.store, "--version", "first"]

    def _catalog(self, items: int, codes: list[int], variant: int = 0) -> Path:
        write_catalog(self.folder / "catalog.csv", items, codes, variant)
        return self.folder / "catalog.csv"

    def _tiny(self, items: int, codes: list[int], beam: int) -> Cost:
        """Publishes a model so small that its time is mostly not the engine's."""
        model = inputs.write_model(self.folder / "model", 16, 1, codes, beam)
        catalog = self._catalog(items, codes)
        return run(self.binary, "build", model, "--catalog", catalog, *self.first)

    def _cold_start(self, *version: object) -> Cost:
        request = inputs.write_requests(self.folder / "one.jsonl", 1, 1000)
        return run(self.binary, "recommend", *version, "--device", "cpu", stdin=request)

    def _hashing(self) -> float:
        """The time of one SHA-256 pass over the store's blobs, if all cores could share it."""
        seconds = 0.0
        for blob in (self.folder / "store/blobs").iterdir():
            content, start = blob.read_bytes(), time.perf_counter()
            hashlib.sha256(content)
            seconds += time.perf_counter() - start
        return seconds / CORES

    def _copying(self, file: Path) -> float:
        """The time of copying the weights into fresh memory, as the CPU engine must."""
        weights, start = np.memmap(file, np.uint16, "r"), time.perf_counter()
        weights.copy()
        return (time.perf_counter() - start) / CORES

    def weights(self) -> Iterator[Row]:
        model = inputs.write_model(self.folder / "model", 896, 4 * self.scale, CODES, 16)
        file, copy = model / "model.safetensors", self.folder / "copy"
        size = f"{file.stat().st_size / 1e6:,.0f} MB"
        build = [self.binary, "build", model, "--catalog", self._catalog(1000, CODES)]
        cost, hashing = run(*build, *self.first), self._hashing()
        writing = run("dd", f"if={file}", f"of={copy}", "bs=8M", "conv=fsync").seconds
        yield "`build` into a folder", size, cost, hashing + writing
        starting = run(self.binary, "--version").seconds
        yield "`inspect`", size, run(self.binary, "inspect", *self.first), starting
        loading = hashing + self._copying(file)
        yield "Cold start from a folder", size, self._cold_start(*self.first), loading
        cost = run(self.binary, "copy", *self.first, "--to", self.folder / "other")
        shutil.rmtree(self.folder / "other")
        yield "`copy` to a folder", size, cost, hashing + writing
        with minio(self.folder / "minio"):
            bucket = ["--store", "s3://waits/store", "--version", "first"]
            sending = curl("upload-file", {"floor": file}, self.folder).seconds
            yield "`build` into a bucket", size, run(*build, *bucket), hashing + sending
            copy.unlink()
            fetching = curl("output", {"floor": copy}, self.folder).seconds
            # Each of these gets the memory that the last has freed, which is faster than fresh.
            copy.unlink()
            cost = run(self.puller, "s3://waits/store", "first", self.folder / "pulled")
            yield "Pull", size, cost, hashing + fetching
            shutil.rmtree(self.folder / "pulled")
            yield "Cold start from a bucket", size, self._cold_start(*bucket), loading + fetching

    def catalog(self) -> Iterator[Row]:
        items = 1_000_000 * self.scale
        size = f"{items:,} items"
        yield "`build` with a CSV catalog", size, self._tiny(items, CODES, 16), None
        yield "Cold start on that catalog", size, self._cold_start(*self.first), self._hashing()
        update = ["--from", "first", "--catalog", self._catalog(items, CODES, 1)]
        cost = run(self.binary, "build", *update, *self.store, "--version", "second")
        yield "`build --from` with a new catalog", size, cost, None
        changes = self.folder / "changes.csv"
        with (self.folder / "catalog.csv").open() as rows:
            changes.write_text("".join(itertools.islice(rows, 101)))
        update = ["--from", "first", "--update", changes]
        cost = run(self.binary, "build", *update, *self.store, "--version", "third")
        yield "`build --update` of 100 items", size, cost, None

    def export(self) -> Iterator[Row]:
        shape = transformer.Shape(width=512, layers=2 * self.scale, codes=256, items=inputs.HISTORY)
        model, start = transformer.seeded_model(shape, "cpu"), time.perf_counter()
        recogem.export(model, self.folder / "exported", **shape.signature())
        cost = Cost(time.perf_counter() - start)
        yield "`recogem.export`", f"{2 * shape.layers} layers", cost, None

    def _manifest(self) -> bytes:
        self._tiny(1000, CODES, 16)
        return next((self.folder / "store/manifests").iterdir()).read_bytes()

    def _listing(self, where: str, store: object, count: int, *floors: float) -> Iterator[Row]:
        size, gc = f"{count:,} versions", [self.binary, "gc", "--store", store, "--no-cluster"]
        listing, reading, deleting = (*floors, None)[:3]
        yield (
            f"`versions` in {where}",
            size,
            run(self.binary, "versions", "--store", store),
            listing,
        )
        yield f"`gc` in {where}, keeping all", size, run(*gc, "--yes"), reading
        yield f"`gc` in {where}, keeping 10", size, run(*gc, "--yes", "--keep-within=0s"), deleting

    def versions(self) -> Iterator[Row]:
        count, manifest = 10_000 * self.scale, self._manifest()
        store = inputs.write_versions(self.folder / "many", manifest, count)
        names, manifests = (
            run("find", store / part, "-type", "f", "-exec", "cat", "{}", "+").seconds
            for part in ("versions", "manifests")
        )
        deleting = run("rm", "-r", store).seconds
        inputs.write_versions(store, manifest, count)
        yield from self._listing("a folder", store, count, names, names + manifests, deleting)

    def bucket(self) -> Iterator[Row]:
        count = 1000 * self.scale
        store = inputs.write_versions(self.folder / "many", self._manifest(), count)
        files = {str(file.relative_to(self.folder)): file for file in store.glob("*/*")}
        with minio(self.folder / "minio"):
            curl("upload-file", files, self.folder)
            names, manifests = (
                curl("output", {k: Path(os.devnull) for k in files if part in k}, store).seconds
                for part in ("/versions/", "/manifests/")
            )
            yield from self._listing("a bucket", "s3://waits/many", count, names, names + manifests)

    @contextmanager
    def _serving(self, *version: object) -> Iterator[tuple[str, str]]:
        """Gives a server's addresses for HTTP and gRPC."""
        http, grpc = free_address(), free_address()
        serve = [self.binary, "serve", *version, "--device=cpu", "--http", http, "--grpc", grpc]
        with running(*serve, ready=(http, "/readyz")):
            yield http, grpc

    def _saturate(self, scheme: str, requests: Path) -> tuple[float, float]:
        """Seconds per answer at saturation: in all, and in the engine."""
        with self._serving(*self.first) as (http, grpc):
            endpoint = f"{scheme}://{http if scheme == 'http' else grpc}"
            load = ["--endpoint", endpoint, "--requests", str(requests), "--duration=2s", "--json"]
            report = json.loads(subprocess.check_output([self.binary, "bench", *load]))
            counts = metrics(http)
        return 1 / report["qps"], counts["engine_seconds_sum"] / counts["answers_total"]

    def lines(self) -> Iterator[Row]:
        items, lines, path = 100_000, 100_000 * self.scale, self.folder / "lines.jsonl"
        self._tiny(items, [64] * 3, 10)
        _, engine = self._saturate("grpc", inputs.write_requests(path, 1000, items))
        command = [*self.first, "--device", "cpu"]
        inputs.write_requests(path, lines, items)
        cost = run(self.binary, "recommend", *command, stdin=path)
        yield "`recommend`", f"{lines:,} lines", cost, lines * engine
        table, answers = self.folder / "rows.parquet", self.folder / "answers.parquet"
        pyarrow.parquet.write_table(pyarrow.json.read_json(path), table)
        cost = run(self.binary, "recommend", *command, "--input", table, "--output", answers)
        yield "`recommend` on Parquet", f"{lines:,} rows", cost, lines * engine
        cost = run(sys.executable, "-c", IN_PROCESS, self.folder / "store", table)
        yield "`recogem.load` on a table", f"{lines:,} rows", cost, lines * engine
        inputs.write_requests(path, lines, items, targets=["000017"])
        cost = run(self.binary, "eval", *command, "--rows", path)
        yield "`eval`", f"{lines:,} cases", cost, lines * engine

    def answers(self) -> Iterator[Row]:
        # Some 240 items share each SID, so that a narrow beam fills a long list.
        items, top_k = 1_000_000, 1000 * self.scale
        self._tiny(items, [64] * 2, 64)
        requests = inputs.write_requests(self.folder / "requests.jsonl", 1000, items, top_k=top_k)
        for name in ("HTTP", "gRPC"):
            seconds, engine = self._saturate(name.lower(), requests)
            yield f"An answer over {name}", f"`top_k` {top_k:,}", Cost(seconds), engine
        candidates = [item_id(item, items) for item in range(0, items, items // top_k)]
        inputs.write_requests(requests, 100, items, candidates=candidates, top_k=10)
        seconds, engine = self._saturate("grpc", requests)
        yield "Scoring over gRPC", f"{top_k:,} candidates", Cost(seconds), engine

    def text(self) -> Iterator[Row]:
        model, catalog, policy = (self.folder / name for name in ("model", "items.json", "p.yaml"))
        prompts.save_checkpoint(model)
        catalog.write_text(json.dumps(prompts.CATALOG))
        length, ms = inputs.HISTORY * self.scale, dict[str, float]()
        for name, keys in prompts.POLICIES.items():
            policy.write_text(json.dumps(prompts.SEARCH | keys))
            version = [*self.store, "--version", name]
            run(self.binary, "build", model, "--catalog", catalog, "--policy", policy, *version)
            with self._serving(*version) as (http, _):
                ms |= prompts.median_ms(http, prompts.cases(name, length), seconds=2)
        for name, case in [("A request with slots", "slots"), ("OpenAI's chat", "chat")]:
            yield name, f"{length} items", Cost(ms[case] / 1e3), ms["history"] / 1e3


GROUPS: dict[str, Callable[[Waits], Iterator[Row]]] = {
    name: group for name, group in vars(Waits).items() if not name.startswith("_")
}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; the default is all")
    parser.add_argument("--binaries", type=Path, default=Path("target/release"))
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}")
    for tool in ("curl", "minio", "time"):
        if not shutil.which(tool):
            parser.error(f"{tool} is not on the path")

    print(
        "| Wait | Size | Time | Plain tool | CPU time | Peak memory | Growth |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for group in args.groups or GROUPS:
        sizes = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                sizes.append(list(GROUPS[group](Waits(args.binaries, Path(folder), scale))))
        for usual, large in zip(*sizes):
            growth = f"{large[2].seconds / usual[2].seconds:.1f}×"
            for name, (_, size, cost, floor), last in [(usual[0], usual, ""), ("", large, growth)]:
                times = map(duration, (cost.seconds, floor, cost.cpu_seconds))
                memory = f"{cost.peak_mib:,.0f} MiB" if cost.peak_mib else ""
                print("|", " | ".join([name, size, *times, memory, last]), "|", flush=True)


if __name__ == "__main__":
    main()
