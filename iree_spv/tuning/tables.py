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
        return "failed" if dispatch.note else "not timed"
    if not dispatch.launches_after:
        return "replaced" if dispatch.launches_before else "variant lost"
    verdicts = {trial.verdict for trial in dispatch.trials}
    if dispatch.after != dispatch.before or "won" in verdicts:
        return "tuned" if "installed" in verdicts else "not confirmed"
    if dispatch.note or not verdicts:
        return "failed" if dispatch.note else "not tried"
    return f"kept ({dispatch.source})"


def conclusion(result: TuningResult) -> list[str]:
    """The gain with its spread, its cost, and where the entries are; or why there are none."""
    lines, (low, high) = list(result.notes), result.spread
    if result.turns:
        times = f"{milliseconds(result.before)} -> {milliseconds(result.after)} ms"
        early, late = result.first_result
        lines += [
            f"the whole program: {times}, {speedup(result.before, result.after)} "
            f"({low:.2f}x to {high:.2f}x over {result.turns} turns)",
            f"the first result, with no cache: about {early:.1f} -> {late:.1f} s",
        ]
    count = f"{result.installed} {'entry is' if result.installed == 1 else 'entries are'}"
    written = f"{count} in {result.output}" if result.installed else "nothing was installed"
    return [*lines, f"{result.seconds:.0f} s on {result.device}; {written}"]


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
    rows.append(["total", "", "", *times, str(trials), ""])
    return ["layer", "op", ">launches", ">before ms", ">after ms", ">gain", ">tried", ""], rows


def winograd_table(result: TuningResult) -> Table:
    rows = []
    for c in result.convolutions:
        for variant, error in c.errors.items():
            state = "chosen" if variant == c.after else "before" * (variant == c.before)
            time = milliseconds(c.seconds.get(variant))
            rows.append([c.name, variant, time, f"{error:.1e}" if error else "0", state])
    return ["convolution", "variant", ">ms", ">added error", ""], rows
