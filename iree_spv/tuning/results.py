"""What a tuning run found. Times are seconds; those of kernels and programs are the device's."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    """One candidate.

    Its verdict is "installed"; "won", if it was faster but is not in the file; "timed", if it
    lost; or "slow to compile", "wrong", "crashed", "hung" or "refused".
    """

    schedule: str
    verdict: str
    at: float  # Seconds since the tuning began.
    ratio: float | None = None  # Its time over the time before tuning, if it was timed.
    detail: str = ""


@dataclass(frozen=True)
class DispatchResult:
    """The dispatches of one signature. Times are for one launch."""

    name: str
    op: str
    signature: str
    launches_before: int  # They differ if a convolution changed its Winograd variant.
    launches_after: int
    before: float | None  # None if the budget did not reach it.
    after: float | None
    best: float | None  # Where the search ended; slower than `before` only with `from_default`.
    source: str  # Of the schedule before tuning: "configs", "rule" or "default".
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
    dispatches: tuple[DispatchResult, ...] = ()
    convolutions: tuple[WinogradResult, ...] = ()
    history: tuple[tuple[float, float], ...] = ()  # Seconds of tuning, and `after` by then.
    before: float = 0.0  # One run of the whole program; 0 if the budget did not allow one.
    after: float = 0.0  # With the entries installed, as timed in turns with `before`.
    spread: tuple[float, float] = (1.0, 1.0)  # A confidence interval for before / after.
    turns: int = 0
    installed: int = 0  # The entries that this run wrote.
    # From the source to a first result with no cache, before and after; about.
    first_result: tuple[float, float] = (0.0, 0.0)
    notes: tuple[str, ...] = ()  # Why winners were not installed, and the like.
