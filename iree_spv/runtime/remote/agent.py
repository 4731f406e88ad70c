"""Bundles on the device of one agent. It has the methods of the tuner's local worker.

A bundle is held under a key, and gets device memory as it is first used. Equal shaders, weights and
inputs are one object in the agent for as long as any bundle has them, so they cross once.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from iree_spv.bundle import patches
from iree_spv.bundle.c_tables import FEATURE_BITS, NONE, Tables, tables_of
from iree_spv.bundle.manifest import WEIGHTS, file_contents
from iree_spv.bundle.model import Bundle
from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError
from iree_spv.runtime import drivers
from iree_spv.runtime.remote import project
from iree_spv.runtime.remote.channel import Channel
from iree_spv.runtime.remote.messages import Kind, Reply, ask
from iree_spv.runtime.remote.queries import devices_of

_UNTIMED, _WHOLE, _BY_DISPATCH = range(3)  # As `enum timing`.


@dataclass(eq=False)
class _Shared:
    """A blob or a shader in the agent."""

    id: int
    compile_seconds: float = 0.0
    first_seconds: float | None = None  # Of its first launch, in which some drivers compile.


@dataclass
class _Held:
    bundle: Bundle
    tables: Tables
    inputs: Sequence[Array]
    shaders: list[_Shared] = field(default_factory=list)
    weights: list[_Shared] = field(default_factory=list)
    given: list[_Shared] = field(default_factory=list)  # The inputs.
    model: int | None = None  # Its id, while it has memory.
    sizes: list[int] | None = None  # For which it is bound,
    written: list[_Shared] | None = None  # and the inputs that it has been given there.


class Agent:
    def __init__(
        self,
        words: Sequence[str],
        selector: int | str | None = None,
        robust: bool = False,
        cutoff: float = math.inf,
    ) -> None:
        """Starts the command, and opens a device. `cutoff` is as `Channel` has it."""
        self.channel = channel = Channel(words, project.version())
        channel.cutoff = cutoff
        self._held: dict[Hashable, _Held] = {}
        self._shared: dict[Hashable, _Shared] = {}  # By content.
        self._ids = itertools.count()
        try:
            self.physical = physical = drivers.pick(devices_of(channel), selector)
            self.info, self.timestamp_bits = physical.info, physical.timestamp_bits
            names = physical.offered.features | {"subgroup_size"}
            features = sum(1 << FEATURE_BITS.index(it) for it in names)
            self._ask(Kind.OPEN, physical.handle, physical.queue_family, features, robust)
        except BaseException:
            channel.stop()
            raise

    def begin(self, key: Hashable, bundle: Bundle, inputs: Sequence[Array]) -> None:
        """`bundle` is one variant. If it is held already, only the inputs change."""
        if key not in self._held:
            self._held[key] = _Held(bundle, tables_of(bundle)[0], inputs)
        self._held[key].inputs, self._held[key].given = inputs, []

    def finish(self, key: Hashable, seconds: float) -> float | None:
        """How long compiling its kernels and launching each once would take if none were known.

        The agent does one thing at a time, so this cannot give up after `seconds`.
        """
        held = self._held[key]
        self._compile(held)
        if any(it.first_seconds is None for it in held.shaders):
            rows = [it for it in held.tables.dispatches if it.whole == NONE]
            for row, first in zip(rows, self.profile(key), strict=True):
                if held.shaders[row.shader].first_seconds is None:
                    held.shaders[row.shader].first_seconds = first
        return sum(it.compile_seconds + (it.first_seconds or 0) for it in set(held.shaders))

    def results(self, key: Hashable, poisons: bool = True) -> list[Array]:
        model = self._model(key)
        if poisons:
            self._ask(Kind.POISON, model)
        self._ask(Kind.RUN, model, 1, _UNTIMED)
        reply, results = self._ask(Kind.READ, model), []
        for it in (it for it in self._held[key].bundle.buffers if it.kind == "output"):
            shape = [reply.number() for _ in it.shape]
            results.append(np.frombuffer(reply.data(), it.numpy_dtype).reshape(shape).copy())
        return results

    def profile(self, key: Hashable) -> list[float]:
        """The seconds of each dispatch, summed over the patches and without their copies."""
        pairs = zip(
            self._held[key].tables.dispatches, self._laps(key, 1, _BY_DISPATCH), strict=True
        )
        return [seconds for row, seconds in pairs if row.whole == NONE]

    def time(self, key: Hashable, repeats: int) -> float:
        """The mean of runs that follow each other on the device."""
        return self._laps(key, repeats, _WHOLE)[0] / repeats

    def evict(self, key: Hashable) -> None:
        """Frees its device memory until it is next used."""
        held = self._held[key]
        if held.model is not None:
            self._ask(Kind.FORGET, held.model)
        held.model = held.sizes = held.written = None

    def drop(self, key: Hashable) -> None:
        if key in self._held:
            self.evict(key)
            del self._held[key]
            self._forget_unused()

    def _ask(self, kind: Kind, *values: object) -> Reply:
        return ask(self.channel, kind, *values)

    def _laps(self, key: Hashable, repeats: int, timing: int) -> list[float]:
        if not self.physical.timestamp_bits:
            raise DeviceError(f"{self.physical.info.name} has no timestamps: time whole calls")
        ticks = np.frombuffer(self._ask(Kind.RUN, self._model(key), repeats, timing).rest, "<u8")
        return [int(it) * self.physical.limits.timestampPeriod * 1e-9 for it in ticks]

    def _compile(self, held: _Held) -> None:
        for row in held.tables.shaders[len(held.shaders) :]:
            if row not in self._shared:
                microseconds = self._ask(Kind.COMPILE, id := next(self._ids), row).number()
                self._shared[row] = _Shared(id, microseconds * 1e-6)
            held.shaders.append(self._shared[row])

    def _blob(self, data: bytes | memoryview) -> _Shared:
        if (digest := hashlib.sha256(data).digest()) not in self._shared:
            self._ask(Kind.STORE, id := next(self._ids), data)
            self._shared[digest] = _Shared(id)
        return self._shared[digest]

    def _model(self, key: Hashable) -> int:
        """Loaded, bound for the size of its inputs, and with those in place."""
        held = self._held[key]
        if held.model is None:
            self._compile(held)
            chunks = file_contents(held.bundle).get(WEIGHTS, ())
            held.weights = held.weights or [self._blob(it) for it in chunks if len(it)]
            # The agent lends the model the pipelines of the shaders that it has compiled.
            rows = [it._replace(code=b"") for it in held.tables.shaders]
            parts = ([it.id for it in own] for own in (held.shaders, held.weights))
            self._ask(Kind.LOAD, id := next(self._ids), held.tables._replace(shaders=rows), *parts)
            held.model = id
        if (sizes := _sizes(held)) != held.sizes:
            held.sizes = held.written = None
            self._ask(Kind.BIND, held.model, sizes)
            held.sizes = sizes
        held.given = held.given or [self._blob(_elements(it)) for it in held.inputs]
        if held.given != held.written:
            for port, blob in enumerate(held.given):
                self._ask(Kind.WRITE, held.model, port, blob.id)
            held.written = held.given
            self._forget_unused()
        return held.model

    def _forget_unused(self) -> None:
        used = {
            it for own in self._held.values() for it in (*own.shaders, *own.weights, *own.given)
        }
        for content in [content for content, it in self._shared.items() if it not in used]:
            self._ask(Kind.FORGET, self._shared.pop(content).id)


def _sizes(held: _Held) -> list[int]:
    """As NAME_bind takes them."""
    shapes = [it.shape for it in held.inputs]
    if patching := held.bundle.patching:
        return list(patches.image_size(patching, shapes, bool(held.bundle.ranges)))
    ports = zip(held.tables.ports, shapes, strict=False)
    return [extent for port, shape in ports if port.first_size != NONE for extent in shape]


def _elements(array: Array) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view("u1").data
