"""Interned scalar expressions, shared by op bodies and kernels.

Equal expressions are one object, so `is` compares them and repeated work merges by itself. The
builders here fold only what is exact. `operations` lists what `op` and `attr` can be.
"""

from __future__ import annotations

import gc
import operator
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, reduce
from itertools import islice
from typing import Any

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.index import Index, as_index, ceil_div
from iree_spv.ir import semantics
from iree_spv.locks import free_after_forks
from iree_spv.sizes import at_most, is_fixed


class Expr:
    """One node. `shape` is `()` for a scalar; only kernels have vectors and matrices."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op", "shape")
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    attr: Any
    shape: tuple[int, ...]

    @property
    def number(self) -> int:
        """Which operand, table, slot, accumulator or component the operation names."""
        assert isinstance(self.attr, int), self.op
        return self.attr

    @property
    def index(self) -> Index:
        """The index of a `position` or a `within`."""
        index = self.attr[0] if self.op == "within" else self.attr
        assert isinstance(index, Index), self.op
        return index

    @property
    def array(self) -> Array:
        """The value of a `const`, as an array of rank 0."""
        return np.array(self.attr, self.dtype.unsigned_numpy).view(self.dtype.numpy)

    @property
    def value(self) -> Any:
        """The value of a `const`, as a Python float, signed int or bool."""
        if self.dtype.is_float or self.dtype is DType.i1:
            return self.array.item()
        return self.attr - (self.attr >> (self.dtype.bits - 1) << self.dtype.bits)

    def __repr__(self) -> str:
        return "; ".join(describe([self]))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process interns it again."""
        return node, (self.op, self.dtype, self.args, self.attr, self.shape)


class _Entry(weakref.ref[Expr]):
    """As a WeakValueDictionary's, which is written in Python and took a fifth of a compilation."""

    __slots__ = ("key",)
    key: tuple[Any, ...]

    def forget(self) -> None:
        found = _interned.pop(self.key, self)
        if found is not self:  # A new node has taken its place.
            _interned[self.key] = found


# Most nodes die young, and a weak entry costs more than its node. So the recent ones are held
# strongly, and only those that outlive a release get one.
_MAX_RECENT = 1 << 18
_recent: dict[tuple[Any, ...], Expr] = {}
_released: list[weakref.ref[Expr]] = []  # Empty, unless a release is unfinished.
_interned: dict[tuple[Any, ...], _Entry] = {}
_interning = threading.Lock()  # Two threads must not each make their own copy of one node.
free_after_forks(_interning)


def node(
    op: str,
    dtype: DType,
    args: tuple[Expr, ...] = (),
    attr: Any = None,
    shape: tuple[int, ...] = (),
) -> Expr:
    """The one expression with these fields, unchecked and unfolded."""
    key = (op, dtype, args, attr, shape)
    found = _recent.get(key)
    if found is not None:
        return found
    new = Expr()
    new.op, new.dtype, new.args, new.attr, new.shape = key
    with _interning:
        if _released or len(_recent) > _MAX_RECENT:
            _release(len(_recent))
        entry = _interned.get(key)
        return _recent.setdefault(key, (entry and entry()) or new)


def mark() -> int:
    """Stands for the nodes so far, which a `release` may then pass over."""
    return len(_recent)


def release(since: int = 0) -> None:
    """Free the nodes that nothing uses now, and with them the tensors that they name."""
    with _interning:
        _release(max(len(_recent) - since, 0))


@contextmanager
def without_collections() -> Iterator[None]:
    """Expressions have no cycles, yet Python's search for some took a quarter of a compilation."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        release()
        if was_enabled:
            gc.enable()


def _release(count: int) -> None:
    """Hold the latest nodes only weakly. Wherever this is interrupted, none is lost."""
    _released.extend(map(weakref.ref, islice(reversed(_recent.values()), count)))
    for _ in range(count):
        _recent.popitem()
    for e in filter(None, map(operator.call, _released)):
        entry = _Entry(e, _Entry.forget)
        entry.key = (e.op, e.dtype, e.args, e.attr, e.shape)
        _interned[entry.key] = entry
    _released.clear()


def const(value: Any, dtype: DType) -> Expr:
    """A literal. Floats round to the type; integers wrap, so either sign may be given."""
    is_plain = type(value) is int or (type(value) is float and value)  # As keys, 0.0 == -0.0.
    return (_known_const if is_plain else _const)(value, dtype)


def _const(value: Any, dtype: DType) -> Expr:
    if not dtype.is_float:
        return from_bits(int(value) % (1 << dtype.bits), dtype)
    with np.errstate(all="ignore"):
        bits = np.asarray(value).astype(dtype.numpy).view(dtype.unsigned_numpy)
    return from_bits(int(bits), dtype)


_known_const = lru_cache(maxsize=1024, typed=True)(_const)


def from_bits(bits: int, dtype: DType) -> Expr:
    return node("const", dtype, (), bits)


TRUE = const(1, DType.i1)
FALSE = const(0, DType.i1)


def arg(number: int, dtype: DType) -> Expr:
    return node("arg", dtype, (), number)


def position(index: Index | int) -> Expr:
    index = as_index(index)
    if index.low == index.high and is_fixed(index.low):
        return const(index.low, DType.i32)
    return node("position", DType.i32, (), index)


def index_of(value: Expr) -> Index | None:
    """Undo `position`; None for a value that depends on data."""
    if value.op == "const":
        return as_index(value.value)
    return value.index if value.op == "position" else None


@lru_cache(maxsize=1024, typed=True)
def within(index: Index, extent: int) -> Expr:
    """Whether `0 <= index < extent`. Guards that differ only inside a known step are equal."""
    if index.is_within(extent):
        return TRUE
    if at_most(index.high, -1) or at_most(extent, index.low) or at_most(extent, 0):
        return FALSE
    for step in sorted({abs(c) for _, c in index.terms if is_fixed(c)} - {1}, reverse=True):
        if not is_fixed(extent % step):  # The quotient would take a push constant for each point.
            continue
        fine = index % step
        if all(term in index.terms for term in fine.terms):
            most, least = (ceil_div(extent - part, step) for part in (fine.low, fine.high))
            if most == least:
                return within(index // step, most)
    return node("within", DType.i1, (), (index, extent))


def extract(table: int, dtype: DType, indices: Sequence[Expr]) -> Expr:
    """Read a table at signed integer indices that may depend on data."""
    return node("extract", dtype, tuple(indices), table)


def apply(op: str, *args: Expr) -> Expr:
    """An operation of `semantics.ARITHMETIC`. A wrong operand count or type is a TypeError."""
    first, last = args[0], args[-1]
    dtype = first.dtype
    if len(args) != semantics.ARITHMETIC[op][0] or dtype.is_float != (op in semantics.FLOAT_OPS):
        raise TypeError(f"{op} does not take {len(args)} operands of type {dtype}")
    if last.dtype is not dtype or (len(args) == 3 and args[1].dtype is not dtype):
        raise TypeError(f"{op} needs operands of one type, not {[str(a.dtype) for a in args]}")
    if first.op == "const" or last.op == "const":
        if first.op == last.op and args[len(args) // 2].op == "const":
            return _fold(op, dtype, args)
        known, other = (last, first) if last.op == "const" else (first, last)
        if known is last or op in _COMMUTATIVE:
            if known is _neutral(op, dtype):
                return other
            if known.attr == 0 and op in ("andi", "muli"):
                return known
    if first is last and op in ("andi", "ori"):
        return first
    return node(op, dtype, args, None, first.shape)


def compare(predicate: str, left: Expr, right: Expr) -> Expr:
    """`cmpf` or `cmpi`, by the operands' type."""
    floats = left.dtype.is_float
    known = semantics.FLOAT_PREDICATES if floats else semantics.INTEGER_PREDICATES
    if left.dtype is not right.dtype or predicate not in known:
        raise TypeError(f"{predicate} does not compare {left.dtype} with {right.dtype}")
    op = "cmpf" if floats else "cmpi"
    if left.op == right.op == "const":
        return _fold(op, DType.i1, (left, right), predicate)
    return node(op, DType.i1, (left, right), predicate)


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if condition.dtype is not DType.i1 or chosen.dtype is not otherwise.dtype:
        raise TypeError("select needs an i1 condition and two values of one type")
    if condition is TRUE or chosen is otherwise:
        return chosen
    if condition is FALSE:
        return otherwise
    return node("select", chosen.dtype, (condition, chosen, otherwise), None, chosen.shape)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(lambda left, right: apply("andi", left, right), dict.fromkeys(conditions), TRUE)


def cast(op: str, value: Expr, dtype: DType) -> Expr:
    """An operation of `semantics.CASTS`. Between i64 and index, any integer cast will do."""
    source = value.dtype
    kinds = semantics.CASTS[op]
    if (source.is_float, dtype.is_float) != kinds if kinds else source.bits != dtype.bits:
        raise TypeError(f"{op} does not turn {source} into {dtype}")
    if source is dtype:
        return value
    if value.op == "const":
        return _fold(op, dtype, (value,))
    if value.op == "extsi" and op in ("extsi", "trunci", "sitofp"):
        return convert(value.args[0], dtype)
    if value.op == "extf" and op in ("extf", "truncf") and value.args[0].dtype is dtype:
        return value.args[0]
    return node(op, dtype, (value,))


def convert(value: Expr, dtype: DType, *, unsigned: bool = False) -> Expr:
    """The cast that keeps the number, as far as `dtype` can hold it."""
    source = value.dtype
    if source.is_float and dtype.is_float:
        if source is not dtype and source.bits == dtype.bits:
            value = cast("extf", value, DType.f32)
        return cast("extf" if dtype.bits > source.bits else "truncf", value, dtype)
    if source.is_float:
        return cast("fptoui" if unsigned else "fptosi", value, dtype)
    if dtype.is_float:
        return cast("uitofp" if unsigned else "sitofp", value, dtype)
    if dtype.bits < source.bits:
        return cast("trunci", value, dtype)
    return cast("extui" if unsigned else "extsi", value, dtype)


def rebuild(old: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other operands of the same types, folded again."""
    if args == old.args:
        return old
    if old.op in semantics.ARITHMETIC:
        return apply(old.op, *args)
    if old.op in semantics.CASTS:
        return cast(old.op, args[0], old.dtype)
    if old.op == "select":
        return select(*args)
    if old.op in ("cmpf", "cmpi"):
        return compare(old.attr, *args)
    return node(old.op, old.dtype, args, old.attr, old.shape)


def walk(roots: Iterable[Expr], skip: Container[Expr] = ()) -> Iterator[Expr]:
    """Each node once, operands first, not entering `skip`. Uses no recursion: chains get long."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        user, operands = stack[-1]
        for e in operands:
            if e not in seen and e not in skip:
                seen.add(e)
                if e.args:
                    stack.append((e, iter(e.args)))
                    break
                yield e
        else:
            del stack[-1]
            if user is not None:
                yield user


def transform(roots: Sequence[Expr], change: Callable[[Expr], Expr | None]) -> tuple[Expr, ...]:
    """Rewrite bottom up. `change` sees each node with its operands done; None keeps the node."""
    done: dict[Expr, Expr] = {}
    for old in walk(roots):
        args = tuple(map(done.__getitem__, old.args))
        new = rebuild(old, args)
        folded = new is not old and (new.op != old.op or new in args)
        done[old] = new if folded else change(new) or new
    return tuple(done[root] for root in roots)


def substitute_index(leaf: Expr, indices: Mapping[str, Index]) -> Expr:
    """Replace the index variables of a `position` or `within`; other nodes stay."""
    if leaf.op == "position":
        return position(leaf.attr.substitute(indices))
    if leaf.op == "within":
        return within(leaf.attr[0].substitute(indices), leaf.attr[1])
    return leaf


def substitute(
    roots: Sequence[Expr],
    indices: Mapping[str, Index] | None = None,
    values: Mapping[Expr, Expr] | None = None,
) -> tuple[Expr, ...]:
    """Replace index variables and whole nodes, all at once."""
    if not (indices or values):
        return tuple(roots)
    done = dict(values or {})
    for old in walk(roots, done):
        if old.args:
            done[old] = rebuild(old, tuple(map(done.__getitem__, old.args)))
        else:
            done[old] = substitute_index(old, indices) if indices else old
    return tuple(done[root] for root in roots)


def resized(roots: Sequence[Expr], size: Callable[[int], int]) -> tuple[Expr, ...]:
    """Replace each run-time size, as by `sizes.typical`."""

    def change(e: Expr) -> Expr | None:
        if e.op == "within":
            return within(e.index.resized(size), size(e.attr[1]))
        return position(e.index.resized(size)) if e.op == "position" else None

    return transform(roots, change)


def has_sizes(roots: Iterable[Expr]) -> bool:
    leaves = [e for e in walk(roots) if e.op in ("position", "within")]
    return not all(e.index.is_fixed and (e.op != "within" or is_fixed(e.attr[1])) for e in leaves)


def indices_in(roots: Iterable[Expr]) -> list[Index]:
    """The index of each `position` and `within`."""
    return [e.index for e in walk(roots) if e.op in ("position", "within")]


def index_variables(roots: Iterable[Expr]) -> frozenset[str]:
    """The names of the index variables that the expressions use."""
    return frozenset().union(*[index.variables for index in indices_in(roots)])


def describe(roots: Sequence[Expr]) -> list[str]:
    """One line per operation, then a line with the results."""
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for e in walk(roots):
        if e.op == "const":
            names[e] = f"{e.array}:{e.dtype}"
        elif e.op == "within":
            names[e] = f"(0 <= {e.index} < {e.attr[1]})"
        elif not e.args:
            names[e] = (
                f"({e.attr})" if e.op == "position" else f"{e.op}{'' if e.attr is None else e.attr}"
            )
        else:
            names[e] = f"%{len(lines)}"
            op = e.op if e.attr is None else f"{e.op} {e.attr}"
            lines.append(f"{names[e]} = {op} {', '.join(names[a] for a in e.args)} : {e.dtype}")
    return [*lines, "yield " + ", ".join(names[root] for root in roots)]


_COMMUTATIVE = frozenset(("addf", "mulf", "addi", "muli", "andi", "ori", "xori"))
_NEUTRAL = {"addf": -0.0, "subf": 0.0, "mulf": 1.0, "divf": 1.0, "muli": 1, "andi": -1}
_NEUTRAL |= dict.fromkeys(("addi", "subi", "ori", "xori", "shli", "shrsi", "shrui"), 0)


@cache
def _neutral(op: str, dtype: DType) -> Expr | None:
    return const(_NEUTRAL[op], dtype) if op in _NEUTRAL else None


@lru_cache(maxsize=4096)
def _fold(op: str, dtype: DType, args: tuple[Expr, ...], predicate: str = "") -> Expr:
    result = semantics.evaluate(op, dtype, [a.array for a in args], predicate)
    return from_bits(int(result.view(dtype.unsigned_numpy)), dtype)
