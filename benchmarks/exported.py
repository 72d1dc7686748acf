"""How fast exported models run, and how long an export takes.

    python -m benchmarks.exported build FOLDER    # needs no GPU
    python -m benchmarks.exported time FOLDER
    python -m benchmarks.exported export-1b FOLDER

`build` exports `benchmarks.transformer`'s model and `lazy-0.2b`, and builds each as a version, and
the lazy decoder through its importer too. `time` runs `recogem bench` on each, and the
transformer's PyTorch peer.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

import recogem
from benchmarks import WORKLOADS, torch_baseline, transformer
from benchmarks.catalogs import write_catalog
from benchmarks.served import report
from recogem.lazy_decoder import Config, LazyDecoder

VERSIONS = ["transformer", "lazy-exported", "lazy-imported"]
POLICY = f"""
beam: {transformer.BEAM}
constrain: false
max_batch: 32
"""


def lazy_decoder(workload: str) -> tuple[LazyDecoder, dict[str, Any]]:
    """A model with random weights, and the keywords that export it."""
    config = Config.parse(json.loads(WORKLOADS.read_text())[workload]["config"])
    signature = {"codes": config.sid_vocab, "pathways": list(map(asdict, config.pathways))}
    return torch_baseline.seeded_model(config, "cpu"), signature


def export(model: nn.Module, signature: dict[str, Any], folder: Path) -> None:
    started = time.monotonic()
    recogem.export(model, folder, **signature)
    seconds, parameters = time.monotonic() - started, sum(p.numel() for p in model.parameters())
    report(f"export/{folder.name}", {"parameters": parameters, "seconds": seconds})


def command(args: argparse.Namespace, version: str, *words: object) -> list[str]:
    return [args.binary, *map(str, words), "--store", f"{args.folder}/store", "--version", version]


def build(args: argparse.Namespace, version: str) -> None:
    folder = args.folder / version
    if version == "transformer":
        shape = transformer.Shape()
        export(transformer.seeded_model(shape, "cpu"), signature := shape.signature(), folder)
    else:
        model, signature = lazy_decoder("lazy-0.2b")
        if version == "lazy-exported":
            export(model, signature, folder)
        else:
            model.save(folder)
    catalog, policy = folder / "items.csv", folder / "policy.yaml"
    write_catalog(catalog, 1000, signature["codes"], 0)
    policy.write_text(POLICY + f"precision: {args.precision}\n")
    words = "build", folder, "--catalog", catalog, "--policy", policy
    subprocess.run(command(args, version, *words), check=True, stdout=subprocess.DEVNULL)


def bench(args: argparse.Namespace) -> None:
    for version in VERSIONS:
        words = command(args, version, "bench", "--batch", "1,32", "--json")
        found = json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)
        for result in found["results"]:
            figures = {key: result[key] for key in ("batch", "p50_ms", "p99_ms", "floor_ms")}
            report(version, {"device": found["device"], **figures})
    subprocess.run([sys.executable, "-m", "benchmarks.transformer"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["build", "time", "export-1b"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--binary", default="recogem")
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp8"])
    args = parser.parse_args()
    if args.job == "build":
        with multiprocessing.get_context("spawn").Pool(len(VERSIONS)) as pool:
            pool.starmap(build, [(args, version) for version in VERSIONS])
    elif args.job == "time":
        bench(args)
    else:
        model, signature = lazy_decoder("lazy-1b-long")
        export(model.float(), signature, args.folder / "lazy-1b-long")


if __name__ == "__main__":
    main()
