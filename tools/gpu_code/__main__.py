"""The command: starts itself again under a chip's driver, and prints a row per kernel."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from iree_spv import api, open_device
from iree_spv.cli import common
from iree_spv.target import load_target
from tools import drivers
from tools.bench import layers
from tools.gpu_code import figures, machine_code


def _parse_bounds(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> list[tuple[str, str, float]]:
    bounds = []
    for text in texts:
        found = re.fullmatch(r"(\w+)([<>]=)(\d*\.?\d+)", text)
        if not found or found[1] not in figures.FIGURES:
            raise click.BadParameter(f"{text!r} is not FIGURE<=NUMBER or FIGURE>=NUMBER")
        bounds.append((found[1], found[2], float(found[3])))
    return bounds


@common.command("gpu-code")
@click.argument("chip", type=click.Choice([*drivers.CHIPS, "device"]), metavar="CHIP")
@click.argument("bounds", nargs=-1, callback=_parse_bounds)
@click.option("--model", metavar="FILE|NAME", help="A source or a benchmark network, not layers.")
@common.source_options
@click.option(
    "--layer", "only", multiple=True, metavar="TEXT", help="Only names with this in them."
)
@click.option("--batch", default=1, help="Of the layers or the benchmark network.")
@click.option("--ranged", is_flag=True, help="The layers take any size up to twice their sides.")
@click.option("--target", metavar="NAME", help="A profile or its file, or `live` for the driver's.")
@common.compiler_options
@click.option("--dump", type=click.Path(path_type=Path), metavar="DIR", help="Write the code here.")
def main(
    chip: str,
    bounds: list[tuple[str, str, float]],
    model: str | None,
    only: tuple[str, ...],
    batch: int,
    ranged: bool,
    target: str | None,
    dump: Path | None,
    **choices: Any,
) -> None:
    """Count what a GPU driver's compiler makes of the benchmark layers, or of a model.

    CHIP needs no GPU: turing, ampere, polaris10, vangogh, navi21, navi31, gfx1201, adreno630,
    adreno660, adreno740 or m1. `device` is this machine's best GPU. The last row has the medians
    over the dense layers, and the worst registers, occupancy and spills of all. BOUNDS such as
    'per_product<=1.2' are held against it.
    """
    if chip != "device":
        _enter(drivers.CHIPS[chip])
        target = target or drivers.CHIPS[chip].target
    reading = {
        name: choices.pop(name) for name in inspect.signature(api.read).parameters & choices.keys()
    }
    device, options = open_device(), api.make_options(**choices)
    chosen = device.target if target in (None, "live") else load_target(str(target))

    def wanted(name: str) -> bool:
        return not only or any(text in name for text in only)

    if model and ranged:
        raise click.UsageError("--ranged is for the layers: give a model its ranges with --shape")
    if model:
        every = figures.model_subjects(_source(model, batch), chosen, options, **reading)
        subjects = [subject for subject in every if wanted(subject.name)]
    else:
        batched = [dataclasses.replace(it, batch=batch) for it in layers.load() if wanted(it.name)]
        subjects = [figures.layer_subject(layer, chosen, options, ranged) for layer in batched]
    if not subjects:
        raise click.UsageError(f"no kernel's name has {' or '.join(only)} in it")
    rows = [figures.count(subject, device) for subject in subjects]
    if dump:
        _dump(rows, dump)
    total = figures.summary(rows)
    table = [[it.subject.name, *_cells(it.figures), str(it.subject.launch.schedule)] for it in rows]
    header = ["kernel", *(f">{name}" for name in figures.FIGURES), "schedule"]
    common.print_table(header, [*table, [f"{chip}, {chosen.name}", *_cells(total), ""]])
    missed = [
        f"{name}{relation}{bound:g}"
        for name, relation, bound in bounds
        if name not in total or (total[name] > bound if relation == "<=" else total[name] < bound)
    ]
    if missed:
        raise click.ClickException(f"not met: {' '.join(missed)}")


def _enter(chip: drivers.Chip) -> None:
    """Replaces this process by one under the chip's driver, unless it is that one."""
    if not drivers.GPU_DRIVERS.is_dir():
        raise click.ClickException("Mesa's GPU drivers are missing; tools/gpu-code unpacks them")
    command, environment = chip.python()
    if environment != os.environ:
        os.execve(command[0], [*command, "-m", "tools.gpu_code", *sys.argv[1:]], environment)


def _source(model: str, batch: int) -> Any:
    if Path(model).suffix:
        return model
    from tools.bench.networks import NETWORKS

    if model not in NETWORKS:
        raise click.UsageError(f"--model takes a file or one of {', '.join(NETWORKS)}")
    return NETWORKS[model].build(NETWORKS[model].gpu_size, batch)


def _cells(found: Mapping[str, float]) -> list[str]:
    values = map(found.get, figures.FIGURES)
    return ["-" if it is None else f"{it:.3g}" if it < 1000 else f"{it:.0f}" for it in values]


def _dump(rows: Sequence[figures.Row], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for row in rows:
        stem = row.subject.name.split()[0]
        (folder / f"{stem}.spvasm").write_text(row.listings["spvasm"])
        for name in row.listings.keys() & machine_code.READERS.keys():
            (folder / f"{stem}.s").write_text(row.listings[name])


if __name__ == "__main__":
    main()
