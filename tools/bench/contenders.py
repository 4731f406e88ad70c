"""How each contender is made ready to run a workload, in its own best layout."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import iree_spv
from tools.bench import ncnn_net
from tools.bench.layers import Array, Layer
from tools.bench.model import Model

Workload: TypeAlias = Layer | Model

OURS = "iree_spv"
_TIMED_SECONDS = 0.01  # Of device time between two timestamps.
_NCNN_VIEWS = {"Squeeze"}  # Its converter writes these, though they lack a kernel.
IREE_FLAGS = ("--iree-hal-target-device=vulkan",)


class Failure(iree_spv.Error):
    """Why a contender has no time."""


@dataclass(frozen=True)
class Settings:
    device: str  # Its whole name, by which each contender finds it.
    winograd: str = "annotated"
    tuned: bool = True
    configs: tuple[str, ...] = ()
    half_precision: str = "f16"  # The mode in which this project runs f16 workloads.
    torch_device: str = "cuda"
    remote: str | None = None  # The command that starts the device's agent.
    cache: bool = False  # Whether compilers and drivers may use their caches on disk.


@dataclass(frozen=True)
class Ready:
    call: Callable[[], Any]  # NumPy in to NumPy out.
    answer: Callable[[Any], Array]  # From what `call` returned, to channels-first.
    device_seconds: Callable[[], float] | None = None  # One run by the device's own clock.
    flops: int = 0
    note: str = ""
    matrix_units: bool | None = None  # Whether any kernel uses them, where that is known.
    converted_at: float | None = None  # When its own model file was ready, by `perf_counter`.


if "GPU_CHECK_TORCH" in os.environ:  # Last, so that it adds PyTorch and replaces nothing.
    sys.path.append(os.environ["GPU_CHECK_TORCH"])


def program_path(name: str) -> str:
    """A program of this Python's environment, which need not be activated."""
    beside = Path(sys.executable).with_name(name)
    return str(beside) if beside.exists() else name


def _channels_first(workload: Workload, array: Array) -> Array:
    last = isinstance(workload, Layer) and workload.channels_last
    return np.moveaxis(array, -1, 1) if last else array


def prepare_ours(workload: Workload, settings: Settings, scratch: Path) -> Ready:
    is_layer = isinstance(workload, Layer)
    image = workload.in_layout(workload.image) if isinstance(workload, Layer) else workload.image
    with warnings.catch_warnings(record=True) as heard:
        program = iree_spv.compile(
            workload.mlir() if isinstance(workload, Layer) else workload.path,
            device=settings.device,
            remote=settings.remote,
            configs=settings.configs,
            winograd=settings.winograd,
            precision=settings.half_precision if workload.dtype == "f16" else "f32",
            tuned=settings.tuned,
            cache=settings.cache,
            shapes=[image.shape],
        )

    def device_seconds() -> float:
        executable, arrays = program._prepare([image])
        once = executable.device_seconds(arrays, 1)
        repeats = min(int(_TIMED_SECONDS / once), 200)
        return executable.device_seconds(arrays, repeats) if repeats > 1 else once

    notes = [f"{len(program.dispatches)} dispatches"] * (not is_layer)
    return Ready(
        lambda: program(image),
        lambda result: _channels_first(workload, result),
        device_seconds,
        sum(dispatch.flops for dispatch in program.dispatches),
        "; ".join([*notes, *(str(warning.message) for warning in heard)]),
        any(dispatch.shader.matrix_shapes for dispatch in program.dispatches),
    )


def prepare_ncnn(workload: Workload, settings: Settings, scratch: Path) -> Ready:
    import ncnn

    names = [ncnn.get_gpu_info(k).device_name() for k in range(ncnn.get_gpu_count())]
    if settings.device not in names:
        raise Failure(f"it sees {names}, and not {settings.device}")
    if isinstance(workload, Layer):
        ncnn_net.write_layer(workload, scratch / "net")
    elif workload.is_network:
        ncnn_net.write_model(workload.path, scratch / "net")
    elif workload.stored:
        for suffix in (".param", ".bin"):
            shutil.copy(workload.stored.with_suffix(suffix), scratch / f"net{suffix}")
    else:
        ncnn_net.convert_model(workload.path, workload.image.shape, scratch / "net")
    converted_at, net = time.perf_counter(), ncnn.Net()
    net.opt.use_vulkan_compute = True
    half = workload.dtype == "f16"
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = half
    net.set_vulkan_device(names.index(settings.device))
    if net.load_param(str(scratch / "net.param")) or net.load_model(str(scratch / "net.bin")):
        raise Failure("it did not load the model")
    lacking = {it.type for it in net.layers() if not it.support_vulkan}
    if computing := lacking - _NCNN_VIEWS:
        raise Failure(f"it has no Vulkan kernel for {min(computing)}")
    note = "; ".join(f"{name} runs on the processor" for name in sorted(lacking))
    images = workload.image.astype(np.float32, order="C")  # A Mat ignores strides.
    (first,), (last,) = net.input_names(), net.output_names()

    def call() -> Array:
        with net.create_extractor() as extractor:
            # A Mat that wraps an array lacks the aligned channels that its Vulkan upload assumes.
            given = (ncnn.Mat(images, 0) if len(images) > 1 else ncnn.Mat(images[0])).clone()
            extractor.input(first, given)
            status, result = extractor.extract(last)
            if status:
                raise Failure(f"it ended with status {status}")
            return (
                np.array(result.numpy(batch_index=0)) if len(images) > 1 else np.array(result)[None]
            )

    return Ready(call, lambda result: result, note=note, converted_at=converted_at)


def prepare_litert(workload: Workload, settings: Settings, scratch: Path) -> Ready:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import GpuOptions, Options

    from tools.bench import litert_net

    if not (isinstance(workload, Model) and workload.is_network):
        raise Failure("only the five networks are translated for it")
    shape = litert_net.write_model(workload.path, scratch / "net.tflite")
    image, converted_at = np.moveaxis(workload.image, 1, -1).copy(), time.perf_counter()
    precision = GpuOptions(enforce_f32=workload.dtype == "f32")
    options = Options(HardwareAccelerator.GPU, gpu_options=precision)
    net = CompiledModel.from_file(str(scratch / "net.tflite"), options=options)
    if not net.is_fully_accelerated():
        raise Failure("it leaves some layers to the processor")
    (given,), (result,) = net.create_input_buffers(0), net.create_output_buffers(0)

    def call() -> Any:
        given.write(image)
        net.run_by_index(0, [given], [result])
        return result.read(int(np.prod(shape)), np.float32)

    return Ready(call, lambda it: np.moveaxis(it.reshape(shape), -1, 1), converted_at=converted_at)


def prepare_iree(workload: Workload, settings: Settings, scratch: Path) -> Ready:
    import iree.runtime

    assert isinstance(workload, Layer)
    module, image = scratch / "layer.vmfb", workload.in_layout(workload.image)
    run([program_path("iree-compile"), "-", *IREE_FLAGS, "-o", str(module)], workload.mlir())
    function = iree.runtime.load_vm_flatbuffer(module.read_bytes(), driver="vulkan").main

    def answer(_: object) -> Array:
        # Its Python binding cannot read a result back on these drivers, so its calls are timed
        # without that copy, to its advantage, and its command gives the answer.
        np.save(scratch / "x.npy", image)
        files = [f"--module={module}", f"--input=@{scratch}/x.npy", f"--output=@{scratch}/y.npy"]
        run([program_path("iree-run-module"), "--device=vulkan", *files])
        return _channels_first(workload, np.load(scratch / "y.npy"))

    return Ready(lambda: function(image), answer)


def prepare_cudnn(workload: Workload, settings: Settings, scratch: Path) -> Ready:
    import torch

    from tools.bench import torch_net

    is_seen = torch.cuda.is_available() and torch.cuda.get_device_name() == settings.device
    if settings.torch_device == "cuda" and not is_seen:
        raise Failure(f"PyTorch does not see {settings.device} through CUDA")
    runner = torch_net.fastest(workload, settings.torch_device)
    return Ready(runner.call, lambda result: result, runner.device_seconds, note=runner.note)


def absence(name: str, settings: Settings) -> str | None:
    """Why a peer cannot take part at all, if it cannot."""
    if settings.remote is not None:
        return "it cannot use a remote device"
    module = {"ncnn": "ncnn", "LiteRT": "ai_edge_litert", "IREE": "iree", "cuDNN": "torch"}[name]
    if name == "cuDNN" and settings.torch_device == "cuda" and "NVIDIA" not in settings.device:
        return "the device is not NVIDIA's"
    return None if importlib.util.find_spec(module) else f"the package {module} is not installed"


def run(command: list[str], text: str = "") -> str:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(str(error)) from None
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if line and "warning" not in line]
        lines = lines[-1:] if "Traceback" in done.stderr else lines
        raise Failure(lines[0] if lines else f"{command[0]} ended with status {done.returncode}")
    return done.stdout


PREPARE = {
    OURS: prepare_ours,
    "ncnn": prepare_ncnn,
    "LiteRT": prepare_litert,
    "IREE": prepare_iree,
    "cuDNN": prepare_cudnn,
}
