"""Rewrites a kernel until every operation is one that the target computes as MLIR means it."""

from iree_spv.spirv.legalise.driver import legalise

__all__ = ["legalise"]
