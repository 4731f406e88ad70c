"""The parser of function bodies. Afterwards every value is defined, and used with its type.

An op's custom syntax is a format: words, separated by spaces, that are literal except for these.

| Word            | Reads                                                                  |
|-----------------|------------------------------------------------------------------------|
| `%`, `%*`       | an operand; any number of them, separated by commas                    |
| `T0`, `T*`      | the type of that operand; the types of the last `%*`                   |
| `R`, `R*`       | a result's type; the types of all results                              |
| `R0`            | nothing: the result has the type of that operand                       |
| `SAME`          | one type for every operand and for the result                          |
| `LIKE`, `BOOL`  | nothing: the results have the types of the last `%*`; become i1        |
| `F`             | a function type, for all operands and results                          |
| `$name`, `&name`| an attribute; a bare word                                              |
| `@name`, `"`    | a symbol or a string; a string that is kept as "name"                  |
| `[name]`        | a list of integers and operands                                        |
| `{}`            | flags and an attribute dictionary, if there are any                    |
| `REGION`        | a region, with its arguments before or inside it                       |
| `?(` ... `)?`   | a part that is present if its first word is                            |

The few other capitalised words are in `_OperationParser.directive`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from iree_spv.dtypes import DType
from iree_spv.frontend.mlir.attributes import AttributeParser
from iree_spv.frontend.mlir.syntax import (
    BUFFER_VIEW,
    DYNAMIC,
    FENCE,
    Operation,
    Region,
    Type,
    Value,
)
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant

TERMINATORS = (
    "func.return",
    "util.return",
    *(f"{x}.yield" for x in ("linalg", "tensor", "scf", "iree_linalg_ext", "transform")),
)
_TERMINATOR_FORMAT = "{} %* ?( : T* )?"
_ROUNDING = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")


class BodyParser:
    """Parses one function. `spellings` gives the current name of an op that has had others."""

    def __init__(
        self, cursor: AttributeParser, formats: Mapping[str, str], spellings: Mapping[str, str]
    ) -> None:
        self.cursor = cursor
        self.formats = {**formats, **dict.fromkeys(TERMINATORS, _TERMINATOR_FORMAT)}
        self.spellings = spellings
        self.values: dict[str, tuple[Value, ...]] = {}

    def region(self, arguments: Sequence[tuple[Value, int]] = ()) -> Region:
        """`{ ^label(arguments): operations }`; the arguments may have come before it."""
        cursor, outer = self.cursor, len(self.values)
        cursor.expect("{")
        if cursor.token.startswith("^"):
            cursor.advance()
            if cursor.token == "(" and not arguments:
                arguments = cursor.bracketed("(", self.argument)
            cursor.expect(":")
        for value, offset in arguments:
            self._define(value.name, (value,), offset)
        first, operations = cursor.start, list[Operation]()
        with cursor.nested():
            while cursor.token != "}" and not (operations and operations[-1].name in TERMINATORS):
                operations.append(self._operation())
        last = operations.pop() if operations and operations[-1].name in TERMINATORS else None
        end = last.place if last else cursor.place()
        if cursor.token.startswith("^"):
            raise cursor.error("branches are not supported; expected a region of one block")
        span = (first, cursor.start)
        cursor.expect("}")
        while len(self.values) > outer:
            self.values.popitem()
        values = tuple(value for value, _ in arguments)
        return Region(values, tuple(operations), last.operands if last else (), end, span)

    def argument(self) -> tuple[Value, int]:
        start, name = self.cursor.start, self._new_name()
        self.cursor.expect(":")
        value = Value(name, self.cursor.type())
        self.cursor.location()
        return value, start

    def use(self) -> Value:
        cursor = self.cursor
        if not cursor.token.startswith("%"):
            raise cursor.expected("a value, such as %0")
        name, _, number = cursor.token.partition("#")
        group = self.values.get(name, ())
        if int(number or 0) >= len(group):
            raise cursor.error(f"{cursor.token} is not defined; expected a value defined above")
        cursor.advance()
        return group[int(number or 0)]

    def op_name(self) -> str:
        start, written = self.cursor.start, self.cursor.word("an operation")
        name = self.spellings.get(written, written)
        if name not in self.formats:
            import difflib  # Only a faulty file waits for it.

            # Without its long prefix, sort is not like scan.
            cutoff = 0.95 if written.startswith("iree_linalg_ext.") else 0.85
            close = difflib.get_close_matches(written[:80], self.formats, 1, cutoff)
            remedy = f"did you mean {close[0]}?" if close else _remedy(written)
            raise self.cursor.error(f"the op {written[:80]!r} is not supported; {remedy}", start)
        return name

    def _operation(self) -> Operation:
        cursor, start = self.cursor, self.cursor.start
        groups = cursor.separated(self._result_group) if cursor.token.startswith("%") else []
        if groups:
            cursor.expect("=")
        place, is_generic = cursor.place(), cursor.token == '"'
        first, name = cursor.start, self.op_name()
        spelling = cursor.data[first : cursor.previous_end].strip(b'"').decode(errors="replace")
        parts = _OperationParser(self)
        if is_generic:
            parts.generic()
        else:
            parts.custom(self.formats[name])
        span = (start, first, cursor.previous_end)
        label = cursor.location() or (groups[0][0] if groups else "")
        named, written = sum(count for _, count in groups), parts.written(name)
        if groups and named != (count := 0 if written else len(parts.results)):
            raise place.error(f"{name} has {count} results, but {named} are named")
        if written:
            parts.results = [Type(value.type.element, value.type.shape) for value in written]
        names = [f"{x}#{k}" if count > 1 else x for x, count in groups for k in range(count)]
        results = tuple(map(Value, names or [label] * len(parts.results), parts.results))
        for group, count in groups:
            first = len(results) - named
            self._define(group, results[first : first + count], start)
            named -= count
        operands, regions = tuple(parts.operands), tuple(parts.regions)
        return Operation(
            name,
            operands,
            results,
            parts.attributes,
            regions,
            place,
            label,
            spelling,
            written,
            span,
        )

    def _result_group(self) -> tuple[str, int]:
        name = self._new_name()
        count = self.cursor.integer() if self.cursor.accept(":") else 1
        if count < 1:
            raise self.cursor.error("expected a positive number of results")
        return name, count

    def _new_name(self) -> str:
        if not self.cursor.token.startswith("%") or "#" in self.cursor.token:
            raise self.cursor.expected("a name, such as %0")
        return self.cursor.advance()

    def _define(self, name: str, values: tuple[Value, ...], offset: int) -> None:
        if name in self.values:
            raise self.cursor.error(f"{name} is defined twice; expected another name", offset)
        with self.cursor.blaming(offset):
            for value in values:
                if not value.type.element.startswith((BUFFER_VIEW, FENCE, "!transform.")):
                    _ = value.type.dtype
        self.values[name] = values


class _OperationParser:
    """Collects the parts of one operation."""

    def __init__(self, body: BodyParser) -> None:
        self.body, self.cursor = body, body.cursor
        self.operands: list[Value] = []
        self.listed: list[Value] = []
        self.results: list[Type] = []
        self.attributes: dict[str, Any] = {}
        self.regions: list[Region] = []

    def generic(self) -> None:
        cursor = self.cursor
        self.operands = cursor.bracketed("(", self.body.use)
        if cursor.accept("<"):
            self.attributes |= cursor.dictionary()
            cursor.expect(">")
        if cursor.token == "(":
            self.regions = cursor.bracketed("(", self.body.region)
        self.custom("{} : F")

    def written(self, name: str) -> tuple[Value, ...]:
        """The outs of a structured op on memrefs, which are its last memref operands."""
        memrefs = [value for value in self.operands if value.type.is_memref]
        is_structured = name.startswith(("linalg.", "iree_linalg_ext.")) and name not in TERMINATORS
        if not (is_structured and memrefs and all(result.is_memref for result in self.results)):
            return ()
        segments = self.attributes.get("operandSegmentSizes")
        if self.results:
            count = len(self.results)
        elif name == "linalg.generic" and isinstance(segments, tuple) and segments:
            count = segments[-1] if type(segments[-1]) is int else 1
        elif name == "linalg.reduce":
            count = len(self.operands) // 2
        else:
            count = 2 if name.endswith((".scan", ".arg_compare")) else 1
        return tuple(memrefs[-count:])

    def custom(self, form: str) -> None:
        words = iter(form.split())
        for word in words:
            if word == "?(":
                word = next(words)
                if self.cursor.token != word:
                    _skip_group(words)
                    continue
            if word != ")?":
                self.directive(word)

    def directive(self, word: str) -> None:
        cursor = self.cursor
        match word:
            case "%":
                self.operands.append(self.body.use())
            case "%*":
                self.listed = cursor.separated(self.body.use) if cursor.token[:1] == "%" else []
                self.operands += self.listed
            case "T0" | "T1":
                self._check(self.operands[int(word[1]) :][:1], lambda: [cursor.type()])
            case "T*":
                self._check(self.listed, lambda: cursor.separated(cursor.type))
            case "R":
                self.results.append(cursor.type())
            case "R*":
                self._all_results()
            case "R0" | "R1":
                self.results = [self.operands[int(word[1])].type]
            case "RETYPE":  # A result's type that replaces the one known so far.
                self.results = [cursor.type()]
            case "SAME":
                self._check(self.operands, self._one_type)
            case "LIKE":
                self.results = [value.type for value in self.listed]
            case "BOOL":
                self.results = [replace(result, element="i1") for result in self.results]
            case "F":
                self._check(self.operands, self._function_type)
            case "{}":
                self._attributes()
            case "REGION":
                before = cursor.bracketed("(", self.body.argument) if cursor.token == "(" else []
                self.regions.append(self.body.region(before))
            case "OPEN_REGION":  # A region, unless a payload stood for it.
                if "payload" not in self.attributes:
                    self.directive("REGION")
            case "DIM":
                self.attributes["dim"] = cursor.integer()
            case "SECOND":  # An operand that the generic form has second.
                self.operands.insert(1, self.body.use())
            case "INDEX":  # The result is an index.
                self.results = [Type("index")]
            case "ELEMENT":  # The result is an element of the first operand.
                self.results = [Type(self.operands[0].type.element)]
            case "AS_TENSOR":  # The result is the first operand's contents.
                self.results = [Type(self.operands[0].type.element, self.operands[0].type.shape)]
            case "PROPERTIES":  # `<name = value, flag>`, if there are any.
                self.attributes |= cursor.dictionary("<") if cursor.token == "<" else {}
            case "MATCHERS":  # `@matcher -> @action`, any number of times.
                pairs = cursor.separated(self._matcher_and_action)
                self.attributes |= zip(
                    ("matchers", "actions"), zip(*pairs, strict=True), strict=True
                )
            case "AGAIN":  # One more result, of the type of the last.
                self.results.append(self.results[-1])
            case "TYPE":  # A type that says nothing new.
                cursor.type()
            case "SKIP":  # Something in brackets that says nothing about values.
                if cursor.token in ("<", "[", "{", "("):
                    cursor.skip_brackets()
            case "SELECT":  # The condition's type may stand before the result's.
                self.results = cursor.separated(cursor.type)[-1:]
            case "CONSTANT":
                self._constant()
            case "PAYLOAD":  # The one op that stands for a region, without its operands.
                self.attributes["payload"] = self.body.op_name()
                self._attributes()
            case "ASSUMED":  # Operands, each with its known range.
                self.listed = cursor.separated(self._assumed)
                self.operands += self.listed
            case _:
                self._named_or_literal(word)

    def _named_or_literal(self, word: str) -> None:
        cursor = self.cursor
        if word[0] == "$":
            self.attributes[word[1:]] = cursor.attribute()
        elif word[0] == "&":
            self.attributes[word[1:]] = cursor.word(f"a {word[1:]}")
        elif word[0] == "@":  # Unlike `$`, this leaves a following colon alone.
            is_symbol = cursor.token.startswith("@")
            self.attributes[word[1:]] = cursor.symbol() if is_symbol else cursor.string()
        elif word == '"':
            self.attributes["name"] = cursor.string()
        elif word[0] == "[" and len(word) > 1:
            self.attributes[word[1:-1]] = tuple(cursor.bracketed("[", self._size))
        else:
            cursor.expect(word)

    def _size(self) -> int:
        if not self.cursor.token.startswith("%"):
            return self.cursor.integer()
        self.operands.append(self.body.use())
        return DYNAMIC

    def _matcher_and_action(self) -> tuple[str, str]:
        matcher = self.cursor.symbol()
        self.cursor.expect("->")
        return matcher, self.cursor.symbol()

    def _assumed(self) -> Value:
        value = self.body.use()
        self.directive("SKIP")
        return value

    def _one_type(self) -> Sequence[Type]:
        self.results = [self.cursor.type()]
        return self.results * len(self.operands)

    def _function_type(self) -> Sequence[Type]:
        signature = self.cursor.function_type()
        self.results = list(signature.results)
        return signature.inputs

    def _all_results(self) -> None:
        cursor, start = self.cursor, self.cursor.start
        found = list(cursor.types() if cursor.token == "(" else cursor.separated(cursor.type))
        if self.results and found != self.results:
            expected = ", ".join(map(str, self.results))
            raise cursor.error(f"expected the results to have the types of outs: {expected}", start)
        self.results = found

    def _check(self, values: Sequence[Value], read: Callable[[], Sequence[Type]]) -> None:
        start, types = self.cursor.start, read()
        if len(types) != len(values):
            raise self.cursor.error(f"expected {len(values)} types, found {len(types)}", start)
        for value, declared in zip(values, types, strict=True):
            if value.type != declared:
                message = f"{value.name!r} has type {value.type}, but is used as {declared}"
                raise self.cursor.error(message, start)

    def _attributes(self) -> None:
        cursor = self.cursor
        while cursor.token in ("fastmath", "overflow", "exact", "nneg", *_ROUNDING):
            if (flag := cursor.advance()) in _ROUNDING:
                self.attributes["roundingmode"] = _ROUNDING.index(flag)
            elif cursor.token == "<":
                cursor.skip_brackets()
        if cursor.token == "{" or isinstance(cursor.aliases.find(cursor.token, cursor.chunk), dict):
            self.attributes |= cursor.attribute()

    def _constant(self) -> None:
        start, value = self.cursor.start, self.cursor.attribute()
        if type(value) is int:
            value = expr.const(value, DType.i64)
        match value:
            case Expr():
                self.results = [Type(value.dtype.value)]
            case Constant():
                self.results = [Type(value.dtype.value, value.shape)]
            case _ if isinstance(declared := getattr(value, "type", None), Type):
                self.results = [declared]
            case _:
                expected = "a number, dense<...> or dense_resource<...> of a supported type"
                raise self.cursor.error(f"expected {expected}", start)
        self.attributes["value"] = value


def _skip_group(words: Iterator[str]) -> None:
    while next(words) != ")?":
        pass


def _remedy(name: str) -> str:
    dialect = name.partition(".")[0]
    if dialect in ("torch", "tosa", "stablehlo", "mhlo", "onnx", "tf"):
        return f"lower the {dialect} dialect to linalg on tensors first"
    if dialect == "iree_linalg_ext":
        return "if the model came from ONNX or PyTorch, compile it from there"
    return "expected an op that docs/mlir.md lists"
