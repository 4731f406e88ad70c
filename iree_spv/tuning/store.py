"""The output file, and beside it the journal of every candidate, from which a later run resumes.

Both change under one lock, and the file is replaced whole: whenever a tuner is killed, and however
many write, the file is well formed and holds the best that any of them has installed.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from iree_spv.choose.entries import ConfigFile, Entry, format_file, read_file
from iree_spv.errors import ConfigError

_LOCK_SECONDS = 30


class EntryStore:
    def __init__(self, output: str | os.PathLike[str]) -> None:
        """Refuses now, not after the tuning, a file that cannot be written or is not ours."""
        self.path = Path(os.path.realpath(output))
        if not self.path.parent.is_dir() or (self.path.exists() and not self.path.is_file()):
            raise ConfigError(f"cannot write {os.fspath(output)!r}: name a file in a directory")
        self.journal = self.path.with_name(f"{self.path.name}.trials")
        self.found = ConfigFile(str(self.path), self._read())
        if not self.found.entries:
            with self._locked():  # Another tuner may have written since.
                self._write([*self._read()])
        self._own: list[Entry] = []  # This run's entries in the file,
        self._displaced: list[Entry] = []  # and those whose place they took.
        self._known = list(self.found.entries)  # What this run has measured against.

    def install(self, entries: Sequence[Entry]) -> None:
        """Make these this run's entries. Where it had another before, the older one comes back.

        An entry yields to a faster one for its key that another tuner has installed meanwhile.
        """
        if not (entries or self._own):
            return
        with self._locked():
            kept = [entry for entry in self._read() if entry not in self._own]
            taken = {entry.key for entry in kept}
            kept += [entry for entry in self._displaced if entry.key not in taken]
            rivals = {it.key: it.speedup or 0 for it in kept if it not in self._known}
            self._own = [it for it in entries if rivals.get(it.key, 0) <= (it.speedup or 0)]
            keys = {entry.key for entry in self._own}
            self._displaced = [entry for entry in kept if entry.key in keys]
            self._write([entry for entry in kept if entry.key not in keys] + self._own)

    def replace(self, entry: Entry) -> None:
        """For good, and whatever its speed."""
        with self._locked():
            self._write([other for other in self._read() if other.key != entry.key] + [entry])
        self._known.append(entry)

    def record(self, entry: Entry, verdict: str) -> None:
        line = json.dumps({"verdict": verdict, "entry": entry.to_json()})
        with self._locked(), self.journal.open("a", encoding="ascii") as file:
            file.write("\n" + line)  # The newline first, in case a kill cut the last line short.

    def history(self) -> Iterator[tuple[Entry, str]]:
        """The journal's candidates and verdicts. A damaged line only costs a repeated trial."""
        with self._locked():
            lines = self.journal.read_bytes().splitlines() if self.journal.exists() else []
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError, ConfigError):
                fields = json.loads(line)
                yield Entry.from_json(fields["entry"]), str(fields["verdict"])

    def _read(self) -> tuple[Entry, ...]:
        is_empty = not (self.path.exists() and self.path.stat().st_size)
        return () if is_empty else read_file(self.path).entries

    def _write(self, entries: list[Entry]) -> None:
        draft = self.path.with_name(f".{self.path.name}.draft")
        with draft.open("w", encoding="ascii") as file:
            file.write(format_file(sorted(entries, key=lambda entry: entry.key[::-1])))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        lock = self.path.with_name(f".{self.path.name}.lock")
        try:
            with filelock.FileLock(lock, timeout=_LOCK_SECONDS):
                yield
        except filelock.Timeout:
            raise ConfigError(f"another process holds {str(lock)!r}; end it, or wait") from None
        except OSError as error:
            raise ConfigError(f"cannot write {str(self.path)!r}: {error.strerror}") from None
