"""The key of configuration files: equal for dispatches that one schedule suits.

Files outlive releases, so this takes only facts of the computation (extents, types, strides, kinds
of arithmetic), and nothing of how they are named, printed or simplified.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from iree_spv.flow.stage import reads
from iree_spv.index import Index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.semantics import ARITHMETIC

if TYPE_CHECKING:
    from iree_spv.flow.dispatch import Dispatch


def signature_of(dispatch: Dispatch) -> str:
    """Of a dispatch without run-time sizes."""

    def access(slot: int, offset: Index | None) -> list[object]:
        storage = dispatch.slots[slot].storage
        steps = [offset.stride(x.name) if offset and x.iterates else 0 for x in dispatch.loops]
        return [storage.dtype.value, storage.kind == "constant", steps]

    def accesses(roots: Sequence[Expr]) -> list[str]:
        return sorted(json.dumps(access(e.attr, expr.index_of(e.args[0]))) for e in reads(roots))

    body = [e for a in dispatch.accumulators for e in (a.initial, a.update)]
    body += [write.value for write in dispatch.writes]
    body += [o.value for stage in dispatch.epilogue for o in stage.operands]
    facts = [
        [[loop.extent, loop.is_reduction] for loop in dispatch.loops],
        [accesses([operand.element]) for operand in dispatch.operands],
        accesses(body),
        [access(write.slot, write.offset) for write in dispatch.writes],
        [e.dtype.value for e in dispatch.running],
        sorted({e.op for e in expr.walk(body) if e.op in ARITHMETIC and e.dtype.bits > 1}),
        *(dispatch.sweep(number).signature for number in range(len(dispatch.earlier))),
        *(it.signature for it in dispatch.passes if it.root in dispatch.later),
    ]
    shape = "x".join(str(loop.extent) for loop in dispatch.loops) or "scalar"
    return f"{shape}-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]}"
