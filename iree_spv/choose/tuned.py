"""Which entry serves a dispatch or a convolution.

Among the entries for a signature and a target, the one measured on this very device
wins, then one that names no device, then one from another device; among equals, the last.

A signature changes with its dispatch's layouts and fused ops. So an entry whose signature
the program no longer has, an orphan, serves the dispatches with its op and loop extents.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from iree_spv.choose.entries import ConfigFile, Entry, read_file
from iree_spv.choose.rules import winograd_tile
from iree_spv.errors import CompileWarning, ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.index import ceil_div
from iree_spv.ir.classify import classify_loops
from iree_spv.ir.graph import Input, StructuredOp, producers
from iree_spv.rewrites import ConvolutionShape
from iree_spv.sizes import largest, typical
from iree_spv.target import Target


@dataclass(frozen=True)
class Offer:
    """An entry that may serve a dispatch."""

    place: str  # Its file and position, for messages.
    entry: Entry
    is_binding: bool  # Made for this very dispatch and device, so an illegal schedule is an error.


@dataclass
class Tuned:
    """The entries that one compilation may use. `configs` is as `compiler.Options` has it."""

    configs: Any
    target: Target
    _present: set[str] = field(default_factory=set)  # The signatures that the program has.
    _adopted: set[str] = field(default_factory=set)  # Those of the orphans that found a dispatch.
    _declined: dict[str, str] = field(default_factory=dict)  # Illegal ones, with their places.

    def __post_init__(self) -> None:
        self.files = user_files(self.configs)
        self.device = self.target.device

    def expect(self, dispatches: Iterable[Dispatch]) -> None:
        """Note dispatches of the program, whose entries are then no orphans."""
        if self.files:
            self._present.update(dispatch.signature for dispatch in dispatches)

    def offers(self, dispatch: Dispatch) -> Iterator[Offer]:
        """The entries to try for a dispatch, in order. Tell `accept` of the one that is used."""
        dispatch = dispatch.typical
        for place, entry in self.matches(dispatch.signature):
            yield Offer(place, entry, entry.device in ("", self.device))
            self._declined.setdefault(entry.signature, f"{place}, from {entry.device}")
        orphans = self._ranked(lambda e: e.signature not in self._present and e.describes(dispatch))
        orphans.sort(key=lambda pair: set(dispatch.layers).isdisjoint(pair[1].layers))
        for place, entry in orphans:
            yield Offer(place, entry, False)

    def accept(self, offer: Offer) -> None:
        self._adopted.add(offer.entry.signature)

    def winograd_tile(self, op: StructuredOp, shape: ConvolutionShape) -> int | None:
        """The variant that pays and fits. It is asked for only where the user allowed Winograd."""
        tile = self._fastest_tile(op, shape)
        if tile is None:
            return None
        # A transformed image that no binding covers would be cut up at a loss, if it fits at all.
        growth = largest(op.result.size) // typical(op.result.size)
        tiles = growth * shape.batch * ceil_div(shape.height, tile) * ceil_div(shape.width, tile)
        elements = tiles * (tile + 2) ** 2 * max(shape.input_channels, shape.output_channels)
        limit = min(self.target.max_allocation, self.target.max_buffer_range)
        return tile if elements * max(op.result.dtype.itemsize, 4) <= limit else None

    def _fastest_tile(self, op: StructuredOp, shape: ConvolutionShape) -> int | None:
        for _, entry in self.matches(convolution_signature(op, shape)):
            if entry.winograd is not None:
                return entry.winograd if isinstance(entry.winograd, int) else None
        return winograd_tile(op, shape, self.target)

    def matches(self, signature: str) -> list[tuple[str, Entry]]:
        """The entries for a signature on this target, the best first, each with its place."""
        self._present.add(signature)
        return self._ranked(lambda entry: entry.signature == signature)

    def warn_of_idle_entries(self) -> None:
        """Count the entries of each file that served nothing."""
        if lost := [it for key, it in self._declined.items() if key not in self._adopted]:
            _warn(
                f"the limits of {self.device or self.target.name} leave out {len(lost)} of the "
                f"entries, the first being {lost[0]}: compile for the device that they were "
                "tuned on, as with --remote"
            )
        applied = self._present | self._adopted
        for file in self.files:
            own = [entry for entry in file.entries if entry.target == self.target.name]
            idle = [entry for entry in own if entry.signature not in applied]
            if file.entries and len(idle) == len(own):
                targets = ", ".join(sorted({entry.target for entry in file.entries}))
                reason = (
                    f"its {len(own)} for this target are for other shapes, layers or Winograd modes"
                    if own
                    else f"they are for {targets}, not {self.target.name}"
                )
                _warn(f"no entry of {file.name!r} applies: {reason}; run spv-tune on this one")
                continue
            # The tuner also keeps the schedules of the Winograd variants that lost.
            decided = {x for e in own if e.winograd and e not in idle for x in e.layers}
            idle = [entry for entry in idle if decided.isdisjoint(entry.layers)]
            if idle:
                _warn(
                    f"{len(idle)} of the {len(own)} entries of {file.name!r} for "
                    f"{self.target.name} no longer apply, the first being {idle[0].signature}: "
                    "no dispatch has their op and extents, or their schedules are illegal there; "
                    "if they were meant for this program, run spv-tune again"
                )

    def _ranked(self, test: Callable[[Entry], bool]) -> list[tuple[str, Entry]]:
        found = [
            (f"{file.name!r}, entries[{number}]", entry)
            for file in self.files
            for number, entry in enumerate(file.entries)
            if entry.target == self.target.name and test(entry)
        ]
        rank = {"": 1} | ({self.device: 2} if self.device else {})
        return sorted(found, key=lambda pair: rank.get(pair[1].device, 0))[::-1]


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


def _warn(message: str) -> None:
    warnings.warn(message, CompileWarning, stacklevel=3)
