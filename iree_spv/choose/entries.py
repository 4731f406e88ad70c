"""Configuration files: what the tuner found, as JSON that people can read and edit.

What `read_file` returns is well formed. Whether a schedule is legal depends on its dispatch and on
the device, and is checked when it is used. entries.schema.json describes the format to editors.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.schedule.model import Schedule

FORMAT_VERSION = 1
DIRECT = "direct"  # The Winograd variant that is none.
VARIANTS = (2, 4, 6, DIRECT)
_MOST_BYTES = 2**26


@dataclass(frozen=True)
class Entry:
    """A schedule for the dispatches of one signature, or a convolution's Winograd variant."""

    signature: str
    target: str
    device: str = ""  # The name of the device that it was measured on.
    op: str = ""
    layers: tuple[str, ...] = ()
    loops: tuple[tuple[str, int], ...] = ()  # Names for `schedule`, by position, and extents.
    milliseconds: float | None = None
    speedup: float | None = None  # Over what ran before any tuning.
    error: float | None = None  # Of the Winograd variant.
    winograd: int | str | None = None
    schedule: Schedule | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.signature, self.target, self.device

    def schedule_for(self, dispatch: Dispatch) -> Schedule:
        """The schedule in the dispatch's own names for the loops."""
        extents = [loop.extent for loop in dispatch.loops]
        if self.schedule is None or [extent for _, extent in self.loops] != extents:
            raise ConfigError(f"it needs a schedule, and loops with the extents {extents}")
        names = {own: x.name for (own, _), x in zip(self.loops, dispatch.loops, strict=True)}
        axes = [replace(a, loops=tuple(names[x] for x in a.loops)) for a in self.schedule.axes]
        return replace(self.schedule, axes=tuple(axes))

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _FIELDS}
        fields["schedule"] = self.schedule and self.schedule.to_json()
        return {name: value for name, value in fields.items() if value not in (None, "", ())}

    @staticmethod
    def from_json(data: Any) -> Entry:
        """Undo `to_json`; a malformed field is a ConfigError that names it."""
        if not isinstance(data, dict) or not data.keys() >= {"signature", "target"}:
            raise ConfigError('an entry is an object with at least "signature" and "target"')
        for name, value in data.items():
            if name not in _FIELDS:
                raise ConfigError(f"unknown field {name[:80]!r}; there are {', '.join(_FIELDS)}")
            test, expected = _FIELDS[name]
            if not test(value):
                raise ConfigError(f"{name} must be {expected}, not {json.dumps(value)[:80]}")
        if ("schedule" in data) == ("winograd" in data):
            raise ConfigError('an entry has either "schedule" or "winograd"')
        loops = tuple(map(tuple, data.get("loops", ())))
        schedule = Schedule.from_json(data["schedule"]) if "schedule" in data else None
        names = [name for name, _ in loops]
        for number, axis in enumerate(schedule.axes if schedule else ()):
            if unknown := [name for name in axis.loops if name not in names]:
                raise ConfigError(
                    f"axes[{number}].loops: there is no loop {unknown[0][:80]!r}; "
                    f"the entry's loops are {names}"
                )
        layers = tuple(data.get("layers", ()))
        return replace(Entry(**data), layers=layers, loops=loops, schedule=schedule)


@dataclass(frozen=True)
class ConfigFile:
    name: str  # As messages call it.
    entries: tuple[Entry, ...]


def read_file(path: str | os.PathLike[str]) -> ConfigFile:
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            data = json.loads(file.read(_MOST_BYTES), object_pairs_hook=_without_repeats)
        return ConfigFile(name, _entries(data))
    except OSError as error:
        raise ConfigError(f"cannot read the configurations {name!r}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name!r} is no configuration file: not JSON: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"{name!r}: {error}") from None


def format_file(entries: Sequence[Entry]) -> str:
    """The text of a file: a line per field, and in a schedule a line per axis."""

    def spread(value: Any, indent: str, name: str = "") -> str:
        inner = indent + "  "
        if isinstance(value, dict) and name != "axes":
            lines = [f'{inner}"{key}": {spread(item, inner, key)}' for key, item in value.items()]
            return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
        if isinstance(value, list) and value and name in ("entries", "axes"):
            lines = [inner + spread(item, inner, name) for item in value]
            return "[\n" + ",\n".join(lines) + f"\n{indent}]"
        return json.dumps(value)

    listed = [entry.to_json() for entry in entries]
    return spread({"format_version": FORMAT_VERSION, "entries": listed}, "") + "\n"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON readers keep the last of a repeated field, which would hide a slip in an edit."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ConfigError(f"an object has the field {name[:80]!r} twice; keep one")
        fields[name] = value
    return fields


def _entries(data: Any) -> tuple[Entry, ...]:
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise ConfigError('a configuration file is an object with "format_version": 1')
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"its format_version is {version}, but this iree_spv reads up to {FORMAT_VERSION}; "
            "upgrade iree_spv, or tune again"
        )
    if unknown := sorted(data.keys() - {"$schema", "format_version", "entries"}):
        raise ConfigError(f"unknown field {unknown[0][:80]!r}; there are format_version, entries")
    if not isinstance(data.get("entries"), list):
        raise ConfigError("entries must be a list")
    entries = []
    for number, item in enumerate(data["entries"]):
        try:
            entries.append(Entry.from_json(item))
        except ConfigError as error:
            raise ConfigError(f"entries[{number}]: {error}") from None
    return tuple(entries)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e300


def _are_loops(value: Any) -> bool:
    def is_loop(it: Any) -> bool:
        is_pair = isinstance(it, list) and [type(part) for part in it] == [str, int]
        return is_pair and it[1] >= 0

    return isinstance(value, list) and all(map(is_loop, value)) and len(dict(value)) == len(value)


# Each field of an entry, in the order of writing: its test, and in words what passes it.
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "signature": (
        lambda it: _is_text(it) and re.fullmatch("[a-z0-9-]+", it) is not None,
        "a signature from a bundle's manifest or from spv-tune",
    ),
    "target": (lambda it: _is_text(it) and it != "", "the name of a target profile"),
    "device": (_is_text, "text"),
    "op": (_is_text, "text"),
    "layers": (lambda it: isinstance(it, list) and all(map(_is_text, it)), "a list of texts"),
    "loops": (_are_loops, 'a list of pairs such as ["oh", 56], each with its own name'),
    "winograd": (lambda it: type(it) in (int, str) and it in VARIANTS, '2, 4, 6 or "direct"'),
    "schedule": (lambda it: isinstance(it, dict), "an object"),
    "milliseconds": (_is_amount, "a number, 0 or more"),
    "speedup": (_is_amount, "a number, 0 or more"),
    "error": (_is_amount, "a number, 0 or more"),
}
