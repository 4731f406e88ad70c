"""A shader for each distinct kernel, made on as many cores as are free.

While later dispatches are planned, forks take the kernels so far, from the first on. The planning
process then takes what is left, from the last back. spirv-tools check one shader while the next is
emitted.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, Self

from iree_spv import spirv
from iree_spv.bundle.model import Shader
from iree_spv.errors import Error, LimitError, ToolError
from iree_spv.forks import Ahead, idle_cores, spare_cores
from iree_spv.ir import expr
from iree_spv.kernel.ir import statements
from iree_spv.lower import Lowered
from iree_spv.planner import Launch
from iree_spv.schedule.model import Role
from iree_spv.target import Target

# Is given a valid shader and its counts of bindings and push constants, on any thread.
Listener = Callable[[Shader, int, int], None]

_WORTH_A_FORK = 200  # Statements. Fewer are emitted in about the time that forking takes.


class Assembled(NamedTuple):
    """A shader, and the sizes that it takes: see `spirv.Module`."""

    shader: Shader
    push_constants: tuple[int, ...] = ()
    arguments: tuple[int, ...] = ()


class Assembler:
    """No thread or process of it outlives its `with` block."""

    def __init__(
        self,
        target: Target,
        known: MutableMapping[object, Shader] | None = None,
        listener: Listener | None = None,
    ) -> None:
        self._target, self._listener = target, listener
        self._known = {} if known is None else known
        self._pool = ThreadPoolExecutor(2)
        self._launches: dict[Lowered, tuple[Launch, str]] = {}  # The first of each, and its name.
        self._waiting: list[Lowered] = []
        self._statements = 0  # Of those that wait.
        self._ahead = Ahead[Lowered, Assembled]()
        self._begun: dict[Lowered, Future[Assembled]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ahead.end()
        self._pool.shutdown(cancel_futures=True)

    def add(self, launch: Launch, number: int) -> None:
        """Its shader is named after the first launch that needs it."""
        self._enlist(launch, number)
        if self._listener:  # Its driver needs the shader now, and the other cores.
            self._begin(launch.lowered)
        elif not self._ahead.get(launch.lowered):  # Asking also lets a fork go that is done.
            self._hand_out(min(idle_cores(), 1))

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
        for it in new:
            self._enlist(firsts[it], users[it][0])
        self._hand_out(spare_cores())
        for count, it in enumerate(reversed(new) if self._ahead else new, 1):
            self._begin(it)
            if progress:
                progress(count, len(new))
        self._ahead.end()
        for it in new:
            shader, pushed, arguments = self._begun[it].result()
            if layers := dict.fromkeys(x for k in users[it] for x in launches[k].dispatch.layers):
                heading = spirv.comment(f"layers: {', '.join(layers)}")
                shader = replace(shader, assembly=f"{heading}\n{shader.assembly}")
            done[it] = Assembled(shader, pushed, arguments)
            if not (pushed or it.kernel.is_family):
                self._known[keys[it]] = shader
        return done

    def _enlist(self, launch: Launch, number: int) -> None:
        if launch.lowered not in self._launches:
            self._launches[launch.lowered] = launch, f"{launch.dispatch.name}_{number}"
            self._waiting.append(launch.lowered)
            self._statements += len(statements(launch.lowered.kernel.body))

    def _hand_out(self, forks: int) -> None:
        if self._listener or forks < 1 or self._statements < _WORTH_A_FORK:
            return
        self._ahead.start(lambda it: self._check(it, self._emit(it)), self._waiting, forks)
        self._waiting, self._statements = [], 0

    def _begin(self, lowered: Lowered) -> None:
        if lowered in self._begun:
            return
        future = Future[Assembled]()
        try:
            if made := self._ahead.get(lowered):
                future.set_result(made)
            else:
                future = self._pool.submit(self._check, lowered, self._emit(lowered))
        except Error as error:  # It waits its turn, so that the same one is always reported.
            future.set_exception(error)
        self._begun[lowered] = future

    def _emit(self, lowered: Lowered) -> spirv.Module:
        launch, name = self._launches[lowered]
        mark = expr.mark()
        try:
            return spirv.emit(replace(lowered.kernel, name=name), self._target)
        except LimitError as error:
            raise LimitError(f"{launch.dispatch.title}: {error}") from None
        finally:
            expr.release(mark)

    def _check(self, lowered: Lowered, module: spirv.Module) -> Assembled:
        launch, name = self._launches[lowered]
        try:
            binary = spirv.assemble(module.assembly)
        except ToolError:
            if not launch.schedule.has(Role.FRAGMENT) or spirv.supports_cooperative_matrix():
                raise
            raise ToolError(
                f"{launch.dispatch.title} uses the matrix units of {self._target.name}, which the "
                f"installed spirv-tools cannot validate; {spirv.INSTALL_TOOLS}. Or do without "
                "them, with the target vulkan-baseline"
            ) from None
        shader = Shader(
            name,
            module.assembly,
            binary,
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
