"""spv-compile: from a source file to a bundle."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import iree_spv
from iree_spv import api
from iree_spv.api import arguments
from iree_spv.api.program import DeviceChoice
from iree_spv.bundle import patches
from iree_spv.bundle.c_package import check_name
from iree_spv.bundle.model import Patching
from iree_spv.bundle.patches import spell
from iree_spv.cli import common
from iree_spv.errors import CompileWarning
from iree_spv.ir.model import Parameter


@common.command("spv-compile")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--output", metavar="DIR", help="The bundle's directory.")
@common.target_option
@common.device_option
@common.remote_option
@common.source_options
@common.compiler_options
@common.patch_option
@common.cache_option
@click.option("--c-package", metavar="NAME", help="Add a CMake project with a C library.")
@click.option("--c-header", is_flag=True, help="Add bundle.h, for a C program.")
@click.option("--report", is_flag=True, help="Print what each kernel asks of the device.")
@click.option("--print-ir-after-all", is_flag=True, help="Print every stage to stderr.")
def main(
    file: Path,
    output: str | None,
    target: tuple[str, ...] | None,
    device: DeviceChoice,
    remote: str | None,
    function: str | None,
    shapes: arguments.Shapes | None,
    first: tuple[str, ...],
    last: tuple[str, ...],
    parameters: tuple[str, ...],
    constants: dict[str, Any] | None,
    images: dict[str, iree_spv.Image] | None,
    patch: tuple[int, ...] | None,
    cache: bool,
    c_package: str | None,
    c_header: bool,
    report: bool,
    print_ir_after_all: bool,
    **choices: Any,
) -> None:
    """Compile FILE (.mlir or .onnx) to a bundle of SPIR-V kernels, weights and a manifest.

    With --target no Vulkan is needed; without it, the target is the device's own.
    """
    if not output and (c_header or c_package is not None or not (report or print_ir_after_all)):
        raise click.UsageError("name the bundle's directory with -o DIR")
    if target and (device or remote is not None):
        raise click.UsageError(f"give --target or {'--device' if device else '--remote'}, not both")
    if c_package is not None:
        check_name(c_package)
    model = api.read(file, function, shapes, first, last, parameters, constants, images, cache)
    patched = api.for_patch(model, patch) if patch else None
    fixed = arguments.fixed_shapes((patched or model).parameters)
    device = api.on_agent(device, remote)
    chosen = api.choose_targets(target, device)
    with common.progress("compiling") as progress:
        observer = _print_stage if print_ir_after_all else None
        options = api.make_options(**choices, observer=observer, progress=progress)
        program = api.compile_model(model, None, chosen, options, patch=patch, cache=cache)
    if report:
        from iree_spv import compiler
        from iree_spv.cli.report import print_report, print_stored

        graph = patched.specialize(fixed, {})[0] if patched else api.graph_of(model)
        variants = program._bundle.variants
        with warnings.catch_warnings(action="ignore", category=CompileWarning):  # Said already.
            plans = [compiler.plan(graph, it, api.make_options(**choices)) for it in chosen]
        for plan, variant in zip(plans, variants, strict=True):
            if variants[1:]:
                click.echo(common.printable(f"Target {variant.target}:"))
            print_report(plan, variant, None if target else iree_spv.open_device(device))
        if variants[1:]:
            print_stored(program._bundle)
        if (ranges := program._bundle.ranges) and not patch:
            for dim in ranges.dims:
                name = arguments.describe(dim.input, model.parameters[dim.input])
                click.echo(
                    common.printable(f"Axis {dim.axis} of {name} takes {dim.sizes.description}.")
                )
        if program.patching:
            _print_patches(program.patching, model.parameters)
    if output:
        program.save(output, c_header=c_header, c_package=c_package)


def _print_patches(patching: Patching, parameters: Sequence[Parameter]) -> None:
    click.echo(
        f"Patches of {spell(patching.size)} lie {spell(patching.step)} apart, and images grow in "
        f"strides of {spell(patching.stride)}.\n"
        f"Repeated work: {patches.repeated_share(patching):.0%} on a very large image."
    )
    port = patching.ports[0]
    size = tuple(parameters[port.buffer].shape[it.axis] or 0 for it in port.axes)
    if all(n >= least for n, least in zip(size, patching.size, strict=True)):
        share, count = patches.repeated_share(patching, size), patches.count(patching, size)
        click.echo(f"Repeated work at {spell(size)}: {share:.0%}, in {count} patch(es).")


def _print_stage(stage: str, text: str) -> None:
    common.say(f"// -----// IR Dump After {stage} //----- //\n{text}\n")


if __name__ == "__main__":
    main()
