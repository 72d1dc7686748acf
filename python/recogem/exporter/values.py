"""What the traced model computes, over the rows of all probes, padding included.

A value does not know whether a row is a context token or a beam. Lowering finds that out from the
logits backwards. Each operand is a view of two dimensions, with a row for each of the value's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import Source
from .inputs import Name
from .known import Known
from .view import View, offsets

# A row's *origin* is the input that it stands for, as one integer. Event i of pathway p is
# `p * EVENTS + i`, and the code that step n reads is `STEP + n`. So a later input has a higher one.
NO_ORIGIN = -1
EVENTS = 1 << 20
STEP = 1 << 40

# The graph's activations, by their names there.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@dataclass(eq=False, kw_only=True)
class Value:
    width: int
    origin: Tensor
    source: Source = Source()


@dataclass(eq=False, kw_only=True)
class Fixed(Value):
    """A known tensor. An element's row and column add up to its offset in `flat`."""

    flat: Known
    sizes: list[int]


@dataclass(eq=False, kw_only=True)
class Lookup(Value):
    """The rows of `table` that `index` names, or with no table the rows of `index` itself."""

    index: Known
    table: Known | None
    # For each row, the number of the one integer of a request that it depends on.
    reads: Tensor


@dataclass(eq=False, kw_only=True)
class Dense(Value):
    name: Name


@dataclass(eq=False, kw_only=True)
class Linear(Value):
    input: View
    weight: Known
    bias: Known | None


@dataclass(eq=False, kw_only=True)
class Elementwise(Value):
    function: str
    inputs: list[View]
    # The logits, if this is their log-softmax.
    logits: View | None = None


@dataclass(eq=False, kw_only=True)
class Reduce(Value):
    input: View
    kind: str


@dataclass(eq=False, kw_only=True)
class Pool(Value):
    """The sum of each `count` consecutive rows of `input`."""

    input: View
    count: int


@dataclass(eq=False, kw_only=True)
class Experts(Value):
    input: View
    # As the graph's `experts` takes them.
    settings: dict[str, Any]


@dataclass(eq=False, kw_only=True)
class Scores(Value):
    """An attention's scores or weights: a row for each query of each head, a column for each key.

    No engine stores them. What the model does to them is noted here, until they meet the values.
    """

    # [batch × heads, queries or keys, head's width]
    queries: View
    keys: View
    scale: float = 1.0
    # Each term of the bias, with its factor. Masks are terms too.
    terms: tuple[tuple[View, float], ...] = ()
    # "softmax" or an activation, once that is applied.
    function: str | None = None
    # Whether its softmax gives zeros, and not NaN, where all scores are -inf.
    safe: bool = False
    # Masks that follow the function, as terms.
    late_masks: tuple[tuple[View, float], ...] = ()
    # Factors that follow the function, and are the same for all of a query's keys.
    late_factors: tuple[View, ...] = ()


@dataclass(eq=False, kw_only=True)
class Attention(Value):
    """Its operands have a row for each query or key of the batch, with heads side by side."""

    scores: Scores
    queries: View
    keys: View
    values: View
    # [batch, heads]: which of the scores' matrices each head is.
    matrices: Tensor


@dataclass
class Values:
    """All values, by their numbers."""

    items: list[Value] = field(default_factory=list)
    # Where in the model the next value is made.
    source: Source = Source()
    _fixed: dict[str, View] = field(default_factory=dict)

    def __getitem__(self, number: int | Tensor) -> Value:
        return self.items[int(number)]

    def add(self, value: Value) -> int:
        self.items.append(replace(value, source=self.source))
        return len(self.items) - 1

    def view(self, known: Known) -> View:
        if known.key not in self._fixed:
            sizes = [min(n, 1) if s == 0 else n for n, s in zip(known.shape, known.value.stride())]
            flat = Known.of(_flatten, known, sizes)
            fixed = Fixed(width=0, origin=torch.tensor([NO_ORIGIN]), flat=flat, sizes=sizes)
            last = len(sizes) - 1
            row = offsets(sizes, range(last)) * (sizes[-1] if sizes else 0)
            number = torch.full([1] * len(sizes), self.add(fixed))
            self._fixed[known.key] = View(known.shape, number, row, offsets(sizes, [last]))
        return self._fixed[known.key]

    def only(self, view: View) -> Value | None:
        """The value that a view reads, if it reads just one."""
        return self[view.value] if view.value.numel() == 1 else None

    def origins(self, view: View) -> Tensor:
        """The origin of each element, as a compact tensor."""
        numbers, rows = torch.broadcast_tensors(view.value, view.row)
        result = torch.full(rows.shape, NO_ORIGIN)
        for number in view.value.unique():
            if not isinstance(value := self[number], Fixed):
                result[numbers == number] = value.origin[rows[numbers == number]]
        return result

    def row_origins(self, operand: View) -> Tensor:
        """The latest origin in each row. Columns that agree in the end rows are looked at once."""
        if max(operand.value.shape[1], operand.row.shape[1]) > 1:
            ends = [t[i].expand(operand.shape[1]) for t in operand.maps[:2] for i in (0, -1)]
            kinds, which = torch.stack(ends, 1).unique(dim=0, return_inverse=True)
            ones = which.new_zeros(len(kinds)).scatter(0, which, torch.arange(len(which)))
            operand = operand.take(1, ones)
        return self.origins(operand).amax(1).expand(operand.shape[0])


def _flatten(tensor: Tensor, sizes: list[int]) -> Tensor:
    """The tensor's distinct elements in order. It repeats along what `sizes` shortens."""
    return tensor[tuple(slice(size) for size in sizes)].reshape(-1).float()
