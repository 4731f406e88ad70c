"""ONNX's standard interface."""

import numpy as np
import pytest

from iree_spv.errors import InputError
from tests.support import needs
from tests.support.onnx_models import model, node

backend = needs.module("iree_spv.onnx_backend")

A, B = np.array([5, 7], np.float32), np.array([1, 2], np.float32)


def test_a_prepared_model_takes_a_list_or_a_dict(swiftshader):
    nodes = [node("Sub", "a,b", "difference"), node("Neg", "a", "minus:0")]
    proto = model(nodes, {"a": A, "b": B}, outputs="difference,minus:0")
    prepared = backend.prepare(proto, vulkan_device=swiftshader)
    assert [y.tolist() for y in prepared.run([A, B])] == [[4, 5], [-5, -7]]
    assert prepared.run({"b": A, "a": B})["minus:0"].tolist() == [-1, -2]
    with pytest.raises(InputError, match=r"the inputs are \['a', 'b'\]"):
        prepared.run({"a": A})


def test_run_node(swiftshader):
    (y,) = backend.run_node(node("Clip", "x,,top"), [A, np.float32(6)], vulkan_device=swiftshader)
    assert y.tolist() == [5, 6]
    old = node("Clip", "x", min=6.0)
    assert backend.run_node(old, [A], opset_version=9, vulkan_device=swiftshader)[0].tolist() == [
        6,
        7,
    ]


def test_compatibility():
    relu = model([node("Relu", "a")], {"a": A})
    assert backend.is_compatible(relu)
    assert not backend.is_compatible(relu, "CUDA")
    assert not backend.is_compatible(model([node("Det", "a")], {"a": A}))
    assert not backend.is_compatible(model([node("Cast", "a", to=8)], {"a": A}))
    with pytest.raises(InputError, match="device must be 'CPU'"):
        backend.prepare(relu, "CUDA")
