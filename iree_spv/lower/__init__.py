"""Levels 2 and 3: one lowering from a dispatch and its schedule to a kernel, for every op."""

from iree_spv.lower.kernel import Lowered, lower
from iree_spv.lower.packing import Packing

__all__ = ["Lowered", "Packing", "lower"]
