"""Keeps the driver's machine code for a set of shaders in the cache on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from iree_spv import cache
from iree_spv.bundle.model import Shader
from iree_spv.runtime import vk
from iree_spv.runtime.lifetime import Lifetime

_PART = "pipelines"


class PipelineCache:
    """A VkPipelineCache that begins with what an earlier process stored for these shaders."""

    def __init__(self, lifetime: Lifetime, shaders: Iterable[Shader]) -> None:
        # An empty cache's header names the vendor, the device and the driver's build.
        state = hashlib.sha256(_contents(lifetime, lifetime.create("PipelineCache")))
        state.update(ascii((lifetime.device.name, lifetime.device.info.driver)).encode())
        for shader in shaders:
            state.update(hashlib.sha256(shader.spirv).digest())
        self._lifetime, self._key = lifetime, state.hexdigest()
        known = (cache.get(self._key) or {}).get(_PART, b"")
        data = vk.ffi.from_buffer(known) if known else None
        self.handle = lifetime.create(
            "PipelineCache", initialDataSize=len(known), pInitialData=data
        )
        self._size = len(_contents(lifetime, self.handle))

    def store(self) -> None:
        if len(contents := _contents(self._lifetime, self.handle)) != self._size:
            cache.put(self._key, {_PART: [contents]})


def _contents(lifetime: Lifetime, handle: vk.Handle) -> bytes:
    size = vk.ffi.new("size_t *")
    vk.call("vkGetPipelineCacheData", lifetime.device.handle, handle, size, None)
    data = vk.ffi.new("char[]", size[0])
    vk.call("vkGetPipelineCacheData", lifetime.device.handle, handle, size, data)
    return bytes(vk.ffi.buffer(data, size[0]))
