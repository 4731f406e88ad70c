"""Real MLIR and IREE's CPU backend, as outside judges of syntax and of values."""

import numpy as np

from tests.support import needs


def parse(text):
    """The verified module. Invalid MLIR raises."""
    needs.module("iree.compiler")
    from iree.compiler import ir

    return ir.Module.parse(text, ir.Context())


def transform(text, pipeline=None, *, generic=False, locations=False):
    """The text as MLIR prints it, after a pipeline such as "func.func(canonicalize)"."""
    module = parse(text)
    if pipeline:
        from iree.compiler.passmanager import PassManager

        PassManager.parse(f"builtin.module({pipeline})", module.context).run(module.operation)
    return module.operation.get_asm(print_generic_op_form=generic, enable_debug_info=locations)


def compile_for_cpu(text):
    """A function `run(name, *arrays)` that gives a list of arrays. Compiling takes seconds."""
    needs.module("iree.compiler")
    needs.module("iree.runtime")
    from iree import compiler, runtime

    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=generic",
        "--iree-input-demote-f64-to-f32=false",
    ]
    context = runtime.SystemContext(config=runtime.Config("local-sync"))
    module = runtime.VmModule.copy_buffer(
        context.instance, compiler.compile_str(text, extra_args=flags)
    )
    context.add_vm_module(module)

    def run(name, *arrays):
        results = context.modules[module.name][name](*arrays)
        return [
            np.asarray(x).copy() for x in (results if isinstance(results, tuple) else [results])
        ]

    return run
