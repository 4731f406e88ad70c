"""Write shaders/NAME.spvasm for each shaders/NAME.mlir: `python -m tools.update_gallery`."""

from __future__ import annotations

import re
from pathlib import Path

import iree_spv

GALLERY = Path(__file__).resolve().parent.parent / "shaders"


def assembly_for(source: Path) -> str:
    """The one kernel of an example, for the target that its `// target:` line names."""
    text = source.read_text(encoding="utf-8")
    (target,) = re.findall(r"^// target: (\S+)$", text, re.MULTILINE)
    (dispatch,) = iree_spv.compile(text, target=target, tuned=False).dispatches
    return dispatch.assembly


if __name__ == "__main__":
    for example in sorted(GALLERY.glob("*.mlir")):
        example.with_suffix(".spvasm").write_text(assembly_for(example), encoding="utf-8")
