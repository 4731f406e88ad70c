"""What ONNX's ops do with sizes, for a `Tracer`.

Most converters need no rule: they build the same ops at every size, and `known` stops those that
would read a number which varies. An op has a rule if it makes or takes such numbers, or compares an
extent with a number of the source's, as Slice does when it clamps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from iree_spv.frontend.layers.value import Value
from iree_spv.frontend.onnx.node import Call, Datum, Node
from iree_spv.frontend.sizes import TRACER, Size, Tracer, Unproven
from iree_spv.ir.graph import MAX_ELEMENTS


@contextmanager
def traced(node: Node, values: Mapping[str, Datum]) -> Iterator[None]:
    """Around a node's conversion, which adds its results to `values`."""
    if not (tracer := TRACER.get(None)):
        yield
        return
    rule, varying = _RULES.get(node.schema.name, (None, ""))
    try:
        tensors = {x: v.tensor for x in node.inputs if isinstance(v := values.get(x), Value)}
        extents = [tracer.extents(tensor) for tensor in tensors.values()]
        static = node.static_inputs
        tracer.permitted = [tensors[static[name]] for name in varying.split() if name in static]
        yield
        if rule:
            rule(_Site(Call(node, values), tracer, extents[0]))
    except Unproven as failure:
        raise Unproven(
            failure.layer or f"{node.schema.name} {node.label!r}", failure.reason
        ) from None
    finally:
        tracer.permitted = ()


@dataclass(frozen=True)
class _Site:
    call: Call
    tracer: Tracer
    extents: list[Size]  # Of the first input.

    def value(self, name: str) -> Value:
        found = self.call.values[name]
        assert isinstance(found, Value)
        return found

    @property
    def result(self) -> Value:
        return self.value(self.call.node.outputs[0])

    def sizes(self, name: str) -> list[Size]:
        """An attribute or a static input."""
        given = self.call.node.static_inputs.get(name)
        found = self.tracer.contents(self.value(given).tensor) if given else None
        return found or [Size.of(number) for number in self.call.integers(name)]


def _shape(site: _Site) -> None:
    part = slice(site.call.get("start"), site.call.get("end"))
    site.tracer.declare_contents(site.result.tensor, site.extents[part])


def _size(site: _Site) -> None:
    site.tracer.declare_contents(site.result.tensor, [math.prod(site.extents, start=Size.of(1))])


def _constant_of_shape(site: _Site) -> None:
    site.tracer.declare_extents(site.result.tensor, site.sizes("input"))


def _expand(site: _Site) -> None:
    given = site.sizes("shape")
    ones = [Size.of(1)] * (site.result.rank - len(given))
    site.tracer.declare_extents(site.result.tensor, ones + given)


def _tile(site: _Site) -> None:
    extents = list(map(Size.__mul__, site.extents, site.sizes("repeats")))
    site.tracer.declare_extents(site.result.tensor, extents)


def _slice(site: _Site) -> None:
    """The clamps must fall alike at every size, and an empty slice must stay empty."""
    starts, ends = site.sizes("starts"), site.sizes("ends")
    for axis, *bounds in zip(
        site.call.integers("axes", range(len(ends))), starts, ends, strict=True
    ):
        start, end = (_clamped(bound, site.extents[axis]) for bound in bounds)
        start.minimum(end)


def _clamped(bound: Size, extent: Size) -> Size:
    if not bound.varies and abs(bound.value) >= MAX_ELEMENTS:  # No tensor is as long.
        return extent * (bound >= 0)
    return bound.minimum(extent) if bound >= 0 else bound.maximum(-extent) + extent


def _split(site: _Site) -> None:
    """The count of parts, or the size of all but the last, would change in steps."""
    is_listed = "split" in site.call.node.static_inputs and site.call.op == "Split"
    if site.extents[site.call.get("axis")].varies and not is_listed:
        raise Unproven


def _triangle(site: _Site) -> None:
    if any(extent.varies for extent in site.extents[-2:]):
        raise Unproven(reason="uses positions in the image")


def _resize(site: _Site) -> None:
    """Positions repeat if the scale is the same at every size, and a stride adds whole outputs."""
    call, given = site.call, site.sizes("sizes")
    mapping = call.get("coordinate_transformation_mode")
    for k, axis in enumerate(call.integers("axes", range(len(site.extents)))):
        extent = site.extents[axis]
        if not (extent.varies or (given and given[k].varies)):
            continue
        size = given[k] if given else extent.scaled(np.float32(call.array("scales")[k])).floor()
        if mapping == "align_corners":
            size, extent = size - 1, extent - 1
        is_measured = given or mapping == "align_corners"
        if mapping == "tf_crop_and_resize" or (is_measured and (size / extent).varies):
            raise Unproven


# The rule, and the static inputs that may vary. Where there is no rule, the graph shows them.
_RULES: dict[str, tuple[Callable[[_Site], None] | None, str]] = {
    "Shape": (_shape, ""),
    "Size": (_size, ""),
    "ConstantOfShape": (_constant_of_shape, "input"),
    "Expand": (_expand, "shape"),
    "Tile": (_tile, "repeats"),
    "Reshape": (None, "shape"),
    "Slice": (_slice, "starts ends"),
    "Split": (_split, "split"),
    "SplitToSequence": (_split, ""),
    "Trilu": (_triangle, ""),
    "Resize": (_resize, "sizes"),
    "Upsample": (_resize, ""),
}
