"""Random quantized graphs. Every scale is a power of two, so the rewrites may change no bit."""

from random import Random

import numpy as np
import pytest

import iree_spv
from iree_spv import reference, rewrites
from iree_spv.ir.verify import verify_graph
from tests.support.onnx_models import model, node, specialize

CHANNELS = 4


class RandomNetwork:
    """Each step keeps the channels, and takes and gives floats."""

    def __init__(self, seed):
        self.random, self.numbers = Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.encodings, self.results = [], {}, [], []
        self.x = self.bytes(self.random.choice("ui") + "1", 1, CHANNELS, 5, 6)
        self.results.append(last := self.op("DequantizeLinear", "x", *self.encoding(self.x.dtype)))
        for _ in range(self.random.randint(2, 5)):
            steps = [self.product, self.product, self.move, self.move, self.join]
            last = self.random.choice(steps)(last)
        kept = [name for name in self.results if self.random.random() < 0.1]
        outputs = ",".join(dict.fromkeys([last, *kept]))
        self.proto = model(self.nodes, {"x": self.x}, self.constants, outputs)

    def bytes(self, dtype, *shape):
        return self.numbers.integers(0, 256, shape).astype(dtype)

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(value)
        return name

    def op(self, kind, *inputs, **attributes):
        self.nodes.append(node(kind, ",".join(inputs), f"t{len(self.nodes)}", **attributes))
        return self.nodes[-1].output[0]

    def encoding(self, dtype):
        scale = np.float32(2.0 ** self.random.randint(-4, -2))
        self.encodings.append((self.constant(scale), self.constant(self.bytes(dtype))))
        return self.encodings[-1]

    def requantized(self, x):
        if self.random.random() < 0.6:
            self.encoding(self.random.choice("ui") + "1")
        steps = self.op("QuantizeLinear", x, *self.encodings[-1])
        self.results += [steps, self.op("DequantizeLinear", steps, *self.encodings[-1])]
        return self.results[-1]

    def product(self, x):
        kind = self.random.choice(["Conv", "Conv", "ConvTranspose"])
        group, size = self.random.choice([1, 1, 2, CHANNELS]), self.random.choice([1, 3])
        weights = self.bytes(
            self.random.choice("ui") + "1", CHANNELS, CHANNELS // group, size, size
        )
        axis = self.random.choice([0, 0, 0, 1])
        shape = self.random.choice([(), weights.shape[axis : axis + 1]])
        scale = np.float32(2.0 ** self.numbers.integers(-9, -7, shape))
        zero = self.bytes(weights.dtype, *shape) * self.random.choice([False, True])
        w = self.op("DequantizeLinear", *map(self.constant, (weights, scale, zero)), axis=axis)
        bias = self.constant(np.float32(self.numbers.integers(-99, 99, CHANNELS) / 2**13))
        window = {"pads": [size // 2] * 4, "strides": [self.random.choice([1, 2]), 1]}
        y = self.op(kind, x, w, *[bias] * self.random.randint(0, 1), group=group, **window)
        return self.requantized(self.op("Relu", y) if self.random.random() < 0.3 else y)

    def move(self, x):
        value = self.constant(np.float32(self.random.choice([0, 0, 0.5])))
        y = self.random.choice(
            [
                lambda: self.op("MaxPool", x, kernel_shape=[3, 2], pads=[1, 1, 1, 0]),
                lambda: self.op("Pad", x, self.constant([0, 0, 1, 0, 0, 0, 0, 2]), value),
                lambda: self.op("Pad", x, self.constant([0, 0, 1, 0, 0, 0, 0, 1]), mode="edge"),
                lambda: self.op("Transpose", x, perm=[0, 1, 3, 2]),
                lambda: self.op("Resize", x, "", self.constant(np.float32([1, 1, 2, 2]))),
                lambda: self.op("Relu", x),
            ]
        )()
        return self.requantized(y) if self.random.random() < 0.6 else y

    def join(self, x):
        other = self.requantized(self.op("Neg", x) if self.random.random() < 0.5 else x)
        if self.random.random() < 0.4:
            return self.requantized(self.op("Add", x, other))
        y = self.op("Concat", x, other, axis=self.random.choice([2, 3]))
        return self.requantized(y) if self.random.random() < 0.7 else y


def assert_same(got, expected):
    for own, wanted in zip(got, expected, strict=True):
        np.testing.assert_array_equal(own, wanted, strict=True)


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.exhaustive)], ids=str
)
def test_the_rewrites_change_no_bit(seeds):
    for seed in seeds:
        network = RandomNetwork(seed)
        graph = specialize(network.proto, [network.x])
        verify_graph(lowered := rewrites.lower_quantized(graph))
        assert_same(*(reference.evaluate(own, [network.x]) for own in (lowered, graph)))


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.exhaustive)], ids=str
)
def test_nor_does_the_device(swiftshader, seeds):
    for seed in seeds:
        network = RandomNetwork(seed)
        got = iree_spv.compile(network.proto, device=swiftshader)(network.x)
        expected = reference.evaluate(specialize(network.proto, [network.x]), [network.x])
        assert_same(got if isinstance(got, tuple) else [got], expected)
