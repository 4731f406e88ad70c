"""Models of one input, `x` of any length, that also compute from its positions."""

import numpy as np

from tests.support.onnx_text import parsed

_POSITIONS = """s = Shape (x)  n = Gather (s, zero)  e = Cast <to = 1> (n)
    r = Range (none, e, unit)  w = Sin (r)  """
_CONSTANTS = {"zero": np.int64(0), "first": np.int64([0]), "second": np.int64([1])}
_CONSTANTS |= {"none": 0.0, "unit": 1.0}

MODELS = {
    "a scan": "c = CumSum (w, zero)  y = Add (x, c)",
    "a function": "y = Add (x, w)",
    "a scalar": "m = ReduceMean (r)  y = Mul (x, m)",
    "a softmax": "p = Softmax (w)  y = Mul (x, p)",
    "a result": "y = CumSum (w, zero)",
    "a part of a concat": "p = Softmax (x)  c = CumSum (w, zero)  y = Concat <axis = 0> (p, c)",
    "read early and late": "a = Add (x, w)  b = CumSum (a, zero)  c = Softmax (b)  "
    "d = CumSum (c, zero)  y = Mul (d, w)",
    "a matrix": "a = Unsqueeze (w, first)  b = Unsqueeze (w, second)  c = Add (a, b)  "
    "d = Softmax (c)  y = MatMul (d, x)",
}


def with_positions(nodes):
    """The nodes may read `r`, the positions, and `w`, their sines."""
    return parsed(_POSITIONS + nodes, {"x": ("n",)}, _CONSTANTS)
