"""A bundle as a CMake project: the C library under the model's name, its tables, and an example.

The library's sources are in iree_spv/c. Their file names and symbols begin with NAME, which is
replaced, so that any number of models can be linked into one program.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from pathlib import Path

from iree_spv.bundle.c_tables import NONE, Conversions, Tables, tables_of
from iree_spv.bundle.c_text import row, string
from iree_spv.bundle.manifest import WEIGHTS, file_contents
from iree_spv.bundle.model import Bundle
from iree_spv.errors import BundleError

SOURCES = Path(__file__).parent.parent / "c"

# NAME.h would hide another header, or the target NAME would mean something else to CMake.
_RESERVED = re.compile(
    "assert|complex|ctype|endian|errno|features|fenv|float|inttypes|limits|locale|malloc|math|"
    "memory|signal|std(arg|bool|def|int|io|lib)|strings?|threads|time|wchar|vulkan|iree_spv.*|"
    "alloca|bundle|fcntl|unistd|windows|c|m|dl|rt|pthread|"
    "all|clean|debug|depend|general|help|install|optimized|package|private|public|test",
    re.IGNORECASE,
)
_WORDS_PER_LINE = 8
_MAX_RANK = 16  # As in iree_spv.h.
_ROW_TYPES = {  # Of the lists in `Tables`.
    "matrices": "struct {}_matrix_row",
    "buffers": "struct {}_buffer_row",
    "shaders": "struct {}_shader_row",
    "ranges": "struct {}_range_row",
    "dispatches": "struct {}_dispatch_row",
    "sizes": "struct {}_size_row",
    "numbers": "{}_number",
    "axes": "iree_spv_range",
    "ports": "struct {}_port_row",
    "setups": "struct {}_tables",
}


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise BundleError(
            f"{name!r} cannot name a C package: use a letter, then up to 63 letters, digits or _"
        )
    if _RESERVED.fullmatch(name):
        raise BundleError(
            f"C or CMake has a use for the name {name!r}: choose one like {'my_' + name!r}"
        )


def check_ports(bundle: Bundle, user: str, remedy: str) -> None:
    """Refuses what the library cannot run. `user` would have run it."""
    for group in bundle.allocations():
        if (it := bundle.buffers[group[0]]).kind not in ("input", "output"):
            continue
        if len(group) > 1:
            raise BundleError(f"{user} cannot hold a shader that works in place: {remedy}")
        if len(it.shape) > _MAX_RANK:
            raise BundleError(f"{it.name!r} has over {_MAX_RANK} axes: reshape it for {user}")


def named(text: str, name: str) -> str:
    return re.sub(r"\bNAME(?![A-Za-z])", name, text)


def c_package(bundle: Bundle, name: str, conversions: Conversions | None = None) -> dict[str, str]:
    """The files to add to the bundle's folder, by name. Only images need `conversions`."""
    check_name(name)
    check_ports(bundle, "a C package", "use --c-header")
    sources = (path for path in sorted(SOURCES.iterdir()) if path.suffix in (".c", ".h", ".txt"))
    files = {named(path.name, name): named(path.read_text("utf-8"), name) for path in sources}
    files[f"{name}_tables.c"] = _tables(bundle, name, conversions or {})
    if WEIGHTS not in file_contents(bundle):  # So that every model is created alike.
        files[WEIGHTS] = ""
    return files


def _tables(bundle: Bundle, name: str, conversions: Conversions) -> str:
    """The definition of NAME_get_package, after those of all that it points to."""
    files = {it.spirv: f"{it.name}.spv" for it in bundle.stored_shaders}
    tables = tables_of(bundle, conversions)
    used = {it.code for it in tables[0].shaders}
    files |= {it.spirv: it.name for it in conversions.values() if it.spirv in used}
    codes = {spirv: f"code_{number}" for number, spirv in enumerate(files)}
    sections = [
        "/* The model: its shaders and commands. Written by iree_spv. */",
        f'#include "{name}_internal.h"\n',
        *(
            f"/* {file} */\n" + _definition(f"uint32_t {codes[spirv]}[]", _words(spirv))
            for spirv, file in files.items()
        ),
    ]

    def spelled(value: object) -> str:
        match value:
            case Tables():
                fields = (
                    array(field, _ROW_TYPES[field], it) if isinstance(it, list) else spelled(it)
                    for field, it in value._asdict().items()
                )
                return "{" + ",\n   ".join(fields) + "}"
            case tuple():
                return row(*map(spelled, value or [0]))  # C99 has no empty initializer.
            case bytes():
                return codes[value]
            case str():
                return string(value)
        return "NULL" if value is None else "NONE" if value == NONE else str(value)

    def array(plural: str, row_type: str, rows: Sequence[object]) -> str:
        """Defines it, and gives its count and its name."""
        if not rows:
            return "0, NULL"
        lines = [spelled(it) for it in rows]
        symbol = f"{plural}_{len(sections)}"
        sections.append(_definition(f"{row_type.format(name)} {symbol}[]", lines))
        return f"{len(rows)}, {symbol}"

    variants = array("variants", _ROW_TYPES["setups"], tables)
    sections += [
        _definition(f"struct {name}_package package", [variants]),
        f"const struct {name}_package *{name}_get_package(void) {{ return &package; }}\n",
    ]
    return "\n".join(sections)


def _words(spirv: bytes) -> list[str]:
    words = list(map(hex, struct.unpack(f"<{len(spirv) // 4}I", spirv)))
    starts = range(0, len(words), _WORDS_PER_LINE)
    return [", ".join(words[k : k + _WORDS_PER_LINE]) for k in starts]


def _definition(declarator: str, lines: Sequence[str]) -> str:
    body = "".join(f"  {line},\n" for line in lines)
    return f"static const {declarator} = {{\n{body}}};\n"
