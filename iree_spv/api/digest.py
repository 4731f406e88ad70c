"""A hash of a value's whole contents. It lists no fields, so a new field cannot be forgotten."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from iree_spv.index import Index
from iree_spv.ir.expr import Expr
from iree_spv.sizes import Size

_SCALARS = (type(None), bool, int, float, str, bytes, range, Fraction, enum.Enum, np.generic)


class Opaque(Exception):
    """The value's contents do not tell what it does: a function, say, or a path."""


def digest(value: object) -> str:
    """Equal only for equal contents, with the same sharing of nodes that compare by identity."""
    state = hashlib.sha256()
    numbers: dict[int, int] = {}
    stack = [value]  # No recursion: graphs and expressions are deep.
    while stack:
        item = stack.pop()
        children: Sequence[object] = ()
        if isinstance(item, _SCALARS):
            text = repr(item)
        elif isinstance(item, Index | Size):
            text = item.key
        elif isinstance(item, np.ndarray):
            # A broadcast axis is hashed once.
            stored = item[(*(slice(None if step else 1) for step in item.strides), ...)]
            contents = hashlib.sha256(np.ascontiguousarray(stored).reshape(-1).view(np.uint8).data)
            text = f"{item.dtype} {item.shape} {stored.shape} {contents.hexdigest()}"
        elif isinstance(item, set | frozenset):
            text = " ".join(sorted(map(digest, item)))
        elif id(item) in numbers:
            text = f"#{numbers[id(item)]}"
        else:
            children = _children(item)
            text = str(len(children))
            if type(item).__eq__ is object.__eq__:
                numbers[id(item)] = len(numbers)
        state.update(f"{type(item).__name__} {len(text)} {text}".encode())
        stack += children
    return state.hexdigest()


def _children(item: Any) -> Sequence[object]:
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, Mapping):
        return [*item.keys(), *item.values()]
    if isinstance(item, Expr):
        return [getattr(item, name) for name in Expr.__slots__ if name != "__weakref__"]
    # Only the package's own classes: the code of others is no part of the key.
    if dataclasses.is_dataclass(item) and type(item).__module__.startswith("iree_spv."):
        return [getattr(item, field.name) for field in dataclasses.fields(item)]
    raise Opaque(type(item).__name__)
