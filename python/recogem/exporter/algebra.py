"""Arithmetic on views. Each method makes values, and returns a view of its result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .errors import ExportError
from .indices import NONE, SEVERAL, Probes
from .known import Known
from .values import (
    EVENTS,
    NO_ORIGIN,
    STEP,
    Elementwise,
    Fixed,
    Linear,
    Lookup,
    Pool,
    Reduce,
    Scores,
    Value,
    Values,
)
from .view import View, choose, compact, concatenate, factors, split

Operand = View | Known | float
# A dimension up to this size is summed slice by slice, unless it is the last.
_FEW = 64


class Algebra:
    def __init__(self, probes: Probes) -> None:
        self.probes, self.values = probes, Values()

    def view(self, x: Operand) -> View:
        if isinstance(x, View):
            if isinstance(self.values.only(x), Scores):
                raise ExportError(
                    "attention scores are used in a way that no engine runs",
                    "Scale them, add a bias or a mask, apply softmax or an activation, and then "
                    "multiply them by the values.",
                )
            return x
        if not isinstance(x, Known):
            return self.values.view(Known.constant(float(x)))
        return self.lookup(x, None) if x.content else self.values.view(x)

    def result(self, value: Value, shape: Sequence[int], columns: Sequence[int]) -> View:
        return View.whole(self.values.add(value), shape, columns)

    def lookup(self, index: Known, table: Known | None) -> View:
        reads = self.probes.reads(index)
        if SEVERAL in reads:
            raise ExportError(
                "an index here depends on several of a request's IDs at once",
                "Look each ID up in a table of its own, or send the combined ID as an `ids` field.",
            )
        if table:
            shape, width = (*index.shape, *table.shape[1:]), math.prod(table.shape[1:])
            index, table = Known.of(torch.flatten, index), Known.of(_as_rows, table, width)
        else:
            newest = reads.amax(-1, keepdim=True)
            is_one_row = bool(((reads == newest) | (reads == NONE)).all())
            shape, width = index.shape, index.shape[-1] if is_one_row else 1
            index, reads = Known.of(_as_rows, index, width), newest if is_one_row else reads
        reads = reads.flatten()
        origin = self.probes.origins[reads]
        value = Lookup(width=width, origin=origin, index=index, table=table, reads=reads)
        return self.result(value, (len(reads), width), [1]).reshape(*shape)

    def linear(self, x: Operand, weight: Known, bias: Known | None = None) -> View:
        if weight.ragged or weight.content:
            raise ExportError(
                "a matrix that depends on the request mixes an activation's rows or columns",
                "Mix tokens by attention, or by a sum under the padding mask.",
            )
        x = self.view(x)
        operand, width = x.matrix([x.ndim - 1]), weight.shape[0]
        origin = self.values.row_origins(operand)
        value = Linear(width=width, origin=origin, input=operand, weight=weight, bias=bias)
        return self.result(value, (*x.shape[:-1], width), [x.ndim - 1])

    def apply(self, function: str, *inputs: Operand) -> View:
        """An elementwise function of the graph's `map`, with PyTorch's broadcasting."""
        if function == "where" and (mask := _mask(inputs[0])) is not None:
            return choose(mask, self.view(inputs[1]), self.view(inputs[2]))
        # A row that a mask zeroes no longer stands for any input.
        for x, factor in (inputs, inputs[::-1]) if function == "mul" else ():
            if (mask := _mask(factor)) is not None:
                return choose(mask, self.view(x), self.view(0.0))
        views = [self.view(x) for x in inputs]
        shape = torch.broadcast_shapes(*[view.shape for view in views])
        views = [view.expand(shape) for view in views]
        live = [view for view in views if not isinstance(self.values.only(view), Fixed)] or views
        finer, columns = split(live)
        operands = [view.reshape(*finer).matrix(columns) for view in views]
        # An operand that is broadcast over rows, such as a user's embedding, is not their origin.
        own = [view.reshape(*finer) for view in live]
        rows = [dim for dim in range(len(finer)) if dim not in columns]
        spans = [sum(max(t.shape[dim] for t in v.maps) > 1 for dim in rows) for v in own]
        leads = [view.matrix(columns) for view, span in zip(own, spans) if span == max(spans)]
        origin = torch.stack([self.values.row_origins(lead) for lead in leads]).amax(0)
        width = operands[0].shape[1]
        value = Elementwise(width=width, origin=origin, function=function, inputs=operands)
        return self.result(value, finer, columns).reshape(*shape)

    def reduce(self, kind: str, x: Operand, dims: Sequence[int], keep: bool = True) -> View:
        x = self.view(x)
        dims = sorted(dim % x.ndim for dim in dims or range(x.ndim))
        kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        others = [size for dim, size in enumerate(x.shape) if dim not in dims]
        x = x.move(Tensor.movedim, dims, list(range(-len(dims), 0))).reshape(*others, -1)
        reduced = self._reduce_last(kind, x, was_last=dims[-1] == len(kept) - 1)
        return reduced.reshape(*(kept if keep else others))

    def _reduce_last(self, kind: str, x: View, was_last: bool) -> View:
        count = x.shape[-1]
        if self._spans_events(x):
            if kind != "sum":
                raise ExportError(
                    "a maximum or a softmax over a request's events has no operator",
                    "Pool with a sum or a mean under the padding mask, or with "
                    "`scaled_dot_product_attention` and a learned query.",
                )
            has_columns = x.ndim > 1 and factors([x], x.ndim - 2, not was_last)[-1][1]
            width = x.shape[-2] if has_columns else 1
            rows = x.reshape(-1, width, count).matrix([1])
            origin = torch.full((rows.shape[0] // count,), NO_ORIGIN)
            pool = Pool(width=width, origin=origin, input=rows, count=count)
            return self.result(pool, (len(origin), width), [1])
        if count == 1 or not was_last and count <= _FEW:
            total = x.move(Tensor.select, -1, 0)
            for i in range(1, count):
                part = x.move(Tensor.select, -1, i)
                total = self.apply("add" if kind == "sum" else "max", total, part)
            return total
        parts = [part for dim in range(x.ndim - 1) for part in factors([x], dim, False)]
        finer, columns = [size for size, _ in parts], [i for i, p in enumerate(parts) if p[1]]
        operand = x.reshape(*finer, count).matrix([*columns, len(finer)])
        origin, width = self.values.row_origins(operand), operand.shape[1] // count
        value = Reduce(width=width, origin=origin, input=operand, kind=kind)
        return self.result(value, finer, columns)

    def _spans_events(self, x: View) -> bool:
        """Whether the last dimension has several events of one pathway."""
        origins = self.values.origins(x)
        events = origins.masked_fill(origins >= STEP, NO_ORIGIN).sort().values
        earlier, later = events[..., :-1], events[..., 1:]
        return bool(((earlier != later) & (earlier // EVENTS == later // EVENTS)).any())

    def mean(self, x: Operand, dims: Sequence[int], keep: bool = True, less: float = 0) -> View:
        x = self.view(x)
        count = math.prod(x.shape[dim] for dim in dims or range(x.ndim))
        return self.apply("mul", self.reduce("sum", x, dims, keep), 1 / (count - less))

    def variance(self, x: Operand, dims: Sequence[int], keep: bool, less: float) -> View:
        centered = self.apply("sub", x, self.mean(x, dims))
        return self.mean(self.apply("mul", centered, centered), dims, keep, less)

    def normalize(self, x: Operand, dims: Sequence[int], eps: float, centered: bool) -> View:
        if centered:
            x = self.apply("sub", x, self.mean(x, dims))
        squares = self.apply("add", self.mean(self.apply("mul", x, x), dims), eps)
        return self.apply("div", x, self.apply("sqrt", squares))

    def affine(self, x: View, weight: Any, bias: Any) -> View:
        x = x if weight is None else self.apply("mul", x, weight)
        return x if bias is None else self.apply("add", x, bias)

    def softmax(self, x: Operand, dim: int, log: bool = False) -> View:
        shifted = self.apply("sub", x, self.reduce("max", x, [dim]))
        powers = self.apply("exp", shifted)
        total = self.reduce("sum", powers, [dim])
        if not log:
            return self.apply("div", powers, total)
        result = self.apply("sub", shifted, self.apply("log", total))
        value, x = self.values.only(result), self.view(x)
        if isinstance(value, Elementwise) and value.width == x.shape[dim]:
            logits = x.matrix([dim % x.ndim])
            self.values.items[int(result.value)] = replace(value, logits=logits)
        return result

    def cumulative_sum(self, x: View, dim: int) -> View:
        sums = [x.move(Tensor.narrow, dim, 0, 1)]
        for i in range(1, x.shape[dim]):
            sums.append(self.apply("add", sums[-1], x.move(Tensor.narrow, dim, i, 1)))
        return concatenate(sums, dim)

    # The next three compare each column with every other, so they suit the few columns of a router.

    def top(self, x: View, count: int, dim: int, largest: bool) -> tuple[View, View]:
        x = x.move(Tensor.movedim, dim, -1)
        order = torch.arange(x.shape[-1])
        own, other = x.move(Tensor.unsqueeze, -1), x.move(Tensor.unsqueeze, -2)
        beaten = self.apply("less", *((own, other) if largest else (other, own)))
        earlier = self.view(Known.constant((order < order[:, None]).float()))
        tied = self.apply("mul", self.apply("equal", own, other), earlier)
        rank = self.reduce("sum", self.apply("add", beaten, tied), [-1], keep=False)
        ranks = [self.apply("equal", rank, float(i)) for i in range(count)]
        results = []
        for source in (x, self.view(Known.constant(order.float()))):
            picked = [self.reduce("sum", self.apply("mul", is_it, source), [-1]) for is_it in ranks]
            results.append(concatenate(picked, -1).move(Tensor.movedim, -1, dim))
        return results[0], results[1]

    def _one_hots(self, index: View, dim: int, size: int) -> list[View]:
        order, index = Known.constant(torch.arange(size)), index.move(Tensor.movedim, dim, -1)
        columns = [index.move(Tensor.narrow, -1, i, 1) for i in range(index.shape[-1])]
        return [self.apply("equal", column, order) for column in columns]

    def gather(self, x: Operand, dim: int, index: View) -> View:
        x = self.view(x).move(Tensor.movedim, dim, -1)
        hots = self._one_hots(index, dim, x.shape[-1])
        picked = [self.reduce("sum", self.apply("mul", hot, x), [-1]) for hot in hots]
        return concatenate(picked, -1).move(Tensor.movedim, -1, dim)

    def scatter(self, x: Operand, dim: int, index: View, source: Operand, add: bool) -> View:
        x = self.view(x).move(Tensor.movedim, dim, -1)
        source = self.view(source).expand(index.shape).move(Tensor.movedim, dim, -1)
        for i, hot in enumerate(self._one_hots(index, dim, x.shape[-1])):
            new = source.move(Tensor.narrow, -1, i, 1)
            x = self.apply("where", hot, self.apply("add", x, new) if add else new, x)
        return x.move(Tensor.movedim, -1, dim)


def _as_rows(tensor: Tensor, width: int) -> Tensor:
    return tensor.reshape(-1, width)


def _mask(x: Operand) -> Tensor | None:
    """A tensor of zeros and ones that no refit and no ID can change, as booleans."""
    if not isinstance(x, Known) or x.learned or x.content:
        return None
    value = compact(x.value)
    if value.dtype == torch.bool or not x.name and bool(((value == 0) | (value == 1)).all()):
        return value.bool().expand(x.shape)
    return None
