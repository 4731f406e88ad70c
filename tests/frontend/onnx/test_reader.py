"""What the reader makes of a model as a whole: files, inputs, parts, names and refusals."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from iree_spv.errors import Error, InputError, SourceError
from iree_spv.frontend.onnx import read_onnx
from tests.support.onnx_models import model, node, onnx, run_reference, specialize

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)


def chain():
    nodes = [
        node("Mul", "x,w", "scaled", name="scale it"),
        node("Bernoulli", "scaled", "hard", name="odd one"),
        node("Add", "hard,b", "shifted"),
        node("Relu", "shifted"),
    ]
    return model(nodes, {"x": X, "b": X}, {"w": np.float32(2)})


def test_unsupported_ops_are_listed_at_once():
    nodes = [node("Det", "x", "a", name="one"), node("Det", "a", "b")]
    nodes += [node("Relu", "b", "c", domain="custom"), node("Gelu", "c", name="new\nline")]
    with pytest.raises(SourceError) as refusal:
        read_onnx(model(nodes, {"x": X}, opset=13))
    assert str(refusal.value).splitlines()[1:] == [
        "  Det: 'one', 'b'",
        "  custom.Relu: 'c'",
        "  Gelu of opset 13: 'new\\nline'",
    ]


def test_parts_of_a_model():
    np.testing.assert_array_equal(run_reference(chain(), [X], last=["scaled"])[0], 2 * X)
    tail = read_onnx(chain(), first=["hard"])
    assert [(p.name, p.shape) for p in tail.parameters] == [("hard", (2, 3)), ("b", (2, 3))]
    np.testing.assert_array_equal(
        run_reference(chain(), [X, X + 1], first=["hard"])[0], (2 * X + 1).clip(0)
    )
    with pytest.raises(SourceError, match=r"no tensor 'scale'; similar are \['scaled'\]"):
        read_onnx(chain(), last=["scale"])
    with pytest.raises(SourceError, match="do not depend on 'hard'"):
        read_onnx(chain(), ["hard"], ["scaled"])


def test_a_cut_at_one_of_a_nodes_outputs():
    proto = model([node("Split", "x", "a,b", num_outputs=2), node("Add", "a,b")], {"x": X})
    assert run_reference(proto, [X[:1] * 0, X], first=["a"])[0].tolist() == [[0, 1, 2]]


def test_the_manual_lists_the_supported_ops():
    from iree_spv.frontend.onnx.converters import CONVERTERS

    page = (Path(__file__).parents[3] / "docs" / "onnx.md").read_text()
    rows = re.findall(r"^\|.*?\|(.*)\|$", page.split("## Ops")[1].split("| Op |")[0], re.MULTILINE)
    assert set(re.findall(r"`([\w.]+)`", " ".join(rows))) == set(CONVERTERS)
    others = {it.name for it in onnx.defs.get_all_schemas() if not it.domain} - set(CONVERTERS)
    listed = page.split("## Limits")[1].split("The types")[0]
    assert set(re.findall(r"`(\w+)`", listed)) == {x for x in others if onnx.defs.has(x, 29)}


def test_every_op_carries_its_nodes_name():
    nodes = [node("Softmax", "x", "soft", name="the layer"), node("Relu", "soft")]
    *softmax, relu = (op.label for op in specialize(model(nodes, {"x": X}), [X]).ops)
    assert (set(softmax), relu) == ({"the layer"}, "y")


def flattening():
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape,first", "batch"),
        node("Concat", "batch,rest", "target", axis=0),
        node("Reshape", "x,target"),
    ]
    return model(nodes, {"x": ("batch", 2, None)}, {"first": [0], "rest": [-1]})


def test_symbolic_dimensions_and_shape_arithmetic(swiftshader):
    (given,) = read_onnx(flattening()).parameters
    assert (given.shape, given.decides_shapes) == ((None, 2, None), False)
    assert [op.name for op in specialize(flattening(), [np.ones((5, 2, 3))]).ops] == [
        "tensor.reshape"
    ]
    with iree_spv.compile(flattening(), device=swiftshader) as program:
        for x in (X.reshape(1, 2, 3), X.reshape(3, 2, 1)):
            np.testing.assert_array_equal(program(x), x.reshape(len(x), -1))


def test_an_input_that_decides_shapes():
    nodes = [node("Neg", "minus", "shape"), node("Reshape", "x,shape")]
    proto = model(nodes, {"x": X, "minus": np.array([0, 0])})
    assert [p.decides_shapes for p in read_onnx(proto).parameters] == [False, True]
    assert run_reference(proto, [X, np.array([-6, -1])])[0].shape == (6, 1)
    with pytest.raises(InputError, match=r"Reshape 'y': 2x3xf32 cannot be reshaped to \[4, 1\]"):
        run_reference(proto, [X, np.array([-4, -1])])


def test_an_initializer_that_is_also_an_input_is_a_constant():
    proto = model([node("Add", "x,w")], {"w": X, "x": X}, {"w": X})
    np.testing.assert_array_equal(run_reference(proto, [X])[0], 2 * X)


def test_local_functions_are_inlined():
    proto = model([node("Twice", "x", domain="own")], {"x": X})
    body, opsets = [node("Add", "a,a", "b")], proto.opset_import
    proto.functions.append(onnx.helper.make_function("own", "Twice", ["a"], ["b"], body, opsets))
    proto.opset_import.add(domain="own", version=1)
    np.testing.assert_array_equal(run_reference(proto, [X])[0], 2 * X)


def test_external_data(tmp_path):
    path, data = tmp_path / "model" / "add.onnx", tmp_path / "model" / "add.data"
    path.parent.mkdir()
    proto = model([node("Add", "x,w")], {"x": X}, {"w": X})
    onnx.save(proto, path, save_as_external_data=True, location=data.name, size_threshold=0)
    np.testing.assert_array_equal(run_reference(path, [X])[0], 2 * X)
    with pytest.raises(SourceError, match="give the path of the model"):
        read_onnx(proto)
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(SourceError, match=r"initializer 'w'.*cannot be read"):
        read_onnx(path)
    outside = data.rename(tmp_path / data.name)
    outside.write_bytes(X.tobytes())
    with pytest.raises(SourceError, match="is missing"):
        read_onnx(path)
    data.symlink_to(outside)
    for location in (data.name, f"../{data.name}", str(outside)):
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(SourceError, match="inside the model's folder"):
            read_onnx(path)


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ([node("Relu", "x", slope=2)], 21, "Relu 'y': .* no attribute 'slope'"),
        ([node("Elu", "x", alpha="big")], 21, "'alpha' must be of type float"),
        ([node("Concat", "x,x")], 21, "'axis' is missing"),
        ([node("Add", "x")], 21, "1 inputs, but the op has at least 2"),
        ([node("Add", "x,")], 21, "the input 'B' is missing"),
        ([node("Add", "x,n")], 21, r"tensor\(int64\), but others are tensor\(float\)"),
        ([node("Sqrt", "n")], 21, r"tensor\(int64\), not one of"),
        ([node("Add", "x,x")], 6, "Add of opset 6"),
        ([node("Relu", "x")], 999, "its opset is 999"),
        ([node("Relu", "z")], 21, "uses 'z', which nothing makes"),
        ([node("Add", "x,z"), node("Relu", "y", "z")], 21, "a cycle, on which node 'y'"),
        ([node("Relu", "x"), node("Relu", "x")], 21, "makes 'y', which exists already"),
        ([node("Relu", "x", "z")], 21, "there is no tensor 'y'"),
        ([node("Cast", "x", to=17)], 21, "the type float8e4m3fn is not supported"),
        ([node("Constant", "", value_string="a")], 21, "exactly one of the attributes"),
        ([node("Gelu", "x", approximate="fast")], 21, "approximate='fast' is not supported"),
        ([node("Gather", "x,n")], 21, "positions from 5 to 5 do not fit"),
        (
            [node("Cast", "x", "u", to=2), node("Shrink", "u", lambd=1.0)],
            21,
            "does not fit the type u8",
        ),
        ([node("MatMul", "x,x")], 21, "inner extents"),
        ([node("BatchNormalization", "x,v,v,v,v", "y,m")], 9, "the output 'm' is not supported"),
    ],
)
def test_refusals(nodes, opset, message):
    with pytest.raises(SourceError, match=message):
        specialize(model(nodes, {"x": X}, {"n": np.int64(5), "v": X[1]}, opset=opset), [X])


def test_without_the_onnx_package(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SourceError, match=r'pip install ".\[onnx\]"'):
        read_onnx(chain())


def small_network():
    nodes = [
        node("Conv", "x,w,b", "c", pads=[1] * 4, strides=[1, 2], group=2),
        node("BatchNormalization", "c,b,b,b,b", "n"),
        node("MaxPool", "n", "m", kernel_shape=[2, 2], ceil_mode=1),
        node("ConvTranspose", "m,w", "t", strides=[2, 2]),
        node("Resize", "t,,scales", "r", mode="linear"),
        node("Pad", "r,pads", "p", mode="reflect"),
        node("Slice", "p,one,last", "s"),
        node("Reshape", "s,last", "f"),
        node("Softmax", "f", axis=0),
    ]
    constants = {"w": np.ones((2, 1, 2, 2), "f4"), "b": np.ones(2, "f4"), "pads": [0, 0, 1, 1] * 2}
    constants |= {"scales": np.array([1, 1, 2, 1.5], "f4"), "one": [1], "last": [-1]}
    return model(nodes, {"x": (3, 2, 4, 4)}, constants)


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.exhaustive)])
def test_damaged_files_give_a_graph_or_an_error(tmp_path, count):
    original, path = small_network().SerializeToString(), tmp_path / "damaged.onnx"
    rng, refused = np.random.default_rng(0), 0
    for trial in range(count):
        damaged = bytearray(original)
        for position in rng.integers(len(original), size=rng.integers(1, 3)):
            damaged[position] = rng.choice([rng.integers(8), rng.integers(256)])
        path.write_bytes(damaged if trial % 20 else original[: rng.integers(len(original))])
        try:
            read = read_onnx(path)
            if read.is_static:
                read.specialize([given.shape for given in read.parameters], {})
        except Error:
            refused += 1
    assert count / 2 < refused < count
