"""All of a module that stands before its function, declared on first use and named by meaning."""

from __future__ import annotations

import math

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.index import ceil_div
from iree_spv.ir.expr import Expr, const
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Kernel, MatrixUse, Space
from iree_spv.spirv.machine import View

# Of a kernel's own arrays. The others are storage buffers.
STORAGE_CLASSES = {Space.SHARED: "Workgroup", Space.PRIVATE: "Private"}
# Feature of the target -> (capabilities, extensions).
_FEATURES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "storage8": (("StorageBuffer8BitAccess",), ("SPV_KHR_8bit_storage",)),
    "storage16": (("StorageBuffer16BitAccess",), ()),
    "int8": (("Int8",), ()),
    "int16": (("Int16",), ()),
    "int64": (("Int64",), ()),
    "float16": (("Float16",), ()),
    "float64": (("Float64",), ()),
    "float_controls": (("SignedZeroInfNanPreserve",), ("SPV_KHR_float_controls",)),
    "float_controls64": (("SignedZeroInfNanPreserve",), ("SPV_KHR_float_controls",)),
    "round_to_even16": (
        ("RoundingModeRTE", "SignedZeroInfNanPreserve"),
        ("SPV_KHR_float_controls",),
    ),
    "denormals16": (("DenormPreserve",), ("SPV_KHR_float_controls",)),
    "subgroup_basic": (("GroupNonUniform",), ()),
    "subgroup_ballot": (("GroupNonUniformBallot",), ()),
    "subgroup_shuffle": (("GroupNonUniformShuffle",), ()),
    "subgroup_quad": (("GroupNonUniformQuad",), ()),
    "integer_dot_product": (
        ("DotProductKHR", "DotProductInput4x8BitPackedKHR"),
        ("SPV_KHR_integer_dot_product",),
    ),
    "cooperative_matrix": (
        ("CooperativeMatrixKHR", "VulkanMemoryModel"),
        ("SPV_KHR_cooperative_matrix", "SPV_KHR_vulkan_memory_model"),
    ),
}
# Feature -> (a width of floats, execution modes). A module with such floats sets those it can.
FLOAT_CONTROLS = {
    "float_controls": (32, ("SignedZeroInfNanPreserve",)),
    "float_controls64": (64, ("SignedZeroInfNanPreserve",)),
    "round_to_even16": (16, ("RoundingModeRTE", "SignedZeroInfNanPreserve")),
    "denormals16": (16, ("DenormPreserve",)),
}
_BUILTINS = {
    ir.INVOCATION_ID: "LocalInvocationIndex",
    ir.SUBGROUP_ID: "SubgroupId",
    ir.LANE_ID: "SubgroupLocalInvocationId",
} | dict.fromkeys(ir.WORKGROUP_IDS, "WorkgroupId")

# SPIR-V's numbers for scopes.
DEVICE, WORKGROUP, SUBGROUP, QUEUE_FAMILY = 1, 2, 3, 5


class Declarations:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.features: set[str] = set()
        self.decorations: list[str] = []
        self.definitions: dict[str, str] = {}  # Types and constants, each after what it uses.
        self.variables: dict[str, str] = {}
        self.views: dict[View, str] = {}
        self.integers: dict[int, str] = {}
        self.inputs: list[str] = []
        self.push_constants: dict[int, int] = {}  # The member for each run-time size.
        self.sizes_storage = "StorageBuffer" if kernel.is_family else "PushConstant"
        self.atomic: set[str] = set()  # The buffers that atomic operations touch.

    def define(self, name: str, definition: str) -> str:
        self.definitions.setdefault(name, definition)
        return name

    def type(self, dtype: DType, shape: tuple[int, ...] = ()) -> str:
        if len(shape) == 3:
            return self._matrix_type(dtype, *shape)
        if shape:
            return self.define(
                f"%{dtype}x{shape[0]}", f"OpTypeVector {self.type(dtype)} {shape[0]}"
            )
        if dtype is DType.i1:
            return self.define("%bool", "OpTypeBool")
        if dtype.bits == 64 or dtype is DType.f16:
            self.features.add(_arithmetic_feature(dtype))
        kind = f"OpTypeFloat {dtype.bits}" if dtype.is_float else f"OpTypeInt {dtype.bits} 0"
        return self.define(f"%{dtype}", kind)

    def matrix_element(self, dtype: DType) -> str:
        """Integers are signed here: devices list their matrix types with a sign."""
        if dtype.bits != 32:
            self.features.add(_arithmetic_feature(dtype))
        if dtype.is_float:
            return self.type(dtype)
        return self.signed(dtype)

    def signed(self, dtype: DType, shape: tuple[int, ...] = ()) -> str:
        scalar = self.define(f"%s{dtype.bits}", f"OpTypeInt {dtype.bits} 1")
        if shape:
            return self.define(f"{scalar}x{shape[0]}", f"OpTypeVector {scalar} {shape[0]}")
        return scalar

    def _matrix_type(self, dtype: DType, rows: int, columns: int, use: int) -> str:
        self.features.add("cooperative_matrix")
        element = self.matrix_element(dtype)
        numbers = " ".join(self.integer(n) for n in (SUBGROUP, rows, columns, int(use)))
        name = f"%matrix_{MatrixUse(use).name.lower()}_{rows}x{columns}x{dtype}"
        return self.define(name, f"OpTypeCooperativeMatrixKHR {element} {numbers}")

    def integer(self, value: int) -> str:
        if value not in self.integers:
            self.integers[value] = self.constant(const(value, DType.i32))
        return self.integers[value]

    def constant(self, value: Expr, signed_type: str | None = None) -> str:
        type_id = signed_type or self.type(value.dtype)
        if value.dtype is DType.i1:
            truth = str(bool(value.attr))
            return self.define(f"%{truth.lower()}", f"OpConstant{truth} {type_id}")
        if value.dtype.is_float:
            label, literal = _float_literal(value)
        else:
            label = str(value.value)
            literal = label if signed_type else str(value.attr)
        label = label.replace("-", "m").replace("+", "").replace(".", "_")
        return self.define(f"{type_id}_{label}", f"OpConstant {type_id} {literal}")

    def pointer(self, storage: str, pointee: str) -> str:
        name = f"%{storage.lower()}_ptr_{pointee[1:]}"
        return self.define(name, f"OpTypePointer {storage} {pointee}")

    def builtin(self, name: str) -> str:
        """The input variable that holds this id."""
        builtin = _BUILTINS[name]
        if f"%{builtin}" not in self.variables:
            if name in (ir.SUBGROUP_ID, ir.LANE_ID):
                self.features.add("subgroup_basic")
            pointee = self.type(DType.i32, (3,) if name in ir.WORKGROUP_IDS else ())
            self.variables[f"%{builtin}"] = f"OpVariable {self.pointer('Input', pointee)} Input"
            self.decorations.append(f"OpDecorate %{builtin} BuiltIn {builtin}")
            self.inputs.append(f"%{builtin}")
        return f"%{builtin}"

    def push_constant(self, size: int) -> str:
        """The number of its member in `%sizes`."""
        return self.integer(self.push_constants.setdefault(size, len(self.push_constants)))

    def close_push_constants(self) -> None:
        if count := len(self.push_constants):
            members = " ".join([self.type(DType.i32)] * count)
            block = self.define("%block_sizes", f"OpTypeStruct {members}")
            self.decorations.append(f"OpDecorate {block} Block")
            self.decorations += [
                f"OpMemberDecorate {block} {k} Offset {4 * k}" for k in range(count)
            ]
            pointer = self.pointer(self.sizes_storage, block)
            self.variables["%sizes"] = f"OpVariable {pointer} {self.sizes_storage}"

    def cell(self, view: View) -> str:
        return self.type(view.dtype, (view.width,) if view.width > 1 else ())

    def buffer(self, view: View) -> str:
        """The variable of a view. Logical addressing has no casts, so each view has its own."""
        if view in self.views:
            return self.views[view]
        cell, shared = self.cell(view), view.space is Space.SHARED
        if view.dtype.bits < 32:
            self.features.add(f"{'int' if shared else 'storage'}{view.dtype.bits}")
        storage = STORAGE_CLASSES.get(view.space, "StorageBuffer")
        if view.space in STORAGE_CLASSES:
            definition = f"OpTypeArray {cell} {self.integer(view.size)}"
            whole = self.define(f"%array_{view.size}x{cell[1:]}", definition)
        else:
            whole = self._block(cell, view.width * view.dtype.itemsize)
        name = self.views[view] = f"%{view.name}_as_{cell[1:]}"
        self.variables[name] = f"OpVariable {self.pointer(storage, whole)} {storage}"
        return name

    def _block(self, cell: str, stride: int) -> str:
        array, block = f"%array_{cell[1:]}", f"%block_{cell[1:]}"
        if block not in self.definitions:
            self.decorations += [
                f"OpDecorate {array} ArrayStride {stride}",
                f"OpDecorate {block} Block",
                f"OpMemberDecorate {block} 0 Offset 0",
            ]
        return self.define(
            block, f"OpTypeStruct {self.define(array, f'OpTypeRuntimeArray {cell}')}"
        )

    def _bindings(self) -> list[str]:
        lines = []
        for binding, buffer in enumerate(self.kernel.buffers):
            names = [name for view, name in self.views.items() if view.name == buffer.name]
            decorations = ["DescriptorSet 0", f"Binding {binding}"]
            if buffer.space is Space.INPUT:
                decorations.append("NonWritable")
            elif buffer.space is Space.OUTPUT:
                decorations += ["NonReadable"] * (buffer.name not in self.atomic)
                decorations += ["Aliased"] * (len(names) > 1)
            lines += [f"OpDecorate {name} {each}" for name in names for each in decorations]
        if self.kernel.is_family and self.push_constants:
            decorations = ["DescriptorSet 0", f"Binding {len(self.kernel.buffers)}", "NonWritable"]
            lines += [f"OpDecorate %sizes {each}" for each in decorations]
        return lines

    def sections(self) -> dict[str, list[str]]:
        """The lines so far, by title, in the order that SPIR-V demands."""
        needs = [_FEATURES[feature] for feature in sorted(self.features)]
        model = "Vulkan" if "cooperative_matrix" in self.features else "GLSL450"
        return {
            "What the device must offer": [
                "OpCapability Shader",
                *dict.fromkeys(f"OpCapability {name}" for names, _ in needs for name in names),
                *dict.fromkeys(f'OpExtension "{name}"' for _, names in needs for name in names),
                '%glsl = OpExtInstImport "GLSL.std.450"',
                f"OpMemoryModel Logical {model}",
            ],
            "Entry point": [
                " ".join(['OpEntryPoint GLCompute %main "main"', *self.inputs]),
                f"OpExecutionMode %main LocalSize {self.kernel.workgroup_size} 1 1",
                *[
                    f"OpExecutionMode %main {mode} {bits}"
                    for feature, (bits, modes) in FLOAT_CONTROLS.items()
                    if feature in self.features
                    for mode in modes
                ],
            ],
            "Bindings": self._bindings(),
            "Built-ins and memory layout": self.decorations,
        }

    def globals(self) -> dict[str, list[str]]:
        return {
            "Types and constants": [f"{k} = {text}" for k, text in self.definitions.items()],
            "Variables": [f"{k} = {text}" for k, text in self.variables.items()],
        }


def _arithmetic_feature(dtype: DType) -> str:
    return f"{'float' if dtype.is_float else 'int'}{dtype.bits}"


def _float_literal(value: Expr) -> tuple[str, str]:
    """A label, and text that spirv-as turns into just these bits."""
    number, info = float(value.value), np.finfo(value.dtype.numpy)
    if not math.isfinite(number):
        sign = "-" * (value.attr >> (info.bits - 1))
        payload, digits = value.attr % 2**info.nmant, ceil_div(info.nmant, 4)
        fraction = f".{payload << (4 * digits - info.nmant):0{digits}x}" if payload else ""
        label = f"nan{payload:x}" if payload else "inf"
        return sign + label, f"{sign}0x1{fraction}p+{info.maxexp}"
    shortest = str(value.array[()])
    # spirv-as reads f16 decimals through f32 and cuts them; C libraries may refuse denormals.
    if number and (value.dtype is DType.f16 or abs(number) < float(info.smallest_normal)):
        fraction, exponent = number.hex().split("p")
        return shortest, f"{fraction.rstrip('0').rstrip('.')}p{exponent}"
    return shortest, shortest
