"""Parameter archives, .irpa and .safetensors: weights that a program names but does not hold."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

from iree_spv.dtypes import DType
from iree_spv.errors import InputError, SourceError
from iree_spv.frontend import Files
from iree_spv.frontend.mlir import literals
from iree_spv.frontend.mlir.syntax import NamedParameter
from iree_spv.index import round_up
from iree_spv.ir.graph import Constant

T = TypeVar("T")

# Magic, major and minor version, size, link to the next header, flags, number of entries; then the
# offset and length of the entry, metadata and storage segments. Offsets count from the header.
_IRPA_HEADER = struct.Struct("<4sHH4Q6Q")
# Size, kind, flags, offset and length of the name and of the metadata, alignment.
_IRPA_ENTRY = struct.Struct("<QIQ4QQ")
_IRPA_SPLAT, _IRPA_DATA = struct.Struct("<Q16sB"), struct.Struct("<QQ")
_SKIPPED, _SPLAT, _DATA = range(3)
_IRPA_ALIGNMENT = 16
_CONVERT = "iree-convert-parameters writes it as a plain .irpa file"


@dataclass(frozen=True)
class _Entry:
    """`length` bytes: those at `offset` in the file, or a repeated `pattern`."""

    length: int
    offset: int = 0
    pattern: bytes = b""
    element: str | None = None  # Only safetensors records a type and a shape.
    shape: tuple[int, ...] | None = None


class Archives:
    """The files given for a program. One without a scope serves every scope."""

    def __init__(self, files: Files = ()) -> None:
        listed = [files] if isinstance(files, str | os.PathLike) else files
        if not isinstance(listed, Sequence) or not all(
            isinstance(file, str | os.PathLike) for file in listed
        ):
            raise InputError(f"parameters is {files!r}, but a list of files was expected")
        self._indexes = {(scope, path): _index(path) for scope, path in map(_split_scope, listed)}
        self._loaded: dict[NamedParameter, Constant] = {}

    def load(self, parameter: NamedParameter) -> Constant:
        if parameter not in self._loaded:
            path, entry = self._find(parameter)
            self._loaded[parameter] = _constant(parameter, path, entry)
        return self._loaded[parameter]

    def _find(self, parameter: NamedParameter) -> tuple[Path, _Entry]:
        for wanted in (parameter.scope, None):
            found = [
                (path, entries[parameter.key])
                for (scope, path), entries in self._indexes.items()
                if scope == wanted and parameter.key in entries
            ]
            if len(found) > 1:
                raise SourceError(
                    f"the parameter {parameter} is in both {found[0][0]} and {found[1][0]}; "
                    "leave one out, or give each file its scope, as SCOPE=FILE"
                )
            if found:
                return found[0]
        given = [f"{scope}={path}" if scope else str(path) for scope, path in self._indexes]
        raise SourceError(
            f"the parameter {parameter} is not in {', '.join(given) or 'this file'}; name the "
            ".irpa or .safetensors file that has it with --parameters (parameters= in Python)"
        )


def _split_scope(file: str | os.PathLike[str]) -> tuple[str | None, Path]:
    if isinstance(file, str) and "=" in file and not os.path.exists(file):
        scope, _, path = file.partition("=")
        return scope, Path(path)
    return None, Path(file)


def _index(path: Path) -> dict[str, _Entry]:
    try:
        with path.open("rb") as file:
            start = file.read(9)
            if start.startswith(b"IRPA"):
                return _unique(_irpa_entries(file))
            if start[8:] == b"{":  # The length of the JSON header comes first.
                return dict(_safetensors_entries(file))
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from None
    except SourceError as error:
        raise SourceError(f"cannot read {path}: {error}") from None
    except (ValueError, LookupError, TypeError, RecursionError, struct.error):
        raise SourceError(f"the index of {path} is damaged; write the file again") from None
    if start.startswith(b"version "):
        raise SourceError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    remedy = _CONVERT if start.startswith(b"GGUF") else "save the weights as one of those"
    raise SourceError(f"{path} is neither an .irpa nor a .safetensors file; {remedy}")


def _unique(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Readers differ in which of two entries with one key they take."""
    found: dict[str, T] = {}
    for key, value in pairs:
        if key in found:
            raise SourceError(f"it has the key {key[:80]!r} twice; write it with one of the two")
        found[key] = value
    return found


def _read(file: BinaryIO, offset: int, length: int) -> bytes:
    if offset + length > os.fstat(file.fileno()).st_size:
        raise SourceError("it is cut short; copy or write it again")
    file.seek(offset)
    return file.read(length)


def _irpa_entries(file: BinaryIO) -> Iterator[tuple[str, _Entry]]:
    base = 0
    while True:
        header = _IRPA_HEADER.unpack(_read(file, base, _IRPA_HEADER.size))
        magic, major, _, _, link, _, count, *segments = header
        if magic != b"IRPA" or major:
            raise SourceError(f"expected an IRPA header of version 0 at byte {base}")
        table, names = (_read(file, base + segments[k], segments[k + 1]) for k in (0, 2))
        position = 0
        for _ in range(count):
            size, kind, _, start, length, *_ = _IRPA_ENTRY.unpack_from(table, position)
            name = names[start : start + length].decode(errors="replace")
            rest = table[position + _IRPA_ENTRY.size : position + size]
            position += round_up(max(size, _IRPA_ENTRY.size), _IRPA_ALIGNMENT)
            if kind == _SPLAT:
                length, pattern, period = _IRPA_SPLAT.unpack_from(rest)
                if not 0 < period <= len(pattern) or length % period:
                    raise ValueError(name)
                yield name, _Entry(length, pattern=pattern[:period])
            elif kind == _DATA:
                offset, length = _IRPA_DATA.unpack_from(rest)
                yield name, _Entry(length, base + segments[4] + offset)
            elif kind != _SKIPPED:
                raise SourceError(f"the data of {name[:80]!r} lies in another file; {_CONVERT}")
        if not link:
            return
        base += link


def _safetensors_entries(file: BinaryIO) -> Iterator[tuple[str, _Entry]]:
    size = int.from_bytes(_read(file, 0, 8), "little")
    for name, fields in json.loads(_read(file, 8, size), object_pairs_hook=_unique).items():
        if name != "__metadata__":
            (begin, end), shape = fields["data_offsets"], tuple(fields["shape"])
            if not all(type(n) is int for n in (begin, end, *shape)) or not 0 <= begin <= end:
                raise ValueError(name)
            yield name, _Entry(end - begin, 8 + size + begin, b"", str(fields["dtype"]), shape)


def _constant(parameter: NamedParameter, path: Path, entry: _Entry) -> Constant:
    declared, dtype = parameter.type, parameter.type.dtype
    shape = tuple(extent or 0 for extent in declared.shape or ())
    needed = math.prod(shape) * dtype.itemsize
    if entry.length != needed or not _agrees(entry, shape, dtype):
        stored = f"{entry.element!r} {list(entry.shape)} in " if entry.shape is not None else ""
        raise SourceError(
            f"the parameter {parameter} is {declared}, of {needed:,} bytes, but {path} holds "
            f"{stored}{entry.length:,} bytes; give the file that was written with this program"
        )
    if entry.pattern:  # One element, where the pattern is no longer, stays a splat.
        length = dtype.itemsize if len(entry.pattern) <= dtype.itemsize else needed
        raw = entry.pattern * (length // len(entry.pattern))
        raw = bytes([255 * any(raw)]) if dtype is DType.i1 and length == 1 else raw
    else:
        try:
            with path.open("rb") as file:
                raw = _read(file, entry.offset, entry.length)
        except (OSError, SourceError) as error:
            raise SourceError(f"cannot read {path}: {error}") from None
    return Constant(shape, dtype, literals.from_bytes(memoryview(raw), shape, dtype), parameter.key)


def _agrees(entry: _Entry, shape: tuple[int, ...], dtype: DType) -> bool:
    """Whether what the file records fits. Bytes of the right length may yet be transposed."""
    if entry.shape is None:
        return True
    spellings = [f"{kind}{dtype.bits}" for kind in "IU"] if not dtype.is_float else []
    spellings.append("BOOL" if dtype is DType.i1 else str(dtype).upper())
    own, wanted = ([extent for extent in x if extent != 1] for x in (entry.shape, shape))
    return entry.element in spellings and (own == wanted or min(len(own), len(wanted)) <= 1)
