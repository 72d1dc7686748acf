"""Measures a large model's server through gRPC: under load, overload and live updates.

    python -m benchmarks.live_updates lazy-0.2b
    python -m benchmarks.live_updates lazy-0.2b --precision fp8 --rate 1400 --parts poisson overload

It builds the workload with random weights and a random catalog, serves a channel, and finds the
saturation throughput. Each part then prints one line of JSON:

    poisson                     arrivals at --rate
    overload                    arrivals at five times saturation
    exclude, filter             saturation, with 1,000 exclusions or a filter in each request
    weights, catalog, schedule  arrivals at --rate, with such an update every few seconds
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import WORKLOADS
from benchmarks.catalogs import write_catalog
from benchmarks.served import Testbed, add_flags, report
from benchmarks.torch_baseline import random_model
from recogem.lazy_decoder import Config

# A server keeps the previous version staged, so updates cycle through three to force staging.
VARIANTS = 3
PARTS = ["poisson", "overload", "exclude", "filter", "weights", "catalog", "schedule"]


def build_versions(testbed: Testbed, config: Config, beam: int) -> dict[str, Callable[[int], str]]:
    """Builds all that needs no new weights. Returns, for each kind of update, its versions."""
    args, folder, levels = testbed.args, testbed.folder, len(config.sid_vocab)
    common = f"top_k: 100\nprecision: {args.precision}\n"

    def catalog(variant: int) -> Path:
        shelves = 10 if "filter" in args.parts else 0
        write_catalog(folder / f"{variant}.csv", args.items, config.sid_vocab, variant, shelves)
        return folder / f"{variant}.csv"

    def other_catalog(i: int) -> None:
        testbed.run(
            "build", "--from", "base", "--catalog", files[i + 1], "--version", f"catalog-{i}"
        )

    def other_schedule(i: int) -> None:
        schedule = [beam] * (levels - 2) + [beam - 1 - i, beam]
        testbed.build(f"schedule-{i}", f"{common}beam: {schedule}", "--from", "base")

    def refit(number: int) -> str:
        for tensor in model.state_dict().values():
            tensor += 0.01 * tensor.flip(-1) + 1e-4
        model.save(folder / "model")
        testbed.run("build", "--from", "base", folder / "model", "--version", f"weights-{number}")
        return f"weights-{number}"

    with ThreadPoolExecutor() as pool:
        catalogs = pool.map(catalog, range(1 + VARIANTS * ("catalog" in args.parts)))
        model = random_model(config, "cpu", torch.bfloat16)
        model.save(folder / "model")
        files = list(catalogs)
        first = ["--catalog", files[0], "--columns", "all"]
        testbed.build("base", f"{common}beam: {beam}", folder / "model", *first)
        for part, build in [("catalog", other_catalog), ("schedule", other_schedule)]:
            if part in args.parts:
                list(pool.map(build, range(VARIANTS)))
    return {
        "weights": refit,
        "catalog": lambda number: f"catalog-{number % VARIANTS}",
        "schedule": lambda number: f"schedule-{number % VARIANTS}",
    }


def measure(testbed: Testbed, updates: dict[str, Callable[[int], str]]) -> None:
    args = testbed.args
    capacity = report("saturation", testbed.load(4))["qps"]
    rate = args.rate or round(0.7 * capacity)
    loads: dict[str, tuple[float, str, object]] = {
        "poisson": (args.seconds, "--rate", rate),
        "overload": (4, "--rate", 5 * capacity),
        "exclude": (4, "--exclude", 1000),
        "filter": (4, "--fields", json.dumps({"filter": {"shelf": 3}})),
    }
    for part in args.parts:
        if part in loads:
            report(part, testbed.load(*loads[part]))
        else:
            seconds = max(args.seconds, args.soak if part == "weights" else 0)
            report(part, testbed.load_with_updates(seconds, rate, updates[part]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload")
    parser.add_argument("--workloads", type=Path, default=WORKLOADS)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--precision", choices=["bf16", "fp8"], default="bf16")
    parser.add_argument("--items", type=int, default=10_000_000)
    parser.add_argument("--rate", type=float, help="the default is 70%% of saturation")
    parser.add_argument("--seconds", type=float, default=20, help="of each run at --rate")
    parser.add_argument("--soak", type=float, default=0, help="a longer time for the refits' run")
    add_flags(parser)
    args = parser.parse_args()
    workload = json.loads(args.workloads.read_text())[args.workload]
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        testbed = Testbed(args, Path(folder))
        updates = build_versions(testbed, Config.parse(workload["config"]), workload["beam"])
        with testbed.serving():
            measure(testbed, updates)


if __name__ == "__main__":
    main()
