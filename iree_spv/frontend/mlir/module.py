"""The top level of a file: aliases, modules, globals, resources, and heads of functions.

A function's body is passed over here and parsed only if the program reaches it, so a file may hold
other functions that we could not read.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from iree_spv.frontend.mlir import literals
from iree_spv.frontend.mlir.attributes import AttributeParser
from iree_spv.frontend.mlir.cursor import Place
from iree_spv.frontend.mlir.syntax import Definitions, FunctionType, Type, Value

ModuleId = tuple[int, int]  # The number of a chunk, and the offset of a module in it.

SEPARATOR = re.compile(rb"^[ \t]*// -----\s*$", re.MULTILINE)
_FUNCTIONS = ("func.func", "util.func", "func", "builtin.func")
_INITIALIZER = "util.initializer"
_NAMED_SCRIPT = "transform.named_sequence"
_SCRIPTS = (_NAMED_SCRIPT, "transform.sequence", "transform.with_pdl_patterns")
_GLOBALS = ("util.global", "ml_program.global", "memref.global")


@dataclass(frozen=True, eq=False)
class Function:
    """The head of a function, an initializer or a transform script; the last two may be unnamed.

    The generic syntax has its `arguments` inside the body.
    """

    name: str
    is_public: bool
    arguments: tuple[tuple[Value, int], ...]  # Each with its offset.
    signature: FunctionType
    argument_attributes: Any
    result_attributes: Any
    body: int | None  # An offset; None for a declaration.
    scope: ModuleId
    place: Place


@dataclass(frozen=True)
class Module:
    """What a file defines."""

    functions: Definitions[Function] = field(default_factory=Definitions)
    globals: Definitions[Any] = field(default_factory=Definitions)
    resources: Definitions[memoryview] = field(default_factory=Definitions)
    initializers: list[Function] = field(default_factory=list)
    scripts: list[Function] = field(default_factory=list)


def parse_module(cursor: AttributeParser) -> Module:
    parser = _ModuleParser(cursor)
    while cursor.token:
        if SEPARATOR.search(cursor.data, cursor.previous_end, cursor.start):
            cursor.chunk += 1
        if cursor.token == "{-#":
            parser.metadata()
        elif cursor.token[0] in "#!":
            parser.alias()
        else:
            parser.item((cursor.chunk, -1))
    return parser.module


class _ModuleParser:
    def __init__(self, cursor: AttributeParser) -> None:
        self.cursor = cursor
        self.module = Module()

    def alias(self) -> None:
        cursor = self.cursor
        place, name = cursor.place(), cursor.advance()
        cursor.expect("=")
        if name[0] == "!":
            cursor.accept("type")
        value = cursor.type() if name[0] == "!" else cursor.attribute()
        cursor.aliases.define(name, cursor.chunk, value, place)

    def metadata(self) -> None:
        """`{-# dialect_resources: { builtin: { name: "0x..." } } #-}`."""
        cursor = self.cursor

        def entry(path: tuple[str, ...] = ()) -> None:
            place, key = cursor.place(), cursor.word("a key")
            cursor.expect(":")
            if cursor.token == "{":
                cursor.bracketed("{", lambda: entry((*path, key)))
            elif path == ("dialect_resources", "builtin"):
                with cursor.blaming(cursor.start):
                    blob = literals.unhex(cursor.raw_string())[4:]  # Its alignment comes first.
                self.module.resources.define(key, cursor.chunk, blob, place)
            else:
                cursor.attribute()

        cursor.expect("{-#")
        if cursor.token != "#-}":
            cursor.separated(entry)
        cursor.expect("#-}")

    def item(self, scope: ModuleId) -> None:
        cursor = self.cursor
        place, is_generic = cursor.place(), cursor.token == '"'
        name = cursor.word("a function, a module or an alias")
        if name not in (
            "module",
            "builtin.module",
            *_FUNCTIONS,
            *_GLOBALS,
            *_SCRIPTS,
            _INITIALIZER,
        ):
            raise place.error(f"expected a function, a module or an alias, found {name[:80]!r}")
        if is_generic:
            self._generic(name, scope, place)
        elif name in _FUNCTIONS:
            function = self._function(scope, place)
            self.module.functions.define(function.name, scope, function, place)
        elif name == _NAMED_SCRIPT:
            self.module.scripts.append(self._function(scope, place, may_be_declared=True))
        elif name in (*_SCRIPTS, _INITIALIZER):
            if cursor.accept("failures") and cursor.token == "(":
                cursor.skip_brackets()
            self._attributes()
            self._add_unchecked(name, "", self._skip_body(), scope, place)
            self._optional_dictionary()
        elif name in _GLOBALS:
            self._global(scope, place)
        else:
            if cursor.token.startswith("@"):
                cursor.symbol()
            self._attributes()
            self._items()
        cursor.location()

    def _items(self) -> None:
        cursor = self.cursor
        scope = (cursor.chunk, cursor.start)
        cursor.expect("{")
        if cursor.token.startswith("^"):
            cursor.advance()
            cursor.expect(":")
        with cursor.nested():
            while not cursor.accept("}"):
                self.item(scope)

    def _attributes(self) -> dict[str, Any]:
        return self.cursor.dictionary() if self.cursor.accept("attributes") else {}

    def _optional_dictionary(self) -> dict[str, Any]:
        return self.cursor.dictionary() if self.cursor.token == "{" else {}

    def _skip_body(self) -> int | None:
        start = self.cursor.start
        if self.cursor.token != "{":
            return None
        self.cursor.skip_brackets()
        return start

    def _add_unchecked(
        self, kind: str, name: str, body: int | None, scope: ModuleId, place: Place
    ) -> None:
        """An initializer or a script, whose arguments are all inside its body."""
        head = Function(name, False, (), FunctionType((), ()), (), (), body, scope, place)
        (self.module.initializers if kind == _INITIALIZER else self.module.scripts).append(head)

    def _function(self, scope: ModuleId, place: Place, may_be_declared: bool = False) -> Function:
        cursor = self.cursor
        arguments: list[tuple[Value, int]] = []

        def argument() -> tuple[Type, dict[str, Any]]:
            start, name = cursor.start, cursor.advance() if cursor.token[:1] == "%" else ""
            if name:
                cursor.expect(":")
            declared, attributes = cursor.type(), self._optional_dictionary()
            cursor.location()
            if name:
                arguments.append((Value(name, declared), start))
            return declared, attributes

        is_public = cursor.token not in ("private", "nested")
        cursor.accept("public", "private", "nested")
        name, inputs, results = cursor.symbol(), cursor.bracketed("(", argument), []
        if cursor.accept("->"):
            if cursor.token == "(":
                results = cursor.bracketed(
                    "(", lambda: (cursor.type(), self._optional_dictionary())
                )
            else:
                results = [(cursor.type(), {})]
        is_public &= self._attributes().get("sym_visibility", "public") == "public"
        signature = FunctionType(tuple(t for t, _ in inputs), tuple(t for t, _ in results))
        attributes = tuple(a for _, a in inputs), tuple(a for _, a in results)
        body = self._skip_body()
        if body is None and is_public and not may_be_declared:
            raise cursor.expected("'{' and the function's body")
        return Function(
            name, is_public, tuple(arguments), signature, *attributes, body, scope, place
        )

    def _global(self, scope: ModuleId, place: Place) -> None:
        """`@name = value : type` in util, `@name(value) : type` in ml_program.

        memref has `@name : type = value`, and its value takes the type from there.
        """
        cursor = self.cursor
        while cursor.token in ("public", "private", "mutable", "constant", '"'):
            cursor.word("a visibility")
        name, value, declared = cursor.symbol(), None, None
        if cursor.accept("("):
            value = cursor.attribute()
            cursor.expect(")")
        while cursor.token in ("<", "{"):
            cursor.skip_brackets()
        if cursor.accept(":"):
            declared = cursor.type()
        if cursor.accept("=") and not cursor.accept("uninitialized"):
            value = (
                cursor.elements(declared) if declared and declared.is_memref else cursor.attribute()
            )
        if cursor.accept("alignment"):
            cursor.expect("=")
            cursor.integer()
        self._optional_dictionary()
        self.module.globals.define(name, scope, value, place)

    def _generic(self, kind: str, scope: ModuleId, place: Place) -> None:
        cursor = self.cursor
        cursor.expect("(")
        cursor.expect(")")
        attributes, body = {}, None
        if cursor.accept("<"):
            attributes = cursor.dictionary()
            cursor.expect(">")
        if cursor.accept("("):
            if kind in (*_FUNCTIONS, *_SCRIPTS, _INITIALIZER):
                body = self._skip_body()
            else:
                self._items()
            cursor.expect(")")
        attributes |= self._optional_dictionary()
        cursor.expect(":")
        cursor.function_type()
        if kind.endswith("module"):
            return
        name = attributes.get("sym_name")
        if kind in (*_SCRIPTS, _INITIALIZER):
            self._add_unchecked(kind, str(name or ""), body, scope, place)
            return
        signature = attributes.get("function_type", attributes.get("type"))
        if not isinstance(name, str):
            raise place.error(f"expected {kind} to have a sym_name")
        if kind in _GLOBALS:
            value = attributes.get("initial_value", attributes.get("value"))
            self.module.globals.define(name, scope, value, place)
            return
        if not isinstance(signature, FunctionType):
            raise place.error(f"expected {kind} to have a function_type")
        is_public = attributes.get("sym_visibility", "public") == "public"
        named = attributes.get("arg_attrs"), attributes.get("res_attrs")
        function = Function(name, is_public, (), signature, *named, body, scope, place)
        self.module.functions.define(name, scope, function, place)
