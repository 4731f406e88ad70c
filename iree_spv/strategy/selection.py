"""Run a strategy's steps over the graph, in order.

Decompose, generalize and interchange rewrite the ops that they select. Every other step needs a
dispatch, so it leaves a `Request` on the op, with the loops that its names stood for at that time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from iree_spv import rewrites
from iree_spv.errors import ConfigError
from iree_spv.flow.fuse import FUSE_PRODUCERS
from iree_spv.ir.classify import ConvolutionLoops, classify_loops
from iree_spv.ir.graph import STRATEGY, Graph, Loop, Result, StructuredOp, Tensor
from iree_spv.ir.model import SOURCE_NAMES
from iree_spv.strategy import steps
from iree_spv.strategy.steps import Key, Loops, OpView, Step

_WINOGRAD = "winograd.multiply"


@dataclass(frozen=True)
class Request:
    step: Step
    op: StructuredOp  # As the step saw it.
    loops: Mapping[Key, Loops]


@dataclass(frozen=True)
class History:
    """What the steps so far have done to an op, and have asked of its dispatch."""

    source: StructuredOp  # Stands for the op in the report.
    names: tuple[str, ...]  # All that it has had.
    loops: tuple[Loop, ...]
    fused: Mapping[str, Loops] = field(default_factory=dict)
    requests: tuple[Request, ...] = ()


Note = Callable[[Step, StructuredOp | None, bool, str], None]


def history(op: StructuredOp) -> History:
    return op.attributes.get(STRATEGY) or History(
        op, (op.name, *op.attributes.get(SOURCE_NAMES, ())), op.loops
    )


def in_running_order(given: Sequence[Step]) -> list[Step]:
    """Each decomposition moves ahead of the first generalization, which would hide names."""
    kinds = [type(step.action) for step in given]
    first = kinds.index(steps.Generalize) if steps.Generalize in kinds else len(given)
    later = sorted(given[first:], key=lambda step: not isinstance(step.action, steps.Decompose))
    return [*given[:first], *later]


def run_step(graph: Graph, step: Step, note: Note) -> Graph:
    selected: list[StructuredOp] = []

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        if not _selects(step, op):
            if op.name == _WINOGRAD and "conv_2d" in (step.anchor or ""):
                note(step, op, False, "Winograd replaced this convolution; anchor its parts")
            return None
        op = _with_history(op, history(op))
        selected.append(op)
        visible = _visible_loops(op)
        if missing := [key for key in step.action.keys if key not in visible]:
            note(step, op, False, f"it has no loop {missing[0]}")
            return None
        note(step, op, False, "it needs no kernel")  # Stands if no dispatch takes the op.
        loops = {key: visible[key] for key in step.action.keys}
        return _apply(Request(step, op, loops), note)

    rewritten = graph.rewrite(rule)
    if not selected:
        names = (
            ", ".join(sorted({name for op in graph.ops for name in history(op).names})) or "none"
        )
        note(step, None, False, f"it selects no op; the ops are {names}")
    known = dict.fromkeys(key for op in selected for key in _visible_loops(op))
    unknown = [key for key in step.action.keys if key not in known]
    # Beside Winograd's ops the name may be that of a loop which they replaced: a warning will do.
    if unknown and selected and not any(op.name == _WINOGRAD for op in selected):
        op = max(selected, key=lambda op: len(op.loops))
        own = ", ".join(key for key in _visible_loops(op) if isinstance(key, str))
        raise ConfigError(
            f"{step}: no op that it selects has a loop {unknown[0]!r}; the loops of {op} are {own}"
        )
    return rewritten


def _selects(step: Step, op: StructuredOp) -> bool:
    names = history(op).names
    if step.anchor and step.anchor not in names and f"linalg.{step.anchor}" not in names:
        return False
    return step.filter is None or bool(step.filter(_view(op)))


def _view(op: StructuredOp) -> OpView:
    return OpView(
        op.name,
        history(op).source.name,
        op.label,
        MappingProxyType({loop.name: loop.extent for loop in op.loops}),
        tuple(loop.name for loop in op.loops if loop.is_reduction),
        tuple(access.tensor.shape for access in op.inputs),
        tuple(access.tensor.shape for access in op.outputs),
    )


def _visible_loops(op: StructuredOp) -> dict[Key, Loops]:
    """What a step can name: by position each of the op's loops, by name the fused for its parts."""
    fused = history(op).fused
    hidden = {name for loops in fused.values() for name in loops}
    visible: dict[Key, Loops] = {x.name: (x.name,) for x in op.loops if x.name not in hidden}
    visible.update(fused.items())
    return visible | {k: (loop.name,) for k, loop in enumerate(op.loops)}


def _apply(request: Request, note: Note) -> Sequence[Tensor] | None:
    step, op, old = request.step, request.op, history(request.op)
    asked = replace(old, requests=(*old.requests, request))
    match step.action:
        case steps.Decompose():
            found = rewrites.decompose_op(op)
            if isinstance(found, str):  # Its tile may yet decompose.
                note(step, op, False, found)
                return _with_history(op, asked).results
        case steps.Generalize():
            found = rewrites.generalize_op(op)
        case steps.Interchange(order) if order == tuple(range(len(op.loops))):
            found = "its loops are in that order already"
        case steps.Interchange(order):
            found = rewrites.interchange_op(op, order)
        case steps.FuseLoops(groups):
            return _with_history(op, replace(asked, fused=_fused(request, groups))).results
        case action:
            marks = {FUSE_PRODUCERS: True} if isinstance(action, steps.TileAndFuse) else {}
            return _with_history(replace(op, attributes={**op.attributes, **marks}), asked).results
    if isinstance(found, str):
        note(step, op, False, found)
        return None
    made = last = _maker(found[0])
    if isinstance(step.action, steps.Decompose):  # It ends with a reshape to the old rank.
        made = _maker(last.inputs[0].tensor)
        old = _renamed(old, _surviving_loops(op, made))
    note(step, op, True, f"it is {made.name} over ({', '.join(x.name for x in made.loops)})")
    new = _with_history(made, replace(old, names=(*old.names, made.name), loops=made.loops))
    return (new if made is last else last.with_tensors({made.result: new.result})).results


def _maker(tensor: Tensor) -> StructuredOp:
    assert isinstance(tensor, Result)
    return tensor.op


def _with_history(op: StructuredOp, new: History) -> StructuredOp:
    return replace(op, attributes={**op.attributes, STRATEGY: new})


def _fused(request: Request, groups: Sequence[tuple[str, Loops]]) -> dict[str, Loops]:
    op, members = request.op, request.step.action.keys
    fused = {name: loops for name, loops in history(op).fused.items() if name not in members}
    for name, parts in groups:
        if name in _visible_loops(op) and name not in members:
            raise ConfigError(f"{request.step}: {op} has a loop {name} already; pick another name")
        fused[name] = tuple(loop for part in parts for loop in request.loops[part])
    return fused


def _surviving_loops(op: StructuredOp, made: StructuredOp) -> dict[str, str]:
    """The new name of each loop that decomposition kept: a 1-D op calls its only axis w."""
    before, after = classify_loops(op), classify_loops(made)
    assert isinstance(before, ConvolutionLoops) and isinstance(after, ConvolutionLoops)
    extents = {loop.name: loop.extent for loop in op.loops}
    windows = list(zip(before.output_image, before.filter, strict=True))
    units = [pair for pair in windows if extents[pair[0]] == extents[pair[1]] == 1]
    dropped = units[: len(windows) - len(after.output_image)]
    names = {name: name for name in extents if name not in before.output_image + before.filter}
    kept = [pair for pair in windows if pair not in dropped]
    for pair, new in zip(kept, zip(after.output_image, after.filter, strict=True), strict=True):
        names.update(zip(pair, new, strict=True))
    return names


def _renamed(old: History, names: Mapping[str, str]) -> History:
    def rename(loops: Loops) -> Loops:
        return tuple(names[name] for name in loops if name in names)

    requests = [replace(r, loops={k: rename(x) for k, x in r.loops.items()}) for r in old.requests]
    fused = {name: rename(loops) for name, loops in old.fused.items()}
    return replace(old, fused=fused, requests=tuple(requests))
