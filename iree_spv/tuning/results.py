"""What a tuning run found. Times are seconds of device time for one launch."""

from __future__ import annotations

from dataclasses import dataclass

MAX_ERROR = 2e-5  # By default, of a Winograd variant: within the tolerance of `spv-run --check`.


@dataclass(frozen=True)
class Trial:
    """One candidate."""

    schedule: str
    verdict: str  # "installed", "timed", "wrong", "crashed", "hung" or "refused".
    at: float  # Seconds since the tuning began.
    ratio: float | None = None  # Its time over the time before tuning, if it was timed.
    detail: str = ""


@dataclass(frozen=True)
class DispatchResult:
    """The dispatches of one signature."""

    name: str
    op: str
    signature: str
    launches_before: int  # They differ if a convolution changed its Winograd variant.
    launches_after: int
    before: float | None  # None if the budget did not reach it.
    after: float | None
    best: float | None  # Where the search ended; slower than `before` only with `from_default`.
    source: str  # Of the schedule before tuning: "configs", "shipped", "rule" or "default".
    schedule: str  # The one in force now.
    trials: tuple[Trial, ...]
    note: str = ""


@dataclass(frozen=True)
class WinogradResult:
    """The convolutions of one shape. A variant is "direct", "f2", "f4" or "f6"."""

    name: str
    before: str
    after: str
    seconds: dict[str, float]  # Of all their dispatches together, for each variant measured.
    errors: dict[str, float]  # Those above the limit were not timed.


@dataclass(frozen=True)
class TuningResult:
    function: str
    device: str
    output: str
    seconds: float
    dispatches: tuple[DispatchResult, ...]
    convolutions: tuple[WinogradResult, ...]
    history: tuple[tuple[float, float], ...]  # Seconds of tuning, and the whole time by then.

    @property
    def before(self) -> float:
        """The device time of all the dispatches that were measured."""
        return sum((d.before or 0) * d.launches_before for d in self.dispatches)

    @property
    def after(self) -> float:
        return sum((d.after or 0) * d.launches_after for d in self.dispatches)
