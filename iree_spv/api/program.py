"""A callable program: checks its inputs, and keeps the bundles that its calls have needed."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from iree_spv import api
from iree_spv.api import arguments
from iree_spv.bundle import storage
from iree_spv.bundle.model import Bundle, DispatchCommand, Patching
from iree_spv.bundle.patches import Images
from iree_spv.counts import first_along, trimmed
from iree_spv.dtypes import Array
from iree_spv.errors import CompileWarning, Error, InputError, RangeError
from iree_spv.ir.model import Parameter, Shape
from iree_spv.locks import ProcessLock

if TYPE_CHECKING:  # Compiling for a target never loads the runtime.
    from iree_spv import runtime
    from iree_spv.runtime.remote.device import RemoteExecutable

    AnyExecutable: TypeAlias = runtime.Executable | RemoteExecutable

MAX_SPECIALIZATIONS = 8  # Each holds its own weights and buffers on the device.
_SIZES_KNOWN = 256  # For which a bundle with a range remembers whether it takes them.

DeviceChoice: TypeAlias = "runtime.Device | str | int | os.PathLike[str] | None"
Build: TypeAlias = Callable[[Sequence[Shape], Mapping[int, Array]], Bundle]
# From the shapes that calls have had, a bundle for the last and for a range around them.
Widen: TypeAlias = Callable[[Sequence[tuple[Shape, ...]], Mapping[int, Array]], Bundle]
_Key: TypeAlias = tuple[
    tuple[Shape, ...], tuple[bytes, ...]
]  # And the contents that decide shapes.
# From a call's inputs and the function's results to what the call returns.
Present: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Any]


@dataclass(frozen=True)
class Built:
    """A `Build` that has its bundle already."""

    bundle: Bundle

    def __call__(self, shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Bundle:
        return self.bundle


class _Specialization:
    def __init__(self, bundle: Bundle, is_widened: bool = False) -> None:
        self.bundle, self.is_widened = bundle, is_widened
        self.executable: AnyExecutable | None = None
        self.takes = functools.lru_cache(_SIZES_KNOWN)(functools.partial(_takes, bundle))

    @property
    def sized(self) -> Bundle:
        """With every variant, at the size of its latest call."""
        latest = self.executable.sized if self.executable else self.bundle
        return self.bundle.at([it.shape for it in latest.inputs])

    def release(self) -> None:
        if self.executable is not None:
            self.executable.close()


def _takes(bundle: Bundle, shapes: Sequence[Shape]) -> bool:
    try:
        bundle.at(shapes)
    except InputError:
        return False
    return True


class Program:
    """A compiled function. `compile` and `load` make one; threads may share it."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        build: Build,
        device: DeviceChoice,
        signless: bool = True,
        progress: Callable[[int, int], None] | None = None,
        cache: bool = True,
        images: Images | None = None,
        present: Present | None = None,
        widen: Widen | None = None,
        only_target: str | None = None,
    ) -> None:
        """Along the axes of `images`, the parameters have the extents of one patch."""
        self.name = name
        self._parameters = tuple(parameters)
        self._images = images or {}
        self._accepted = arguments.of_any_size(parameters, self._images)
        self._build = build
        self._widen = widen
        self._only_target = only_target  # It is known before any size is.
        self._device = device
        self._signless = signless
        self._progress = progress
        self._cache = cache
        self._present = present
        self._lock = ProcessLock()
        self._closed = self._has_warned = False
        self._specializations: dict[_Key, _Specialization] = {}  # The latest used comes last.
        if self._is_static:
            self._specialize(arguments.fixed_shapes(parameters), {})

    def __call__(self, /, *inputs: Any, on_device: bool = False, **named: Any) -> Any:
        """Run on arrays, given in order or by name. Several results come as a tuple.

        With `on_device` the results are `DeviceArray`s, which any call takes as inputs.
        """
        given = arguments.in_order(self.name, self._accepted, inputs, named)
        with self._lock:
            executable, arrays = self._prepare(given)
            results: list[Any] = executable.run(arrays, on_device=on_device)
            if counts := executable.bundle.counts:
                from iree_spv.runtime.array import shortened

                results = trimmed(results, counts, shortened if on_device else first_along)
        if self._present:
            return self._present(given, results)
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, /, *inputs: Any, **named: Any) -> list[float]:
        """Run once, and return the seconds that each of `dispatches` took on the device."""
        given = arguments.in_order(self.name, self._accepted, inputs, named)
        with self._lock:
            executable, arrays = self._prepare(given)
            return list(executable.profile(arrays))[executable.bundle.once :]

    @property
    def device(self) -> runtime.Device:
        """The device that runs it, opened on first use."""
        from iree_spv import runtime

        if not isinstance(self._device, runtime.Device):
            self._device = runtime.open_device(self._device)
        return self._device

    @property
    def dispatches(self) -> tuple[DispatchCommand, ...]:
        """The kernel launches of a call, in order; with dynamic shapes, of the latest.

        Those that depend on the sizes alone run before a size's first call, and are not among them.
        """
        variant = self._variant
        return variant.dispatches[variant.once :]

    @property
    def target(self) -> str:
        """The name of the variant that runs. If there are several, the device is opened to tell."""
        if not (self._only_target or self._specializations or self._is_static or self._closed):
            raise InputError(
                f"which variant of {self.name!r} fits the device depends on the sizes, which are "
                "open: call it first, or compile it with shapes="
            )
        return self._only_target or self._variant.target

    @property
    def patching(self) -> Patching | None:
        """With `patch`: its `size`, the `stride` in which images grow, and the `step` it moves."""
        return self._bundle.patching if self._images else None

    def save(
        self,
        directory: str | os.PathLike[str],
        *,
        c_header: bool = False,
        c_package: str | None = None,
    ) -> None:
        """Write a bundle; with dynamic shapes, the one that served the latest call.

        `c_header` adds bundle.h, which describes it to a C program. `c_package` adds a CMake
        project with a C library of that name.
        """
        if any(parameter.decides_shapes for parameter in self._parameters):
            arguments.fixed_shapes(self._parameters)  # A bundle would ignore such an input.
        latest, extra_files = self._latest, {}
        bundle = latest.sized if latest.is_widened else latest.bundle
        if c_header and latest.is_widened:  # It describes one size, and no range was asked for.
            bundle = self._build([it.shape for it in bundle.inputs], {})
        if c_header:
            from iree_spv.bundle.c_header import c_header as header_of

            extra_files["bundle.h"] = header_of(bundle)
        if c_package is not None:
            from iree_spv.bundle.c_package import c_package as package_of
            from iree_spv.texels import conversions

            if bundle.patching:
                bundle = api.with_copies(bundle)
            with api.COMPILER_LOCK:
                extra_files |= package_of(bundle, c_package, conversions(bundle))
        storage.save(bundle, directory, extra_files=extra_files)

    def close(self) -> None:
        """Release the device memory and pipelines now. The program cannot be used afterwards."""
        with self._lock:
            self._closed = True
            while self._specializations:
                self._specializations.popitem()[1].release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Program {self.name!r}({', '.join(map(arguments.declared_type, self._accepted))})>"

    def __copy__(self) -> Program:
        """A copy shares the compiled code, and gets its own memory on the device."""
        with self._lock:
            self._check_open()
            build = Built(self._bundle) if self._is_static else self._build
            return self._remake(build)(self._widen, self._only_target)

    def __deepcopy__(self, memo: object) -> Program:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._is_static:
            raise InputError(
                f"the program {self.name!r} compiles when it is called, so it cannot be pickled: "
                "compile it with shapes=, or compile its source in the other process"
            )
        return self._remake(Built(self._bundle)), ()

    def _remake(self, build: Build) -> Callable[..., Program]:
        settings = (self._device, self._signless, None, self._cache, self._images, self._present)
        return functools.partial(type(self), self.name, self._parameters, build, *settings)

    @property
    def _is_static(self) -> bool:
        return not any(p.decides_shapes or None in p.shape for p in self._parameters)

    @property
    def _bundle(self) -> Bundle:
        return self._latest.bundle

    @property
    def _variant(self) -> Bundle:
        if executable := self._latest.executable:
            return executable.sized
        if not (bundle := self._bundle).alternatives:
            return bundle
        from iree_spv import runtime

        return runtime.variant_for(self.device, bundle)

    @property
    def _latest(self) -> _Specialization:
        with self._lock:
            self._check_open()
            if not self._specializations:
                self._specialize(arguments.fixed_shapes(self._parameters), {})
            return next(reversed(self._specializations.values()))

    def _check_open(self) -> None:
        if self._closed:
            raise InputError(f"the program {self.name!r} is closed: compile or load it again")

    def _prepare(self, inputs: Sequence[Any]) -> tuple[AnyExecutable, list[Any]]:
        from iree_spv import runtime

        self._check_open()
        arrays, contents = list(inputs), {}
        for position, (parameter, value) in enumerate(zip(self._accepted, inputs, strict=True)):
            if isinstance(value, runtime.DeviceArray):
                arguments.check_shape(position, parameter, value.shape)
                arguments.check_type(position, parameter, value.dtype, signless=False)
            else:
                arrays[position] = arguments.to_array(position, parameter, value, self._signless)
            if parameter.decides_shapes:
                # A copy, as the bundle may keep it and the caller may change it.
                contents[position] = arguments.to_array(
                    position, parameter, value, self._signless
                ).copy()
        shapes = [
            tuple(
                given if fixed is None else fixed
                for fixed, given in zip(parameter.shape, array.shape, strict=True)
            )
            for parameter, array in zip(self._parameters, arrays, strict=True)
        ]
        entry = self._specialize(shapes, contents, tuple(it.shape for it in arrays))
        if entry.executable is None:
            given = (self.device, entry.bundle, self._progress, self._cache)
            if self.device.is_remote:
                from iree_spv.runtime.remote.device import RemoteExecutable

                whole = api.with_copies(entry.bundle) if entry.bundle.patching else entry.bundle
                entry.executable = RemoteExecutable(self.device, whole)
            elif entry.bundle.patching:
                entry.executable = runtime.PatchedExecutable(api.with_copies, *given)
            else:
                entry.executable = runtime.Executable(*given)
        return entry.executable, arrays

    def _specialize(
        self, shapes: Sequence[Shape], contents: Mapping[int, Array], given: tuple[Shape, ...] = ()
    ) -> _Specialization:
        """`shapes` has the ranges that were asked for, and `given` a call's extents."""
        known, decided = self._specializations, tuple(it.tobytes() for it in contents.values())
        key = (tuple(shapes), decided)
        if key not in known:
            alike = [it for it in known if it[1] == decided]
            key = next((it for it in alike if known[it].is_widened and known[it].takes(given)), key)
        if key not in known:
            known[key] = self._compile([*(it[0] for it in alike), key[0]], contents, given)
        known[key] = entry = known.pop(key)
        if len(known) > MAX_SPECIALIZATIONS:
            known.pop(next(iter(known))).release()
        return entry

    def _compile(
        self,
        seen: Sequence[tuple[Shape, ...]],
        contents: Mapping[int, Array],
        given: tuple[Shape, ...],
    ) -> _Specialization:
        """For the last of the shapes; if others came before, for a range too where that works."""
        cause = ""
        if self._widen and seen[1:] and 0 not in sum(given, ()):
            try:
                if (wide := _Specialization(self._widen(seen, contents), True)).takes(given):
                    return wide
            except RangeError as error:
                cause = f"{error.op or 'it'} cannot take a range of sizes: {error.args[0]}"
                self._widen = None
            except Error as error:
                cause = f"a range around this one fails: {error}"
        alone = _Specialization(self._build(seen[-1], contents))  # The size may be at fault itself.
        if cause and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self.name!r} is compiled for each size, since {cause}", CompileWarning, 5
            )
        return alone
