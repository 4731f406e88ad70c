"""spv-compile: from a source file to a bundle."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from iree_spv import api
from iree_spv.api import arguments
from iree_spv.cli import common


@common.command("spv-compile")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--output", metavar="DIR", help="The bundle's directory.")
@common.target_option
@common.device_option
@common.source_options
@common.compiler_options
@click.option("--c-header", is_flag=True, help="Add bundle.h, for a C program.")
@click.option("--report", is_flag=True, help="Print what each kernel asks of the device.")
@click.option("--print-ir-after-all", is_flag=True, help="Print every stage to stderr.")
def main(
    file: Path,
    output: str | None,
    target: str | None,
    device: str | None,
    function: str | None,
    shapes: arguments.Shapes | None,
    first: tuple[str, ...],
    last: tuple[str, ...],
    c_header: bool,
    report: bool,
    print_ir_after_all: bool,
    **choices: Any,
) -> None:
    """Compile FILE (.mlir or .onnx) to a bundle of SPIR-V kernels, weights and a manifest.

    With --target no Vulkan is needed; without it, the target is the device's own.
    """
    if not output and (c_header or not (report or print_ir_after_all)):
        raise click.UsageError("name the bundle's directory with -o DIR")
    if target and device:
        raise click.UsageError("give --target or --device, not both")
    model = api.read(file, function, shapes, first, last)
    fixed = arguments.fixed_shapes(model.parameters)
    chosen = api.choose_target(target, device)
    with common.progress("compiling") as progress:
        observer = _print_stage if print_ir_after_all else None
        options = api.make_options(**choices, observer=observer, progress=progress)
        program = api.compile_model(model, None, chosen, options)
    if report:
        from iree_spv.cli.report import print_report

        print_report(model.specialize(fixed, {}), chosen, api.make_options(**choices))
    if output:
        program.save(output, c_header=c_header)


def _print_stage(stage: str, text: str) -> None:
    common.say(f"// -----// IR Dump After {stage} //----- //\n{text}\n")


if __name__ == "__main__":
    main()
