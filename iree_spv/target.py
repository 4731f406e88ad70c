"""What the compiler knows about a device, and the profiles in launch_configs/targets."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from iree_spv.dtypes import DType
from iree_spv.errors import ConfigError
from iree_spv.schemas import first_fault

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
        "subgroup_quad",
        "subgroup_vote",
        "memory_model",
        "integer_dot_product",
        "cooperative_matrix",  # with the Vulkan memory model, which it requires
    )
)
COMPONENT_TYPES = {DType.f16: 0, DType.f32: 1, DType.i8: 3, DType.i32: 5}  # VkComponentTypeKHR
QUIRKS = frozenset(
    (
        "serial_subgroups",  # a core runs one subgroup at a time, and hides no latency
        "few_registers",  # only a few sums stay in registers through their steps
        "inlined_matrices",  # each matrix operation is expanded in line, and compiles slowly
        "scalar_moves",  # vectors are loaded and stored scalar by scalar, so wide ones are faster
        "slow_integers",  # shifts go lane by lane, and integers multiply more slowly than floats
        "branching_stores",  # each store is a branch per lane, and is slow to compile
        "quick_private_arrays",  # at constant places they cost no more than spilled registers
        "costly_loads",  # each load from a buffer keeps several registers while it is in flight
        "paired_waves",  # f16 runs at twice the rate only in double waves, with half the registers
        "cached_shared_memory",  # it is ordinary memory behind the cache, so staging gains nothing
        "capped_registers",  # the budget is all that an invocation can have: any more are spilled
    )
)
# Those of the driver for which each family of rules was written.
_SOFTWARE_QUIRKS = frozenset(("serial_subgroups", "few_registers", "inlined_matrices"))
_USUAL_QUIRKS = {
    "gpu": frozenset(),
    "swiftshader": _SOFTWARE_QUIRKS | {"slow_integers", "branching_stores", "quick_private_arrays"},
    "lavapipe": _SOFTWARE_QUIRKS | {"scalar_moves"},
}
SCHEMA_PATH = Path(__file__).with_name("target.schema.json")
_MOST_PROFILE_BYTES = 2**20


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
    quirks: frozenset[str] | None = None  # From QUIRKS. None stands for those usual with `rules`.
    wave_size: int = 64  # Where `subgroup_size` is open: workgroups should be multiples of this.
    register_budget: int = 128  # Words per invocation that leave a quarter of full occupancy.
    instruction_cache: int | None = None  # Bytes, where a larger loop runs at half the speed.

    @property
    def lanes(self) -> int:
        """How many invocations run in lockstep, as far as the rules know."""
        return self.subgroup_size or min(self.wave_size, self.max_invocations)

    @property
    def has_quad_subgroups(self) -> bool:
        """Whether swaps within a quad reach every lane of a subgroup."""
        return self.subgroup_size == 4 and "subgroup_quad" in self.features

    def without_matrices(self) -> Target:
        return replace(self, matrix_shapes=(), features=self.features - {"cooperative_matrix"})

    def has_quirk(self, name: str) -> bool:
        assert name in QUIRKS, name
        return name in (_USUAL_QUIRKS[self.rules] if self.quirks is None else self.quirks)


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
            fields = json.loads(file.read(_MOST_PROFILE_BYTES))
        # The tests check the shipped ones, and the schema's library is slow to import.
        if not shipped and (fault := first_fault(fields, SCHEMA_PATH)):
            raise ConfigError(fault)
        return _parse_profile(fields)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"target {str(name)!r} cannot be read as JSON: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"target {str(name)!r}: {error}") from None


def _parse_profile(fields: Any) -> Target:
    del fields["format_version"]
    fields["features"] = frozenset(fields.get("features", ()))
    fields["matrix_shapes"] = tuple(map(MatrixShape.from_json, fields.get("matrix_shapes", ())))
    if "quirks" in fields:
        fields["quirks"] = frozenset(fields["quirks"])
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
