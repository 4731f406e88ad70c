"""IREE's CPU backend, as an outside judge of values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from iree_spv.dtypes import Array

_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=generic",
    "--iree-input-demote-f64-to-f32=false",
)


def compile_for_cpu(text: str) -> Callable[..., list[Array]]:
    """A function `run(name, *arrays)` that gives a list of arrays. Compiling takes seconds."""
    from iree import compiler, runtime

    context = runtime.SystemContext(config=runtime.Config("local-sync"))
    binary = compiler.compile_str(text, extra_args=list(_FLAGS))
    module = runtime.VmModule.copy_buffer(context.instance, binary)
    context.add_vm_module(module)

    def run(name: str, *arrays: Array) -> list[Array]:
        results = context.modules[module.name][name](*arrays)
        return [
            np.asarray(x).copy() for x in (results if isinstance(results, tuple) else [results])
        ]

    return run
