"""Evaluates expressions for all invocations of a workgroup at once.

A value is an array whose first axis is the invocations, or has length 1 if all agree. Vectors and
matrices add axes of their own; every lane of a subgroup holds its whole matrix.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.ir import semantics
from iree_spv.ir.expr import Expr, walk
from iree_spv.kernel import ir
from iree_spv.kernel.ir import Kernel


def ids(kernel: Kernel, workgroup: tuple[int, ...]) -> dict[str, Any]:
    """The values of the built-in index variables."""
    invocations = np.arange(kernel.workgroup_size)
    found: dict[str, Any] = dict(zip(ir.WORKGROUP_IDS, workgroup, strict=True))
    found[ir.INVOCATION_ID] = invocations
    if kernel.subgroup_size:
        found[ir.SUBGROUP_ID], found[ir.LANE_ID] = np.divmod(invocations, kernel.subgroup_size)
    return found


def compute(value: Expr, operands: list[Array], indices: dict[str, Any]) -> Array:
    """One operation that does not touch memory."""
    match value.op:
        case "const":
            return value.array.reshape(1)
        case "position":
            return np.atleast_1d(value.attr.evaluate(indices)).astype(np.int32)
        case "within":
            index = np.atleast_1d(value.attr[0].evaluate(indices))
            return np.asarray((index >= 0) & (index < value.attr[1]))
        case "vector":
            return np.stack(np.broadcast_arrays(*operands), axis=-1)
        case "element":
            return operands[0][:, value.attr]
        case "multiply_add":
            return np.asarray(operands[0] * operands[1] + operands[2])
        case "relaxed":
            return semantics.evaluate(value.attr, value.dtype, operands)
        case "divf" | "sqrt" if value.dtype.bits >= 32:
            return _roughened(semantics.evaluate(value.op, value.dtype, operands), operands[-1])
        case "packed_dot":
            return np.asarray((operands[0].astype(np.int32) * operands[1]).sum(-1, np.int32))
        case "subgroup_broadcast" | "subgroup_shuffle_xor":
            lane, me = indices[ir.LANE_ID], indices[ir.INVOCATION_ID]
            other = value.attr if value.op == "subgroup_broadcast" else lane ^ value.attr
            assert np.max(other) <= lane.max(), f"{value.op} {value.attr} leaves the subgroup"
            return np.asarray(np.broadcast_to(operands[0], me.shape)[me - lane + other])
        case "matrix_splat":
            return np.broadcast_to(operands[0], (1, *value.shape[:2]))
        case "narrow" | "matrix_convert":
            return operands[0].astype(value.dtype.numpy)
        case "quick_exp":
            return np.asarray(np.exp(operands[0]))
        case "matrix_map":
            known: dict[Expr, Array] = {}
            for e in walk([value.attr]):
                known[e] = (
                    operands[e.attr]
                    if e.op == "arg"
                    else compute(e, [known[a] for a in e.args], indices)
                )
            return np.broadcast_arrays(known[value.attr], *operands)[0]
        case "matrix_multiply_add":
            wide = np.float64 if value.dtype.is_float else np.int64
            left, right, addend = (operand.astype(wide) for operand in operands)
            return np.asarray(left @ right + addend).astype(value.dtype.numpy)
        case "select" if value.shape and not value.args[0].shape:
            operands = [operands[0][:, None], *operands[1:]]
    return semantics.evaluate(value.op, value.dtype, operands, value.attr or "")


def _roughened(exact: Array, operand: Array) -> Array:
    """Two units in the last place off, as Vulkan allows: down or up, by the operand's bits."""
    bits = operand.view(f"u{operand.itemsize}")
    towards = np.where(bits % 3 == 0, np.inf, -np.inf).astype(exact.dtype)
    rough = np.nextafter(np.nextafter(exact, towards), towards)
    return np.where(np.isfinite(exact) & np.isfinite(rough) & (exact != 0), rough, exact)
