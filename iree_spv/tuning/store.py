"""The output file, and beside it the journal of every candidate, from which a later run resumes.

Both change under one lock, and the file is replaced whole: whenever a tuner is killed, and however
many write, the file is well formed and holds the best that any of them installed.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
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
        with self._locked():
            if not self.path.exists() or not self.path.stat().st_size:
                self._write([])
            self.found: ConfigFile = read_file(self.path)

    def install(self, entry: Entry, insist: bool = False) -> None:
        """Unless another tuner has installed a faster one for the same key meanwhile."""
        with self._locked():
            entries = read_file(self.path).entries if self.path.exists() else ()
            rivals = [e for e in entries if e.key == entry.key and e not in self.found.entries]
            if insist or all((rival.speedup or 0) <= (entry.speedup or 0) for rival in rivals):
                self._write([other for other in entries if other.key != entry.key] + [entry])
                self.found = ConfigFile(self.found.name, (*self.found.entries, entry))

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
