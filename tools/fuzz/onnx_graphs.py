"""Random small networks as ONNX, with real-valued data, to compare with onnxruntime.

`python -m tools.fuzz.onnx_graphs A B` runs the seeds from A up to B on SwiftShader. The seeds take
the kinds of trial in turn.
"""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from iree_spv import api
from iree_spv.compiler import Options, compile_graph
from iree_spv.dtypes import Array
from iree_spv.errors import CompileWarning, Error
from iree_spv.runtime import Device, Executable, open_device
from tools import drivers
from tools.fuzz import onnx_blocks as blocks
from tools.fuzz.onnx_blocks import Block, Network

_TOLERANCES = {"f32": 2e-4, "f16": 1e-2}  # On the norm of the difference, over the result's.
_MAX_FLIPS = 0.01  # The share of roundings that another order of a sum may change.
_STRIDES = 36  # A multiple of the stride of any two blocks.
_REFUSED = "refused"


def _chain(net: Network, choices: Sequence[Block], most: int) -> list[str]:
    made = [net.layer("image")] if net.choices.random() < 0.5 else []
    for block in net.choices.choices(choices, k=net.choices.randint(1, most)):
        made.append(block(net, made[-1] if made else "image"))
    return made


def _image(net: Network, kind: str, sides: Sequence[int] = ()) -> Array:
    """Normal noise, or bytes: all alike in each channel, or of a few neighbouring levels."""
    shape = (net.choices.choice((1, 1, 2)), net.channels["image"], *(sides or net.sides["image"]))
    if kind == "noise":
        return net.random.standard_normal(shape, np.float32)
    levels = net.random.integers(0, 253, (*shape[:2], 1, 1))
    return (levels + net.random.integers(0, 1 if kind == "flat" else 4, shape)).astype(np.float32)


def _model(net: Network, outputs: Sequence[str], shape: Sequence[int | str]) -> onnx.ModelProto:
    results = [onnx.ValueInfoProto(name=net.op("Identity", x)) for x in dict.fromkeys(outputs)]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, shape)
    graph = helper.make_graph(net.nodes, "main", [image], results, net.weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _expected(model: onnx.ModelProto, image: Array) -> list[Array]:
    """Without onnxruntime's own rewrites, which round differently too."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return [np.asarray(result) for result in session.run(None, {"image": image})]


def _both(
    net: Network, device: Device, outputs: Sequence[str], image: Array, **options: Any
) -> list[tuple[Array, Array]]:
    """Each result, ours and onnxruntime's."""
    model = _model(net, outputs, image.shape)
    target = replace(device.target, rules=net.choices.choice((device.target.rules, "gpu")))
    graph = api.read(model).specialize([image.shape], {})
    with Executable(device, compile_graph(graph, target, Options(False, **options))) as executable:
        executable.poison()
        results = executable.run([image])
    return list(zip(map(np.asarray, results), _expected(model, image), strict=True))


def _far(actual: Array, expected: Array, precision: str = "f32") -> str | None:
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-6)
    return None if error <= _TOLERANCES[precision] else f"off by {error:.2g} in {precision}"


def _network(net: Network, device: Device) -> str | None:
    """One to three blocks, some of whose results are outputs."""
    kind = net.choices.choice(("noise", "noise", "flat", "quantised"))
    # To normalise a nearly flat image is to amplify the order of a sum.
    made = _chain(net, blocks.BLOCKS if kind == "noise" else blocks.LOCAL_BLOCKS, 3)
    kept = [name for name in made[:-1] if net.choices.random() < 0.2] + made[-1:]
    precision, winograd = net.choices.choice((("f32", "off"), ("f32", "f2"), ("f16", "off")))
    pairs = _both(net, device, kept, _image(net, kind), precision=precision, winograd=winograd)
    return next(filter(None, (_far(*pair, precision) for pair in pairs)), None)


def _exact_filters(net: Network, device: Device) -> str | None:
    """Filters of bytes whose sums are exact in any order, then a cancellation or a step."""
    kind, x = net.choices.choice(("flat", "quantised")), "image"
    if net.choices.random() < 0.3:
        x = net.enlarge(x)
    for _ in range(net.choices.randint(0, 2)):
        if kind == "flat":
            x = blocks.mean(net, x)
        else:
            x = net.op("Floor", blocks.filtered(net, x, np.outer([1, 2, 1], [1, 2, 1]), 16))
    y = net.choices.choice(blocks.AMPLIFIERS)(net, x)
    precision = net.choices.choice(("f32", "f32", "f16"))
    image = _image(net, kind, [side + 4 for side in net.sides["image"]])
    ((actual, expected),) = _both(net, device, [y], image, precision=precision, winograd="auto")
    wrong = ~np.isclose(actual, expected, 1e-6, 0, equal_nan=True)
    return f"{wrong.sum()} of {wrong.size} differ in {precision}" if wrong.any() else None


def _rounded_products(net: Network, device: Device) -> str | None:
    x = net.conv(_chain(net, blocks.LOCAL_BLOCKS, 1)[-1], net.width(), activation=None)
    y = blocks.rounded(net, net.op("Mul", x, net.constant(net.random.uniform(2, 20))))
    ((actual, expected),) = _both(net, device, [y], _image(net, "noise"), winograd="auto")
    steps = np.abs(actual - expected)
    is_right = steps.max() <= 1 and steps.sum() <= 1 + _MAX_FLIPS * steps.size
    return None if is_right else f"{np.count_nonzero(steps)} of {steps.size} roundings differ"


def _half_maxima(net: Network, device: Device) -> str | None:
    """A near tie may go either way, so the indices are judged by what they point at."""
    x = net.layer(_chain(net, blocks.LOCAL_BLOCKS, 1)[-1])
    size = min(net.choices.choice((2, 3)), *net.sides[x])
    maxima = net.pool(x, size, net.choices.choice((1, size)))
    net.nodes[-1].output.append("indices")
    net.channels["indices"], net.sides["indices"] = net.channels[x], net.sides[x]
    shown = [
        "indices",
        net.layer(maxima),
        *net.choices.sample([x, maxima], net.choices.randint(0, 2)),
    ]
    image = _image(net, net.choices.choice(("noise", "quantised")))
    (actual, expected), *others = _both(net, device, shown, image, precision="f16")
    source = _expected(_model(net, [x], image.shape), image)[0].ravel()
    if actual.min() < 0 or actual.max() >= source.size:
        return "an index lies outside the image"
    pairs = [(source[actual], source[expected]), *others]
    return next(filter(None, (_far(*pair, "f16") for pair in pairs)), None)


def _patches(net: Network, device: Device) -> str | None:
    """One program on its own patch and on over 1,080 rows. Some crop there, and may be refused."""
    height, width = net.sides["image"] = (12, 12)
    y = _chain(net, blocks.LOCAL_BLOCKS, 2)[-1]
    crops = net.choices.random() < 0.2
    if crops:
        y = net.op("Slice", y, *(net.constant([n], np.int64) for n in (0, 1000, 2)))
    patch = (height + 2 * _STRIDES, width + _STRIDES)
    model = _model(net, [y], (1, net.channels["image"], "height", "width"))
    try:
        program = api.compile(model, device=device, patch=patch, cache=False)
    except Error as error:
        is_due = crops or "off the network's stride" in str(error)
        return _REFUSED if is_due else f"{type(error).__name__}: {error}"
    with program:
        for rows in (patch[0], height + 30 * _STRIDES):
            image = _image(net, "noise", (rows, patch[1]))[:1]
            if fault := _far(np.asarray(program(image)), _expected(model, image)[0]):
                return f"at {rows} rows, {fault}"
    return None


TRIALS = (
    *(_network, _exact_filters, _network, _rounded_products, _network),
    *(_exact_filters, _network, _half_maxima, _exact_filters, _patches),
)


def _outcome(seed: int, device: Device) -> str | None:
    trial = TRIALS[seed % len(TRIALS)]
    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        fault = trial(Network(seed), device)
    return fault if fault in (None, _REFUSED) else f"seed {seed} ({trial.__name__[1:]}): {fault}"


def difference(seed: int, device: Device) -> str | None:
    """How our results depart from onnxruntime's, for the graph and options that the seed draws."""
    return None if (outcome := _outcome(seed, device)) == _REFUSED else outcome


if __name__ == "__main__":
    swiftshader = open_device(drivers.find("swiftshader"))
    seeds = range(int(sys.argv[1]), int(sys.argv[2]))
    outcomes = Counter(_outcome(seed, swiftshader) for seed in seeds)
    faults = [fault for fault in outcomes if fault and fault != _REFUSED]
    print(*faults, f"{outcomes[None]} seeds agree, {outcomes[_REFUSED]} were refused", sep="\n")
    sys.exit(bool(faults))
