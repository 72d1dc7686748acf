"""The rate and memory of `recommend --input`, beside the engine's own rate.

    python -m benchmarks.batches CHECKPOINT CATALOG --device cuda

The model must take a `history`, and the catalog be a JSON object by item ID. The engine's rate is
that of `recogem bench` on the same requests, at the policy's largest batch. Every history is of
full length.
A job is timed from when its model is ready until its output is whole.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.served import Figures, report

DISTINCT_HISTORIES = 5000


def command(args: argparse.Namespace, folder: Path, *words: object) -> list[str]:
    return [args.binary, *map(str, words), "--store", str(folder / "store"), "--version", "v1"]


def build(args: argparse.Namespace, folder: Path) -> None:
    policy = folder / "policy.yaml"
    settings = {"beam": args.beam, "top_k": args.top_k, "max_batch": args.max_batch}
    policy.write_text(json.dumps({**settings, "max_history": args.history}))
    words = "build", args.checkpoint, "--catalog", args.catalog, "--policy", policy
    subprocess.run(command(args, folder, *words), check=True, stdout=subprocess.DEVNULL)


def engine(args: argparse.Namespace, folder: Path) -> Figures:
    words = "bench", "--device", args.device, "--batch", args.max_batch, "--json"
    requests = folder / "distinct.jsonl"
    write_requests(args, requests, DISTINCT_HISTORIES)
    found = json.loads(
        subprocess.check_output(command(args, folder, *words, "--requests", requests))
    )
    [result] = found["results"]
    return {"device": found["device"], "context": result["context"], "rate": result["qps"]}


def write_requests(args: argparse.Namespace, path: Path, rows: int) -> None:
    items, draw = list(json.loads(args.catalog.read_text())), random.Random(0)
    histories = [draw.choices(items, k=args.history) for _ in range(DISTINCT_HISTORIES)]
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        repeated = pa.chunked_array([pa.array(histories)] * (rows // DISTINCT_HISTORIES + 1))
        pq.write_table(pa.table({"user": range(rows), "history": repeated[:rows]}), path)
        return
    texts = [json.dumps(history) for history in histories]
    with path.open("w") as file:
        for row in range(rows):
            file.write(f'{{"user": {row}, "history": {texts[row % DISTINCT_HISTORIES]}}}\n')


def job(args: argparse.Namespace, folder: Path, source: Path, output: Path) -> Figures:
    words = "recommend", "--device", args.device, "--input", source, "--output", output
    started = time.monotonic()
    process = subprocess.Popen(command(args, folder, *words), stderr=subprocess.PIPE, text=True)
    assert process.stderr
    said = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    summary = re.search(r"answered (\d+) rows in (\S+) s, (\d+) a second.*\n.* (\d+)%", said)
    if status or not summary:
        raise SystemExit(said)
    return {
        "rows": int(summary[1]),
        "seconds": float(summary[2]),
        "rate": int(summary[3]),
        "engine_busy": int(summary[4]) / 100,
        "seconds_with_start": round(time.monotonic() - started, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_mib": usage.ru_maxrss >> 10,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("catalog", type=Path)
    parser.add_argument("--binary", default=os.environ.get("RECOGEM_BIN", "recogem"))
    parser.add_argument("--device", default=os.environ.get("RECOGEM_DEVICE", "auto"))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=22, help="fewer rows, if they take longer")
    parser.add_argument("--history", type=int, default=20, help="the items that the model reads")
    parser.add_argument("--beam", type=int, default=32)
    parser.add_argument("--top-k", type=int, default=10)
    parser.add_argument("--max-batch", type=int, default=256)
    parser.add_argument("--input", default="parquet", choices=["parquet", "jsonl"])
    parser.add_argument("--output", default="answers.parquet", help="a file's name, or a folder's")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        build(args, folder)
        alone = report("engine", engine(args, folder))
        full = min(args.rows, int(alone["rate"] * args.seconds))
        for name, rows in {"tenth": full // 10, "full": full}.items():
            source = folder / f"{name}.{args.input}"
            # In another process, since a child's peak memory starts at that of its parent.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_requests, args, source, rows).result()
            figures = job(args, folder, source, folder / f"{name}-{args.output}")
            report(name, {**figures, "share_of_engine": round(figures["rate"] / alone["rate"], 3)})


if __name__ == "__main__":
    main()
