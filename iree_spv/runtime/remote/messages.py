"""The bodies of the agent's requests and replies, as c/agent/agent.h describes them."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from iree_spv.runtime.remote.channel import Channel, Fault

# As the handlers in agent_main.c.
Kind = enum.IntEnum(
    "Kind", "LIST QUERY MATRICES OPEN STORE COMPILE LOAD FORGET BIND WRITE POISON RUN READ", start=0
)


def encode(value: object) -> Iterator[bytes | memoryview]:
    """A row of the tables is its fields in order. Any other sequence has its length first."""
    if isinstance(value, str) or value is None:
        value = (value or "").encode(errors="replace")
    if isinstance(value, bytes | memoryview):
        yield from (*encode(len(value)), value)
    elif isinstance(value, tuple | list):
        yield from () if hasattr(value, "_fields") else encode(len(value))
        for item in value:
            yield from encode(item)
    else:
        yield int(value).to_bytes(8, "little", signed=True)  # type: ignore[call-overload]


class Reply:
    def __init__(self, body: bytes) -> None:
        self.rest = memoryview(body)

    def number(self) -> int:
        return int.from_bytes(self._take(8), "little", signed=True)

    def data(self) -> memoryview:
        return self._take(self.number())

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.rest):
            raise Fault("crashed", "the agent's reply is cut short")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


def ask(channel: Channel, kind: Kind, *values: object) -> Reply:
    return Reply(channel.call(kind, b"".join(part for it in values for part in encode(it))))
