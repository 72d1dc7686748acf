"""Walks a traced program, and decides for each operator whether to compute or translate it.

An operator that reads no activation is computed on the probes, and gives a `Known`. A lookup of a
request's IDs starts a value. `aten.py` translates the operators that read values.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from .aten import Complex, Translator
from .errors import ROOT, ExportError, Source
from .indices import Probes
from .inputs import Name
from .known import Known, fingerprint
from .trace import placeholders
from .values import Dense
from .view import View

# Operators that read only their first argument's shape.
_LIKE = {"full_like", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_full"}


class Interpreter(Translator):
    def __init__(self, probes: Probes) -> None:
        super().__init__(probes)
        self._known: dict[str, Known] = {}

    def run(self, program: ExportedProgram) -> list[Any]:
        """Returns the program's outputs. An operator that cannot run gives its error as its
        result, which matters only if the logits depend on it."""
        results: dict[Node, Any] = {}
        specs = iter(program.graph_signature.input_specs)
        names = placeholders(program, self.probes.batch)
        stored = {**program.state_dict, **program.constants}
        for node in program.graph.nodes:
            self.values.source = Source.of(node)
            if node.op == "placeholder":
                spec = next(specs)
                if spec.kind == InputKind.USER_INPUT:
                    results[node] = self._input(names[node])
                else:
                    results[node] = _stored(spec.target or "", stored[spec.target], spec.kind)
            elif node.op == "call_function":
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), results.get)
                try:
                    results[node] = self._call(node, list(args), dict(kwargs))
                except ExportError as error:
                    results[node] = error.at(self.values.source)
        outputs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs)
        return [results.get(node) for node, spec in outputs if spec.kind == OutputKind.USER_OUTPUT]

    def _input(self, name: Name) -> View | Known:
        tensor = self.probes.batch[name]
        if tensor.is_floating_point():
            events = self.probes.first_origin(name[0]) + torch.arange(tensor.shape[1])
            is_valid = torch.arange(tensor.shape[1]) < self.probes.batch[name[0], "length"][:, None]
            origin = torch.where(is_valid, events, -1).flatten()
            value = Dense(width=tensor.shape[2], origin=origin, name=name)
            return self.result(value, tensor.shape, [2])
        content = name in self.probes.bounds
        return Known(tensor, fingerprint(name), ragged=True, content=content, input=name)

    def _call(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        name = getattr(target, "_opname", getattr(target, "__name__", ""))
        leaves = pytree.tree_leaves((args, kwargs))
        if "assert" in name or name.startswith("sym_constrain"):
            return None
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if name in _LIKE:
            like: Any = node.args[0]
            shape, dtype = like.meta["val"].shape, like.meta["val"].dtype
            return self._compute(target, [Known.of(_zeros, tuple(shape), dtype), *args[1:]], kwargs)
        for leaf in leaves:
            if isinstance(leaf, ExportError):
                raise leaf
        if target is operator.getitem and isinstance(args[0], (list, tuple)):
            return args[0][args[1]]
        sizes = [
            n for v in pytree.tree_leaves(node.meta.get("val")) for n in getattr(v, "shape", ())
        ]
        if not all(isinstance(size, int) for size in sizes) or name == "_local_scalar_dense":
            raise ExportError(
                "a tensor's size, or a Python number, depends on the data",
                "Keep tensors at their padded size, and apply a mask with `torch.where`.",
            )
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and "atten" not in name:
            raise ExportError(
                f"`{name}` is random even in eval mode", "Pass `training=self.training` to it."
            )
        known = [leaf for leaf in leaves if isinstance(leaf, Known)]
        if not any(isinstance(leaf, (View, Complex)) for leaf in leaves):
            if not any(k.content for k in known):
                return self._compute(target, args, kwargs)
            if looked_up := self._look_up(name, args):
                return looked_up
            if not any(k.learned for k in known):
                return self._compute(target, args, kwargs)
        schema = getattr(target, "_schema", None)
        for argument in schema.arguments[len(args) :] if schema else ():
            args.append(kwargs.get(argument.name, argument.default_value))
        return self.translate(node, name, args)

    def _compute(
        self, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
    ) -> Known:
        if target is torch.ops.aten.slice_scatter.default:
            target = _write_slice
        key = fingerprint(target, tuple(args), kwargs)
        if key not in self._known:
            result = self._known[key] = Known.of(target, *args, **kwargs)
            if result.content and getattr(result.value, "dtype", None) == torch.bool:
                result.content = not self.probes.ignores_ids(result)
        return self._known[key]

    def _look_up(self, name: str, args: list[Any]) -> View | None:
        """A lookup of a request's IDs in a table of numbers."""
        table = args[0]
        if not isinstance(table, Known) or table.ragged or not table.value.is_floating_point():
            return None
        if name == "embedding" or name == "index_select" and args[1] == 0:
            return self.lookup(args[1 if name == "embedding" else 2], table)
        if name == "index" and all(args[1]):
            leading = table.shape[: len(args[1])]
            rows = Known.constant(torch.arange(math.prod(leading)).view(leading))
            index = Known.of(torch.ops.aten.index.Tensor, rows, list(args[1]))
            return self.lookup(index, Known.of(torch.flatten, table, 0, len(leading) - 1))
        return None


def _stored(name: str, tensor: Tensor, kind: InputKind) -> Known:
    # A tensor that the model makes in `forward` is no weight, so it has no name.
    is_literal = kind == InputKind.CONSTANT_TENSOR and name.rpartition(".")[2].startswith("lifted")
    name = name.removeprefix(ROOT)
    learned = kind == InputKind.PARAMETER and tensor.is_floating_point()
    shown = "" if is_literal else name
    return Known(tensor.detach().cpu(), fingerprint(name), shown, learned, stored=tensor)


def _write_slice(into: Tensor, source: Tensor, dim: int = 0, *bounds: int | None) -> Tensor:
    """`slice_scatter`, whose own rule for `vmap` fails on an open or negative bound."""
    start, end, step = [*bounds, None, None, None][:3]
    return into.slice_scatter(source, dim, *slice(start, end, step).indices(into.shape[dim]))


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)
