"""The cache on disk: named parts under a key, in the user's cache folder.

An entry is one ZIP file that is renamed into place, so processes need no lock, and its checksums
show damage. Whatever goes wrong with the folder or an entry, the result is a miss.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import platformdirs

MAX_BYTES = 2**31  # Beyond this, the entries that were used longest ago are deleted.


def folder() -> Path:
    return platformdirs.user_cache_path("iree_spv", appauthor=False) / "entries"


def get(key: str) -> dict[str, bytes] | None:
    try:
        path = folder() / key
        with zipfile.ZipFile(path) as entry:
            if entry.comment != _comment(key, entry.namelist()):
                return None
            parts = {name: entry.read(name) for name in entry.namelist()}
    except Exception:  # zipfile raises errors of many kinds for a damaged file.
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return parts


def put(key: str, parts: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    with contextlib.suppress(OSError):
        place = folder()
        place.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(prefix="draft-", dir=place)
        try:
            with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as entry:
                entry.comment = _comment(key, parts)
                for name, chunks in parts.items():
                    with entry.open(name, "w", force_zip64=True) as part:
                        for chunk in chunks:
                            part.write(chunk)
            if os.path.getsize(draft) <= MAX_BYTES:
                os.replace(draft, place / key)
        finally:
            Path(draft).unlink(missing_ok=True)
        _trim(place)


def _comment(key: str, names: Iterable[str]) -> bytes:
    """ZIP has no checksum for its list of parts, or for the file's name."""
    return f"{key} {len(list(names))}".encode()


def _trim(place: Path) -> None:
    """The drafts of killed processes age like entries, and go the same way."""
    files = []
    for path in place.iterdir():
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
