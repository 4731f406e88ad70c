"""What the compiler knows about a device, and the profiles in launch_configs/targets."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from iree_spv.dtypes import DType
from iree_spv.errors import ConfigError

FEATURES = frozenset(
    (
        "storage8",  # 8-bit loads and stores in storage buffers
        "storage16",
        "int8",  # 8-bit arithmetic
        "int16",
        "int64",
        "float16",
        "float64",
        "float_controls",  # f32 NaN, infinity and signed zero survive the driver's optimiser
        "float_controls64",  # so do those of f64
        "round_to_even16",  # f16 results are rounded to nearest even, and keep NaN and infinity
        "denormals16",  # f16 denormals are not flushed to zero
        "subgroup_basic",
        "subgroup_ballot",  # includes broadcast
        "subgroup_shuffle",
        "subgroup_arithmetic",
        "subgroup_shuffle_relative",
        "subgroup_clustered",
        "subgroup_vote",
        "memory_model",
        "integer_dot_product",
        "cooperative_matrix",  # with the Vulkan memory model, which it requires
    )
)
COMPONENT_TYPES = {DType.f16: 0, DType.f32: 1, DType.i8: 3, DType.i32: 5}  # VkComponentTypeKHR


@dataclass(frozen=True)
class MatrixShape:
    """A cooperative multiply-add: (m x k) times (k x n), over one subgroup. Integers are signed."""

    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType

    @staticmethod
    def from_json(entry: Mapping[str, Any]) -> MatrixShape:
        types = DType(entry["operand"]), DType(entry["accumulator"])
        return MatrixShape(entry["m"], entry["n"], entry["k"], *types)


@dataclass(frozen=True)
class Target:
    """A device's limits and features. The defaults are the least that Vulkan 1.1 promises."""

    name: str  # The profile whose rules and tuned entries apply.
    description: str = ""
    measured: bool = False  # Whether the rules were timed on such a device.
    rules: str = "gpu"  # The family of rules in `choose`: "gpu", "swiftshader" or "lavapipe".
    cores: int = 8  # How many workgroups run at the same time, about.
    subgroup_size: int | None = None  # Only a size that every kernel is sure to get.
    max_invocations: int = 128  # Per workgroup, all along x.
    max_workgroup_count: tuple[int, int, int] = (65535, 65535, 65535)
    max_shared_bytes: int = 16384
    max_bindings: int = 4  # Storage buffers per kernel.
    max_buffer_range: int = 2**27  # Bytes per binding.
    max_allocation: int = 2**30
    max_loop_trips: int | None = None  # Per invocation, summed over all loops.
    features: frozenset[str] = frozenset()
    matrix_shapes: tuple[MatrixShape, ...] = ()
    device: str = field(default="", compare=False)  # Its own name; a profile has none.


def launch_configs_directory() -> Path:
    """launch_configs/: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parent
    installed = package / "launch_configs"
    return installed if installed.is_dir() else package.parent / "launch_configs"


def target_names() -> list[str]:
    return sorted(path.stem for path in (launch_configs_directory() / "targets").glob("*.json"))


def load_target(name: str | os.PathLike[str]) -> Target:
    """A shipped profile by name, or a profile from a JSON file."""
    shipped = name in target_names()
    path = launch_configs_directory() / "targets" / f"{name}.json" if shipped else Path(name)
    if not os.path.isfile(path):
        raise ConfigError(
            f"unknown target {str(name)!r}: choose from {', '.join(target_names())}, "
            "or give the path of a profile"
        )
    try:
        with path.open("rb") as file:
            return _parse_profile(json.loads(file.read(_MOST_PROFILE_BYTES)))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"target {str(name)!r} cannot be read as JSON: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"target {str(name)!r}: {error}") from None


_Test = Callable[[Any], bool]


def _at_least(least: int) -> _Test:
    return lambda value: type(value) is int and least <= value < 2**64


def _list_of(test: _Test) -> _Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _is_matrix_shape(entry: Any) -> bool:
    if not isinstance(entry, dict) or entry.keys() != {"m", "n", "k", "operand", "accumulator"}:
        return False
    types = (entry["operand"], entry["accumulator"])
    known = types in (("f16", "f16"), ("f16", "f32"), ("f32", "f32"), ("i8", "i32"))
    return known and all(_at_least(1)(entry[side]) and entry[side] <= 256 for side in "mnk")


_MOST_PROFILE_BYTES = 2**20
_RULES = ("gpu", "swiftshader", "lavapipe")
_LEAST = {
    "cores": 1,
    "max_invocations": 1,
    "max_shared_bytes": 0,
    "max_bindings": 2,
    "max_buffer_range": 256,
    "max_allocation": 256,
}
# Each field of a profile: its test, and in words what passes it.
_FIELDS: dict[str, tuple[_Test, str]] = {
    "format_version": (lambda it: it == 1 and type(it) is int, "1, the newest that is known"),
    "name": (lambda it: isinstance(it, str) and it.isprintable() and it != "", "a line of text"),
    "description": (lambda it: isinstance(it, str), "text"),
    "measured": (lambda it: isinstance(it, bool), "true or false"),
    "rules": (lambda it: it in _RULES, f"one of {', '.join(_RULES)}"),
    "subgroup_size": (
        lambda it: it is None or (type(it) is int and it in (1, 2, 4, 8, 16, 32, 64, 128)),
        "null or a power of two up to 128",
    ),
    "max_workgroup_count": (
        lambda it: _list_of(_at_least(1))(it) and len(it) == 3,
        "three positive integers",
    ),
    "max_loop_trips": (lambda it: it is None or _at_least(1)(it), "null or a positive integer"),
    "features": (
        _list_of(lambda it: isinstance(it, str) and it in FEATURES),
        f"a list drawn from {', '.join(sorted(FEATURES))}",
    ),
    "matrix_shapes": (
        _list_of(_is_matrix_shape),
        'a list of items like {"m": 16, "n": 16, "k": 16, "operand": "f16", "accumulator": "f32"}',
    ),
} | {name: (_at_least(least), f"an integer of {least} or more") for name, least in _LEAST.items()}


def _parse_profile(fields: Any) -> Target:
    if not isinstance(fields, dict) or not fields.keys() >= {"format_version", "name"}:
        raise ConfigError('a profile is a JSON object with at least "format_version" and "name"')
    for name, value in sorted(fields.items(), key=lambda item: item[0] != "format_version"):
        if name not in _FIELDS:
            raise ConfigError(f"unknown field {name[:80]!r}: the fields are {', '.join(_FIELDS)}")
        test, expected = _FIELDS[name]
        if not test(value):
            raise ConfigError(f"{name} must be {expected}, not {json.dumps(value)[:200]}")
    del fields["format_version"]
    fields["features"] = frozenset(fields.get("features", ()))
    fields["matrix_shapes"] = tuple(map(MatrixShape.from_json, fields.get("matrix_shapes", ())))
    if "max_workgroup_count" in fields:
        fields["max_workgroup_count"] = tuple(fields["max_workgroup_count"])
    target = Target(**fields)
    if (target.subgroup_size or 1) > target.max_invocations:
        raise ConfigError("subgroup_size must not exceed max_invocations")
    if target.matrix_shapes and not (
        target.subgroup_size and "cooperative_matrix" in target.features
    ):
        raise ConfigError("matrix_shapes needs a subgroup_size and the feature cooperative_matrix")
    return target
