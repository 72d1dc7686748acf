"""Traces a model with `torch.export`."""

from __future__ import annotations

import contextlib
import copy
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .errors import LINE, ExportError, Source, users_line
from .inputs import Name, arguments

_aten = torch.ops.aten
# Operators that are translated whole.
_KEPT = [_aten.linear.default, _aten.scaled_dot_product_attention.default, _aten.silu.default]


@contextlib.contextmanager
def for_inference(model: nn.Module) -> Iterator[None]:
    """Eval mode and exact arithmetic. The fused path of `nn.Transformer` is off: it cannot be
    traced, and it gives other numbers at padding."""
    modes = [(module, module.training) for module in model.modules()]
    precision = torch.get_float32_matmul_precision()
    fused = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.set_float32_matmul_precision("highest")
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        torch.set_float32_matmul_precision(precision)
        for module, training in modes:
            module.training = training


def in_f32(model: nn.Module) -> nn.Module:
    """The model, or a copy if some of its weights are in another precision."""
    is_other = any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters())
    return copy.deepcopy(model).float() if is_other else model


def on_device(model: nn.Module, batch: Mapping[Name, Tensor]) -> tuple[Any, Any]:
    """A batch as the model's arguments, where its weights are."""
    device = next(model.parameters(), torch.empty(0)).device
    return arguments({name: tensor.to(device) for name, tensor in batch.items()})


def by_level(logits: Any) -> list[Any]:
    """A model's result: a tensor for each level, or one tensor of [batch, levels, codes]."""
    return list(logits.unbind(1) if isinstance(logits, Tensor) else logits)


class _Lines(TorchFunctionMode):
    """Notes each operation's line. PyTorch's traces keep only methods named `forward`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with annotate({LINE: users_line(traceback.walk_stack(sys._getframe()))}):
            return func(*args, **(kwargs or {}))


class _ByLevel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, context: Any, prefix: Tensor) -> list[Tensor]:
        with _Lines():
            return by_level(self.model(context, prefix))


def trace(model: nn.Module, batch: Mapping[Name, Tensor]) -> ExportedProgram:
    # This compares a mask's numbers to pick a faster kernel, and the mask says the same.
    hint = mock.patch.object(
        nn.modules.transformer,
        "_detect_is_causal_mask",
        lambda mask, is_causal=None, size=None: is_causal is True,
    )
    table = torch.export.default_decompositions()
    for operator in _KEPT:
        table.pop(operator, None)
    try:
        with hint, preserve_node_meta(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            program = torch.export.export(_ByLevel(model), on_device(model, batch), strict=False)
            return program.run_decompositions(table)
    except Exception as error:
        # If the model fails by itself, its own error says more.
        model(*on_device(model, batch))
        frames = list(traceback.walk_tb(error.__traceback__))
        names = {id(module): name for name, module in model.named_modules()}
        modules = [names.get(id(frame.f_locals.get("self"))) for frame, _ in frames]
        source = Source(next(filter(None, reversed(modules)), ""), users_line(reversed(frames)))
        if isinstance(error, GuardOnDataDependentSymNode):
            raise ExportError(
                "Python's control flow depends on a tensor's values, so it cannot be traced",
                "Compute both branches and pick with `torch.where`, or drop the check.",
                source,
            ) from None
        problem = f"`torch.export` cannot trace this: {str(error).strip().splitlines()[0]}"
        raise ExportError(problem, "Write it with PyTorch's own operators.", source) from error


def placeholders(program: ExportedProgram, batch: Mapping[Name, Tensor]) -> dict[Any, Name]:
    """The program's node for each of a batch's tensors."""
    context, prefix = arguments({name: "\0".join(name) for name in batch})
    names = [tuple(name.split("\0")) for name in pytree.tree_leaves((context, prefix))]
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return dict(zip([node for node, spec in pairs if spec.kind == InputKind.USER_INPUT], names))
