"""The figures of one kernel on one driver, and their summary over many."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from iree_spv import Dim, api, compiler, frontend, ops
from iree_spv.api import arguments
from iree_spv.errors import DeviceError
from iree_spv.link import link
from iree_spv.planner import Launch
from iree_spv.runtime import Device
from iree_spv.runtime.statistics import compile_shader
from iree_spv.schedule.waste import wasted_lanes
from iree_spv.sizes import typical
from iree_spv.target import Target
from tools.bench.layers import Array, Layer
from tools.gpu_code import machine_code

FIGURES = (
    "per_product",  # Instructions in the hot loop, per multiply-add or matrix instruction in it.
    "per_output",  # Instructions outside that loop, over all invocations, per result.
    "half",  # The share of the loop's products that are in half precision.
    "wasted",  # The share of lanes that compute nothing of use.
    "workgroups",
    "invocations",  # Per workgroup.
    "registers",
    "occupancy",
    "spills",
)
# How the rows are summed up. The other figures take the median.
_WORST: dict[str, Callable[[list[float]], float]] = {
    "registers": max,
    "occupancy": min,
    "spills": sum,
}


@dataclass(frozen=True)
class Subject:
    """A kernel to count."""

    name: str
    launch: Launch
    target: Target
    outputs: int
    is_dense: bool  # Whether it enters the medians.


@dataclass(frozen=True)
class Row:
    subject: Subject
    figures: Mapping[str, float]  # Without those that the driver does not give.
    listings: Mapping[str, str]  # Our assembly too.


def layer_subject(
    layer: Layer, target: Target, options: compiler.Options, is_ranged: bool = False
) -> Subject:
    """The layer between two others, so that it reads and writes the compiler's own layouts."""
    random = np.random.default_rng(0)

    def constant(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    size = [Dim(1, 2 * n, typical=n) if is_ranged and n > 1 else n for n in layer.size]
    value = ops.input((layer.batch, layer.cin, *size))
    if layer.cin > 3:  # A layer that reads an image has none before it.
        value = ops.relu(ops.conv2d(value, constant(layer.cin, layer.cin, 1, 1)))
    weights, bias = constant(*layer.weights.shape), constant(layer.cout)
    window = (layer.stride, layer.pad, layer.dilation, layer.groups)
    value = ops.relu(ops.conv2d(value, weights, bias, *window))
    done = _plan(ops.conv2d(value, constant(16, layer.cout, 3, 3), padding=1), target, options)
    launch = min(done.launches, key=lambda it: abs(it.dispatch.typical.flops - layer.flops))
    outputs = layer.batch * layer.cout * math.prod(layer.output_size)
    return Subject(layer.name, launch, done.target, outputs, layer.groups == 1)


def model_subjects(
    source: frontend.Source,
    target: Target,
    options: compiler.Options,
    **reading: Any,
) -> Iterator[Subject]:
    """Each distinct kernel of a model. The dense ones are its sums of products."""
    done, seen = _plan(source, target, options, **reading), set()
    for number, launch in enumerate(done.launches):
        if id(launch.lowered) not in seen:
            seen.add(id(launch.lowered))
            dispatch = launch.dispatch.typical
            name = " ".join([f"{dispatch.name}_{number}", *dispatch.layers[:1]])
            outputs = launch.chosen_for.typical.parallel_size
            is_dense = dispatch.flops > dispatch.parallel_size * dispatch.reduction_size
            yield Subject(name, launch, done.target, outputs, is_dense)


def _plan(
    source: frontend.Source,
    target: Target,
    options: compiler.Options,
    **reading: Any,
) -> compiler.Plan:
    model = api.read(source, **reading)
    graph = model.specialize(arguments.fixed_shapes(model.parameters), {})
    return compiler.plan(graph, target, options)


def count(subject: Subject, device: Device) -> Row:
    launch = subject.launch
    (dispatch,) = link(subject.name, (), [launch], subject.target).dispatches
    compiled = compile_shader(device, dispatch, listings=True)
    if compiled is None:
        raise DeviceError(f"{device.name} gives no statistics of its shaders: name a GPU")
    workgroups, size = (
        typical(math.prod(launch.kernel.workgroup_count)),
        math.prod(dispatch.workgroup_size),
    )
    lanes = subject.target.subgroup_size or min(device.physical.subgroup_sizes, default=32)
    figures = {
        "wasted": wasted_lanes(launch.dispatch, launch.schedule, subject.target, lanes),
        "workgroups": workgroups,
        "invocations": size,
        "registers": compiled.registers,
        "occupancy": compiled.occupancy,
        "spills": compiled.spills,
    }
    if code := machine_code.parse(compiled.listings):
        products = machine_code.products(code.hot_loop)
        outside = len(code.whole) - len(code.hot_loop)
        figures["per_output"] = outside * workgroups * size / subject.outputs
        figures["per_product"] = len(code.hot_loop) / max(len(products), 1)
        figures["half"] = sum(map(machine_code.is_half, products)) / max(len(products), 1)
    known = {name: value for name, value in figures.items() if value is not None}
    return Row(subject, known, {"spvasm": dispatch.assembly, **compiled.listings})


def summary(rows: Sequence[Row]) -> dict[str, float]:
    """The worst registers, occupancy and spills of all rows; else medians over the dense rows."""
    result = {}
    for name in FIGURES:
        counted = [row for row in rows if name in _WORST or row.subject.is_dense]
        values = [row.figures[name] for row in counted if name in row.figures]
        if name == "per_output" and any(values):  # Code without a loop has nothing outside it.
            values = [value for value in values if value]
        if values:
            result[name] = _WORST.get(name, statistics.median)(values)
    return result
