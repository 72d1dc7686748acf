"""Compares a built version with the PyTorch model that it should be."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .exporter.inputs import Field, Pathway, Signature
from .exporter.scores import score
from .exporter.trace import for_inference, in_f32

# The policy's keys that say what the model reads. The others only change the search.
_PROMPT_KEYS = {"prompt", "messages", "chat_template_kwargs", "slots", "item", "separator"}
_PROMPT_KEYS |= {"tokens", "special_tokens", "max_history", "max_context"}
_REQUESTS, _BEAM, _ITEMS, _MAX_TOKENS = 6, 4, 64, 128

# Gives the model's scores of some SIDs, for the request of that number.
Scorer = Callable[[int, list[list[int]]], list[float]]


def compare(
    model: nn.Module, store: str | os.PathLike[str], version: str, *, tolerance: float = 1e-3
) -> float:
    """Returns the largest difference between the version's scores and the model's own, over a few
    random requests, in f32. Raises `ValueError` if that is over `tolerance`.

    For a version that reads tokens, `model` is called as transformers' models are. For any other,
    it is called as by `export`. It needs the `recogem` command, which RECOGEM_BIN may name.
    """
    model = in_f32(model)
    source = ["--store", os.fspath(store), "--version", version]
    stored = json.loads(_run("inspect", "--json", *source))
    contract, random = stored["contract"], torch.Generator().manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, for_inference(model):
        policy = _write(scratch, "policy.yaml", _plain_policy(stored["policy"]))
        build = ["--from", version, "--policy", policy, "--force"]
        if contract["reads_tokens"]:
            requests, scorer = _token_requests(model, contract, random)
        else:
            catalog, requests, scorer = _event_requests(model, contract, stored["graph"], random)
            build += ["--catalog", _write(scratch, "catalog.json", catalog), "--columns", ""]
            build += ["--private-columns", "", "--rename", ""]
        plain = ["--store", f"{scratch}/store", "--version", f"plain-{stored['digest'][-12:]}"]
        _run("copy", *source, "--to", f"{scratch}/store")
        _run("build", *build, *plain)
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        answers = _run("recommend", *plain, "--device", "cpu", stdin=lines).splitlines()
        pairs = []
        for number, answer in enumerate(answers):
            items = json.loads(answer)["items"]
            own = scorer(number, [item["sid"] for item in items])
            pairs += [(item["score"], expected, item["sid"]) for item, expected in zip(items, own)]
    errors = torch.tensor([served - expected for served, expected, _ in pairs]).abs()
    if not errors.max() <= tolerance:
        served, expected, sid = pairs[int(errors.argmax())]
        raise ValueError(
            f"{version} is not this model: it gives the SID {sid} the score {served:.4f}, and the "
            f"model gives {expected:.4f}"
        )
    return float(errors.max())


def _plain_policy(policy: dict[str, Any]) -> dict[str, Any]:
    """The same prompts with a plain search, whose scores are the model's log-probabilities."""

    def prompt(keys: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if key in _PROMPT_KEYS}

    # The profiles stay, since a slot may be used only in one of their prompts.
    profiles = {name: prompt(keys) for name, keys in policy["profiles"].items()}
    return prompt(policy) | {"profiles": profiles, "beam": _BEAM, "top_k": 100}


def _run(*args: str, stdin: str = "") -> str:
    command = [os.environ.get("RECOGEM_BIN", "recogem"), *args]
    # A notebook's environment is often not on the path.
    if (
        "RECOGEM_BIN" not in os.environ
        and not shutil.which("recogem")
        and find_spec("._native", __package__)
    ):
        command[:1] = [sys.executable, "-m", "recogem"]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"recogem {args[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _write(folder: str, name: str, value: Any) -> str:
    Path(folder, name).write_text(json.dumps(value))
    return str(Path(folder, name))


def _token_requests(
    model: Any, contract: dict[str, Any], random: torch.Generator
) -> tuple[list[Any], Scorer]:
    [tokens], device = contract["inputs"], next(model.parameters()).device
    longest = min(tokens["max_len"], _MAX_TOKENS)
    lengths = [longest, *torch.randint(1, longest + 1, [_REQUESTS - 1], generator=random).tolist()]
    prompts = [
        torch.randint(tokens["id_bounds"][0], [n], generator=random).tolist() for n in lengths
    ]

    def score_sid(prompt: list[int], sid: list[int]) -> float:
        levels = zip(contract["levels"], sid)
        chosen = [level["tokens"][code] if "tokens" in level else code for level, code in levels]
        if contract["start"] == "last_of_context":
            ids = {"input_ids": prompt + chosen[:-1]}
        else:
            config = getattr(model, "config", None)
            start = getattr(config, "decoder_start_token_id", None)
            start = contract["start"]["token"] if start is None else start
            ids = {"input_ids": prompt, "decoder_input_ids": [start, *chosen[:-1]]}
        result = model(**{name: torch.tensor([v], device=device) for name, v in ids.items()})
        logits = getattr(result, "logits", result)[0, -len(sid) :].cpu().double()
        return float(logits.log_softmax(-1)[range(len(sid)), chosen].sum())

    requests = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in prompts]
    return requests, lambda number, sids: [score_sid(prompts[number], sid) for sid in sids]


def _event_requests(
    model: nn.Module, contract: dict[str, Any], graph: dict[str, Any], random: torch.Generator
) -> tuple[dict[str, list[int]], list[Any], Scorer]:
    """Also returns a catalog, which has every SID that the requests name."""
    codes = tuple(level["codes"] for level in contract["levels"])
    signature = Signature(tuple(map(Pathway.from_stored, contract["inputs"])), codes)
    lengths = signature.ragged(_REQUESTS, random)
    batch = signature.draw(lengths, random)
    drawn = torch.stack([torch.randint(n, [_ITEMS], generator=random) for n in codes], 1)
    catalog = {f"drawn-{i}": sid for i, sid in enumerate(drawn.tolist())}
    # A head with more rows than codes is a softmax over a shared vocabulary, which the model takes.
    normalized = [_head_rows(graph, level) > count for level, count in enumerate(codes)]

    def column(pathway: Pathway, field: Field, number: int) -> list[Any]:
        length = batch[pathway.name, "length"][number]
        values = batch[pathway.name, field.name][number, :length].tolist()
        if field.kind != "sid":
            return values
        items = {f"event-{len(catalog) + i}": sid for i, sid in enumerate(values)}
        catalog.update(items)
        return list(items)

    def scorer(number: int, sids: list[list[int]]) -> list[float]:
        rows: Tensor = torch.full([len(sids)], number)
        own = {name: tensor[rows] for name, tensor in batch.items()}
        return score(model, own, torch.tensor(sids), normalized).tolist()

    requests = [
        {
            "features": {
                p.name: {f.name: column(p, f, i) for f in p.fields} for p in signature.pathways
            }
        }
        for i in range(_REQUESTS)
    ]
    return catalog, requests, scorer


def _head_rows(graph: dict[str, Any], level: int) -> int:
    head = (graph["steps"][level] if "steps" in graph else graph["step"])[-1]
    return int(graph["weights"][head["weight"].replace("{step}", str(level))][0])
