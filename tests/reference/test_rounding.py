import numpy as np
import pytest

from iree_spv.reference.verdict import judge
from tests.support.onnx_models import model, node, run_reference, specialize

X = np.linspace(-5, 5, 600, dtype="f4")
STEP = np.float32(0.05)


@pytest.mark.parametrize(("result", "step"), [("y", STEP), ("q", np.uint8(1))])
def test_a_few_single_steps_pass_and_nothing_more(result, step):
    nodes = [node("QuantizeLinear", "x,s,z", "q"), node("DequantizeLinear", "q,s,z")]
    proto = model(nodes, {"x": X}, {"s": STEP, "z": np.uint8(120)}, result)
    graph, (right,) = specialize(proto, [X]), run_reference(proto, [X])

    def passes(where, steps, tolerance=None):
        got = right.copy()
        got[where] += step * steps
        return judge(graph, [X], [got], tolerance)[0] == []

    assert passes(slice(None, None, 20), 1)
    assert not passes(7, 2)
    assert not passes(slice(None), 1)
    assert not passes(7, 1, tolerance=0)
