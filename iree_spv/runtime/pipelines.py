"""Has the driver compile a bundle's shaders, and binds each dispatch to its buffers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from iree_spv.bundle.model import DispatchCommand, Shader
from iree_spv.bundle.slabs import Slab, slabs
from iree_spv.runtime import vk
from iree_spv.runtime.commands import Recording
from iree_spv.runtime.device import Device
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.memory import DeviceBuffer
from iree_spv.runtime.pipeline_cache import PipelineCache

# A driver's compiler can take hundreds of megabytes for one shader.
COMPILE_THREADS = min(4, os.cpu_count() or 1)


@dataclass(frozen=True)
class BoundDispatch:
    """A dispatch that is ready to be recorded."""

    dispatch: DispatchCommand
    pipeline: vk.Handle
    layout: vk.Handle
    descriptors: vk.Handle
    slabs: Sequence[Slab]

    def record(self, commands: Recording) -> None:
        point, sets = vk.PIPELINE_BIND_POINT_COMPUTE, [self.descriptors]
        for slab in self.slabs:
            commands.reserve(slab.work)
            commands.add("BindPipeline", point, self.pipeline)
            commands.add("BindDescriptorSets", point, self.layout, 0, 1, sets, 0, None)
            if any(slab.base):
                commands.add("DispatchBase", *slab.base, *slab.count)
            else:
                commands.add("Dispatch", *slab.count)


def prepare_launches(
    lifetime: Lifetime,
    dispatches: Sequence[DispatchCommand],
    buffers: Sequence[DeviceBuffer],
    progress: Callable[[int, int], None] | None,
    cache: bool = False,
    compiled: Mapping[Shader, vk.Handle] | None = None,
) -> list[BoundDispatch]:
    if not dispatches:
        return []
    counts = {dispatch.shader: len(dispatch.bindings) for dispatch in dispatches}
    set_layouts, layouts = {}, {}
    for count in set(counts.values()):
        set_layouts[count], layouts[count] = create_layouts(lifetime, count)
    device = lifetime.device
    parts = {it: slabs(it, device.target.cores, device.budget) for it in dispatches}
    flags, pipelines = pipeline_flags(device, dispatches), dict(compiled or {})
    # The largest go first, so that no thread is left alone with one at the end.
    shaders = sorted((it for it in counts if it not in pipelines), key=lambda it: -len(it.spirv))
    known = PipelineCache(lifetime, shaders) if cache else None
    create = functools.partial(create_pipeline, lifetime, cache=known and known.handle)
    jobs = [functools.partial(create, it, layouts[counts[it]], flags[it]) for it in shaders]
    made = lifetime.in_background(jobs, COMPILE_THREADS)
    for shader, pipeline in zip(shaders, made, strict=True):
        pipelines[shader] = pipeline
        if progress:
            progress(len(pipelines), len(counts))
    if known:
        known.store()
    size = vk.struct(
        "VkDescriptorPoolSize",
        type=vk.DESCRIPTOR_TYPE_STORAGE_BUFFER,
        descriptorCount=max(sum(len(dispatch.bindings) for dispatch in dispatches), 1),
    )
    pool = lifetime.create(
        "DescriptorPool", maxSets=len(dispatches), poolSizeCount=1, pPoolSizes=size
    )
    launches = []
    for dispatch in dispatches:
        count = len(dispatch.bindings)
        descriptors = _descriptors(lifetime, pool, set_layouts[count], dispatch, buffers)
        launches.append(
            BoundDispatch(
                dispatch, pipelines[dispatch.shader], layouts[count], descriptors, parts[dispatch]
            )
        )
    return launches


def pipeline_flags(device: Device, dispatches: Sequence[DispatchCommand]) -> dict[Shader, int]:
    """A shader that is launched in slabs must be compiled for a base other than zero."""
    cut = {it.shader for it in dispatches if slabs(it, device.target.cores, device.budget)[1:]}
    base = vk.PIPELINE_CREATE_DISPATCH_BASE_BIT
    return {it.shader: base * (it.shader in cut) for it in dispatches}


def create_layouts(lifetime: Lifetime, count: int) -> tuple[vk.Handle, vk.Handle]:
    """The layouts of a descriptor set of `count` storage buffers, and of a pipeline with it."""
    bindings = [
        vk.struct(
            "VkDescriptorSetLayoutBinding",
            binding=number,
            descriptorType=vk.DESCRIPTOR_TYPE_STORAGE_BUFFER,
            descriptorCount=1,
            stageFlags=vk.SHADER_STAGE_COMPUTE_BIT,
        )
        for number in range(count)
    ]
    set_layout = lifetime.create("DescriptorSetLayout", bindingCount=count, pBindings=bindings)
    return set_layout, lifetime.create("PipelineLayout", setLayoutCount=1, pSetLayouts=[set_layout])


def create_pipeline(
    lifetime: Lifetime, shader: Shader, layout: vk.Handle, flags: int = 0, cache: vk.Handle = None
) -> vk.Handle:
    physical = lifetime.device.physical
    words = vk.ffi.from_buffer("uint32_t[]", np.frombuffer(shader.spirv, "<u4").astype(np.uint32))
    module = lifetime.create("ShaderModule", codeSize=len(shader.spirv), pCode=words)
    stage_flags, required_size = 0, None
    if shader.subgroup_size and physical.field("computeFullSubgroups"):
        stage_flags = vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT_EXT
    if shader.subgroup_size and len(physical.subgroup_sizes) > 1:
        required_size = vk.struct(
            "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo",
            requiredSubgroupSize=shader.subgroup_size,
        )
    stage = vk.struct(
        "VkPipelineShaderStageCreateInfo",
        pNext=required_size,
        flags=stage_flags,
        stage=vk.SHADER_STAGE_COMPUTE_BIT,
        module=module,
        pName=shader.entry_point,
    )
    info = vk.struct("VkComputePipelineCreateInfo", flags=flags, stage=stage, layout=layout)
    arguments = (lifetime.device.handle, cache, 1, info, None)
    return lifetime.own("Pipeline", vk.get("VkPipeline", "vkCreateComputePipelines", *arguments))


def _descriptors(
    lifetime: Lifetime,
    pool: vk.Handle,
    layout: vk.Handle,
    dispatch: DispatchCommand,
    buffers: Sequence[DeviceBuffer],
) -> vk.Handle:
    device = lifetime.device.handle
    info = vk.struct(
        "VkDescriptorSetAllocateInfo",
        descriptorPool=pool,
        descriptorSetCount=1,
        pSetLayouts=[layout],
    )
    descriptors = vk.get("VkDescriptorSet", "vkAllocateDescriptorSets", device, info)
    for number, binding in enumerate(dispatch.bindings):
        place = {"offset": binding.offset, "range": binding.size}
        write = vk.struct(
            "VkWriteDescriptorSet",
            dstSet=descriptors,
            dstBinding=number,
            descriptorCount=1,
            descriptorType=vk.DESCRIPTOR_TYPE_STORAGE_BUFFER,
            pBufferInfo=vk.struct(
                "VkDescriptorBufferInfo", buffer=buffers[binding.buffer].handle, **place
            ),
        )
        vk.call("vkUpdateDescriptorSets", device, 1, write, 0, None)
    return descriptors
