"""From a kernel to SPIR-V: legalise, place, emit assembly, then assemble and validate it."""

from iree_spv.spirv.emitter import Module, comment, emit
from iree_spv.spirv.tools import (
    INSTALL_TOOLS,
    assemble,
    supports_cooperative_matrix,
    tool_digests,
    tool_versions,
    validate,
)

__all__ = [
    "INSTALL_TOOLS",
    "Module",
    "assemble",
    "comment",
    "emit",
    "supports_cooperative_matrix",
    "tool_digests",
    "tool_versions",
    "validate",
]
