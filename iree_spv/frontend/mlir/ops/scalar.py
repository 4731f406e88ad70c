"""The ops of arith, math and affine, on scalars and element by element on tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend import extents
from iree_spv.frontend.mlir.body import Body, element
from iree_spv.frontend.mlir.site import Datum, Site, Table, measured, require
from iree_spv.frontend.mlir.syntax import AffineMap, Type
from iree_spv.ir import build, expr, semantics
from iree_spv.ir.expr import Expr, apply, compare, const, select
from iree_spv.ir.graph import Access, Constant, Tensor
from iree_spv.sizes import same_shape, typical

Function = Callable[..., Expr | tuple[Expr, ...]]

OPS = Table()

# Each makes an op's function from its attributes and the type of its first result.
_FUNCTIONS: dict[str, tuple[int, Callable[[Site, DType], Function]]] = {}

_SAME = "%* {} : SAME"
_CAST = "% {} : T0 to R"
_FLOAT_ARITH = "addf subf mulf divf remf negf maximumf minimumf maxnumf minnumf"
_FLOAT_PREDICATES = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true"
_SMALLEST_NORMAL = {DType.f16: 2.0**-14, DType.f64: 2.0**-1022}


def dialect_name(op: str) -> str:
    """The full name of an operation of `semantics.ARITHMETIC`."""
    in_math = op in semantics.FLOAT_OPS and op not in _FLOAT_ARITH.split()
    in_math |= op in ("absi", "ipowi", "ctpop")
    return f"{'math' if in_math else 'arith'}.{op}"


def function(site: Site, name: str, dtype: DType) -> Function:
    """The scalar op `name` with the site's attributes. It refuses operands that do not fit."""
    require(name in _FUNCTIONS, f"expected an op of arith or math, found {name}")
    if "roundingmode" in site.op.attributes and site.integer("roundingmode"):
        raise SourceError("this rounding mode is not supported; expected to_nearest_even")
    count, make = _FUNCTIONS[name]

    def checked(*operands: Expr) -> Expr | tuple[Expr, ...]:
        require(len(operands) == count, f"expected {count} operands, found {len(operands)}")
        try:
            return make(site, dtype)(*operands)
        except TypeError:
            found = ", ".join(str(operand.dtype) for operand in operands)
            raise SourceError(f"{name} does not make {dtype} of ({found})") from None

    return checked


def elementwise(
    site: Site, operands: Sequence[Datum], types: Sequence[Type], compute: Function
) -> Sequence[Datum]:
    """Apply a scalar function: in the body at hand, to known values, or as an op of its own."""
    on_scalars = all(declared.shape is None for declared in types)
    shapes = {operand.shape for operand in operands if operand.shape}
    if len(shapes) > (not on_scalars):
        ordered = sorted(shapes, key=lambda shape: tuple(map(typical, shape)))
        same_shape(ordered[0], ordered[-1])
        listed = " and ".join(str(list(shape)) for shape in ordered)
        raise SourceError(f"expected operands and results of one shape, found {listed}")
    if on_scalars and all(values := [measured(operand) for operand in operands]):
        return [extents.simplified(it) for it in _as_tuple(compute(*values))]
    if on_scalars and site.body:
        return _as_tuple(compute(*map(site.body.scalar, operands)))
    shape = shapes.pop() if shapes else ()
    operands = [_unsplat(operand) for operand in operands]
    whole = [operand for operand in operands if isinstance(operand, Tensor) and operand.shape]
    inputs = [Access(tensor, build.point(shape)) for tensor in whole]
    body = Body.filling(shape, [declared.dtype for declared in types], *inputs)
    elements = iter(body.arguments)
    require(all(isinstance(x, Tensor) or measured(x) for x in operands), "expected scalar results")
    results = _as_tuple(compute(*[next(elements) if x.shape else body.scalar(x) for x in operands]))
    found = [result.dtype for result in results]
    fits = found == [declared.dtype for declared in types]
    require(fits, f"expected results of type {', '.join(map(str, found))}")
    return body.finish("linalg.generic", results).results


def _unsplat(datum: Datum) -> Datum:
    if isinstance(datum, Constant) and datum.size and datum.is_splat:
        return element(datum, [0] * len(datum.shape))
    return datum


def _as_tuple(results: Expr | tuple[Expr, ...]) -> tuple[Expr, ...]:
    return results if isinstance(results, tuple) else (results,)


def _read(site: Site) -> Sequence[Datum]:
    types = [result.type for result in site.op.results]
    require(types, "expected a result")
    return elementwise(site, site.take_all(), types, function(site, site.op.name, types[0].dtype))


def _define(name: str, form: str, count: int, make: Callable[[Site, DType], Function]) -> None:
    _FUNCTIONS[name] = (count, make)
    OPS.reads(name, form, folds=True)(_read)


def _define_plain(name: str, form: str, count: int, compute: Function) -> None:
    _define(name, form, count, lambda site, dtype: compute)


def _cast(op: str, site: Site, dtype: DType) -> Function:
    def convert(value: Expr) -> Expr:
        source = value.dtype
        if op in ("index_cast", "index_castui", "convertf"):
            if {source.is_float, dtype.is_float} != {op == "convertf"}:
                raise TypeError(op)
            return expr.convert(value, dtype, unsigned=op == "index_castui")
        widens, narrows = source.bits < dtype.bits, source.bits > dtype.bits
        if (op.startswith("ext") and not widens) or (op.startswith("trunc") and not narrows):
            raise TypeError(op)
        return expr.cast(op, value, dtype)

    return convert


def _comparison(floats: bool, site: Site, dtype: DType) -> Function:
    names = _FLOAT_PREDICATES.split() if floats else semantics.INTEGER_PREDICATES
    predicate = site.attribute("predicate")
    if not isinstance(predicate, str):
        predicate = dict(enumerate(names)).get(site.integer("predicate"))
    require(predicate in names, f"expected one of the predicates {', '.join(names)}")

    def run(left: Expr, right: Expr) -> Expr:
        if left.dtype.is_float != floats:
            raise TypeError(predicate)
        if predicate in ("true", "false"):
            return const(predicate == "true", DType.i1)
        return compare(predicate, left, right)

    return run


def _magnitude_is(predicate: str, bound: float, x: Expr) -> Expr:
    return compare(predicate, apply("absf", x), const(bound, x.dtype))


def _is_normal(x: Expr) -> Expr:
    large_enough = _magnitude_is("oge", _SMALLEST_NORMAL.get(x.dtype, 2.0**-126), x)
    return apply("andi", large_enough, _magnitude_is("olt", math.inf, x))


def _leading_zeros(x: Expr) -> Expr:
    for power in range(x.dtype.bits.bit_length() - 1):  # Smear the highest bit downwards.
        x = apply("ori", x, apply("shrui", x, const(1 << power, x.dtype)))
    return apply("ctpop", apply("xori", x, const(-1, x.dtype)))


def _trailing_zeros(x: Expr) -> Expr:
    ones = const(-1, x.dtype)
    return apply("ctpop", apply("andi", apply("xori", x, ones), apply("addi", x, ones)))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """A float may not hold the exponent's last bit, so the sign is settled apart from the power."""
    if exponent.dtype.is_float:
        raise TypeError(exponent.dtype)
    if exponent.op == "const" and 1 <= exponent.value <= 4:
        return reduce(partial(apply, "mulf"), [base] * exponent.value)
    wide = DType.f64 if base.dtype is DType.f64 else DType.f32
    operands = (expr.convert(x, wide) for x in (apply("absf", base), exponent))
    magnitude = expr.convert(apply("powf", *operands), base.dtype)
    is_odd = expr.convert(exponent, DType.i1)
    return select(is_odd, apply("copysign", magnitude, base), magnitude)


def _extended_product(signed: bool, left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """The low and the high half of a product."""
    dtype, low = left.dtype, apply("muli", left, right)
    if dtype.bits < 64:
        wide = DType.i64 if dtype.bits == 32 else DType.i32
        product = apply(
            "muli", *[expr.convert(x, wide, unsigned=not signed) for x in (left, right)]
        )
        return low, expr.convert(apply("shrui", product, const(dtype.bits, wide)), dtype)

    def halves(x: Expr) -> tuple[Expr, Expr]:
        return apply("andi", x, const(2**32 - 1, dtype)), apply("shrui", x, const(32, dtype))

    def multiply_add(x: Expr, y: Expr, carry: Expr) -> Expr:
        return apply("addi", apply("muli", x, y), carry)

    (a0, a1), (b0, b1) = halves(left), halves(right)
    middle, carry = halves(multiply_add(a1, b0, halves(apply("muli", a0, b0))[1]))
    high = apply("addi", multiply_add(a1, b1, carry), halves(multiply_add(a0, b1, middle))[1])
    for x, y in ((left, right), (right, left)) if signed else ():
        high = apply("subi", high, apply("andi", apply("shrsi", x, const(63, dtype)), y))
    return low, high


def _sum_and_carry(left: Expr, right: Expr) -> tuple[Expr, Expr]:
    total = apply("addi", left, right)
    return total, compare("ult", total, left)


def _clamp(x: Expr, low: Expr, high: Expr) -> Expr:
    return apply("maximumf", apply("minimumf", x, high), low)


for _op, (_count, _) in semantics.ARITHMETIC.items():
    _define_plain(dialect_name(_op), _SAME, _count, partial(apply, _op))
for _op in (*semantics.CASTS, "index_cast", "index_castui", "convertf"):
    _define(f"arith.{_op}", _CAST, 1, partial(_cast, _op))
for _op in ("cmpf", "cmpi"):
    _define(f"arith.{_op}", f"&predicate , {_SAME} BOOL", 2, partial(_comparison, _op == "cmpf"))

_COMPOSED: tuple[tuple[str, str, int, Function], ...] = (
    ("arith.select", "%* {} : SELECT", 3, select),
    ("arith.maximumnumf", _SAME, 2, partial(apply, "maxnumf")),
    ("arith.minimumnumf", _SAME, 2, partial(apply, "minnumf")),
    ("arith.addui_extended", f"{_SAME} , R", 2, _sum_and_carry),
    ("arith.mului_extended", f"{_SAME} AGAIN", 2, partial(_extended_product, False)),
    ("arith.mulsi_extended", f"{_SAME} AGAIN", 2, partial(_extended_product, True)),
    ("math.sincos", f"{_SAME} AGAIN", 1, lambda x: (apply("sin", x), apply("cos", x))),
    ("math.clampf", "% to [ %* ] {} : SAME", 3, _clamp),
    ("math.ctlz", _SAME, 1, _leading_zeros),
    ("math.cttz", _SAME, 1, _trailing_zeros),
    ("math.fpowi", "% , % {} : T0 , T1 R0", 2, _integer_power),
    ("math.isnan", f"{_SAME} BOOL", 1, lambda x: compare("uno", x, x)),
    ("math.isinf", f"{_SAME} BOOL", 1, partial(_magnitude_is, "oeq", math.inf)),
    ("math.isfinite", f"{_SAME} BOOL", 1, partial(_magnitude_is, "olt", math.inf)),
    ("math.isnormal", f"{_SAME} BOOL", 1, _is_normal),
)
for _row in _COMPOSED:
    _define_plain(*_row)


@OPS.reads("affine.apply affine.min affine.max", "$map ( %* ) ?( [ %* ] )? {} INDEX", folds=True)
def _affine(site: Site) -> Sequence[Datum]:
    affine_map = site.attribute("map")
    require(isinstance(affine_map, AffineMap) and affine_map.results, "expected an affine map")
    require(site.op.name != "affine.apply" or len(affine_map.results) == 1, "expected one result")
    operands = [site.scalar(DType.index) for _ in affine_map.dimensions + affine_map.symbols]

    def compute(*values: Expr) -> Expr:
        results = affine_map.evaluate(values, lambda n: const(n, DType.index), _affine_operation)
        extreme: Expr = reduce(partial(apply, site.op.name[-3:] + "si"), results)
        return extreme

    return elementwise(site, operands, [Type("index")], compute)


def _affine_operation(operator: str, left: Expr, right: Expr) -> Expr:
    if operator in ("+", "-", "*"):
        return apply({"+": "addi", "-": "subi", "*": "muli"}[operator], left, right)
    require(right.op != "const" or right.value > 0, f"expected a positive divisor for {operator}")
    if operator == "mod":
        return apply("subi", left, apply("muli", apply("floordivsi", left, right), right))
    return apply(f"{operator}si", left, right)
