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

HEADS = Path(__file__).parents[1] / "frontend" / "onnx" / "detectors"


def candidates(count, classes, batch=1, side=30):
    random = np.random.default_rng(0)
    boxes = random.random((batch, count, 4), np.float32) * np.float32([side, side, 30, 30])
    boxes[..., 2:] += boxes[..., :2]
    return boxes, random.random((batch, classes, count), np.float32)


def frames(proto):
    """With many boxes above the heads' thresholds, with one, and with none."""
    (boxes,), (scores,) = candidates(200, 5)
    features = np.random.default_rng(1).random((1, 3, 16, 16), np.float32)
    one = scores.T * 0.1
    one[7, 0] = 0.95
    for own in (scores.T.copy(), one, scores.T * 0.1):
        by_size = {x.shape: x for x in (boxes, own, features)}
        shapes = [
            [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in proto.graph.input
        ]
        yield [by_size[tuple(shape)] for shape in shapes]
