"""`compile` and `load`. The compiler is imported by the first alone, and Vulkan by neither."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import iree_spv
from iree_spv import frontend
from iree_spv.api import arguments, pytorch
from iree_spv.api.program import Built, DeviceChoice, Present, Program
from iree_spv.bundle import patches, storage
from iree_spv.bundle.model import Bundle, Patching
from iree_spv.dtypes import PIXELS, Array
from iree_spv.errors import BundleError, ConfigError, InputError, LimitError, RangeError
from iree_spv.ir.expr import without_collections
from iree_spv.ir.graph import Graph
from iree_spv.ir.model import Model, Parameter, Shape
from iree_spv.locks import hold_during_forks
from iree_spv.sizes import Dim, is_fixed
from iree_spv.target import Target, load_target, target_names

if TYPE_CHECKING:
    from iree_spv.compiler import Options
    from iree_spv.frontend.pixels import Image
    from iree_spv.patching import PatchedModel
    from iree_spv.strategy import CodegenStrategy

__all__ = ["Program", "compile", "load"]

_OneTarget: TypeAlias = Target | str | os.PathLike[str]
TargetChoice: TypeAlias = _OneTarget | Sequence[_OneTarget] | None

COMPILER_LOCK = threading.RLock()  # Expressions are interned in tables that all threads share.
hold_during_forks(COMPILER_LOCK)  # Or a child would inherit half a compilation.


def compile(
    source: frontend.Source | pytorch.Source,
    function: str | None = None,
    device: DeviceChoice = None,
    target: TargetChoice = None,
    configs: Any = None,
    strategy: CodegenStrategy | None = None,
    winograd: str | Callable[[Any], Any] = "annotated",
    *,
    precision: str = "f32",
    keep_f32: str | Sequence[str] = (),
    shapes: arguments.Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    images: Mapping[str, Image] | None = None,
    first: str | Sequence[str] = (),
    last: str | Sequence[str] = (),
    parameters: frontend.Files = (),
    tuned: bool = True,
    patch: Sequence[int] | int | None = None,
    cache: bool = True,
    example_inputs: Any = None,
    remote: str | Sequence[str] | None = None,
) -> Program:
    """Compile a path (.mlir, .onnx), MLIR text, an `onnx.ModelProto`, a graph from `ops`, or a
    PyTorch module or exported program.

    function: which one, if there are several and none is `main`.
    device: a `Device`, or what `open_device` takes; by default the best one visible.
    target: a profile's name or file. With it, no device is needed until the program is called.
        A list, or "all" for every GPU profile, gives a variant for each; a device takes the best.
    configs: files of tuned launch configurations.
    strategy: steps that decide how ops are compiled, ahead of every configuration.
    winograd: "annotated", "off", "all", "auto", or a predicate on a convolution's shape.
    precision: "f16" gives an f32 program f16 operands; "f16-fast" also adds short runs in f16.
    keep_f32: the names of layers that stay in f32 under either.
    shapes: the shapes of dynamic inputs, as a list or by name; else each call decides. An extent
        may be a `Dim`, for one program that takes a range of sizes.
    constants: values for inputs, by name, which are then no arguments any more.
    images: an `Image` for each input or result that is one, by name or as "input" and "output".
    first, last: the ONNX tensors at which to begin and end.
    parameters: .irpa or .safetensors files, each perhaps as "SCOPE=FILE", with MLIR's weights.
    tuned: False refuses `configs`, so that the rules alone decide.
    patch: compile for one patch of this size, and run larger images patch by patch.
    cache: False neither reads nor writes the cache on disk.
    example_inputs: the tensors to export a PyTorch module with, as a tuple or by name.
    remote: a command that starts spv-agent. `device` then chooses among that machine's devices.
    """
    device = on_agent(device, remote)
    options = make_options(
        configs, tuned, strategy=strategy, winograd=winograd, precision=precision, keep_f32=keep_f32
    )
    request = (function, shapes, first, last, parameters, constants, images, cache)
    model, signless, present = read_any(source, example_inputs, patch, *request)
    return compile_model(model, device, target, options, signless, patch, cache, present)


def load(
    directory: str | os.PathLike[str],
    device: DeviceChoice = None,
    *,
    target: str | None = None,
    cache: bool = True,
    remote: str | Sequence[str] | None = None,
) -> Program:
    """The program that `Program.save` or `spv-compile` wrote. Nothing is compiled.

    target: the variant to take, in place of the best for the device. The others are dropped.
    """
    if not isinstance(directory, str | os.PathLike):
        raise InputError(f"directory is {directory!r}, but a bundle's path was expected")
    bundle = named_variant(storage.load(directory), target)
    return from_bundle(bundle, on_agent(device, remote), cache=cache)


def on_agent(device: DeviceChoice, remote: str | Sequence[str] | None) -> DeviceChoice:
    return device if remote is None else iree_spv.open_device(device, remote=remote)


def named_variant(bundle: Bundle, target: str | None) -> Bundle:
    if target is None:
        return bundle
    if found := [it for it in bundle.variants if it.target == target]:
        return found[0]
    names = ", ".join(it.target for it in bundle.variants)
    raise BundleError(
        f"{bundle.function!r} has no variant for {target!r}: name one of {names}, "
        "or compile its source for that target"
    )


def read(
    source: frontend.Source,
    function: str | None = None,
    shapes: arguments.Shapes | None = None,
    first: str | Sequence[str] = (),
    last: str | Sequence[str] = (),
    parameters: frontend.Files = (),
    constants: Mapping[str, Any] | None = None,
    images: Mapping[str, Image] | None = None,
    cache: bool = False,
) -> Model:
    """The source's function: less its `constants`, at these `shapes`, and with these `images`."""
    from iree_spv.api import cached

    # An op and its results are a cycle, and compiling hardly lets the collector run. So the weights
    # of earlier models would pile up.
    if gc.isenabled():
        gc.collect(1)
    with COMPILER_LOCK, without_collections():
        model = (cached.read if cache else frontend.read)(source, function, first, last, parameters)
    return _narrowed(model, shapes, constants, images, frontend.is_mlir(source))


def _narrowed(
    model: Model,
    shapes: arguments.Shapes | None,
    constants: Mapping[str, Any] | None,
    images: Mapping[str, Image] | None,
    signless: bool,
) -> Model:
    if constants is not None:
        from iree_spv.api.constants import with_constants

        model = with_constants(model, constants, signless)
    if shapes is not None:
        model = replace(model, parameters=arguments.with_shapes(model.parameters, shapes))
    if images is not None:
        from iree_spv.api.images import with_images

        model = with_images(model, images, signless)
    return model


def read_any(
    source: frontend.Source | pytorch.Source,
    example_inputs: Any,
    patch: Sequence[int] | int | None,
    function: str | None,
    shapes: arguments.Shapes | None,
    first: str | Sequence[str],
    last: str | Sequence[str],
    parameters: frontend.Files,
    constants: Mapping[str, Any] | None = None,
    images: Mapping[str, Image] | None = None,
    cache: bool = False,
) -> tuple[Model, bool, Present | None]:
    """As `read`, for PyTorch too. Also whether integers are signless, and how results return."""
    if not pytorch.is_source(source):
        if example_inputs is not None:
            raise InputError("example_inputs are for a torch.nn.Module: give other sources shapes=")
        request = (function, shapes, first, last, parameters, constants, images, cache)
        return read(source, *request), frontend.is_mlir(source), None

    def open_axes(proto: Any) -> patches.Images:
        if patch is not None:
            return for_patch(read(proto), patch).images
        return (
            {} if shapes is None or first else pytorch.ranged_axes(read(proto), shapes, constants)
        )

    proto, assumptions, as_module = pytorch.export(source, example_inputs, open_axes)
    # With `first` the inputs are not the module's, and with `last` the results.
    model = read(proto, function, None, first, last, parameters, cache=cache)
    model = model if first else assumptions.guard(model, patch is not None)
    model = _narrowed(model, shapes, constants, images, False)
    return model, False, None if last else as_module


def compile_model(
    model: Model,
    device: DeviceChoice,
    target: TargetChoice,
    options: Options,
    signless: bool = True,
    patch: Sequence[int] | int | None = None,
    cache: bool = True,
    present: Present | None = None,
) -> Program:
    from iree_spv.api import cached
    from iree_spv.choose.tuned import user_files
    from iree_spv.compiler import check_options

    if not model.is_static:  # Or a mistake would wait for the first call.
        check_options(options, model.layers)
    opened = iree_spv.open_device(device) if target is None else None
    device = opened or device
    chosen = choose_targets(target, device)
    patched = None if patch is None else for_patch(model, patch)

    def bundle_of(specialize: Callable[[], tuple[Graph, Patching | None]], key: object) -> Bundle:
        """`key` stands for the graph, so that the cache need not make it."""
        # The files are read once, so that the cache's key and the compiler see the same entries.
        given = replace(options, configs=options.configs and user_files(options.configs))
        specialize = functools.cache(specialize)

        def compile_now() -> Bundle:
            graph, patching = specialize()
            try:
                return compile_from(graph, patching)
            except (RangeError, LimitError):
                if not (patching and _has_ranges(graph)):
                    raise
                return compile_from(graph.at(), patching)  # It then takes no smaller image.

        def compile_from(graph: Graph, patching: Patching | None) -> Bundle:
            from iree_spv.variants import compile_variants

            def finish(bundle: Bundle, target: Target) -> Bundle:
                bundle = replace(bundle, patching=patching)
                shapes = [port.tensor.shape for port in (*graph.inputs, *graph.results)]
                return with_copies(bundle, target, shapes) if patching else bundle

            if not opened or opened.is_remote or opened.info.kind != "software":
                return compile_variants(graph, chosen, given, finish)
            from iree_spv.runtime.precompiler import Precompiler

            with Precompiler(opened, _has_ranges(graph)) as early:
                bundle = compile_variants(graph, chosen, replace(given, listener=early.add), finish)
            early.hand_to(bundle)
            return bundle

        with COMPILER_LOCK, without_collections():
            if not cache:
                return compile_now()
            request = (key or specialize(), chosen, replace(given, progress=None))
            return cached.bundle(request, compile_now)

    def build(shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Bundle:
        key = None
        if isinstance(model.specialize, cached.KnownSource):
            key = (model.specialize.key, model.parameters, shapes, contents, patch)
        if not patched:
            return bundle_of(lambda: (graph_of(model, shapes, contents), None), key)
        return bundle_of(lambda: patched.specialize(shapes, contents), key)

    def widen(seen: Sequence[tuple[Shape, ...]], contents: Mapping[int, Array]) -> Bundle:
        from iree_spv.api.widening import widened

        if patched:
            raise RangeError("with patches, only the axes that are cut may vary")
        with COMPILER_LOCK:
            return widened(
                model, seen, contents, chosen, lambda it: bundle_of(lambda: (it, None), None)
            )

    parameters, images = (patched or model).parameters, patched.images if patched else None
    settings = (device, signless, options.progress, cache, images, present)
    only_target = None if chosen[1:] else chosen[0].name
    return Program(model.name, parameters, build, *settings, widen, only_target)


def _has_ranges(graph: Graph) -> bool:
    return not all(is_fixed(*it.tensor.shape) for it in graph.inputs)


def graph_of(
    model: Model, shapes: Sequence[Shape] | None = None, contents: Mapping[int, Array] | None = None
) -> Graph:
    """By default, for the shapes that the model states. Its ops may narrow their ranges."""
    from iree_spv.frontend.fitting import fit

    given = arguments.fixed_shapes(model.parameters) if shapes is None else shapes
    try:
        with COMPILER_LOCK:
            return fit(model, given, contents or {})
    except RangeError as error:
        if left := [it.name for it in model.parameters if None in it.shape]:
            error.remedy += f". The axes left open in {left} are fixed by a call: give them ranges"
        raise


def for_patch(model: Model, patch: Sequence[int] | int) -> PatchedModel:
    from iree_spv.patching import PatchedModel

    if model.has_ranges:
        raise InputError("patches take images of any size: give a patch or ranges, not both")
    with COMPILER_LOCK:
        return PatchedModel(model, patch)


def with_copies(
    bundle: Bundle, target: Target | None = None, shapes: Sequence[Shape] = ()
) -> Bundle:
    """For a bundle with patches. One of format 2 has no copies, and gets them for any device."""
    if bundle.copies:
        return bundle
    from iree_spv.patching.copies import add_copies

    with COMPILER_LOCK:
        return add_copies(bundle, target or load_target("vulkan-baseline"), shapes)


def from_bundle(
    bundle: Bundle,
    device: DeviceChoice,
    progress: Callable[[int, int], None] | None = None,
    cache: bool = True,
) -> Program:
    settings = (device, True, progress, cache, patches.images_of(bundle))
    return Program(bundle.function, parameters_of(bundle), Built(bundle), *settings)


def parameters_of(bundle: Bundle) -> list[Parameter]:
    """With patches, those of the largest patch."""
    parameters = [
        Parameter(it.name, it.dtype, it.shape, it.unsigned, is_image=it.layout == PIXELS)
        for it in bundle.inputs
    ]
    if (ranges := bundle.ranges) is None or bundle.patching:
        return parameters
    for position, it in enumerate(bundle.inputs):
        rows = ranges.shapes[bundle.buffers.index(it)]
        shape = list(it.shape)
        for axis, (low, high) in enumerate(ranges.bounds[row] for row in rows):
            if 0 < low < high:
                dim = Dim(low, high, typical=shape[axis])
                shape[axis] = arguments.axis_size(parameters, position, axis, dim)
        parameters[position] = replace(parameters[position], shape=tuple(shape))
    return parameters


def make_options(configs: Any, tuned: bool, keep_f32: Any = (), **others: Any) -> Options:
    from iree_spv.compiler import Options

    if configs and not tuned:
        raise ConfigError("configurations are given, yet tuned ones are turned off: drop one")
    if not isinstance(keep_f32, Iterable | None):
        raise InputError(f"keep_f32 is {keep_f32!r}, but a list of layers' names was expected")
    names = (keep_f32,) if isinstance(keep_f32, str) else tuple(keep_f32 or ())
    return Options(configs=(configs or None) if tuned else False, keep_f32=names, **others)


def choose_targets(target: TargetChoice, device: DeviceChoice) -> list[Target]:
    """In the order in which a device tries them: those for GPUs first, the most demanding first."""
    if target is None:
        return [iree_spv.open_device(device).target]
    found: list[Target] = []
    for it in (target or [target]) if isinstance(target, list | tuple) else [target]:
        if not isinstance(it, Target | str | os.PathLike):
            raise ConfigError(f"target is {it!r}, but a profile's name or file was expected")
        if it == "all":
            found += (each for each in map(load_target, target_names()) if each.rules == "gpu")
        else:
            found.append(it if isinstance(it, Target) else load_target(it))
    named = {it.name: it for it in found}
    if other := next((it for it in found if it != named[it.name]), None):
        raise ConfigError(f"two targets have the name {other.name!r}: drop or rename one")
    return sorted(named.values(), key=lambda it: (it.rules != "gpu", -len(it.features)))
