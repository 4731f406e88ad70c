"""Compiling for one patch: which inputs are cut, and how far neighbouring patches overlap."""

from iree_spv.patching.plan import PatchedModel

__all__ = ["PatchedModel"]
