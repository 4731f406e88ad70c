"""Winograd's transforms are lowered as sums of sums."""

import numpy as np
import pytest

from iree_spv.compiler import Options, compile_graph, plan
from iree_spv.reference import evaluate
from iree_spv.schedule.model import Schedule, axis
from iree_spv.target import load_target
from tests.support.kernels import Fixed, elements, inputs_for, layer, run_poisoned


class ForInputs(Fixed):
    def schedule(self, dispatch, target):
        return self.given if dispatch.name.startswith("winograd_input") else None


def transform(a=6, **others):
    sizes = {"a": a, "b": 6, "i": 6, "j": 6} | others
    return Schedule(tuple(axis(name, register=size) for name, size in sizes.items()))


def test_an_input_tile_takes_fourteen_operations_a_row_and_a_column():
    options = Options(False, ForInputs(transform()), winograd="f4")
    kernel = plan(layer(pad=0, size=(10, 10)), load_target("lavapipe"), options).launches[0].kernel
    kinds = ("addf", "subf", "mulf", "multiply_add")
    assert sum(elements(kernel.body, kind) for kind in kinds) == 12 * 14


@pytest.mark.parametrize("changes", [{}, {"a": 2}, {"i": 3}, {"j": 8}, {"ic": 3}], ids=str)
def test_a_transform_is_right_however_much_of_it_is_unrolled(swiftshader, changes):
    graph, options = layer((7, 9)), Options(False, ForInputs(transform(**changes)), winograd="f4")
    inputs = inputs_for(graph)
    (found,) = run_poisoned(swiftshader, compile_graph(graph, swiftshader.target, options), inputs)
    np.testing.assert_allclose(found, evaluate(graph, inputs)[0], atol=1e-3)
