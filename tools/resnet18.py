#!/usr/bin/env python3
"""Turn the trained ResNet-18 of timm/resnet18.a1_in1k into ONNX, and classify pictures with it.

Needs the `model` extra. PyTorch is not used: the graph is written here around the weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx

import iree_spv
from iree_spv.dtypes import Array

REPOSITORY = "timm/resnet18.a1_in1k"
SIZE, CROP = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Network:
    """Collects nodes. Each is named after its module in timm, and so is its output."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def normalized_conv(self, x: str, conv: str, norm: str, stride: int) -> str:
        size = self.weights[f"{conv}.weight"].shape[-1]
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        x = self.add("Conv", conv, x, f"{conv}.weight", **window)
        vectors = [f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        return self.add("BatchNormalization", norm, x, *vectors)

    def block(self, x: str, name: str, stride: int) -> str:
        y = self.normalized_conv(x, f"{name}.conv1", f"{name}.bn1", stride)
        y = self.add("Relu", f"{name}.act1", y)
        y = self.normalized_conv(y, f"{name}.conv2", f"{name}.bn2", 1)
        if stride > 1:
            x = self.normalized_conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.add("Relu", f"{name}.act2", self.add("Add", f"{name}.add", y, x))


def build(weights: Mapping[str, Array]) -> onnx.ModelProto:
    """The model from `image`, 1x3x224x224, to `logits`, 1x1000."""
    network = Network(weights)
    x = network.add("Relu", "act1", network.normalized_conv("image", "conv1", "bn1", 2))
    x = network.add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer in range(1, 5):
        x = network.block(x, f"layer{layer}.0", 1 if layer == 1 else 2)
        x = network.block(x, f"layer{layer}.1", 1)
    x = network.add("Flatten", "flatten", network.add("GlobalAveragePool", "global_pool", x))
    network.add("Gemm", "fc", x, "fc.weight", "fc.bias", transB=1)
    network.nodes[-1].output[0] = "logits"
    used = [name for node in network.nodes for name in node.input if name in weights]
    describe, classes = onnx.helper.make_tensor_value_info, len(weights["fc.bias"])
    graph = onnx.helper.make_graph(
        network.nodes,
        "resnet18",
        [describe("image", onnx.TensorProto.FLOAT, [1, 3, SIZE, SIZE])],
        [describe("logits", onnx.TensorProto.FLOAT, [1, classes])],
        [onnx.numpy_helper.from_array(weights[name], name) for name in used],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def download_weights() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    except Exception as error:  # The hub's client raises those of several HTTP libraries.
        raise click.ClickException(f"cannot download {REPOSITORY}: {error}") from None


def read_picture(path: Path) -> Array:
    """The middle of a picture, scaled and normalised as the model was trained."""
    from PIL import Image, ImageOps

    with Image.open(path) as opened:
        picture = ImageOps.exif_transpose(opened).convert("RGB")
    side = min(picture.size) * CROP
    left, top = (picture.width - side) / 2, (picture.height - side) / 2
    middle = picture.resize(
        (SIZE, SIZE), Image.Resampling.BICUBIC, (left, top, left + side, top + side)
    )
    pixels: Array = (np.asarray(middle) / 255 - MEAN) / DEVIATION
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def class_names() -> list[str]:
    """ImageNet's class names, from the timm package's data files. It is not imported."""
    try:
        folder = Path(str(metadata.distribution("timm").locate_file("timm/data/_info")))
        lines = (folder / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
        synsets = (folder / "imagenet_synsets.txt").read_text("utf-8").split()
    except (metadata.PackageNotFoundError, OSError):
        click.echo("For the names of the classes: pip install --no-deps timm", err=True)
        return []
    lemmas = dict(line.split("\t") for line in lines)
    return [lemmas[synset] for synset in synsets]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model", type=click.Path(dir_okay=False, path_type=Path), default="resnet18.onnx")
def export(model: Path) -> None:
    """Download the weights and write MODEL."""
    from safetensors.numpy import load_file

    proto = build(load_file(download_weights()))
    onnx.checker.check_model(proto)
    model.write_bytes(proto.SerializeToString())
    click.echo(f"wrote {model}")


@main.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("picture", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--device", help="The Vulkan device; by default the best one.")
def classify(model: Path, picture: Path, device: str | None) -> None:
    """Print the five likeliest classes of PICTURE."""
    try:
        image = read_picture(picture)
        logits = iree_spv.compile(model, device=device)(image)[0]
    except (iree_spv.Error, OSError) as error:
        raise click.ClickException(str(error)) from None
    powers, names = np.exp(logits - logits.max()), dict(enumerate(class_names()))
    for number in np.argsort(-logits)[:5]:
        click.echo(f"{powers[number] / powers.sum():6.1%}  {number:3}  {names.get(number, '')}")


if __name__ == "__main__":
    main()
