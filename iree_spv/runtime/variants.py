"""Holds a bundle's variants against a device, and takes the best that it can run."""

from __future__ import annotations

import dataclasses

import numpy as np

from iree_spv.bundle.model import Bundle
from iree_spv.bundle.reflect import spirv_version
from iree_spv.bundle.requirements import is_meant_for, requirements_of, shortfalls
from iree_spv.errors import DeviceError
from iree_spv.runtime.device import Device


def variant_for(device: Device, bundle: Bundle) -> Bundle:
    """The one that is meant for the device, else the first that fits; as NAME_device.c does.

    Those with matrix units come last where the device's are slow or broken.
    """

    def rank(variant: Bundle) -> tuple[bool, bool]:
        has_matrices = any(it.matrix_shapes for it in variant.shaders)
        is_own = is_meant_for(variant.target, device.physical.vendor, device.name)
        return has_matrices and not device.target.matrix_shapes, not is_own

    refused = {}
    for variant in sorted(bundle.variants, key=rank):
        refused[variant.target] = _lacks(device, variant)
        if not refused[variant.target]:
            return variant
    nearest = min(refused, key=lambda it: len(refused[it]))
    among = f" (the nearest of {len(refused)} variants)" * (len(refused) > 1)
    raise DeviceError(
        f"{bundle.function!r}, compiled for {nearest!r}{among}, needs what {device.name} lacks: "
        f"{'; '.join(refused[nearest])}. Compile it for this device (target {device.target.name!r})"
    )


def _lacks(device: Device, variant: Bundle) -> list[str]:
    physical = device.physical
    needs = requirements_of(variant)
    size = needs.subgroup_size if needs.subgroup_size in physical.subgroup_sizes else None
    target = dataclasses.replace(
        physical.offered,
        subgroup_size=size or device.target.subgroup_size,
        max_invocations=physical.max_invocations(size),
    )
    lacks, shaders = shortfalls(needs, target), variant.stored_shaders
    most = tuple(physical.limits.maxComputeWorkGroupSize)
    sizes = {shader.workgroup_size for shader in shaders}
    lacks += [
        f"workgroups of {it} (it allows {most})" for it in sizes if any(np.greater(it, most)[1:])
    ]
    readable = {(1, 1): (1, 3), (1, 2): (1, 5)}.get(physical.version[:2], (1, 6))
    newest = max((spirv_version(shader.spirv) for shader in shaders), default=readable)
    if newest > readable:
        lacks.append(f"SPIR-V {newest[0]}.{newest[1]}")
    return lacks
