"""Which entry serves a dispatch or a convolution: a user's first, then a shipped one.

Among the entries of one kind for a signature and a target, the one measured on this very device
wins, then one that names no device, then one from another device; among equals, the last.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from iree_spv.choose.entries import ConfigFile, Entry, read_file
from iree_spv.choose.rules import winograd_tile
from iree_spv.errors import CompileWarning, ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.ir.classify import classify_loops
from iree_spv.ir.graph import Input, StructuredOp, producers
from iree_spv.planner import Chooser, Planner
from iree_spv.rewrites import ConvolutionShape
from iree_spv.schedule.model import Schedule
from iree_spv.target import Target, launch_configs_directory


@dataclass
class Tuned:
    """The entries that one compilation may use. `configs` is as `compiler.Options` has it."""

    configs: Any
    target: Target
    _asked: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.files = user_files(self.configs)
        self.shipped = () if self.configs is False else _shipped_files(self.target.name)
        self.device = self.target.device

    def planner(self, target: Target, first: Sequence[Chooser] = ()) -> Planner:
        """A planner that asks the choosers `first`, and then these entries."""
        planner = Planner(target)
        sources = {"configs": self.files, "shipped": self.shipped}
        own = [
            (source, functools.partial(self._schedule, planner, source, files))
            for source, files in sources.items()
            if files
        ]
        planner.choosers = [*first, *own]
        return planner

    def winograd_tile(self, op: StructuredOp, shape: ConvolutionShape) -> int | None:
        """The variant that pays. `select_winograd` asks only where the user allowed Winograd."""
        signature = convolution_signature(op, shape)
        for files in (self.files, self.shipped):
            for _, entry in self.matches(signature, files):
                if entry.winograd is not None:
                    return entry.winograd if isinstance(entry.winograd, int) else None
        return winograd_tile(op, shape, self.target)

    def matches(self, signature: str, files: Sequence[ConfigFile]) -> list[tuple[str, Entry]]:
        """The entries for a signature on this target, the best first, each with its place."""
        self._asked.add(signature)
        found = [
            (f"{file.name!r}, entries[{number}]", entry)
            for file in files
            for number, entry in enumerate(file.entries)
            if entry.signature == signature and entry.target == self.target.name
        ]
        rank = {"": 1} | ({self.device: 2} if self.device else {})
        return sorted(found, key=lambda pair: rank.get(pair[1].device, 0))[::-1]

    def warn_of_idle_files(self, dispatches: Iterable[Dispatch]) -> None:
        """A file that matches nothing is more likely a mistake than meant."""
        signatures = self._asked | {dispatch.signature for dispatch in dispatches}
        for file in self.files:
            targets = sorted({entry.target for entry in file.entries})
            own = {entry.signature for entry in file.entries if entry.target == self.target.name}
            if file.entries and own.isdisjoint(signatures):
                reason = (
                    "they are for other shapes, layers or Winograd modes"
                    if own
                    else f"they are for {', '.join(targets)}, not {self.target.name}"
                )
                message = f"no entry of {file.name!r} applies: {reason}; run spv-tune on this one"
                warnings.warn(message, CompileWarning, stacklevel=2)

    def _schedule(
        self, planner: Planner, source: str, files: Sequence[ConfigFile], dispatch: Dispatch
    ) -> Schedule | None:
        for place, entry in self.matches(dispatch.signature, files):
            try:
                schedule = entry.schedule_for(dispatch)
                planner.apply(dispatch, schedule, source)  # The planner keeps what it lowered.
                return schedule
            except ConfigError as error:
                is_foreign = self.device and entry.device not in ("", self.device)
                if source != "shipped" and not is_foreign:  # Those were made for other limits.
                    raise ConfigError(
                        f"{place}: the schedule is illegal for {dispatch.title}: {error}"
                    ) from None
        return None


def user_files(configs: Any) -> list[ConfigFile]:
    """The files that a path or a list of paths names."""
    if configs is None or configs is False:
        return []
    items = configs if isinstance(configs, list | tuple) else [configs]
    for item in items:
        if not isinstance(item, str | os.PathLike | ConfigFile):
            raise ConfigError(f"configs must be a path or a list of paths, not {item!r:.80}")
    return [item if isinstance(item, ConfigFile) else read_file(item) for item in items]


def convolution_signature(op: StructuredOp, shape: ConvolutionShape) -> str:
    """Equal for convolutions that one Winograd variant suits. Files depend on its spelling."""
    parts = classify_loops(op)
    assert not isinstance(parts, str)
    weights = op.inputs[1 - parts.image_operand].tensor
    sources = [weights, *(tensor for p in producers([weights]) for tensor in p.tensors)]
    kind = "variable" if any(isinstance(tensor, Input) for tensor in sources) else "constant"
    sizes = (shape.batch, shape.height, shape.width, shape.input_channels, shape.output_channels)
    return f"conv-{'x'.join(map(str, sizes))}-{weights.dtype}-{kind}"


@functools.cache
def _shipped_files(target: str) -> tuple[ConfigFile, ...]:
    """Each target has the file of its name, so a compilation reads no other."""
    paths = (launch_configs_directory() / "tuned").glob("*.json")
    return tuple(read_file(path) for path in paths if path.stem == target)
