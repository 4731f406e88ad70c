"""A bundle as the plain tables that the C library reads.

Each class has the fields of its structure in NAME_internal.h, in their order. A list stands for a
count and a pointer. Both bundle.h and the C package are printed from these.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import NamedTuple

from iree_spv.bundle.manifest import WEIGHTS, Chunks, file_contents, slot_bytes
from iree_spv.bundle.model import (
    OFFSET_ALIGNMENT,
    SIZE_ALIGNMENT,
    Binding,
    Buffer,
    Bundle,
    DispatchCommand,
    Shader,
)
from iree_spv.bundle.patches import POSITION_BYTES
from iree_spv.bundle.requirements import DEVICES, LIMITS, requirements_of
from iree_spv.bundle.slabs import WORK_PER_CORE, slabs
from iree_spv.bundle.table import OPERATIONS, Table
from iree_spv.dtypes import PIXELS, DType
from iree_spv.index import round_up
from iree_spv.target import COMPONENT_TYPES

NONE = 2**32 - 1
FEATURE_BITS = (  # As `enum feature`.
    *("subgroup_basic", "subgroup_vote", "subgroup_arithmetic", "subgroup_ballot"),
    *("subgroup_shuffle", "subgroup_shuffle_relative", "subgroup_clustered", "subgroup_quad"),
    *("storage8", "storage16", "int8", "int16", "int64", "float16", "float64"),
    *("float_controls", "float_controls64", "round_to_even16", "denormals16"),
    *("memory_model", "integer_dot_product", "cooperative_matrix", "subgroup_size"),
)
ROW_OPERATIONS = ("const", "dim", *OPERATIONS)  # As `enum size_operation`.
TEXELS = {"rgba8": DType.i8, "bgra8": DType.i8, "rgba16": DType.f16}  # As `enum texel`.
_MATRIX_ALIGNMENT = 16  # Of a cooperative matrix's address: VUID-RuntimeSpirv-...-08986.
# Steps are sized for the smallest GPUs. No barrier parts them, so a large one runs many at once.
_CORES = 4
_STEP_WORK = _CORES * WORK_PER_CORE

Numbers = tuple[int, ...]  # An array in place. C fills what is left of it with zeros.
Conversions = Mapping[tuple[str, str], Shader]  # From one kind of texel to another.


class Info(NamedTuple):
    function: str
    target: str
    input_count: int
    output_count: int
    weights_bytes: int
    patch_rank: int
    patch: Numbers
    stride: Numbers


class Tensor(NamedTuple):
    name: str
    type: str
    element_bytes: int
    rank: int
    shape: Numbers
    bytes: int
    buffer_bytes: int


class MatrixRow(NamedTuple):
    m: int
    n: int
    k: int
    operand: int
    accumulator: int
    description: str


class PortRow(NamedTuple):
    tensor: Tensor
    first_extent: int
    first_size: int
    alignment: int
    is_cut: int
    cuts: tuple[Numbers, ...]
    count_port: int
    counted_axis: int
    is_image: int
    conversions: Numbers


class BufferRow(NamedTuple):
    bytes: int
    weights_bytes: int
    port: int
    setup_port: int


class ShaderRow(NamedTuple):
    code: bytes
    code_bytes: int
    entry_point: str
    binding_count: int
    push_count: int
    subgroup_size: int
    has_base: int


class RangeRow(NamedTuple):
    buffer: int
    offset: int
    bytes: int


class DispatchRow(NamedTuple):
    shader: int
    first_range: int
    first_push_constant: int
    whole: int
    barrier: int
    workgroups: Numbers
    flops: int


class Needs(NamedTuple):
    features: int
    subgroup_size: int
    workgroups: Numbers
    invocations: int
    shared_bytes: int
    bindings: int
    buffer_range: int
    allocation: int
    loop_trips: int


class Tables(NamedTuple):
    info: Info
    target: str
    vendor: int
    device_mark: str | None
    pitch: Numbers
    position: RangeRow
    section_bytes: int
    weights_crc32: int
    step_cores: int
    step_work: int
    once: int
    needs: Needs
    matrices: list[MatrixRow]
    buffers: list[BufferRow]
    shaders: list[ShaderRow]
    ranges: list[RangeRow]
    dispatches: list[DispatchRow]
    sizes: list[Numbers]
    numbers: list[int]
    axes: list[Numbers]
    ports: list[PortRow]
    setups: list[Tables]


def tables_of(bundle: Bundle, conversions: Conversions | None = None) -> list[Tables]:
    """For each variant. Only with `conversions` may a tensor be a VkImage."""
    weights = size_and_crc32(file_contents(bundle).get(WEIGHTS, ()))
    targets = ", ".join(it.target for it in bundle.variants)
    return [_tables(it, targets, *weights, conversions or {}) for it in bundle.variants]


def size_and_crc32(chunks: Chunks) -> tuple[int, int]:
    size = checksum = 0
    for chunk in chunks:
        size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return size, checksum


def tensor_of(buffer: Buffer) -> Tensor:
    itemsize, shape = buffer.dtype.itemsize, buffer.shape
    element = f"u{buffer.dtype}" if buffer.numpy_dtype.kind == "u" else str(buffer.dtype)
    sizes = math.prod(shape) * itemsize, buffer.size_bytes
    return Tensor(buffer.name, element, itemsize, len(shape), shape, *sizes)


def _tables(
    bundle: Bundle, targets: str, weights_bytes: int, crc32: int, conversions: Conversions
) -> Tables:
    buffers, groups, needs = bundle.buffers, bundle.allocations(), requirements_of(bundle)
    inputs, outputs, constants = (
        [k for k, it in enumerate(buffers) if it.kind == kind]
        for kind in ("input", "output", "constant")
    )
    ports = {index: number for number, index in enumerate(inputs + outputs)}
    cuts = {port.buffer: port for port in bundle.patching.ports} if bundle.patching else {}
    sources = {outputs[it.result]: (len(inputs) + it.source, it.axis) for it in bundle.counts}
    group_of = {index: number for number, group in enumerate(groups) for index in group}
    shaders = {shader: number for number, shader in enumerate(bundle.shaders)}
    coded, sizes, size_rows, axes = _coded(bundle)
    launched, position = list(coded.dispatches), RangeRow(0, 0, 0)
    if cuts:
        # The position lies behind the first patch, and the whole tensors get further rows.
        first = group_of[min(cuts)]
        position = RangeRow(first, round_up(sizes[first], OFFSET_ALIGNMENT), POSITION_BYTES)
        sizes[first] = position.offset + position.bytes
        group_of |= {len(buffers) + k: len(groups) + k for k in range(len(cuts))}
        launched = _with_copies(coded, Binding(min(cuts), position.offset, position.bytes, False))
    arguments = {it.shader: (len(it.bindings), len(it.push_constants)) for it in launched}
    arguments |= dict.fromkeys(conversions.values(), (2, 0))
    for_matrices = {
        it.buffer for each in launched if each.shader.matrix_shapes for it in each.bindings
    }
    with_base = {it.shader for it in bundle.copies.dispatches} if bundle.copies else set()
    with_base |= {
        it.shader for it in bundle.dispatches if bundle.ranges or slabs(it, _CORES, _STEP_WORK)[1:]
    }

    def buffer_row(group: Sequence[int], size: int) -> BufferRow:
        first = group[0]
        weights = 0 if buffers[first].data is None else slot_bytes(buffers[first])
        port = ports[first] if first in ports and first not in cuts else NONE
        is_made = bundle.weights and first in constants
        return BufferRow(size, weights, port, constants.index(first) if is_made else NONE)

    def conversion(port: Buffer, texel: str) -> int:
        """The number of its shader, which follows the bundle's."""
        own = f"rgba{port.dtype.bits}"
        shader = conversions.get((texel, own) if port.kind == "input" else (own, texel))
        return shaders.setdefault(shader, len(shaders)) if shader else NONE

    ranges: list[RangeRow] = []
    numbers: list[int] = []
    dispatches, port_rows, given = [], [], 0
    for it in launched:
        is_copy = any(each.buffer >= len(buffers) for each in it.bindings)
        whole = ports[it.bindings[0].buffer] if is_copy else NONE
        firsts, work = (len(ranges), len(numbers)), (it.workgroup_count, it.flops)
        dispatches.append(DispatchRow(shaders[it.shader], *firsts, whole, int(it.barrier), *work))
        ranges += (RangeRow(group_of[each.buffer], each.offset, each.size) for each in it.bindings)
        numbers += it.push_constants
    for k in ports:
        shape, cut = coded.buffers[k].shape, cuts.get(k)
        is_given = k in inputs and not cuts and min(shape, default=0) < 0
        is_image = bool(conversions) and buffers[k].layout == PIXELS
        port_rows.append(
            PortRow(
                tensor_of(buffers[k]),
                len(numbers),
                given if is_given else NONE,
                _MATRIX_ALIGNMENT if k in for_matrices and not cut else 1,
                int(bool(cut)),
                tuple((it.axis, it.growth) for it in cut.axes) if cut else ((0, 0),),
                *sources.get(k, (NONE, 0)),
                int(is_image),
                tuple(conversion(buffers[k], it) if is_image else NONE for it in TEXELS),
            )
        )
        numbers += shape
        given += len(shape) * is_given
    patching = bundle.patching
    patch, stride, step = (patching.size, patching.stride, patching.step) if patching else [()] * 3
    counts = len(inputs), len(outputs), weights_bytes, len(patch)
    features = [*needs.features, *["subgroup_size"] * bool(needs.subgroup_size)]
    return Tables(
        Info(bundle.function, targets, *counts, patch, stride),
        bundle.target,
        *DEVICES.get(bundle.target, (0, None)),
        step,
        position,
        bundle.copies.section_bytes if bundle.copies else 0,
        crc32,
        _CORES,
        _STEP_WORK,
        0 if patching else bundle.once,  # With patches, bindings of all sizes share their memory.
        Needs(
            sum(1 << FEATURE_BITS.index(it) for it in features),
            needs.subgroup_size or 0,
            needs.workgroup_count,
            *(getattr(needs, limit) for limit in LIMITS),
        ),
        [
            MatrixRow(
                *(it.m, it.n, it.k, COMPONENT_TYPES[it.operand], COMPONENT_TYPES[it.accumulator]),
                f"{it.m}x{it.n}x{it.k} matrices of {it.operand} into {it.accumulator}",
            )
            for it in needs.matrix_shapes
        ],
        [*map(buffer_row, groups, sizes), *(BufferRow(0, 0, ports[k], NONE) for k in cuts)],
        [
            ShaderRow(
                it.spirv,
                len(it.spirv),
                it.entry_point,
                *arguments[it],
                it.subgroup_size or 0,
                int(it in with_base),
            )
            for it in shaders
        ],
        ranges,
        dispatches,
        size_rows,
        numbers,
        axes,
        port_rows,
        [_tables(setup, targets, weights_bytes, crc32, {})] if (setup := bundle.setup) else [],
    )


def _coded(bundle: Bundle) -> tuple[Bundle, list[int], list[Numbers], list[Numbers]]:
    """The bundle and the bytes of each allocation in NAME_numbers; the rows that the negative ones
    name; and the axes with ranges."""
    groups, largest = bundle.allocations(), bundle.largest.buffers
    sizes = [max(largest[index].size_bytes for index in group) for group in groups]
    if (ranges := bundle.ranges) is None:
        return bundle, sizes, [], []
    table = Table(ranges.dims, ranges.rows)

    def code(number: int) -> int:
        low, high = table.bounds[number]
        return low if low == high >= 0 else ~number

    def bytes_of(index: int) -> int:
        itemsize = table.const(bundle.buffers[index].dtype.itemsize)
        exact = table.apply("mul", itemsize, *ranges.shapes[index])
        return table.round_up(table.apply("max", exact, table.const(1)), SIZE_ALIGNMENT)

    if not bundle.patching:  # With patches, all bindings share memory for the largest.
        # A row makes a buffer the binding's own, as a kept one must be even if its size is fixed.
        kept, own = bundle.kept, [table.apply("max", *map(bytes_of, group)) for group in groups]
        sizes = [
            ~it if group[0] in kept else code(it) for group, it in zip(groups, own, strict=True)
        ]
    shapes = (
        it for it, buffer in zip(ranges.shapes, largest, strict=True) if buffer.kind == "input"
    )
    axes = {
        (number, axis): (number, axis, *table.bounds[it], 0)
        for number, shape in enumerate(shapes)
        for axis, it in enumerate(shape)
        if code(it) < 0
    } | {(it.input, it.axis): astuple(it) for it in ranges.dims}
    places = [[*axes].index((it.input, it.axis)) for it in ranges.dims]
    rows = [
        (ROW_OPERATIONS.index(name), places[left] if name == "dim" else left, *(right or [0]))
        for name, left, *right in table.rows
    ]
    return bundle.filled(list(map(code, range(len(ranges.rows))))), sizes, rows, [*axes.values()]


def _with_copies(bundle: Bundle, position: Binding) -> list[DispatchCommand]:
    """The dispatches of one patch, in order. The library gives each section its range."""
    assert bundle.patching and bundle.copies
    wholes = {it.buffer: len(bundle.buffers) + k for k, it in enumerate(bundle.patching.ports)}
    by_kind: dict[str, list[DispatchCommand]] = {"input": [], "output": []}
    for it in bundle.copies.dispatches:
        (part,) = it.bindings
        section = Binding(wholes[part.buffer], 0, 0, not part.writes)
        bound = replace(it, bindings=(part, section, position), barrier=True)
        by_kind[bundle.buffers[part.buffer].kind].append(bound)
    first = [replace(it, barrier=True) for it in bundle.dispatches[:1]]
    return [*by_kind["input"], *first, *bundle.dispatches[1:], *by_kind["output"]]
