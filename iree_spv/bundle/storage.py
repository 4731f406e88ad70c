"""Saves a bundle in a folder, and loads it.

The folder may hold a user's other files, so it cannot be replaced whole. Saving writes all to a
hidden folder inside it, and takes effect when that is renamed to `.pending`. The files then move
into place. If the process dies meanwhile, loading looks in `.pending` first, and the next save
finishes the move: at every moment the folder holds either the old bundle or the new one.

A file is overwritten or deleted only if it is still what the earlier manifest says was written.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from iree_spv.bundle import manifest
from iree_spv.bundle.manifest import MANIFEST, Chunks, Json
from iree_spv.bundle.model import Bundle
from iree_spv.bundle.verify import verify
from iree_spv.errors import BundleError

_PENDING = ".iree_spv.pending"
_PARTIAL = ".iree_spv.partial-"
_MOST_MANIFEST_BYTES = 2**24
_FILE_NAME = re.compile(r"\w[\w.-]{0,220}", re.ASCII)


def save(
    bundle: Bundle, path: str | os.PathLike[str], extra_files: Mapping[str, str] | None = None
) -> None:
    """Writes the bundle, with `extra_files` by name, in place of any earlier one at `path`."""
    folder = Path(path)
    created: list[Path] = []
    try:
        verify(bundle)
        contents = manifest.file_contents(bundle)
        for name, text in (extra_files or {}).items():
            if not _FILE_NAME.fullmatch(name) or name in (MANIFEST, *contents):
                raise BundleError(f"{name!r} cannot name a further file: choose another name")
            contents[name] = [text.encode()]
        created = [it for it in (folder, *folder.parents) if not os.path.lexists(it)]
        if os.path.lexists(folder) and not folder.is_dir():
            raise BundleError("it is not a folder: choose another path")
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder, exclusive=True):
            _replace(folder, bundle, contents)
    except BaseException as error:
        for leftover in created:
            with contextlib.suppress(OSError):
                leftover.rmdir()
        if not isinstance(error, OSError | ValueError | BundleError):
            raise
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"{error.strerror}: make room, or choose a folder that you may write to"
        raise BundleError(f"cannot write a bundle to {str(path)!r}: {cause}") from None


def load(path: str | os.PathLike[str]) -> Bundle:
    """The bundle in a folder, fully checked. `path` may also be its manifest."""
    folder = (
        Path(path).parent if Path(path).name == MANIFEST and os.path.isfile(path) else Path(path)
    )
    if not any(os.path.lexists(it / MANIFEST) for it in (folder, folder / _PENDING)):
        raise BundleError(
            f"{str(path)!r} holds no {MANIFEST}: give a folder that spv-compile wrote"
        )
    try:
        with _locked(folder, exclusive=False):
            text = _read(folder, MANIFEST, _MOST_MANIFEST_BYTES)
            return manifest.decode(text, lambda name, most: _read(folder, name, most))
    except (BundleError, OSError, MemoryError) as error:
        cause = str(error) or "it does not fit in memory"
        raise BundleError(
            f"cannot load the bundle {str(path)!r}: {cause}. "
            "Copy it again, or compile to a new folder"
        ) from None


def _read(folder: Path, name: str, most: int) -> bytes:
    pending = folder / _PENDING / name
    path = Path(os.path.realpath(pending if os.path.lexists(pending) else folder / name))
    if not _FILE_NAME.fullmatch(name) or not path.is_relative_to(folder.resolve()):
        raise BundleError(f"{name!r} leads outside the bundle")
    if not path.is_file():  # A pipe would never end.
        raise BundleError(f"{name!r} is missing")
    if path.stat().st_size > most:
        raise BundleError(f"{name!r} is altered: it has more than {most} bytes")
    return path.read_bytes()


def _replace(folder: Path, bundle: Bundle, contents: Mapping[str, Chunks]) -> None:
    if (folder / _PENDING / MANIFEST).is_file():  # From a save that was killed.
        names = os.listdir(folder / _PENDING)
        waiting = {name: _entry(folder / _PENDING / name) for name in names if name != MANIFEST}
        _refuse_to_overwrite(_users_files(folder, waiting, _earlier_files(folder)))
    _move_pending(folder)
    for stale in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(stale, ignore_errors=True)
    earlier = _earlier_files(folder)
    partial = folder / f"{_PARTIAL}{secrets.token_hex(4)}"
    try:
        partial.mkdir()
        files = {name: _write(partial / name, chunks) for name, chunks in contents.items()}
        theirs = _users_files(folder, files, earlier)
        # An edit stays in place if the bundle loads without the file, and has no news for it.
        needed = manifest.file_contents(bundle)
        kept = [it for it in theirs if it not in needed and files[it] == earlier.get(it)]
        _refuse_to_overwrite([name for name in theirs if name not in kept])
        for name in kept:
            (partial / name).unlink()
        text = manifest.encode(bundle, files)
        if len(text) > _MOST_MANIFEST_BYTES:
            raise BundleError("it has too many dispatches: compile the model in parts")
        _write(partial / MANIFEST, [text])
        _sync(partial)
        partial.rename(folder / _PENDING)
        _move_pending(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        _move_pending(folder)  # Again, in case Ctrl-C broke it off.
    for name, entry in earlier.items():
        if name not in files and _FILE_NAME.fullmatch(name) and _entry(folder / name) == entry:
            (folder / name).unlink(missing_ok=True)


def _earlier_files(folder: Path) -> Json:
    """The files of the bundle that is there, as they were written."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return {}
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        if path.is_file() and path.stat().st_size <= _MOST_MANIFEST_BYTES:
            earlier = json.loads(path.read_bytes())
            if earlier["checksum"] == manifest.checksum(earlier):
                return dict(earlier["files"])
    raise BundleError(f"its {MANIFEST} was edited or belongs to no bundle: choose another folder")


def _users_files(folder: Path, files: Json, earlier: Json) -> list[str]:
    """Those of `files` that are there, but neither as the earlier save wrote them nor as now."""
    found = {name: _entry(folder / name) for name in files if os.path.lexists(folder / name)}
    return [name for name, it in found.items() if it not in (files[name], earlier.get(name))]


def _refuse_to_overwrite(names: Sequence[str]) -> None:
    if names:
        raise BundleError(
            f"it would overwrite what was edited or belongs to no bundle: "
            f"{', '.join(map(repr, names))}. Move that away, or choose another folder"
        )


def _entry(path: Path) -> Json:
    """What a manifest would say of the file; nothing for what is no file."""
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"size": path.stat().st_size, "sha256": digest}


def _write(path: Path, chunks: Chunks) -> Json:
    digest = hashlib.sha256()
    with path.open("xb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        return {"size": file.tell(), "sha256": digest.hexdigest()}


def _move_pending(folder: Path) -> None:
    pending = folder / _PENDING
    if pending.is_dir() and not pending.is_symlink():
        for path in sorted(pending.iterdir(), key=lambda path: path.name == MANIFEST):
            path.replace(folder / path.name)
        pending.rmdir()
        _sync(folder)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can open a folder, or flush one.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path, exclusive: bool) -> Iterator[None]:
    """Makes processes take turns, on the systems and file systems that can lock a folder."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
