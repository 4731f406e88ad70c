"""A child process that answers requests, in checked frames, on its standard input and output.

It greets first. Whatever comes before that, such as a login's banner, is passed over. Every way in
which it can fail is a `Fault`, and no wait is without a limit.
"""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import signal
import struct
import subprocess
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import IO, TypeVar

from iree_spv.errors import DeviceError

T = TypeVar("T")

GREETING = b"\0spv-agent "  # Then the version, and a newline.
DONE, REFUSED, ENDED = range(3)  # The kinds of reply. After the last, the process ends.
START_SECONDS, PATIENCE = 30.0, 600.0
MOST_BYTES = 2**31 - 1
_MOST_BANNER = 2**16
_NO_SHELL = "no shell reads it, so write paths in full, and put `env` before NAME=VALUE"
_HEADER = struct.Struct("<4I")  # Kind, seconds allowed, the body's size and CRC; then its own CRC.


class Fault(DeviceError):
    """`verdict` is "crashed", "hung" or "refused"."""

    def __init__(self, verdict: str, detail: str) -> None:
        super().__init__(verdict, detail)
        self.verdict, self.detail = verdict, detail

    def __str__(self) -> str:
        return self.detail


def within(seconds: float, work: Callable[[], T]) -> Future[T]:
    """Waits that long for work that cannot be stopped. If it is late, it runs out unawaited."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    wait([future], min(max(seconds, 0), threading.TIMEOUT_MAX))
    return future


def write_frame(pipe: IO[bytes], kind: int, body: bytes, seconds: int = 0) -> None:
    header = _HEADER.pack(kind, seconds, len(body), zlib.crc32(body))
    for part in (header + zlib.crc32(header).to_bytes(4, "little"), body):
        rest = memoryview(part)
        while rest:
            rest = rest[pipe.write(rest) :]
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> tuple[int, bytes]:
    """An EOFError if the pipe ends, and a ValueError if the frame is damaged."""
    header = _read(pipe, _HEADER.size + 4)
    kind, _, size, crc = _HEADER.unpack_from(header)
    if zlib.crc32(header[:-4]) != int.from_bytes(header[-4:], "little"):
        raise ValueError(f"{header!r} is no reply")
    if zlib.crc32(body := _read(pipe, size)) != crc:
        raise ValueError("a reply arrived damaged")
    return kind, body


def _read(pipe: IO[bytes], size: int) -> bytes:
    chunks = []
    while size:
        chunks.append(pipe.read(min(size, 2**20)))
        if not chunks[-1]:
            raise EOFError
        size -= len(chunks[-1])
    return b"".join(chunks)


class Channel:
    """A request may take `patience` seconds, and none lasts beyond the moment `cutoff`."""

    def __init__(
        self, words: Sequence[str], version: str, environment: Mapping[str, str] | None = None
    ) -> None:
        self.patience, self.cutoff = PATIENCE, math.inf
        self._name, self._version, self._heard = f"`{shlex.join(words)}`", version, bytearray()
        self._has_greeted = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as the process.)
        try:
            self.process = subprocess.Popen(
                words,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for this process, and is no crash of that one.
            )
        except (OSError, ValueError) as error:
            self._log.close()
            needs_shell = not set(words[0]).isdisjoint("~$=")
            remedy = _NO_SHELL if needs_shell else "check the command"
            cause = getattr(error, "strerror", None) or error
            raise DeviceError(f"cannot start {self._name}: {cause}; {remedy}") from None
        self._owner = os.getpid()
        self._end = weakref.finalize(self, _end, self.process, self._log, self._owner)

    @property
    def is_stopped(self) -> bool:
        """In a forked child it is, since the pipes are the parent's."""
        return not self._end.alive or self._owner != os.getpid()

    def stop(self) -> str:
        """Ends the process, and gives the last line that it printed."""
        return self._end() or ""

    def call(self, kind: int, body: bytes) -> bytes:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests and replies
        if len(body) > MOST_BYTES:
            raise Fault("refused", "2 GiB or more cannot cross at once: use smaller shapes")
        if not self._has_greeted:
            self._await(START_SECONDS, lambda: self._greet(replies))
            self._has_greeted = True

        def exchange() -> tuple[int, bytes]:
            write_frame(requests, kind, body, math.ceil(min(self.patience, 2**30)) + 1)
            return read_frame(replies)

        outcome, reply = self._await(self.patience, exchange)
        if outcome == DONE:
            return reply
        if outcome != REFUSED:
            self.stop()
        raise Fault("refused" if outcome == REFUSED else "crashed", reply.decode(errors="replace"))

    def _greet(self, replies: IO[bytes]) -> None:
        heard = self._heard
        while not (heard.endswith(b"\n") and GREETING in heard):
            heard += _read(replies, 1)
            if len(heard) > _MOST_BANNER:
                raise DeviceError(f"{self._name} prints much, but starts no spv-agent: check it")
        version = heard.partition(GREETING)[2][:-1].decode(errors="replace")
        heard.clear()
        if version.endswith("\r"):
            raise DeviceError(f"{self._name} has a terminal: use `adb shell -T` or `ssh -T`")
        if version != self._version:
            raise DeviceError(
                f"{self._name} starts an agent of version {version!r}, not {self._version!r}: "
                "build it again from `spv-run --write-agent DIR`"
            )

    def _await(self, seconds: float, work: Callable[[], T]) -> T:
        seconds = min(seconds, self.cutoff - time.monotonic())
        try:
            if (future := within(seconds, work)).done():
                return future.result()
            verdict, what = "hung", f"gave no answer in {seconds:.0f} s"
        except (OSError, EOFError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            status = self.process.returncode
            verdict, what = (
                "crashed",
                "hung up" if status is None else f"ended with status {status}",
            )
        except ValueError as error:
            verdict, what = "crashed", f"mixes other output with the agent's ({error})"
        except BaseException:  # Such as Ctrl-C. Half a frame may be under way.
            self.stop()
            raise
        last_words = self.stop() or _last_line(bytes(self._heard))
        if self._version and not self._has_greeted:
            what = f"started no spv-agent, and {what}"
        raise Fault(verdict, f"{self._name} {what}" + f": {last_words}" * bool(last_words))


def _end(process: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> str:
    if owner != os.getpid():
        return ""
    with contextlib.suppress(OSError), process:  # Closes the pipes, and waits.
        if hasattr(os, "killpg") and process.returncode is None:  # A wrapper's children too.
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    with log:
        log.seek(0)
        return _last_line(log.read())


def _last_line(text: bytes) -> str:
    return "".join(text.decode(errors="replace").strip().splitlines()[-1:])[-300:]
