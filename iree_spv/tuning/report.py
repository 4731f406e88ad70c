"""A result as one HTML page that needs no other file and no script. All text in it is escaped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from iree_spv.tuning import tables
from iree_spv.tuning.results import DispatchResult, TuningResult
from iree_spv.tuning.tables import milliseconds

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 16, 22, 36  # Margins around a plot, in pixels.
_LEGEND = (
    '<p class="legend"><span class="timed">●</span> candidate <span class="installed">●</span> '
    'installed <span class="failed">✕</span> dropped untimed '
    '<span class="installed">━</span> fastest so far <span>┅</span> before tuning. '
    "Point at a candidate to see its schedule.</p>"
)


def html_report(result: TuningResult) -> str:
    searched = [dispatch for dispatch in result.dispatches if dispatch.trials]
    searched.sort(key=lambda d: (not d.launches_after, -(d.before or 0) * d.launches_after))
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    whole = [(0.0, result.before), *result.history]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Tuning {escape(result.function)}</title><style>{style}</style>",
        f"<h1>Tuning {escape(result.function)}</h1>",
        f"<p>On {escape(result.device)}, into <code>{escape(result.output)}</code>.</p>",
        *(f"<p>{escape(line)}</p>" for line in tables.conclusion(result)),
        "<h2>Best time against tuning time</h2>",
        _plot(whole, [], result.seconds, 960) if result.before else "<p>Nothing was measured.</p>",
        "<h2>Dispatches</h2>",
        _table(tables.dispatch_table(result)),
        "<h2>Winograd</h2>" + _table(tables.winograd_table(result)) if result.convolutions else "",
        f"<h2>Every candidate</h2>{_LEGEND}" if searched else "",
        '<div class="cards">',
        *(_card(it, result.seconds, 440 if searched[1:] else 928) for it in searched),
        "</div></html>\n",
    ]
    return "\n".join(parts)


def _table(table: tables.Table) -> str:
    header, rows = table

    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = [' class="number"' * heading.startswith(">") for heading in header]
        pairs = zip(kinds, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{k}>{escape(text)}</{tag}>" for k, text in pairs) + "</tr>"

    lines = [line("th", [name.lstrip(">") for name in header]), *(line("td", row) for row in rows)]
    return '<div class="scroll"><table>' + "\n".join(lines) + "</table></div>"


def _card(dispatch: DispatchResult, end: float, width: int) -> str:
    before = dispatch.before or 0
    steps, marks, rows = [(0.0, before)], [], []
    for trial in sorted(dispatch.trials, key=lambda trial: trial.ratio or math.inf):
        time = trial.ratio and trial.ratio * before
        verdict = f"{trial.verdict} {trial.detail}".strip()
        label = f"{milliseconds(time)} ms, {verdict}\n{trial.schedule}"
        kind = "installed" if trial.verdict == "installed" else "timed"
        marks.append((trial.at, time, kind if time else "failed", label))
        rows.append([milliseconds(time), f"{trial.at:.1f}", verdict, trial.schedule])
        steps += [(trial.at, time)] if time and trial.verdict in ("won", "installed") else []
    listed = _table(([">ms", ">at s", "verdict", "schedule"], rows))
    return (
        f"<section><h3>{escape(dispatch.name)} <small>{escape(dispatch.op)}</small></h3>"
        f"<p>{milliseconds(before)} → {milliseconds(dispatch.after)} ms, "
        f"{tables.outcome(dispatch)}<br><small>{dispatch.signature}</small></p>"
        f"{_plot(sorted(steps), marks[::-1], end, width)}<code>{escape(dispatch.schedule)}</code>"
        f"<details><summary>{len(rows)} candidates</summary>{listed}</details></section>"
    )


def _plot(
    steps: Sequence[tuple[float, float]],
    marks: Sequence[tuple[float, float | None, str, str]],
    end: float,
    width: int,
) -> str:
    """Device time against tuning time. Marks range widely, so with them it is logarithmic."""
    times = [time for _, time in steps] + [time for _, time, *_ in marks if time]
    low, high = (min(times) / 1.2, max(times) * 1.2) if marks else (0, max(times) * 1.1)
    right, floor = width - _RIGHT, 240 - _BOTTOM

    def x(at: float) -> str:
        return f"{_LEFT + at / end * (right - _LEFT):.1f}"

    def y(time: float) -> str:
        share = math.log(time / low) / math.log(high / low) if marks else time / high
        return f"{floor - share * (floor - _TOP):.1f}"

    parts = [f'<text x="{_LEFT - 8}" y="12" class="end">ms</text>']
    for tick in (np.geomspace if marks else np.linspace)(low, high, 5):
        label = f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" class="end">{tick * 1e3:.3g}</text>'
        parts += [f'<path class="grid" d="M{_LEFT} {y(tick)}H{right}"/>', label]
    for at in np.linspace(0, end, 5):
        parts.append(f'<text x="{x(at)}" y="{floor + 16}">{at:.3g}</text>')
    parts.append(f'<text x="{x(end / 2)}" y="{floor + 32}">seconds of tuning</text>')
    stairs = "".join(f"H{x(at)}V{y(time)}" for at, time in steps)
    parts.append(f'<path class="before" d="M{_LEFT} {y(steps[0][1])}H{right}"/>')
    parts.append(f'<path class="best" d="M{_LEFT} {y(steps[0][1])}{stairs}H{right}"/>')
    for at, time, kind, label in marks:
        tag, title = "circle" if time else "text", f"<title>{escape(label)}</title>"
        place = f'cx="{x(at)}" cy="{y(time)}" r="4">' if time else f'x="{x(at)}" y="{_TOP}">✕'
        parts.append(f'<{tag} class="{kind}" {place}{title}</{tag}>')
    return f'<svg role="img" viewBox="0 0 {width} 240">{"".join(parts)}</svg>'
