"""Configuration files: what the tuner found, as JSON that people can read and edit.

What `read_file` returns is well formed. Whether a schedule is legal depends on its dispatch and on
the device, and is checked when it is used. entries.schema.json defines the format.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.schedule.model import Schedule
from iree_spv.schemas import first_fault, format_json

FORMAT_VERSION = 1
DIRECT = "direct"  # The Winograd variant that is none.
VARIANTS = (2, 4, 6, DIRECT)
_MOST_BYTES = 2**26
_SCHEMA = Path(__file__).with_name("entries.schema.json")


@dataclass(frozen=True)
class Entry:
    """A schedule for the dispatches of one signature, or a convolution's Winograd variant."""

    signature: str
    target: str
    device: str = ""  # The name of the device that it was measured on.
    op: str = ""
    layers: tuple[str, ...] = ()
    loops: tuple[tuple[str, int], ...] = ()  # Names for `schedule`, by position, and extents.
    winograd: int | str | None = None
    schedule: Schedule | None = None
    milliseconds: float | None = None
    speedup: float | None = None  # Over what ran before any tuning.
    error: float | None = None  # Of the Winograd variant.

    @property
    def key(self) -> tuple[str, str, str]:
        return self.signature, self.target, self.device

    def describes(self, dispatch: Dispatch) -> bool:
        """Whether the dispatch has the op and the loop extents that the entry was made for."""
        op = dispatch.ops[0].name if dispatch.ops else "copy"
        return self.op == op and self._has_extents_of(dispatch)

    def _has_extents_of(self, dispatch: Dispatch) -> bool:
        unpadded = dispatch.extents | dict(dispatch.real_extents)
        own = [extent for _, extent in self.loops]
        return own in (list(dispatch.extents.values()), list(unpadded.values()))

    def schedule_for(self, dispatch: Dispatch) -> Schedule:
        """The schedule in the dispatch's own names for the loops."""
        if self.schedule is None or not self._has_extents_of(dispatch):
            extents = list(dispatch.extents.values())
            raise ConfigError(f"it needs a schedule, and loops with the extents {extents}")
        names = {own: x.name for (own, _), x in zip(self.loops, dispatch.loops, strict=True)}
        axes = [replace(a, loops=tuple(names[x] for x in a.loops)) for a in self.schedule.axes]
        return replace(self.schedule, axes=tuple(axes))

    def to_json(self) -> dict[str, Any]:
        fields = dict(vars(self))
        fields["schedule"] = self.schedule and self.schedule.to_json()
        return {name: value for name, value in fields.items() if value not in (None, "", ())}

    @staticmethod
    def from_json(data: Any) -> Entry:
        """Undo `to_json`; a malformed field is a ConfigError that names it."""
        if fault := first_fault(data, _SCHEMA, "entry"):
            raise ConfigError(fault)
        return _entry(data)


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
    listed = [entry.to_json() for entry in entries]
    return format_json({"format_version": FORMAT_VERSION, "entries": listed}, {"axes"}) + "\n"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON readers keep the last of a repeated field, which would hide a slip in an edit."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ConfigError(f"an object has the field {name[:80]!r} twice; keep one")
        fields[name] = value
    return fields


def _entries(data: Any) -> tuple[Entry, ...]:
    if fault := first_fault(data, _SCHEMA):
        raise ConfigError(fault)
    entries = []
    for number, item in enumerate(data["entries"]):
        try:
            entries.append(_entry(item))
        except ConfigError as error:
            raise ConfigError(f"entries[{number}]: {error}") from None
    return tuple(entries)


def _entry(data: dict[str, Any]) -> Entry:
    """The entry for JSON that fits the schema, which cannot check the names of the loops."""
    loops = tuple(map(tuple, data.get("loops", ())))
    schedule = Schedule.from_json(data["schedule"]) if "schedule" in data else None
    names = [name for name, _ in loops]
    if len(set(names)) < len(names):
        raise ConfigError("loops: each loop must have its own name")
    for number, axis in enumerate(schedule.axes if schedule else ()):
        if unknown := [name for name in axis.loops if name not in names]:
            raise ConfigError(
                f"axes[{number}].loops: there is no loop {unknown[0][:80]!r}; "
                f"the entry's loops are {names}"
            )
    layers = tuple(data.get("layers", ()))
    winograd = next((variant for variant in VARIANTS if variant == data.get("winograd")), None)
    return replace(Entry(**data), layers=layers, loops=loops, winograd=winograd, schedule=schedule)
