"""Conversions. Each rounds once, to nearest even, and keeps denormals, infinities and NaN.

Vulkan lets a driver's own narrowing conversions round towards zero, so those to f16 and bf16 are
done on the bits, unless the target has `round_to_even16`. A wider source goes to f32 first by
rounding to odd, which the second rounding cannot tell from the exact number.
"""

from __future__ import annotations

import math

from iree_spv.dtypes import DType
from iree_spv.ir.expr import Expr, const, node, select
from iree_spv.kernel import ir
from iree_spv.spirv.legalise import pairs
from iree_spv.spirv.legalise.notation import Term, integer, is_nan, split
from iree_spv.spirv.legalise.registers import held, is_held, shifted_source, words
from iree_spv.spirv.machine import pack_halves
from iree_spv.target import Target

I32, F32 = DType.i32, DType.f32


def rule(value: Expr, target: Target) -> Expr | None:
    op, dtype, (operand,), features = value.op, value.dtype, value.args, target.features
    source, native64 = operand.dtype, "int64" in features
    if DType.index in (source, dtype):
        return _through_i64(value, native64)
    if op == "bitcast":
        return _bitcast(operand, dtype, native64)
    if (op, source, dtype) == ("sitofp", DType.i8, F32) and target.has_quirk("slow_integers"):
        return _byte_to_f32(operand).expr
    if source.bits < 32:
        wide = _widen(operand, signed=op in ("extsi", "sitofp"))
        if dtype is wide.dtype:
            return wide.expr
        step = "sitofp" if op == "uitofp" else op  # The word is below 2**16.
        if dtype.bits < 32 and not (source.is_float or dtype.is_float):
            step = "trunci"
        return _unfolded(step, wide, dtype).expr
    x = Term(operand)
    if dtype.bits < 32:
        if dtype.is_float:
            x = _to_odd_f32(op, x, native64)
            if dtype is DType.f16 and features >= {"float16", "round_to_even16"}:
                return held(dtype, _round_natively(x, "denormals16" in features))
            return held(dtype, _round(x, dtype))
        word = x if source is I32 else _unfolded(op, x, I32)
        return (word & 1).equals(1).expr if dtype is DType.i1 else held(dtype, word)
    if op == "extf" and operand.op == "truncf":  # Mesa cancels the pair unless they are kept apart.
        return _unfolded(op, is_nan(x).pick(math.nan, x), dtype).expr
    if op == "uitofp" and source is I32 and dtype is F32:  # SwiftShader's own rounds twice.
        upper, lower = (_unfolded("sitofp", half, F32) for half in (x >> 16, x & 0xFFFF))
        return (upper * 2.0**16 + lower).expr
    is_choice = operand.op == "select" and {it.op for it in operand.args[1:]} == {"const"}
    if op == "extsi" and is_choice and native64:  # lavapipe 22 takes a widened -1 for positive.
        condition, *literals = operand.args
        return select(condition, *(const(int(it.array), dtype) for it in literals))
    if source is DType.i64 and dtype is F32:
        return _long_to_f32(x, op == "sitofp", native64, odd=False).expr
    if native64 or DType.i64 not in (source, dtype):
        return None
    return _with_pairs(op, x, dtype)


def _unfolded(op: str, x: Term, dtype: DType) -> Term:
    """`cast` would merge this step with the one before, and undo the rule."""
    return Term(node(op, dtype, (x.expr,)))


def _through_i64(value: Expr, native64: bool) -> Expr:
    """An index has the registers of an i64."""
    (operand,) = value.args
    if operand.dtype is DType.index:
        parts = words(operand, native64)
        operand = parts[0].expr if native64 else held(DType.i64, *parts)
        if value.dtype is DType.i64:
            return operand
        return node(value.op, value.dtype, (operand,))
    if operand.dtype is not DType.i64:
        return node("bitcast", DType.index, (node(value.op, DType.i64, (operand,)),))
    return held(DType.index, *words(operand, native64))


def _bitcast(operand: Expr, dtype: DType, native64: bool) -> Expr | None:
    if is_held(dtype, native64):
        return held(dtype, *(split(operand) if operand.dtype is DType.f64 else words(operand)))
    if is_held(operand.dtype, native64):
        return node("reinterpret", dtype, (ir.vector([word.expr for word in words(operand)]),))
    if operand.op == "bitcast" and operand.args[0].dtype is dtype:
        return operand.args[0]
    return None


def _widen(value: Expr, signed: bool) -> Term:
    """A narrow value as i32 or f32."""
    dtype, word = value.dtype, words(value)[0]
    source, shift = shifted_source(word)
    if dtype is DType.i1:
        return word.pick(integer(-1 if signed else 1), 0)
    if dtype is DType.bf16:
        return (source & 0xFFFF0000 if shift == 16 else word << 16).cast("bitcast", F32)
    if dtype is DType.f16:
        both = node("glsl", F32, ((source if shift == 16 else word).expr,), "UnpackHalf2x16", (2,))
        return Term(ir.element(both, int(shift == 16)))
    if not signed:
        return word & ((1 << dtype.bits) - 1)
    spare = 32 - dtype.bits
    return (source << (spare - shift) if shift <= spare else word << spare).apply("shrsi", spare)


def _byte_to_f32(value: Expr) -> Term:
    """Without a shift: a multiplication moves the byte to the top, where it counts 2**24 times."""
    word = words(value)[0]
    source, shift = shifted_source(word)
    top = source * 2 ** (24 - shift) if shift <= 24 else word * 2**24
    return _unfolded("sitofp", top & 0xFF000000, F32) * 2.0**-24


def _round_natively(x: Term, keeps_denormals: bool) -> Term:
    """The bits of the f16 nearest to an f32, by the device's instruction.

    A device may give a signed zero for a denormal. The last place of 0.5 is that of the f16
    denormals, so `|x| + 0.5` has the missing bits at its end.
    """
    word = Term(pack_halves(x.expr, x.like(0).expr))
    if keeps_denormals:
        return word
    return word | (abs(x) < 2.0**-14).pick((abs(x) + 0.5).cast("bitcast", I32), 0)


def _round(x: Term, dtype: DType) -> Term:
    """The bits of the f16 or bf16 nearest to an f32."""
    bits = x.cast("bitcast", I32)
    magnitude = bits & 0x7FFFFFFF
    is_nan = magnitude > 0x7F800000
    if dtype is DType.bf16:
        return is_nan.pick(bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    rebased = magnitude + (0xFFF - ((127 - 15) << 23))
    normal = ((rebased + ((magnitude >> 13) & 1)) >> 13).apply("minui", 0x7C00)
    denormal = (abs(x) * 2.0**24).apply("roundeven").cast("fptosi", I32)
    rounded = is_nan.pick(0x7E00, (magnitude < ((127 - 14) << 23)).pick(denormal, normal))
    return rounded | ((bits >> 16) & 0x8000)


def _to_odd_f32(op: str, x: Term, native64: bool) -> Term:
    if x.dtype is F32:
        return x
    if x.dtype is DType.f64:
        (low, high), spare = split(x.expr), 2**29 - 1
        odd = ir.vector([(((low & spare) + spare | low) & ~spare).expr, high.expr])
        return _unfolded("truncf", Term(node("reinterpret", x.dtype, (odd,))), F32)
    signed = op == "sitofp"
    if x.dtype is DType.i64:
        return _long_to_f32(x, signed, native64, odd=True)
    magnitude = abs(x) if signed else x
    coarse = ((magnitude & 0xFF) + 0xFF | magnitude) & ~0xFF
    result = (magnitude < 2**24).pick(magnitude, coarse).cast("uitofp", F32)
    return x.compare("slt", 0).pick(-result, result) if signed else result


def _long_to_f32(x: Term, signed: bool, native64: bool, odd: bool) -> Term:
    """Keep the top 26 bits and whether any others are set; drivers may round twice otherwise."""
    low, high = split(x.expr) if native64 else words(x.expr)
    negative = high.compare("slt", 0)
    if signed:
        low, high = pairs.choose(negative, (-low, low.equals(0).pick(-high, ~high)), (low, high))
    top = high.equals(0).pick(low.glsl("FindUMsb"), high.glsl("FindUMsb") + 32)
    dropped = (top - (23 if odd else 25)).apply("maxsi", 0)
    kept = pairs.shift("shrui", (low, high), dropped)[0]
    back = pairs.shift("shli", (kept, integer(0)), dropped)
    kept = (back[0].equals(low) & back[1].equals(high)).pick(kept, kept | 1)
    result = _unfolded("sitofp", kept, F32) * ((dropped + 127) << 23).cast("bitcast", F32)
    return negative.pick(-result, result) if signed else result


def _with_pairs(op: str, x: Term, dtype: DType) -> Expr:
    """Between an emulated i64 and i32, f32 or f64."""
    if op in ("extsi", "extui"):
        return held(dtype, x, x.apply("shrsi", 31) if op == "extsi" else integer(0))
    if op in ("fptosi", "fptoui"):
        whole = abs(x).apply("trunc")
        upper = (whole * 2.0**-32).apply("trunc")
        halves = (whole - upper * 2.0**32, upper)
        magnitude = Term(held(dtype, *[half.cast("fptoui", I32) for half in halves]))
        return (x < 0).pick(-magnitude, magnitude).expr
    low, high = words(x.expr)
    if op == "trunci":
        return low.expr
    return (_unfolded(op, high, dtype) * 2.0**32 + low.cast("uitofp", dtype)).expr
