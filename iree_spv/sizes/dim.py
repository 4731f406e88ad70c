"""A range of sizes, as users state it."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np

from iree_spv.errors import InputError


@dataclass(frozen=True)
class Dim:
    """The sizes min, min + step, ... up to max. Kernels are chosen for `typical`.

    By default that is the middle of the range.
    """

    min: int
    max: int
    _: KW_ONLY
    step: int = 1
    typical: int | None = None

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, int | np.integer) and not isinstance(value, bool) and value >= 1:
                object.__setattr__(self, name, int(value))
            elif name != "typical" or value is not None:
                raise InputError(f"a range's {name} is {value!r}; give a whole number from 1 on")
        if not self.min <= self.max < 2**31:
            raise InputError(f"a range's max is {self.max}; give one from {self.min} to 2**31 - 1")
        if self.typical is not None and self.typical not in self.values:
            raise InputError(f"the typical size {self.typical} is not among {self.description}")

    @property
    def values(self) -> range:
        return range(self.min, self.max + 1, self.step)

    @property
    def description(self) -> str:
        return f"{self.min} to {self.values[-1]}" + f" in steps of {self.step}" * (self.step > 1)
