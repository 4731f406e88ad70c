"""The NumPy reference: what a graph means, and whether another answer agrees with it."""

from iree_spv.reference.comparison import compare, relative_error
from iree_spv.reference.graphs import evaluate, evaluate_all
from iree_spv.reference.ops import evaluate_op

__all__ = ["compare", "evaluate", "evaluate_all", "evaluate_op", "relative_error"]
