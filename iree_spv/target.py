"""What the compiler knows about a device, and the profiles in launch_configs/targets."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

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
        "subgroup_basic",
        "subgroup_ballot",  # includes broadcast
        "subgroup_shuffle",
        "subgroup_arithmetic",
        "integer_dot_product",
        "cooperative_matrix",  # with the Vulkan memory model, which it requires
    )
)


@dataclass(frozen=True)
class MatrixShape:
    """A cooperative multiply-add: (m x k) times (k x n), over one subgroup. Integers are signed."""

    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType


@dataclass(frozen=True)
class Target:
    """A device's limits and features. The defaults are the least that Vulkan 1.1 promises."""

    name: str  # The profile whose rules and tuned entries apply.
    description: str = ""
    measured: bool = False  # Whether the rules were timed on such a device.
    rules: str = "gpu"  # The family of rules in `config`: "gpu", "swiftshader" or "lavapipe".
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
    if not path.is_file():
        raise ConfigError(f"unknown target {str(name)!r}: choose from {', '.join(target_names())}")
    fields = json.loads(path.read_bytes())
    fields.pop("format_version")
    fields["features"] = frozenset(fields.get("features", ()))
    return Target(**fields)
