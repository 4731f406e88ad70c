"""Sources with ranges of sizes: the graph is right at every size that it keeps, or is refused."""

from functools import partial

import numpy as np
import pytest

import iree_spv
from iree_spv import frontend, ops, reference
from iree_spv.errors import InputError, RangeError
from iree_spv.frontend.fitting import fit
from iree_spv.sizes import Dim
from tests.patching import test_plan, test_proof
from tests.patching.test_proof import branch, length, resized, scaled_length
from tests.support.fully_convolutional import Net, denoiser, image
from tests.support.onnx_models import run_onnxruntime
from tests.support.onnx_text import parsed
from tests.support.ranges import assert_agrees, at_fixed_sizes, fitted, ranges_of


def check(proto, *shapes, lenient=False, count=6):
    graph = fitted(frontend.read(proto), *shapes, lenient=lenient)
    assert_agrees(graph, partial(run_onnxruntime, proto), count=count)
    return graph


def line(layers, dim, **options):
    """The sizes that are left for a network on one axis."""
    n = Net(1)
    return ranges_of(check(n.model(layers(n)), (1, 2, dim), **options))["x.shape[2]"]


@pytest.mark.parametrize("name", test_plan.LAYERS | test_plan.PLANAR)
def test_each_kind_of_layer(name):
    n = Net()
    proto = n.model((test_plan.LAYERS | test_plan.PLANAR)[name](n, "x"))
    graph = check(proto, (1, 2, Dim(4, 30), Dim(5, 21)))
    assert len(ranges_of(graph)["x.shape[2]"]) == (14 if name == "space to depth" else 27)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("mapping", ["pytorch_half_pixel", "asymmetric", "align_corners"])
def test_resizing_to_another_inputs_size(mode, mapping):
    n = Net()
    settings = {"mode": mode, "coordinate_transformation_mode": mapping}
    result = n.op("Resize", "x", "", "", n.op("Shape", "y"), **settings)
    model = frontend.read(n.model(result, inputs=dict.fromkeys("xy", (1, 2, "h", "w"))))
    graph = fitted(model, *[(1, 2, Dim(1, 12), Dim(1, 12))] * 2)
    assert list(ranges_of(graph).values()) == [range(1, 13)] * 4
    assert_agrees(graph, at_fixed_sizes(model), count=8)


def transposed(n):
    return n.op("Transpose", "x", perm=[0, 2, 1])


ARITHMETIC = {
    **{
        name: layers
        for name, layers in test_proof.PROVEN.items()
        if not name.startswith(("branch", "scale from", "tiled"))
    },
    "mean": lambda n: n.op("ReduceMean", "x", [2]),
    "norm": lambda n: n.op("InstanceNormalization", "x", [1.0, 2.0], [0.0, 1.0]),
    "attention": lambda n: n.op(
        "MatMul", "x", n.op("Softmax", n.op("MatMul", transposed(n), "x"), axis=-1)
    ),
    "size as data": lambda n: n.op("Div", "x", n.op("Sqrt", n.op("Cast", length(n), to=1))),
    "selection by the size": lambda n: test_proof.negated_unless(n, n.op("Less", length(n), [30])),
    "positions": lambda n: n.op(
        "Add", "x", n.op("Cast", n.op("Range", 0, n.op("Squeeze", length(n)), 1), to=1)
    ),
    "part of a table": lambda n: n.op("Add", "x", n.op("Slice", image(100), [0], length(n))),
    "crop": lambda n: n.op("Slice", "x", [2], [30], [2]),
    "crop from the end": lambda n: n.op("Slice", "x", [-30], [2**62], [2], [3]),
    "flip": lambda n: n.op("Slice", "x", [-1], [-(2**62)], [2], [-2]),
    "last element": lambda n: n.op("Gather", "x", -1, axis=2),
    "assigned to a slice": lambda n: n.op(
        "ScatterElements",
        "x",
        n.op("Expand", [[1]], n.op("Concat", [1, 1], length(n), axis=0)),
        n.op("ReduceMax", "x", [1]),
        axis=1,
    ),
    "wrapped": lambda n: n.op("Pad", "x", [0, 0, 3, 0, 0, 5], mode="wrap"),
    "running sum": lambda n: n.op("CumSum", "x", 2, reverse=1, exclusive=1),
    "best five": lambda n: n.op("Concat", n.op("TopK", "x", [5]), "x", axis=2),
    "partial windows": lambda n: n.pool("x", "AveragePool", 3, 2, pads=[1, 1], ceil_mode=1),
    "to a fixed size": lambda n: resized(n, "x", [24], mode="linear"),
    "rounded up": lambda n: resized(n, "x", scaled_length(n, 0.75, "Ceil"), mode="linear"),
    "antialiased": lambda n: n.resize("x", 0.25, mode="linear", antialias=1),
    "corners": lambda n: n.resize(
        "x", mode="linear", coordinate_transformation_mode="align_corners"
    ),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_sizes_keeps_the_whole_range(name):
    n = Net(1)
    result = ARITHMETIC[name](n)
    for node in n.nodes:
        node.output.extend(["places"] * (node.op_type == "TopK"))
    graph = check(n.model(result), (1, 2, Dim(12, 70)), count=10)
    assert ranges_of(graph) == {"x.shape[2]": range(12, 71)}


def test_assigning_to_a_slice_needs_no_sort():
    n = Net(1)
    model = frontend.read(n.model(ARITHMETIC["assigned to a slice"](n)))
    assert fitted(model, (1, 2, Dim(1, 10**5))).ops[-1].name == "tensor.insert_slice"


def test_a_skip_connection_leaves_the_multiples_of_its_stride():
    graph = check(denoiser(), (1, 3, Dim(1, 30), Dim(6, 21, typical=8)))
    assert list(ranges_of(graph).values()) == [range(4, 29, 4), range(8, 21, 4)]
    assert graph.at().inputs[0].tensor.shape == (1, 3, 16, 8)


def test_a_reshape_into_blocks_narrows_each_axis_alone():
    n = Net()
    blocks = n.op("Div", n.op("Shape", "x", start=2), [3, 3])
    graph = check(
        n.model(n.op("Reshape", "x", n.op("Concat", [18], blocks, axis=0))),
        (1, 2, Dim(2, 20), Dim(2, 10)),
    )
    assert list(ranges_of(graph).values()) == [range(3, 19, 3), range(3, 10, 3)]


def test_sizes_that_the_source_cannot_take_are_dropped():
    assert line(lambda n: n.conv("x", 2, 2, 9, [0, 0]), Dim(1, 12)) == range(9, 13)
    assert line(lambda n: n.op("Reshape", "x", [2, 3, -1]), Dim(1, 20)) == range(3, 19, 3)
    assert line(ARITHMETIC["part of a table"], Dim(90, 500)) == range(90, 101)


def test_axes_are_independent_unless_an_op_joins_them():
    n, anything = Net(), (1, 2, Dim(2, 20), Dim(2, 20))
    joined = n.op("Concat", n.pool("x"), "y", axis=3)
    proto = n.model(joined, inputs={"x": (1, 2, "a", "b"), "y": (1, 2, "c", "d")})
    graph = check(proto, anything, anything)
    x, y = (port.tensor.shape for port in graph.inputs)
    assert y[2] == x[2] // 2
    assert ranges_of(graph) == {
        "x.shape[2]": range(4, 21),
        "x.shape[3]": range(2, 21),
        "y.shape[3]": range(2, 21),
    }


def test_two_images_that_meet_late_have_one_size():
    n, anything = Net(), (Dim(1, 3), 2, Dim(2, 20), Dim(2, 20))
    proto = n.model(
        n.op("Sub", n.pool("x"), n.pool("y")), inputs=dict.fromkeys("xy", ("n", 2, "h", "w"))
    )
    x, y = (port.tensor.shape for port in check(proto, anything, anything).inputs)
    assert x == y


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (lambda n: branch(n, n.op("Greater", length(n), [32])), "If 'if2' .* within 33 to 70"),
        (lambda n: n.op("Squeeze", n.pool("x", size=12, stride=12)), "Squeeze .* within 24 to 70"),
        (lambda n: n.op("MatMul", "x", image(40, 3)), r"MatMul .* x.shape\[2\] to be 40"),
        (lambda n: n.resize("x", 0.7071068), "Resize"),
        (lambda n: n.op("Expand", "x", [2**26, 1, 1]), "'expand0' .* at the largest size.*; lower"),
        (
            lambda n: n.op("RNN", transposed(n), image(1, 3, 2), image(1, 3, 3), layout=1),
            "RNN 'rnn1' .* unrolled",
        ),
    ],
)
def test_what_cannot_take_the_range_is_refused_by_name(layers, words):
    with pytest.raises(RangeError, match=words):
        line(layers, Dim(12, 70, typical=12 if "expand" in words else 40))


def test_a_lenient_range_keeps_the_typical_path():
    def layers(n):
        return branch(n, n.op("Greater", length(n), [32]))

    assert line(layers, Dim(1, 70, typical=40), lenient=True) == range(33, 71)
    assert line(layers, Dim(1, 70, typical=9), lenient=True) == range(1, 33)


def test_a_lenient_range_shrinks_until_its_tensors_can_be_indexed():
    huge = Dim(1, 2**16, typical=64)
    graph = fitted(frontend.read(denoiser()), (1, Dim(1, 9, typical=3), huge, huge), lenient=True)
    height, width = (values[-1] for values in ranges_of(graph).values())
    assert 2**30 < 8 * height * width < 2**31


def test_a_fault_of_the_source_is_told_in_numbers():
    with pytest.raises(InputError, match="does not fit the 5 channels of 1x5x8x8"):
        fitted(frontend.read(denoiser()), (1, 5, Dim(4, 12), 8))


MLIR = test_proof.MLIR_PROVEN | test_proof.MLIR_UNPROVEN


@pytest.mark.parametrize("name", [name for name in MLIR if name not in ("branch", "wrapping map")])
def test_mlir(name):
    model = frontend.read(test_proof.function(MLIR[name]))
    graph = fitted(model, (Dim(3, 3000),))
    assert ranges_of(graph) == {"x.shape[0]": range(3, 3001)}
    assert_agrees(graph, at_fixed_sizes(model))


def test_mlir_assertions_and_reshapes_narrow_the_ranges():
    model = frontend.read("""
    func.func @main(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?x4xf32> {
      %c0 = arith.constant 0 : index
      %c4 = arith.constant 4 : index
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %m = tensor.dim %y, %c0 : tensor<?xf32>
      %same = arith.cmpi eq, %n, %m : index
      cf.assert %same, "mismatched size for broadcast"
      %sum = arith.addf %x, %y : tensor<?xf32>
      %rows = arith.divui %n, %c4 : index
      %r = tensor.expand_shape %sum [[0, 1]] output_shape [%rows, 4]
          : tensor<?xf32> into tensor<?x4xf32>
      return %r : tensor<?x4xf32>
    }""")
    graph = fitted(model, (Dim(1, 50),), (Dim(7, 99),))
    assert ranges_of(graph) == {"x.shape[0]": range(8, 49, 4)}
    assert_agrees(graph, at_fixed_sizes(model))


def test_mlir_names_the_op_that_cannot_take_a_range():
    with pytest.raises(RangeError, match=r"scf.if at <text>:\d+:\d+ cannot take a range"):
        fitted(frontend.read(test_proof.function(MLIR["branch"])), (Dim(1, 10**6),))


def network(shape):
    weights = image(2, 2, 3, 3).copy()
    x = ops.input(shape, name="x")
    y = ops.relu(ops.conv2d(x, weights, padding="same", stride=2))
    y = ops.conv_transpose2d(y, weights, stride=2, padding=1, output_padding=1) + x
    weights[:] = np.nan  # The ops have copied it.
    pooled = ops.flatten(ops.adaptive_avg_pool2d(-y, (3, 2)), 1)
    rows = ops.reshape(ops.avg_pool2d(y, 3, 1, 1, count_include_pad=False), (y.shape[0], -1))
    return ops.cat([pooled, ops.softmax(rows, 1)], 1)


def test_ops():
    model = frontend.read(network((Dim(1, 3), 2, Dim(3, 15), Dim(2, 9))))
    graph = fit(model, [it.shape for it in model.parameters], {})
    assert list(ranges_of(graph).values()) == [range(1, 4), range(4, 15, 2), range(2, 9, 2)]

    def oracle(arrays):
        fixed = frontend.read(network(arrays[0].shape)).specialize([], {})
        return reference.evaluate(fixed, arrays)

    assert_agrees(graph, oracle)


def test_ops_on_a_device(swiftshader):
    source = network((Dim(1, 3), 2, Dim(3, 15), 6))
    with iree_spv.compile(source, device=swiftshader) as program:
        x = image(2, 2, 14, 6)
        (wanted,) = reference.evaluate(frontend.read(network(x.shape)).specialize([], {}), [x])
        assert reference.compare(program(x), wanted) is None
        with pytest.raises(InputError, match="6 and 8"):
            program(image(2, 2, 7, 6))


def test_ops_refuse_at_once():
    x = ops.input((2, Dim(1, 9)), name="x")
    with pytest.raises(RangeError, match=r"linear cannot .* x.shape\[1\] to be 4"):
        ops.linear(x, image(3, 4))
    with pytest.raises(InputError, match="do not broadcast"):
        x + image(3, 1)
    with pytest.raises(InputError, match="an input which the result does not read"):
        frontend.read(ops.pad(ops.input(3), (0, x.shape[1]))).specialize([], {})


@pytest.mark.parametrize("is_one_op", [False, True])
def test_attention_with_a_cache_of_any_length(is_one_op):
    """The mask's length is a sum, which must not be solved for one of its terms."""
    new, past = (1, 2, "l", 4), (1, 2, "p", 4)
    inputs = {"q": new, "k": new, "v": new, "mask": ("l", "t"), "pk": past, "pv": past}
    spelt = """a = Concat <axis = 2> (pk, q)  b = Concat <axis = 2> (pv, q)
        t = Transpose <perm = [0, 1, 3, 2]> (a)  s = MatMul (q, t)  m = Add (s, mask)
        w = Softmax (m)  y = MatMul (w, b)"""
    proto = parsed("y, a, b = Attention (q, k, v, , pk, pv)" if is_one_op else spelt, inputs)
    proto.opset_import[0].version = 23
    new, past = (1, 2, Dim(1, 5), 4), (1, 2, Dim(1, 9), 4)
    graph = check(proto, new, new, new, (Dim(1, 5), Dim(2, 14)), past, past)
    assert ranges_of(graph)["pk.shape[2]"] == range(1, 10)


def test_sorting_and_scattering_as_many_as_a_size_says():
    nodes = """n = Shape (x)  half = Div (n, two)  best, at = TopK (x, half)
        all, order = TopK (x, n)  places = Div (order, two)
        y = ScatterElements <reduction = "add"> (x, places, all)"""
    proto = parsed(nodes, {"x": ("n",)}, {"two": np.int64([2])}, "y,best,at")
    assert ranges_of(check(proto, (Dim(2, 2500),), count=4))["x.shape[0]"] == range(2, 2501)


def test_a_range_that_meets_an_open_axis_is_refused_with_its_remedy(swiftshader):
    proto = parsed("y = Add (x, z)", {"x": ("n",), "z": ("n",)})
    program = iree_spv.compile(proto, device=swiftshader, shapes={"x": (Dim(1, 9),)})
    with pytest.raises(RangeError, match=r"left open in \['z'\] .* give them ranges"):
        program(image(5), image(5))
