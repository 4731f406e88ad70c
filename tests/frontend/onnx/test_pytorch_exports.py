"""Networks from both of PyTorch's exporters, against onnxruntime."""

import functools
import io
import warnings

import pytest

from iree_spv import Dim, frontend
from tests.support import needs
from tests.support.onnx_models import assert_matches_onnxruntime, onnx
from tests.support.ranges import assert_agrees, at_fixed_sizes, fitted, ranges_of

torch = needs.module("torch")
needs.module("onnxscript")
nn, functional = torch.nn, torch.nn.functional


def block(inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    nn.init.kaiming_normal_(convolution.weight)  # So that no two scores come close.
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class Detector(nn.Module):
    """Two scales, boxes decoded in place on a grid, and the best pairs of a box and a class."""

    shapes = ((2, 3, 32, 48),)
    classes, kept = 5, 10

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(block(3, 8, 2), block(8, 16, 2))
        self.half_block, self.down, self.neck = block(8, 8), block(16, 16, 2), block(32, 16)
        self.heads = nn.ModuleList(nn.Conv2d(16, 4 + self.classes, 1) for _ in range(2))

    def forward(self, image):
        kept, changed = self.stem(image).chunk(2, 1)
        fine = torch.cat([kept, changed + self.half_block(changed)], 1)
        coarse = self.down(fine)
        fine = self.neck(torch.cat([fine, functional.interpolate(coarse, scale_factor=2)], 1))
        rows = [self.decode(head(x)) for head, x in zip(self.heads, (fine, coarse), strict=True)]
        boxes, scores = torch.cat(rows, 1).split([4, self.classes], -1)
        best = scores.amax(-1).topk(self.kept).indices.unsqueeze(-1)
        boxes = boxes.gather(1, best.repeat(1, 1, 4))
        scores, pair = scores.gather(1, best.repeat(1, 1, self.classes)).flatten(1).topk(self.kept)
        batch = torch.arange(image.shape[0])[:, None]
        return boxes[batch, pair // self.classes], scores, pair % self.classes

    def decode(self, x):
        y = x.permute(0, 2, 3, 1).sigmoid()
        rows, columns = torch.meshgrid(*map(torch.arange, y.shape[1:3]), indexing="ij")
        y[..., :2] = y[..., :2] * 2 - 0.5 + torch.stack([columns, rows], -1)
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2
        return y.flatten(1, 2)


class FlowWarp(nn.Module):
    """Estimates a flow between two frames, warps the second, and correlates it with the first."""

    shapes = ((1, 3, 18, 22), (1, 3, 18, 22))

    def __init__(self):
        super().__init__()
        self.estimate = nn.Sequential(block(6, 8, 2), nn.Conv2d(8, 2, 3, padding=1))

    def forward(self, first, second):
        height, width = first.shape[2:]
        flow = self.estimate(torch.cat([first, second], 1))
        flow = 4 * functional.interpolate(
            flow, (height, width), mode="bilinear", align_corners=True
        )
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        grid = torch.stack([columns, rows]).float() + flow
        grid[:, 0] = 2 * grid[:, 0] / (width - 1) - 1
        grid[:, 1] = 2 * grid[:, 1] / (height - 1) - 1
        warped = functional.grid_sample(
            second, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=True
        )
        pair = [functional.normalize(x, dim=1) for x in (first, warped)]
        return warped, torch.einsum("nchw,nchv->nhwv", *pair)


class MaskedWarp(nn.Module):
    """Blanks what a warp takes from outside the image, by assignments through masks."""

    shapes = ((2, 3, 6, 7), (2, 6, 7, 2))

    def forward(self, image, grid):
        inside = functional.grid_sample(torch.ones_like(image), grid, align_corners=False)
        inside[inside < 0.999] = 0
        inside[inside > 0] = 1
        warped = functional.grid_sample(image, grid, align_corners=False) * inside
        warped[image < -1] = -2.5
        return warped


class ConvolutionalGru(nn.Module):
    """A convolutional GRU over the frames of a clip, then a plain one over the last state."""

    shapes = ((2, 4, 3, 10, 12),)

    def __init__(self):
        super().__init__()
        self.gates, self.candidate = nn.Conv2d(9, 12, 3, padding=1), nn.Conv2d(9, 6, 3, padding=1)
        self.reader = nn.GRU(6, 5, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, clip):
        state, states = clip.new_zeros(clip.shape[0], 6, *clip.shape[3:]), []
        for frame in clip.unbind(1):
            update, reset = self.gates(torch.cat([frame, state], 1)).sigmoid().chunk(2, 1)
            candidate = self.candidate(torch.cat([frame, reset * state], 1)).tanh()
            state = (1 - update) * state + update * candidate
            states.append(state)
        columns = state.mean(2, keepdim=True).squeeze(2).transpose(1, 2)
        return torch.stack(states, 1), self.reader(columns)[0]


@functools.cache
def export(network, dynamo):
    torch.manual_seed(0)
    module, inputs = network().eval(), tuple(map(torch.randn, network.shapes))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            proto = torch.onnx.export(module, inputs, dynamo=True, verbose=False).model_proto
        else:
            # With an open batch, this exporter leaves the arithmetic on shapes in the graph.
            file, names = io.BytesIO(), [f"x{k}" for k in range(len(inputs))]
            axes = {name: {0: "batch"} for name in names}
            torch.onnx.export(
                module, inputs, file, dynamo=False, input_names=names, dynamic_axes=axes
            )
            proto = onnx.load_model_from_string(file.getvalue())
    return proto, [x.numpy() for x in inputs]


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("network", [Detector, FlowWarp, ConvolutionalGru, MaskedWarp])
def test_on_swiftshader(network, dynamo, swiftshader):
    assert_matches_onnxruntime(*export(network, dynamo), swiftshader, 1e-4)


@pytest.mark.parametrize(("network", "step"), [(Detector, 8), (FlowWarp, 1)])
def test_with_ranges_of_sizes(network, step):
    torch.manual_seed(0)
    file, names = io.BytesIO(), [f"x{k}" for k in range(len(network.shapes))]
    settings = {"input_names": names, "dynamic_axes": {name: [0, 2, 3] for name in names}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = tuple(map(torch.randn, network.shapes))
        torch.onnx.export(network().eval(), inputs, file, dynamo=False, **settings)
    model, side = frontend.read(onnx.load_model_from_string(file.getvalue())), Dim(16, 40)
    graph = fitted(model, *[(Dim(1, 3), 3, side, side)] * len(names))
    assert list(ranges_of(graph).values()) == [range(1, 4), *[range(16, 41, step)] * 2]
    assert_agrees(graph, at_fixed_sizes(model))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["lavapipe-system", "lavapipe"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("network", [Detector, FlowWarp, ConvolutionalGru])
def test_on_lavapipe(network, dynamo, open_driver, name):
    assert_matches_onnxruntime(*export(network, dynamo), open_driver(name), 1e-4)
