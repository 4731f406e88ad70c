"""Values as C spells them."""

from __future__ import annotations


def row(*values: object) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def string(text: str) -> str:
    """A C literal of any text. A question mark could start a trigraph."""
    data = text.encode(errors="backslashreplace")
    plain = (chr(it) if 32 <= it < 127 and chr(it) not in '"\\?' else f"\\{it:03o}" for it in data)
    return '"' + "".join(plain) + '"'
