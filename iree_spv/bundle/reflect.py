"""Reads from a SPIR-V binary what a host must know to dispatch it. It is not a validator."""

from __future__ import annotations

import collections
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from iree_spv.errors import BundleError

_MAGIC = b"\x03\x02\x23\x07"
# Opcodes and enumerants, from the SPIR-V specification.
_ENTRY_POINT, _EXECUTION_MODE, _EXECUTION_MODE_ID, _CAPABILITY = 15, 16, 331, 17
_BOOL, _INT, _FLOAT, _VECTOR, _MATRIX, _ARRAY, _STRUCT, _POINTER = 20, 21, 22, 23, 24, 28, 30, 32
_CONSTANTS, _COMPOSITES, _VARIABLE, _DECORATE = (43, 50), (44, 51), 59, 71
_GL_COMPUTE, _LOCAL_SIZE, _LOCAL_SIZE_ID, _WORKGROUP_SIZE = 5, 17, 38, 25
_BUFFER_BLOCK, _BUILT_IN, _BINDING, _DESCRIPTOR_SET = 3, 11, 33, 34
_UNIFORM, _WORKGROUP, _PUSH_CONSTANT, _STORAGE_BUFFER = 2, 4, 9, 12
_OTHER_RESOURCES = {0: "an image or a sampler", _UNIFORM: "a uniform buffer"}
_DERIVES_POINTER = (65, 66, 67, 83)  # Access chains and OpCopyObject.
# The operands through which an instruction may write.
_WRITES = (
    dict.fromkeys((62, 63, 228, 4458), slice(0, 1))  # Stores and copies.
    | dict.fromkeys(range(229, 243), slice(2, 3))  # Atomics.
    | {57: slice(3, None), 12: slice(4, None)}  # Arguments of functions and of built-ins.
)
_RELEVANT = frozenset(  # Most of a kernel is arithmetic, which is skipped.
    (_ENTRY_POINT, _EXECUTION_MODE, _EXECUTION_MODE_ID, _CAPABILITY, _VARIABLE, _DECORATE, _POINTER)
).union(range(_BOOL, _STRUCT + 1), _CONSTANTS, _COMPOSITES, _DERIVES_POINTER, _WRITES)
_FEATURE_OF_CAPABILITY = {
    0: None,  # Matrix
    1: None,  # Shader
    9: "float16",
    10: "float64",
    11: "int64",
    22: "int16",
    39: "int8",
    61: "subgroup_basic",
    62: "subgroup_vote",
    63: "subgroup_arithmetic",
    64: "subgroup_ballot",
    65: "subgroup_shuffle",
    66: "subgroup_shuffle_relative",
    67: "subgroup_clustered",
    68: "subgroup_quad",
    4433: "storage16",
    4448: "storage8",
    4464: None,  # DenormPreserve: for this and the next two, execution modes tell the features.
    4466: None,  # SignedZeroInfNanPreserve
    4467: None,  # RoundingModeRTE
    5345: "memory_model",
    5346: "memory_model",
    6022: "cooperative_matrix",
} | dict.fromkeys(range(6016, 6020), "integer_dot_product")

_DENORM_PRESERVE, _SPECIAL_VALUES_PRESERVE, _ROUND_TO_EVEN = 4459, 4461, 4462
_FEATURE_OF_MODE: dict[tuple[int, ...], str] = {  # With the width of the floats.
    (_SPECIAL_VALUES_PRESERVE, 32): "float_controls",
    (_SPECIAL_VALUES_PRESERVE, 64): "float_controls64",
    (_ROUND_TO_EVEN, 16): "round_to_even16",
    (_DENORM_PRESERVE, 16): "denormals16",
}

_Operands = tuple[int, ...]


@dataclass(frozen=True)
class Interface:
    entry_point: str
    workgroup_size: tuple[int, int, int]
    bindings: tuple[int, ...]  # The storage buffers of set 0, in order.
    written: frozenset[int]  # The bindings that it may write.
    features: frozenset[str]
    shared_bytes: int  # Without any padding.
    push_bytes: int  # Likewise.


def spirv_version(spirv: bytes) -> tuple[int, int]:
    return spirv[6], spirv[5]


def reflect(spirv: bytes, name: str) -> Interface:
    """The interface of a module with one compute entry point. `name` is for messages."""
    try:
        return _Module(spirv).interface()
    except BundleError as error:
        raise BundleError(f"shader {name!r} {error}") from None
    except (IndexError, KeyError, ValueError):
        raise BundleError(f"shader {name!r} is malformed: check it with spirv-val") from None


def _instructions(spirv: bytes) -> Iterator[tuple[int, _Operands]]:
    if spirv[:4] != _MAGIC or len(spirv) % 4 or len(spirv) < 20:
        raise BundleError("is not a little-endian SPIR-V binary: assemble it with spirv-as")
    words = struct.unpack(f"<{len(spirv) // 4}I", spirv)
    position, end = 5, len(words)
    while position < end:
        word = words[position]
        length, opcode = word >> 16, word & 0xFFFF
        if not 0 < length <= end - position:
            raise ValueError("cut off")
        if opcode in _RELEVANT:
            yield opcode, words[position + 1 : position + length]
        position += length


class _Module:
    def __init__(self, spirv: bytes) -> None:
        self.by_opcode: dict[int, list[_Operands]] = collections.defaultdict(list)
        self.constants: dict[int, int] = {}
        self.sizes: dict[int, int] = {}  # Bytes, by type.
        self.written: set[int] = set()  # Variables.
        roots: dict[int, int] = {}
        for opcode, operands in _instructions(spirv):
            self.by_opcode[opcode].append(operands)
            if opcode in _DERIVES_POINTER:
                roots[operands[1]] = roots.get(operands[2], operands[2])
            elif opcode in _WRITES:
                for it in operands[_WRITES[opcode]]:
                    self.written.add(roots.get(it, it))
            elif opcode in _CONSTANTS:
                self.constants[operands[1]] = operands[2]
            elif _BOOL <= opcode <= _STRUCT:
                self.sizes[operands[0]] = min(self._size(opcode, operands[1:]), 2**32)
        self.decorations = {(it[0], it[1]): it[2:] for it in self.by_opcode[_DECORATE]}

    def _size(self, opcode: int, operands: _Operands) -> int:
        if opcode in (_INT, _FLOAT):
            return operands[0] // 8
        if opcode in (_VECTOR, _MATRIX, _ARRAY):
            count = self.constants.get(operands[1], 1) if opcode == _ARRAY else operands[1]
            return self.sizes.get(operands[0], 0) * count
        return sum(self.sizes.get(it, 0) for it in operands) if opcode == _STRUCT else 4

    def interface(self) -> Interface:
        entries = [it for it in self.by_opcode[_ENTRY_POINT] if it[0] == _GL_COMPUTE]
        if len(entries) != 1:
            raise BundleError(f"has {len(entries)} compute entry points: give it exactly one")
        _, function, *rest = entries[0]
        entry_point = struct.pack(f"<{len(rest)}I", *rest).partition(b"\0")[0].decode()
        pointees = {it[0]: it[2] for it in self.by_opcode[_POINTER]}
        structs = {it[0] for it in self.by_opcode[_STRUCT]}
        bindings: dict[int, int] = {}
        shared_bytes = push_bytes = 0
        for pointer, variable, storage, *_ in self.by_opcode[_VARIABLE]:
            pointee = pointees[pointer]
            if storage == _WORKGROUP:
                shared_bytes += self.sizes[pointee]
            elif storage == _PUSH_CONSTANT:
                push_bytes += self.sizes[pointee]
            elif storage == _STORAGE_BUFFER or (pointee, _BUFFER_BLOCK) in self.decorations:
                if self.decorations[variable, _DESCRIPTOR_SET] != (0,) or pointee not in structs:
                    raise BundleError("must bind single buffers, all in descriptor set 0")
                bindings[variable] = self.decorations[variable, _BINDING][0]
            elif storage in _OTHER_RESOURCES:
                raise BundleError(f"uses {_OTHER_RESOURCES[storage]}: use storage buffers only")
        return Interface(
            entry_point,
            self._workgroup_size(function),
            tuple(sorted(set(bindings.values()))),
            frozenset(bindings[variable] for variable in self.written & bindings.keys()),
            self._features(),
            shared_bytes,
            push_bytes,
        )

    def _workgroup_size(self, function: int) -> tuple[int, int, int]:
        sizes: list[int] = []
        for operands in self.by_opcode[_EXECUTION_MODE] + self.by_opcode[_EXECUTION_MODE_ID]:
            if operands[:2] == (function, _LOCAL_SIZE):
                sizes = list(operands[2:])
            elif operands[:2] == (function, _LOCAL_SIZE_ID):
                sizes = [self.constants[it] for it in operands[2:]]
        for operands in (it for opcode in _COMPOSITES for it in self.by_opcode[opcode]):
            if self.decorations.get((operands[1], _BUILT_IN)) == (_WORKGROUP_SIZE,):  # It prevails.
                sizes = [self.constants[it] for it in operands[2:]]
        x, y, z = sizes
        if not math.prod(sizes):
            raise BundleError("has workgroups of no invocations: set its LocalSize")
        return x, y, z

    def _features(self) -> frozenset[str]:
        capabilities = {operands[0] for operands in self.by_opcode[_CAPABILITY]}
        if unknown := sorted(capabilities - _FEATURE_OF_CAPABILITY.keys()):
            raise BundleError(
                f"declares the SPIR-V capabilities numbered {unknown[:8]}, which the runtime "
                "does not enable: do without them"
            )
        features = {name for it in capabilities if (name := _FEATURE_OF_CAPABILITY[it])}
        modes = {operands[1:] for operands in self.by_opcode[_EXECUTION_MODE]}
        if any(it[0] in (_DENORM_PRESERVE, _ROUND_TO_EVEN) for it in modes - {*_FEATURE_OF_MODE}):
            raise BundleError("sets rounding or denormals for f32 or f64: set them for f16 only")
        features |= {name for mode, name in _FEATURE_OF_MODE.items() if mode in modes}
        implied = {"memory_model"} if "cooperative_matrix" in features else set()
        return frozenset(features - implied)
