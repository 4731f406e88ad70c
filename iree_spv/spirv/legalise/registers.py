"""How values of types that the target does not compute in are held in 32-bit words.

A legal value of such a type is a constant or a `held` node around its words: one for i8, i16, f16
and bf16, whose upper bits are arbitrary, and (low, high) for i64. Every rule that uses the value
takes the words out again, so no `held` reaches the emitter.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from iree_spv.dtypes import DType
from iree_spv.ir.expr import Expr, cast, from_bits, node, select
from iree_spv.kernel import ir
from iree_spv.spirv.legalise.notation import Term, integer, split
from iree_spv.spirv.machine import pack_halves


def is_held(dtype: DType, native64: bool) -> bool:
    """Whether the type is emulated. A native index is held too, in one i64."""
    return dtype.bits in (8, 16) or dtype is DType.index or (dtype is DType.i64 and not native64)


def held(dtype: DType, *words: Term) -> Expr:
    return node("held", dtype, tuple(word.expr for word in words))


def words(value: Expr, native64: bool = False) -> list[Term]:
    """What holds a legal value."""
    if value.op == "held":
        return [Term(word) for word in value.args]
    if not is_held(value.dtype, native64):
        return [Term(value)]
    assert value.op == "const", value.op
    if value.dtype.bits == 64 and native64:
        return [Term(from_bits(value.attr, DType.i64))]
    return [integer(value.attr >> shift) for shift in range(0, value.dtype.bits, 32)]


def parts(value: Expr) -> Sequence[Expr]:
    """What must be evaluated for a legal value to exist."""
    if value.op == "vector" and value.dtype not in (DType.f32, DType.i32):
        # Narrow elements are cut from their words where they are used, if they ever are.
        found = [
            shifted_source(Term(part))[0].expr for scalar in value.args for part in parts(scalar)
        ]
        return [word.args[0] if word.op in ("element", "reinterpret") else word for word in found]
    return value.args if value.op == "held" else [] if value.op == "const" else [value]


def carried_parts(value: Expr, native64: bool) -> list[Expr]:
    """The registers in which a loop carries a legal value."""
    return [value] if value.shape else [word.expr for word in words(value, native64)]


def lanes(value: Expr) -> list[Expr]:
    return [ir.element(value, lane) for lane in range(value.shape[0])] if value.shape else [value]


def join(scalars: Sequence[Expr]) -> Expr:
    """Undo `lanes`."""
    first = scalars[0]
    if first.op == "element" and lanes(first.args[0]) == list(scalars):
        return first.args[0]
    return ir.vector(scalars) if len(scalars) > 1 else first


def lane_by_lane(value: Expr) -> Expr:
    """An operation on vectors as one on each lane; scalar operands serve all lanes."""
    columns = [lanes(a) if a.shape else [a] * value.shape[0] for a in value.args]
    rows = zip(*columns, strict=True)
    return ir.vector([node(value.op, value.dtype, args, value.attr) for args in rows])


def move(value: Expr, native64: bool) -> Expr | None:
    """A select, a carried variable or a subgroup operation works on each word alike."""
    dtype = value.dtype
    if value.op.startswith("subgroup") and dtype is DType.i1:
        word = Term(value.args[0]).pick(integer(1), 0)
        return Term(node(value.op, DType.i32, (word.expr,), value.attr)).equals(1).expr
    if value.op.startswith("subgroup") and dtype.bits == 64 and (native64 or dtype.is_float):
        # Wide subgroup operations would need a further feature of the device.
        whole = words(value.args[0], native64)[0].expr
        moved = ir.vector([node(value.op, DType.i32, (w.expr,), value.attr) for w in split(whole)])
        result = node("reinterpret", whole.dtype, (moved,))
        return held(dtype, Term(result)) if dtype is DType.index else result
    if not is_held(dtype, native64):
        return None
    if value.op == "variable":
        kinds = [word.dtype for word in words(from_bits(0, dtype), native64)]
        return held(
            dtype, *[Term(ir.variable(f"{value.attr}.{n}", k)) for n, k in enumerate(kinds)]
        )
    if dtype.bits < 32 and (together := _move_with_neighbours(value)):
        return together
    if value.op == "select":
        pairs = zip(*[words(side, native64) for side in value.args[1:]], strict=True)
        return held(dtype, *[Term(value.args[0]).pick(*pair) for pair in pairs])
    moves = [node(value.op, DType.i32, (word.expr,), value.attr) for word in words(value.args[0])]
    return held(dtype, *map(Term, moves))


def _move_with_neighbours(value: Expr) -> Expr | None:
    """Move the whole word that a narrow element lies in, so that one move serves all its elements.

    select(c, w >> n, k) == select(c, w, k repeated) >> n, and likewise for a subgroup operation.
    """
    dtype = value.dtype
    if value.op != "select":
        source, shift = shifted_source(words(value.args[0])[0])
        return held(dtype, Term(node(value.op, DType.i32, (source.expr,), value.attr)) >> shift)
    condition, chosen, otherwise = value.args
    source, shift = shifted_source(words(chosen)[0])
    if otherwise.op != "const" or shift % dtype.bits:
        return None
    repeated = integer(sum(otherwise.attr << place for place in range(0, 32, dtype.bits)))
    return held(dtype, Term(condition).pick(source, repeated) >> shift)


def shifted_source(word: Term) -> tuple[Term, int]:
    """`(source, n)` such that the word is `source >> n`."""
    if word.expr.op == "shrui" and word.expr.args[1].op == "const":
        return Term(word.expr.args[0]), word.expr.args[1].attr
    return word, 0


def pack(fields: Sequence[Term], bits: int) -> Term:
    """The low `bits` of each field side by side, lowest first, and zeros above them.

    Fields that were cut from one word give that word back, also from under a common select.
    """
    sources = [(source.expr, shift) for source, shift in map(shifted_source, fields)]
    if sources == [(fields[0].expr, shift) for shift in range(0, 32, bits)]:
        return fields[0]
    choices = [field.expr for field in fields]
    if all(c.op == "select" and c.args[0] is choices[0].args[0] for c in choices):
        sides = [pack([Term(c.args[side]) for c in choices], bits).expr for side in (1, 2)]
        return Term(select(choices[0].args[0], *sides))
    if bits == 16 and len(choices) == 2 and all(c.op == "pack_halves" for c in choices):
        return Term(pack_halves(choices[0].args[0], choices[1].args[0]))
    placed = [(field & ((1 << bits) - 1)) << (n * bits) for n, field in enumerate(fields)]
    return reduce(Term.__or__, placed)


def narrow(value: Expr) -> Expr:
    return held(DType.f16, Term(pack_halves(value, from_bits(0, DType.f32))))


def half_multiply_add(value: Expr) -> Expr:
    """Two lanes at a time, in the device's own vectors of f16."""

    def native(lane: Expr) -> Expr:
        word, shift = shifted_source(words(lane)[0])
        word, shift = (word, shift) if shift == 16 else (words(lane)[0], 0)
        is_native = word.expr.op == "reinterpret" and word.expr.args[0].dtype is DType.f16
        both = node("reinterpret", DType.f16, (word.expr,), None, (2,))
        return ir.element(word.expr.args[0] if is_native else both, shift // 16)

    results = []
    for first in range(0, value.shape[0], 2):
        pairs = [join([native(lane) for lane in lanes(it)[first : first + 2]]) for it in value.args]
        total = node("glsl", DType.f16, tuple(pairs), "Fma", (2,))
        word = Term(node("reinterpret", DType.i32, (total,)))
        results += [held(DType.f16, word), held(DType.f16, word >> 16)]
    return ir.vector(results)


def packed_dot(value: Expr, native: bool) -> Expr | None:
    if value.args[0].dtype is DType.i32:
        return None
    if native:
        packed = [pack([words(lane)[0] for lane in lanes(side)], 8) for side in value.args]
        return ir.packed_dot(packed[0].expr, packed[1].expr)
    left, right = ([Term(cast("extsi", x, DType.i32)) for x in lanes(side)] for side in value.args)
    return reduce(Term.__add__, map(Term.__mul__, left, right)).expr
