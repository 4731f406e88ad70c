"""A seed's case: a program, its arguments, and how it is to be compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from iree_spv.compiler import Options, Strategy
from iree_spv.dtypes import Array, DType
from iree_spv.errors import RangeError
from iree_spv.ir.graph import Graph, Input, Port, Tensor, producers
from tools.fuzz import blocks, makers, stages
from tools.fuzz.builder import Builder, largest
from tools.fuzz.families import FamilyBuilder
from tools.fuzz.ranges import RangedBuilder
from tools.fuzz.schedules import RandomSchedules

_DTYPES = [DType.f32] * 5 + [DType.f16, DType.i8, DType.i32] * 2
_DTYPES += [DType.bf16, DType.f64, DType.i1, DType.i16, DType.i64]
_TIGHT: dict[str, tuple[Any, ...]] = {
    "max_bindings": (3, 4, 4, 5),
    "max_workgroup_count": ((1, 1, 1), (2, 1, 1), (3, 2, 1), (2, 2, 2)),
    "max_loop_trips": (12, 40, 100),
    "max_shared_bytes": (0, 256, 2048),
    "max_invocations": (64,),
    "max_buffer_range": (2048, 4096),
}
_WINOGRAD_ERRORS = {"f2": 0.0, "f4": 1e-4, "f6": 1e-3}  # As parts of the largest value met.
_F16_ERROR = 1e-2
_EVERY_BLOCK = 4  # One seed in so many begins with blocks of a network.
_EVERY_STAGED = 7  # One in so many is a block from `stages`.
_STAGED_ERRORS = {"f32": 2e-5, "f16": 5e-3}  # As parts of the largest result.
_FIRST_HEAVY_SEED = 1_000_000  # From here on: longer programs, larger tensors, tighter limits.
FIRST_RANGED_SEED = 2_000_000  # From here on: programs of the first kind, with run-time sizes.
FIRST_FAMILY_SEED = 3_000_000  # From here on: short ones, three times each, with other fixed sizes.


@dataclass(frozen=True)
class Case:
    graph: Graph
    values: Mapping[Tensor, Array]  # Of each argument and each op's results, by the reference.
    strategy: Strategy | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)  # To the target's fields.
    winograd: str = "off"
    precision: str = "f32"
    reread: bool = False  # Whether the graph goes through MLIR text first.
    slack: float = 0.0  # How far a float may be off.
    # With run-time sizes: the values at more of them, and arguments whose shapes give them.
    more_values: Sequence[Mapping[Tensor, Array]] = ()
    anchors: Sequence[Tensor] = ()

    @property
    def runs(self) -> list[Case]:
        """The case at each of its sizes."""
        return [replace(self, values=it, more_values=()) for it in (self.values, *self.more_values)]

    @property
    def arguments(self) -> list[Array]:
        return [self.values[port.tensor] for port in self.graph.inputs]

    @property
    def options(self) -> Options:
        return Options(False, self.strategy, self.winograd, self.precision)


def make_case(seed: int) -> Case:
    random, scale = Random(seed), 3 if _FIRST_HEAVY_SEED <= seed < FIRST_RANGED_SEED else 1
    is_family = seed >= FIRST_FAMILY_SEED
    kind = FamilyBuilder if is_family else RangedBuilder if seed >= FIRST_RANGED_SEED else Builder
    winograd = random.choice(("f2", "f2", "f4", "f4", "f6")) if random.random() < 0.025 else "off"
    precision = "f16" if random.random() < 0.1 else "f32"
    changes = {
        name: random.choice(some) for name, some in _TIGHT.items() if random.random() < 0.08 * scale
    }
    if random.random() < 0.3:
        changes["rules"] = "gpu"
    size = 1500 if "max_buffer_range" in changes else random.choice((60, 200, 600 * scale**2))
    is_staged = winograd == "off" and seed % _EVERY_STAGED == 1 and seed % _EVERY_BLOCK != 3
    if is_staged:
        builder, recipe = kind(random, [DType.f32], False, 3000), [stages.ALL]
        precision = random.choice(("f32", "f16"))
        changes |= {"rules": "gpu"} if random.random() < 0.7 else {}
    elif winograd == "off":
        dtypes = [random.choice(_DTYPES)] * 3 + random.choices(_DTYPES, k=2)
        builder = kind(random, dtypes, random.random() < 0.15, size)
        recipe = [makers.ALL] * random.randint(1, 5 * scale)
        if random.random() < 0.5:
            recipe[random.randrange(min(len(recipe), 2))] = makers.SUMS
        if seed % _EVERY_BLOCK == _EVERY_BLOCK - 1:
            precision = random.choice((precision, precision, "f16"))
            recipe = [blocks.ALL] * random.randint(1, scale + 1) + recipe[: random.randint(0, 1)]
    else:
        builder = kind(random, [DType.f32], False, size)
        recipe = [(makers.winograd_convolution,), *[makers.CONTINUOUS] * random.randint(0, 2)]
    for _ in builder.members():
        for choices in recipe[: 2 if is_family else None]:
            while not _grow(builder, random.choice(choices)):
                if random.random() < 0.1:  # The latest tensor may suit none of the choices.
                    builder.tensors[-1:] = []
    if is_family:  # Only the rules for software drivers share kernels.
        changes.pop("rules", None)
    results = list(builder.ends)
    needed = {tensor for op in producers(results) for tensor in op.tensors}
    results += [t for t in builder.tensors if random.random() < (0.1 if t in needed else 0.3)]
    results += [t for t in builder.values if isinstance(t, Input) and random.random() < 0.01]
    error = _WINOGRAD_ERRORS.get(winograd, 0.0)
    if winograd != "off" and precision == "f16":
        error = _F16_ERROR
    runs = builder.runs if isinstance(builder, RangedBuilder) else [builder.values]
    anchors = builder.anchors if isinstance(builder, RangedBuilder) else []
    met = [values[t] for values in runs for t in (results if is_staged else values)]
    error = _STAGED_ERRORS[precision] if is_staged else error
    return Case(
        graph_of(random.sample(results, len(results)), anchors),
        runs[0],
        RandomSchedules(seed) if random.random() < 0.6 and not is_family else None,
        changes,
        winograd,
        precision,
        reread=random.random() < 0.2 and not anchors,
        slack=error and error * max([1.0, *map(largest, met)]),
        more_values=runs[1:],
        anchors=anchors,
    )


def _grow(builder: Builder, maker: makers.Maker) -> bool:
    try:
        made = maker(builder)
    except RangeError:
        return False
    return bool(made) and builder.add(made)


def graph_of(results: Sequence[Tensor], anchors: Sequence[Tensor] = ()) -> Graph:
    """The graph of these tensors; its inputs are the anchors, and all that they depend on."""
    tensors = [t for op in producers(results) for t in op.tensors] + list(results)
    inputs = dict.fromkeys(t for t in (*anchors, *tensors) if isinstance(t, Input))
    return Graph(
        "main",
        tuple(Port(f"in{k}", t) for k, t in enumerate(inputs)),
        tuple(Port(f"out{k}", t) for k, t in enumerate(results)),
    )
