"""A result as tables of text, for the terminal and the report. `>` marks a numeric column."""

from __future__ import annotations

from typing import TypeAlias

from iree_spv.tuning.results import DispatchResult, TuningResult

Table: TypeAlias = tuple[list[str], list[list[str]]]


def milliseconds(seconds: float | None) -> str:
    if not seconds:
        return "-"
    return f"{seconds * 1e3:#.3g}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def speedup(before: float | None, after: float | None) -> str:
    return f"{before / after:.2f}x" if before and after else "-"


def outcome(dispatch: DispatchResult) -> str:
    if dispatch.before is None:
        return "failed" if dispatch.note else "not reached"
    if not dispatch.launches_after:
        return "replaced" if dispatch.launches_before else "variant lost"
    return "tuned" if dispatch.after != dispatch.before else f"kept ({dispatch.source})"


def dispatch_table(result: TuningResult) -> Table:
    rows = []
    for d in result.dispatches:
        if d.launches_before or d.launches_after:
            before = d.before if d.launches_before else None
            after = d.after if d.launches_after else None
            launches = d.launches_after or d.launches_before
            times = [milliseconds(before), milliseconds(after), speedup(before, after)]
            rows.append([d.name, d.op, str(launches), *times, str(len(d.trials)), outcome(d)])
    before, after = result.before, result.after
    times = [milliseconds(before), milliseconds(after), speedup(before, after)]
    trials = sum(len(dispatch.trials) for dispatch in result.dispatches)
    is_partial = any(row[-1] in ("failed", "not reached") for row in rows)
    rows.append(["total", "", "", *times, str(trials), "of those measured" * is_partial])
    return ["layer", "op", ">launches", ">before ms", ">after ms", ">gain", ">tried", ""], rows


def winograd_table(result: TuningResult) -> Table:
    rows = []
    for c in result.convolutions:
        for variant, error in c.errors.items():
            state = "chosen" if variant == c.after else "before" * (variant == c.before)
            time = milliseconds(c.seconds.get(variant))
            rows.append([c.name, variant, time, f"{error:.1e}" if error else "0", state])
    return ["convolution", "variant", ">ms", ">added error", ""], rows
