import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import iree_spv
from iree_spv import ops, runtime
from iree_spv.api import program as program_module
from iree_spv.errors import ConfigError, InputError, SourceError
from tests.support.onnx_models import model, node
from tests.support.programs import SWAP, elementwise

X = np.arange(4, dtype=np.float32).reshape(2, 2)


@pytest.fixture(scope="module")
def add(swiftshader):
    return iree_spv.compile(elementwise(), device=swiftshader)


def test_every_kind_of_source(swiftshader, tmp_path):
    proto = model([node("Add", "a,b")], {"a": X, "b": X})
    onnx.save(proto, tmp_path / "m.onnx")
    text, path = elementwise(name="any_name"), tmp_path / "{odd} name.mlir"
    path.write_text(text)
    built = ops.input((2, 2)) + ops.input((2, 2))
    one_line = text.replace("\n", " ")
    for source in (text, one_line, path, str(path), proto, tmp_path / "m.onnx", built):
        assert iree_spv.compile(source, device=swiftshader)(X, X.T).tolist() == [[0, 3], [3, 6]]


@pytest.mark.parametrize(
    ("source", "options", "kind", "words"),
    [
        ("missing.mlir", {}, SourceError, "missing.mlir: no such file"),
        ("x" * 5000, {}, SourceError, "no such file"),
        (".", {}, SourceError, "is a directory"),
        (b"func.func", {}, SourceError, "cannot compile a bytes"),
        (ops.input(2), {"function": "f"}, SourceError, "no function 'f'"),
        (elementwise(), {"last": "c"}, InputError, "ONNX"),
        (elementwise(), {"target": 3}, ConfigError, "target is 3"),
        (elementwise(), {"configs": "a.json", "tuned": False}, ConfigError, "drop one"),
        (elementwise("?"), {"shapes": {"z": (1,)}}, InputError, "input 'z'"),
        (elementwise("?"), {"shapes": (1, 2)}, InputError, "tuple of extents"),
        (elementwise("?"), {"shapes": [(-1,)]}, InputError, "tuple of extents"),
        (elementwise("?x2"), {"shapes": [(1, 3)]}, InputError, r"1x3, but \?x2xf32"),
    ],
    ids=itertools.count(),
)
def test_bad_requests_are_refused(source, options, kind, words):
    with pytest.raises(kind, match=words):
        iree_spv.compile(source, **{"target": "swiftshader", **options})


def test_a_target_needs_no_device_until_the_call(monkeypatch, tmp_path, swiftshader):
    opened = []
    monkeypatch.setattr(runtime, "open_device", lambda it: opened.append(it) or swiftshader)
    program = iree_spv.compile(elementwise(), target="vulkan-baseline")
    program.save(tmp_path / "out")
    loaded = iree_spv.load(tmp_path / "out")
    (dispatch,) = loaded.dispatches
    assert dispatch.spirv == program.dispatches[0].spirv
    assert "OpEntryPoint" in dispatch.assembly
    assert opened == []
    assert (loaded(X, X) == 2 * X).all()
    assert opened == [None]


def test_several_results_come_as_a_tuple(swiftshader):
    results = iree_spv.compile(SWAP, device=swiftshader)(np.float32([1, 2, 3]), np.int32([4, 5]))
    assert isinstance(results, tuple)
    assert [result.tolist() for result in results] == [[4, 5], [1, 2, 3]]


def test_memory_and_byte_order_do_not_matter(add):
    strided = np.repeat(X, 2, axis=1)[:, ::2]
    for given in (np.asfortranarray(X), X.astype(">f4"), strided):
        assert add(given, X).tolist() == [[0, 2], [4, 6]]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ((X,), "takes 2 inputs .*2x2xf32.* but got 1"),
        ((X, X.ravel()), "input 1 .* has shape 4, but 2x2xf32"),
        ((X.astype(float), X), "input 0 .* holds float64, but 2x2xf32"),
        ((X, X.astype(np.int32)), "input 1 .* holds int32"),
        ((X, None), "input 1 .* is a NoneType"),
        ((X, [[1], [2, 3]]), "input 1 .* is no array"),
        ((X, 1.0), r"input 1 .* has shape \(\)"),
    ],
)
def test_wrong_inputs_are_refused(add, inputs, words):
    with pytest.raises(InputError, match=words):
        add(*inputs)


def test_python_numbers_serve_for_rank_zero(swiftshader):
    floats = iree_spv.compile(elementwise(""), device=swiftshader)
    integers = iree_spv.compile(elementwise("", "i8", "arith.addi"), device=swiftshader)
    assert (floats(1, 0.5), integers(-3, 100), integers(np.uint8(255), 3)) == (1.5, 97, 2)
    for program, wrong in ((floats, 1e60), (floats, 10**400), (integers, 256), (integers, 1.5)):
        with pytest.raises(InputError, match="cannot hold"):
            program(wrong, 0)


def test_signed_integers_of_onnx_refuse_unsigned_arrays(swiftshader):
    proto = model([node("Cast", "x", to=onnx.TensorProto.FLOAT)], {"x": np.int8([0])})
    with pytest.raises(InputError, match="holds uint8"):
        iree_spv.compile(proto, device=swiftshader)(np.uint8([200]))


def test_each_bundle_is_compiled_once_and_the_oldest_goes(swiftshader, compiled, monkeypatch):
    monkeypatch.setattr(program_module, "MAX_SPECIALIZATIONS", 2)
    proto = model([node("Reshape", "x,to")], {"x": X, "to": np.int64([0, 0])})
    program = iree_spv.compile(proto, device=swiftshader, cache=False)
    for rows in (1, 2, 1, 4, 1, 2):
        assert program(X, np.int64([rows, -1])).shape == (rows, 4 // rows)
    assert [graph.results[0].tensor.shape[0] for graph in compiled] == [1, 2, 4, 2]
    with pytest.raises(InputError, match="shapes="):
        _ = iree_spv.compile(elementwise("?"), device=swiftshader).dispatches


def test_shapes_fix_dynamic_dimensions(swiftshader):
    program = iree_spv.compile(elementwise("?x2"), device=swiftshader, shapes=[(2, 2), (2, 2)])
    assert len(program.dispatches) == 1
    with pytest.raises(InputError, match="1x2, but 2x2xf32"):
        program(X[:1], X[:1])


def test_contents_that_decide_shapes_are_part_of_the_key(swiftshader, compiled, tmp_path):
    proto = model([node("Reshape", "x,to")], {"x": X, "to": np.int64([0, 0])})
    program = iree_spv.compile(proto, device=swiftshader)
    for shape in ((1, 4), (4, 1), (1, 4)):
        assert program(X, np.int64(shape)).shape == shape
    assert len(compiled) == 2
    with pytest.raises(InputError, match="decide shapes"):
        program.save(tmp_path / "out")


def test_threads_share_a_program_while_shapes_are_evicted(swiftshader, monkeypatch):
    monkeypatch.setattr(program_module, "MAX_SPECIALIZATIONS", 2)
    monkeypatch.setattr("iree_spv.runtime.executable._SIZES_KEPT", 1)
    program = iree_spv.compile(elementwise("?"), device=swiftshader)
    inputs = [np.full(1 + number // 8 % 3, number, np.float32) for number in range(48)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(program, inputs, inputs))
    assert [y.tolist() for y in results] == [(2 * x).tolist() for x in inputs]


def test_results_may_stay_on_the_device(add):
    twice = add(X, X, on_device=True)
    assert isinstance(twice, iree_spv.DeviceArray)
    assert (add(twice, add(twice, X, on_device=True)) == 5 * X).all()
    with pytest.raises(InputError, match="has shape 4"):
        add(X, iree_spv.DeviceArray.from_numpy(add.device, X.ravel()))


def test_closing_releases_the_device_state(swiftshader):
    with iree_spv.compile(elementwise(), device=swiftshader) as program:
        before = set(swiftshader.lifetimes)
        program(X, X)
        assert swiftshader.lifetimes - before
    assert not swiftshader.lifetimes - before
    with pytest.raises(InputError, match="closed"):
        program(X, X)


def test_classify_loops_takes_a_source():
    layer = ops.conv2d(ops.input((1, 2, 9, 9)), np.ones((4, 2, 3, 3)), dilation=(1, 2))
    (found,) = [op for op in iree_spv.classify_loops(layer) if op.reason is None]
    assert (found.convolution.output_channel, found.convolution.dilations) == (("oc",), (1, 2))
    assert (found.name, found.loops["ow"]) == ("linalg.conv_2d_nchw_fchw", 5)
    plain = iree_spv.classify_loops(elementwise("?x2"), shapes=[(3, 2), (3, 2)])[-1]
    assert plain.convolution is None and plain.reason


def test_arguments_of_the_wrong_kind_are_errors():
    with pytest.raises(InputError, match="a bundle's path"):
        iree_spv.load(None)
    with pytest.raises(InputError, match="a name was expected"):
        iree_spv.compile(elementwise(), 3)


def test_inputs_may_be_given_by_name(swiftshader):
    program = iree_spv.compile(
        model([node("Sub", "a.1,self")], {"a.1": X, "self": X}), device=swiftshader
    )
    feed = {"self": X, "a.1": 3 * X}
    for result in (program(**feed), program(feed), program(3 * X, self=X)):
        assert (result == 2 * X).all()
    for inputs, named, words in [
        ((X,), {"b": X}, "no input 'b'"),
        ((X,), {"a.1": X}, "given twice"),
        ((), {"self": X}, r"also needs the inputs \['a.1'\]"),
    ]:
        with pytest.raises(InputError, match=words):
            program(*inputs, **named)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
)
def test_a_copy_outlives_its_original(swiftshader, duplicate):
    with iree_spv.compile(elementwise(), device=swiftshader) as program:
        program(X, X)
        other = duplicate(program)
    assert (other(X, X) == 2 * X).all() and other.device is swiftshader
    with pytest.raises(InputError, match="closed"):
        duplicate(program)


def test_a_program_with_open_shapes_is_copied_but_not_pickled(swiftshader):
    program = iree_spv.compile(elementwise("?x2"), device=swiftshader)
    assert (copy.deepcopy(program)(X, X) == 2 * X).all()
    with pytest.raises(InputError, match=r"cannot be pickled: .* shapes="):
        pickle.dumps(program)
