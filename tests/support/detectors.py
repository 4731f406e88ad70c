"""Exported detection heads, and inputs for them.

They use torchvision's ops, and come from both of PyTorch's exporters. They take
200 boxes, their scores in 5 classes, and perhaps a feature map.

| Head    | Does                                                                   |
|---------|------------------------------------------------------------------------|
| plain   | `nms(...)[:100]` on each box's best class                              |
| masked  | Masks by a threshold first, and joins boxes, scores and classes        |
| batched | `torch.where`, then `batched_nms`, which branches on an empty input    |
| padded  | Pads the detections to 30 rows, and assigns to a column of the boxes   |
| head    | Clips and filters the boxes, then `nms`, `roi_align` and a classifier  |
| topk    | The best 30 of the scores above a threshold, or all if they are fewer  |
"""

from pathlib import Path

import numpy as np

from tests.support.onnx_models import onnx

HEADS = Path(__file__).parents[1] / "frontend" / "onnx" / "detectors"


def candidates(count, classes, batch=1, side=30):
    random = np.random.default_rng(0)
    boxes = random.random((batch, count, 4), np.float32) * np.float32([side, side, 30, 30])
    boxes[..., 2:] += boxes[..., :2]
    return boxes, random.random((batch, classes, count), np.float32)


def _declared(proto):
    return [[dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in proto.graph.input]


def head(name, count, classes=5):
    """The head with an open number of boxes, and the shapes for so many, or for a `Dim`."""
    proto = onnx.load(HEADS / f"{name}.onnx")
    del proto.graph.value_info[:]
    for dims in (x.type.tensor_type.shape.dim for x in proto.graph.input):
        if len(dims) == 2:
            dims[0].dim_param, dims[1].dim_value = "n", {4: 4, 5: classes}[dims[1].dim_value]
    return proto, [[n or count for n in shape] for shape in _declared(proto)]


def frames(proto, count=200):
    """With many boxes above the heads' thresholds, with one, and with none."""
    shapes = [tuple(n or count for n in shape) for shape in _declared(proto)]
    classes = max(shape[1] for shape in shapes if len(shape) == 2)
    (boxes,), (scores,) = candidates(count, classes)
    features = np.random.default_rng(1).random((1, 3, 16, 16), np.float32)
    if classes > 5:  # Each box is a candidate in just one of them.
        scores[scores < scores.max(0)] *= 0.1
    one = scores.T * 0.1
    one[7 % count, 0] = 0.95
    for own in (scores.T.copy(), one, scores.T * 0.1):
        by_size = {x.shape: x for x in (boxes, own, features)}
        yield [by_size[shape] for shape in shapes]
