"""The parser of types and attributes.

An attribute becomes: a `const` expression (a typed number or a boolean), an int, a str (a string
or a symbol), a tuple, a dict, True (unit), a `Constant`, or one of the classes of `syntax`.
What is not understood is kept opaque, and refused only where an op needs it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend.mlir import literals
from iree_spv.frontend.mlir.affine import parse_map
from iree_spv.frontend.mlir.cursor import Cursor, PlacedError, unescape
from iree_spv.frontend.mlir.syntax import (
    ELEMENTS,
    Definitions,
    FunctionType,
    Location,
    NamedParameter,
    Opaque,
    Resource,
    Type,
    Unreadable,
    check_size,
)
from iree_spv.ir.graph import Constant

_EXTENT = re.compile(rb"\s*([0-9]{1,30}|\?)\s*x")
_TYPE = re.compile(r"([su]?i|[bt]?f)[0-9]\w*|index|none|tensor|vector|memref|complex|tuple|!.+")
_PARAMETERS = ("#stream.parameter.named", "#flow.parameter.named")
_IN_LOCATION = re.compile(rb'<[^<>]*>|"((?:[^"\\]|\\.)*+)"(\s*:)?|(#[\w$.-]+)')


class AttributeParser(Cursor):
    """A cursor that knows the file's aliases, and which `// -----` chunk it is in."""

    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(data, name)
        self.aliases: Definitions[Any] = Definitions()
        self.chunk = 0

    @contextmanager
    def blaming(self, offset: int) -> Iterator[None]:
        """Give a place to the errors that have none."""
        try:
            yield
        except PlacedError:
            raise
        except SourceError as error:
            raise self.error(str(error), offset) from None

    def type(self) -> Type:
        start = self.start
        if not _TYPE.fullmatch(self.token):
            raise self.expected("a type")
        name = self.advance()
        if name in ("tensor", "memref", "vector") and self.token == "<":
            opening = self.start
            with self.nested():
                if shaped := self._shaped(name):
                    return shaped
            self.seek(opening)
        if self.token == "<" and self.start == self.previous_end:
            return Type(f"{name}<{_excerpt(self.skip_brackets())}>")
        if name[0] == "!" and isinstance(alias := self.aliases.find(name, self.chunk), Type):
            return alias
        if name[0] == "!" and "." not in name:
            raise self.error(f"the type alias {name} is not defined", start)
        return Type(name)

    def types(self) -> tuple[Type, ...]:
        """One type, or a list in parentheses."""
        return tuple(self.bracketed("(", self.type)) if self.token == "(" else (self.type(),)

    def function_type(self) -> FunctionType:
        inputs = tuple(self.bracketed("(", self.type))
        self.expect("->")
        return FunctionType(inputs, self.types())

    def symbol(self) -> str:
        if self.accept("@"):
            return self.string()
        if not self.token.startswith("@"):
            raise self.expected("a name that starts with @")
        return self.advance()[1:]

    def dictionary(self, opening: str = "{") -> dict[str, Any]:
        entries: dict[str, Any] = {}

        def entry() -> None:
            start, name = self.start, self.word("an attribute's name")
            if name in entries:
                raise self.error(f"the attribute {name!r} is given twice", start)
            entries[name] = self.attribute() if self.accept("=") else True

        self.bracketed(opening, entry)
        return entries

    def location(self) -> str:
        """Pass over a `loc(...)`, if there is one, and return the first name in it."""
        if not self.accept("loc"):
            return ""
        if self.token != "(":
            raise self.expected("'('")
        for found in _IN_LOCATION.finditer(self.skip_brackets()):
            if found[1] and not found[2]:  # With a colon, the string is the name of a file.
                return unescape(found[1])
            alias = self.aliases.find(found[3].decode(), self.chunk) if found[3] else None
            if isinstance(alias, Location) and alias.name:
                return alias.name
        return ""

    def attribute(self) -> Any:
        token = self.token
        match token:
            case "[":
                return tuple(self.bracketed("[", self.attribute))
            case "{":
                return self.dictionary()
            case "(":
                return self.function_type()
            case "loc":
                return Location(self.location())
            case '"':
                text = self.string()
                self._optional_type()
                return text
            case "true" | "false":
                return literals.scalar(self.advance(), DType.i1)
        if token == "-" or (token[:1].isdigit() and token.isascii()):
            return self._number()
        if token.startswith("@"):
            return self._symbol_path()
        if _TYPE.fullmatch(token):
            return self.type()
        if token.startswith("#") and len(token) > 1:
            return self._alias_or_opaque()
        return self._keyword_attribute()

    def elements(self, memref: Type | None = None) -> Any:
        """`dense<...>` or `dense_resource<...>`, with its type after it or taken from `memref`."""
        start, is_resource = self.start, self.token == "dense_resource"
        if not self.accept("dense", "dense_resource"):
            raise self.expected("dense<...> or dense_resource<...>")
        with self.blaming(start):
            return self._dense(is_resource, memref and Type(memref.element, memref.shape))

    def _keyword_attribute(self) -> Any:
        if self.accept("unit"):
            return True
        if self.accept("affine_map"):
            return parse_map(self)
        if self.accept("array"):
            return self._array()
        if self.token in ("dense", "dense_resource"):
            return self.elements()
        if self.token in ("sparse", "affine_set", "strided", "opaque", "distinct"):
            return self._opaque(self.advance())
        if self.token.isidentifier() and self.token.isupper():  # A case of a TOSA enumeration.
            return self.advance()
        raise self.expected("an attribute")

    def _shaped(self, container: str) -> Type | None:
        """`<4x?xf32>`; None where it has no rank, or is a tensor with an encoding."""
        start, offset = self.start, self.end
        shape: list[int | None] = []
        while extent := _EXTENT.match(self.data, offset):
            shape.append(None if extent[1] == b"?" else int(extent[1]))
            offset = extent.end()
        with self.blaming(start):
            check_size(shape)
        self.seek(offset)
        if self.token in ("*", "["):
            return None
        element = self.type()
        if (self.token == "," and container != "memref") or element.shape is not None:
            return None
        first = self.previous_end
        while self.accept(","):
            self.attribute()
        layout = self.data[first : self.previous_end].decode(errors="replace")
        self.expect(">")
        return Type(
            element.element, tuple(shape), container, "".join(filter(str.isprintable, layout))
        )

    def _optional_type(self) -> Type | None:
        return self.type() if self.accept(":") else None

    def _number(self) -> Any:
        start = self.start
        text = "-" * self.accept("-") + self.advance()
        declared = self._optional_type()
        if declared and (declared.element not in ELEMENTS or declared.shape is not None):
            return Unreadable(declared)
        with self.blaming(start):
            if declared:
                return literals.scalar(text, declared.dtype)
            is_float = "x" not in text and not text.lstrip("-").isdigit()
            number = literals.scalar(text, DType.f64 if is_float else DType.i64)
        return number if is_float else number.value

    def _symbol_path(self) -> str:
        path = [self.symbol()]
        while self.data.startswith(b"::", self.start):
            self.seek(self.start + 2)
            path.append(self.symbol())
        return "::".join(path)

    def _alias_or_opaque(self) -> Any:
        start, name = self.start, self.advance()
        if self.token != "<" or self.start != self.previous_end:
            if (alias := self.aliases.find(name, self.chunk)) is not None:
                return alias
            if "." not in name:
                raise self.error(f"the alias {name} is not defined", start)
        return self._parameter() if name in _PARAMETERS else self._opaque(name)

    def _parameter(self) -> NamedParameter:
        """`<"scope"::"key", {configuration}> : type`; the scope and configuration are optional."""
        self.expect("<")
        scope, key = "", self.string()
        if self.accept(":"):
            self.expect(":")
            scope, key = key, self.string()
        if self.accept(","):
            self.attribute()
        self.expect(">")
        self.expect(":")
        start, declared = self.start, self.type()
        if None in (declared.shape or ()):
            raise self.error(
                f"expected a parameter to have a static shape, found {declared}", start
            )
        return NamedParameter(scope, key, declared)

    def _opaque(self, name: str) -> Opaque:
        body = ""
        while self.token in ("<", "[") and self.start == self.previous_end:
            body = _excerpt(self.skip_brackets())
        self._optional_type()
        return Opaque(name, body)

    def _array(self) -> Any:
        """`<i64: 1, 2>`."""
        if self.token != "<":
            raise self.expected("'<'")
        opening = self.start
        self.advance()
        if self.type().element not in ("i8", "i16", "i32", "i64"):
            self.seek(opening)
            return Opaque("array", _excerpt(self.skip_brackets()))
        values = self.separated(self.integer) if self.accept(":") else []
        self.expect(">")
        return tuple(values)

    def _dense(self, is_resource: bool, declared: Type | None) -> Any:
        if self.token != "<":
            raise self.expected("'<'")
        opening = self.start
        self.advance()
        name = self.word("a resource's name") if is_resource else ""
        if is_hex := not is_resource and self.token == '"':
            text = self.raw_string()
        if is_hex or is_resource:
            self.expect(">")
        else:
            self.seek(opening)
            text = self.skip_brackets()
        if declared is None:
            self.expect(":")
            declared = self.type()
        if declared.element not in ELEMENTS:
            return Unreadable(declared)
        if declared.shape is None or None in declared.shape:
            raise SourceError(f"expected a constant to have a static shape, found {declared}")
        if is_resource:
            return Resource(name, declared)
        shape, dtype = tuple(extent or 0 for extent in declared.shape), ELEMENTS[declared.element]
        if is_hex:
            return Constant(shape, dtype, literals.from_bytes(literals.unhex(text), shape, dtype))
        return Constant(shape, dtype, literals.from_text(text, shape, dtype))


def _excerpt(text: memoryview) -> str:
    """The start of some source text, on one line, for a message."""
    words = bytes(text[:80]).decode("ascii", errors="replace").split()
    return "".join(filter(str.isprintable, " ".join(words)))
