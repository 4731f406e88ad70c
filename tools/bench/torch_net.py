"""Layers and networks in PyTorch, at cuDNN's best: fused, in its faster layout, as a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from tools.bench.layers import Array, Layer
from tools.bench.model import Model

Tensor = Any
Forward = Callable[[Tensor], Tensor]
Place = Callable[[Array], Tensor]  # Puts weights on the device, in the type and layout in use.

_GRAPH_SECONDS = 0.01  # A CUDA graph holds about this much work, so that its launch is lost in it.


class Runner:
    """One way to run a workload. The CPU stands in for CUDA where there is none, to test this."""

    def __init__(self, workload: Layer | Model, device: str, layout: Any, fused: bool) -> None:
        self.note = f"{'fused' if fused else 'unfused'}, {str(layout).removeprefix('torch.')}"
        dtype = torch.float16 if workload.dtype == "f16" else torch.float32

        def arranged(tensor: Tensor) -> Tensor:
            return tensor.contiguous(memory_format=layout) if tensor.dim() == 4 else tensor

        def place(array: Array) -> Tensor:
            return arranged(torch.tensor(array).to(device, dtype))

        self._host = torch.from_numpy(workload.image)
        if isinstance(workload, Layer):  # A layer's image comes in each contender's best layout.
            self._host, forward = arranged(self._host), _layer(workload, place, fused)
        else:  # A network takes and gives f32 with channels first, for all contenders alike.
            inner = _network(workload.path, place, fused)

            def forward(x: Tensor) -> Tensor:
                result = inner(x.to(dtype, memory_format=layout))
                return result.to(torch.float32, memory_format=torch.contiguous_format)

        self._image = self._host.to(device)
        self._run = lambda: forward(self._image)
        self._once = _captured(self._run, 1, device)
        self._device, self._repeats, self._repeated = device, 1, self._once
        self._repeats = min(max(int(_GRAPH_SECONDS / self.device_seconds()), 1), 200)
        self._repeated = _captured(self._run, self._repeats, device)

    def call(self) -> Array:
        self._image.copy_(self._host)
        result: Array = self._once().cpu().numpy()
        return result

    def device_seconds(self) -> float:
        self._repeated()
        if self._device == "cpu":
            start = time.perf_counter()
            self._repeated()
            return (time.perf_counter() - start) / self._repeats
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        first.record()
        self._repeated()
        last.record()
        last.synchronize()
        return float(first.elapsed_time(last)) / 1e3 / self._repeats


def fastest(workload: Layer | Model, device: str) -> Runner:
    """The fastest of both layouts, fused and not. TF32 is off, so that f32 means f32."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    layouts = (torch.channels_last, torch.contiguous_format)
    ways = itertools.product(layouts, (True, False) if device == "cuda" else (False,))
    return min((Runner(workload, device, *way) for way in ways), key=Runner.device_seconds)


def _captured(run: Callable[[], Tensor], repeats: int, device: str) -> Callable[[], Tensor]:
    def repeated() -> Tensor:
        for _ in range(repeats - 1):
            run()
        return run()

    if device == "cpu":
        return repeated
    run()  # cuDNN chooses its algorithms now: it cannot time them during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = repeated()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _convolve(
    weights: Tensor,
    bias: Tensor,
    steps: tuple[Any, ...],  # Stride, padding, dilation and groups.
    fused: bool,
    x: Tensor,
    residual: Tensor = None,
) -> Tensor:
    """A convolution, its bias, a residual if there is one, and ReLU."""
    if not fused:
        y = functional.conv2d(x, weights, bias, *steps)
        return (y if residual is None else y.add_(residual)).relu_()
    if residual is None:
        return torch.cudnn_convolution_relu(x, weights, bias, *steps)
    return torch.cudnn_convolution_add_relu(x, weights, residual, 1.0, bias, *steps)


def _layer(layer: Layer, place: Place, fused: bool) -> Forward:
    steps = ([layer.stride] * 2, list(layer.pad), [layer.dilation] * 2, layer.groups)
    return functools.partial(_convolve, place(layer.weights), place(layer.bias), steps, fused)


def _network(path: Path, place: Place, fused: bool) -> Forward:
    """Translate the ops of the benchmark's networks; any other op is refused."""
    import onnx

    graph = onnx.load(path).graph
    constants = {it.name: onnx.numpy_helper.to_array(it) for it in graph.initializer}
    makers = {name: op for op in graph.node for name in op.output}
    uses = Counter(name for op in graph.node for name in op.input)

    def only_from(name: str, kind: str) -> Any:
        return (
            makers[name]
            if name in makers and uses[name] == 1 and makers[name].op_type == kind
            else None
        )

    def attributes(op: Any) -> dict[str, Any]:
        return {it.name: onnx.helper.get_attribute_value(it) for it in op.attribute}

    def convolution(op: Any) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
        given = attributes(op)
        steps = (
            given["strides"],
            given["pads"][:2],
            given.get("dilations", [1, 1]),
            given["group"],
        )
        return place(constants[op.input[1]]), place(constants[op.input[2]]), steps

    def translate(name: str) -> tuple[Callable[..., Tensor], list[str]]:
        op = makers[name]
        given, first = attributes(op), op.input[0]
        data = [constants[it] for it in op.input if it in constants]
        match op.op_type:
            case "Relu":
                added = only_from(first, "Add")
                if conv := only_from(added.input[0] if added else first, "Conv"):
                    function = functools.partial(_convolve, *convolution(conv), fused)
                    return function, [conv.input[0], *(added.input[1:] if added else ())]
                return torch.relu, [first]
            case "Conv":
                weights, bias, steps = convolution(op)
                return lambda x: functional.conv2d(x, weights, bias, *steps), [first]
            case "Mul" if (gate := only_from(op.input[1], "Sigmoid")) and gate.input[0] == first:
                return functional.silu, [first]
            case "Clip":
                return lambda x: x.clamp(float(data[0]), float(data[1])), [first]
            case "PRelu":
                slopes = place(data[0].reshape(-1))
                return lambda x: functional.prelu(x, slopes), [first]
            case "Add":
                return torch.add, list(op.input)
            case "Concat":
                return lambda *parts: torch.cat(parts, given["axis"]), list(op.input)
            case "Split":
                sizes, number = data[0].tolist(), list(op.output).index(name)
                return lambda x: x.split(sizes, given["axis"])[number], [first]
            case "MaxPool":
                window = (given["kernel_shape"], given["strides"], given["pads"][:2])
                return lambda x: functional.max_pool2d(x, *window), [first]
            case "Resize":
                return lambda x: functional.interpolate(x, scale_factor=float(data[0][2])), [first]
            case "DepthToSpace":
                return lambda x: functional.pixel_shuffle(x, given["blocksize"]), [first]
            case "GlobalAveragePool":
                return lambda x: x.mean((2, 3), keepdim=True), [first]
            case "Flatten":
                return lambda x: x.flatten(1), [first]
            case "Gemm":
                return functools.partial(
                    functional.linear, weight=place(data[0]), bias=place(data[1])
                ), [first]
            case "Identity":
                return lambda x: x, [first]
        raise ValueError(f"the translation to PyTorch does not know this {op.op_type}")

    needed = {graph.output[0].name}
    steps: list[tuple[str, Callable[..., Tensor], list[str]]] = []
    for name in reversed(makers):
        if name in needed:
            function, inputs = translate(name)
            needed.update(inputs)
            steps.insert(0, (name, function, inputs))
    last_reader = {source: name for name, _, inputs in steps for source in inputs}

    def forward(image: Tensor) -> Tensor:
        values = {graph.input[0].name: image}
        for name, function, inputs in steps:
            values[name] = function(*[values[source] for source in inputs])
            for source in set(inputs):  # Freed early, its memory is reused while still in cache.
                if last_reader[source] == name:
                    del values[source]
        return values[graph.output[0].name]

    return forward
