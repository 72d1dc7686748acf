"""Seeded random catalogs, written quickly enough for ten million items."""

from __future__ import annotations

from pathlib import Path

import numpy as np


def item_id(number: int, items: int) -> str:
    """The ID of an item in a catalog of so many `items`. IDs are padded with zeros."""
    return str(number).zfill(len(str(items)))


def write_catalog(path: Path, items: int, vocab: list[int], variant: int, shelves: int = 0) -> None:
    """Each variant gives another hundredth of the items new SIDs. With `shelves`, from 1 to 10, the
    column `shelf` deals the items out among so many."""
    codes = np.random.default_rng(0).integers(vocab, size=(items, len(vocab)))
    codes[variant::100] = np.random.default_rng(1).integers(vocab, size=codes[variant::100].shape)
    # Text of a fixed width is written a digit at a time, for all rows at once.
    columns = [(np.arange(items), len(str(items))), *((level, 6) for level in codes.T)]
    names = ["item_id", *(f"sid_{level}" for level in range(len(vocab)))]
    if shelves:
        columns.append((np.arange(items) % shelves, 1))
        names.append("shelf")
    text = np.full((sum(width + 1 for _, width in columns), items), ord(","), np.uint8)
    at = 0
    for values, width in columns:
        for place in range(width):
            text[at + place] = values.astype(np.uint32) // 10 ** (width - 1 - place) % 10 + ord("0")
        at += width + 1
    text[-1] = ord("\n")
    header = ",".join(names)
    path.write_bytes(f"{header}\n".encode() + text.T.tobytes())
