"""Finds norms and activations, however they are spelt, by running a candidate on test numbers."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .known import Known, pick
from .nodes import Node, Nodes, rounded, unstretched, vector
from .values import ACTIVATIONS

_RENAMED = {"min": "minimum", "max": "maximum"}
_ARITHMETIC = {"add", "sub", "mul", "div", "pow", "abs", "sqrt", "exp", "tanh", "sigmoid", "erf"}
# No spelling of a norm or an activation takes more operations in a row.
_DEPTH = 12


def _evaluate(node: Node, base: Node, x: Tensor, runs: set[int], depth: int = 0) -> Tensor | None:
    """A node's result where `base` is `x`, if it reads nothing else. `runs` gets its sums' runs."""
    if node is base:
        return x
    if node.op == "number":
        return x.new_full((len(x), node.width), node.keys["value"])
    is_sum = node.op == "reduce" and node.keys["kind"] == "sum"
    is_simple = is_sum or node.op == "select" or node.applies(*_ARITHMETIC, *_RENAMED)
    if depth > _DEPTH or not is_simple:
        return None
    inputs = []
    for source in node.inputs:
        if (result := _evaluate(source, base, x, runs, depth + 1)) is None:
            return None
        inputs.append(result)
    if is_sum:
        runs.add(node.keys["run"])
        return inputs[0].unflatten(1, (node.width, -1)).sum(-1)
    if node.op == "select":
        return pick(inputs[0].T, node.keys["columns"]).T
    function = node.keys["function"]
    return getattr(torch, _RENAMED.get(function, function))(*inputs)


def _bases(node: Node, depth: int) -> list[Node]:
    """The nodes that an elementwise expression may be a function of, nearest first."""
    found = [x for x in node.inputs if x.width == node.width and x.op != "number"]
    deeper = [_bases(x, depth - 1) for x in found if x.op == "apply" and depth > 1]
    return list(dict.fromkeys([*found, *[x for bases in deeper for x in bases]]))


def activation(nodes: Nodes, node: Node) -> Node | None:
    if not node.applies("mul", "div", "max") or any(x.op == "select" for x in node.inputs):
        return None
    x = torch.linspace(-6, 6, 49, dtype=torch.float64)[:, None].expand(-1, node.width)
    for base in _bases(node, 2):
        if (y := _evaluate(node, base, x, set())) is None:
            continue
        for name, function in ACTIVATIONS.items():
            if torch.allclose(y[:, 0], function(x[:, 0]), rtol=0, atol=1e-6):
                return nodes.make("apply", node.space, node.width, [base], function=name)
    return None


def norm(nodes: Nodes, node: Node) -> Node | None:
    """`gain * x / sqrt(mean(x²) + eps)`, after any centring. Two rows give gain and eps."""
    if not node.applies("mul", "div") or all(unstretched(x) is x for x in node.inputs):
        return None
    random = torch.Generator().manual_seed(0)
    sizes = torch.tensor([1.0, 1e-3, 30.0, 0.03], dtype=torch.float64)[:, None]
    x = (torch.randn(4, node.width, generator=random, dtype=torch.float64) + 0.5) * sizes
    for base in reversed(_bases(node, 2)):
        runs: set[int] = set()
        y = _evaluate(node, base, x, runs)
        if y is None or len(runs) != 1 or node.width % (run := runs.pop()):
            continue
        y, plain = y.unflatten(1, (-1, run)), x.unflatten(1, (-1, run))
        for centered in (False, True):
            rows = plain - plain.mean(-1, keepdim=True) if centered else plain
            squares = rows.square().mean(-1, keepdim=True)
            (a, b), (p, q) = ((rows / y)[:2, 0, 0] ** 2).tolist(), squares[:2, 0, 0].tolist()
            if not a > b:
                continue
            gain = math.sqrt((p - q) / (a - b))
            eps = max(b * gain**2 - q, 0.0)
            eps = rounded(eps) if eps > 1e-16 else 1e-24
            if torch.allclose(y, gain * rows / (squares + eps).sqrt(), rtol=1e-5, atol=1e-9):
                weight = Known.of(torch.full, [run], rounded(gain))
                keys = {"weight": weight, "bias": None, "eps": eps, "centered": centered}
                return nodes.make("norm", node.space, node.width, [base], **keys)
    return None


def affine(nodes: Nodes, node: Node) -> Node | None:
    """Moves a gain or a bias into the norm before it."""
    if not node.applies("mul", "add") or node.inputs[0].op != "norm" or not node.inputs[1].is_fixed:
        return None
    normed, keys, row = node.inputs[0], dict(node.inputs[0].keys), vector(node.inputs[1])
    run = keys["weight"].shape[0]
    runs = row.scrambled().view(-1, run)
    if not bool((runs == runs[0]).all()):
        return None
    row = Known.of(pick, row, torch.arange(run))
    if node.applies("add"):
        keys["bias"] = Known.of(torch.add, row, keys["bias"]) if keys["bias"] else row
    else:
        keys["weight"] = Known.of(torch.mul, row, keys["weight"])
        keys["bias"] = keys["bias"] and Known.of(torch.mul, row, keys["bias"])
    return nodes.make("norm", node.space, node.width, normed.inputs, **keys)


PATTERNS = [affine, norm, activation]
