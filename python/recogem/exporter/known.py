"""Tensors that are computed, and not translated: weights, masks, positions and indices."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .inputs import Name


def fingerprint(*parts: Any) -> str:
    """Equal for the same computation. It never depends on a parameter's values."""
    digest = hashlib.sha1()
    leaves, structure = pytree.tree_flatten(parts)
    for leaf in [structure, *leaves]:
        if isinstance(leaf, Tensor):
            digest.update(leaf.contiguous().numpy().tobytes())
            leaf = leaf.shape
        digest.update((leaf.key if isinstance(leaf, Known) else repr(leaf)).encode())
    return digest.hexdigest()


@dataclass(eq=False, repr=False)
class Known:
    """A tensor's value on the probes, and how it was computed."""

    value: Any
    key: str
    # The parameter or buffer that it comes from, if any.
    name: str = ""
    # Whether it depends on a parameter.
    learned: bool = False
    # Whether it depends on a request at all, if only on its lengths.
    ragged: bool = False
    # Whether it depends on a request's IDs.
    content: bool = False
    # Where it comes from: a request's input, a parameter or buffer, or a call on other tensors.
    input: Name | None = None
    stored: Tensor | None = None
    call: tuple[Callable[..., Any], Any] | None = None
    _scrambled: Any = field(default=None, init=False)

    @staticmethod
    def constant(value: Any) -> Known:
        tensor = torch.as_tensor(value)
        return Known(tensor, fingerprint(tensor, tensor.dtype))

    @staticmethod
    def of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Known:
        """Calls `function`. Any argument may be a `Known`."""
        known = [a for a in pytree.tree_leaves((args, kwargs)) if isinstance(a, Known)]
        call = function, (args, kwargs)
        value, learned = _run(call, lambda argument: argument.value), any(a.learned for a in known)
        # A mask is no weight, even if a buffer of offsets went into it.
        is_mask = getattr(value, "dtype", None) == torch.bool and not learned
        return Known(
            value,
            fingerprint(function, args, kwargs),
            name=next((a.name for a in known if a.name and not is_mask), ""),
            learned=learned,
            ragged=any(a.ragged for a in known),
            content=any(a.content for a in known),
            call=call,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    def scrambled(self) -> Any:
        """Its value with random parameters. The graph's structure is decided from these values, so
        that a table which happens to be all zeros gives the same contract as a trained one."""
        if not self.learned:
            return self.value
        if self._scrambled is None and self.call:
            self._scrambled = _run(self.call, Known.scrambled)
        elif self._scrambled is None:
            random = torch.Generator().manual_seed(int(fingerprint(self.name)[:8], 16))
            self._scrambled = torch.rand(self.shape, generator=random) + 0.5
        return self._scrambled

    def given(self, ids: Mapping[Name, Tensor]) -> Any:
        """Its value for other IDs in the same lengths."""
        results: dict[Known, Any] = {}

        def evaluate(known: Known) -> Any:
            if known.input and known.input in ids:
                return ids[known.input]
            if not known.content or not known.call:
                return known.value
            if known not in results:
                results[known] = _run(known.call, evaluate)
            return results[known]

        return evaluate(self)

    def number(self) -> float | None:
        """Its one value, if it has the same everywhere and no refit can change that."""
        if self.name or self.content or not self.value.numel() or self.value.is_complex():
            return None
        first = self.value[(0,) * self.value.ndim]
        return float(first) if bool((self.value == first).all()) else None


def _run(call: tuple[Callable[..., Any], Any], read: Callable[[Known], Any]) -> Any:
    function, arguments = call
    args, kwargs = pytree.tree_map_only(Known, read, arguments)
    return function(*args, **kwargs)


def pick(tensor: Tensor, index: Tensor) -> Tensor:
    """The rows `index` of a tensor, or zeros where that is -1. A run of rows is not copied."""
    first = int(index[0])
    if first >= 0 and torch.equal(index, torch.arange(first, first + len(index))):
        return tensor[first : first + len(index)]
    rows = tensor[index.clamp(min=0)]
    rows[index < 0] = 0
    return rows
