"""Real MLIR and IREE's CPU backend, as outside judges of syntax and of values."""

from tests.support import needs
from tools.fuzz import iree_cpu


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
    return iree_cpu.compile_for_cpu(text)
