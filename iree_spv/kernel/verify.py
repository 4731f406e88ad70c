"""Check that a kernel is well formed; see `ir/verify.py`. The interpreter checks what it does."""

from __future__ import annotations

from iree_spv.dtypes import DType
from iree_spv.ir.operations import Stage
from iree_spv.ir.verify import expect, inside, verify_expressions, verify_variables
from iree_spv.kernel import ir
from iree_spv.kernel.ir import For, Kernel, Space, Store
from iree_spv.kernel.traversal import expressions


def verify_kernel(kernel: Kernel, stage: Stage = Stage.KERNEL) -> None:
    """`stage` is KERNEL after the lowering, and MACHINE after legalising."""
    statements = list(ir.statements(kernel.body))
    loops = [statement for statement in statements if isinstance(statement, For)]
    carried = [value for loop in loops for value in loop.carried]
    ids = [*ir.WORKGROUP_IDS, ir.INVOCATION_ID]
    ids += [ir.SUBGROUP_ID, ir.LANE_ID] if kernel.subgroup_size else []
    spaces = {array.name: array.space for array in kernel.arrays}
    with inside(f"kernel {kernel.name}"):
        expect(len(spaces) == len(kernel.arrays), "two arrays have one name")
        nodes = verify_expressions([e for s in statements for e in expressions(s)], stage)
        verify_variables(nodes, [x.start for x in loops], ids + [x.counter.name for x in loops])
        variables = {value.variable for value in carried}
        for e in nodes:
            if e.op == "variable":
                expect(e in variables, f"no loop carries {e.attr} as {e.dtype}")
            elif e.op in ("load", "matrix_load"):
                name = e.attr[0].name
                expect(spaces.get(name) not in (None, Space.OUTPUT), f"{name} cannot be read")
        for value in carried:
            types = {(e.dtype, e.shape) for e in (value.variable, value.initial, value.update)}
            expect(len(types) == 1, f"{value.variable.attr} changes its type in the loop")
        for store in (statement for statement in statements if isinstance(statement, Store)):
            name = store.buffer.name
            expect(spaces.get(name) not in (None, Space.INPUT), f"{name} cannot be written")
            expect(store.guard.dtype is DType.i1, "a store's guard is no condition")
            fits = stage is Stage.MACHINE or store.value.dtype is store.buffer.dtype
            expect(fits, f"{name} of {store.buffer.dtype} is given {store.value.dtype}")
