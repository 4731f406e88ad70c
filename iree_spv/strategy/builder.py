"""`CodegenStrategy`. A step whose arguments are malformed is refused as it is added."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Concatenate, ParamSpec, TypeAlias

from iree_spv.errors import ConfigError
from iree_spv.strategy import steps
from iree_spv.strategy.report import Report
from iree_spv.strategy.steps import Action, Filter, Operands, Sizes, Step

LEVELS = ("workgroup", "reduction", "subgroup", "invocation", "register", "fragment")
PerLoop: TypeAlias = Mapping[str, int] | Sequence[int]

_LARGEST = 2**31 - 1
_P = ParamSpec("_P")


def _conditional(
    method: Callable[Concatenate[CodegenStrategy, _P], CodegenStrategy],
) -> Callable[Concatenate[CodegenStrategy, object, _P], CodegenStrategy]:
    def step_if(
        self: CodegenStrategy, flag: object, /, *arguments: _P.args, **keywords: _P.kwargs
    ) -> CodegenStrategy:
        return method(self, *arguments, **keywords) if flag else self

    step_if.__doc__ = f"`{method.__name__}` if `flag` is true, else the strategy as it is."
    return step_if


@dataclass(frozen=True, kw_only=True)
class CodegenStrategy:
    """A sequence of steps for `compile(strategy=...)`. Each method returns a new strategy.

    A step selects the ops that are or were called `anchor`, with or without "linalg.", and for
    whose `OpView` the callable `filter` is true. With neither, it applies wherever it can.
    """

    steps: tuple[Step, ...] = ()
    listeners: tuple[Callable[[Report], object], ...] = ()

    def tile(
        self,
        /,
        level: str,
        sizes: PerLoop = (),
        *,
        counts: PerLoop = (),
        anchor: str | None = None,
        filter: Filter | None = None,
        **named: int,
    ) -> CodegenStrategy:
        """Set the size of the tile that one workgroup, subgroup or invocation takes of each loop.

        The other levels are "reduction", "register" and "fragment". With `counts`, that many
        workgroups, subgroups or invocations take a loop's tiles in turn.
        """
        return self._with("tile", steps.Tile(*_tile(level, sizes, named, counts)), anchor, filter)

    def tile_and_fuse(
        self,
        /,
        level: str,
        sizes: PerLoop = (),
        *,
        counts: PerLoop = (),
        anchor: str | None = None,
        filter: Filter | None = None,
        **named: int,
    ) -> CodegenStrategy:
        """`tile`, and recompute elementwise producers inside the tile, whatever they cost."""
        action = steps.TileAndFuse(*_tile(level, sizes, named, counts))
        return self._with("tile_and_fuse", action, anchor, filter)

    def fuse_loops(
        self, /, *, anchor: str | None = None, filter: Filter | None = None, **groups: Sequence[str]
    ) -> CodegenStrategy:
        """Let later steps see several loops as one: `fuse_loops(m=["n", "oh", "ow"])`."""
        lists = [names for names in groups.values() if isinstance(names, list | tuple) and names]
        members = [name for names in lists for name in names]
        is_named = all(isinstance(name, str) for name in members)
        if not (is_named and 0 < len(lists) == len(groups) and len(set(members)) == len(members)):
            raise ConfigError(
                f"fuse_loops: expected lists of different loops, such as m=['oh', 'ow'], "
                f"found {groups}"
            )
        action = steps.FuseLoops(tuple((name, tuple(loops)) for name, loops in groups.items()))
        return self._with("fuse_loops", action, anchor, filter)

    def vectorize(
        self,
        widths: PerLoop = (),
        /,
        *,
        anchor: str | None = None,
        filter: Filter | None = None,
        **named: int,
    ) -> CodegenStrategy:
        """Work on 2 or 4 elements at once; by default along the result's innermost loop."""
        chosen = _per_loop("vectorize", widths, named)
        if any(width not in (2, 4) for _, width in chosen):
            raise ConfigError(f"vectorize: each width must be 2 or 4, found {dict(chosen)}")
        return self._with("vectorize", steps.Vectorize(chosen), anchor, filter)

    def promote(
        self,
        operands: Sequence[int] | None = None,
        *,
        halo: bool = False,
        prefetch: bool = False,
        anchor: str | None = None,
        filter: Filter | None = None,
    ) -> CodegenStrategy:
        """Stage inputs in shared memory: per point of the tile, or as the box that it touches."""
        action = steps.Promote(_operands("promote", operands), bool(halo), bool(prefetch))
        return self._with("promote", action, anchor, filter)

    def broadcast(
        self,
        operands: Sequence[int] | None = None,
        *,
        anchor: str | None = None,
        filter: Filter | None = None,
    ) -> CodegenStrategy:
        """Let each lane of a subgroup load a share of the inputs that all its lanes need."""
        action = steps.Broadcast(_operands("broadcast", operands))
        return self._with("broadcast", action, anchor, filter)

    def pad(
        self,
        operands: Sequence[int] | None = None,
        *,
        anchor: str | None = None,
        filter: Filter | None = None,
    ) -> CodegenStrategy:
        """Pad constant inputs to whole tiles, and pack them in order of use at compile time."""
        return self._with("pad", steps.Pad(_operands("pad", operands)), anchor, filter)

    def peel(self, anchor: str | None = None, filter: Filter | None = None) -> CodegenStrategy:
        """Split interior tiles, which need no guards, from the tiles at the border."""
        return self._with("peel", steps.Peel(), anchor, filter)

    def decompose(self, anchor: str | None = None, filter: Filter | None = None) -> CodegenStrategy:
        """Drop each axis along which window and output have extent 1, in an op or in its tile."""
        return self._with("decompose", steps.Decompose(), anchor, filter)

    def generalize(
        self, anchor: str | None = None, filter: Filter | None = None
    ) -> CodegenStrategy:
        """Turn named ops into `linalg.generic`. Their loops keep their names."""
        return self._with("generalize", steps.Generalize(), anchor, filter)

    def interchange(
        self, permutation: Sequence[int], anchor: str | None = None, filter: Filter | None = None
    ) -> CodegenStrategy:
        """Make loop `permutation[k]` of the op its loop `k`, as in MLIR."""
        order = _numbers("interchange", permutation)
        if not order or sorted(order) != list(range(len(order))):
            raise ConfigError(f"interchange: {list(order)} must name each loop, from 0 up, once")
        return self._with("interchange", steps.Interchange(order), anchor, filter)

    tile_if = _conditional(tile)
    tile_and_fuse_if = _conditional(tile_and_fuse)
    fuse_loops_if = _conditional(fuse_loops)
    vectorize_if = _conditional(vectorize)
    promote_if = _conditional(promote)
    broadcast_if = _conditional(broadcast)
    pad_if = _conditional(pad)
    peel_if = _conditional(peel)
    decompose_if = _conditional(decompose)
    generalize_if = _conditional(generalize)
    interchange_if = _conditional(interchange)

    def report_to(self, listener: Callable[[Report], object]) -> CodegenStrategy:
        """Have each compilation call `listener`, such as `print`, with its `Report`."""
        if not callable(listener):
            raise ConfigError(f"report_to: expected a callable, found {listener!r}")
        return replace(self, listeners=(*self.listeners, listener))

    def __repr__(self) -> str:
        return f"<CodegenStrategy: {'; '.join(map(str, self.steps)) or 'no steps'}>"

    def _with(
        self, method: str, action: Action, anchor: str | None, filter: Filter | None
    ) -> CodegenStrategy:
        if not (anchor is None or (isinstance(anchor, str) and anchor)):
            raise ConfigError(f"{method}: the anchor must be an op's name, found {anchor!r}")
        if not (filter is None or callable(filter)):
            raise ConfigError(f"{method}: the filter must be a callable, found {filter!r}")
        return replace(self, steps=(*self.steps, Step(method, action, anchor, filter)))


def _tile(
    level: str, sizes: PerLoop, named: Mapping[str, int], counts: PerLoop
) -> tuple[str, Sizes, Sizes]:
    if level not in LEVELS:
        raise ConfigError(f"tile: there is no level {level!r}; the levels are {', '.join(LEVELS)}")
    tiles, workers = _per_loop("tile", sizes, named), _per_loop("tile", counts, {})
    if not any(number for _, number in tiles + workers):
        raise ConfigError(f"tile: give the {level} tile a size other than 0, such as oh=8")
    if workers and level in ("register", "fragment"):
        raise ConfigError(
            f"tile: counts are of workgroups, subgroups or invocations, not for the {level} level"
        )
    if any(isinstance(key, str) and not number for key, number in workers):
        raise ConfigError(f"tile: each count must be at least 1, found {dict(workers)}")
    return level, tiles, workers


def _per_loop(method: str, given: PerLoop, named: Mapping[str, int]) -> Sizes:
    if not isinstance(given, Mapping | Sequence):
        raise ConfigError(f"{method}: name the loop for {given!r}, as in oc=4, or give a list")
    if named and len(given):
        raise ConfigError(f"{method}: give sizes as keywords or as one argument, not both")
    if isinstance(given := named or given, Mapping):
        return tuple(zip(map(str, given), _numbers(method, list(given.values())), strict=True))
    return tuple(enumerate(_numbers(method, given)))


def _operands(method: str, given: Sequence[int] | None) -> Operands:
    if not isinstance(given, list | tuple | range | None):
        raise ConfigError(f"{method}: expected a list of inputs such as [0, 1], found {given!r}")
    numbers = None if given is None else _numbers(method, given)
    if numbers is not None and not 0 < len(set(numbers)) == len(numbers):
        raise ConfigError(f"{method}: list each operand once, and at least one, not {given!r}")
    return numbers


def _numbers(method: str, given: object) -> tuple[int, ...]:
    if isinstance(given, list | tuple | range):
        numbers = [int(n) for n in given if isinstance(n, Integral) and not isinstance(n, bool)]
        if len(numbers) == len(given) and all(0 <= n <= _LARGEST for n in numbers):
            return tuple(numbers)
    raise ConfigError(f"{method}: expected whole numbers from 0 to {_LARGEST:,}, found {given!r}")
