"""The geometry of a window that slides along one axis of an image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree_spv.frontend.layers import movement
from iree_spv.frontend.layers.value import Value, require
from iree_spv.index import ceil_div
from iree_spv.sizes import maximum, minimum


@dataclass(frozen=True)
class Window:
    """`size` taps, `dilation` apart, moved by `stride` over an axis padded by `low` and `high`."""

    size: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0
    may_overhang: bool = False  # On an axis that is too short, it then takes one place or none.

    def __post_init__(self) -> None:
        for name in ("size", "stride", "dilation"):
            number = getattr(self, name)
            require(0 < number < 2**31, f"a window's {name} must be positive, not {number}")

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: int, ceil_mode: bool = False) -> int:
        """How many places it takes. `ceil_mode` adds a partial one, unless that starts outside."""
        padded = self.low + extent + self.high
        count = (padded - self.span + (self.stride - 1) * ceil_mode) // self.stride + 1
        if ceil_mode:
            count = minimum(count, maximum(count - 1, ceil_div(self.low + extent, self.stride)))
        if self.may_overhang and self.span > padded:
            count = 1 - (self.span - padded) // self.stride
        fits = count > 0 or (self.may_overhang and not count)
        require(fits, f"a window that spans {self.span} does not fit an extent of {padded}")
        return count

    def reach(self, extent: int, ceil_mode: bool = False) -> int:
        """How far beyond the end of the axis its last place reaches."""
        return (self.count(extent, ceil_mode) - 1) * self.stride + self.span - self.low - extent

    def padded_by(self, total: int, more_after: bool = True) -> Window:
        """The window with this much padding, shared between the two ends."""
        low = total // 2 if more_after else total - total // 2
        return replace(self, low=low, high=total - low)

    def same(self, extent: int, more_after: bool = True) -> Window:
        """The window padded to take `ceil(extent / stride)` places."""
        last = (extent - 1) // self.stride * self.stride
        return self.padded_by(maximum(last + self.span - extent, 0), more_after)


def axes(prefix: str, rank: int) -> list[str]:
    """The names of spatial axes: "" for the image's, "o" for the output's, "k" for the taps."""
    return [prefix + axis for axis in "dhw"[-rank:]]


def check_image(x: Value, rank: int) -> None:
    require(1 <= rank <= 3, f"windows have 1 to 3 spatial axes, not {rank}")
    require(x.rank == rank + 2, f"the input must have batch, channels and {rank} more axes: {x}")


def steps(windows: Sequence[Window]) -> tuple[list[int], list[int]]:
    """The strides and the dilations."""
    return [window.stride for window in windows], [window.dilation for window in windows]


def cover(
    x: Value, windows: Sequence[Window], outside: Value, ceil_mode: bool = False
) -> tuple[Value, list[int]]:
    """`x` padded with `outside` as far as the windows reach, and how many places they take."""
    check_image(x, len(windows))
    pairs = list(zip(windows, x.shape[2:], strict=True))
    counts = [window.count(extent, ceil_mode) for window, extent in pairs]
    high = [maximum(window.high, window.reach(extent, ceil_mode)) for window, extent in pairs]
    low = [window.low for window in windows]
    return movement.pad(x, [0, 0, *low], [0, 0, *high], outside), counts
