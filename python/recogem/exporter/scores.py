"""PyTorch's own scores, which `recogem build` must reproduce."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .inputs import PREFIX, Name, Signature
from .trace import by_level, on_device

# Past this many parameters times events, fewer requests are scored, so that a CPU is soon done.
_LARGE = 10**9


def score(
    model: nn.Module, batch: Mapping[Name, Tensor], sids: Tensor, normalized: Sequence[bool]
) -> Tensor:
    """The log-probability of each of `sids` for the same row of a batch. `normalized` tells the
    levels for which the model gives log-probabilities."""
    total = torch.zeros(len(sids), dtype=torch.float64)
    levels = by_level(model(*on_device(model, {**batch, PREFIX: sids[:, :-1]})))
    for logits, codes, is_normalized in zip(levels, sids.T, normalized):
        logits = logits.cpu().double()
        logprobs = logits if is_normalized else logits.log_softmax(-1)
        total += logprobs.gather(1, codes[:, None])[:, 0]
    return total


def expected_scores(
    model: nn.Module, signature: Signature, normalized: Sequence[bool], shortest: Tensor
) -> dict[str, Any]:
    """`scores.json`: some SIDs, and their scores for requests that the trace has not seen.
    `shortest` has the lengths of the shortest request that the graph takes."""
    size = sum(p.numel() for p in model.parameters()) * sum(p.max_len for p in signature.pathways)
    requests, count = (8, 4) if size < _LARGE else (3, 1)
    random = torch.Generator().manual_seed(1)
    lengths = signature.ragged(requests, random)
    lengths[-1] = shortest
    batch = signature.draw(lengths, random)
    codes = [torch.randint(codes, (count,), generator=random) for codes in signature.codes]
    sids = torch.stack(codes, 1).unique(dim=0)
    pairs = {name: tensor.repeat_interleave(len(sids), 0) for name, tensor in batch.items()}
    scores = score(model, pairs, sids.repeat(requests, 1), normalized).view(requests, -1)
    if not scores.isfinite().all():
        raise ValueError("the model's own scores are not all finite")

    def events(request: int, number: int) -> dict[str, Any]:
        pathway, length = signature.pathways[number], int(lengths[request, number])
        columns: dict[str, list[Tensor]] = {"ids": [], "dense": []}
        for field in pathway.fields:
            tensor = batch[pathway.name, field.name][request].reshape(pathway.max_len, -1)
            columns["dense" if field.kind == "dense" else "ids"].append(tensor[:length])
        lists = {k: torch.cat(v, 1).flatten().tolist() if v else [] for k, v in columns.items()}
        return {"len": length, **lists}

    return {
        "sids": sids.tolist(),
        "requests": [
            {"inputs": [events(i, n) for n in range(len(lengths.T))], "scores": row.tolist()}
            for i, row in enumerate(scores)
        ],
    }
