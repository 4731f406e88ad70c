"""Attention, as a product, a softmax and a product."""

from __future__ import annotations

import math

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import algebra, lookup, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast, require, widened
from iree_spv.frontend.onnx import protos
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.sizes import same, same_shape


@converts("Attention")
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
) -> list[Value]:
    require(query.rank == key.rank == value.rank in (3, 4), "Q, K and V need 3 or 4 axes each")
    require(bool(past_key) == bool(past_value), "past_key and past_value go together")
    require(not (past_key and lengths), "nonpad_kv_seqlen cannot be given with past_key")
    q = _by_head(query, call.get("q_num_heads"))
    k, v = (_by_head(x, call.get("kv_num_heads")) for x in (key, value))
    require(same_shape(k.shape[:3], v.shape[:3]), f"K and V do not fit together: {k} and {v}")
    if past_key and past_value:
        k, v = movement.concat([past_key, k], 2), movement.concat([past_value, v], 2)
    (batch, heads, queries, size), (_, groups, _, _) = q.shape, k.shape
    fits = same_shape(k.shape[:3], v.shape[:3]) and same(k.shape[0], batch)
    fits = fits and groups > 0 and heads % groups == 0
    require(fits, f"the heads of Q, K and V do not fit together: {q}, {k} and {v}")

    def product(a: Value, b: Value) -> Value:
        """Several heads of `a` may share one of `b`."""
        a, b = widened(a), cast(b, widened(a).dtype)
        if groups in (1, heads):
            return algebra.matmul(a, b)
        a = movement.reshape(a, [batch, groups, heads // groups, *a.shape[2:]])
        total = algebra.matmul(a, movement.stack([b], 2))
        return movement.reshape(total, [batch, heads, *total.shape[3:]])

    scale, cap = call.get("scale", 1 / math.sqrt(max(size, 1))), call.get("softcap")
    scaled = apply(lambda x: x * scale, product(q, movement.transpose(k, [0, 1, 3, 2])))
    capped = apply(lambda x: (x / cap).call("tanh") * cap, scaled) if cap > 0 else scaled
    bias = _bias(call, scaled, mask, lengths, past_key.shape[2] if past_key else 0)
    scores = apply(Scalar.__add__, capped, bias) if bias else capped
    stated, _ = protos.element_type(call.get("softmax_precision", 1))
    wide = cast(scores, stated) if stated.bits > scores.dtype.bits else scores
    weights = cast(algebra.softmax(wide, [3]), scores.dtype)
    if bias and (mask or lengths or call.get("left_window_size", -1) >= 0):
        top = algebra.reduce(wide, [3], "max")  # A query that may see no key gives zeros.
        weights = apply(lambda x, most: x.where(most.compare("ne", -math.inf), 0), weights, top)
    result = product(weights, v)
    if query.rank == 3:
        rows = movement.transpose(result, [0, 2, 1, 3])
        result = movement.reshape(rows, [batch, queries, heads * v.shape[3]])
    shown = (scaled, capped, scores, weights)[call.choice("qk_matmul_output_mode", range(4))]
    return [cast(result, query.dtype), k, v, cast(shown, query.dtype)]


def _by_head(x: Value, heads: int | None) -> Value:
    """With the axes batch, head, position and feature."""
    if x.rank == 4:
        return x
    require(heads and heads > 0, "inputs of 3 axes need q_num_heads and kv_num_heads")
    return movement.transpose(movement.reshape(x, [*x.shape[:2], heads or 0, -1]), [0, 2, 1, 3])


def _bias(
    call: Call, scores: Value, mask: Value | None, lengths: Value | None, past: int
) -> Value | None:
    """What is added to the scores: the mask, and -inf where a query may not see a key."""
    behind, ahead = (call.get(f"{side}_window_size", -1) for side in ("left", "right"))
    ahead = 0 if call.get("is_causal") else ahead
    if not (mask or lengths or max(behind, ahead) >= 0):
        return None
    batch, _, queries, keys = scores.shape
    if mask and mask.dtype is DType.i1:
        mask = apply(lambda seen, zero: zero.where(seen, -math.inf), mask, scores.filled(0))
    if mask:
        mask = cast(mask, scores.dtype)
        missing = [0] * (mask.rank - 1) + [keys - n for n in mask.shape[-1:]]
        mask = movement.pad(mask, [0] * mask.rank, missing, scores.filled(-math.inf))
        movement.broadcast(mask, scores.shape)  # Refuses a mask that does not fit.

    def element(given: Scalar, query: Scalar, key: Scalar, length: Scalar | None = None) -> Scalar:
        distance = query - key + (length.to(DType.i32) - queries if length else past)
        hidden = [key >= length.to(DType.i32)] if length else []
        hidden += [distance > min(behind, 2**30)] * (behind >= 0)
        hidden += [-distance > min(ahead, 2**30)] * (ahead >= 0)
        for is_hidden in hidden:
            given = given.like(-math.inf).where(is_hidden, given)
        return given

    positions = [lookup.iota(scores.shape, axis) for axis in (2, 3)]
    ends = [movement.reshape(lengths, [batch, 1, 1, 1])] if lengths else []
    return apply(element, mask or scores.filled(0), *positions, *ends)
