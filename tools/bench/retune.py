"""tools/retune: make the shipped entries for one driver, or measure how near a search comes."""

from __future__ import annotations

import fnmatch
import tempfile
from pathlib import Path

import click

import iree_spv
from iree_spv.choose.entries import format_file, read_file
from iree_spv.cli import common
from iree_spv.tuning import tables
from tools import drivers
from tools.bench import layers, report

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEAR = 1.15
MAX_COMPILE = 1.0  # Shipped entries apply unasked, so they must not delay the first result.


@common.command("retune")
@report.driver_option
@click.option("--layers", "files", type=FILE, multiple=True, help="Like tools/layers.json.")
@click.option("--only", default="*", metavar="NAMES", help="Layers by name; * and commas work.")
@click.option("--model", "models", type=FILE, multiple=True, help="Tune it instead of layers.")
@click.option("--budget", default=60.0, help="Seconds per layer or model, and per Winograd mode.")
@click.option("--winograd", multiple=True, default=["annotated", "auto"], help="The modes to tune.")
@click.option("--fresh", is_flag=True, help="Drop the driver's entries and journal first.")
@click.option("--from-default", is_flag=True, help="Write nothing: measure the search instead.")
def main(
    driver: str | None,
    files: tuple[Path, ...],
    only: str,
    models: tuple[Path, ...],
    budget: float,
    winograd: tuple[str, ...],
    fresh: bool,
    from_default: bool,
) -> None:
    """Improve launch_configs/tuned/TARGET.json. Each run goes on from the one before."""
    if not (files or models or from_default):
        raise click.UsageError("give --layers or --model: none of the benchmark's entries may ship")
    report.choose_device(driver)
    device = iree_spv.open_device()
    chosen = [
        layer
        for path in files or [layers.MAIN]
        for layer in layers.load(path)
        if any(fnmatch.fnmatch(layer.name, pattern) for pattern in only.split(","))
    ]
    if not chosen:
        raise click.UsageError(f"no layer matches {only!r}")
    if from_default:
        measure_search(chosen, device, budget)
        return
    shipped = drivers.ROOT / "launch_configs" / "tuned" / f"{device.target.name}.json"
    work = drivers.ROOT / ".deps" / "tuning" / shipped.name  # The journal is not for shipping.
    for path in (shipped, work):
        path.parent.mkdir(parents=True, exist_ok=True)
    if fresh:
        work.with_name(f"{work.name}.trials").unlink(missing_ok=True)
    work.write_text(
        format_file(read_file(shipped).entries if shipped.exists() and not fresh else [])
    )
    jobs: list[tuple[str, str | Path, str]] = [(m.name, m, w) for m in models for w in winograd]
    for layer in [] if models else chosen:
        qualifies = layer.kernel == (3, 3) and layer.stride == layer.dilation == layer.groups == 1
        jobs += [(layer.name, layer.mlir(), mode) for mode in winograd[: None if qualifies else 1]]
    for name, source, mode in jobs:
        try:
            result = iree_spv.tune(
                source,
                output=work,
                budget=budget,
                device=device,
                winograd=mode,
                tuned=False,
                max_compile=MAX_COMPILE,
            )
        finally:
            common.write_files({shipped: work.read_bytes()})
        gain = result.before / result.after if result.after else 1
        click.echo(f"\n{name}, winograd={mode}: {result.installed} installed, {gain:.2f}x")
        common.print_table(*tables.dispatch_table(result))
        if result.convolutions:
            common.print_table(*tables.winograd_table(result))


def measure_search(chosen: list[layers.Layer], device: iree_spv.Device, budget: float) -> None:
    """Search from the default schedule; the tuner times its find in turns with the best known."""
    near = 0
    for layer in chosen:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "configs.json")
            result = iree_spv.tune(
                layer.mlir(), output=output, budget=budget, device=device, from_default=True
            )
        found = sum((d.best or float("inf")) * d.launches_before for d in result.dispatches)
        ratio = found / result.before if result.before else float("inf")
        near += ratio <= NEAR
        known = f"{tables.milliseconds(result.before)} ms ({result.dispatches[0].source})"
        click.echo(f"{layer.name:24} {ratio:5.2f} times the best known, {known}")
    click.echo(f"{near} of {len(chosen)} are within {NEAR - 1:.0%} after {budget:g} s")


if __name__ == "__main__":
    main()
