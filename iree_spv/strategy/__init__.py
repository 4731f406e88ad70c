"""A user's strategy: steps that rewrite ops and choose their schedules, ahead of every rule."""

from iree_spv.strategy.builder import CodegenStrategy
from iree_spv.strategy.report import Outcome, Report
from iree_spv.strategy.steps import OpView

__all__ = ["CodegenStrategy", "OpView", "Outcome", "Report"]
