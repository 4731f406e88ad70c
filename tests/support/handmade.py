"""Bundles made by hand, so that the runtime and the bundle format are tested on their own."""

import functools
import subprocess

import numpy as np

from iree_spv.bundle.model import Binding, Buffer, Bundle, DispatchCommand, Shader
from iree_spv.dtypes import DType

# c[i] = a[i] + b[i], with b[i] added `trips` times over.
_ADD = """
OpCapability Shader
OpMemoryModel Logical GLSL450
OpEntryPoint GLCompute %main "{entry}" %id
OpExecutionMode %main LocalSize {size} 1 1
OpDecorate %id BuiltIn GlobalInvocationId
OpDecorate %floats ArrayStride 4
OpMemberDecorate %block 0 Offset 0
OpDecorate %block Block
OpDecorate %a DescriptorSet 0
OpDecorate %a Binding 0
OpDecorate %a NonWritable
OpDecorate %b DescriptorSet 0
OpDecorate %b Binding 1
OpDecorate %b NonWritable
OpDecorate %c DescriptorSet 0
OpDecorate %c Binding 2
%void = OpTypeVoid
%function = OpTypeFunction %void
%bool = OpTypeBool
%u32 = OpTypeInt 32 0
%f32 = OpTypeFloat 32
%uvec3 = OpTypeVector %u32 3
%id_pointer = OpTypePointer Input %uvec3
%floats = OpTypeRuntimeArray %f32
%block = OpTypeStruct %floats
%block_pointer = OpTypePointer StorageBuffer %block
%pointer = OpTypePointer StorageBuffer %f32
%zero = OpConstant %u32 0
%one = OpConstant %u32 1
%trips = OpConstant %u32 {trips}
%id = OpVariable %id_pointer Input
%a = OpVariable %block_pointer StorageBuffer
%b = OpVariable %block_pointer StorageBuffer
%c = OpVariable %block_pointer StorageBuffer
%main = OpFunction %void None %function
%entry = OpLabel
%ids = OpLoad %uvec3 %id
%i = OpCompositeExtract %u32 %ids 0
%a_at = OpAccessChain %pointer %a %zero %i
%b_at = OpAccessChain %pointer %b %zero %i
%c_at = OpAccessChain %pointer %c %zero %i
%x = OpLoad %f32 %a_at
%y = OpLoad %f32 %b_at
OpBranch %head
%head = OpLabel
%trip = OpPhi %u32 %zero %entry %next %body
%sum = OpPhi %f32 %x %entry %more %body
%go = OpULessThan %bool %trip %trips
OpLoopMerge %done %body None
OpBranchConditional %go %body %done
%body = OpLabel
%more = OpFAdd %f32 %sum %y
%next = OpIAdd %u32 %trip %one
OpBranch %head
%done = OpLabel
OpStore {result} %sum
OpReturn
OpFunctionEnd
"""


@functools.cache
def assemble(text):
    command = ["spirv-as", "--target-env", "vulkan1.1", "-o", "-", "-"]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout


def add_assembly(trips=1, size=8, entry="main", result="%c_at"):
    return _ADD.format(trips=trips, size=size, entry=entry, result=result)


def add_shader(name="add", trips=1, **fields):
    text = add_assembly(trips)
    return Shader(name, text, assemble(text), (8, 1, 1), **fields)


def chain(count=64, shader=None):
    """(x, y) -> (2x + y + 3w, x + y) for w = 0, 1, 2..., with a pool that is used twice."""
    shader = shader or add_shader()

    def buffer(name, kind, **fields):
        return Buffer(name, kind, DType.f32, (count // 8, 8), **fields)

    def add(a, b, c, barrier=True):
        bindings = tuple(Binding(index, 0, 4 * count, index == c) for index in (a, b, c))
        groups = (count // 8, 1, 1)
        return DispatchCommand(
            f"add_{c}", shader, bindings, groups, barrier, (f"layer {c}",), {"x": [8]}
        )

    weights = np.arange(count, dtype=np.float32).reshape(-1, 8)
    buffers = (
        buffer("x", "input"),
        buffer("y", "input"),
        buffer("w", "constant", data=weights),
        buffer("t0", "temporary", pool=0),
        buffer("t1", "temporary", pool=1),
        buffer("t2", "temporary", pool=0),
        buffer("sum", "output"),
        buffer("pair", "output"),
        buffer("t3", "temporary", pool=1),
    )
    steps = (
        add(0, 2, 3),
        add(0, 1, 7, False),
        add(3, 2, 4),
        add(4, 2, 5),
        add(5, 0, 8),
        add(8, 1, 6),
    )
    return Bundle("chain", "vulkan-baseline", buffers, steps)


def chain_case(count=64, seed=0):
    """Inputs for `chain`, and the right results."""
    x, y = np.random.default_rng(seed).integers(-99, 99, (2, count // 8, 8)).astype(np.float32)
    return [x, y], [2 * x + y + 3 * np.arange(count, dtype=np.float32).reshape(-1, 8), x + y]
