"""Matrix multiplications: projections, and attention from its scores to its weighted values."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .algebra import Algebra, Operand
from .errors import ExportError
from .known import Known
from .values import ACTIVATIONS, Attention, Scores
from .view import View, compact, concatenate, factors

# A score that a mask lowers by more than this is hidden. Models use -1e4, -1e9 and -inf.
HIDDEN = -5e3


class Matmuls(Algebra):
    def scores_of(self, x: Any) -> Scores | None:
        value = self.values.only(x) if isinstance(x, View) else None
        return value if isinstance(value, Scores) else None

    def matmul(self, a: View | Known, b: View | Known) -> View:
        """[batch, m, k] times [batch, k, n]."""
        if isinstance(a, View) and (scores := self.scores_of(a)):
            return self._attend(a, scores, self.view(b))
        if self.scores_of(b) or isinstance(a, Known) and not a.content:
            return _transpose(self.matmul(_transpose(b), _transpose(a)))
        a = self.view(a)
        if isinstance(b, Known) and not b.content:
            weights = [Known.of(_matrix, b, i) for i in range(len(compact(b.scrambled())))]
            if len(weights) == 1:
                return self.linear(a, weights[0])
            parts = [a.move(Tensor.narrow, 0, i, 1) for i in range(len(weights))]
            return concatenate([self.linear(x, w) for x, w in zip(parts, weights)], 0)
        b = self.view(b)
        if b.shape[2] > 1 and not factors([b], 2, False)[-1][1]:
            return self.score(a, _transpose(b))
        terms = self.apply("mul", a.move(Tensor.unsqueeze, 3), b.move(Tensor.unsqueeze, 1))
        return self.reduce("sum", terms, [2], keep=False)

    def score(self, queries: View, keys: View) -> View:
        scores = Scores(width=keys.shape[1], origin=torch.empty(0), queries=queries, keys=keys)
        return self.result(scores, (*queries.shape[:2], keys.shape[1]), [2])

    def attention(
        self, q: Operand, k: Operand, v: Operand, mask: Any, causal: bool, scale: float | None
    ) -> View:
        """PyTorch's `scaled_dot_product_attention`."""
        q, k, v = self.view(q), self.view(k), self.view(v)

        def per_head(x: View) -> View:
            heads = torch.arange(q.shape[-3]) // (q.shape[-3] // x.shape[-3])
            x = x.take(x.ndim - 3, heads).expand((*q.shape[:-2], *x.shape[-2:]))
            return x.reshape(-1, *x.shape[-2:])

        scores = self.score(per_head(q), per_head(k)).reshape(*q.shape[:-1], -1)
        scores = self.apply("mul", scores, q.shape[-1] ** -0.5 if scale is None else scale)
        if causal:
            mask = Known.of(torch.tril, Known.of(torch.ones, scores.shape[-2:], dtype=torch.bool))
        if isinstance(mask, Known) and mask.value.dtype == torch.bool:
            scores = self.apply("where", mask, scores, -math.inf)
        elif mask is not None:
            scores = self.apply("add", scores, mask)
        weights = self._changed(scores, function="softmax", safe=True)
        result = self.matmul(weights.reshape(-1, *weights.shape[-2:]), per_head(v))
        return result.reshape(*q.shape[:-1], -1)

    def softmax(self, x: Operand, dim: int, log: bool = False) -> View:
        scores = None if log else self.scores_of(x)
        is_raw = scores and not scores.function
        if isinstance(x, View) and is_raw and x.column.shape[dim] == x.column.numel():
            return self._changed(x, function="softmax")
        return super().softmax(x, dim, log)

    def apply(self, function: str, *inputs: Operand) -> View:
        found = [i for i, x in enumerate(inputs) if self.scores_of(x)]
        result = self._on_scores(function, found[0], inputs) if len(found) == 1 else None
        return result or super().apply(function, *inputs)

    def _on_scores(self, function: str, at: int, inputs: tuple[Operand, ...]) -> View | None:
        """Notes a mask, bias, scale or activation of the scores, which are input number `at`."""
        x, scores = inputs[at], self.scores_of(inputs[at])
        assert isinstance(x, View) and scores
        others: list[Known] = []
        for other in (*inputs[:at], *inputs[at + 1 :]):
            if isinstance(other, View) or isinstance(other, Known) and other.content:
                raise ExportError(
                    "an attention's mask or bias depends on the events themselves",
                    "Make masks from `length`, and biases from the distance between positions.",
                )
            others.append(other if isinstance(other, Known) else Known.constant(other))
        if function in ACTIVATIONS and not scores.function:
            return self._changed(x, function=function)
        if function == "where" and (fill := others[1].number()) is not None:
            mask = self._term(x, Known.of(_as_term, others[0], at == 1, fill or -math.inf))
            if fill < HIDDEN and not scores.function:
                return self._changed(x, terms=(*scores.terms, (mask, 1.0)))
            if fill == 0 and scores.function:
                return self._changed(x, late_masks=(*scores.late_masks, (mask, 1.0)))
        if (function == "add" or (function, at) == ("sub", 0)) and not scores.function:
            term = self._term(x, others[0]), 1.0 if function == "add" else -1.0
            return self._changed(x, terms=(*scores.terms, term))
        if function == "mul" or (function, at) == ("div", 0):
            factor = others[0] if function == "mul" else Known.of(torch.reciprocal, others[0])
            return self._scaled(x, scores, factor)
        return None

    def _scaled(self, x: View, scores: Scores, factor: Known) -> View | None:
        number, term = factor.number(), self._term(x, factor)
        if number is not None and number > 0 and not scores.function:
            terms = tuple((view, weight * number) for view, weight in scores.terms)
            return self._changed(x, scale=scores.scale * number, terms=terms)
        if all(tensor.shape[1] == 1 for tensor in term.maps):
            per_query = term.move(Tensor.narrow, 1, 0, 1).reshape(*scores.queries.shape[:2], 1)
            if scores.function:
                return self._changed(x, late_factors=(*scores.late_factors, per_query))
            if not scores.terms:
                return self._changed(x, queries=self.apply("mul", scores.queries, per_query))
        if not factor.learned and bool(((factor.value == 0) | (factor.value == 1)).all()):
            return self._on_scores("where", 1, (factor, x, 0.0))
        return None

    def _changed(self, x: View, **changes: Any) -> View:
        number = self.values.add(replace(self.values[x.value], **changes))
        return replace(x, value=torch.full_like(x.value, number))

    def _term(self, x: View, known: Known) -> View:
        """A known tensor that meets scores, in the order of the scores' own rows and columns."""
        dims = [dim for dim in range(x.ndim) if x.column.shape[dim] > 1]
        view = self.values.view(known).expand(x.shape).matrix(dims)
        rows = x.matrix(dims).row.expand(view.shape[0], 1)
        return view.take(0, rows.flatten().argsort())

    def _attend(self, weights: View, scores: Scores, values: View) -> View:
        count, queries = scores.queries.shape[:2]
        rows = weights.row.expand(*weights.shape[:2], 1)[..., 0]
        keys = torch.arange(scores.width)
        if not scores.function or not torch.equal(weights.column.flatten(), keys):
            raise ExportError(
                "attention scores meet the values with no softmax and no activation",
                "Apply one of softmax, relu, silu and gelu over all keys first.",
            )
        batch_of = torch.zeros(count, dtype=torch.long)
        batch_of[rows // queries] = torch.arange(len(rows))[:, None]
        operands = [scores.queries, scores.keys, values.take(0, batch_of)]

        # Batch and heads share the first dimension. Whichever operand can tell them apart does so.
        options = [factors([operand], 0, False) for operand in operands]
        parts = max(options, key=lambda parts: math.prod(n for n, column in parts if column))
        heads = math.prod(size for size, column in parts if column)
        matrices = torch.arange(count)
        matrices = matrices.view(heads, -1).T if parts[0][1] else matrices.view(-1, heads)
        q, k, v = (
            x.take(0, matrices.flatten()).reshape(-1, heads, *x.shape[1:]).matrix([1, 3])
            for x in operands
        )
        value = Attention(
            width=v.shape[1],
            origin=self.values.row_origins(q),
            scores=scores,
            queries=q,
            keys=k,
            values=v,
            matrices=matrices,
        )
        result = self.result(value, (len(matrices), heads, queries, values.shape[2]), [1, 3])
        result = result.reshape(count, queries, -1).take(0, matrices.flatten().argsort())
        for factor in scores.late_factors:
            result = self.apply("mul", result, factor)
        return result.reshape(count * queries, -1).take(0, rows.flatten()).reshape(*rows.shape, -1)


def _transpose(x: Any) -> Any:
    if isinstance(x, View):
        return x.move(Tensor.transpose, 1, 2)
    return Known.of(torch.transpose, x, 1, 2)


def _matrix(tensor: Tensor, i: int) -> Tensor:
    return tensor[i].T


def _as_term(mask: Tensor, keeps: bool, fill: float) -> Tensor:
    return torch.where(mask.bool() == keeps, 0.0, fill)
