"""Half precision is never silently far off. Each test starts from ONNX."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv import compiler
from iree_spv.cli import run as run_command
from iree_spv.dtypes import DType
from iree_spv.errors import InputError
from iree_spv.target import load_target
from tests.support import needs
from tests.support.onnx_models import model, node, onnx, run_reference, specialize

MODES = ["f16", "f16-fast"]
SHAPE = (1, 4, 6, 6)


def normal(*shape, scale=1.0):
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype("f4")


def conv(weights, bias=None):
    constants = {"w": weights} | ({} if bias is None else {"b": bias})
    return model([node("Conv", ",".join(["x", *constants]), name="conv")], {"x": SHAPE}, constants)


def two_layers(first_scale=1.0):
    nodes = [
        node("Conv", "x,w", "a", name="first"),
        node("Relu", "a", "b", name="relu"),
        node("Conv", "b,v", name="second layer", pads=[1] * 4),
    ]
    weights = {"w": normal(4, 4, 1, 1, scale=first_scale), "v": normal(4, 4, 3, 3) / first_scale}
    return model(nodes, {"x": SHAPE}, weights)


def errors_by_channel(device, proto, x, **options):
    (expected,) = run_reference(proto, [x])
    got = iree_spv.compile(proto, device=device, **options)(x).astype(np.float64)
    return np.abs(got - expected).max((0, 2, 3)) / np.abs(expected).max((0, 2, 3))


def products(proto, **options):
    graph = specialize(proto, [normal(*SHAPE)])
    plan = compiler.plan(graph, load_target("nvidia-ampere"), compiler.Options(**options))
    return [dispatch for dispatch in plan.flow.dispatches if dispatch.product]


@pytest.mark.parametrize("precision", MODES)
@pytest.mark.parametrize("scales", [[1e-9] * 4, [1e7] * 4, [1e-30, 1e-8, 1, 1e20]], ids=str)
def test_weights_of_any_size(swiftshader, precision, scales):
    scales = np.float32(scales)
    proto = conv(normal(4, 4, 3, 3) * scales[:, None, None, None], normal(4) * scales)
    assert errors_by_channel(swiftshader, proto, normal(*SHAPE), precision=precision).max() < 5e-3


@pytest.mark.parametrize("precision", MODES)
def test_small_weights_that_meet_one_large_input_channel(swiftshader, precision):
    sizes = np.float32([1e-3, 1e-3, 1e-3, 1e4])[:, None, None]
    proto, x = conv(normal(4, 4, 3, 3, scale=1e-4) / sizes), normal(*SHAPE) * sizes
    assert errors_by_channel(swiftshader, proto, x, precision=precision).max() < 5e-3


@pytest.mark.parametrize("precision", MODES)
def test_batch_normalisation_that_makes_the_weights_tiny(swiftshader, precision):
    nodes = [node("Conv", "x,w", "t"), node("BatchNormalization", "t,scale,zero,zero,variance")]
    constants = {"scale": 1e-3, "zero": 0, "variance": 4e7}
    constants = {name: np.full(4, value, "f4") for name, value in constants.items()}
    proto = model(nodes, {"x": SHAPE}, constants | {"w": normal(4, 4, 1, 1, scale=0.1)})
    x = normal(*SHAPE, scale=2e4).clip(-6e4, 6e4)
    assert errors_by_channel(swiftshader, proto, x, precision=precision).max() < 5e-3


def test_weights_are_scaled_no_more_than_they_need():
    def stores_and_multiplies(scales):
        weights = normal(4, 4, 3, 3) * np.float32(scales)[:, None, None, None]
        (dispatch,) = products(conv(weights), precision="f16")
        constants = [slot for slot in dispatch.slots if slot.storage.kind == "constant"]
        return len(constants), "mulf" in repr(dispatch.writes[0].value)

    assert stores_and_multiplies([1, 0.1, 0.01, 0]) == (1, False)
    assert stores_and_multiplies([1e-7, 1e-8, 1e-9, 0]) == (1, True)
    assert stores_and_multiplies([1, 1e-8, 1e-12, 0]) == (2, True)


@pytest.mark.parametrize("precision", MODES)
@pytest.mark.parametrize("variant", ["f2", "f4"])
def test_winograd_takes_all_of_the_range_of_f16(swiftshader, precision, variant):
    proto, x = conv(normal(4, 4, 3, 3, scale=0.5)), np.sign(normal(*SHAPE)) * np.float32(65000)
    errors = errors_by_channel(swiftshader, proto, x, precision=precision, winograd=variant)
    assert errors.max() < 5e-3


@pytest.mark.parametrize("precision", MODES)
def test_a_kept_layer_multiplies_in_f32(precision):
    first, second = products(two_layers(), precision=precision, keep_f32=("first",))
    assert (first.product.stored, first.product.half_runs) == (DType.f32, False)
    assert (second.product.stored, second.product.half_runs) == (DType.f16, precision != "f16")


def test_an_unknown_layer_is_refused():
    with pytest.raises(InputError, match=r"no layer 'frist'; similar are \['first'\]"):
        iree_spv.compile(two_layers(), target="nvidia-ampere", precision="f16", keep_f32="frist")


@pytest.mark.parametrize(("scale", "size"), [(300, 3e3), (1e-4, 1e-4)])
def test_check_names_the_flag_for_activations_outside_f16(tmp_path, monkeypatch, scale, size):
    np.save(given := tmp_path / "x.npy", normal(*SHAPE, scale=size))
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver("swiftshader"))
    onnx.save(two_layers(scale), path := tmp_path / "model.onnx")
    words = [str(path), "--precision", "f16", f"--input=@{given}", "--check"]
    failed = CliRunner().invoke(run_command.main, words)
    assert failed.exit_code == 1
    assert "outside the range of f16" in failed.stderr
    flags = shlex.split(failed.stderr.partition("the check passes with")[2])
    assert "second layer" in flags
    assert "first" not in flags
    assert CliRunner().invoke(run_command.main, words + flags).exit_code == 0


@pytest.mark.parametrize(
    "after",
    [
        [node("LRN", "c", size=3)],
        [node("ReduceL2", "c")],
        [node("LpNormalization", "c", axis=1)],
        [node("Mul", "c,c", "square"), node("AveragePool", "square", kernel_shape=[3, 3])],
        [node("Div", "c,hundred", "d"), node("Exp", "d", "e"), node("ReduceSum", "e")],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_squares_and_exponentials_of_activations_are_not_stored_in_f16(swiftshader, after):
    constants = {"w": normal(4, 4, 1, 1), "hundred": np.float32(100)}
    proto = model([node("Conv", "x,w", "c"), *after], {"x": SHAPE}, constants)
    x = normal(*SHAPE, scale=500)
    assert errors_by_channel(swiftshader, proto, x, precision="f16").max() < 2e-2


def test_scaled_sums_that_get_a_buffer_stay_in_f32(swiftshader):
    scales = np.float32([1e-12, 1e-8, 1e-4, 1])
    proto = conv(normal(4, 4, 3, 3) * scales[:, None, None, None], normal(4) * scales)
    target = replace(swiftshader.target, max_bindings=4)  # Too few for the scales and the bias.
    errors = errors_by_channel(swiftshader, proto, normal(*SHAPE), precision="f16", target=target)
    assert errors.max() < 5e-3


@pytest.mark.parametrize(("weight", "image"), [(1e-9, 1), (1, 2e4)])
def test_so_do_the_sums_over_a_part_of_a_concat(swiftshader, weight, image):
    nodes = [
        node("Resize", "x,,twice", "nearest"),
        node("Resize", "x,,twice", "linear", mode="linear"),
        node("Concat", "nearest,linear", "both", axis=1),
        node("Conv", "both,w", pads=[1] * 4),
    ]
    constants = {"twice": np.float32([1, 1, 2, 2]), "w": normal(4, 8, 3, 3, scale=weight)}
    proto, x = model(nodes, {"x": SHAPE}, constants), normal(*SHAPE).clip(-3, 3) * np.float32(image)
    target = replace(swiftshader.target, max_bindings=4)
    assert errors_by_channel(swiftshader, proto, x, precision="f16", target=target).max() < 5e-3
