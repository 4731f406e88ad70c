"""Saves a bundle in a folder, and loads it.

The folder may hold a user's other files, so it cannot be replaced whole. Saving writes all to a
hidden folder inside it, and takes effect when that is renamed to `.pending`. The files then move
into place. If the process dies meanwhile, loading looks in `.pending` first, and the next save
finishes the move: at every moment the folder holds either the old bundle or the new one.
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
from collections.abc import Iterator, Mapping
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
            f"cannot load the bundle {str(path)!r}: {cause}. Compile or copy it again"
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
    _move_pending(folder)
    for stale in folder.glob(f"{_PARTIAL}*"):  # From a save that was killed.
        shutil.rmtree(stale, ignore_errors=True)
    earlier = _earlier_files(folder)
    partial = folder / f"{_PARTIAL}{secrets.token_hex(4)}"
    try:
        partial.mkdir()
        files = {name: _write(partial / name, chunks) for name, chunks in contents.items()}
        for name, entry in files.items():
            path = folder / name
            ours = earlier is None or name in earlier or _holds(path, entry)
            if os.path.lexists(path) and (path.is_dir() or not ours):
                raise BundleError(f"{name!r} is there and belongs to no bundle: move it away")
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
    for name, entry in (earlier or {}).items():
        if name not in files and _FILE_NAME.fullmatch(name) and _holds(folder / name, entry):
            (folder / name).unlink()


def _earlier_files(folder: Path) -> Json | None:
    """The files of the bundle that is there; None if its manifest is too damaged to tell."""
    if not os.path.lexists(folder / MANIFEST):
        return {}
    text = _read(folder, MANIFEST, _MOST_MANIFEST_BYTES)
    if not re.search(rb'"format":\s*"%s"' % manifest.FORMAT.encode(), text):
        raise BundleError(f"its {MANIFEST} belongs to no bundle: move it away")
    try:
        return dict(json.loads(text)["files"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _holds(path: Path, entry: object) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return entry == {"size": path.stat().st_size, "sha256": digest}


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
