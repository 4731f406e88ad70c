"""Reads the opcodes and the loops out of the machine code that NVK, RADV and Turnip list."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# NVIDIA's opcodes, then Adreno's, then AMD's.
_PRODUCT = re.compile(
    r"ffma|hfma2|hmma|imma|idp|mad\.f|dp4acc|v_(dual_|pk_)?(fma|mac|mad_f)|v_wmma|v_dot"
)
_HALF = re.compile(r"f16|hfma|hmma")
# Not the kernel's work: padding, NVK's copies around matrix instructions, AMD's scheduling hints.
_UNCOUNTED = re.compile(r"nop$|mov$|s_delay_alu|s_wait|s_clause")


@dataclass(frozen=True)
class Code:
    """Opcodes. `hot_loop` has the most products, and is the whole shader if it has no loop."""

    whole: list[str]
    hot_loop: list[str]


def products(opcodes: list[str]) -> list[str]:
    """The multiply-adds, dot products and matrix instructions."""
    return [opcode for opcode in opcodes if _PRODUCT.match(opcode)]


def is_half(opcode: str) -> bool:
    return bool(_HALF.search(opcode))


def parse(listings: Mapping[str, str]) -> Code | None:
    """None if the driver lists no machine code that can be read here."""
    for name, reader in READERS.items():
        if name in listings:
            whole, loops = reader(listings[name])
            hot = min(loops or [whole], key=lambda loop: (-len(products(loop)), len(loop)))
            return Code(_counted(whole), _counted(hot))
    return None


def _counted(opcodes: list[str]) -> list[str]:
    return [opcode for opcode in opcodes if not _UNCOUNTED.match(opcode)]


def _read_blocks(text: str) -> tuple[list[str], list[list[str]]]:
    """NVK lists basic blocks with their predecessors: `block 3 L7 [2, 4] -> {`."""
    opcodes: dict[int, list[str]] = {}
    predecessors: dict[int, list[int]] = {}
    current: list[str] | None = None
    for line in text.splitlines():
        if head := re.match(r"block\S* (\d+) \S+ \[(.*?)\]", line):
            current = opcodes[int(head[1])] = []
            predecessors[int(head[1])] = list(map(int, re.findall(r"\d+", head[2])))
        elif line.startswith("}"):
            current = None
        elif current is not None:  # As in `@p0 r1 = iadd3 r2 r3 // delay=1`.
            words = line.partition("//")[0].rpartition(" = ")[2].split()
            current += [word for word in words if not word.startswith("@")][:1]
    loops = []
    for header, sources in predecessors.items():
        # A natural loop: all blocks that reach a back edge without passing the header.
        if frontier := {source for source in sources if source >= header}:
            body = {header}
            while frontier := frontier - body:
                body |= frontier
                frontier = {source for block in frontier for source in predecessors[block]}
            loops.append([opcode for block in sorted(body) for opcode in opcodes[block]])
    return [opcode for block in opcodes.values() for opcode in block], loops


def _read_labels(text: str) -> tuple[list[str], list[list[str]]]:
    """RADV and Turnip list labels and instructions. A branch to an earlier label ends a loop."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in text.splitlines():
        # Adreno puts flags first, as in `(sy)(rpt3) mad.f32`, which runs four times.
        parts = re.match(r"\s*((?:\(\w+\) ?)*)([^;]*)", line)
        assert parts
        flags, instruction = parts[1], parts[2].strip()
        if instruction.endswith(":"):
            labels[instruction[:-1]] = len(opcodes)
        elif instruction and not instruction.startswith("@"):
            times = 1 + sum(map(int, re.findall(r"rpt(\d)", flags)))
            opcodes += [issued.split()[0] for issued in instruction.split("::")] * times  # Dual.
            if (start := labels.get(instruction.split()[-1].removeprefix("#"))) is not None:
                loops.append(opcodes[start:])
    return opcodes, loops


# By the name of the listing: all opcodes, and those of each loop.
READERS: dict[str, Callable[[str], tuple[list[str], list[list[str]]]]] = {
    "NAK assembly": _read_blocks,
    "Assembly": _read_labels,
    "IR3 Assembly": _read_labels,
}
