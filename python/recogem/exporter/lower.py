"""Turns values into the graph's nodes, from the logits backwards.

A node is one value on one kind of rows. So a value that a decoder-only model computes over its
history and its prefix at once becomes a node of the context and a node in each step. Padding is
never asked for, and neither is anything that only the loss reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from .attention import AttentionLowering
from .errors import ExportError
from .indices import Probes
from .known import Known, fingerprint
from .nodes import Node, Nodes, vector
from .operands import Piece, gathered, pieces
from .patterns import PATTERNS
from .rows import CONTEXT, REQUESTS, Layout, Rows, Space
from .tables import Tables
from .values import (
    EVENTS,
    NO_ORIGIN,
    STEP,
    Attention,
    Dense,
    Elementwise,
    Experts,
    Fixed,
    Linear,
    Lookup,
    Pool,
    Reduce,
    Value,
    Values,
)
from .view import View

Part = TypeVar("Part")
Lowered = TypeVar("Lowered")


class Lowering:
    def __init__(self, values: Values, probes: Probes) -> None:
        self.values, self.probes = values, probes
        self.nodes, self.layout = Nodes(), Layout(probes)
        self.nodes.patterns += PATTERNS
        self.tables = Tables(self.nodes, values, probes, self.layout)
        self.attention = AttentionLowering(self.nodes, values, self.layout, self.operand)
        self._lowered: dict[Value, dict[tuple[Space, str], tuple[Rows, Node]]] = defaultdict(dict)
        # Failures that will repeat until the layout is known. They are remembered because a deep
        # model has exponentially many paths to a value.
        self._failed: dict[tuple[Value, tuple[Space, str]], ExportError] = {}

    def heads(self, logits: list[View], probes: Tensor) -> list[Node]:
        """Each level's head. Step 0 comes last, so that it can reuse the context's nodes."""
        levels = reversed(list(enumerate(logits)))
        heads = [self._head(view, Rows(Space("step", i), probes, probes)) for i, view in levels]
        return heads[::-1]

    def _head(self, logits: View, rows: Rows) -> Node:
        found = pieces(self.values, logits, rows.index) or []
        value = found[0].value if len(found) == 1 else None
        is_normalized = isinstance(value, Elementwise) and value.logits is not None
        if isinstance(value, Elementwise) and value.logits:
            # The softmax spans a larger vocabulary, of which the level's codes come first.
            codes, others = found[0].columns, torch.arange(value.width)
            x = self.operand(value.logits, rows.of(found[0].index))
            x = self.nodes.select(x, torch.cat([codes, others[~torch.isin(others, codes)]]))
        else:
            x = self.operand(logits, rows)
        x, weight, bias = self._as_linear(x)
        keys = {"weight": weight, "bias": bias, "scale": 1.0, "is_normalized": is_normalized}
        return self.nodes.make("head", rows.space, weight.shape[0], [x], **keys)

    def _as_linear(self, node: Node) -> tuple[Node, Known, Known | None]:
        """A node as an input, a weight and a bias. A temperature goes into the last two."""
        if node.op == "linear":
            return node.inputs[0], node.keys["weight"], node.keys["bias"]
        if node.applies("add", "mul", "div") and node.inputs[1].is_fixed:
            (x, weight, bias), row = self._as_linear(node.inputs[0]), vector(node.inputs[1])
            function = getattr(torch, node.keys["function"])
            if node.applies("add"):
                return x, weight, Known.of(function, bias, row) if bias else row
            weight = Known.of(function, weight, Known.of(torch.unsqueeze, row, 1))
            return x, weight, bias and Known.of(function, bias, row)
        return node, Known.of(torch.eye, node.width), None

    def operand(self, view: View, rows: Rows) -> Node:
        found = pieces(self.values, view, rows.index)
        latest_first = sorted(found or (), key=lambda piece: -int(piece.view.value.max()))
        parts = self._each(latest_first, lambda piece: self._piece(piece, rows))
        ready = [node for piece in found or () if (node := parts[piece])]
        if not found or len(ready) < len(found):
            return self._join(rows, lambda slot: self.operand(view, slot))
        order = torch.cat([piece.places for piece in found]).argsort()
        return self.nodes.select(self.nodes.concat(ready), order)

    def _each(self, parts: list[Part], lower: Callable[[Part], Lowered]) -> dict[Part, Lowered]:
        """Lowers each part. A beam's position cannot be looked up until some attention has shown
        the layout, so a part that fails before then is tried again after the others."""
        lowered, postponed = {}, []
        for part in parts:
            try:
                lowered[part] = lower(part)
            except ExportError as error:
                if self.layout.segments is not None:
                    raise
                postponed.append((part, error))
        if postponed and self.layout.segments is None:
            raise postponed[0][1]
        return lowered | {part: lower(part) for part, _ in postponed}

    def _join(self, rows: Rows, lower: Callable[[Rows], Node]) -> Node:
        if rows.space != CONTEXT:
            raise ExportError(
                "this is computed in different ways for different events or lengths",
                "Give all events of a pathway the same treatment, and mask the padding.",
            )
        slots = [lower(slot) for slot in self.layout.slots(rows)]
        return self.nodes.make("join", CONTEXT, slots[0].width, slots)

    def _piece(self, piece: Piece, rows: Rows) -> Node | None:
        value, rows, space = piece.value, rows.of(piece.index), rows.space
        if isinstance(value, Fixed):
            return self.tables.fixed(piece.view, rows)
        if space.kind == "step":
            step = max(int(value.origin[rows.index].max()) - STEP, 0)
            if step < space.number:
                earlier = self.value(value, Rows(Space("step", step), rows.index, rows.probe))
                x = self.nodes.select(earlier, piece.columns)
                if x.is_fixed:
                    return self.tables.repeat(x, space)
                return self.nodes.make("ancestor", space, x.width, [x], step=step)
        elif space != REQUESTS and rows.position.any():
            first = rows.where(REQUESTS, rows.position == 0)
            if torch.equal(rows.index, first.index[torch.searchsorted(first.probe, rows.probe)]):
                x = self.nodes.select(self.value(value, first), piece.columns)
                return self.tables.repeat(x, space)
        return self.nodes.select(self.value(value, rows), piece.columns)

    def value(self, value: Value, rows: Rows) -> Node:
        lowered, key = self._lowered[value], (rows.space, fingerprint(rows.index, rows.probe))
        if key not in lowered:
            if self.layout.segments is None and (value, key) in self._failed:
                raise self._failed[value, key]
            outer = self.nodes.module
            try:
                self.nodes.module = value.source.module
                node = self._from_last_rows(value, rows) or self._lower(value, rows)
                lowered[key] = rows, node or self._join(rows, lambda s: self.value(value, s))
            except ExportError as error:
                self._failed[value, key] = error.at(value.source)
                raise self._failed[value, key] from None
            finally:
                self.nodes.module = outer
        return lowered[key][1]

    def _from_last_rows(self, value: Value, rows: Rows) -> Node | None:
        """Step 0 of a decoder-only model is its context's last token. A projection is run again on
        that one row, since the context needs only its keys and values."""
        if rows.space not in (REQUESTS, Space("step")) or isinstance(value, Linear):
            return None
        for others, node in self._lowered[value].values():
            is_long = others.space.kind in ("sequence", "context")
            if is_long and torch.equal(others.index[others.age == 0], rows.index):
                last = self.nodes.make("pool", REQUESTS, node.width, [node], kind="last")
                return self.tables.repeat(last, rows.space)
        return None

    def _lower(self, value: Value, rows: Rows) -> Node | None:
        match value:
            case Lookup():
                return self.tables.lookup(value, rows)
            case Dense():
                return self.tables.dense(value, rows)
            case Linear():
                return self.nodes.linear(self.operand(value.input, rows), value.weight, value.bias)
            case Elementwise():
                latest_first = sorted(value.inputs, key=lambda view: -int(view.value.max()))
                nodes = self._each(latest_first, lambda view: self.operand(view, rows))
                return self.nodes.apply(value.function, *[nodes[view] for view in value.inputs])
            case Reduce():
                x = self.operand(value.input, rows)
                keys = {"kind": value.kind, "run": x.width // value.width}
                return self.nodes.make("reduce", rows.space, value.width, [x], **keys)
            case Experts():
                x = self.operand(value.input, rows)
                return self.nodes.make("experts", rows.space, value.width, [x], **value.settings)
            case Pool():
                return self._pool(value, rows)
        assert isinstance(value, Attention)
        return self.attention.lower(value, rows)

    def _pool(self, value: Pool, rows: Rows) -> Node:
        if rows.space not in (REQUESTS, Space("step")):
            raise ExportError(
                "each row here sums other events than its neighbours do",
                "Sum a whole pathway once, or use attention.",
            )
        origin, kept = self.values.row_origins(value.input), []
        for first in rows.index.tolist():
            index = first * value.count + torch.arange(value.count)
            kept.append(index[[not self._is_zero(value.input, row) for row in index[:, None]]])
        origins = origin[torch.cat(kept)]
        sequence = int(origins.max()) // EVENTS
        counts = self.probes.lengths[rows.probe, sequence % len(self.probes.lengths.T)]
        events = EVENTS * sequence + torch.cat([torch.arange(count) for count in counts])
        if NO_ORIGIN not in origins and torch.equal(origins, events):
            space = Space("sequence", sequence)
            summed = Rows(space, torch.cat(kept), rows.probe.repeat_interleave(counts))
        else:
            summed = self.layout.context(rows.probe, kept, origin)
        x = self.operand(value.input, summed)
        mean = self.nodes.make("pool", REQUESTS, x.width, [x], kind="mean")
        total = self.nodes.apply("mul", mean, self.tables.length(summed.space, x.width))
        return self.tables.repeat(total, rows.space)

    def _is_zero(self, operand: View, row: Tensor) -> bool:
        view = operand.take(0, row)
        is_known = isinstance(self.values.only(view), Fixed)
        return is_known and gathered(self.values, view).number() == 0
