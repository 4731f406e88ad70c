"""Affine maps: their syntax, and their value as indices."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.errors import SourceError
from iree_spv.frontend.mlir.cursor import Cursor
from iree_spv.frontend.mlir.syntax import AffineMap
from iree_spv.index import Index, as_index

DIVISIONS = ("floordiv", "ceildiv", "mod")
MAX_LOOPS = 64
MAX_DIVISIONS = 64  # In one expression: each nests the index one deeper.
MAX_MAP_LENGTH = 4096


def parse_map(cursor: Cursor) -> AffineMap:
    """`<(dimensions)[symbols] -> (results)>`."""
    start = cursor.start
    names: list[str] = []

    def declare() -> str:
        if cursor.token in (*names, *DIVISIONS, '"') or len(names) == MAX_LOOPS:
            raise cursor.expected(f"a new name, and at most {MAX_LOOPS} of them")
        names.append(cursor.word("a name"))
        return names[-1]

    def factor() -> list[int | str]:
        with cursor.nested():
            if cursor.accept("("):
                items = total()
                cursor.expect(")")
                return items
            if cursor.accept("-"):
                return [*factor(), -1, "*"]
            if cursor.token in names:
                return [cursor.advance()]
            if cursor.token[:1].isdigit():
                return [cursor.integer()]
        raise cursor.expected("an integer or a name that the map declares")

    def product() -> list[int | str]:
        items = factor()
        while cursor.token in ("*", *DIVISIONS):
            operator = cursor.advance()
            items += [*factor(), operator]
        return items

    def total() -> list[int | str]:
        items = product()
        while cursor.token in ("+", "-"):
            operator = cursor.advance()
            items += [*product(), operator]
        return items

    cursor.expect("<")
    dimensions = cursor.bracketed("(", declare)
    symbols = cursor.bracketed("[", declare) if cursor.token == "[" else []
    cursor.expect("->")
    results = cursor.bracketed("(", total)
    cursor.expect(">")
    divisions = max((sum(map(items.count, DIVISIONS)) for items in results), default=0)
    if sum(map(len, results)) > MAX_MAP_LENGTH or divisions > MAX_DIVISIONS:
        limits = f"{MAX_MAP_LENGTH} terms and {MAX_DIVISIONS} divisions"
        raise cursor.error(f"an affine map exceeds the limits of {limits}", start)
    return AffineMap(tuple(dimensions), tuple(symbols), tuple(map(tuple, results)))


def indices(affine_map: AffineMap, loops: Sequence[Index]) -> tuple[Index, ...]:
    """The results of an indexing map at a point of the loops."""
    if affine_map.symbols or len(affine_map.dimensions) != len(loops):
        raise SourceError(
            f"expected indexing maps with {len(loops)} dimensions and no symbols, found one with "
            f"{len(affine_map.dimensions)} and {len(affine_map.symbols)}"
        )
    return affine_map.evaluate(loops, as_index, _apply)


def _apply(operator: str, left: Index, right: Index) -> Index:
    if operator in ("+", "-"):
        return left + right if operator == "+" else left - right
    if operator == "*":
        if left.terms and right.terms:
            raise SourceError("an indexing map multiplies dimensions; expected a constant factor")
        product = right * left.constant if right.terms else left * right.constant
        if max(abs(product.constant), *[abs(c) for _, c in product.terms], 0) >= 2**63:
            raise SourceError("an indexing map overflows; expected factors of at most 64 bits")
        return product
    if right.terms or right.constant < 1:
        raise SourceError(f"an indexing map has '{operator} {right}'; expected a positive constant")
    if operator == "mod":
        return left % right.constant
    return (left + (right.constant - 1) * (operator == "ceildiv")) // right.constant
