"""What `recogem.load` adds to a request, a list and a table, and how long new weights take.

    scripts/extension && PYTHONPATH=python python -m benchmarks.in_process --device cuda

What is added is the caller's time less the engine's own, as its metrics count it. So it includes
the runtime's work on a request, and the wake-ups of both threads. RECOGEM_BIN is the binary.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch

import recogem
from benchmarks.catalogs import item_id, write_catalog
from benchmarks.served import report
from benchmarks.torch_baseline import seeded_model
from recogem.lazy_decoder import Config, Field, LazyDecoder, Pathway

ITEMS, HISTORY, CODES = 100_000, 50, [1024, 1024, 1024]
POLICY = "{beam: 512, max_batch: 16}"


def build(model: LazyDecoder, folder: Path, exported: bool) -> None:
    if exported:
        pathways = [asdict(pathway) for pathway in model.config.pathways]
        recogem.export(model, folder / "model", codes=CODES, pathways=pathways)
    else:
        model.save(folder / "model")
    write_catalog(folder / "items.csv", ITEMS, CODES, 0)
    (folder / "policy.yaml").write_text(POLICY)
    files = [
        "model",
        "--catalog=items.csv",
        "--policy=policy.yaml",
        "--store=store",
        "--version=v1",
    ]
    binary = os.environ.get("RECOGEM_BIN", "recogem")
    binary = os.path.abspath(binary) if os.sep in binary else binary
    subprocess.run([binary, "build", *files], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def engine_seconds(engine: recogem.Engine) -> float:
    return float(re.findall(r"^recogem_engine_seconds_sum (\S+)", engine.metrics(), re.M)[0])


def measure(engine: recogem.Engine, call: Callable[[], object], count: int) -> dict[str, float]:
    """Microseconds for each of the call's `count` requests, in the median of five rounds."""
    rounds = []
    for _ in range(5):
        inside, started = engine_seconds(engine), time.perf_counter()
        call()
        total, inside = time.perf_counter() - started, engine_seconds(engine) - inside
        rounds.append((total - inside, inside))
    added, inside = sorted(rounds)[2]
    return {"engine_us": round(1e6 * inside / count, 1), "added_us": round(1e6 * added / count, 1)}


def time_requests(engine: recogem.Engine, top_k: int, seconds: float) -> None:
    def draw(count: float) -> list[list[str]]:
        items = np.random.default_rng(0).integers(ITEMS, size=(max(int(count), 8), HISTORY))
        return [[item_id(item, ITEMS) for item in row] for row in items.tolist()]

    def one_by_one() -> None:
        for history in histories:
            engine.recommend(history=history, top_k=top_k)

    histories = draw(8)
    response = engine.recommend(history=histories[0], top_k=top_k)
    assert (len(response.items), response.unknown_items) == (top_k, 0)
    each = measure(engine, one_by_one, len(histories))["engine_us"] / 1e6
    histories = draw(seconds / each)
    report(f"request/top_k={top_k}", measure(engine, one_by_one, len(histories)))

    # A GPU runs a batch in little more time than one request.
    histories = draw(seconds / each * (1 if engine.device == "cpu" else 4))
    requests: list[Any] = [{"history": history, "top_k": top_k} for history in histories]
    table = pyarrow.Table.from_pylist(requests)
    for name, call in {
        "list": lambda: engine.recommend_many(requests),
        "table": lambda: engine.recommend_table(table),
    }.items():
        report(f"{name}/top_k={top_k}", {"rows": len(table), **measure(engine, call, len(table))})


def time_weights(engine: recogem.Engine, model: LazyDecoder, name: str, /, **options: Any) -> None:
    seconds = []
    for _ in range(3):
        for parameter in model.parameters():
            parameter.mul_(1.02).add_(0.001)
        started = time.perf_counter()
        engine.load_state_dict(model.state_dict(), **options)
        seconds.append(round(time.perf_counter() - started, 3))
    figures = {"first_s": seconds[0], "later_s": round(statistics.mean(seconds[1:]), 3)}
    report(name, {"parameters": sum(p.numel() for p in model.parameters()), **figures})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=os.environ.get("RECOGEM_DEVICE", "cpu"))
    parser.add_argument("--seconds", type=float, default=0.15, help="of each round")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, help="default: 128 on a CPU, and 1024 on a GPU")
    parser.add_argument("--exported", action="store_true", help="time an export's weights alone")
    args = parser.parse_args()
    width = args.width or (128 if args.device == "cpu" else 1024)
    config = Config(
        d_model=width,
        layers=args.layers,
        heads=width // 64,
        kv_groups=width // 64,
        ffn_width=4 * width,
        sid_vocab=CODES,
        pathways=[Pathway("history", HISTORY, [Field("item", "sid", 64)])],
    )
    model = seeded_model(config, args.device)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        build(model, Path(folder), args.exported)
        started = time.perf_counter()
        with recogem.load(f"{folder}/store", version="v1", device=args.device) as engine:
            seconds = round(time.perf_counter() - started, 3)
            report("load", {"device": engine.device, "width": width, "seconds": seconds})
            if args.exported:
                time_weights(engine, model, "weights/exported", model=model)
                time_weights(engine, model, "weights/unscored", model=model, check_scores=False)
            else:
                for top_k in (10, 100, 500):
                    time_requests(engine, top_k, args.seconds)
                time_weights(engine, model, "weights")


if __name__ == "__main__":
    main()
