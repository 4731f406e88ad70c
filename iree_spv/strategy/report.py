"""What each step of a strategy did to each op that it selected, or why it did nothing."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Outcome:
    step: str
    op: str  # Empty if the step selected no op.
    applied: bool
    detail: str  # What the op became, or the reason.


@dataclass(frozen=True)
class Report:
    """The outcomes of one compilation, in the order of the steps."""

    outcomes: tuple[Outcome, ...]

    def __str__(self) -> str:
        lines = []
        for step, outcomes in groupby(self.outcomes, key=lambda outcome: outcome.step):
            lines.append(step)
            for x in outcomes:
                verdict = "applied" if x.applied else "not applied"
                lines.append(f"  {verdict}{f' to {x.op}' * bool(x.op)}: {x.detail}")
        return "\n".join(lines)
