"""What the compiler does for a fixed size it also does for a range, and is right at its ends."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from iree_spv import reference, sizes
from iree_spv.bundle.requirements import requirements_of, shortfalls
from iree_spv.choose.entries import Entry, format_file
from iree_spv.compiler import Options, compile_graph, plan
from iree_spv.dtypes import DType
from iree_spv.errors import LimitError
from iree_spv.frontend.onnx import read_onnx
from iree_spv.runtime import Executable
from iree_spv.schedule.model import Role, Schedule, axis
from iree_spv.sizes import Dim, symbol
from iree_spv.strategy import CodegenStrategy
from iree_spv.target import load_target
from tests.support import needs
from tests.support.fully_convolutional import Net, denoiser, image
from tools.fuzz.interpret import interpret_plan
from tools.fuzz.shrink import FixedSchedules

AMPERE = load_target("nvidia-ampere")
H, W = symbol("h", Dim(1, 13, typical=8)), symbol("w", Dim(2, 40, typical=16))
TALL = symbol("h", Dim(8, 20))
SIDES = [symbol(name, Dim(4, 24, step=4, typical=16)) for name in "hw"]


def convolutions(n):
    y = n.op("BatchNormalization", n.conv("x", 16, 16), *n.random.random((4, 16)) + 0.5)
    return n.conv(n.op("Relu", y), 16, 16, 1)


def transposed(n):
    return n.conv("x", 4, 4, 4, [1] * 4, "ConvTranspose", strides=[2, 2])


def normalized(n):
    return n.op("InstanceNormalization", "x", *n.random.random((2, 4)))


def excited(n):
    gate = n.conv(n.op("Relu", n.conv(n.op("GlobalAveragePool", "x"), 4, 2, 1)), 2, 4, 1)
    return n.conv(n.op("Mul", "x", n.op("Sigmoid", gate)), 4, 4, 1)


def attention(n):
    scores = n.op("MatMul", "x", n.op("Transpose", "x", perm=[0, 1, 3, 2]))
    return n.op("MatMul", n.op("Softmax", n.op("Mul", scores, 0.1)), "x")


def graph_of(layers, *shape):
    n = Net()
    source = n.model(layers(n), inputs={"x": tuple(map(str, "nchw"))})
    return read_onnx(source).specialize([shape], {})


def inputs_of(graph):
    """At the typical size, and at each corner of the ranges."""
    (shape,) = (port.tensor.shape for port in graph.inputs)
    ends = [[(it.name, it.dim.values[k]) for k in (0, -1)] for it in sizes.symbols(*shape)]
    for values in (None, *map(dict, itertools.product(*ends))):
        yield image(*map(sizes.at(values), shape))


def assert_right(device, graph, options, target=None, tolerance=1e-4):
    bundle = compile_graph(graph, target or device.target, options)
    assert not shortfalls(requirements_of(bundle), target or device.target)
    with Executable(device, bundle) as executable:
        executable.poison()
        for x in inputs_of(graph):
            expected = reference.evaluate(graph, [x])
            assert_allclose(executable.run([x])[0], expected[0], tolerance, tolerance)
    return bundle


def outline(graph, target, options):
    return [
        (it.dispatch.name, len(it.dispatch.stages), sizes.typical(it.dispatch.flops))
        for it in plan(graph, target, options).launches
    ]


CASES = {
    "batch norm": (lambda: graph_of(convolutions, 1, 16, H, W), {}),
    "Winograd": (lambda: graph_of(convolutions, 1, 16, H, W), {"winograd": "f4"}),
    "half": (lambda: graph_of(convolutions, 1, 16, H, W), {"precision": "f16"}),
    "pools and phases": (lambda: read_onnx(denoiser()).specialize([(1, 3, *SIDES)], {}), {}),
    "transposed": (lambda: graph_of(transposed, 1, 4, H, W), {}),
    "norm": (lambda: graph_of(normalized, 1, 4, H, W), {}),
    "excited": (lambda: graph_of(excited, symbol("n", Dim(1, 3)), 4, H, W), {}),
    "attention": (lambda: graph_of(attention, 1, 2, W, 16), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_rewrites_and_fusions_are_those_of_the_typical_size(name, swiftshader):
    make, choices = CASES[name]
    graph, options = make(), Options(**choices)
    target = replace(swiftshader.target, rules="gpu")
    assert outline(graph, target, options) == outline(graph.at(), target, options)
    bundle = assert_right(swiftshader, graph, options, target, 2e-2 if name == "half" else 1e-4)
    for shader in bundle.shaders:  # Each divisor is a literal.
        assert set(re.findall(r"Op[US](?:Div|Mod|Rem) \S+ \S+ %(.)", shader.assembly)) <= {"i"}


@pytest.mark.parametrize(("case", "launches"), [("half", 2), ("attention", 1)])
def test_matrix_units_serve_a_range(case, launches):
    graph = CASES[case][0]()
    done = plan(graph, AMPERE, Options(precision="f16"))
    assert [it.schedule.has(Role.FRAGMENT) for it in done.launches] == [True] * launches
    for x in inputs_of(graph):
        assert_allclose(interpret_plan(done, [x])[0], reference.evaluate(graph, [x])[0], 0, 2e-2)


def test_quantized_layers_multiply_bytes(swiftshader):
    network = needs.module("tools.bench.networks").Network(
        lambda net: net.conv(net.pool(net.conv("image", 8)), 4), 3, (), ()
    )
    source = needs.module("tools.bench.quantized").quantize(network.build((8, 16)), "qdq")
    for dim in (
        it.type.tensor_type.shape.dim[3] for it in (*source.graph.input, *source.graph.output)
    ):
        dim.dim_param = "w"
    del source.graph.value_info[:]
    graph = read_onnx(source).specialize([(1, 3, 8, W)], {})
    products = [it.product for it in plan(graph, AMPERE).flow.dispatches if it.product]
    assert [it.stored for it in products] == [DType.i8] * 2
    assert_right(swiftshader, graph, Options(), tolerance=0.05)


def test_parts_of_a_reduction_may_be_empty(swiftshader):
    graph = graph_of(normalized, 1, 4, H, W)
    (whole,) = plan(graph, AMPERE).flow.dispatches
    loops = tuple(loop.name for loop in whole.reduction_loops)
    parts = FixedSchedules({whole.signature: Schedule((axis(loops, workgroup=5, invocation=4),))})
    bundle = assert_right(swiftshader, graph, Options(strategy=parts))
    assert [it.name.rpartition("_")[0][-7:] for it in bundle.dispatches][1:] == ["combine"]


def test_a_strategy_tiles_the_typical_size(swiftshader):
    strategy = CodegenStrategy().tile("workgroup", oc=8, oh=2, ow=4).vectorize().promote().peel()
    graph = graph_of(lambda n: n.conv("x", 4, 8), 1, 4, TALL, symbol("w", Dim(9, 40, typical=16)))
    (ours,), (fixed,) = (
        assert_right(swiftshader, it, Options(strategy=strategy)).dispatches
        for it in (graph, graph.at())
    )
    assert ours.config == fixed.config and ours.config["peel"]


def test_an_entry_tuned_at_the_typical_size_serves_the_range(tmp_path):
    """Only there is each fragment whole, so the epilogue has to leave the matrices."""
    graph = graph_of(lambda n: n.op("MatMul", "x", n.random.random((16, 16))), 1, 1, W, 16)
    (fixed,) = plan(graph.at(), AMPERE, Options(precision="f16")).launches
    tuned = replace(fixed.schedule, in_matrix=True, prefetch=False)
    loops = tuple(fixed.dispatch.extents.items())
    entry = Entry(fixed.dispatch.signature, AMPERE.name, loops=loops, schedule=tuned)
    (path := tmp_path / "entries.json").write_text(format_file([entry]))
    for own, expected in ((graph.at(), tuned), (graph, replace(tuned, in_matrix=False))):
        (launch,) = plan(own, AMPERE, Options(path, precision="f16")).launches
        assert (launch.source, launch.schedule) == ("configs", expected)


@pytest.mark.parametrize("limit", [{"max_workgroup_count": (3, 2, 1)}, {"max_buffer_range": 8192}])
def test_limits_are_kept_at_the_largest_size(limit, swiftshader):
    graph = graph_of(lambda n: n.conv(n.conv("x", 1, 8), 8, 1), 1, 1, TALL, W)
    target = replace(swiftshader.target, **limit)
    assert shortfalls(requirements_of(compile_graph(graph, swiftshader.target)), target)
    assert_right(swiftshader, graph, Options(), target)


def test_a_range_too_wide_to_be_cut_is_refused():
    graph = graph_of(lambda n: n.conv("x", 1, 8), 1, 1, symbol("h", Dim(1, 900)), 16)
    with pytest.raises(LimitError, match=r"'conv0'.* raise the smallest"):
        plan(graph, replace(AMPERE, max_buffer_range=8192))


@pytest.mark.parametrize("most", [40, 2**22])
def test_a_division_by_a_size_is_exact(most, swiftshader):
    """The small range takes a single multiplication, and the large one a correction too."""
    n = Net()
    flat = n.op("Reshape", n.op("Transpose", "x", perm=[1, 0]), [-1])
    source = read_onnx(n.model(flat, inputs={"x": ("h", "w")}))
    graph = source.specialize([(symbol("h", Dim(2, most, typical=5)), 3)], {})
    with Executable(swiftshader, compile_graph(graph, swiftshader.target)) as executable:
        for rows in (2, 3, 7, 32, 37, min(most, 300_007)):
            x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
            assert np.array_equal(executable.run([x])[0], x.T.ravel())
