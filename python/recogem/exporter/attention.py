"""Lowers an attention. Its mask and its bias on the probes tell what kind it is."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .errors import ExportError
from .known import Known, fingerprint
from .matmul import HIDDEN
from .nodes import Node, Nodes, rounded
from .operands import gathered
from .rotary import Rotation, find_rotation
from .rows import CONTEXT, Layout, Rows, Space, oldest_first
from .values import STEP, Attention, Values
from .view import View, compact

_UNUSUAL_MASK = (
    "this attention's mask is not one that the engines have",
    "Hide only padding, later tokens, or tokens outside a sliding window.",
)


@dataclass
class _Keys:
    """One probe's keys that matter to some queries."""

    # The first of the batch entry's rows among the keys, and then each key's index after that.
    first: int
    index: Tensor
    # [queries, keys], and the queries' rows.
    visible: Tensor
    queries: Tensor


class AttentionLowering:
    def __init__(
        self, nodes: Nodes, values: Values, layout: Layout, operand: Callable[[View, Rows], Node]
    ) -> None:
        self.nodes, self.values, self.layout, self.operand = nodes, values, layout, operand
        # Whether step 0 is the context's last token, as in a decoder-only model.
        self.continues_context = False
        self._rotations: dict[Attention, Rotation | None] = {}
        self._biases: dict[str, Known] = {}

    def lower(self, value: Attention, rows: Rows) -> Node:
        if rows.space != CONTEXT and rows.space.kind != "step":
            raise ExportError(
                "an attention's result is not used as context tokens or by the decoder",
                "Join all pathways into one sequence of tokens first, and encode that.",
            )
        origin, probes = self.values.row_origins(value.keys), rows.probe.unique()
        seen = [self._keys(value, rows.index[rows.probe == probe], origin) for probe in probes]
        keys: dict[str, Any] = self._pattern(seen, rows.space)
        for each in seen:
            if not len(each.index) and not self._gives_zeros(value, each.queries):
                raise ExportError("a softmax here has no key", "Give every request an event.")
        context, prefix = self._sources(value, seen, probes, origin, rows.space)
        if bias := self._bias(value, seen, rows.space == CONTEXT and not keys.get("causal")):
            keys["bias"] = bias
        if value.scores.function != "softmax":
            keys["activation"] = value.scores.function
        return self._node(value, rows, seen, context, prefix, keys)

    def _terms(self, value: Attention, queries: Tensor, terms: Any) -> list[tuple[Known, float]]:
        """Each term's numbers, as [queries, heads, keys], and its factor. They are compact."""
        count, found = value.scores.queries.shape[1], []
        index = value.matrices[queries // count] * count + (queries % count)[:, None]
        for view, factor in terms:
            row = compact(view.row.expand(view.shape[0], 1)[index])
            maps = [view.value[None], row, view.column[None]]
            found.append(
                (gathered(self.values, View((*index.shape, view.shape[1]), *maps)), factor)
            )
        return found

    def _scores(self, value: Attention, queries: Tensor, terms: Any) -> Tensor:
        """The sum of some terms, under random parameters."""
        return _sum([(known.scrambled(), f) for known, f in self._terms(value, queries, terms)])

    def _visible(self, value: Attention, queries: Tensor) -> Tensor:
        scores = value.scores
        early = self._scores(value, queries, scores.terms) > HIDDEN
        late = self._scores(value, queries, scores.late_masks) > HIDDEN
        visible = compact(early & late)
        # Dropping a key after the softmax leaves the others' weights short of one.
        is_short = scores.function == "softmax" and bool((early & ~late).any())
        if visible.shape[1] > 1 or is_short:
            raise ExportError(*_UNUSUAL_MASK)
        return visible[:, 0].expand(len(queries), scores.width)

    def _gives_zeros(self, value: Attention, queries: Tensor) -> bool:
        """Whether queries with no key do. Under a finite mask, a softmax averages the padding."""
        scores = value.scores
        is_infinite = bool(self._scores(value, queries, scores.terms).isneginf().all())
        return scores.function != "softmax" or scores.safe and is_infinite

    def _keys(self, value: Attention, queries: Tensor, origin: Tensor) -> _Keys:
        count, width = value.scores.queries.shape[1], value.scores.width
        entry, visible = int(queries[0]) // count, self._visible(value, queries)
        reached = visible.any(0)
        # Under a sliding window, the keys before it are those that its own keys see.
        if len(queries) == 1 and self._is_self_attention(value, origin) and reached.any():
            oldest = -1
            while oldest != (oldest := int(reached.nonzero()[0])):
                reached = reached | self._visible(value, torch.tensor([entry * count + oldest]))[0]
        index = reached.nonzero()[:, 0]
        index = index[oldest_first(origin[entry * width + index])]
        return _Keys(entry * width, index, visible[:, index], queries)

    def _is_self_attention(self, value: Attention, origin: Tensor) -> bool:
        return torch.equal(value.origin, origin) and bool((origin >= STEP).any())

    def _pattern(self, seen: list[_Keys], space: Space) -> dict[str, Any]:
        """The `causal` and `window` that give these masks."""
        if all(bool(each.visible.all()) for each in seen):
            return {}
        window = max(int(each.visible.sum(1).max()) for each in seen)
        for each in seen:
            distance = -_offsets(*each.visible.shape)
            if not torch.equal(each.visible, (distance >= 0) & (distance < window)):
                raise ExportError(*_UNUSUAL_MASK)
        keys: dict[str, Any] = {"causal": True} if space == CONTEXT else {}
        return keys | ({"window": window} if window < len(seen[0].index) else {})

    def _sources(
        self, value: Attention, seen: list[_Keys], probes: Tensor, origin: Tensor, space: Space
    ) -> tuple[Rows | None, list[Rows]]:
        """The keys' rows among the context's tokens, and in each step of the prefix."""
        rows = [each.first + each.index for each in seen]
        is_decoder = bool((origin >= STEP).any()) or value.scores.width == 1
        steps = list(range(1, space.number + 1)) if is_decoder and space != CONTEXT else []
        for index in rows:
            found = [step - STEP for step in origin[index].tolist() if step >= STEP]
            if found != steps or steps and origin[index[-len(steps)]] < STEP:
                raise ExportError(
                    "this attention sees codes that are not yet chosen, or not all that are",
                    "Give the decoder a causal mask, and put the prefix after the context.",
                )
        in_decoder = is_decoder and space != CONTEXT
        has_context = not in_decoder or any(len(index) != len(steps) + 1 for index in rows)
        if in_decoder and (not has_context or self._starts_apart(value, seen[0], origin, steps)):
            steps.insert(0, 0)
        prefix = [
            Rows(Space("step", step), torch.stack([i[at - len(steps)] for i in rows]), probes)
            for at, step in enumerate(steps)
        ]
        if not has_context:
            return None, prefix
        self.continues_context |= in_decoder and steps[:1] != [0]
        tokens = [index[: len(index) - len(steps)] for index in rows]
        return self.layout.context(probes, tokens, origin), prefix

    def _starts_apart(
        self, value: Attention, keys: _Keys, origin: Tensor, steps: list[int]
    ) -> bool:
        """Whether the context's tokens see each other, but not the start token after them."""
        if not self._is_self_attention(value, origin):
            return False
        tokens = keys.index[: len(keys.index) - len(steps)]
        visible = self._visible(value, keys.first + tokens[:1])[0, tokens]
        return len(tokens) > 2 and bool(visible[:-1].all()) and not visible[-1]

    def _bias(self, value: Attention, seen: list[_Keys], both_ways: bool) -> dict[str, Any] | None:
        """The bias as a table by distance. The last query stands at the newest key."""
        terms, heads = value.scores.terms, value.matrices.shape[1]
        width, is_softmax = value.scores.width, value.scores.function == "softmax"

        def relative(each: _Keys, scores: Tensor) -> Tensor:
            scores = scores.expand(len(each.queries), -1, width)[..., each.index].transpose(1, 2)
            # A softmax does not change when a query's scores all shift alike.
            if is_softmax:
                own = torch.arange(-len(each.queries), 0)
                scores = scores - scores[own, own][:, None]
            return scores.masked_fill(~each.visible[..., None], 0.0)

        def bias(each: _Keys) -> Tensor:
            return relative(each, self._scores(value, each.queries, terms))

        def table(scores: Tensor) -> Tensor:
            return torch.cat([scores[-1], scores[0, 1:]]) if both_ways else scores[-1].flip(0)

        def weight(numbers: list[tuple[Tensor, float]]) -> Tensor:
            rows = table(relative(seen[0], _sum(numbers))).expand(-1, heads)
            return rows.expand(3 if both_ways else 2, -1) if reach == 0 else rows

        seen = [each for each in seen if len(each.index) >= len(each.queries)]
        if not any(bool(bias(each).any()) for each in seen):
            return None
        drawn, reach = table(bias(seen[0])), len(seen[0].index) - 1
        for each in seen:
            offsets = _offsets(*each.visible.shape)
            expected = drawn[offsets + reach if both_ways else (-offsets).clamp(min=0)]
            expected = expected.masked_fill(~each.visible[..., None], 0.0)
            if not torch.allclose(bias(each), expected, atol=1e-4):
                raise ExportError(
                    "this attention's bias is not a function of the distance between two tokens",
                    "Leave no padding between tokens, or count positions by the mask's `cumsum`.",
                )
        real = Known.of(weight, self._terms(value, seen[0].queries, terms))
        # Layers that share a table have the same one under random parameters too.
        knowns = [gathered(self.values, view.take(0, seen[0].queries[:1])) for view, _ in terms]
        name = next((known.name for known in knowns if known.name), "")
        key = fingerprint(name, drawn, heads)
        table_known = self._biases.setdefault(key, Known(real.value, key, name, call=real.call))
        keys = {"max_distance": max(reach, 1), "bidirectional": both_ways, "exact": True}
        return {"table": table_known, **keys}

    def _node(
        self,
        value: Attention,
        rows: Rows,
        seen: list[_Keys],
        context: Rows | None,
        prefix: list[Rows],
        keys: dict[str, Any],
    ) -> Node:
        heads = value.matrices.shape[1]
        q, (k, v) = value.queries, _unshared(heads, value.keys, value.values)
        key_dim, value_dim = q.shape[1] // heads, value.width // heads
        # The GPU's kernels take heads in multiples of 8, and values as wide as keys.
        head_dim = 8 * math.ceil(max(key_dim, value_dim) / 8)
        if value not in self._rotations:
            samples = [(each.first + each.index, each.queries) for each in seen]
            self._rotations[value] = find_rotation(self.values, q, k, key_dim, head_dim, samples)
        rotation, scale = self._rotations[value], value.scores.scale
        if rotation and context and not prefix and rows.space != CONTEXT:
            self.continues_context = True

        def padded(view: View, rows: Rows, width: int) -> Node:
            return self.nodes.select(self.operand(view, rows), _padding(view, width, head_dim))

        def rotated(side: int, rows: Rows) -> Node:
            if not rotation:
                return padded((q, k)[side], rows, key_dim)
            base, columns = rotation.before(side, rows.index)
            x = self.nodes.select(
                self.operand(base, rows.of(torch.arange(len(rows.index)))), columns
            )
            return self.nodes.make(
                "rotate", x.space, x.width, [x], frequencies=rotation.frequencies
            )

        sources = [context, *prefix] if context else prefix
        inputs = [x for each in sources for x in (rotated(1, each), padded(v, each, value_dim))]
        inputs.insert(0, rotated(0, rows))
        for side in ([0], range(1, len(inputs), 2)):
            factors = {_factor(inputs[i]) for i in side}
            if len(factors) == 1 and (factor := factors.pop()):
                scale *= factor
                for i in side:
                    inputs[i] = inputs[i].inputs[0]
        scale = rounded(scale * (rotation.scale if rotation else 1.0))
        keys |= {"head_dim": head_dim, "scale": scale, "has_context": context is not None}
        node = self.nodes.make("attention", rows.space, heads * head_dim, inputs, **keys)
        columns = torch.arange(node.width).view(heads, head_dim)[:, :value_dim]
        return self.nodes.select(node, columns.flatten())


def _sum(terms: list[tuple[Tensor, float]]) -> Tensor:
    return sum((factor * numbers for numbers, factor in terms), torch.zeros(1, 1, 1))


def _offsets(queries: int, keys: int) -> Tensor:
    """Each key's position less each query's, where the last query stands at the last key."""
    return torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]


def _factor(node: Node) -> float | None:
    is_scaled = node.applies("mul") and node.inputs[1].op == "number"
    return node.inputs[1].keys["value"] if is_scaled and node.inputs[1].keys["value"] > 0 else None


def _padding(view: View, width: int, padded: int) -> Tensor:
    columns = torch.arange(view.shape[1]).view(-1, width)
    return torch.nn.functional.pad(columns, (0, padded - width), value=-1).flatten()


def _unshared(heads: int, *operands: View) -> list[View]:
    """Keys and values without the copies that consecutive query heads share."""
    for share in (n for n in range(heads, 1, -1) if heads % n == 0):
        views = [view.reshape(view.shape[0], heads // share, share, -1) for view in operands]
        if all(tensor.shape[2] == 1 for view in views for tensor in view.maps):
            return [v.move(Tensor.select, 2, 0).reshape(v.shape[0], -1) for v in views]
    return list(operands)
