"""What the tuner and its worker process tell each other about a bundle."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from iree_spv.bundle.model import Bundle
from iree_spv.dtypes import Array


@dataclass(frozen=True)
class Request:
    bundle: Bundle
    inputs: list[Array] = field(default_factory=list)  # With none, the worker draws them.
    is_positive: bool = False  # Whether the floats that it draws are.
    most_spills: float = math.inf  # A bundle that spills more is compiled, but not run.


@dataclass(frozen=True)
class Loaded:
    cold_seconds: float  # To compile its kernels and launch each once, if none were known.
    spills: int  # As the driver counts them; 0 if it does not.
