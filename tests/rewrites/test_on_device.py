"""Rewritten graphs through the rest of the compiler, against the graph as it was written."""

import numpy as np
import pytest

from iree_spv import compiler, reference
from iree_spv.errors import SourceError
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Input
from iree_spv.rewrites import normalize
from iree_spv.runtime import Executable
from tests.support.graphs import arguments, convolution, f32, graph_of, random_op, zero_pad


def run_and_compare(device, graph, tolerance, **options):
    bundle = compiler.compile_graph(graph, device.target, compiler.Options(**options))
    arrays = arguments(graph)
    with Executable(device, bundle) as executable:
        executable.poison()
        pairs = zip(executable.run(arrays), reference.evaluate(graph, arrays), strict=True)
    for actual, expected in pairs:
        assert reference.compare(actual, expected, tolerance) is None, graph
    return bundle


def layer(layout):
    """Pad, convolution, batch normalisation and ReLU."""
    rng, is_last = np.random.default_rng(0), layout == "nhwc"
    image = Input((2, 9, 7, 5) if is_last else (2, 5, 9, 7), f32)
    shapes = [(3, 3, 5, 6), 6, 6] if is_last else [(6, 5, 3, 3), (6, 1, 1), (6, 1, 1)]
    weights, *affine = (build.constant(rng.standard_normal(s, np.float32)) for s in shapes)

    def finish(x, scale, shift):
        normalised = expr.apply("addf", expr.apply("mulf", x, scale), shift)
        return expr.apply("maximumf", normalised, expr.const(0, f32))

    padded = zero_pad(image, [int(axis in "hw") for axis in layout])
    return graph_of(build.elementwise(finish, convolution(padded, weights, None, layout), *affine))


@pytest.mark.parametrize(("layout", "mode"), [("nhwc", "f2"), ("nchw", "f4"), ("nhwc", "f6")])
def test_a_winograd_layer_is_three_dispatches(swiftshader, layout, mode):
    assert len(run_and_compare(swiftshader, layer(layout), 3e-5, winograd=mode).dispatches) == 3


def test_f16_operands(device):
    run_and_compare(device, layer("nhwc"), 2e-3, precision="f16")


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_random_ops(swiftshader, count):
    ran = 0
    for seed in range(count):
        graph = graph_of(*random_op(np.random.default_rng(seed), overrun=False).results)
        try:
            normalize(graph)
        except SourceError:
            continue
        run_and_compare(swiftshader, graph, 0)
        ran += 1
    assert ran > 0.9 * count
