"""Tokens, cut on demand from the bytes of a source, and the places that messages name.

Nothing here copies a long stretch of the source: strings and bracketed text are found by offset.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from iree_spv.errors import SourceError

T = TypeVar("T")

MAX_NESTING = 64
_SHOWN = 100  # Bytes of a line that a message shows on each side of a fault.

_TOKEN = re.compile(
    rb"""(?:\s+|//[^\n\r]*)*+
    ( [A-Za-z_][\w$.]* | %[\w$.-]+(?:\#\d{1,9})? | \{-\# | \#-\} | [\#!@^][\w$.-]+
    | 0x[0-9A-Fa-f]+ | \d+(?:\.\d*)?(?:[eE][-+]?\d+)? | -> | =>
    | [\xc0-\xff][\x80-\xbf]* | . | )""",
    re.VERBOSE | re.DOTALL,
)
_STRING = re.compile(rb'"((?:[^"\\\n]++|\\.)*+)"')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_BRACKETS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class PlacedError(SourceError):
    """An error whose message already names its place."""


@dataclass(frozen=True)
class Place:
    """A position in a source. It keeps a piece of its line, so that the source can be freed."""

    location: str
    before: bytes
    after: bytes

    def error(self, message: str) -> PlacedError:
        before = _printable(self.before).lstrip()
        line = before + _printable(b"".join(self.after.splitlines()[:1]))
        return PlacedError(f"{self.location}: {message}\n  {line}\n  {' ' * len(before)}^")


class Cursor:
    """The current token of a source. A string's token is its opening quote; "" is the end."""

    def __init__(self, data: bytes, name: str) -> None:
        self.data = data
        self.name = name
        self.depth = 0
        self._counted = (0, 1, 0)  # An offset, its line, and where that line starts.
        self.seek(3 if data.startswith(b"\xef\xbb\xbf") else 0)

    def seek(self, offset: int) -> None:
        found = _TOKEN.match(self.data, offset)
        assert found is not None
        self.previous_end = offset
        self.start, self.end = found.span(1)
        if self.end - self.start > 4000:
            raise self.error("a name or number is longer than 4000 characters")
        self.token = found[1].decode(errors="replace")

    def advance(self) -> str:
        token = self.token
        self.seek(self.end)
        return token

    def accept(self, *tokens: str) -> bool:
        found = self.token in tokens
        if found:
            self.seek(self.end)
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(f"'{token}'")

    def word(self, what: str) -> str:
        """A bare identifier, or a string that stands for one."""
        if self.token == '"':
            return self.string()
        if not (self.token[:1].isalpha() or self.token[:1] == "_") or not self.token.isascii():
            raise self.expected(what)
        return self.advance()

    def integer(self) -> int:
        start = self.start
        sign = -1 if self.accept("-") else 1
        if not re.fullmatch(r"[0-9]+|0x\w+", self.token):
            raise self.expected("an integer")
        value = sign * int(self.token, 16 if "x" in self.token else 10)
        if not -(2**63) <= value < 2**63:
            raise self.error("expected an integer of at most 64 bits", start)
        self.advance()
        return value

    def raw_string(self) -> memoryview:
        """What stands between the quotes, escapes and all."""
        if self.token != '"':
            raise self.expected("a string")
        start, end = self.start, self._string_end(self.start)
        self.seek(end)
        return memoryview(self.data)[start + 1 : end - 1]

    def string(self) -> str:
        return unescape(self.raw_string())

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def bracketed(self, opening: str, item: Callable[[], T]) -> list[T]:
        """A list between brackets, which may be empty."""
        closing = _BRACKETS[opening]
        self.expect(opening)
        with self.nested():
            items = [] if self.token == closing else self.separated(item)
        if not self.accept(closing):
            raise self.expected(f"',' or '{closing}'")
        return items

    def skip_brackets(self) -> memoryview:
        """Pass over the bracket at the cursor and all up to its partner; return what is between."""
        first, opening, closing = self.start, self.token, _BRACKETS[self.token]
        # Matching the stretch before a mark is several times faster than searching for the mark.
        marks = re.compile(
            rf'[^\{opening}\{closing}"/]*+(//[^\n\r]*|>=(?=\s*\d)|.)'.encode(), re.DOTALL
        )
        offset, depth = self.end, 1
        while depth:
            mark = marks.match(self.data, offset)
            if mark is None:
                raise self.error(f"expected '{closing}' for this, found the end of the file", first)
            offset = self._string_end(mark.start(1)) if mark[1] == b'"' else mark.end()
            if not self.data.startswith((b"->", b"<="), mark.start(1) - (mark[1] == b">")):
                depth += (mark[1] == opening.encode()) - (mark[1] == closing.encode())
        self.seek(offset)
        return memoryview(self.data)[first + 1 : offset - 1]

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self.depth >= MAX_NESTING:
            raise self.error(f"nesting is deeper than the limit of {MAX_NESTING}")
        self.depth += 1
        yield
        self.depth -= 1

    def place(self, offset: int | None = None) -> Place:
        """The place of an offset or of the token. Lines are counted on from the last place."""
        offset = self.start if offset is None else offset
        known, line, line_start = self._counted
        if offset >= known:
            line += self.data.count(b"\n", known, offset)
            line_start = self.data.rfind(b"\n", known, offset) + 1 or line_start
        else:
            line -= self.data.count(b"\n", offset, known)
            line_start = self.data.rfind(b"\n", 0, offset) + 1
        self._counted = (offset, line, line_start)
        before = self.data[max(line_start, offset - _SHOWN) : offset]
        location = f"{self.name}:{line}:{offset - line_start + 1}"
        return Place(location, before, self.data[offset : offset + _SHOWN])

    def error(self, message: str, offset: int | None = None) -> PlacedError:
        return self.place(offset).error(message)

    def expected(self, what: str) -> PlacedError:
        found = {"": "the end of the file", '"': "a string"}.get(self.token, repr(self.token[:40]))
        return self.error(f"expected {what}, found {found}")

    def _string_end(self, start: int) -> int:
        end = self.data.find(b'"', start + 1) + 1
        if end and all(self.data.find(byte, start, end) < 0 for byte in (b"\\", b"\n")):
            return end  # The quick way, for megabytes of hex.
        found = _STRING.match(self.data, start)
        if found is None:
            raise self.error("expected this string to end on its line", start)
        return found.end()


def unescape(raw: bytes | memoryview) -> str:
    def character(escape: re.Match[bytes]) -> bytes:
        if len(escape[1]) == 2:
            return bytes([int(escape[1], 16)])
        return {b"n": b"\n", b"t": b"\t"}.get(escape[1], escape[1])

    return _ESCAPE.sub(character, bytes(raw)).decode(errors="replace")


def _printable(piece: bytes) -> str:
    """Text in which nothing can steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in piece.decode(errors="replace"))
