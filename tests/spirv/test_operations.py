"""Every scalar operation in every type means on each driver what `semantics` says."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.ir import semantics
from iree_spv.ir.expr import apply, cast, compare, const, position, select
from iree_spv.kernel import ir
from iree_spv.spirv import emit
from iree_spv.target import load_target
from tests.kernel import examples as k

COUNT = 4096
EXACT = {"addf", "subf", "mulf", "remf", "negf", "absf", "copysign", "ceil", "floor", "trunc"}
EXACT |= {"divf", "round", "roundeven", "maximumf", "minimumf", "maxnumf", "minnumf"}
IN_F64 = (EXACT | {"sqrt", "rsqrt", "fma"}) - {"remf"}
TOLERANCE = {DType.f16: 2**-10, DType.bf16: 2**-7, DType.f32: 1e-6, DType.f64: 1e-15}


def operands(dtype):
    """Two arrays: all pairs of edge values, then random ones of every size."""
    random = np.random.default_rng(1)
    if dtype.is_float:
        edges = [0, 0.5, 1, 2, 2.5, 3, 0.49999997, 88.7, 89.3, 1e-30, 6e-8, 3e-8, 6.1e-5, 65504]
        edges += [65520, 1e22, 3e38, np.pi, 1 + 2**-11 + 2**-40, 1 + 2**-8, np.inf]
        edges = [*edges, *np.negative(edges), np.nan]
        spread = 2.0 ** (random.normal(size=(2, COUNT)) * random.choice([0.3, 2, 20], (2, COUNT)))
        values = spread * random.choice([-1, 1], (2, COUNT))
    else:
        edges = [0, 1, 2, 3, 7, 31, 32, 33, 63, 127, 128, 2049, 2**15, 2**31 - 1, 2**31, 2**32]
        edges += [2**30 + 2**22 + 1, 2**62 + 2**38 + 1, 2**63 - 1]
        edges = [*edges, *[-edge for edge in edges], -(2**63)]
        values = random.integers(-(2**63), 2**63, (2, COUNT)) >> random.integers(0, 64, (2, COUNT))
    values[:, : len(edges) ** 2] = np.transpose(list(itertools.product(edges, edges)))
    with np.errstate(all="ignore"):
        return (values & 1 if dtype is DType.i1 else values).astype(dtype.numpy)


def expressions(a, b, floats64):
    dtype = a.dtype
    for op, (arity, _) in semantics.ARITHMETIC.items():
        if (op in semantics.FLOAT_OPS) == dtype.is_float and (
            dtype is not DType.f64 or op in IN_F64
        ):
            yield apply(op, *(a, b, const(1, dtype))[:arity])
    for predicate in semantics.FLOAT_PREDICATES if dtype.is_float else semantics.INTEGER_PREDICATES:
        yield compare(predicate, a, b)
    if dtype.is_float:
        for op, bound in itertools.product(("maximumf", "minimumf", "maxnumf"), (0.0, -0.0, 6.0)):
            yield apply(op, a, const(bound, dtype))
    for (op, kinds), to in itertools.product(semantics.CASTS.items(), DType):
        sizes = {
            "ext": to.bits > dtype.bits,
            "tru": to.bits < dtype.bits,
            "bit": to.bits == dtype.bits,
        }
        fits = kinds in (None, (dtype.is_float, to.is_float)) and sizes.get(op[:3], True)
        if fits and to is not dtype and (floats64 or to is not DType.f64):
            yield cast(op, a, to)


def defined(value, arrays, expected):
    """Where MLIR fixes the result and no denormal f32 or f64, which drivers flush, is involved."""
    op, dtype, a, b = value.op, value.dtype, arrays[0], arrays[-1]
    keep = np.ones(COUNT, bool)
    for array in (*arrays, expected):
        if DType.of(array.dtype) in (DType.bf16, DType.f32, DType.f64):
            keep &= ~((abs(array.astype("f8")) < 2.0**-125) & (array != 0))
    if op in ("fptosi", "fptoui"):
        low = -(2.0 ** (dtype.bits - 1)) if op == "fptosi" else 0
        keep &= (np.trunc(a.astype("f8")) >= low) & (a.astype("f8") < low + 2.0**dtype.bits)
    elif op.startswith("sh"):
        keep &= b.view(dtype.unsigned_numpy) < dtype.bits
    elif ("div" in op or "rem" in op) and not dtype.is_float:
        keep &= (b != 0) & ~((a == -(2 ** (dtype.bits - 1))) & (b == -1) & op.endswith("si"))
    elif op == "fma":  # Vulkan may round the product.
        keep &= a.astype("f8") * arrays[1].astype("f8") > 0
    return keep


def fault(value, arrays, actual):
    expected = semantics.evaluate(value.op, value.dtype, arrays, value.attr or "")
    if value.op in ("sitofp", "uitofp", "truncf") and value.dtype is DType.bf16:
        # NumPy's bf16 rounds through f32; here the exact number is rounded once.
        source = arrays[0] if value.op != "uitofp" else arrays[0].view(f"u{arrays[0].itemsize}")
        if source.itemsize >= 4:
            fraction, exponent = np.frexp(source.astype(np.longdouble))
            expected = (
                np.ldexp(np.rint(fraction * 256), exponent - 8).astype("f4").astype(actual.dtype)
            )
    good = actual == expected
    if value.dtype.is_float:
        got, wanted = actual.astype("f8"), expected.astype("f8")
        if value.op in semantics.FLOAT_OPS and value.op not in EXACT:
            slack = 2**-24 if value.dtype is DType.f16 else 0
            close = abs(got - wanted) <= TOLERANCE[value.dtype] * abs(wanted) + slack
            good |= close & np.isfinite(wanted)
        if not value.op.endswith("numf"):
            good &= np.signbit(got) == np.signbit(wanted)
        good |= np.isnan(got) & np.isnan(wanted)
    bad = np.flatnonzero(~good & defined(value, arrays, expected))
    if len(bad):
        given = [str(np.broadcast_to(array, COUNT)[bad[0]]) for array in arrays]
        where = f"{value.op} {value.attr or ''} {given} -> {value.dtype}"
        return f"{where}: {actual[bad[0]]}, not {expected[bad[0]]} ({len(bad)} wrong)"
    return None


def faults(device, dtype, target):
    data = operands(dtype)
    x, me = k.source("x", 2 * COUNT, dtype), k.workgroup(COUNT // 64) * 64 + k.invocation(64)
    a, b = ir.load(x, position(me)), ir.load(x, position(me + COUNT))
    groups = {}
    for value in expressions(a, b, "float64" in target.features):
        groups.setdefault(value.dtype, []).append(value)
    buffers = [k.result(f"y_{to}", len(values) * COUNT, to) for to, values in groups.items()]
    body = [
        ir.Store(buffer, position(me + n * COUNT), value)
        for buffer in buffers
        for n, value in enumerate(groups[buffer.dtype])
    ]
    outputs = k.run(device, k.kernel([x, *buffers], body, 64, COUNT // 64), [data], target)
    for values, output in zip(groups.values(), outputs, strict=True):
        for value, actual in zip(values, output.reshape(-1, COUNT), strict=True):
            arrays = [data[0] if e is a else data[1] if e is b else e.array for e in value.args]
            with np.errstate(all="ignore"):
                if found := fault(value, arrays, actual):
                    yield found


@pytest.mark.parametrize("dtype", DType)
def test_every_operation(device, dtype):
    if dtype is DType.f64 and "float64" not in device.target.features:
        with pytest.raises(LimitError, match=r"f64.*use f32"):
            list(faults(device, dtype, device.target))
    else:
        assert "\n".join(faults(device, dtype, device.target)) == ""


@pytest.mark.parametrize("dtype", [DType.i64, DType.f64])
def test_f64_beside_emulated_i64(lavapipe, dtype):
    target = replace(lavapipe.target, features=lavapipe.target.features - {"int64"})
    assert "\n".join(faults(lavapipe, dtype, target)) == ""


def assembly(function, dtype):
    x, y = k.source("x", 1, dtype), k.result("y", 1, dtype)
    body = [ir.Store(y, position(0), function(ir.load(x, position(0))))]
    return emit(k.kernel([x, y], body), load_target("lavapipe")).assembly


def test_relu_is_a_comparison_and_a_select():
    relu = assembly(lambda x: apply("maximumf", x, const(0, k.F32)), k.F32)
    zero = const(0, k.F32)
    assert relu == assembly(lambda x: select(compare("ugt", x, zero), x, zero), k.F32)


def test_f64_functions_that_would_be_rough_are_refused():
    with pytest.raises(LimitError, match=r"kernel test: exp .* f32"):
        assembly(lambda x: apply("exp", x), DType.f64)


@pytest.mark.parametrize("narrow", [DType.f32, DType.f16])
def test_rounding_survives_being_widened_again(lavapipe, narrow):
    x, y = k.source("x", 1, DType.f64), k.result("y", 1, DType.f64)
    value = cast("extf", cast("truncf", ir.load(x, position(0)), narrow), DType.f64)
    kernel = k.kernel([x, y], [ir.Store(y, position(0), value)])
    assert k.run(lavapipe, kernel, [np.array([0.1])])[0] == float(narrow.numpy.type(0.1))
