"""JSON files: checking those that a user gave against their schemas, and printing ours."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any


def first_fault(data: Any, schema: Path, definition: str = "") -> str | None:
    """What is wrong with `data`, after the path of the field; None if it fits.

    With `definition`, it is checked against that member of the schema's `$defs`.
    """
    validator = _validator(schema, definition)
    if rule := validator.schema.get("properties", {}).get("format_version"):
        newest = max(rule.get("enum") or [rule["const"]])
        if not isinstance(data, dict):
            return f'it must be an object, as in {{"format_version": {newest}, ...}}'
        if type(version := data.get("format_version")) is int and version > newest:
            # Its other fields may well be unknown here.
            return f"its format_version is {version}, newer than {newest}: upgrade iree_spv"
    faults = validator.iter_errors(data)
    # A misspelt field is both unknown and missing, and the former says more.
    fault = min(faults, key=lambda it: it.validator != "additionalProperties", default=None)
    if fault is None:
        return None
    field, message = fault.json_path.removeprefix("$").removeprefix("."), _shortened(fault.message)
    if fault.validator == "additionalProperties" and "properties" in fault.schema:
        known = fault.schema["properties"]
        unknown = next(name for name in fault.instance if name not in known)
        message = f"unknown field {unknown[:80]!r}; there are {', '.join(known)}"
    elif fault.validator == "oneOf" and all(
        x.keys() == {"required"} for x in fault.validator_value
    ):
        names = [json.dumps(name) for x in fault.validator_value for name in x["required"]]
        message = f"it must have either {' or '.join(names)}"
    return f"{field[:200]}: {message}" if field else message


def format_json(value: Any, brief: Container[str], indent: str = "", name: str = "") -> str:
    """A line for each field. The objects under a name in `brief` take one line each."""
    inner = indent + "  "
    if isinstance(value, dict) and value and name not in brief:
        lines = [f"{json.dumps(k)}: {format_json(it, brief, inner, k)}" for k, it in value.items()]
    elif isinstance(value, list) and any(isinstance(it, dict) for it in value):
        lines = [format_json(it, brief, inner, name) for it in value]
    else:
        return json.dumps(value)
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"


def _shortened(message: str) -> str:
    """It begins with the value and ends with what was expected, and either may be long."""
    return message if len(message) <= 300 else f"{message[:100]} ... {message[-200:]}"


@functools.cache
def _validator(schema: Path, definition: str) -> Any:
    import jsonschema  # Slow to import, and most compilations read no file of a user's.

    standard = jsonschema.Draft202012Validator
    # Stricter than the standard, which takes 1.0 for an integer and NaN for a number.
    types = standard.TYPE_CHECKER.redefine_many(
        {
            "integer": lambda _, it: type(it) is int,
            "number": lambda _, it: type(it) in (int, float) and abs(it) <= sys.float_info.max,
        }
    )
    whole = json.loads(schema.read_bytes())
    part = {"$defs": whole["$defs"], "$ref": f"#/$defs/{definition}"} if definition else whole
    return jsonschema.validators.extend(standard, type_checker=types)(part)
