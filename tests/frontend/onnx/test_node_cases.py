"""The onnx package's own node tests, for every op that has a converter.

A case passes, or is refused for a reason listed here. It never gives a wrong value or crashes.
"""

import re
import warnings
from collections import Counter

import numpy as np
import pytest

from tests.support import needs

onnx = needs.module("onnx")

from iree_spv import onnx_backend, reference  # noqa: E402
from iree_spv.errors import Error  # noqa: E402
from iree_spv.frontend.onnx import read_onnx  # noqa: E402
from iree_spv.frontend.onnx.converters import CONVERTERS  # noqa: E402
from iree_spv.sizes import Dim  # noqa: E402
from tests.support import ranges  # noqa: E402
from tests.support.onnx_models import run_reference  # noqa: E402

# Those of the sequences are in test_control.py, and the pool's in test_signals_and_regions.py.
WITHOUT_A_CASE = {
    "SequenceErase",
    "ConcatFromSequence",
    "MaxRoiPool",
}
FINE = ("passed", "type", "setting")
UNSUPPORTED_TYPE = re.compile(
    r"the type \w+ is not supported|only tensors are supported|f64|four bits"
)
UNSUPPORTED_SETTING = re.compile(
    "training_mode|dilations with ceil_mode and count_include_pad|Range.*its trip count"
)
# Their results hold the rounding errors of ONNX's reference, beyond the cases' own tolerance.
ROUNDED_ON_THE_WAY = re.compile("test_dft|test_stft|test_attention.*bf16")


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    return [case for case in every if op_types(case.model.graph) <= set(CONVERTERS)]


def op_types(graph):
    branches = [given.g for node in graph.node for given in node.attribute]
    return {node.op_type for node in graph.node}.union(*map(op_types, branches))


def single_nodes(cases):
    return [case for case in cases if "expanded" not in case.name]


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else value


def assert_within_case_tolerance(case, got, wanted):
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, wanted)
    elif ROUNDED_ON_THE_WAY.match(case.name):
        assert_within_type_tolerance(case, got, wanted)
    else:
        # Some cases ask for less than one step of bf16.
        rtol = max(case.rtol, 2**-7 * (got.dtype.name == "bfloat16"))
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)


def assert_within_type_tolerance(case, got, wanted):
    """For expansions, whose results were worked out without the roundings between their nodes."""
    assert reference.compare(got, wanted) is None


def outcome(case, run, assert_close):
    """One of `FINE`, or what went wrong."""
    ((inputs, expected),) = case.data_sets
    try:
        actual = run(case.model, [as_array(value) for value in inputs])
    except Error as error:
        if UNSUPPORTED_TYPE.search(str(error)):
            return "type"
        is_listed = UNSUPPORTED_SETTING.search(str(error))
        return "setting" if is_listed else f"{case.name} is refused: {error}"
    except Exception as error:
        return f"{case.name} crashes: {error!r}"
    try:
        for got, wanted in zip(actual, map(np.asarray, map(as_array, expected)), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            assert_close(case, got, wanted)
    except AssertionError as error:
        return f"{case.name} is wrong: {' '.join(str(error).split())[:400]}"
    return "passed"


def check(cases, run, assert_close=assert_within_case_tolerance):
    outcomes = [outcome(case, run, assert_close) for case in cases]
    passed, types, settings = map(outcomes.count, FINE)
    print(f"{passed} passed; refused: {types} for their types, {settings} for their settings")
    faults = [text for text in outcomes if text not in FINE]
    assert not faults, "\n".join(faults)
    assert passed >= 0.95 * (passed + settings) > 0


def on(device):
    return lambda model, inputs: onnx_backend.run_model(model, inputs, vulkan_device=device)


def test_every_op_has_a_case(cases):
    standard = {op for op in CONVERTERS if "." not in op}
    untested = standard.difference(*[op_types(case.model.graph) for case in cases])
    assert untested == WITHOUT_A_CASE


def test_through_the_reference(cases):
    check(single_nodes(cases), run_reference)


def test_functions_expanded_into_many_nodes_through_the_reference(cases):
    expanded = [case for case in cases if "expanded" in case.name]
    check(expanded, run_reference, assert_within_type_tolerance)


def test_with_a_range_on_every_axis(cases):
    """At both ends of what is left of the ranges, the graph is that of the fixed size."""
    counts, passed = Counter(), 0
    for case in single_nodes(cases):
        op, ((inputs, _),) = case.model.graph.node[-1].op_type, case.data_sets
        counts[op] += 1
        if counts[op] > (40 if op == "Resize" else 2):
            continue
        try:
            model, arrays = read_onnx(case.model), [np.asarray(as_array(it)) for it in inputs]
            contents = {k: arrays[k] for k, it in enumerate(model.parameters) if it.decides_shapes}
            shapes = [
                it.shape
                if k in contents or not it.size
                else [Dim(1, n + 5, typical=n) for n in it.shape]
                for k, it in enumerate(arrays)
            ]
            graph = ranges.fitted(model, *shapes, contents=contents, lenient=True)
        except Error:
            continue

        def stretched(sample, arrays=arrays):
            return list(map(np.resize, arrays, [it.tensor.shape for it in sample.inputs]))

        ranges.assert_agrees(graph, ranges.at_fixed_sizes(model, contents), stretched, 2)
        passed += 1
    assert passed > 280


def test_on_swiftshader(cases, swiftshader):
    numerous = re.compile("test_(attention|linear_attention|logcumsumexp)")
    chosen = [
        x for k, x in enumerate(single_nodes(cases)) if k % 8 == 0 or not numerous.match(x.name)
    ]
    check(chosen, on(swiftshader))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["swiftshader", "lavapipe-system", "lavapipe"])
def test_all_on_each_driver(cases, open_driver, name):
    check(single_nodes(cases), on(open_driver(name)))
