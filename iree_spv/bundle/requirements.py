"""What a bundle needs of a device, and where a target falls short of it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from iree_spv.bundle.model import Bundle
from iree_spv.errors import BundleError
from iree_spv.target import MatrixShape, Target

LIMITS = {
    "invocations": "invocations per workgroup",
    "shared_bytes": "bytes of shared memory",
    "bindings": "storage buffers per shader",
    "buffer_range": "bytes per binding",
    "allocation": "bytes per allocation",
    "loop_trips": "loop trips per invocation",
}
# The devices that each profile is meant for: those of a vendor's ID, or with this in their name.
DEVICES = {
    "swiftshader": (0, "SwiftShader"),
    "lavapipe": (0, "llvmpipe"),
    "lavapipe-26": (0, "llvmpipe"),
    "apple-m": (0x106B, "Apple"),  # Mesa's driver for them states Mesa as the vendor.
    "nvidia-ampere": (0x10DE, None),
    "amd-rdna3": (0x1002, None),
    "intel-arc": (0x8086, None),
    "arm-valhall": (0x13B5, None),
    "qualcomm-adreno": (0x5143, None),
}


@dataclass(frozen=True)
class Requirements:
    """Each number is held against the Target's field of the same name after `max_`."""

    features: tuple[str, ...]
    matrix_shapes: tuple[MatrixShape, ...]
    subgroup_size: int | None
    workgroup_count: tuple[int, ...]
    invocations: int
    shared_bytes: int
    bindings: int
    buffer_range: int
    allocation: int
    loop_trips: int


def is_meant_for(profile: str, vendor: int, name: str) -> bool:
    own, mark = DEVICES.get(profile, (0, None))
    return bool((own and own == vendor) or (mark and mark in name))


def requirements_of(bundle: Bundle) -> Requirements:
    """Of one variant, with its set-up."""
    bundle = bundle.largest
    dispatches, buffers = bundle.all_dispatches + bundle.packing, bundle.buffers + bundle.weights
    shaders = dict.fromkeys(it.shader for it in dispatches)
    subgroup_sizes = {shader.subgroup_size for shader in shaders} - {None}
    if len(subgroup_sizes) > 1:
        raise BundleError(f"the shaders of {bundle.function!r} ask for different subgroup sizes")
    counts = [dispatch.workgroup_count for dispatch in dispatches]
    return Requirements(
        features=tuple(sorted({name for shader in shaders for name in shader.features})),
        matrix_shapes=tuple(dict.fromkeys(it for shader in shaders for it in shader.matrix_shapes)),
        subgroup_size=next(iter(subgroup_sizes), None),
        workgroup_count=tuple(max(axis) for axis in zip((0, 0, 0), *counts, strict=True)),
        invocations=max((math.prod(shader.workgroup_size) for shader in shaders), default=0),
        shared_bytes=max((shader.shared_bytes for shader in shaders), default=0),
        bindings=max((len(dispatch.bindings) for dispatch in dispatches), default=0),
        buffer_range=max((it.size for each in dispatches for it in each.bindings), default=0),
        allocation=max((buffer.size_bytes for buffer in buffers), default=0),
        loop_trips=max((shader.loop_trips for shader in shaders), default=0),
    )


def shortfalls(needs: Requirements, target: Target) -> list[str]:
    """Each need that `target` does not meet, in words."""
    lacks = [f"the feature {name}" for name in needs.features if name not in target.features]
    lacks += [
        f"{it.m}x{it.n}x{it.k} matrices of {it.operand} into {it.accumulator}"
        for it in needs.matrix_shapes
        if it not in target.matrix_shapes
    ]
    if needs.subgroup_size not in (None, target.subgroup_size):
        offered = target.subgroup_size or "no fixed size"
        lacks.append(f"subgroups of {needs.subgroup_size} (it has {offered})")
    for axis, count, most in zip(
        "xyz", needs.workgroup_count, target.max_workgroup_count, strict=True
    ):
        if count > most:
            lacks.append(f"{count} workgroups along {axis} (it allows {most})")
    for name, unit in LIMITS.items():
        needed, limit = getattr(needs, name), getattr(target, f"max_{name}")
        if limit is not None and needed > limit:
            lacks.append(f"{needed} {unit} (it allows {limit})")
    return lacks
