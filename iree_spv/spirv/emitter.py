"""Writes a kernel as SPIR-V assembly for Vulkan 1.1. The same kernel always gives the same text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.ir.expr import Expr, walk
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Barrier, For, If, Kernel, Let, MatrixStore, Space, Statement, Store
from iree_spv.kernel.placement import place
from iree_spv.spirv.declarations import (
    DEVICE,
    FLOAT_CONTROLS,
    QUEUE_FAMILY,
    STORAGE_CLASSES,
    SUBGROUP,
    WORKGROUP,
    Declarations,
)
from iree_spv.spirv.instructions import opcode
from iree_spv.spirv.legalise import legalise
from iree_spv.spirv.machine import View
from iree_spv.target import MatrixShape, Target

_MAX_PUSH_CONSTANTS = 32  # Words; Vulkan promises 128 bytes.
_ACQUIRE_RELEASE_SHARED = 0x108  # Memory semantics: AcquireRelease | WorkgroupMemory.
_HALF_CONTROLS = {feature for feature, (bits, _) in FLOAT_CONTROLS.items() if bits == 16}
_ALL_SIGNED = "|".join(f"Matrix{part}SignedComponentsKHR" for part in ("A", "B", "C", "Result"))


@dataclass(frozen=True)
class Module:
    """Assembly, and just the features and matrix shapes that it uses."""

    assembly: str
    features: frozenset[str]
    matrix_shapes: tuple[MatrixShape, ...]
    push_constants: tuple[int, ...] = ()  # Word `k` must be this run-time size, modulo 2**32.
    arguments: tuple[int, ...] = ()  # Likewise for a family's kernel, in its last binding.


def emit(kernel: Kernel, target: Target) -> Module:
    emitter = _Emitter(place(legalise(kernel, target)), target)
    assembly = emitter.module()
    features, shapes = frozenset(emitter.declare.features), tuple(emitter.matrix_shapes)
    if "float64" in features and features & _HALF_CONTROLS:  # AMD ties those of f64 to them.
        return emit(kernel, replace(target, features=target.features - _HALF_CONTROLS))
    missing = [*sorted(features - target.features)]
    missing += [str(shape) for shape in shapes if shape not in target.matrix_shapes]
    if missing:
        raise LimitError(
            f"kernel {kernel.name} needs {', '.join(missing)}, which target {target.name} lacks: "
            "choose another launch configuration or another device"
        )
    pushed = tuple(emitter.declare.push_constants)
    if kernel.is_family:
        return Module(assembly, features, shapes, arguments=pushed)
    if len(pushed) > _MAX_PUSH_CONSTANTS:
        raise LimitError(
            f"kernel {kernel.name} needs {len(pushed)} run-time sizes, but a device may take only "
            f"{_MAX_PUSH_CONSTANTS}: give fewer axes a range"
        )
    return Module(assembly, features, shapes, pushed)


class _Emitter:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel = kernel
        self.declare = Declarations(kernel)
        self.target = target
        self.ids: dict[Expr, str] = {}
        self.types: dict[tuple[DType, tuple[int, ...]], str] = {}
        self.lines: list[str] = []
        self.variables: list[str] = []  # Those of the function, which must stand at its start.
        self.exact: list[str] = []
        self.matrix_shapes: dict[MatrixShape, None] = {}
        self.count = 0
        self.indent = "  "
        self.label = "%entry"
        # Matrices bring the Vulkan memory model, in which each shared access says who may see it.
        self.memory_model = bool(kernel.shared) and any(
            isinstance(statement, Let) and len(statement.value.shape) == 3
            for statement in ir.statements(kernel.body)
        )

    def module(self) -> str:
        void = self.declare.define("%void", "OpTypeVoid")
        signature = self.declare.define("%signature", f"OpTypeFunction {void}")
        self.block(self.kernel.body)
        start = [f"%main = OpFunction {void} None {signature}", "%entry = OpLabel", *self.variables]
        for feature, (bits, _) in FLOAT_CONTROLS.items():
            if f"%f{bits}" in self.declare.definitions and feature in self.target.features:
                self.declare.features.add(feature)
        self.declare.close_push_constants()
        sections = self.declare.sections()
        sections["Arithmetic that the driver must not rearrange"] = [
            f"OpDecorate {name} NoContraction" for name in self.exact
        ]
        sections |= self.declare.globals()
        sections["The kernel"] = [*start, *self.lines, "  OpReturn", "OpFunctionEnd"]
        text = [comment(line) for line in self.kernel.comment or (self.kernel.name,)]
        for title, lines in sections.items():
            text += ["", f"; {title}", *lines] if lines else []
        return "\n".join(text) + "\n"

    def fresh(self, stem: str) -> str:
        """A new id. No declared name starts with a digit, so none can clash with it."""
        self.count += 1
        return f"%{self.count}_{stem}"

    def write(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def result(self, stem: str, text: str) -> str:
        name = self.fresh(stem)
        self.lines.append(f"{self.indent}{name} = {text}")
        return name

    def begin(self, label: str) -> None:
        self.lines.append(f"{self.indent[2:]}{label} = OpLabel")
        self.label = label

    def id(self, value: Expr) -> str:
        found = self.ids.get(value)
        if found is None:
            assert value.op == "const", value.op
            found = self.ids[value] = self.declare.constant(value)
        return found

    def type(self, value: Expr) -> str:
        key = (value.dtype, value.shape)
        return self.types.get(key) or self.types.setdefault(key, self.declare.type(*key))

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Let():
                    if statement.value.op not in ("component", "bit_field"):
                        self.ids[statement.value] = self.evaluate(statement.value)
                case Store(View() as view, offset, value):
                    self.store(view, offset, value)
                case MatrixStore(View() as view, offset, value, stride, column_major):
                    layout = " ".join(map(self.declare.integer, (int(column_major), stride)))
                    operands = f"{self.address(view, offset)} {self.id(value)} {layout}"
                    access = self.access(view, "Available")
                    self.write(f"OpCooperativeMatrixStoreKHR {operands}{access}")
                case For():
                    self.loop(statement)
                case If():
                    self.branch(statement)
                case Barrier(in_subgroup):
                    scope = SUBGROUP if in_subgroup else WORKGROUP
                    numbers = (scope, scope, _ACQUIRE_RELEASE_SHARED)
                    self.write(f"OpControlBarrier {' '.join(map(self.declare.integer, numbers))}")
                case _:
                    raise AssertionError(statement)

    def arm(self, label: str, body: Sequence[Statement], successor: str) -> None:
        self.indent += "  "
        self.begin(label)
        self.block(body)
        self.write(f"OpBranch {successor}")
        self.indent = self.indent[2:]

    def branch(self, choice: If) -> None:
        stem = self.fresh("if")
        then, end = f"{stem}_then", f"{stem}_end"
        otherwise = f"{stem}_else" if choice.otherwise else end
        # An arm may compute again what was hoisted for a later statement; that id must survive.
        computed = [each.value for each in choice.then + choice.otherwise if isinstance(each, Let)]
        outer = {value: self.ids[value] for value in computed if value in self.ids}
        self.write(f"OpSelectionMerge {end} None")
        self.write(f"OpBranchConditional {self.id(choice.condition)} {then} {otherwise}")
        self.arm(then, choice.then, end)
        self.ids |= outer
        if choice.otherwise:
            self.arm(otherwise, choice.otherwise, end)
            self.ids |= outer
        self.begin(end)

    def loop(self, loop: For) -> None:
        head = self.fresh(f"for_{_identifier(loop.counter.name)}")
        body, latch, end = f"{head}_body", f"{head}_next", f"{head}_end"
        entry, initials = self.label, [self.id(value.initial) for value in loop.carried]
        self.write(f"OpBranch {head}")
        limits = f"{loop.start}, {loop.counter.extent}, {loop.step}"
        self.write(comment(f"for {loop.counter} in range({limits})"))
        self.begin(head)
        phis_at = len(self.lines)
        for value in loop.carried:
            self.ids[value.variable] = self.fresh(_identifier(value.variable.attr))
        assert loop.stop
        bounds = f"{self.id(loop.carried[0].variable)} {self.id(loop.stop)}"
        more = self.result("more", f"OpSLessThan {self.declare.type(DType.i1)} {bounds}")
        if loop.end:
            truth, counter = self.declare.type(DType.i1), self.id(loop.carried[0].variable)
            early = self.result("more", f"OpSLessThan {truth} {counter} {self.id(loop.end)}")
            more = self.result("more", f"OpLogicalAnd {truth} {more} {early}")
        # A staged loop is as large as its schedule wants it; unrolling would cost registers,
        # as it would for any loop where loads are costly.
        is_staged = any(isinstance(statement, Barrier) for statement in loop.body)
        is_kept = is_staged or self.target.has_quirk("costly_loads")
        self.write(f"OpLoopMerge {end} {latch} {'DontUnroll' if is_kept else 'None'}")
        self.write(f"OpBranchConditional {more} {body} {end}")
        self.arm(body, loop.body, latch)
        self.lines[phis_at:phis_at] = [
            f"{self.indent}{self.id(value.variable)} = OpPhi {self.type(value.variable)} "
            f"{initial} {entry} {self.id(value.update)} {latch}"
            for value, initial in zip(loop.carried, initials, strict=True)
        ]
        self.arm(latch, (), head)
        self.begin(end)

    def address(self, view: View, offset: Expr) -> str:
        if offset.op == "component":
            pointee, path = self.declare.type(view.dtype), " ".join(map(self.id, offset.args))
        else:
            pointee, path = self.declare.cell(view), self.id(offset)
        pointer = self.declare.pointer(STORAGE_CLASSES.get(view.space, "StorageBuffer"), pointee)
        if view.space not in STORAGE_CLASSES:
            path = f"{self.declare.integer(0)} {path}"
        return self.result("at", f"OpAccessChain {pointer} {self.declare.buffer(view)} {path}")

    def access(self, view: View, effect: str) -> str:
        if self.memory_model and view.space is Space.SHARED:
            return f" MakePointer{effect}|NonPrivatePointer {self.declare.integer(WORKGROUP)}"
        return ""

    def store(self, view: View, offset: Expr, value: Expr) -> None:
        address = self.address(view, offset)
        if value.op != "bit_field":
            return self.write(f"OpStore {address} {self.id(value)}{self.access(view, 'Available')}")
        self.declare.atomic.add(view.name)
        everyone = QUEUE_FAMILY if self.memory_model else DEVICE
        scope = self.declare.integer(WORKGROUP if view.space is Space.SHARED else everyone)
        operands = f"{self.type(value)} {address} {scope} {self.declare.integer(0)}"
        self.result("clear", f"OpAtomicAnd {operands} {self.id(value.args[0])}")
        self.result("set", f"OpAtomicOr {operands} {self.id(value.args[1])}")

    def evaluate(self, value: Expr) -> str:
        """Write the instructions of one operation, and give the id of its result."""
        op, attr, kind = value.op, value.attr, self.type(value)
        if op in ("load", "matrix_load"):
            return self.load(value)
        if op == "matrix_map":
            return self.matrix_map(value)
        if op == "matrix_splat":
            element = value.args[0]
            signed = None if element.dtype.is_float else self.declare.matrix_element(element.dtype)
            name = self.declare.constant(element, signed)
            return self.declare.define(
                f"{kind}_of_{name[1:]}", f"OpConstantComposite {kind} {name}"
            )
        if op in ("sitofp", "fptosi") or (op == "glsl" and attr in ("SMax", "SMin")):
            return self.signed(value)
        operands = " ".join(map(self.id, value.args))
        match op:
            case "multiply_add":  # Even on software drivers, no slower than two instructions.
                return self.result("fma", f"OpExtInst {kind} %glsl Fma {operands}")
            case "element":
                return self.result(op, f"OpCompositeExtract {kind} {operands} {attr}")
            case "glsl":
                return self.result(attr.lower(), f"OpExtInst {kind} %glsl {attr} {operands}")
            case "push_constant":
                return self.push_constant(attr)
            case "builtin":
                return self.builtin(attr)
            case "subgroup_broadcast" | "subgroup_shuffle_xor":
                return self.subgroup(value)
            case "high_product":
                pair = self.declare.define("%halves", f"OpTypeStruct {kind} {kind}")
                product = self.result("product", f"OpUMulExtended {pair} {operands}")
                return self.result("high", f"OpCompositeExtract {kind} {product} 1")
            case "pack_halves":
                wide, narrow = (self.declare.type(it, (2,)) for it in (DType.f32, DType.f16))
                pair = self.result("pair", f"OpCompositeConstruct {wide} {operands}")
                halves = self.result("halves", f"OpFConvert {narrow} {pair}")
                return self.result("bits", f"OpBitcast {kind} {halves}")
            case "packed_dot":
                self.declare.features.add("integer_dot_product")
                return self.result(
                    "dot", f"OpSDotKHR {kind} {operands} PackedVectorFormat4x8BitKHR"
                )
            case "matrix_convert":
                return self.result("convert", f"OpFConvert {kind} {operands}")
            case "matrix_multiply_add":
                left = value.args[0]
                rows, depth = left.shape[:2]
                shape = MatrixShape(rows, value.shape[1], depth, left.dtype, value.dtype)
                self.matrix_shapes[shape] = None
                signs = "" if value.dtype.is_float else f" {_ALL_SIGNED}"
                return self.result("mma", f"OpCooperativeMatrixMulAddKHR {kind} {operands}{signs}")
        name = self.result(attr if op == "relaxed" else op, f"{opcode(value)} {kind} {operands}")
        if op in ("addf", "subf", "mulf", "divf"):
            self.exact.append(name)
        return name

    def matrix_map(self, value: Expr) -> str:
        """Only the driver knows how many elements a lane holds: this is a loop that it unrolls."""
        declare, kind = self.declare, self.type(value)
        word, element = declare.type(DType.i32), declare.matrix_element(value.dtype)
        scalar, pointer = declare.type(value.dtype), declare.pointer("Function", element)

        def as_type(name: str, wanted: str) -> str:  # A matrix's integers are signed, and ours not.
            return name if element == scalar else self.result("bits", f"OpBitcast {wanted} {name}")

        copies = [self.fresh("matrix") for _ in value.args]
        for copy, matrix in zip(copies, value.args, strict=True):
            self.variables.append(
                f"  {copy} = OpVariable {declare.pointer('Function', kind)} Function"
            )
            self.write(f"OpStore {copy} {self.id(matrix)}")
        length = self.result("length", f"OpCooperativeMatrixLengthKHR {word} {kind}")
        head, number, after = map(self.fresh, ("each_element", "element", "next_element"))
        body, latch, end, entry = f"{head}_body", f"{head}_next", f"{head}_end", self.label
        self.write(f"OpBranch {head}")
        self.begin(head)
        self.write(f"{number} = OpPhi {word} {declare.integer(0)} {entry} {after} {latch}")
        more = self.result("more", f"OpULessThan {declare.type(DType.i1)} {number} {length}")
        self.write(f"OpLoopMerge {end} {latch} Unroll")
        self.write(f"OpBranchConditional {more} {body} {end}")
        self.indent += "  "
        self.begin(body)
        places = [self.result("at", f"OpAccessChain {pointer} {copy} {number}") for copy in copies]
        for e in walk([value.attr]):
            if e.op == "arg":
                self.ids[e] = as_type(
                    self.result("x", f"OpLoad {element} {places[e.attr]}"), scalar
                )
            elif e.op != "const":
                self.ids[e] = self.evaluate(e)
        self.write(f"OpStore {places[0]} {as_type(self.id(value.attr), element)}")
        self.write(f"OpBranch {latch}")
        self.begin(latch)
        self.write(f"{after} = OpIAdd {word} {number} {declare.integer(1)}")
        self.write(f"OpBranch {head}")
        self.indent = self.indent[2:]
        self.begin(end)
        return self.result("mapped", f"OpLoad {kind} {copies[0]}")

    def signed(self, value: Expr) -> str:
        """An operation on signed types, although its opcode already says that it is signed.

        spirv-opt, which SwiftShader runs, folds these by the sign of the type instead.
        """

        def kind(each: Expr) -> str:
            is_float = each.dtype.is_float
            return self.type(each) if is_float else self.declare.signed(each.dtype, each.shape)

        def operand(each: Expr) -> str:
            if each.dtype.is_float:
                return self.id(each)
            return self.result("signed", f"OpBitcast {kind(each)} {self.id(each)}")

        operands = " ".join([operand(each) for each in value.args])
        if value.op == "glsl":
            text = f"OpExtInst {kind(value)} %glsl {value.attr} {operands}"
        else:
            text = f"{opcode(value)} {kind(value)} {operands}"
        name = self.result((value.attr or value.op).lower(), text)
        if value.dtype.is_float:
            return name
        return self.result("bits", f"OpBitcast {self.type(value)} {name}")

    def load(self, value: Expr) -> str:
        view = value.attr[0]
        operands = f"{self.type(value)} {self.address(view, value.args[0])}"
        if value.op == "load":
            return self.result(view.name, f"OpLoad {operands}{self.access(view, 'Visible')}")
        _, _, stride, column_major = value.attr
        operands += f" {self.declare.integer(int(column_major))} {self.declare.integer(stride)}"
        access = self.access(view, "Visible")
        return self.result(view.name, f"OpCooperativeMatrixLoadKHR {operands}{access}")

    def builtin(self, name: str) -> str:
        variable, scalar = self.declare.builtin(name), self.declare.type(DType.i32)
        if name in ir.WORKGROUP_IDS:
            axis = self.declare.integer(ir.WORKGROUP_IDS.index(name))
            pointer = self.declare.pointer("Input", scalar)
            variable = self.result("at", f"OpAccessChain {pointer} {variable} {axis}")
        return self.result(_identifier(name), f"OpLoad {scalar} {variable}")

    def push_constant(self, size: int) -> str:
        scalar, number = self.declare.type(DType.i32), self.declare.push_constant(size)
        pointer = self.declare.pointer(self.declare.sizes_storage, scalar)
        address = self.result("at", f"OpAccessChain {pointer} %sizes {number}")
        return self.result("size", f"OpLoad {scalar} {address} {comment(str(size))}")

    def subgroup(self, value: Expr) -> str:
        if value.op == "subgroup_broadcast":
            name, feature, number = "Broadcast", "ballot", value.attr
        elif self.target.has_quad_subgroups:  # The directions 0, 1 and 2 are the masks 1, 2 and 3.
            name, feature, number = "QuadSwap", "quad", value.attr - 1
        else:
            name, feature, number = "ShuffleXor", "shuffle", value.attr
        self.declare.features |= {"subgroup_basic", f"subgroup_{feature}"}
        scope, lanes = self.declare.integer(SUBGROUP), self.declare.integer(number)
        operands = f"{self.type(value)} {scope} {self.id(value.args[0])} {lanes}"
        return self.result(name.lower(), f"OpGroupNonUniform{name} {operands}")


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def comment(text: str) -> str:
    """One line, whatever the text holds: line ends and other unprintables are escaped."""
    return ("; " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)).rstrip()
