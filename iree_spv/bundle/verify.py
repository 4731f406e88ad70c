"""Checks that a bundle's parts agree, so that running it keeps to Vulkan's rules."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from iree_spv.bundle.model import (
    MOST_PUSH_CONSTANTS,
    OFFSET_ALIGNMENT,
    Bundle,
    Copies,
    DispatchCommand,
    Patching,
    Ranges,
    Shader,
)
from iree_spv.bundle.patches import COPY_BINDINGS
from iree_spv.bundle.reflect import Interface, reflect
from iree_spv.dtypes import COMPONENTS, PIXELS, DType
from iree_spv.errors import BundleError, InputError
from iree_spv.target import FEATURES

_MOST_BYTES = 2**48


def verify(bundle: Bundle) -> None:
    """Raises BundleError for the first fault."""
    shaders, variants = bundle.stored_shaders, bundle.variants
    names = {shader.name.lower() for shader in shaders}  # Some file systems ignore case.
    _require(len(names) == len(shaders), "two shaders have the same name")
    interfaces = {shader: _verify_shader(shader) for shader in shaders}
    _require(all(it.kind == "constant" for it in bundle.weights), "the weights are no constants")
    _require(len({it.target for it in variants}) == len(variants), "two variants have one target")
    for variant in variants:
        _verify_function(variant, interfaces)
        if setup := variant.setup:
            _verify_function(setup, interfaces)
        packed = {it.buffer for each in variant.packing for it in each.bindings if it.writes}
        made = range(len(bundle.weights), len(setup.buffers) if setup else 0)
        is_whole = packed == set(made) and bool(setup or not variant.packing)
        _require(is_whole, f"the packing for {variant.target!r} does not fit its constants")
        is_alike = _shared_part(variant) == _shared_part(bundle)
        _require(is_alike, f"the variant {variant.target!r} is another function than the first")


def _shared_part(bundle: Bundle) -> object:
    ports = [
        (it.name, it.kind, it.dtype, it.shape, it.unsigned, it.layout)
        for it in bundle.buffers
        if it.kind in ("input", "output")
    ]
    dims = bundle.ranges and bundle.ranges.dims
    return ports, dims, bundle.patching, bool(bundle.copies), bundle.counts, bundle.weights


def _verify_function(bundle: Bundle, interfaces: Mapping[Shader, Interface]) -> None:
    if bundle.ranges:
        _verify_ranges(bundle, bundle.ranges)
    for buffer in bundle.largest.buffers:
        what = f"buffer {buffer.name!r}"
        extents = math.prod(max(extent, 1) for extent in buffer.shape)
        _require(extents * buffer.dtype.itemsize <= _MOST_BYTES, f"{what} is too large")
        if buffer.layout == PIXELS:
            fits = buffer.shape[2:] == (COMPONENTS,) and buffer.numpy_dtype in ("u1", "f2")
            _require(fits, f"{what} does not have the shape and type of an image")
        is_stored = buffer.kind == "constant" and not bundle.weights
        if is_stored or buffer.data is not None:
            size = math.prod(buffer.shape) * buffer.dtype.itemsize
            fits = buffer.data is not None and buffer.data.nbytes == size
            _require(fits and is_stored, f"{what} has contents that do not fit it")
    for group in bundle.allocations():
        kinds = sorted(bundle.buffers[index].kind for index in group)
        legal = len(kinds) == 1 or set(kinds) == {"temporary"} or kinds == ["input", "output"]
        _require(legal, f"pool {bundle.buffers[group[0]].pool} mixes buffers that cannot share")
    verify_memory(bundle)
    for dispatch in bundle.dispatches:
        _verify_bindings(bundle, dispatch, interfaces[dispatch.shader])
    if bundle.counts:
        _verify_counts(bundle)
    if bundle.patching:
        _verify_patching(bundle, bundle.patching)
    if bundle.copies:
        _verify_copies(bundle, bundle.copies, interfaces)


def verify_memory(bundle: Bundle) -> None:
    """What depends on the size, and so is checked again at each."""
    sizes = [buffer.size_bytes for buffer in bundle.buffers]
    for dispatch in bundle.all_dispatches:
        for number, it in enumerate(dispatch.bindings):
            what = f"binding {number} of dispatch {dispatch.name!r}"
            _require(0 <= it.buffer < len(sizes), f"{what} names no buffer")
            inside = 0 <= it.offset < it.offset + it.size <= sizes[it.buffer]
            _require(inside, f"{what} lies outside buffer {bundle.buffers[it.buffer].name!r}")
            aligned = it.offset % OFFSET_ALIGNMENT == 0
            _require(aligned, f"{what} does not start at a multiple of {OFFSET_ALIGNMENT} bytes")
    _verify_barriers(bundle)
    _verify_once(bundle)


def _verify_once(bundle: Bundle) -> None:
    """What a call leaves out gives the same in every call, and no call overwrites it."""
    kept, buffers, once = bundle.kept, bundle.buffers, bundle.once
    read = {it.buffer for each in bundle.dispatches[:once] for it in each.bindings} - kept
    later = {
        it.buffer for each in bundle.all_dispatches[once:] for it in each.bindings if it.writes
    }
    _require(
        once < max(len(bundle.dispatches), 1)
        and all(buffers[k].kind == "constant" for k in read)
        and all(buffers[k].kind == "temporary" and buffers[k].pool is None for k in kept)
        and kept.isdisjoint(later),
        f"its first {once} dispatches cannot run once for all calls",
    )


def _verify_ranges(bundle: Bundle, ranges: Ranges) -> None:
    """The table can be evaluated at every size, and gives the bundle's numbers at its own."""
    whole = all(it.min < it.max and (it.max - it.min) % it.step == 0 for it in ranges.dims)
    _require(whole, "a range of sizes does not lead from its min to its max")
    bounds = ranges.bounds
    try:
        own = bundle.at([it.shape for it in bundle.inputs])
        for dim in ranges.dims:
            row = ranges.shapes[bundle.buffers.index(bundle.inputs[dim.input])][dim.axis]
            _require(ranges.rows[row] == ("dim", ranges.dims.index(dim)), "a dim is not its axis")
        counted = [row for it in ranges.launches for row in (*it.workgroup_count, it.flops)]
        counted += [row for it in ranges.shapes for row in it]
        _require(
            all(bounds[row][0] >= 0 for row in counted), "an extent or a count may be negative"
        )
        for it, rows in zip(bundle.buffers, ranges.shapes, strict=True):
            is_fixed = all(bounds[row][0] == bounds[row][1] for row in rows)
            _require(is_fixed or it.kind != "constant", f"constant {it.name!r} has no fixed size")
    except (InputError, LookupError, ValueError):
        raise BundleError("the table of sizes does not fit the buffers and dispatches") from None
    stated, derived = (
        [it.shape for it in each.buffers]
        + [
            (it.bindings, it.workgroup_count, it.push_constants, it.flops)
            for it in each.all_dispatches
        ]
        for each in (bundle, own)
    )
    _require(stated == derived, "the table of sizes contradicts the buffers or dispatches")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise BundleError(fault)


def _verify_shader(shader: Shader) -> Interface:
    what = f"shader {shader.name!r}"
    _require(bool(re.fullmatch(r"[A-Za-z_]\w{0,199}", shader.name, re.A)), f"{what} is misnamed")
    interface = reflect(shader.spirv, shader.name)
    for field in ("entry_point", "workgroup_size"):
        stated, actual = getattr(shader, field), getattr(interface, field)
        _require(stated == actual, f"{what} has the {field} {actual!r}, not {stated!r}")
    _require(shader.features <= FEATURES, f"{what} lists unknown features")
    # Every other subgroup feature implies the basic one.
    implied = {"subgroup_basic" for name in shader.features if name.startswith("subgroup_")}
    unlisted = sorted(interface.features - shader.features - implied)
    _require(not unlisted, f"{what} uses features that it does not list: {', '.join(unlisted)}")
    shared = interface.shared_bytes
    _require(shared <= shader.shared_bytes, f"{what} uses {shared} shared bytes, more than stated")
    whole = shader.workgroup_size[0] % (shader.subgroup_size or 1) == 0
    _require(whole, f"{what} has workgroups that are not whole subgroups")
    return interface


def _verify_bindings(bundle: Bundle, dispatch: DispatchCommand, interface: Interface) -> None:
    needed = interface.bindings[-1] + 1 if interface.bindings else 0
    count = len(dispatch.bindings)
    _require(count >= needed, f"dispatch {dispatch.name!r} has {count} bindings, not {needed}")
    words = len(dispatch.push_constants)
    fits = interface.push_bytes == 4 * words <= 4 * MOST_PUSH_CONSTANTS
    _require(fits, f"dispatch {dispatch.name!r} has {words} push constants, unlike its shader")
    for number, binding in enumerate(dispatch.bindings):
        what = f"binding {number} of dispatch {dispatch.name!r}"
        buffer = bundle.buffers[binding.buffer]
        writes = binding.writes
        _require(
            writes or number not in interface.written, f"{what} is written but does not say so"
        )
        _require(not writes or buffer.kind != "constant", f"{what} writes a constant")


def _verify_counts(bundle: Bundle) -> None:
    outputs = [buffer for buffer in bundle.buffers if buffer.kind == "output"]
    sources = sorted({count.source for count in bundle.counts})
    fault = "the counts do not fit the outputs"
    _require(not bundle.patching and sources == list(range(sources[0], len(outputs))), fault)
    _require(all((it.dtype, it.shape) == (DType.i32, ()) for it in outputs[sources[0] :]), fault)
    _require(len({count.result for count in bundle.counts}) == len(bundle.counts), fault)
    for count in bundle.counts:
        _require(count.result < sources[0] and count.axis < len(outputs[count.result].shape), fault)


def _verify_patching(bundle: Bundle, patching: Patching) -> None:
    """The patches read inside the images, and fill every result."""
    kinds = [buffer.kind for buffer in bundle.buffers]
    inputs, numbers = kinds.count("input"), [port.buffer for port in patching.ports]
    images = sorted({number for number in numbers if number < inputs})
    outputs = [number for number, kind in enumerate(kinds) if kind == "output"]
    in_order = set(kinds[:inputs]) == {"input"} and numbers == images + outputs
    _require(in_order and bool(images), "the patches must cut some inputs and every output")
    ranks = {len(it) for it in (patching.size, patching.stride, patching.step)}
    ranks |= {len(it) for port in patching.ports for it in (port.axes, {a.axis for a in port.axes})}
    _require(len(ranks) == 1, "the patches differ in their number of axes")
    for port in patching.ports:
        buffer = bundle.buffers[port.buffer]
        fault = f"the patches do not fit buffer {buffer.name!r}"
        grid = zip(patching.size, patching.stride, patching.step, strict=True)
        for it, (size, stride, step) in zip(port.axes, grid, strict=True):
            _require(it.axis < len(buffer.shape) and step % stride == 0, fault)
            extent = buffer.shape[it.axis]
            if buffer.kind == "input":
                _require((extent, it.growth, it.margin) == (size, stride, 0), fault)
            else:
                _require(step // stride * it.growth <= extent - it.margin, fault)


def _verify_copies(bundle: Bundle, copies: Copies, interfaces: Mapping[Shader, Interface]) -> None:
    """In order, they cover the buffer of each cut port, and go the right way."""
    ports = bundle.patching.ports if bundle.patching else ()
    ends = {port.buffer: 0 for port in ports}
    _require(bool(ports), "only a bundle with patches has copies")
    for it in copies.dispatches:
        interface, fault = interfaces[it.shader], f"the copy {it.name!r} does not fit the patches"
        _verify_bindings(bundle, it, replace(interface, bindings=(0,)))
        part = it.bindings[0]
        _require(len(it.bindings) == 1 and ends.get(part.buffer) == part.offset, fault)
        is_paste = bundle.buffers[part.buffer].kind == "output"
        _require(interface.bindings == tuple(range(COPY_BINDINGS)), fault)
        _require(interface.written == {int(is_paste)}, fault)
        _require(it.workgroup_count[1] == 1 and not it.flops, fault)
        ends[part.buffer] += part.size
    for number, end in ends.items():
        buffer = bundle.buffers[number]
        is_covered = end == buffer.size_bytes or 0 in buffer.shape
        _require(is_covered, f"the patches of buffer {buffer.name!r} lack a copy")


def _verify_barriers(bundle: Bundle) -> None:
    """No dispatch writes memory that another touches with no barrier between them."""
    memory = {index: group[0] for group in bundle.allocations() for index in group}
    accesses: dict[tuple[int, int], list[tuple[int, int, bool, int]]] = {}
    phase = 0
    for number, dispatch in enumerate(bundle.dispatches):
        phase += dispatch.barrier
        for it in dispatch.bindings:
            access = (it.offset, it.offset + it.size, it.writes, number)
            accesses.setdefault((phase, memory[it.buffer]), []).append(access)
    for concurrent in accesses.values():
        # In order of offset, only the two dispatches that reach furthest can matter.
        furthest: dict[bool, dict[int, int]] = {False: {}, True: {}}
        for start, end, writes, number in sorted(concurrent):
            for other, reach in [
                *furthest[True].items(),
                *(furthest[False].items() if writes else ()),
            ]:
                first, second = (bundle.dispatches[it].name for it in sorted((other, number)))
                fault = f"dispatch {second!r} needs a barrier after {first!r}"
                _require(other == number or reach <= start, fault)
            ends = furthest[writes]
            ends[number] = max(end, ends.get(number, 0))
            furthest[writes] = dict(sorted(ends.items(), key=lambda item: item[1])[-2:])
