"""Times the scoring of candidates beside a search of as many rows, and what `logprobs` adds.

    python -m benchmarks.candidates lazy-0.2b --device cuda

It builds the workload with random weights and a random catalog. A row is a prefix that a step runs
on. Each case prints one line of JSON, whose `ratio` is its time for a row over that of the search
at the nearest batch size.
"""

from __future__ import annotations

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import WORKLOADS
from benchmarks.catalogs import item_id, write_catalog
from benchmarks.served import Testbed, add_flags, report
from benchmarks.torch_baseline import random_model
from recogem.lazy_decoder import Config


def rows(sids: np.ndarray) -> int:
    """The prefixes that scoring these SIDs runs: the empty one, and each distinct proper one."""
    return 1 + sum(len(np.unique(sids[:, :depth], axis=0)) for depth in range(1, sids.shape[1]))


def context(config: Config, items: int, rng: random.Random) -> dict[str, Any]:
    """Every pathway at its full length."""

    def value(field: Any) -> object:
        if field.kind == "dense":
            return [rng.random() for _ in range(field.dim)]
        if field.kind == "ids":
            return rng.randrange(field.vocab)
        return item_id(rng.randrange(items), items)

    return {
        pathway.name: {f.name: [value(f) for _ in range(pathway.max_len)] for f in pathway.fields}
        for pathway in config.pathways
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload")
    parser.add_argument("--workloads", type=Path, default=WORKLOADS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--items", type=int, default=200_000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--time", default="300ms", help="for each case, after as long a warm-up")
    add_flags(parser)
    args = parser.parse_args()
    workload = json.loads(args.workloads.read_text())[args.workload]
    config, beam, rng = Config.parse(workload["config"]), workload["beam"], random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        testbed = Testbed(args, folder)
        random_model(config, "cpu", torch.bfloat16).save(folder / "model")
        write_catalog(folder / "catalog.csv", args.items, config.sid_vocab, 0)
        sids = np.loadtxt(folder / "catalog.csv", int, delimiter=",", skiprows=1)[:, 1:]
        policy = f"beam: {beam}\ntop_k: {beam}\nmax_batch: {args.batch}"
        testbed.build("base", policy, folder / "model", "--catalog", folder / "catalog.csv")

        searched = 1 + sum(min(beam, codes) for codes in config.sid_vocab[:-1])
        cases: dict[str, tuple[int, dict[str, object]]] = {
            "search": (searched, {}),
            "logprobs": (searched, {"logprobs": True}),
        }
        for count in (beam, 4 * beam, 10_000):
            chosen = rng.sample(range(args.items), count)
            ids = [item_id(number, args.items) for number in chosen]
            cases[f"{count} candidates"] = rows(sids[chosen]), {"candidates": ids}
        for case, (_, fields) in cases.items():
            requests = ({"features": context(config, args.items, rng)} | fields for _ in range(4))
            (folder / case).write_text("".join(json.dumps(request) + "\n" for request in requests))
        batches = sorted({1, max(args.batch // 8, 1), args.batch})
        flags = ["--batch", ",".join(map(str, batches)), "--time", args.time, "--json"]
        files = ["--requests", *(folder / case for case in cases)]
        out = testbed.run("bench", "--version", "base", "--device", args.device, *flags, *files)

    timed = {
        (Path(r["requests"]).name, r["batch"]): r["p50_ms"] for r in json.loads(out)["results"]
    }
    for (case, batch), ms in timed.items():
        total = batch * cases[case][0]
        nearest = min(batches, key=lambda size: abs(np.log(size * searched / total)))
        ratio = ms / total / (timed["search", nearest] / (nearest * searched))
        report(case, {"batch": batch, "rows": total, "ms": round(ms, 2), "ratio": round(ratio, 2)})


if __name__ == "__main__":
    main()
