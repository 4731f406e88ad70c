"""The steps of a strategy as plain data, and the view of an op that their filters get."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TypeAlias

Key: TypeAlias = str | int  # A loop, by name or by position.
Sizes: TypeAlias = tuple[tuple[Key, int], ...]
Operands: TypeAlias = tuple[int, ...] | None  # None stands for all that can take the step.
Loops: TypeAlias = tuple[str, ...]  # One loop, or several that are fused.


@dataclass(frozen=True)
class OpView:
    """An op as the steps so far have left it."""

    name: str
    source_name: str  # Before any step changed it.
    label: str
    loops: Mapping[str, int]  # Extents by name, in the op's order.
    reductions: tuple[str, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]


Filter: TypeAlias = Callable[[OpView], object]


@dataclass(frozen=True)
class Action:
    """What a step does to each op that it selects."""

    @property
    def keys(self) -> tuple[Key, ...]:
        """The loops that an op must have."""
        return ()


@dataclass(frozen=True)
class Decompose(Action):
    pass


@dataclass(frozen=True)
class Generalize(Action):
    pass


@dataclass(frozen=True)
class Interchange(Action):
    permutation: tuple[int, ...]


@dataclass(frozen=True)
class FuseLoops(Action):
    groups: tuple[tuple[str, Loops], ...]

    @property
    def keys(self) -> tuple[Key, ...]:
        return tuple(name for _, names in self.groups for name in names)


@dataclass(frozen=True)
class Tile(Action):
    level: str
    sizes: Sizes
    counts: Sizes

    @property
    def keys(self) -> tuple[Key, ...]:
        return tuple(key for key, _ in self.sizes + self.counts)


@dataclass(frozen=True)
class TileAndFuse(Tile):
    pass


@dataclass(frozen=True)
class Vectorize(Action):
    widths: Sizes

    @property
    def keys(self) -> tuple[Key, ...]:
        return tuple(key for key, _ in self.widths)


@dataclass(frozen=True)
class Promote(Action):
    operands: Operands
    halo: bool
    prefetch: bool


@dataclass(frozen=True)
class Broadcast(Action):
    operands: Operands


@dataclass(frozen=True)
class Pad(Action):
    operands: Operands


@dataclass(frozen=True)
class Peel(Action):
    pass


@dataclass(frozen=True, eq=False)
class Step:
    method: str
    action: Action
    anchor: str | None
    filter: Filter | None

    def __str__(self) -> str:
        """The step as messages name it, such as `tile(workgroup, oh=8) on conv_2d`."""
        parts = []
        for field in fields(self.action):
            if value := getattr(self.action, field.name):
                prefix = "counts: " * (field.name == "counts")
                parts.append(field.name if value is True else prefix + _spell(value))
        where = f" on {self.anchor}" if self.anchor else ""
        return f"{self.method}({', '.join(parts)}){where}{' with a filter' * bool(self.filter)}"


def _spell(value: object) -> str:
    if not isinstance(value, tuple):
        return str(value)
    if not isinstance(value[0], tuple):
        return str(list(value))
    pairs = [(key, "*".join(x) if isinstance(x, tuple) else x) for key, x in value]
    return ", ".join(f"{key}={x}" if isinstance(key, str) else str(x) for key, x in pairs)
