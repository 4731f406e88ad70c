"""spv-run: run a source file, a bundle or a lone shader, then show, check or time it."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from iree_spv import api, frontend, sizes
from iree_spv.api import arguments
from iree_spv.bundle import patches, storage
from iree_spv.bundle.table import dims_of
from iree_spv.cli import common, timing, values
from iree_spv.dtypes import PIXELS, Array, DType
from iree_spv.errors import InputError
from iree_spv.ir.model import Model, Parameter

_NEED_A_SOURCE = (
    "shapes",
    "constants",
    "images",
    "first",
    "last",
    "parameters",
    "patch",
    *common.COMPILER_CHOICES,
)


@dataclass(frozen=True)
class _Job:
    program: api.Program
    arrays: list[Array]
    model: Model | None = None


def _parse_count(_: object, __: object, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,9}([x, ]+[1-9][0-9]{0,9}){0,2}", text):
        raise click.BadParameter(f"{text!r} is not one to three positive numbers, like 4,2,1")
    return (*map(int, re.findall("[0-9]+", text)), 1, 1)[:3]


@common.command("spv-run")
@click.argument("path", metavar="FILE_OR_DIR", required=False, type=click.Path(path_type=Path))
@click.option("--module", type=click.Path(path_type=Path), help="The same as FILE_OR_DIR.")
@click.option("--input", "inputs", multiple=True, metavar="VALUE", help="One per argument.")
@click.option(
    "--output",
    "outputs",
    multiple=True,
    metavar="PLACE",
    help="@y.npy, @y.bin, @y.png, @y.jpg or -, per result.",
)
@click.option(
    "--expected_output",
    "expected",
    multiple=True,
    metavar="VALUE",
    help="Or (ignored), per result.",
)
@click.option("--check", is_flag=True, help="Compare with the NumPy reference.")
@click.option(
    "--tolerance", type=click.FloatRange(0, 1), help="The relative error that comparisons allow."
)
@click.option("--benchmark", is_flag=True, help="Time warm calls.")
@click.option("--profile", is_flag=True, help="Time each layer on the device.")
@click.option("--trace", metavar="FILE", help="Profile, and write a trace that Perfetto opens.")
@click.option(
    "--workgroup_count", callback=_parse_count, metavar="X,Y,Z", help="For a .spv or .spvasm file."
)
@click.option("--list_devices", is_flag=True, help="Show the devices and tools, and stop.")
@click.option(
    "--write-agent",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Write the CMake project of spv-agent, for --remote, and stop.",
)
@common.device_option
@common.remote_option
@common.target_option
@common.source_options
@common.compiler_options
@common.patch_option
@common.cache_option
def main(
    path: Path | None,
    module: Path | None,
    outputs: tuple[str, ...],
    expected: tuple[str, ...],
    check: bool,
    tolerance: float | None,
    benchmark: bool,
    profile: bool,
    trace: str | None,
    list_devices: bool,
    write_agent: Path | None,
    remote: str | None,
    **flags: Any,
) -> None:
    """Run a source (.mlir, .onnx), a bundle's directory, or a shader (.spv, .spvasm).

    A VALUE is "2x2xf32=1 2 3 4", 2x2xf32=1 (all ones), 2x2xf32 (zeros), @x.npy or 2x2xf32=@x.bin.
    For an --image it may be @x.png or @x.jpg.
    Without inputs, --check, --benchmark and --profile make seeded random ones.
    """
    if write_agent:
        common.refuse_others("--write-agent")
        from iree_spv.cli.devices import write_agent_project

        write_agent_project(write_agent)
        return
    if list_devices:
        common.refuse_others("--list_devices", "--remote")
        from iree_spv.cli.devices import print_devices

        raise click.exceptions.Exit(0 if print_devices(remote) else 1)
    if path and module:
        raise click.UsageError("give FILE_OR_DIR or --module, not both")
    if (path := path or module) is None:
        raise click.UsageError("give a file or a bundle's directory")
    if wrong := [place for place in outputs if not re.fullmatch("-?|@.+", place)]:
        raise click.UsageError(f"--output is @y.npy, @y.bin, - or empty, not {wrong[0]!r}")
    _spare_pictures(flags["inputs"], outputs)
    flags["device"] = api.on_agent(flags["device"], remote)
    examined = bool(check or benchmark or profile or trace)
    with common.progress("compiling") as progress:
        job = _prepare(path, check, examined, progress, **flags)
        results = _call(job.program, job.arrays)
    for flag, given in (("--output", outputs), ("--expected_output", expected)):
        if given and len(given) != len(results):
            raise InputError(f"give one {flag} per result: {len(results)}, not {len(given)}")
    ports = [it for it in job.program._bundle.buffers if it.kind == "output"]
    images = {number for number, it in enumerate(ports) if it.layout == PIXELS}
    faults = _compare(results, images, expected, tolerance) if expected else []
    _write(results, images, outputs or ["" if examined or expected else "-"] * len(results))
    if check and job.model:
        from iree_spv.cli.check import Check, least_tolerance

        def recompile(model: Model, keep_f32: Sequence[str]) -> api.Program:
            return _compile(model, None, **flags | {"keep_f32": keep_f32, "patch": None})

        least = least_tolerance(job.program, flags["precision"])
        checker = Check(job.model, job.arrays, tolerance, least, recompile)
        faults += checker.faults(results, flags["precision"], flags["keep_f32"])
    if profile or trace:
        timing.profile(job.program, job.arrays, trace)
    if benchmark:
        timing.benchmark(job.program, job.arrays)
    for fault in faults:
        common.say(f"[FAILED] {fault}")
    raise click.exceptions.Exit(1 if faults else 0)


def _spare_pictures(inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """An array may be a state that each run replaces, but a picture is someone's original."""
    sources, places = (
        [Path(it[1:]) for it in map(str.strip, texts) if it[:1] == "@" and os.path.isfile(it[1:])]
        for texts in (inputs, outputs)
    )
    for place in places:
        if place.suffix not in (".npy", ".bin") and any(map(place.samefile, sources)):
            raise click.UsageError(f"{place} is an input: write the result to another file")


def _prepare(path: Path, check: bool, may_invent: bool, progress: Any, **flags: Any) -> _Job:
    is_shader = path.suffix in (".spv", ".spvasm") and not path.is_dir()
    if is_shader != bool(flags["workgroup_count"]):
        raise click.UsageError("a .spv or .spvasm file, and nothing else, needs --workgroup_count")
    if not (is_shader or path.is_dir()):
        model = api.read(path, *(flags[key] for key in (*common.SOURCE_CHOICES, "cache")))
        signless = frontend.is_mlir(path)
        parameters, images = model.parameters, None
        if flags["patch"]:
            patched = api.for_patch(model, flags["patch"])
            images = patched.images
            if not model.is_static:  # Inputs that are made up get the patch's size.
                parameters = patched.parameters
        elif model.is_static and model.has_ranges:
            ports = api.graph_of(model).inputs  # The ops may have narrowed the ranges.
            parameters = tuple(
                replace(it, shape=port.tensor.shape)
                for it, port in zip(parameters, ports, strict=True)
            )
        arrays = _read_inputs(model.name, parameters, images, flags["inputs"], may_invent, signless)
        for dim in dims_of([tuple(n or 0 for n in it.shape) for it in parameters])[0]:
            dim.check(arrays[dim.input].shape[dim.axis], parameters[dim.input].name)
        return _Job(_compile(model, progress, **flags), arrays, model)
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(str(option.name)) != click.core.ParameterSource.DEFAULT
        if option.name in _NEED_A_SOURCE and given:
            raise click.UsageError(f"{option.opts[0]} needs a source: {path} is compiled already")
    if check:
        raise InputError(
            f"{path} has no source to check against: run --check on the .mlir or .onnx file, "
            "or give the right results with --expected_output"
        )
    if flags["target"] and (is_shader or flags["target"][1:]):
        raise click.UsageError(f"{path} is compiled already: --target names one of its variants")
    if is_shader:
        return _shader_job(path, flags["inputs"], flags["workgroup_count"], flags["device"])
    bundle = api.named_variant(storage.load(path), flags["target"] and flags["target"][0])
    if flags["function"] not in (None, bundle.function):
        raise InputError(f"{path} holds {bundle.function!r} alone, not {flags['function']!r}")
    parameters, images = tuple(api.parameters_of(bundle)), patches.images_of(bundle)
    arrays = _read_inputs(bundle.function, parameters, images, flags["inputs"], may_invent)
    return _Job(api.from_bundle(bundle, flags["device"], progress, flags["cache"]), arrays)


def _compile(model: Model, progress: Any, **flags: Any) -> api.Program:
    choices = {key: flags[key] for key in common.COMPILER_CHOICES}
    options = api.make_options(**choices, progress=progress)
    return api.compile_model(
        model, flags["device"], flags["target"], options, patch=flags["patch"], cache=flags["cache"]
    )


def _shader_job(path: Path, texts: Sequence[str], count: Any, device: str | None) -> _Job:
    from iree_spv import runtime, spirv
    from iree_spv.bundle.wrap import wrap_module

    module = path.read_bytes()
    if path.suffix == ".spvasm":
        module = spirv.assemble(module.decode("utf-8-sig", errors="replace"))
    else:
        spirv.validate(module)
    arrays = [values.parse(text) for text in texts]
    bundle = wrap_module(module, arrays, count, name=path.stem)
    return _Job(
        api.from_bundle(bundle, runtime.open_device(device, robust=True), cache=False), arrays
    )


def _read_inputs(
    function: str,
    parameters: Sequence[Parameter],
    images: patches.Images | None,
    texts: Sequence[str],
    may_invent: bool,
    signless: bool = True,
) -> list[Array]:
    """All checked, so that a wrong one does not wait for the compiler."""
    if may_invent and not texts:
        pairs = zip(parameters, arguments.fixed_shapes(_batches_of_one(parameters)), strict=True)
        return [
            values.seeded(parameter, tuple(map(sizes.typical, shape)), k)
            for k, (parameter, shape) in enumerate(pairs)
        ]
    parameters = arguments.of_any_size(parameters, images or {})
    arguments.check_count(function, parameters, len(texts))
    return [
        arguments.to_array(position, parameter, values.parse(text, parameter), signless)
        for position, (parameter, text) in enumerate(zip(parameters, texts, strict=True))
    ]


def _batches_of_one(parameters: Sequence[Parameter]) -> list[Parameter]:
    """An open first dimension is a batch; no other can be guessed."""
    result = list(parameters)
    for position, parameter in enumerate(parameters):
        if None in parameter.shape and None not in parameter.shape[1:]:
            result[position] = replace(parameter, shape=(1, *parameter.shape[1:]))
            name = arguments.describe(position, parameter)
            common.say(f"note: {name} gets a batch of 1; --shape gives another")
    return result


def _call(program: api.Program, arrays: Sequence[Array]) -> tuple[Array, ...]:
    results = program(*arrays)
    return results if isinstance(results, tuple) else (results,)


def _compare(
    results: Sequence[Array], images: Container[int], texts: Sequence[str], tolerance: float | None
) -> list[str]:
    from iree_spv.reference.comparison import compare, compare_pixels

    faults = []
    for number, (result, text) in enumerate(zip(results, texts, strict=True)):
        if text != "(ignored)":
            declared = Parameter("", DType.of(result.dtype) or DType.f32, result.shape)
            if number in images:
                declared = replace(declared, unsigned=result.dtype.kind == "u", is_image=True)
            judge = compare_pixels if number in images else compare
            if fault := judge(result, values.parse(text, declared), tolerance):
                faults.append(f"result[{number}]: {fault}")
    if not faults:
        click.echo("[SUCCESS] all results match their expected values")
    return faults


def _write(results: Sequence[Array], images: Container[int], places: Sequence[str]) -> None:
    pairs = list(zip(results, places, strict=True))
    files = [(Path(place[1:]), k) for k, place in enumerate(places) if place.startswith("@")]
    regular = [path.resolve() for path, _ in files if path.is_file() or not path.exists()]
    if len(set(regular)) < len(regular):
        raise click.UsageError("two results cannot go to one file")
    common.write_files({path: values.to_bytes(results[k], path, k in images) for path, k in files})
    for result, place in pairs:
        if place == "-":
            click.echo(values.to_text(result))


if __name__ == "__main__":
    main()
