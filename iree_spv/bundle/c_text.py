"""Values as C spells them."""

from __future__ import annotations

import zlib

from iree_spv.bundle.manifest import Chunks
from iree_spv.bundle.model import Buffer


def row(*values: object) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def string(text: str) -> str:
    """A C literal of any text. A question mark could start a trigraph."""
    data = text.encode(errors="backslashreplace")
    plain = (chr(it) if 32 <= it < 127 and chr(it) not in '"\\?' else f"\\{it:03o}" for it in data)
    return '"' + "".join(plain) + '"'


def element_type(buffer: Buffer) -> str:
    return f"u{buffer.dtype}" if buffer.numpy_dtype.kind == "u" else str(buffer.dtype)


def size_and_crc32(chunks: Chunks) -> tuple[int, str]:
    size = checksum = 0
    for chunk in chunks:
        size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return size, f"{checksum:#010x}"
