"""Makes a bundle of one dispatch from a shader that a user wrote."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from iree_spv.bundle.model import Binding, Buffer, Bundle, DispatchCommand, Shader
from iree_spv.bundle.reflect import reflect
from iree_spv.dtypes import Array, DType
from iree_spv.errors import BundleError, InputError
from iree_spv.index import round_up

_MOST_BINDINGS = 1024


def wrap_module(
    spirv: bytes,
    arrays: Sequence[Array],
    workgroup_count: Sequence[int],
    name: str = "kernel",
    assembly: str = "",
) -> Bundle:
    """`arrays` give the type of each binding of a validated module, in order.

    Every binding is an input. Those that the shader may write are also the outputs.
    """
    interface = reflect(spirv, name)
    if interface.push_bytes:
        raise BundleError(f"shader {name!r} uses push constants: use storage buffers only")
    numbers = interface.bindings
    if len(arrays) != len(numbers):
        raise InputError(
            f"shader {name!r} has the bindings {list(numbers)}: give one input for each, also "
            f"for those that it writes ({sorted(interface.written)}), not {len(arrays)}"
        )
    if not 1 <= len(workgroup_count) <= 3 or min(workgroup_count) < 1:
        raise InputError(f"a workgroup count is 1 to 3 positive numbers, not {workgroup_count}")
    if max(numbers, default=0) >= _MOST_BINDINGS:
        raise InputError(f"shader {name!r} must number its bindings below {_MOST_BINDINGS}")
    inputs, bindings = [], {}
    for index, (number, array) in enumerate(zip(numbers, arrays, strict=True)):
        dtype, writes = DType.of(array.dtype), number in interface.written
        if dtype is None or not array.size:
            raise InputError(f"input {index} must hold numbers, not {array.size} of {array.dtype}")
        unsigned, pool = array.dtype.kind == "u", index if writes else None
        inputs.append(Buffer(f"binding {number}", "input", dtype, array.shape, unsigned, pool=pool))
        # No more than whole words, since a shader can ask for the length of a binding.
        bindings[number] = Binding(index, 0, round_up(array.nbytes, 4), writes)
    outputs = [replace(buffer, kind="output") for buffer in inputs if buffer.pool is not None]
    stem = re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_]", "_", name)[:100]
    shader = Shader(
        stem,
        assembly,
        spirv,
        interface.workgroup_size,
        shared_bytes=interface.shared_bytes,
        features=interface.features,
        entry_point=interface.entry_point,
    )
    unused = Binding(0, 0, 4, False)  # For the numbers that the shader skips.
    dense = tuple(bindings.get(number, unused) for number in range(max(numbers, default=-1) + 1))
    x, y, z = (*workgroup_count, 1, 1)[:3]
    dispatch = DispatchCommand(name, shader, dense, (x, y, z), layers=(name,))
    return Bundle(name, "vulkan-baseline", (*inputs, *outputs), (dispatch,))
