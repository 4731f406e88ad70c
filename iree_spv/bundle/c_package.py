"""A bundle as a CMake project: the C library under the model's name, its tables, and an example.

The library's sources are in iree_spv/c. Their file names and symbols begin with NAME, which is
replaced, so that any number of models can be linked into one program.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from iree_spv.bundle.c_text import element_type, row, size_and_crc32, string
from iree_spv.bundle.manifest import WEIGHTS, file_contents, slot_bytes
from iree_spv.bundle.model import (
    OFFSET_ALIGNMENT,
    SIZE_ALIGNMENT,
    Binding,
    Buffer,
    Bundle,
    CutPort,
    DispatchCommand,
)
from iree_spv.bundle.patches import POSITION_BYTES
from iree_spv.bundle.requirements import LIMITS, requirements_of
from iree_spv.bundle.slabs import WORK_PER_CORE, slabs
from iree_spv.bundle.table import Table
from iree_spv.errors import BundleError
from iree_spv.index import round_up
from iree_spv.target import COMPONENT_TYPES

SOURCES = Path(__file__).parent.parent / "c"

# NAME.h would hide another header, or the target NAME would mean something else to CMake.
_RESERVED = re.compile(
    "assert|complex|ctype|endian|errno|features|fenv|float|inttypes|limits|locale|malloc|math|"
    "memory|signal|std(arg|bool|def|int|io|lib)|strings?|threads|time|wchar|vulkan|iree_spv.*|"
    "alloca|bundle|fcntl|unistd|windows|c|m|dl|rt|pthread|"
    "all|clean|debug|depend|general|help|install|optimized|package|private|public|test",
    re.IGNORECASE,
)
_WORDS_PER_LINE = 8
_MATRIX_ALIGNMENT = 16  # Of a cooperative matrix's address: VUID-RuntimeSpirv-...-08986.
_MAX_RANK = 16  # As in iree_spv.h.
# Steps are sized for the smallest GPUs. No barrier parts them, so a large one runs many at once.
_CORES = 4
_STEP_WORK = _CORES * WORK_PER_CORE


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise BundleError(
            f"{name!r} cannot name a C package: use a letter, then up to 63 letters, digits or _"
        )
    if _RESERVED.fullmatch(name):
        raise BundleError(
            f"C or CMake has a use for the name {name!r}: choose one like {'my_' + name!r}"
        )


def c_package(bundle: Bundle, name: str) -> dict[str, str]:
    """The files to add to the bundle's folder, by name."""
    check_name(name)

    def named(text: str) -> str:
        return re.sub(r"\bNAME(?![A-Za-z])", name, text)

    sources = (path for path in sorted(SOURCES.iterdir()) if path.suffix in (".c", ".h", ".txt"))
    files = {named(path.name): named(path.read_text("utf-8")) for path in sources}
    files[f"{name}_tables.c"] = _tables(bundle, name)
    if WEIGHTS not in file_contents(bundle):  # So that every model is created alike.
        files[WEIGHTS] = ""
    return files


def _tables(bundle: Bundle, name: str) -> str:
    """The definitions that NAME_internal.h declares."""
    buffers, groups, needs = bundle.buffers, bundle.allocations(), requirements_of(bundle)
    inputs, outputs = (
        [k for k, it in enumerate(buffers) if it.kind == kind] for kind in ("input", "output")
    )
    ports = {index: number for number, index in enumerate(inputs + outputs)}
    if any(len(group) > 1 and group[0] in ports for group in groups):
        raise BundleError("a C package cannot hold a shader that works in place: use --c-header")
    cuts = {port.buffer: port for port in bundle.patching.ports} if bundle.patching else {}
    sources = {outputs[it.result]: (len(inputs) + it.source, it.axis) for it in bundle.counts}
    group_of = {index: number for number, group in enumerate(groups) for index in group}
    shaders = {shader: number for number, shader in enumerate(bundle.shaders)}
    coded = _coded(bundle)
    sizes, launched, position = coded.sizes, list(coded.bundle.dispatches), Binding(0, 0, 0, False)
    if cuts:
        # The position lies behind the first patch, and the whole tensors get further rows.
        start = round_up(sizes[group_of[min(cuts)]], OFFSET_ALIGNMENT)
        position = Binding(min(cuts), start, POSITION_BYTES, False)
        sizes[group_of[position.buffer]] = start + position.size
        group_of |= {len(buffers) + k: len(groups) + k for k in range(len(cuts))}
        launched = _with_copies(coded.bundle, position)
    users = {it.shader: it for it in launched}
    for_matrices = {
        it.buffer for each in launched if each.shader.matrix_shapes for it in each.bindings
    }
    with_base = {it.shader for it in bundle.copies.dispatches} if bundle.copies else set()
    with_base |= {
        it.shader for it in bundle.dispatches if bundle.ranges or slabs(it, _CORES, _STEP_WORK)[1:]
    }

    def buffer_row(group: Sequence[int], size: int) -> str:
        first = group[0]
        weights = slot_bytes(buffers[first]) if buffers[first].kind == "constant" else 0
        port = ports[first] if first in ports and first not in cuts else "NONE"
        return row(size, weights, port)

    def range_row(binding: Binding) -> str:
        return row(group_of[binding.buffer], binding.offset, binding.size)

    ranges: list[str] = []
    numbers: list[int] = []
    dispatches, port_rows, given = [], [], 0
    for it in launched:
        is_copy = any(each.buffer >= len(buffers) for each in it.bindings)
        whole = ports[it.bindings[0].buffer] if is_copy else "NONE"
        firsts, work = (len(ranges), len(numbers)), (row(*it.workgroup_count), it.flops)
        dispatches.append(row(shaders[it.shader], *firsts, whole, int(it.barrier), *work))
        ranges += map(range_row, it.bindings)
        numbers += it.push_constants
    for k in ports:
        shape = coded.bundle.buffers[k].shape
        is_given = k in inputs and not cuts and min(shape, default=0) < 0
        places = f"{len(numbers)}, {given if is_given else 'NONE'}"
        port_rows.append(
            _port_row(buffers[k], places, cuts.get(k), k in for_matrices, sources.get(k))
        )
        numbers += shape
        given += len(shape) * is_given
    tables = {
        ("struct {}_matrix_row", "matrices"): [
            row(
                it.m,
                it.n,
                it.k,
                COMPONENT_TYPES[it.operand],
                COMPONENT_TYPES[it.accumulator],
                string(f"{it.m}x{it.n}x{it.k} matrices of {it.operand} into {it.accumulator}"),
            )
            for it in needs.matrix_shapes
        ],
        ("struct {}_buffer_row", "buffers"): [
            *map(buffer_row, groups, sizes),
            *(row(0, 0, ports[k]) for k in cuts),
        ],
        ("struct {}_shader_row", "shaders"): [
            row(
                f"code_{k}",
                f"sizeof code_{k}",
                string(it.entry_point),
                len(users[it].bindings),
                len(users[it].push_constants),
                it.subgroup_size or 0,
                int(it in with_base),
            )
            for it, k in shaders.items()
        ],
        ("struct {}_range_row", "ranges"): ranges,
        ("struct {}_dispatch_row", "dispatches"): dispatches,
        ("struct {}_size_row", "sizes"): coded.rows,
        ("{}_number", "numbers"): list(map(str, numbers)),
        ("iree_spv_range", "axes"): coded.axes,
        ("struct {}_port_row", "ports"): port_rows,
    }
    patching = bundle.patching
    patch, stride, step = (patching.size, patching.stride, patching.step) if patching else [()] * 3
    section_bytes = bundle.copies.section_bytes if bundle.copies else 0
    weights_bytes, crc32 = size_and_crc32(file_contents(bundle).get(WEIGHTS, ()))
    features = [*needs.features, *["subgroup_size"] * bool(needs.subgroup_size)]
    uses = " | ".join(f"USES_{feature.upper()}" for feature in features) or 0
    counts = (len(inputs), len(outputs), weights_bytes, len(patch))
    limits = (getattr(needs, limit) for limit in LIMITS)
    fields = [
        row(
            string(bundle.function),
            string(bundle.target),
            *counts,
            _numbers(patch),
            _numbers(stride),
        ),
        f"{_numbers(step)}, {range_row(position)}, {section_bytes}, {crc32}",
        f"{_CORES}, {_STEP_WORK}",
        row(uses, needs.subgroup_size or 0, row(*needs.workgroup_count), *limits),
        ", ".join(str(len(rows)) for (_, plural), rows in tables.items() if plural != "ports"),
        ", ".join(plural if rows else "NULL" for (_, plural), rows in tables.items()),
    ]
    sections = [
        "/* The model: its shaders and commands. Written by iree_spv. */",
        f'#include "{name}_internal.h"\n',
        *(_code(number, shader.name, shader.spirv) for shader, number in shaders.items()),
        *(
            _definition(f"{kind.format(name)} {plural}[]", rows)
            for (kind, plural), rows in tables.items()
            if rows
        ),
        _definition(f"struct {name}_tables tables", fields),
        f"const struct {name}_tables *{name}_get_tables(void) {{ return &tables; }}\n",
    ]
    return "\n".join(sections)


@dataclass(frozen=True)
class _Coded:
    """A bundle whose numbers are NAME_numbers, with the rows that the negative ones name."""

    bundle: Bundle
    sizes: list[int]  # The bytes of each allocation.
    rows: list[str]
    axes: list[str]


def _coded(bundle: Bundle) -> _Coded:
    groups, largest = bundle.allocations(), bundle.largest.buffers
    sizes = [max(largest[index].size_bytes for index in group) for group in groups]
    if (ranges := bundle.ranges) is None:
        return _Coded(bundle, sizes, [], [])
    table = Table(ranges.dims, ranges.rows)

    def code(number: int) -> int:
        low, high = table.bounds[number]
        return low if low == high >= 0 else ~number

    def bytes_of(index: int) -> int:
        itemsize = table.const(bundle.buffers[index].dtype.itemsize)
        exact = table.apply("mul", itemsize, *ranges.shapes[index])
        return table.round_up(table.apply("max", exact, table.const(1)), SIZE_ALIGNMENT)

    if not bundle.patching:  # With patches, all bindings share memory for the largest.
        sizes = [code(table.apply("max", *map(bytes_of, group))) for group in groups]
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
        row(f"ROW_{name.upper()}", places[left] if name == "dim" else left, *right or [0])
        for name, left, *right in table.rows
    ]
    coded = bundle.filled(list(map(code, range(len(ranges.rows)))))
    return _Coded(coded, sizes, rows, [row(*it) for it in axes.values()])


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


def _port_row(
    buffer: Buffer,
    places: str,
    cut: CutPort | None,
    is_for_matrices: bool,
    count: tuple[int, int] | None,
) -> str:
    itemsize, shape = buffer.dtype.itemsize, buffer.shape
    if len(shape) > _MAX_RANK:
        raise BundleError(f"{buffer.name!r} has over {_MAX_RANK} axes: reshape it for a C package")
    sizes = (itemsize, len(shape), _numbers(shape), math.prod(shape) * itemsize, buffer.size_bytes)
    tensor = row(string(buffer.name), string(element_type(buffer)), *sizes)
    axes = [row(it.axis, it.growth) for it in cut.axes] if cut else [row(0, 0)]
    alignment = _MATRIX_ALIGNMENT if is_for_matrices and not cut else 1
    return row(tensor, places, alignment, int(bool(cut)), row(*axes), *(count or ("NONE", 0)))


def _numbers(values: Sequence[int]) -> str:
    """C99 has no empty initializer."""
    return row(*values or [0])


def _code(number: int, shader: str, spirv: bytes) -> str:
    words = [f"{word:#x}" for (word,) in struct.iter_unpack("<I", spirv)]
    lines = [
        ", ".join(words[k : k + _WORDS_PER_LINE]) for k in range(0, len(words), _WORDS_PER_LINE)
    ]
    return f"/* {shader}.spv */\n" + _definition(f"uint32_t code_{number}[]", lines)


def _definition(declarator: str, lines: Sequence[str]) -> str:
    body = "".join(f"  {line},\n" for line in lines)
    return f"static const {declarator} = {{\n{body}}};\n"
