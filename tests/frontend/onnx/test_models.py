"""Whole networks: the onnx package's light models, ResNet-18, and the voice detector Silero VAD."""

import math
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from iree_spv import reference
from tests.support import needs
from tests.support.onnx_models import onnx, run_onnxruntime, specialize
from tools.bench import wheels

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
NAMES = ["bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet"]
NAMES += ["squeezenet", "vgg19", "zfnet512"]
IMAGE = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)


def mostly_slow(names):
    slow = pytest.mark.exhaustive
    return [name if name == "shufflenet" else pytest.param(name, marks=slow) for name in names]


def with_random_weights(name):
    """The model with its constant weights replaced, and with its logits as a further output."""
    proto, rng = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = proto.graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {n.output[0]: stored[n.input[0]] for n in graph.node if n.op_type == "ConstantOfShape"}
    for weight, shape in shapes.items():
        if len(shape) > 1:
            fan_in = math.prod(shape[1:] if shape[0] > 1 else shape[-1:])
            data = rng.normal(size=shape) * math.sqrt(2 / fan_in)
        else:
            data = rng.uniform(0.25, 1, shape)  # Some of these are variances.
        graph.initializer.append(onnx.numpy_helper.from_array(data.astype(np.float32), weight))
    others = [n for n in graph.node if n.op_type != "ConstantOfShape"]
    del graph.node[:]
    graph.node.extend(others)
    graph.output.add(name=others[-1].input[0])
    proto.ir_version = 7  # Before 4, each initializer had to be an input too.
    return proto


@pytest.mark.parametrize("name", NAMES)
def test_light_models_are_read(name):
    (result,) = specialize(LIGHT / f"light_{name}.onnx", [IMAGE]).results
    assert result.tensor.shape == tuple(onnx.load_tensor(LIGHT / f"light_{name}_output_0.pb").dims)


@pytest.mark.parametrize("name", mostly_slow(NAMES))
def test_light_models_compile(name):
    dispatches = iree_spv.compile(LIGHT / f"light_{name}.onnx", target="swiftshader").dispatches
    # The compiler has had each module validated.
    assert {dispatch.spirv[:4] for dispatch in dispatches} == {b"\x03\x02\x23\x07"}


@pytest.mark.parametrize("name", mostly_slow(["squeezenet", "shufflenet", "inception_v1"]))
def test_random_weights_match_onnxruntime(name, swiftshader):
    proto = with_random_weights(name)
    probabilities, logits = run_onnxruntime(proto, [IMAGE])
    assert logits.std() > 0.01 * np.abs(logits).max()
    with iree_spv.compile(proto, device=swiftshader) as program:
        actual = program(IMAGE)
    assert reference.relative_error(actual[1], logits) < 1e-4
    assert reference.compare(actual[0], probabilities) is None


@pytest.mark.exhaustive
def test_trained_resnet18_matches_onnxruntime(device):
    needs.module("huggingface_hub")
    from tools import resnet18

    proto = resnet18.build(needs.module("safetensors.numpy").load_file(resnet18.download_weights()))
    with iree_spv.compile(proto, device=device) as program:
        assert reference.relative_error(program(IMAGE), *run_onnxruntime(proto, [IMAGE])) < 1e-4
        assert len(program.dispatches) <= 25


@pytest.mark.exhaustive
def test_the_voice_detector_keeps_its_state_on_the_device(device):
    path = wheels.unpacked("silero-vad==6.3") / "silero_vad" / "data" / "silero_vad.onnx"
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    program = iree_spv.compile(path, device=device, constants={"sr": 16000}, shapes=shapes)
    assert len(program.dispatches) <= 12
    # Vowels of a gliding pitch, with pauses. A chunk repeats 64 samples of the one before.
    time = np.arange(100 * 512 + 64) / 16000
    phase = 2 * np.pi * np.cumsum(130 + 30 * np.sin(5 * time)) / 16000
    formants = [700 + 200 * np.sin(9 * time), 1400 + 400 * np.cos(7 * time), 2600]
    sound = sum(
        np.sin(k * phase) / (1 + ((130 * k - it) / 90) ** 2)
        for k in range(1, 30)
        for it in formants
    )
    sound = (0.1 * sound * np.maximum(np.sin(6 * time), 0)).astype(np.float32)
    session = needs.module("onnxruntime").InferenceSession(path)
    theirs = ours = np.zeros(shapes["state"], np.float32)
    seen = []
    for start in range(0, 100 * 512, 512):
        chunk = sound[None, start : start + 576]
        wanted, theirs = session.run(None, {"input": chunk, "state": theirs, "sr": np.array(16000)})
        got, ours = program(chunk, ours, on_device=True)
        np.testing.assert_allclose(got.numpy(), wanted, atol=1e-4)
        seen.append(wanted.item())
    assert max(seen) - min(seen) > 0.5
    assert reference.relative_error(ours.numpy(), theirs) < 1e-4
