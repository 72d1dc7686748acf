"""Writes each of PyTorch's core operators, which it calls ATen, in the arithmetic of views."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from .algebra import Operand
from .errors import ExportError
from .known import Known
from .matmul import Matmuls
from .values import Experts
from .view import View, concatenate

_UNCHANGED = {"alias", "clone", "contiguous", "detach", "lift_fresh_copy", "_conj"}
_MOVES = {
    *("permute", "transpose", "t", "slice", "select", "expand", "unsqueeze", "squeeze", "flip"),
    *("repeat", "index", "index_select", "gather", "diagonal", "roll", "unfold", "narrow"),
}
# Operators that write one tensor into another, and where the written one is among their arguments.
_WRITES = {"slice_scatter": 1, "select_scatter": 1, "index_put": 2, "scatter": 3}
_WRITES |= {"masked_scatter": 2, "index_copy": 3}
_UNARY = {"abs", "exp", "log", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos", "floor"}
_UNARY |= {"relu", "silu"}
_RENAMED = {"minimum": "min", "maximum": "max", "lt": "less", "eq": "equal", "where": "where"}
_RENAMED |= {"logical_and": "min", "bitwise_and": "min", "logical_or": "max", "bitwise_or": "max"}


@dataclass
class Complex:
    """Complex activations, as some write rotary positions."""

    real: Any
    imaginary: Any


class Translator(Matmuls):
    def translate(self, node: Node, name: str, args: list[Any]) -> Any:
        """`args` has all of the operator's arguments in its schema's order, defaults included."""
        if name == "view_as_complex" or any(isinstance(a, Complex) for a in args):
            return self._complex(name, args)
        # Each gives None for an operator that is not of its kind.
        for kind in (self._rearrangement, self._elementwise, self._reduction, self._layer):
            if (result := kind(node, name, args)) is not None:
                return result
        raise ExportError(
            f"`{node.target}` has no counterpart in the engines",
            "Write it with projections, norms, attention, elementwise functions and sums.",
        )

    def _rearrangement(self, node: Node, name: str, args: list[Any]) -> Any:
        """Operators that move or select elements."""
        target: Any = node.target
        x = args[0]
        if name in _UNCHANGED or name == "_to_copy" and not _truncates(node):
            return x
        if name in ("view", "reshape", "_unsafe_view"):
            return x.reshape(*args[1])
        if name == "gather" and isinstance(args[2], View):
            return self.gather(*args[:3])
        if name in ("scatter", "scatter_add") and isinstance(args[2], View):
            return self.scatter(x, args[1], args[2], args[3], add=name == "scatter_add")
        if name in _MOVES:
            indices = _concrete(args[1 : len(node.args)])
            return (x if isinstance(x, View) else self.view(x)).move(target, *indices)
        if name in _WRITES and not (name == "index_put" and args[3]):
            return self._write(target, name, args[: len(node.args)])
        match name:
            case "copy":
                return self.view(args[1]).expand(x.shape)
            case "cat":
                return concatenate([self.view(part) for part in x], args[1])
            case "split_with_sizes":
                starts = [sum(args[1][:i]) for i in range(len(args[1]))]
                return [x.move(Tensor.narrow, args[2], *run) for run in zip(starts, args[1])]
            case "constant_pad_nd":
                fills = self.view(args[2]).maps
                padded = [
                    torch.constant_pad_nd(tensor.expand(x.shape), args[1], int(fill))
                    for tensor, fill in zip(x.maps, fills)
                ]
                return View.of(padded[0].shape, padded)
        return None

    def _elementwise(self, node: Node, name: str, args: list[Any]) -> Any:
        x, apply = args[0], self.apply
        if name in _UNARY or name in ("mul", "pow") or name == "div" and not any(args[2:]):
            return apply(name, *args[:2])
        if name in _RENAMED:
            return apply(_RENAMED[name], *args)
        match name:
            case "add" | "sub":
                return apply(name, x, args[1] if args[2] == 1 else apply("mul", args[1], args[2]))
            case "neg":
                return apply("mul", x, -1.0)
            case "reciprocal":
                return apply("div", 1.0, x)
            case "rsqrt":
                return apply("div", 1.0, apply("sqrt", x))
            case "expm1":
                return apply("sub", apply("exp", x), 1.0)
            case "log1p":
                return apply("log", apply("add", x, 1.0))
            case "gt":
                return apply("less", args[1], x)
            case "ge" | "le" | "ne":
                pair = args[::-1] if name == "le" else args
                return apply("sub", 1.0, apply("equal" if name == "ne" else "less", *pair))
            case "logical_not" | "bitwise_not":
                return apply("equal", x, 0.0)
            case "gelu":
                return apply("gelu_tanh" if args[1] == "tanh" else "gelu", x)
            case "leaky_relu":
                return apply("where", apply("less", x, 0.0), apply("mul", x, args[1]), x)
            case "elu":
                decay = apply("sub", apply("exp", apply("mul", apply("min", x, 0.0), args[3])), 1.0)
                below = apply("mul", decay, args[1])
                return apply("mul", apply("add", apply("relu", x), below), args[2])
            case "sign":
                return apply("sub", apply("less", 0.0, x), apply("less", x, 0.0))
            case "log2" | "log10":
                return apply("mul", apply("log", x), 1 / math.log(int(name[3:])))
            case "clamp" | "hardtanh":
                x = x if args[1] is None else apply("max", x, args[1])
                return x if args[2] is None else apply("min", x, args[2])
        return None

    def _reduction(self, node: Node, name: str, args: list[Any]) -> Any:
        x, apply = args[0], self.apply
        match name:
            case "amin":
                return apply("mul", self.reduce("max", apply("mul", x, -1.0), *args[1:3]), -1.0)
            case "sum" | "amax":
                return self.reduce("sum" if name == "sum" else "max", x, args[1], args[2])
            case "any" if len(args) == 3:
                return self.reduce("max", x, pytree.tree_leaves(args[1]), args[2])
            case "mean" if len(args) > 2:
                return self.mean(x, args[1], args[2])
            case "var":
                return self.variance(x, args[1], args[3], 1 if args[2] is None else args[2])
            case "linalg_vector_norm" if 0 < args[1] < math.inf:
                powers = apply("pow", x if args[1] == 2 else apply("abs", x), args[1])
                total = self.reduce("sum", powers, args[2], args[3])
                return apply("sqrt", total) if args[1] == 2 else apply("pow", total, 1 / args[1])
            case "cumsum":
                return self.cumulative_sum(x, args[1])
            case "_softmax" | "_log_softmax":
                return self.softmax(x, args[1], log=name == "_log_softmax")
            case "topk":
                return self.top(*args[:4])
            case "max" if len(args) == 3:
                index = self.top(x, 1, args[1], True)[1]
                index = index if args[2] else index.move(Tensor.squeeze, args[1])
                return self.reduce("max", x, [args[1]], args[2]), index
            case "argmax" if args[1] is not None:
                index = self.top(x, 1, args[1], True)[1]
                return index if args[2] else index.move(Tensor.squeeze, args[1])
        return None

    def _layer(self, node: Node, name: str, args: list[Any]) -> Any:
        """Projections, norms, attention and experts."""
        x, apply = args[0], self.apply
        match name:
            # Over single tokens and in one group, a convolution is a projection.
            case "convolution" if args[1].shape[2:] == (1,) and args[3:7] == [[1], [0], [1], False]:
                if args[8] == 1:
                    weight = Known.of(torch.squeeze, args[1], 2)
                    rows = self.linear(x.move(Tensor.transpose, 1, 2), weight, args[2])
                    return rows.move(Tensor.transpose, 1, 2)
            case "native_layer_norm":
                normalized = self.normalize(x, range(-len(args[1]), 0), args[4], centered=True)
                return self.affine(normalized, args[2], args[3]), None, None
            case "_native_batch_norm_legit_no_training":
                weight, bias, mean, variance = (
                    a and Known.of(torch.reshape, a, [-1] + [1] * (x.ndim - 2)) for a in args[1:5]
                )
                deviation = Known.of(torch.sqrt, Known.of(torch.add, variance, args[6]))
                normalized = apply("div", apply("sub", x, mean), deviation)
                return self.affine(normalized, weight, bias), None, None
            case "linear" if all(isinstance(a, Known | None) for a in args[1:]):
                return self.linear(*args)
            case "bmm":
                # A learned query is no projection's weight.
                if isinstance(x, Known) and x.shape[0] > 1 and _leads_to_softmax(node):
                    args[0] = self.view(x)
                return self.matmul(*args)
            case "mm" | "addmm":
                a, b = (_batched(matrix) for matrix in (args if name == "mm" else args[1:3]))
                product = self.matmul(a, b).move(Tensor.select, 0, 0)
                if name == "mm":
                    return product
                return apply("add", apply("mul", product, args[4]), self._times(x, args[3]))
            case "scaled_dot_product_attention" if not args[4]:
                return self.attention(x, args[1], args[2], args[3], args[5], args[6])
            case "experts":
                return self._experts(*args)
        return None

    def _times(self, x: Operand, factor: float) -> Operand:
        return x if factor == 1 else self.apply("mul", x, factor)

    def _write(self, target: Any, name: str, args: list[Any]) -> View:
        at = _WRITES[name]
        into, source = self.view(args[0]), self.view(args[at])
        before, after = _concrete(args[1:at]), _concrete(args[at + 1 :])
        if name == "scatter":
            target = torch.scatter
            source = source if source.ndim else source.expand(before[1].shape)
        maps = [
            target(old.expand(into.shape).clone(), *before, new.expand(source.shape), *after)
            for old, new in zip(into.maps, source.maps)
        ]
        return View.of(into.shape, maps)

    def _complex(self, name: str, args: list[Any]) -> Any:
        x, apply = args[0], self.apply
        if name == "view_as_complex":
            return Complex(x.move(Tensor.select, -1, 0), x.move(Tensor.select, -1, 1))
        if name == "view_as_real":
            return concatenate([v.move(Tensor.unsqueeze, -1) for v in (x.real, x.imaginary)], -1)
        if name != "mul" or not any(isinstance(a, Known) for a in args):
            raise ExportError(
                "complex activations can only be multiplied by fixed numbers",
                "Write this with real and imaginary parts.",
            )
        x, turn = args if isinstance(x, Complex) else args[::-1]
        cos, sin = Known.of(torch.real, turn), Known.of(torch.imag, turn)
        return Complex(
            apply("sub", apply("mul", x.real, cos), apply("mul", x.imaginary, sin)),
            apply("add", apply("mul", x.imaginary, cos), apply("mul", x.real, sin)),
        )

    def _experts(
        self,
        x: View,
        router: Known,
        router_bias: Known | None,
        gate_up: list[Known],
        down: list[Known],
        top_k: int,
        routing: str,
        normalize: bool,
        scale: float,
    ) -> View:
        count, width = router.shape
        settings = {
            "router": router,
            "router_bias": router_bias,
            "gate_up": Known.of(_stack, list(gate_up), (count, -1, width), 1.0),
            "down": Known.of(_stack, list(down), (count, width, -1), scale),
            "top_k": top_k,
            "routing": routing,
            "normalize": normalize,
        }
        operand = x.matrix([x.ndim - 1])
        origin = self.values.row_origins(operand)
        value = Experts(width=width, origin=origin, input=operand, settings=settings)
        return self.result(value, x.shape, [x.ndim - 1])


def _concrete(args: list[Any]) -> list[Any]:
    """Indices, which must be the same for all requests of the same lengths."""
    for leaf in pytree.tree_leaves(args):
        if isinstance(leaf, View) or isinstance(leaf, Known) and leaf.content:
            raise ExportError(
                "an activation is indexed by something other than positions and lengths",
                "Compute every alternative, and pick among them with `torch.where`.",
            )
    return list(pytree.tree_map_only(Known, lambda known: known.value, args))


def _leads_to_softmax(node: Node, steps: int = 8) -> bool:
    names = {user: getattr(user.target, "_opname", "") for user in node.users}
    onward = [user for user, name in names.items() if name not in ("bmm", "mm", "linear")]
    is_near = "_softmax" in names.values()
    return is_near or steps > 0 and any(_leads_to_softmax(user, steps - 1) for user in onward)


def _truncates(node: Node) -> bool:
    source: Any = node.args[0]
    return source.meta["val"].is_floating_point() and not node.meta["val"].is_floating_point()


def _batched(x: View | Known) -> View | Known:
    return x.move(Tensor.unsqueeze, 0) if isinstance(x, View) else Known.of(torch.unsqueeze, x, 0)


def _stack(tensors: list[Tensor], shape: tuple[int, ...], scale: float) -> Tensor:
    stacked = (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).reshape(shape)
    return stacked if scale == 1 else stacked * scale
