"""Follows a transform script that matches ops and annotates them for Winograd.

A script is run whole or not at all. One that does anything else gets a warning with the reason.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from iree_spv.errors import CompileWarning, SourceError
from iree_spv.frontend.mlir.attributes import AttributeParser
from iree_spv.frontend.mlir.cursor import MAX_NESTING
from iree_spv.frontend.mlir.module import Function, Module
from iree_spv.frontend.mlir.ops import FORMATS, SPELLINGS
from iree_spv.frontend.mlir.parser import BodyParser
from iree_spv.frontend.mlir.site import as_integers, require
from iree_spv.frontend.mlir.syntax import Operation, Region, Type, Value
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant
from iree_spv.ir.named import ROWS

Handle: TypeAlias = list[Any]  # Operations, values or attributes, as the handle's type says.

_ANNOTATION = "__winograd_conv"
_ENTRY = "__transform_main"
_OUTSIDE_THE_INTERFACE = ("index", "init_tensor", "pack", "softmax", "unpack")
_MAX_STEPS = 1_000_000
_DAG = "transform.iree.match.cast_compatible_dag_from_root"
_FORMATS = {
    "transform.structured.match": (
        "?( ops { $ops } )? ?( interface { &interface } )? ?( attributes $op_attrs )? "
        "?( filter_result_type = $filter_result_type )? "
        "?( filter_operand_types = $filter_operand_types )? in % {} : F"
    ),
    "transform.annotate": '% " ?( = % )? {} : TYPE ?( , TYPE )?',
    "transform.param.constant": "$value {} -> R",
    "transform.cast": "% {} : T0 to R",
    "transform.merge_handles": "?( deduplicate )? %* {} : SAME",
    "transform.split_handle": "% {} : F",
    "transform.foreach": "% : T0 REGION {}",
    "transform.include": "@target failures SKIP ( %* ) {} : F",
    "transform.collect_matching": "@matcher in % {} : F",
    "transform.foreach_match": "?( restrict_root )? in % MATCHERS {} : F",
    "transform.match.operation_name": "% $op_names {} : T0",
    "transform.get_operand": "% [raw_position_list] {} : F",
    "transform.get_result": "% [raw_position_list] {} : F",
    "transform.iree.match.cast_compatible_type": "% = $target_type {} : T0",
    _DAG: "% REGION {} : F",
}


class _NoMatch(SourceError):
    """A matcher turns the op down. Anywhere but in a matcher, this ends the script."""


def follow_scripts(
    cursor: AttributeParser, module: Module, bodies: Mapping[Function, Region], chunk: int
) -> None:
    """Add the annotations to the ops of `bodies`. A chunk with functions keeps its scripts."""
    taken = {function.scope[0] for function in module.functions.all()} - {chunk}
    scripts = [script for script in module.scripts if script.scope[0] not in taken]
    entries = [script for script in scripts if script.name in (_ENTRY, "")]
    for script in entries or scripts[:1]:
        try:
            require(entries, f"it has no sequence named @{_ENTRY}")
            interpreter = _Interpreter(cursor, scripts)
            interpreter.call(script, [[_payload(bodies)]])
            require(
                any(map(_is_linalg_op, interpreter.marks)),
                f"it annotates no op of linalg in the program with {_ANNOTATION}",
            )
        except SourceError as error:
            reason = str(error).partition("\n")[0]
            warnings.warn(
                f"{script.place.location}: the transform script was not run: {reason}. Only "
                f"matching ops and annotating them {_ANNOTATION} is followed; see CodegenStrategy",
                CompileWarning,
                stacklevel=2,
            )
        else:
            for op, value in interpreter.marks.items():
                op.attributes[_ANNOTATION] = value


class _Interpreter:
    def __init__(self, cursor: AttributeParser, scripts: Sequence[Function]) -> None:
        self.cursor = cursor
        self.scripts = {script.name: script for script in scripts}
        self.bodies: dict[Function, Region] = {}
        self.marks: dict[Operation, Any] = {}
        self.depth = self.steps = 0

    def call(self, script: Function, arguments: Sequence[Handle]) -> list[Handle]:
        if script.body is None:
            raise SourceError(f"@{script.name[:80]} has no body")
        if script not in self.bodies:
            self.cursor.chunk, self.cursor.depth = script.scope[0], 0
            self.cursor.seek(script.body)
            parser = BodyParser(self.cursor, FORMATS | _FORMATS, SPELLINGS)
            self.bodies[script] = parser.region(script.arguments)
        return self._run(self.bodies[script], arguments, {})

    def _named(self, name: object, arguments: Sequence[Handle]) -> list[Handle]:
        require(isinstance(name, str) and name in self.scripts, f"it has no sequence {name!r}")
        return self.call(self.scripts[str(name)], arguments)

    def _matched(self, matcher: object, op: Operation) -> list[Handle] | None:
        try:
            return self._named(matcher, [[op]])
        except _NoMatch:
            return None

    def _run(
        self, region: Region, arguments: Sequence[Handle], handles: dict[Value, Handle]
    ) -> list[Handle]:
        self.steps += 1 + len(region.operations)
        require(self.depth < MAX_NESTING and self.steps < _MAX_STEPS, "it does not end")
        require(len(region.arguments) == len(arguments), f"expected {len(arguments)} arguments")
        handles.update(zip(region.arguments, arguments, strict=True))
        self.depth += 1
        try:
            for op in region.operations:
                try:
                    made = self._apply(op, [handles[value] for value in op.operands], handles)
                    handles.update(zip(op.results, made, strict=True))
                except (LookupError, ValueError, TypeError, AttributeError):
                    raise op.place.error(f"{op.name} does not fit its operands") from None
        finally:
            self.depth -= 1
        return [handles[value] for value in region.yielded]

    def _apply(
        self, op: Operation, operands: list[Handle], handles: dict[Value, Handle]
    ) -> list[Handle]:
        given = op.attributes
        match op.name.removeprefix("transform."):
            case "structured.match" if _knows_interface(given.get("interface", 0)):
                return [[x for root in operands[0] for x in _walk(root) if _is_match(x, given)]]
            case "annotate" if given["name"] == _ANNOTATION:
                (value,) = operands[1] if operands[1:] else [True]
                self.marks.update(dict.fromkeys(operands[0], value))
                return []
            case "param.constant":
                return [[given["value"]]]
            case "cast":
                return operands
            case "merge_handles":
                return [list(dict.fromkeys(x for handle in operands for x in handle))]
            case "split_handle":
                return [[x] for x in operands[0]]
            case "foreach":
                for x in operands[0]:
                    self._run(op.regions[0], [[x]], handles)
                return []
            case "include":
                return self._named(given["target"], operands)
            case "collect_matching":
                found = [self._matched(given["matcher"], x) for x in _walk(*operands[0])]
                return [[x for f in found if f for x in f[k]] for k in range(len(op.results))]
            case "foreach_match":
                for x in _walk(*operands[0]):
                    for matcher, action in zip(given["matchers"], given["actions"], strict=True):
                        if (yielded := self._matched(matcher, x)) is not None:
                            self._named(action, yielded)
                            break
                return operands
            case "get_operand" | "get_result" if not given.keys() & {"is_all", "is_inverted"}:
                (x,) = operands[0]
                values = x.operands if op.name.endswith("operand") else x.results
                positions = as_integers(given["raw_position_list"], "the positions")
                _expect(op, all(-len(values) <= k < len(values) for k in positions))
                return [[values[k] for k in positions]]
            case "match.operation_name":
                _expect(op, all(_is_match(x, {"ops": given["op_names"]}) for x in operands[0]))
                return []
            case "iree.match.cast_compatible_type":
                _expect(op, all(_can_cast(x.type, given["target_type"]) for x in operands[0]))
                return []
            case _ if op.name == _DAG and len(op.regions[0].operations) == 1:
                (x,), (pattern,) = operands[0], op.regions[0].operations
                require(not pattern.regions or pattern.name in ROWS, "it compares bodies of ops")
                _expect(op, _is_like(x, pattern))
                return [list(x.operands), list(x.results)]
        raise op.place.error(f"this use of {op.name} is not supported")


def _payload(bodies: Mapping[Function, Region]) -> Operation:
    """The module as an op, with the functions that the program reaches in the order of the file."""
    functions = tuple(
        Operation("func.func", (), (), {"sym_name": f.name}, (bodies[f],), f.place, "")
        for f in sorted(bodies, key=lambda function: function.body or 0)
    )
    place = functions[0].place
    return Operation("builtin.module", (), (), {}, (Region((), functions, (), place),), place, "")


def _walk(root: Operation) -> list[Operation]:
    return [*(op for region in root.regions for op in region.walk()), root]


def _expect(op: Operation, holds: bool) -> None:
    if not holds:
        raise _NoMatch(f"{op.name} at {op.place.location} fails")


def _knows_interface(interface: Any) -> bool:
    """The generic syntax has a number in place of the name."""
    return _equal(interface, "LinalgOp") or _equal(interface, 0)


def _is_linalg_op(op: Operation) -> bool:
    dialect, _, name = op.name.partition(".")
    return dialect == "linalg" and name not in _OUTSIDE_THE_INTERFACE


def _is_match(op: Operation, wanted: Mapping[str, Any]) -> bool:
    names = [SPELLINGS.get(name, name) for name in wanted.get("ops", [op.name])]
    operands, results = (tuple(v.type for v in values) for values in (op.operands, op.results))
    return (
        op.name in [name.replace("util.func", "func.func") for name in names]
        and ("interface" not in wanted or _is_linalg_op(op))
        and all(_equal(op.attributes.get(k), v) for k, v in wanted.get("op_attrs", {}).items())
        and ("filter_result_type" not in wanted or results == (wanted["filter_result_type"],))
        and wanted.get("filter_operand_types", operands) in (operands, tuple(set(operands)))
    )


def _is_like(op: Operation, pattern: Operation) -> bool:
    """Whether the op is the pattern's, on tensors that can be cast to the pattern's types."""
    own, wanted = ((*x.operands, *x.results) for x in (op, pattern))
    ignored = {"match.operation_name_only", "operandSegmentSizes", "linalg.memoized_indexing_maps"}
    keys = (op.attributes.keys() | pattern.attributes.keys()) - ignored
    return (
        (op.name, len(own)) == (pattern.name, len(wanted))
        and all(_can_cast(a.type, b.type) for a, b in zip(own, wanted, strict=True))
        and (
            "match.operation_name_only" in pattern.attributes
            or all(_equal(op.attributes.get(k), pattern.attributes.get(k)) for k in keys)
        )
    )


def _can_cast(own: Type, other: Type) -> bool:
    if own.shape is None or other.shape is None:
        return own == other
    return (own.element, len(own.shape)) == (other.element, len(other.shape)) and all(
        a == b or None in (a, b) for a, b in zip(own.shape, other.shape, strict=True)
    )


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, Constant) and isinstance(right, Constant):
        return np.array_equal(left.data, right.data)
    left, right = (x.value if isinstance(x, Expr) else x for x in (left, right))
    return bool(left == right)
