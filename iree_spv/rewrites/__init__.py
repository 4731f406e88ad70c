"""Pure passes from graph to graph. Each keeps the signature, and the values up to rounding.

A function named `*_op` rewrites one op: it returns the tensors that replace the op's results, or
the reason why it does not apply.
"""

from iree_spv.rewrites.amplification import mark_amplified
from iree_spv.rewrites.constants import fold_constants
from iree_spv.rewrites.decomposition import decompose, decompose_op
from iree_spv.rewrites.denormals import guard_denormals
from iree_spv.rewrites.generic import generalize, generalize_op, interchange, interchange_op
from iree_spv.rewrites.inexact import mark_inexact
from iree_spv.rewrites.normal_form import normalize
from iree_spv.rewrites.phases import remaining_work, split_phases
from iree_spv.rewrites.precision import check_precision, lower_precision
from iree_spv.rewrites.quantized import lower_quantized
from iree_spv.rewrites.scales import fold_scales
from iree_spv.rewrites.starts import defer_large_starts
from iree_spv.rewrites.statistics import share_statistics
from iree_spv.rewrites.winograd import ConvolutionShape, apply_winograd, winograd_op
from iree_spv.rewrites.winograd_selection import WinogradMode, select_winograd

__all__ = [
    "ConvolutionShape",
    "WinogradMode",
    "apply_winograd",
    "check_precision",
    "decompose",
    "decompose_op",
    "defer_large_starts",
    "fold_constants",
    "fold_scales",
    "generalize",
    "generalize_op",
    "guard_denormals",
    "interchange",
    "interchange_op",
    "lower_precision",
    "lower_quantized",
    "mark_amplified",
    "mark_inexact",
    "normalize",
    "remaining_work",
    "select_winograd",
    "share_statistics",
    "split_phases",
    "winograd_op",
]
