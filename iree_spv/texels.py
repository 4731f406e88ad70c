"""The kernels that convert between a VkImage's texels and an image tensor's pixels.

A swapchain's format is known only when the application runs, so these cannot fuse into a layer.
They work on copies in buffers, which the C library pads to whole workgroups.
"""

from __future__ import annotations

from itertools import permutations

from iree_spv import spirv
from iree_spv.bundle.c_tables import TEXELS, Conversions
from iree_spv.bundle.model import Bundle, Shader
from iree_spv.dtypes import COMPONENTS, PIXELS, WHITE, DType
from iree_spv.frontend.pixels import nearest_byte
from iree_spv.index import variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import FlatArray, Kernel, Space
from iree_spv.target import load_target

_INVOCATIONS, _MOST_WORKGROUPS = 128, 2**15  # As in NAME_image.c.


def conversions(bundle: Bundle) -> Conversions:
    """From each kind of texel to each other, for any device, if the bundle has an image."""
    if all(it.layout != PIXELS for it in bundle.buffers):
        return {}
    target, shaders = load_target("vulkan-baseline"), {}
    for source, sink in permutations(TEXELS, 2):
        kernel = _kernel(source, sink)
        assembly = spirv.emit(kernel, target).assembly
        size = (_INVOCATIONS, 1, 1)
        shaders[source, sink] = Shader(kernel.name, assembly, spirv.assemble(assembly), size)
    return shaders


def _kernel(source: str, sink: str) -> Kernel:
    """An invocation converts a pixel."""
    size = _MOST_WORKGROUPS * _INVOCATIONS * COMPONENTS
    given = FlatArray("given", TEXELS[source], size, Space.INPUT)
    made = FlatArray("made", TEXELS[sink], size, Space.OUTPUT)
    workgroup = variable(ir.WORKGROUP_IDS[0], _MOST_WORKGROUPS)
    pixel = workgroup * _INVOCATIONS + variable(ir.INVOCATION_ID, _INVOCATIONS)
    offset = expr.position(pixel * COMPONENTS)
    texel = ir.load(given, offset, COMPONENTS)
    parts = [ir.element(texel, source.index(letter)) for letter in sink[:COMPONENTS]]
    body = (ir.Store(made, offset, ir.vector([_converted(it, made.dtype) for it in parts])),)
    name, comment = f"{source}_to_{sink}", (f"convert texels from {source} to {sink}",)
    count = (_MOST_WORKGROUPS, 1, 1)
    return Kernel(name, comment, (given, made), (), _INVOCATIONS, count, None, body)


def _converted(component: Expr, dtype: DType) -> Expr:
    if component.dtype is dtype:
        return component
    scale = expr.const(1 / WHITE if dtype.is_float else WHITE, DType.f32)
    value = expr.apply("mulf", expr.convert(component, DType.f32, unsigned=True), scale)
    return expr.convert(value, dtype) if dtype.is_float else nearest_byte(value)
