"""Let a dispatch's small operands share a binding, where the target has too few.

| Operands                                    | Lie                                              |
|---------------------------------------------|--------------------------------------------------|
| Constants such as a bias or a PReLU's slope | In one storage for each type                     |
| The same, if that is not enough             | Before the weights, as bits of the weights' type |
| Temporaries such as a gate or a mean        | Beside another temporary of their type           |

Fusion counts on all three. Each is then done only for the dispatches that need it, since offsets
become part of a kernel's code.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import reduce

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.flow.attention import is_attention
from iree_spv.flow.dispatch import Dispatch, Storage
from iree_spv.flow.stage import read
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, Tensor
from iree_spv.sizes import typical

_MAX_ELEMENTS = 2**20  # Of a constant that is no product's weights.
_MAX_COPIED = 2**12  # Of one that several ops read, since each dispatch joins a copy of its own.
_MIN_REUSE = 4  # A small temporary has this many results for each of its elements.
_ALIGNMENT = 16  # Bytes.
_INTEGERS = {8: DType.i8, 16: DType.i16, 32: DType.i32}


def constant_sets(
    group: Dispatch, reused: Container[Tensor], with_weights: bool
) -> list[list[Constant]]:
    """The constants that may share a storage. It has the type of the last, which may be packed."""
    products = [it for it in group.stages if it.product and len(group.regions) == 1]
    nodes = expr.walk(operand.value for stage in products for operand in stage.operands)
    weights = [e.attr for e in nodes if isinstance(e.attr, Constant)]
    free = [it for it in group.sites if typical(it.size) <= _MAX_COPIED or it not in reused]
    sets: dict[DType, list[Constant]] = {}
    for it in free:
        if isinstance(it, Constant) and it not in weights and it.size <= _MAX_ELEMENTS:
            sets.setdefault(it.dtype, []).append(it)
    narrowest = min(sets.values(), key=lambda own: own[0].dtype.bits, default=[])
    host = next(iter(weights + narrowest), None)
    if not (with_weights and host and host in free and host.dtype.bits in _INTEGERS):
        return list(sets.values())
    taken = [dtype for dtype in sets if dtype is host.dtype or dtype.bits == 32]
    joined = [it for dtype in taken for it in sets.pop(dtype) if it is not host]
    return [[*joined, host], *sets.values()]


def temporary_sets(
    group: Dispatch, temporaries: Sequence[Tensor], stored_type: Callable[[Tensor], DType]
) -> list[list[Tensor]]:
    """Of the temporaries that a group reads: the small ones of each type, and the next larger.

    Attention's are all small beside the scores that it would otherwise store.
    """
    sets: dict[DType, list[Tensor]] = {}
    results = max(typical(it.parallel_size) for it in group.passes)
    for it in sorted(temporaries, key=lambda tensor: typical(tensor.size)):
        own = sets.setdefault(stored_type(it), [])
        if not own or is_attention(group) or typical(own[-1].size) * _MIN_REUSE <= results:
            own.append(it)
    return list(sets.values())


def join_constants(constants: Sequence[Constant]) -> tuple[Storage, list[int]]:
    """Their storage, and where each starts, counted in elements of its own type."""
    last = constants[-1]
    parts = [np.ascontiguousarray(it.data).reshape(-1).view(np.uint8) for it in constants]
    parts = [np.pad(part, (0, -part.size % _ALIGNMENT)) for part in parts]
    starts = np.cumsum([0, *map(len, parts[:-1])]).tolist()
    data = np.concatenate(parts).view(last.dtype.numpy)
    layout, head = f"{len(parts)} joined", starts[-1] // last.dtype.itemsize
    joined = tuple(zip(starts, (it.data for it in constants), strict=True))
    storage = Storage(
        last.name, "constant", last.dtype, data.shape, data, layout, head=head, parts=joined
    )
    return storage, [at // it.dtype.itemsize for at, it in zip(starts, constants, strict=True)]


def read_bits(slot: int, stored: DType, dtype: DType, offset: Expr) -> Expr:
    """An element of a 32-bit constant that lies in a storage of another type."""

    def piece(number: int) -> Expr:
        start = expr.index_of(offset)
        if start is None:
            scaled = expr.apply("muli", offset, expr.const(count, DType.i32))
            place = expr.apply("addi", scaled, expr.const(number, DType.i32))
        else:
            place = expr.position(start * count + number)
        bits = expr.cast("bitcast", read(slot, stored, place), _INTEGERS[stored.bits])
        word = expr.convert(bits, DType.i32, unsigned=True)
        return expr.apply("shli", word, expr.const(number * stored.bits, DType.i32))

    count = dtype.bits // stored.bits
    word = reduce(lambda low, high: expr.apply("ori", low, high), map(piece, range(count)))
    return expr.cast("bitcast", word, dtype)
