"""A model some of whose inputs and results are images, and no tensors any more."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from iree_spv.api import arguments
from iree_spv.api.cached import KnownSource
from iree_spv.api.digest import digest
from iree_spv.dtypes import COMPONENTS, WHITE, Array, DType
from iree_spv.errors import Error, InputError
from iree_spv.frontend.pixels import Image, from_pixels, to_pixels
from iree_spv.ir.graph import Graph, Input, Port, Tensor
from iree_spv.ir.model import Model, Parameter, Shape

_PROBE = COMPONENTS + 1  # So many times as large, no side of an image is a number of channels.
_MOST_EXACT = 2**23  # Then f32 holds the values, and their differences.


def with_images(model: Model, images: Mapping[str, Image], signless: bool) -> Model:
    """A name that is no input's is taken for a result's.

    Where the source's integers are `signless`, an image's values tell whether they have a sign.
    """
    if not isinstance(images, Mapping) or not all(isinstance(it, Image) for it in images.values()):
        raise InputError('images must be a dict such as {"input": iree_spv.Image("rgb")}')
    parameters, names = list(model.parameters), [it.name for it in model.parameters]
    outputs = {name: it for name, it in images.items() if name not in (*names, "input")}
    inputs = _by_position({k: images[k] for k in images if k not in outputs}, names, "input")
    if model.results:
        _by_position(outputs, model.results, "output", names)
    for position, image in inputs.items():
        own, what = parameters[position], arguments.describe(position, parameters[position])
        if own.decides_shapes:
            raise InputError(f"the contents of {what} decide shapes, so it can be no image")
        inputs[position] = image = _fitted(image, what, own, image.layouts_of(own.shape))
        _check_integers(image, what, own, signless)
        shape = (*image.extents(own.shape), COMPONENTS)
        parameters[position] = Parameter(
            own.name, image.dtype, shape, not image.half, is_image=True
        )

    def source(shapes: Sequence[Shape], contents: Mapping[int, Array], times: int = 1) -> Graph:
        own = list(shapes)
        for k, image in inputs.items():
            own[k] = image.axes(1, image.channels, *(n * times for n in shapes[k][:2]))
        return model.specialize(own, {k: it for k, it in contents.items() if k not in inputs})

    def specialize(shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
        graph = _reading(source(shapes, contents), inputs)
        results = list(graph.results)
        shown = results[: min((it.source for it in graph.counts), default=None)]
        chosen = _by_position(outputs, [it.name for it in shown], "output", names)
        for number, image in chosen.items():
            port, what = results[number], f"result {number} ({results[number].name!r})"
            if any(it.result == number for it in graph.counts):
                raise InputError(f"the data decides the size of {what}, so it can be no image")
            own = Parameter(port.name, port.tensor.dtype, port.tensor.shape, port.unsigned)
            layouts = image.layouts_of(own.shape)
            if layouts[1:]:  # As for an image that is three pixels wide. A larger one tells.
                with contextlib.suppress(Error):
                    larger = source(shapes, contents, _PROBE).results[number].tensor
                    layouts = image.layouts_of(larger.shape) or layouts
            image = _fitted(image, what, own, layouts)
            if own.dtype is DType.i8:  # Wider integers and booleans may be a mask of 0 and 1.
                _check_integers(image, what, own, signless, is_input=False)
            unsigned = port.unsigned or (signless and _needs_top_bit(image, own.dtype))
            pixels = to_pixels(port.tensor, image, unsigned)
            results[number] = Port(port.name, pixels, not image.half, is_image=True)
        return replace(graph, results=tuple(results))

    made = replace(model, parameters=tuple(parameters), specialize=specialize)
    if isinstance(model.specialize, KnownSource):
        key = digest((model.specialize.key, inputs, outputs))
        return replace(made, specialize=KnownSource(key, lambda: made))
    return made


def _reading(graph: Graph, images: Mapping[int, Image]) -> Graph:
    """The graph with pixels for these inputs."""
    ports, new = list(graph.inputs), dict[Tensor, Tensor]()
    for position, image in images.items():
        name, tensor = ports[position].name, ports[position].tensor
        pixels = Input((*image.extents(tensor.shape), COMPONENTS), image.dtype, name)
        new[tensor] = from_pixels(pixels, image, tensor.dtype)
        ports[position] = Port(name, pixels, not image.half, is_image=True)
    return replace(graph.with_tensors(new), inputs=tuple(ports))


def _by_position(
    images: Mapping[str, Image], names: Sequence[str], kind: str, inputs: Sequence[str] = ()
) -> dict[int, Image]:
    """The word `kind` stands for the only one."""
    found = {}
    for name, image in images.items():
        matches = [k for k, it in enumerate(names) if it == name]
        matches = matches or list(range(len(names) * (name == kind)))
        if len(matches) != 1:
            others = f", and the inputs {list(inputs)}" * bool(inputs)
            raise InputError(
                f"an image is given for {name!r}, but the {kind}s are {list(names)}{others}: "
                "name one of them"
            )
        if matches[0] in found:
            raise InputError(f"two images are given for the {kind} {names[matches[0]]!r}: drop one")
        found[matches[0]] = image
    return found


def _fitted(image: Image, what: str, tensor: Parameter, layouts: Sequence[str]) -> Image:
    """The image with the one layout that its tensor can have."""
    described = f"{what} is {arguments.declared_type(tensor)}"
    if layouts[1:]:
        raise InputError(
            f"{described}, which may be NCHW or NHWC: say which, as in --image "
            f'NAME={image.order}-nchw (layout="nchw" in Python)'
        )
    if not layouts:
        n = image.channels
        forms = {"nchw": f"1x{n}xHxW", "nhwc": f"1xHxWx{n}"}
        raise InputError(
            f"{described}, but an image in {image.order} needs "
            f"{forms.get(image.layout or '') or ' or '.join(forms.values())}: give the order that "
            "has its number of channels, and a batch of 1"
        )
    return replace(image, layout=layouts[0])


def _ends(image: Image) -> Array:
    """The tensor's values for black, for one step more, and for white, in every channel."""
    return np.ravel(np.multiply.outer([0, 1, WHITE], np.ravel(image.scale)) + image.bias)


def _needs_top_bit(image: Image, dtype: DType) -> bool:
    """Whether integers of this type hold the image only if they have no sign."""
    ends = _ends(image)
    return not dtype.is_float and ends.min() >= 0 and ends.max() >= 2 ** (dtype.bits - 1)


def _check_integers(
    image: Image, what: str, tensor: Parameter, signless: bool, is_input: bool = True
) -> None:
    """At the default scale, a tensor of integers would hold a black image, or give a white one."""
    if tensor.dtype.is_float:
        return
    ends = _ends(image)
    whole = [int(it) for it in ends if it.is_integer()]
    unsigned = tensor.unsigned or (signless and _needs_top_bit(image, tensor.dtype))
    fits = arguments.exactly(whole, tensor.dtype, unsigned, signless=False) is not None
    if image.half or len(whole) < len(ends) or (is_input and not fits):
        bias = -128 * (tensor.dtype is DType.i8 and not (tensor.unsigned or signless))
        raise InputError(
            f"{what} is {arguments.declared_type(tensor)}, so its image needs bytes, and a whole "
            f"scale and bias that it can hold, as in --image NAME={image.order}:1:{bias} "
            f"(scale=1, bias={bias} in Python)"
        )
    if max(map(abs, whole)) > _MOST_EXACT:
        raise InputError(
            f"the image of {what} is converted in f32, which is exact only for values up to "
            f"{_MOST_EXACT:,}: give a smaller scale and bias"
        )
