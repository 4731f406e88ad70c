"""Chooses the entry point and parses what it calls. Inlining all of that is then within limits."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from iree_spv.errors import CompileWarning, SourceError
from iree_spv.frontend.mlir.attributes import AttributeParser
from iree_spv.frontend.mlir.cursor import MAX_NESTING, Place
from iree_spv.frontend.mlir.module import Function, Module, parse_module
from iree_spv.frontend.mlir.ops import FORMATS, OPS, SPELLINGS
from iree_spv.frontend.mlir.ops.control import CALLS
from iree_spv.frontend.mlir.parser import BodyParser
from iree_spv.frontend.mlir.script import follow_scripts
from iree_spv.frontend.mlir.syntax import AffineMap, FunctionType, Operation, Region, Value

MAX_OPERATIONS = 200_000  # After inlining.


@dataclass(frozen=True)
class EntryPoint:
    """An entry point, its module's initializers, and the bodies of all that these reach."""

    module: Module
    entry: Function
    bodies: dict[Function, Region] = field(default_factory=dict)

    @property
    def initializers(self) -> list[Function]:
        return [x for x in self.module.initializers if x.scope == self.entry.scope]

    def callee(self, call: Operation, caller: Function) -> Function:
        name = call.attributes.get("callee")
        found = self.module.functions.find(name, caller.scope) if isinstance(name, str) else None
        if found is None:
            raise call.place.error("expected a call of a function that the file defines")
        return found

    def deciding(self, function: Function, results: Collection[int] = ()) -> set[int]:
        """The arguments whose contents decide a shape, or decide one of these results."""
        body = self.bodies[function]
        needed: set[Value] = {body.yielded[number] for number in results}
        for op in reversed(list(body.walk())):
            wanted = [number for number, result in enumerate(op.results) if result in needed]
            if op.name in CALLS:
                needed.update(
                    op.operands[k] for k in self.deciding(self.callee(op, function), wanted)
                )
            elif wanted and (OPS[op.name].folds or op.name == "scf.if"):
                needed.update(op.operands, *[region.yielded for region in op.regions])
            elif op.name == "tensor.reshape":
                needed.update(op.operands[1:])
            elif OPS[op.name].sized:
                needed.update(value for value in op.operands if str(value.type) == "index")
        return {number for number, value in enumerate(body.arguments) if value in needed}


def parse_program(data: bytes, name: str, function: str | None) -> EntryPoint:
    """The program to compile, as its transform script leaves it."""
    cursor = AttributeParser(data, name)
    module = parse_module(cursor)
    program = EntryPoint(module, _choose(module, name, function))
    _load(cursor, program, [program.entry, *program.initializers])
    follow_scripts(cursor, module, program.bodies, program.entry.scope[0])
    return program


def parse_for_editing(data: bytes, name: str, function: str | None) -> EntryPoint | None:
    """Every function, or the named one with its callees; None if a graph can stand for the file.

    It cannot for memrefs, for shapes that a call decides, or for several functions and no entry.
    """
    cursor = AttributeParser(data, name)
    module = parse_module(cursor)
    wrapped = module.functions.by_name
    every = [f for f in module.functions.all() if f.body and f"{f.name}$async" not in wrapped]
    try:
        program = EntryPoint(module, _choose(module, name, function))
    except SourceError:
        if function is not None or not every:
            raise
        program = EntryPoint(module, every[0])
    else:
        _load(cursor, program, [program.entry])
        if not _is_open(program):
            return None
    _load(cursor, program, every if function is None else [])
    if module.scripts:
        message = "the transform script was not run; it stays in the text"
        warnings.warn(
            f"{module.scripts[0].place.location}: {message}", CompileWarning, stacklevel=2
        )
    return program


def _is_open(program: EntryPoint) -> bool:
    body = program.bodies[program.entry]
    imports = [op for op in body.operations if op.name == "hal.tensor.import"]
    types = [x.type for x in (*body.arguments, *(x for op in imports for x in op.results))]
    has_sizes = bool(program.deciding(program.entry))
    return has_sizes or any(own.is_memref or None in (own.shape or ()) for own in types)


def _load(cursor: AttributeParser, program: EntryPoint, starts: Sequence[Function]) -> None:
    measured: dict[Function, tuple[int, int]] = {}

    def load(current: Function, callers: tuple[Function, ...], place: Place) -> tuple[int, int]:
        """Parse a function and those it calls; return its size and depth after inlining."""
        if current in callers:
            raise place.error(f"{current.name!r} calls itself; recursion is not supported")
        size, depth = measured.get(current, (0, 1))
        if len(callers) + depth > MAX_NESTING:
            raise place.error(f"calls nest deeper than the limit of {MAX_NESTING}")
        if current in measured:
            return size, depth
        body = program.bodies[current] = _parse_body(cursor, current, place)
        for op in list(body.walk()):
            size += _weight(op)
            if op.name in CALLS:
                callee = program.callee(op, current)
                if _types(op.operands, op.results) != callee.signature:
                    raise op.place.error(f"expected the types that {callee.name!r} declares")
                inlined, below = load(callee, (*callers, current), op.place)
                size, depth = size + inlined, max(depth, below + 1)
            if size > MAX_OPERATIONS:
                limit = f"the limit of {MAX_OPERATIONS} operations"
                raise op.place.error(f"with its calls inlined, the program exceeds {limit}")
        measured[current] = size, depth
        return size, depth

    for start in starts:
        load(start, (), start.place)


def _weight(op: Operation) -> int:
    """An op with very many operands, or with long maps, is as much work as many ops."""
    listed = op.attributes.get("indexing_maps")
    maps = listed if isinstance(listed, tuple) else (op.attributes.get("map"),)
    terms = sum(len(result) for m in maps if isinstance(m, AffineMap) for result in m.results)
    return 1 + (len(op.operands) + terms) // 32


def _choose(module: Module, file: str, wanted: str | None) -> Function:
    every = module.functions.all()
    if not every:
        raise SourceError(f"{file}:1:1: expected a function, found none")
    # IREE wraps `f$async` in an `f` that only waits for it.
    names = {function.name.removesuffix("$async") for function in every if function.is_public}
    if wanted is not None:
        name = wanted if wanted in module.functions.by_name else wanted.removeprefix("@")
    elif len(names or every) == 1:
        name = names.pop() if names else every[0].name
    else:
        name = "main"
    found = module.functions.by_name.get(f"{name}$async") or module.functions.by_name.get(name)
    if not found:
        choices = ", ".join(repr(function.name[:80]) for function in every[:20])
        problem = "has several functions" if wanted is None else f"has no function {wanted!r}"
        raise SourceError(f"{file} {problem}; choose one of {choices} with --function or function=")
    first, *others = found.values()
    if others:
        raise others[0].place.error(
            f"{name!r} is also defined at {first.place.location}; rename the one to compile"
        )
    return first


def _parse_body(cursor: AttributeParser, function: Function, place: Place) -> Region:
    if function.body is None:
        raise place.error(f"{function.name!r} is only declared; expected it to have a body")
    cursor.chunk = function.scope[0]
    cursor.seek(function.body)
    body = BodyParser(cursor, FORMATS, SPELLINGS).region(function.arguments)
    found, declared = _types(body.arguments, body.yielded), function.signature
    if found.inputs != declared.inputs:
        raise function.place.error("expected a named argument for each type of the signature")
    if found.results != declared.results:
        lists = [", ".join(map(str, signature.results)) for signature in (declared, found)]
        raise body.end.error(f"expected a return of ({lists[0]}), found ({lists[1]})")
    return body


def _types(inputs: tuple[Value, ...], results: tuple[Value, ...]) -> FunctionType:
    return FunctionType(tuple(v.type for v in inputs), tuple(v.type for v in results))
