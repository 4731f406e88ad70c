"""Has the driver compile a bundle's shaders, and binds each dispatch to its buffers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from iree_spv.bundle.model import Bundle, DispatchCommand, Shader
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
class Pipeline:
    handle: vk.Handle
    set_layout: vk.Handle
    layout: vk.Handle


class Precompiled:
    """A pipeline that was made before its bundle. It is released with this object."""

    def __init__(self, device: Device, flags: int) -> None:
        self.lifetime, self.flags = Lifetime(device, self), flags
        self.handle: vk.Handle = None

    def release(self) -> None:
        self.lifetime.release()


PRECOMPILED: WeakKeyDictionary[Shader, Precompiled] = WeakKeyDictionary()


@dataclass(frozen=True)
class BoundDispatch:
    """A dispatch that is ready to be recorded."""

    dispatch: DispatchCommand
    pipeline: Pipeline
    descriptors: vk.Handle
    slabs: Sequence[Slab]

    def record(self, commands: Recording) -> None:
        point, sets, layout = (
            vk.PIPELINE_BIND_POINT_COMPUTE,
            [self.descriptors],
            self.pipeline.layout,
        )
        words = vk.ffi.new("uint32_t[]", [it % 2**32 for it in self.dispatch.push_constants])
        for slab in self.slabs:
            commands.reserve(slab.work)
            commands.add("BindPipeline", point, self.pipeline.handle)
            commands.add("BindDescriptorSets", point, layout, 0, 1, sets, 0, None)
            if len(words):
                stage = vk.SHADER_STAGE_COMPUTE_BIT
                commands.add("PushConstants", layout, stage, 0, 4 * len(words), words)
            if any(slab.base):
                commands.add("DispatchBase", *slab.base, *slab.count)
            else:
                commands.add("Dispatch", *slab.count)


def create_pipelines(
    lifetime: Lifetime,
    dispatches: Sequence[DispatchCommand],
    flags: Mapping[Shader, int],
    progress: Callable[[int, int], None] | None = None,
    cache: bool = False,
    compiled: Mapping[Shader, vk.Handle] | None = None,
) -> dict[Shader, Pipeline]:
    counts = {it.shader: layout_counts(it) for it in dispatches}
    layouts = {it: create_layouts(lifetime, *it) for it in set(counts.values())}
    handles = dict(compiled or {})
    for shader in counts:
        early = PRECOMPILED.pop(shader, None)
        if early and (early.lifetime.device, early.flags) == (lifetime.device, flags[shader]):
            lifetime.on_release(early.release)
            handles[shader] = early.handle
            if progress:
                progress(len(handles), len(counts))
    # The largest go first, so that no thread is left alone with one at the end.
    shaders = sorted((it for it in counts if it not in handles), key=lambda it: -len(it.spirv))
    known = PipelineCache(lifetime, shaders) if cache and shaders else None
    create = functools.partial(create_pipeline, lifetime, cache=known and known.handle)
    jobs = [functools.partial(create, it, layouts[counts[it]][1], flags[it]) for it in shaders]
    made = lifetime.in_background(jobs, COMPILE_THREADS)
    for shader, handle in zip(shaders, made, strict=True):
        handles[shader] = handle
        if progress:
            progress(len(handles), len(counts))
    if known:
        known.store()
    return {it: Pipeline(handles[it], *layouts[own]) for it, own in counts.items()}


def bind(
    lifetime: Lifetime,
    dispatches: Sequence[DispatchCommand],
    buffers: Sequence[DeviceBuffer],
    pipelines: Mapping[Shader, Pipeline],
) -> list[BoundDispatch]:
    if not dispatches:
        return []
    device, kind = lifetime.device, vk.DESCRIPTOR_TYPE_STORAGE_BUFFER
    slots = [(k, *each) for k, it in enumerate(dispatches) for each in enumerate(it.bindings)]
    size = vk.struct("VkDescriptorPoolSize", type=kind, descriptorCount=max(len(slots), 1))
    pool = lifetime.create(
        "DescriptorPool", maxSets=len(dispatches), poolSizeCount=1, pPoolSizes=size
    )
    info = vk.struct(
        "VkDescriptorSetAllocateInfo",
        descriptorPool=pool,
        descriptorSetCount=len(dispatches),
        pSetLayouts=[pipelines[it.shader].set_layout for it in dispatches],
    )
    sets = vk.ffi.new("VkDescriptorSet[]", len(dispatches))
    vk.call("vkAllocateDescriptorSets", device.handle, info, sets)
    # Whole arrays at once: each new size pays for this, and `vk.struct` takes ten times as long.
    places = vk.ffi.new(
        "VkDescriptorBufferInfo[]",
        [(buffers[it.buffer].handle, it.offset, it.size) for *_, it in slots],
    )
    common = {
        "sType": vk.STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
        "descriptorCount": 1,
        "descriptorType": kind,
    }
    writes = [
        common | {"dstSet": sets[owner], "dstBinding": number, "pBufferInfo": places + k}
        for k, (owner, number, _) in enumerate(slots)
    ]
    array = vk.ffi.new("VkWriteDescriptorSet[]", writes)
    vk.call("vkUpdateDescriptorSets", device.handle, len(writes), array, 0, None)
    return [
        BoundDispatch(it, pipelines[it.shader], own, slabs(it, device.target.cores, device.budget))
        for it, own in zip(dispatches, sets, strict=True)
    ]


def pipeline_flags(device: Device, bundle: Bundle) -> dict[Shader, int]:
    """A shader that may be launched in slabs must be compiled for a base other than zero."""
    cores, dispatches = device.target.cores, bundle.dispatches
    cut = {it.shader for it in dispatches if bundle.ranges or slabs(it, cores, device.budget)[1:]}
    base = vk.PIPELINE_CREATE_DISPATCH_BASE_BIT
    return {it.shader: base * (it.shader in cut) for it in dispatches}


def layout_counts(dispatch: DispatchCommand) -> tuple[int, int]:
    """What `create_layouts` takes."""
    return len(dispatch.bindings), len(dispatch.push_constants)


def create_layouts(lifetime: Lifetime, count: int, words: int) -> tuple[vk.Handle, vk.Handle]:
    """The layouts of a set of `count` storage buffers, and of a pipeline that also pushes words."""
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
    pushed = vk.struct(
        "VkPushConstantRange", stageFlags=vk.SHADER_STAGE_COMPUTE_BIT, size=4 * words
    )
    return set_layout, lifetime.create(
        "PipelineLayout",
        setLayoutCount=1,
        pSetLayouts=[set_layout],
        pushConstantRangeCount=int(words > 0),
        pPushConstantRanges=pushed,
    )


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
