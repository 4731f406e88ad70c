"""The schedule: how one dispatch is tiled. Rules, the tuner and strategies all make this type."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Any

from iree_spv.errors import ConfigError


class Role(enum.Enum):
    """What runs the parts into which a factor cuts an axis."""

    WORKGROUP = "workgroup"  # This many workgroups take the axis's tiles in turn.
    SUBGROUP = "subgroup"
    INVOCATION = "invocation"  # Lanes of a subgroup, if the schedule has subgroups.
    SERIAL = "serial"  # A loop.
    REGISTER = "register"  # Unrolled.
    VECTOR = "vector"  # Unrolled, and loaded, computed and stored together where possible.
    FRAGMENT = "fragment"  # One side of a cooperative matrix.

    __hash__ = object.__hash__  # Enum's own is written in Python.


@dataclass(frozen=True)
class Factor:
    role: Role
    size: int

    def __str__(self) -> str:
        return f"{self.role.value}={self.size}"


@dataclass(frozen=True)
class Axis:
    """Loops of one kind, fused in the order given, and cut into factors from outer to inner.

    The factors other than `workgroup` multiply to the tile. Without a `workgroup` factor, each
    tile of a parallel axis has its own workgroup, and a reduction's tiles are a loop.

    A `limit` makes the tile smaller than that product; points beyond it are masked like those
    beyond the extent. In `oh[serial=3 invocation=8 limit=20]`, eight invocations take a tile's
    twenty rows in turn, and four of them are idle in the last trip.
    """

    loops: tuple[str, ...]
    factors: tuple[Factor, ...] = ()
    limit: int | None = None

    @property
    def name(self) -> str:
        return "*".join(self.loops)

    @property
    def span(self) -> int:
        """How many points the factors count through in a tile, masked ones included."""
        return math.prod(f.size for f in self.factors if f.role is not Role.WORKGROUP)

    @property
    def tile(self) -> int:
        return self.limit or self.span

    def size(self, *roles: Role) -> int:
        size = 1
        for factor in self.factors:
            if factor.role in roles:
                size = size * factor.size
        return size

    def has(self, role: Role) -> bool:
        return role in [factor.role for factor in self.factors]

    def __str__(self) -> str:
        parts = [*map(str, self.factors), *[f"limit={self.limit}"] * (self.limit is not None)]
        return f"{self.name}[{' '.join(parts)}]"


@dataclass(frozen=True)
class Schedule:
    """Axes from outer to inner; a loop that none names is an outermost axis without factors.

    The last axis varies fastest over workgroups and invocations, and its loop is the innermost.
    Operands are given by their number among the root op's inputs.
    """

    axes: tuple[Axis, ...] = ()
    pack: tuple[int, ...] = ()  # Constants laid out at compile time in the order of their use.
    broadcast: tuple[int, ...] = ()  # Equal across lanes: each lane loads a share for all.
    stage: tuple[int, ...] = ()  # Copied to shared memory, an element per point of the tile.
    halo: tuple[int, ...] = ()  # Copied to shared memory as the box that the tile touches.
    prefetch: bool = False  # Load the next staged tile while this one is used.
    peel: bool = False  # Give interior tiles a copy of the code that has no guards.
    chain: bool = False  # Take one scalar accumulator through all unrolled steps, then the next.
    in_matrix: bool = False  # Do the epilogue in the matrices, and store them as they are.

    def size(self, *roles: Role) -> int:
        return math.prod(axis.size(*roles) for axis in self.axes)

    def has(self, role: Role) -> bool:
        return any(axis.has(role) for axis in self.axes)

    @property
    def uses_subgroups(self) -> bool:
        return self.has(Role.SUBGROUP) or self.has(Role.FRAGMENT) or bool(self.broadcast)

    def to_json(self) -> dict[str, Any]:
        axes = [
            {"loops": list(axis.loops), "factors": [[f.role.value, f.size] for f in axis.factors]}
            | ({"limit": axis.limit} if axis.limit else {})
            for axis in self.axes
        ]
        lists = {name: list(getattr(self, name)) for name in _OPERAND_LISTS}
        options = lists | {name: getattr(self, name) for name in _SWITCHES}
        return {"axes": axes} | {name: value for name, value in options.items() if value}

    @staticmethod
    def from_json(data: Any) -> Schedule:
        """Undo `to_json`; a malformed field is a ConfigError that names it."""
        _expect_object(data, "the schedule", ("axes", *_OPERAND_LISTS, *_SWITCHES))
        axes = _expect_list(data.get("axes", []), dict, "axes", "objects")
        options: dict[str, Any] = {
            name: tuple(_expect_list(data.get(name, []), int, name, "operand numbers"))
            for name in _OPERAND_LISTS
        }
        for name in _SWITCHES:
            options[name] = data.get(name, False)
            if not isinstance(options[name], bool):
                raise ConfigError(f"{name} must be true or false")
        return Schedule(tuple(_axis(a, f"axes[{k}]") for k, a in enumerate(axes)), **options)

    def __str__(self) -> str:
        options = [
            name if value is True else f"{name}={','.join(map(str, value))}"
            for name, value in self.to_json().items()
            if name != "axes"
        ]
        return " ".join([*map(str, self.axes), *options]) or "one invocation"


def axis(loops: str | tuple[str, ...], **sizes: int) -> Axis:
    """An axis with one factor per role, in the order of the keywords, less the idle ones."""
    factors = [Factor(Role(role), size) for role, size in sizes.items()]
    kept = [f for f in factors if f.size > 1 or f.role is Role.SUBGROUP]
    return Axis((loops,) if isinstance(loops, str) else loops, tuple(kept))


_OPERAND_LISTS = ("pack", "broadcast", "stage", "halo")
_SWITCHES = ("prefetch", "peel", "chain", "in_matrix")


def _axis(data: dict[str, Any], field: str) -> Axis:
    _expect_object(data, field, ("loops", "factors", "limit"))
    loops = _expect_list(data.get("loops"), str, f"{field}.loops", "loop names")
    pairs = _expect_list(data.get("factors", []), list, f"{field}.factors", "[role, size] pairs")
    roles = [role.value for role in Role]
    for k, pair in enumerate(pairs):
        if len(pair) != 2 or pair[0] not in roles or type(pair[1]) is not int:
            raise ConfigError(
                f"{field}.factors[{k}] must be a role and a whole number, such as "
                f'["register", 4]; the roles are {", ".join(roles)}'
            )
    if type(data.get("limit", 1)) is not int:
        raise ConfigError(f"{field}.limit must be a whole number")
    factors = tuple(Factor(Role(role), size) for role, size in pairs)
    return Axis(tuple(loops), factors, data.get("limit"))


def _expect_object(data: Any, field: str, known: tuple[str, ...]) -> None:
    if not isinstance(data, dict):
        raise ConfigError(f"{field} must be an object")
    if unknown := [name for name in data if name not in known]:
        raise ConfigError(f"{field} has no field {unknown[0]!r}; it has {', '.join(known)}")


def _expect_list(data: Any, kind: type, field: str, what: str) -> list[Any]:
    if not isinstance(data, list) or any(type(item) is not kind for item in data):
        raise ConfigError(f"{field} must be a list of {what}")
    return data
