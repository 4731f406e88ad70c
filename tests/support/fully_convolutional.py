"""Small networks that take images of any size, as ONNX with open dimensions."""

import numpy as np

from tests.support.onnx_models import model, node


class Net:
    """A chain of nodes on the input `x`; each method returns the name of its result."""

    def __init__(self, rank=2):
        self.rank, self.nodes, self.constants = rank, [], {}
        self.random = np.random.default_rng(0)

    def op(self, kind, *inputs, **attributes):
        names = [it if isinstance(it, str) else self.constant(it) for it in inputs]
        name = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(node(kind, ",".join(names), name, name=name, **attributes))
        return name

    def constant(self, value):
        array = np.asarray(value)
        name = f"w{len(self.constants)}"
        self.constants[name] = array.astype("f4") if array.dtype == float else array
        return name

    def conv(self, x, given, made, size=3, pads=None, kind="Conv", **attributes):
        channels = (made, given) if kind == "Conv" else (given, made)
        weights = self.random.normal(
            0, (given * size**self.rank) ** -0.5, (*channels, *[size] * self.rank)
        )
        if "auto_pad" not in attributes:
            attributes["pads"] = pads or [size // 2] * 2 * self.rank
        return self.op(kind, x, weights, self.random.normal(0, 0.1, made), **attributes)

    def pool(self, x, kind="MaxPool", size=2, stride=2, **attributes):
        window = {"kernel_shape": [size] * self.rank, "strides": [stride] * self.rank}
        return self.op(kind, x, **window, **attributes)

    def resize(self, x, by=2.0, **attributes):
        return self.op("Resize", x, "", [1.0, 1.0, *[by] * self.rank], **attributes)

    def model(self, *results, channels=2, inputs=None):
        inputs = inputs or {"x": (1, channels, *"dhw"[-self.rank :])}
        return model(self.nodes, inputs, self.constants, ",".join(results))


def denoiser():
    """A U-Net of two levels, for 3 channels. Its stride is 4."""
    n = Net()
    top = n.op("Relu", n.conv("x", 3, 4))
    middle = n.op("Relu", n.conv(n.pool(top), 4, 4))
    y = n.conv(n.pool(middle), 4, 4)
    y = n.conv(n.op("Concat", n.resize(y), middle, axis=1), 8, 4)
    return n.model(n.conv(n.op("Concat", n.resize(y), top, axis=1), 8, 3), channels=3)


def upscaler():
    """Doubles an image of 3 channels by a pixel shuffle, with a residual."""
    n = Net()
    y = n.conv(n.op("LeakyRelu", n.conv("x", 3, 4)), 4, 12)
    y = n.op("DepthToSpace", y, blocksize=2, mode="CRD")
    return n.model(n.op("Add", y, n.resize("x")), channels=3)


def rgba():
    """Bytes in and out, with the channels last and no batch."""
    n = Net()
    y = n.op("Unsqueeze", n.op("Transpose", n.op("Cast", "x", to=1), perm=[2, 0, 1]), [0])
    y = n.op("Clip", n.pool(y, size=2, stride=1, pads=[1, 0, 0, 1]), 0.0, 200.0)
    y = n.op("Cast", n.op("Transpose", n.op("Squeeze", y, [0]), perm=[1, 2, 0]), to=2)
    proto = n.model(y, inputs={"x": ("h", "w", 4)})
    proto.graph.input[0].type.tensor_type.elem_type = 2
    return proto


def image(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)
