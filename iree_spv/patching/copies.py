"""The kernels that cut a patch from whole tensors and paste its results into them.

They find the patch's place as `bundle.patches.overlays` does, so a runtime only counts patches.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from iree_spv import sizes, spirv
from iree_spv.bundle.model import (
    OFFSET_ALIGNMENT,
    Binding,
    Buffer,
    Bundle,
    Copies,
    CutPort,
    DispatchCommand,
    DispatchRows,
    Patching,
    Shader,
    padded_bytes,
)
from iree_spv.bundle.patches import POSITION_BYTES, Shape
from iree_spv.bundle.table import Table, dims_of
from iree_spv.dtypes import DType
from iree_spv.index import Index, ceil_div, delinearize, minimum, variable
from iree_spv.ir.expr import Expr, all_of, apply, compare, position, select, within
from iree_spv.kernel import ir
from iree_spv.kernel.ir import FlatArray, Kernel, Space
from iree_spv.target import Target

_PORTABLE_RANGE = 2**27  # Every Vulkan device binds this many bytes.
_INVOCATIONS = 128
_UNITS = {1: DType.i8, 2: DType.i16, 4: DType.i32}  # Integers keep every bit.
_POSITION = FlatArray("position", DType.i32, POSITION_BYTES // 4, Space.INPUT)


def add_copies(bundle: Bundle, target: Target, shapes: Sequence[Shape] = ()) -> Bundle:
    """With ranges, `shapes` are those of the graph's inputs and results."""
    assert bundle.patching
    section = min(target.max_buffer_range, _PORTABLE_RANGE) // OFFSET_ALIGNMENT * OFFSET_ALIGNMENT
    dispatches: list[DispatchCommand] = []
    for port in bundle.patching.ports:
        buffer = bundle.buffers[port.buffer]
        buffer = replace(buffer, shape=shapes[port.buffer]) if bundle.ranges else buffer
        for part, kernel in _kernels(bundle.patching, port, buffer, section, target):
            name = f"patch_{len(dispatches)}_{kernel.name}"
            module = spirv.emit(replace(kernel, name=name), target)
            binary, size = spirv.assemble(module.assembly), (kernel.workgroup_size, 1, 1)
            shader = Shader(name, module.assembly, binary, size, features=module.features)
            copy = DispatchCommand(name, shader, (part,), kernel.workgroup_count)
            dispatches.append(replace(copy, push_constants=module.push_constants))
    bundle = replace(bundle, copies=Copies(section, tuple(dispatches)))
    if (ranges := bundle.ranges) is None:
        return bundle
    dims, symbols = dims_of(shapes[: len(bundle.inputs)])
    table = Table(dims, ranges.rows, symbols)
    launches = (*ranges.launches, *(DispatchRows.of(it, table) for it in dispatches))
    ranges = replace(ranges, rows=tuple(table.rows), launches=launches)
    return replace(bundle, ranges=ranges).at([it.shape for it in bundle.inputs])


def _kernels(
    patching: Patching, port: CutPort, buffer: Buffer, section_bytes: int, target: Target
) -> Iterator[tuple[Binding, Kernel]]:
    """One for each range of the port's buffer that can be bound. An invocation moves a unit."""
    last = max(it.axis for it in port.axes)
    is_paste = buffer.kind == "output"
    # What follows the last cut axis moves as one run of bytes: an RGBA pixel is a word.
    run = math.prod(buffer.shape[last + 1 :]) * buffer.dtype.itemsize
    unit = _UNITS[math.gcd(sizes.divisor(run), 4)]
    shape = (*buffer.shape[: last + 1], run // unit.itemsize)
    spaces = (Space.INPUT, Space.OUTPUT) if is_paste else (Space.OUTPUT, Space.INPUT)
    section = FlatArray("section", unit, section_bytes // unit.itemsize, spaces[1])
    invocations, most = min(_INVOCATIONS, target.max_invocations), target.max_workgroup_count
    for start in range(0, sizes.largest(math.prod(shape)), section.size):
        patch = FlatArray("patch", unit, min(section.size, math.prod(shape) - start), spaces[0])
        workgroups = ceil_div(patch.size, invocations)
        rows = ceil_div(sizes.largest(workgroups), most[0])
        count = (ceil_div(workgroups, rows), 1, rows)
        x, y, z = map(variable, ir.WORKGROUP_IDS, (count[0], most[1], rows))
        point = (z * count[0] + x) * invocations + variable(ir.INVOCATION_ID, invocations)
        here = minimum(point, patch.size - 1)
        place, kept = _in_whole(patching, port, shape, delinearize(here + start, shape))
        place = apply("subi", place, apply("muli", position(y), _word(section.size)))
        in_section = compare("ult", place, _word(section.size))
        guard = all_of([within(point, patch.size), in_section, *(kept if is_paste else ())])
        ends = [(patch, position(here)), (section, select(in_section, place, _word(0)))]
        source, sink = ends if is_paste else ends[::-1]
        name = "paste" if is_paste else "cut"
        body = (ir.Store(*sink, ir.load(*source), guard),)
        comment = (f"{name} a patch of {buffer.name}",)
        size = padded_bytes(patch.size * unit.itemsize)
        yield (
            Binding(port.buffer, start * unit.itemsize, size, not is_paste),
            Kernel(name, comment, (patch, section, _POSITION), (), invocations, count, None, body),
        )


def _in_whole(
    patching: Patching, port: CutPort, shape: tuple[int, ...], indices: tuple[Index, ...]
) -> tuple[Expr, list[Expr]]:
    """An element's offset in the whole tensor, and the conditions under which a result is kept."""
    extents, places, kept = list(map(_word, shape)), list(map(position, indices)), []
    for k, it in enumerate(port.axes):
        number, size = (ir.load(_POSITION, _word(2 * k + n)) for n in range(2))
        # All in elements of this tensor: from patch to patch, and where the last one starts.
        step = _word(patching.step[k] // patching.stride[k] * it.growth)
        patch = _word(patching.size[k])
        beyond = apply("subi", apply("maxui", size, patch), patch)
        strides = apply("divui", beyond, _word(patching.stride[k]))
        last = apply("muli", strides, _word(it.growth))
        unmoved, valid = apply("muli", number, step), _word(shape[it.axis] - it.margin)
        inside = places[it.axis]
        places[it.axis] = apply("addi", apply("minui", unmoved, last), inside)
        extents[it.axis] = apply("addi", extents[it.axis], last)
        # From where the patch before it stopped, and up to the margin unless it is the last.
        first = apply("addi", apply("subi", unmoved, step), valid)
        kept += [
            apply("ori", compare("eq", number, _word(0)), compare("uge", places[it.axis], first)),
            apply("ori", compare("uge", unmoved, last), compare("ult", inside, valid)),
        ]
    offset = _word(0)
    for extent, place in zip(extents, places, strict=True):
        offset = apply("addi", apply("muli", offset, extent), place)
    return offset, kept


def _word(value: int) -> Expr:
    return position(value)
