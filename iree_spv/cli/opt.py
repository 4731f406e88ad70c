"""spv-opt: apply strategy steps to a program and print what they made of it."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from iree_spv import api, compiler, frontend, rewrites
from iree_spv.choose.tuned import Tuned
from iree_spv.cli import common
from iree_spv.errors import Error, InputError
from iree_spv.frontend.mlir import Text, load_text, print_mlir
from iree_spv.frontend.mlir.editing import Editor, final_ops
from iree_spv.frontend.mlir.program import parse_for_editing
from iree_spv.frontend.mlir.stand_ins import OPEN
from iree_spv.ir.classify import classify_loops
from iree_spv.ir.graph import Graph, StructuredOp
from iree_spv.rewrites.generic import with_free_order
from iree_spv.schedule.nest import distribute, fold
from iree_spv.strategy.builder import LEVELS, CodegenStrategy, PerLoop
from iree_spv.strategy.run import StrategyRun
from iree_spv.target import Target, load_target

_GRAPH_STEPS = ("decompose", "generalize", "interchange")
_NAME, _NUMBER = r"[A-Za-z_][A-Za-z0-9_]*", r"[0-9]{1,18}"


def _items(text: str, pattern: str) -> list[str]:
    """The parts of a list with commas, if each fits the pattern."""
    parts = [part.strip() for part in text.split(",")]
    return parts if all(re.fullmatch(pattern, part) for part in parts) else []


def _pairs(parts: list[str]) -> dict[str, str]:
    pairs = dict(part.split("=") for part in parts)
    if len(pairs) < len(parts):
        raise click.BadParameter("a loop is named twice")
    return pairs


def _numbers(context: click.Context, option: click.Parameter, text: str | None) -> PerLoop:
    if text is None:
        return ()
    if numbers := _items(text, _NUMBER):
        return [int(number) for number in numbers]
    if option.metavar == "SIZES" and (parts := _items(text, f"{_NAME}={_NUMBER}")):
        return {name: int(number) for name, number in _pairs(parts).items()}
    example = "oh=4,ow=4 or 0,4,4" if option.metavar == "SIZES" else "1,0"
    raise click.BadParameter(f"{text!r} is not like {example}")


def _groups(context: click.Context, option: click.Parameter, text: str | None) -> object:
    parts = [] if text is None else _items(text, rf"{_NAME}={_NAME}(\*{_NAME})*")
    if text is not None and (not parts or {"anchor", "filter"} & _pairs(parts).keys()):
        raise click.BadParameter(f"{text!r} is not like m=n*oh*ow,k=kh*kw*ic")
    return {name: loops.split("*") for name, loops in _pairs(parts).items()}


def _list(*names: str, help: str, metavar: str = "SIZES") -> common.Decorator:
    return click.option(*names, callback=_numbers, metavar=metavar, help=help)


def _flag(*names: str, help: str) -> common.Decorator:
    return click.option(*names, is_flag=True, help=help)


@common.command("spv-opt")
@click.argument("file", type=click.Path(readable=False, allow_dash=True))
@click.option("-o", "--output", metavar="FILE", default="-", help="Write here, not to stdout.")
@common.source_options
@click.option("--target", default="vulkan-baseline", metavar="NAME", help="A profile or its file.")
@click.option("--anchor-op", metavar="NAME", help="Apply the steps to these ops alone.")
@click.option("--winograd", metavar="MODE", help="annotated, off, all, auto, or a shape filter.")
@click.option("--fuse-loops", callback=_groups, metavar="m=oh*ow", help="See loops as one.")
@_list("--tile-sizes", "workgroup", help="A workgroup's tile: oh=4,ow=4, or by position 0,4,4.")
@_list("--workgroup-counts", help="So many workgroups take a loop's tiles in turn.")
@_list("--reduction-tile-sizes", "reduction", help="One step of the reduction loops.")
@_list("--subgroup-tile-sizes", "subgroup", help="A subgroup's tile.")
@_list("--subgroup-counts", help="So many subgroups take a loop's tiles in turn.")
@_list("--invocation-tile-sizes", "invocation", help="An invocation's tile.")
@_list("--invocation-counts", help="So many invocations take a loop's tiles in turn.")
@_list("--register-tile-sizes", "register", help="The part that is unrolled.")
@_list("--fragment-tile-sizes", "fragment", help="The cooperative matrices.")
@_flag("--fuse", help="Recompute elementwise producers inside the tiles.")
@_flag("--vectorize", help="Use vectors along the result's innermost loop.")
@_list("--vector-sizes", help="Use vectors along these loops: oc=4.")
@_flag("--promote", help="Stage the inputs in shared memory.")
@_list("--promote-operands", metavar="0,1", help="Stage just these inputs.")
@_flag("--halo", help="Stage the box that a tile touches.")
@_flag("--prefetch", help="Stage the next tile while this one is used.")
@_flag("--broadcast", help="Share loads among the lanes of a subgroup.")
@_flag("--pad", help="Pad constants to whole tiles and pack them.")
@_flag("--peel", help="Split interior tiles from those at the border.")
@_flag("--decompose", help="Drop the unit axes of convolutions and poolings, or of their tiles.")
@_flag("--generalize", help="Turn named ops into linalg.generic.")
@_list("--iterator-interchange", metavar="1,0,2", help="Reorder the loops.")
@_flag("--classify-loops", help="Print the part that each loop plays in a convolution.")
@click.option(
    "--print",
    "form",
    type=click.Choice(["mlir", "nest", "kernel"]),
    help="By default MLIR, or the loop nests if a step needs a schedule.",
)
@_flag("--explain", help="Tell on stderr what each step did to each op, or why it did nothing.")
@_flag("--split-input-file", help="Take each part between `// -----` lines as a file of its own.")
def main(file: str, output: str, **flags: Any) -> None:
    """Apply strategy steps to FILE (.mlir, .onnx, or - for MLIR on stdin) and print the IR.

    Loops are named and counted as FILE has them. No device is needed.
    """
    strategy, form = _strategy(flags), flags["form"]
    if _needs_schedule(strategy) and (form == "mlir" or flags["classify_loops"]):
        raise click.UsageError("MLIR and --classify-loops cannot show tiles; use --print=nest")
    if form and flags["classify_loops"]:
        raise click.UsageError("give --classify-loops or --print, not both")
    if flags["explain"]:
        strategy = strategy.report_to(lambda report: common.say(str(report)))
    source = sys.stdin.buffer.read().decode(errors="replace") + "\n" if file == "-" else Path(file)
    failures = 0
    if not flags["split_input_file"]:
        text = _transformed(
            load_text(source) if frontend.is_mlir(source) else source, strategy, flags
        )
    elif not frontend.is_mlir(source):
        raise click.UsageError("--split-input-file is for MLIR text")
    else:
        parts = []
        for chunk in load_text(source).chunks():
            try:
                part = "" if chunk.is_blank else _transformed(chunk, strategy, flags)
            except Error as error:  # As in mlir-opt, the other parts still run.
                common.say(f"error: {error}")
                part, failures = "", failures + 1
            parts.append(part.strip("\n") + "\n")
        text = "// -----\n".join(parts)
    if output == "-":
        click.echo(text, nl=False)
    elif not failures:
        common.write_files({Path(output): text.encode()})
    raise click.exceptions.Exit(1 if failures else 0)


def _needs_schedule(strategy: CodegenStrategy) -> bool:
    return any(step.method not in _GRAPH_STEPS for step in strategy.steps)


def _transformed(source: frontend.Source, strategy: CodegenStrategy, flags: dict[str, Any]) -> str:
    is_scheduled = _needs_schedule(strategy) or flags["form"] in ("nest", "kernel")
    run, mode = StrategyRun(strategy), flags["winograd"]
    target = load_target(flags["target"])
    if editor := None if is_scheduled else _editor(source, strategy, flags):
        graph = run.rewrite(with_free_order(editor.graph))
        text = _classified(final_ops(graph)) if flags["classify_loops"] else editor.edited(graph)
    else:
        model = api.read(source, *(flags[name] for name in common.SOURCE_CHOICES))
        graph = api.graph_of(model)
        if is_scheduled:
            options = compiler.Options(strategy=run, winograd="annotated" if mode is None else mode)
            text = _scheduled(compiler.plan(graph, target, options), run, flags["form"] == "kernel")
        elif model.has_ranges and not flags["classify_loops"]:
            raise InputError("MLIR is printed for one size: give --shape no range")
        else:
            graph = graph if mode is None else _winograd(graph, mode, target)
            graph = run.rewrite(with_free_order(graph))
            text = _classified(graph.ops) if flags["classify_loops"] else print_mlir(graph)
    run.finish()
    return text


def _editor(
    source: frontend.Source, strategy: CodegenStrategy, flags: dict[str, Any]
) -> Editor | None:
    """For steps on a file that no graph can stand for, unless a flag asks for a graph."""
    needs_graph = any(flags[name] for name in (*common.SOURCE_CHOICES[1:], "winograd"))
    if (
        needs_graph
        or not isinstance(source, Text)
        or not (strategy.steps or flags["classify_loops"])
    ):
        return None
    program = parse_for_editing(source.data, source.name, flags["function"])
    return Editor(program, source.data) if program else None


def _strategy(flags: dict[str, Any]) -> CodegenStrategy:
    """Steps that name loops come before those that change them."""
    anchor, groups, order = flags["anchor_op"], flags["fuse_loops"], flags["iterator_interchange"]
    strategy = CodegenStrategy().fuse_loops_if(groups, anchor=anchor, **groups)
    tile = CodegenStrategy.tile_and_fuse if flags["fuse"] else CodegenStrategy.tile
    for level in LEVELS:
        counts = flags.get(f"{level}_counts", ())
        if flags[level] or counts:
            strategy = tile(strategy, level, flags[level], counts=counts, anchor=anchor)
    if flags["fuse"] and not any(step.method == "tile_and_fuse" for step in strategy.steps):
        raise click.UsageError("--fuse needs tile sizes")
    widths, operands = flags["vector_sizes"], flags["promote_operands"] or None
    staging = {name: flags[name] for name in ("halo", "prefetch")}
    promotes = flags["promote"] or operands or any(staging.values())
    strategy = (
        strategy.vectorize_if(flags["vectorize"] or widths, widths, anchor=anchor)
        .promote_if(promotes, operands, **staging, anchor=anchor)
        .broadcast_if(flags["broadcast"], anchor=anchor)
        .pad_if(flags["pad"], anchor=anchor)
        .peel_if(flags["peel"], anchor)
        .decompose_if(flags["decompose"], anchor)
        .generalize_if(flags["generalize"], anchor)
        .interchange_if(order, order, anchor)
    )
    if anchor is not None and not strategy.steps:
        raise click.UsageError("--anchor-op needs a step to anchor, such as --generalize")
    return strategy


def _winograd(graph: Graph, mode: str, target: Target) -> Graph:
    marked = rewrites.mark_amplified(graph)
    selected = rewrites.select_winograd(marked, mode, Tuned(None, target).winograd_tile)
    return rewrites.apply_winograd(selected)


def _classified(ops: Sequence[StructuredOp]) -> str:
    lines = []
    for op in ops:
        loops = ", ".join(f"{x.name}={'?' if x.extent == OPEN else x.extent}" for x in op.loops)
        parts = classify_loops(op)
        lines += [f"{op} over ({loops})", f"  {'no convolution: ' * isinstance(parts, str)}{parts}"]
    return "".join(common.printable(line) + "\n" for line in lines)


def _scheduled(plan: compiler.Plan, run: StrategyRun, as_kernels: bool) -> str:
    from iree_spv.kernel.printer import format_kernel

    blocks = []
    for step in plan.launches:
        if as_kernels:
            blocks.append(format_kernel(step.kernel).rstrip("\n"))
            continue
        lines = [
            common.printable(f"dispatch {step.dispatch.name}: {step.dispatch.title}"),
            f"schedule ({step.source}): {step.schedule}",
            *str(fold(distribute(step.dispatch, step.schedule, plan.target))).split("\n"),
        ]
        if tile := run.tile_ops.get(step.chosen_for):
            lines.append(" " * (len(lines[-1]) - len(lines[-1].lstrip())) + tile)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    main()
