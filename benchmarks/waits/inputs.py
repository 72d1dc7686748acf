"""Seeded random models, requests and stores, of any size."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

import numpy as np
import torch

from benchmarks.catalogs import item_id
from benchmarks.torch_baseline import random_model
from recogem.lazy_decoder import Config, Field, Pathway

HISTORY = 20


def write_model(folder: Path, width: int, layers: int, codes: list[int], beam: int) -> Path:
    """A lazy decoder in bf16, with its policy. A layer has 18 x width x width weights."""
    heads = max(width // 64, 1)
    history = Pathway("history", HISTORY, [Field("item", "sid", 8)])
    torch.manual_seed(layers)
    config = Config(width, layers, heads, 4 * width, codes, [history], kv_groups=heads)
    random_model(config, "cpu", torch.bfloat16).save(folder)
    (folder / "policy.yaml").write_text(f"beam: {beam}\n")
    return folder


def write_requests(path: Path, lines: int, items: int, **fields: object) -> Path:
    """Up to 10,000 different histories of `write_catalog`'s items, repeated to fill `lines`."""
    histories = np.random.default_rng(0).integers(items, size=(min(lines, 10_000), HISTORY))
    ids = ([item_id(item, items) for item in history] for history in histories)
    block = "".join(json.dumps({"history": history, **fields}) + "\n" for history in ids)
    with path.open("w") as file:
        file.writelines([block] * (lines // len(histories)))
    return path


def write_versions(store: Path, like: bytes, count: int) -> Path:
    """Versions that differ from the manifest `like` in one blob each, in a store's layout."""

    def put(folder: str, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        (store / folder / digest).write_bytes(content)
        return f"sha256:{digest}"

    for folder in ("blobs", "manifests", "versions"):
        (store / folder).mkdir(parents=True)
    manifest = json.loads(like)
    blob = min((t["blob"] for t in manifest["weights"].values()), key=lambda blob: blob["size"])
    for number in range(count):
        name = manifest["name"] = f"v{number}"
        blob["digest"] = put("blobs", number.to_bytes(blob["size"], "little"))
        digest = put("manifests", json.dumps(manifest, separators=(",", ":")).encode())
        (store / "versions" / name).write_text(json.dumps({"name": name, "digest": digest}))
    return store
