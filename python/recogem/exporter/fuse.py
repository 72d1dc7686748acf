"""Rewrites the nodes into the coarse operators that the engines run fastest."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from .inputs import Signature
from .known import Known
from .nodes import Node, in_order, run_start, unstretched
from .values import ACTIVATIONS

# Most operations in one expression. A longer one is cut into several `map` nodes.
_MAX_EXPRESSION = 48


class Fusion:
    """Each pass changes nodes in place, or names others to be read instead of them."""

    def __init__(self, heads: list[Node], signature: Signature, has_one_space: bool) -> None:
        """`has_one_space`: the context's tokens are the events of the only pathway."""
        self.heads, self.signature, self.has_one_space = heads, signature, has_one_space
        self.readers: Counter[Node] = Counter()

    def run(self) -> None:
        self._embed_fields()
        self._stack_projections()
        for rewrite in (self._simplify, self._ffn, self._residuals, self._expression):
            self._each(rewrite)

    def _each(self, rewrite: Callable[[Node], Node | None]) -> None:
        """Rewrites nodes from the heads backwards, so that each sees its inputs unchanged."""
        self.readers = Counter(x for node in in_order(self.heads) for x in node.inputs)
        done: dict[Node, Node] = {}

        def visit(node: Node) -> Node:
            if node not in done:
                done[node] = new = rewrite(node) or node
                if new is not node:
                    self.readers[new] += self.readers[node]
                    done[node] = visit(new)
                else:
                    node.inputs = [visit(x) for x in node.inputs]
            return done[node]

        for head in self.heads:
            visit(head)

    def _is_private(self, node: Node, op: str) -> bool:
        return node.op == op and self.readers[node] == 1

    def _embed_fields(self) -> None:
        """Looks up all of a sequence's fields in one `embed`. A `sid` needs every level's table."""
        by_space = defaultdict(list)
        for node in in_order(self.heads):
            if node.op == "field":
                by_space[node.space].append(node)
        for space, fields in by_space.items():
            pathway = self.signature.pathways[space.number]
            kinds = {field.name: field.kind for field in pathway.fields}
            parts: list[tuple[str, list[Node | None]]] = []
            for node in fields:
                name, level = node.keys["field"], node.keys["level"]
                free = [levels for field, levels in parts if field == name and not levels[level]]
                if not free:
                    free = [[None] * (len(self.signature.codes) if kinds[name] == "sid" else 1)]
                    parts.append((name, free[0]))
                free[0][level] = node
            embed = Node("embed", space, 0, [], {"sequence": pathway.name, "parts": []})
            embed.module = fields[0].module
            for name, levels in parts:
                tables = []
                for codes, found in zip(self.signature.codes, levels):
                    tables.append(found.keys["table"] if found else Known.of(torch.zeros, codes, 8))
                    width = found.width if found else 8
                    if found:
                        _become_slice(found, embed, embed.width)
                    embed.width += width
                embed.keys["parts"].append({"field": name, "tables": list(filter(None, tables))})

    def _stack_projections(self) -> None:
        """Makes an attention's queries, keys and values with one GEMM, if they share an input."""
        for node in in_order(self.heads):
            parts = [node.inputs[0], *node.inputs[-2:]] if node.op == "attention" else []
            for _ in range(2):
                parts = [x.inputs[0] if x.op in ("rotate", "norm") else x for x in parts]
            are_projections = len(set(parts)) == 3 and all(x.op == "linear" for x in parts)
            if are_projections and len({x.inputs[0] for x in parts}) == 1:
                keys = dict(zip(("weight", "bias"), _stacked(parts)))
                stacked = Node("stacked", node.space, 0, parts[0].inputs, keys, node.module)
                for part in parts:
                    _become_slice(part, stacked, stacked.width)
                    stacked.width += part.width

    def _simplify(self, node: Node) -> Node | None:
        """Merges chains of `select` and `concat`, and drops nodes that change nothing."""
        if node.op == "join" and self.has_one_space:
            return node.inputs[0]
        if node.op == "concat":
            sources = {x.inputs[0] if x.op == "select" else None for x in node.inputs}
            if len(sources) == 1 and (source := sources.pop()):
                columns = torch.cat([x.keys["columns"] for x in node.inputs])
                node.op, node.inputs, node.keys = "select", [source], {"columns": columns}
        while node.op == "select" and node.inputs[0].op == "select":
            inner, columns = node.inputs[0], node.keys["columns"]
            columns = inner.keys["columns"][columns].masked_fill(columns < 0, -1)
            node.inputs, node.keys = inner.inputs[:], {"columns": columns}
        is_whole = node.op == "select" and node.width == node.inputs[0].width
        return node.inputs[0] if is_whole and run_start(node.keys["columns"]) == 0 else None

    def _ffn(self, node: Node) -> None:
        """Turns a projection, an activation with any gate, and a projection into one `ffn`."""
        if node.op != "linear" or not self._is_private(hidden := node.inputs[0], "apply"):
            return
        options: list[tuple[Node, list[Node]]] = [(hidden, [])]
        if hidden.applies("mul"):
            options = [(a, [b]) for a, b in (hidden.inputs, hidden.inputs[::-1])]
        for gate, multiplied in options:
            ups = [*gate.inputs, *multiplied]
            is_gate = gate.applies(*ACTIVATIONS) and self.readers[gate] == 1
            are_projections = all(self._is_private(up, "linear") for up in ups)
            if is_gate and are_projections and len({up.inputs[0] for up in ups}) == 1:
                up, up_biases = _stacked(ups)
                node.op, node.inputs = "ffn", ups[0].inputs[:]
                node.keys = {
                    "up": up,
                    "up_biases": up_biases,
                    "down": node.keys["weight"],
                    "down_bias": node.keys["bias"],
                    "activation": gate.keys["function"],
                    "gated": bool(multiplied),
                }
                return

    def _residuals(self, node: Node) -> Node | None:
        """Turns a sum into a chain of its projections, each adding the sum so far as a residual."""
        if not node.applies("add"):
            return None
        terms: list[Node] = []
        waiting = list(node.inputs)
        while waiting:
            x = waiting.pop(0)
            is_sum = x.applies("add") and self.readers[x] == 1
            waiting, terms = (x.inputs + waiting, terms) if is_sum else (waiting, [*terms, x])
        adders = [
            x
            for op in ("linear", "ffn", "experts")
            for x in terms
            if self._is_private(x, op) and len(x.inputs) == 1
        ]
        if not adders:
            return None
        others = [x for x in terms if x not in adders] or [adders.pop(0)]
        total = others[0]
        for x in others[1:]:
            total = Node("apply", node.space, node.width, [total, x], dict(node.keys), node.module)
            self.readers[total] = 1
        for x in adders:
            x.inputs, total = [x.inputs[0], total], x
        self.readers[total] = 0
        return total

    def _expression(self, node: Node) -> None:
        """Turns a tree of `apply` nodes into one `map`, or a lone activation into `activate`."""
        if node.op != "apply":
            return
        if node.applies(*ACTIVATIONS) and not self._is_private(node.inputs[0], "apply"):
            node.op, node.keys = "activate", {"activation": node.keys["function"]}
            return
        inputs: list[Node] = []
        stretched: list[tuple[dict[str, Any], Node]] = []
        constants: list[tuple[dict[str, Any], Node]] = []
        size, is_full = 0, False

        def value(x: Node) -> dict[str, Any]:
            inputs.extend([] if x in inputs else [x])
            return {"value": inputs.index(x)}

        def term(x: Node) -> dict[str, Any]:
            nonlocal size, is_full
            if x is node or self._is_private(x, "apply") and size < _MAX_EXPRESSION:
                size += 1
                return {x.keys["function"]: [term(source) for source in x.inputs]}
            if x.is_fixed:
                is_full |= x.op == "constant"
                leaf = {"number": x.keys["value"]} if x.op == "number" else dict(x.keys)
                constants.append((leaf, x))
                return leaf
            if unstretched(x) is x:
                is_full = True
                return value(x)
            stretched.append(({}, x))
            return stretched[-1][0]

        expression = term(node)
        # The result is as wide as the widest operand, and a `map` reads at least one value.
        for i, (leaf, x) in enumerate(stretched):
            leaf.update(value(unstretched(x) if is_full or i else x))
        if not inputs:
            leaf, x = constants[0]
            leaf.clear()
            leaf.update(value(x))
        node.op, node.inputs, node.keys = "map", inputs, {"expression": expression}


def _become_slice(node: Node, source: Node, start: int) -> None:
    columns = torch.arange(start, start + node.width)
    node.op, node.inputs, node.keys = "select", [source], {"columns": columns}


def _stacked(linears: list[Node]) -> tuple[list[Known], list[Known]]:
    """The weights of projections, and their biases if any has one."""
    biases = [x.keys["bias"] or Known.of(torch.zeros, x.width) for x in linears]
    has_bias = any(x.keys["bias"] for x in linears)
    return [x.keys["weight"] for x in linears], biases if has_bias else []
