"""Names the nodes and their tensors, and writes them as a graph."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .inputs import Signature
from .known import Known, pick
from .nodes import Node, in_order, run_start, vector
from .rows import Segment, Space


class Writer:
    def __init__(self, signature: Signature, continues_context: bool) -> None:
        self.signature, self.continues_context = signature, continues_context
        self.tensors: dict[str, Known] = {}
        self._tensor_names: dict[str, str] = {}
        self._names: dict[Node, str] = {}
        self._used: Counter[tuple[str, Any]] = Counter()

    def graph(self, heads: list[Node], layout: list[Segment] | None) -> dict[str, Any]:
        self._name_prefixes(heads)
        context: list[dict[str, Any]] = []
        steps: list[list[dict[str, Any]]] = [[] for _ in heads]
        nodes = in_order(heads)
        for node in [*[node for node in nodes if node not in heads], *heads]:
            if node not in self._names:
                self._names[node] = self._fresh(f"{node.module}/{node.op}".lstrip("/"), "node")
            written = {"name": self._names[node], **self._operator(node)}
            (steps[node.space.number] if node.space.kind == "step" else context).append(written)
        pathways = self.signature.pathways
        graph = {
            "weights": {name: list(tensor.shape) for name, tensor in self.tensors.items()},
            "sequences": [
                {"name": p.name, "max_len": p.max_len, "min_len": p.min_len}
                | {"fields": [field.as_json() for field in p.fields]}
                for p in pathways
            ],
            "start": "context" if self.continues_context else {"token": 0},
            "codes": list(self.signature.codes),
            "context": context,
            "steps": steps,
        }
        if layout:
            graph["layout"] = [
                ({} if sequence is None else {"sequence": pathways[sequence].name}) | {"tokens": n}
                for sequence, n in layout
            ]
        return graph

    def _fresh(self, name: str, kind: str) -> str:
        self._used[name, kind] += 1
        return name if self._used[name, kind] == 1 else f"{name}#{self._used[name, kind]}"

    def _name_prefixes(self, heads: list[Node]) -> None:
        """An attention's keys have one name in all steps, and so have its values. A node that would
        need two names gets the second through a slice of all its columns."""
        names: dict[tuple[Node, ...], str] = {}
        aliases: dict[tuple[Node, str], Node] = {}
        attentions = [node for node in in_order(heads) if node.op == "attention"]
        for node in sorted(attentions, key=lambda node: -len(node.inputs)):
            first = 3 if node.keys["has_context"] else 1
            for at, role in ((first, "keys"), (first + 1, "values")):
                chain = tuple(node.inputs[at::2])
                if chain and chain not in names:
                    name = self._fresh(f"{node.module}/{role}".lstrip("/"), "node")
                    names |= {chain[:end]: name for end in range(1, len(chain) + 1)} | names
                    names[chain] = name
                for i, x in enumerate(chain):
                    if self._names.setdefault(x, names[chain]) != names[chain]:
                        whole = {"columns": torch.arange(x.width)}
                        alias = Node("select", x.space, x.width, [x], whole)
                        alias = aliases.setdefault((x, names[chain]), alias)
                        node.inputs[at + 2 * i] = alias
                        self._names[alias] = names[chain]

    def _value(self, value: Any) -> Any:
        """A key's value, with each tensor stored and named."""
        if isinstance(value, Known):
            if value.key not in self._tensor_names:
                name = self._tensor_names[value.key] = self._fresh(value.name or "table", "tensor")
                self.tensors[name] = value
            return self._tensor_names[value.key]
        if isinstance(value, dict):
            given = {key: v for key, v in value.items() if v is not None and v != []}
            return {key: self._value(v) for key, v in given.items()}
        return [self._value(v) for v in value] if isinstance(value, list) else value

    def _operator(self, node: Node) -> dict[str, Any]:
        op, keys, inputs = node.op, dict(node.keys), [self._names[x] for x in node.inputs]
        keys |= dict(zip(("input", "residual"), inputs)) if op not in ("attention", "map") else {}
        match op:
            case "number":
                op, keys = "constant", {"weight": vector(node)}
            case "linear":
                keys["weights"] = [keys.pop("weight")]
                keys["biases"] = list(filter(None, [keys.pop("bias")]))
            case "stacked":
                op, keys["weights"], keys["biases"] = "linear", keys.pop("weight"), keys.pop("bias")
            case "select":
                columns = keys.pop("columns")
                if (start := run_start(columns)) is not None:
                    op, keys["start"], keys["width"] = "slice", start, node.width
                else:
                    keys["columns"] = [None if i < 0 else i for i in columns.tolist()]
            case "join" | "concat":
                keys = {"inputs": inputs}
            case "position" if node.space.kind == "step" and self.continues_context:
                # The table goes by the context's length plus the step: one past the position.
                table = keys["table"]
                keys["table"] = Known.of(pick, table, torch.arange(1, table.shape[0]))
            case "map":
                keys["expression"] = _named(keys["expression"], inputs)
            case "attention":
                keys["query"], has_context = inputs[0], keys.pop("has_context")
                if has_context:
                    keys["context"] = {"keys": inputs[1], "values": inputs[2]}
                if len(inputs) > (3 if has_context else 1):
                    keys["prefix"] = {"keys": inputs[-2], "values": inputs[-1]}
            case "head":
                del keys["is_normalized"]
        if op in ("constant", "position", "repeat"):
            keys["rows"] = self._rows(node.space)
        return {"op": op, **self._value(keys)}

    def _rows(self, space: Space) -> Any:
        if space.kind == "sequence":
            return {"sequence": self.signature.pathways[space.number].name}
        return None if space.kind == "step" else space.kind


def narrowest(tensor: Tensor) -> Tensor:
    """A copy, in bf16 if that loses nothing."""
    is_narrow = all(torch.equal(t.bfloat16().to(t.dtype), t) for t in (tensor[:1], tensor))
    dtype = torch.bfloat16 if is_narrow else torch.float32
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _named(expression: dict[str, Any], names: list[str]) -> dict[str, Any]:
    ((key, value),) = expression.items()
    if isinstance(value, list):
        return {key: [_named(argument, names) for argument in value]}
    return {key: names[value] if key == "value" else value}
