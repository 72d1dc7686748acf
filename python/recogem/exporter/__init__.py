"""Exports a PyTorch model as a folder that `recogem build` takes.

    model ─trace─▶ program ─interpret─▶ values ─lower─▶ nodes ─fuse─▶ nodes ─write─▶ graph.json

- The *probes* are the few made-up requests that the model is traced on, of different lengths.
- What depends only on weights, lengths and IDs is *known*: it is computed, and not translated.
  Masks, positions and index arithmetic are learned from their numbers, however they are spelt.
- The rest become *values*, over all rows of all probes. A *view* is a tensor of their elements.
- A *node* is a value on one kind of rows: events, context tokens, requests, or a step's beams.

| Step | Starts in | Its other files |
|---|---|---|
| trace | `trace` | `inputs` makes the probes, and `experts` finds mixtures of experts first |
| interpret | `interpret` | `aten`, `matmul`, `algebra`, `values`, `view`, `known`, `indices` |
| lower | `lower` | `attention`, `rotary`, `tables`, `patterns`, `nodes`, `rows`, `operands` |
| fuse | `fuse` | |
| write | `write` | `scores` gives what `build` checks, and `refit` the tensors for new weights |
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.export import ExportedProgram

from .errors import ExportError
from .experts import experts_replaced
from .fuse import Fusion
from .indices import Probes
from .inputs import Signature
from .interpret import Interpreter
from .known import Known
from .lower import Lowering
from .nodes import Node
from .rows import Segment
from .scores import expected_scores
from .trace import for_inference, in_f32, on_device, placeholders, trace
from .view import View
from .write import Writer, narrowest

__all__ = ["ExportError", "export"]

# Of the five probes, one is full, two have random lengths, and two are the shortest requests.
_RAGGED, _PROBES = 3, 5
_RECURSION = 100_000


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    codes: Sequence[int],
    pathways: Sequence[Mapping[str, Any]],
) -> None:
    """Writes `graph.json`, `model.safetensors` and `scores.json` into `folder`.

    `model(context, prefix)` takes each pathway's right-padded fields and `length`, and the first
    codes of a SID. It returns each level's logits. `codes` is the number of codes on each level.
    Raises `ExportError`, with the module and line, if the engines cannot run the model.
    """
    signature = Signature.parse(pathways, codes)
    folder = Path(folder)
    for name in ("model.safetensors", "graph.json"):
        if (folder / name).exists() and not (folder / "scores.json").exists():
            raise FileExistsError(f"{folder / name} is not from an export; name another folder")
    model = in_f32(model)
    with for_export(model):
        graph, tensors, scores_of = translate(model, signature)
        scores = scores_of(model)
    _save(folder, graph, {name: known.value for name, known in tensors.items()}, scores)


@contextlib.contextmanager
def for_export(model: nn.Module) -> Iterator[None]:
    limit = sys.getrecursionlimit()
    try:
        # Lowering follows the model from its logits to its inputs.
        sys.setrecursionlimit(max(limit, _RECURSION))
        with for_inference(model):
            yield
    finally:
        sys.setrecursionlimit(limit)


def translate(
    model: nn.Module, signature: Signature
) -> tuple[Any, dict[str, Known], Callable[[nn.Module], Any]]:
    """The graph, its tensors, and a function that gives a model's `scores.json`."""
    random = torch.Generator().manual_seed(0)
    batch = signature.draw(signature.ragged(_PROBES, random), random)
    with experts_replaced(model, lambda: model(*on_device(model, batch))):
        program = trace(model, batch)
    read = {name for node, name in placeholders(program, batch).items() if node.users}
    signature = _require_unmeasured(signature, read)

    lowering, heads, shortest = _lower_for_shortest(program, signature, random)
    pairs = zip(signature.pathways, shortest.tolist())
    signature = replace(signature, pathways=tuple(replace(p, min_len=n) for p, n in pairs))

    layout = lowering.layout.segments
    is_default = not layout or layout == [Segment(i, 1) for i in range(len(shortest))]
    Fusion(heads, signature, has_one_space=is_default and len(shortest) == 1).run()
    writer = Writer(signature, lowering.attention.continues_context)
    graph = writer.graph(heads, None if is_default else layout)
    normalized = [head.keys["is_normalized"] for head in heads]
    return graph, writer.tensors, lambda m: expected_scores(m, signature, normalized, shortest)


def _lower_for_shortest(
    program: ExportedProgram, signature: Signature, random: torch.Generator
) -> tuple[Lowering, list[Node], Tensor]:
    """A model may have no answer for an empty pathway, which requests must then fill. So this tries
    empty pathways, then one event in the longest, and then one in each. It also returns the
    lengths that worked."""
    least = torch.tensor([pathway.min_len for pathway in signature.pathways])
    longest = max(range(len(least)), key=lambda i: signature.pathways[i].max_len)
    one_event = least.clamp(min=(torch.arange(len(least)) == longest).long())
    ragged, options = signature.ragged(_RAGGED, random), [least, one_event, least.clamp(min=1)]
    logits = None
    while True:
        shortest = options.pop(0)
        options = [other for other in options if not torch.equal(other, shortest)]
        try:
            if logits is None:
                lengths = torch.cat([ragged, torch.stack([one_event.maximum(shortest), shortest])])
                interpreter = Interpreter(Probes(signature, lengths))
                logits = _check_logits(interpreter.run(program), signature)
            probes = (lengths >= shortest).all(1).nonzero()[:, 0]
            return *_lower(interpreter, logits, probes), shortest
        # PyTorch raises the last two where an index is out of range.
        except (ExportError, IndexError, RuntimeError):
            if not options:
                raise


def _require_unmeasured(signature: Signature, read: set[tuple[str, str]]) -> Signature:
    """A pathway of one event whose `length` is never read, such as a user's, is always given."""
    pathways = []
    for pathway in signature.pathways:
        is_read = any(name == pathway.name for name, _ in read)
        is_required = is_read and pathway.max_len == 1 and (pathway.name, "length") not in read
        pathways.append(replace(pathway, min_len=1) if is_required else pathway)
    return replace(signature, pathways=tuple(pathways))


def _check_logits(outputs: list[Any], signature: Signature) -> list[View]:
    for output in outputs:
        if isinstance(output, ExportError):
            raise output
    shapes = [getattr(output, "shape", None) for output in outputs]
    if shapes != [(_PROBES, codes) for codes in signature.codes]:
        raise ExportError(
            f"for {_PROBES} requests and `codes` of {list(signature.codes)}, the model gave logits "
            f"of the shapes {shapes}",
            "Return a tensor of [batch, codes] for each level. Of a shared vocabulary, return each "
            "level's columns: of the logits, or of their log-softmax to keep its scores.",
        )
    if not all(isinstance(output, View) for output in outputs):
        raise ExportError("a level's logits do not depend on the request", "Read the context.")
    return outputs


def _lower(
    interpreter: Interpreter, logits: list[View], probes: Tensor
) -> tuple[Lowering, list[Node]]:
    lowering = Lowering(interpreter.values, interpreter.probes)
    heads = lowering.heads(logits, probes)
    if lowering.attention.continues_context and not lowering.layout.counts(probes).all():
        raise ExportError("step 0 has no token to read", "Give every request an event.")
    return lowering, heads


def _save(folder: Path, graph: Any, tensors: dict[str, Tensor], scores: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored = {name: narrowest(tensor) for name, tensor in tensors.items()}
    # The scores go first, so that `build` refuses a folder that was left half written.
    (folder / "scores.json").write_text(json.dumps(scores) + "\n")
    (folder / "graph.json").write_text(json.dumps(graph, indent=1) + "\n")
    save_file(stored, folder / "model.safetensors")
