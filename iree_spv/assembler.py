"""A shader for each distinct kernel. spirv-tools check one while the next is planned or emitted."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, Self

from iree_spv import spirv
from iree_spv.bundle.model import Shader
from iree_spv.errors import LimitError, ToolError
from iree_spv.ir import expr
from iree_spv.lower import Lowered
from iree_spv.planner import Launch
from iree_spv.schedule.model import Role
from iree_spv.target import Target

# Is given a valid shader and its counts of bindings and push constants, on any thread.
Listener = Callable[[Shader, int, int], None]


class Assembled(NamedTuple):
    """A shader, and the sizes that it takes: see `spirv.Module`."""

    shader: Shader
    push_constants: tuple[int, ...] = ()
    arguments: tuple[int, ...] = ()


class Assembler:
    """No thread of it outlives its `with` block."""

    def __init__(
        self,
        target: Target,
        known: MutableMapping[object, Shader] | None = None,
        listener: Listener | None = None,
    ) -> None:
        self._target, self._listener = target, listener
        self._known = {} if known is None else known
        self._pool = ThreadPoolExecutor(2)
        self._pending: dict[Lowered, Future[Assembled]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add(self, launch: Launch, number: int) -> None:
        """Begins its shader, which is named after the first launch that needs it."""
        if launch.lowered in self._pending:
            return
        if launch.schedule.has(Role.FRAGMENT) and not spirv.supports_cooperative_matrix():
            raise ToolError(
                f"{launch.dispatch.title} uses the matrix units of {self._target.name}, which the "
                f"installed spirv-tools cannot validate; {spirv.INSTALL_TOOLS}. Or do without "
                "them, with the target vulkan-baseline"
            )
        name = f"{launch.dispatch.name}_{number}"
        try:
            module = spirv.emit(replace(launch.lowered.kernel, name=name), self._target)
        except LimitError as error:
            raise LimitError(f"{launch.dispatch.title}: {error}") from None
        expr.release()
        self._pending[launch.lowered] = self._pool.submit(self._check, name, module, launch.lowered)

    def finish(
        self, launches: Sequence[Launch], progress: Callable[[int, int], None] | None
    ) -> dict[Lowered, Assembled]:
        """Each new shader begins with a comment that names the layers which it serves."""
        users: dict[Lowered, list[int]] = {}
        for number, launch in enumerate(launches):
            users.setdefault(launch.lowered, []).append(number)
        firsts = {it: launches[own[0]] for it, own in users.items()}
        keys = {it: (first.dispatch.code, first.schedule) for it, first in firsts.items()}
        done = {it: Assembled(self._known[key]) for it, key in keys.items() if key in self._known}
        new = [it for it in users if it not in done]
        for count, it in enumerate(new, 1):
            self.add(firsts[it], users[it][0])
            if progress:
                progress(count, len(new))
        for it in new:
            shader, pushed, arguments = self._pending[it].result()
            if layers := dict.fromkeys(x for k in users[it] for x in launches[k].dispatch.layers):
                heading = spirv.comment(f"layers: {', '.join(layers)}")
                shader = replace(shader, assembly=f"{heading}\n{shader.assembly}")
            done[it] = Assembled(shader, pushed, arguments)
            if not (pushed or it.kernel.is_family):
                self._known[keys[it]] = shader
        return done

    def _check(self, name: str, module: spirv.Module, lowered: Lowered) -> Assembled:
        shader = Shader(
            name,
            module.assembly,
            spirv.assemble(module.assembly),
            (lowered.kernel.workgroup_size, 1, 1),
            lowered.kernel.subgroup_size,
            lowered.shared_bytes,
            lowered.loop_trips,
            module.features,
            module.matrix_shapes,
        )
        if self._listener:
            bindings = len(lowered.sources) + bool(module.arguments)
            self._listener(shader, bindings, len(module.push_constants))
        return Assembled(shader, module.push_constants, module.arguments)
