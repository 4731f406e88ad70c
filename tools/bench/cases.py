"""The correctness cases of tools/gpu-check. Each runs in a process of its own, so that a driver's
crash costs one case: `python -m tools.bench.cases NAME DEVICE [REMOTE]`.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import iree_spv
from iree_spv import ops
from iree_spv.bundle.model import DispatchCommand
from iree_spv.dtypes import DType
from iree_spv.errors import DeviceError
from iree_spv.reference.comparison import compare
from iree_spv.runtime import Device
from iree_spv.runtime.variants import variant_for
from iree_spv.target import Target, load_target, target_names
from tools import drivers
from tools.bench import contenders, race, sizes
from tools.bench.layers import Array, Layer, relative_error

FILES = {path.stem: path for path in sorted((drivers.ROOT / "tests" / "cases").glob("*.mlir"))}

_GPU_CORES = 32  # With fewer, the rules would see no need to split a reduction.

Problem = tuple[str, list[Array], Array]  # MLIR, its arguments and its result.
Report = dict[str, Any]


@dataclass(frozen=True)
class UnitCase:
    """A program for which the GPU rules must use one of a device's units, if it has that unit."""

    problem: Callable[[], Problem]
    is_offered: Callable[[Target], bool]
    is_used: Callable[[DispatchCommand], bool]
    without_matrices: bool = False


def _layer(size: tuple[int, int], cin: int, cout: int, side: int, **others: Any) -> Problem:
    layer = Layer("case", size, cin, cout, (side, side), (side // 2, side // 2), **others)
    answer = layer.in_layout(layer.answer()).astype(layer.image.dtype)
    return layer.mlir(), [layer.in_layout(layer.image)], answer


def _bytes_product() -> Problem:
    random = np.random.default_rng(0)
    left, right = (random.integers(-128, 128, shape, np.int8) for shape in ((75, 200), (200, 52)))
    text = """
    func.func @main(%a: tensor<75x200xi8>, %b: tensor<200x52xi8>) -> tensor<75x52xi32> {
      %zero = arith.constant dense<0> : tensor<75x52xi32>
      %c = linalg.matmul ins(%a, %b : tensor<75x200xi8>, tensor<200x52xi8>)
          outs(%zero : tensor<75x52xi32>) -> tensor<75x52xi32>
      return %c : tensor<75x52xi32>
    }"""
    return text, [left, right], left.astype(np.int32) @ right.astype(np.int32)


def _matrices(operand: DType) -> tuple[Callable[[Target], bool], Callable[[DispatchCommand], bool]]:
    return (
        lambda target: any(it.operand is operand for it in target.matrix_shapes),
        lambda dispatch: any(it.operand is operand for it in dispatch.shader.matrix_shapes),
    )


def _feature(name: str) -> tuple[Callable[[Target], bool], Callable[[DispatchCommand], bool]]:
    return (
        lambda target: name in target.features and bool(target.subgroup_size),
        lambda dispatch: name in dispatch.shader.features,
    )


def _is_split(dispatch: DispatchCommand) -> bool:
    """The rules give a count of workgroups to reductions alone."""
    axes = dispatch.config["axes"]
    return any(role == "workgroup" for axis in axes for role, _ in axis["factors"])


UNITS = {
    "f16_matrices": UnitCase(
        lambda: _layer((21, 35), 40, 56, 3, batch=2, dtype="f16"), *_matrices(DType.f16)
    ),
    "f16_matrices_unaligned": UnitCase(
        lambda: _layer((23, 19), 37, 53, 3, stride=2, dtype="f16"), *_matrices(DType.f16)
    ),
    "i8_matrices": UnitCase(_bytes_product, *_matrices(DType.i8)),
    "packed_dot_products": UnitCase(_bytes_product, *_feature("integer_dot_product"), True),
    "subgroup_sums": UnitCase(lambda: _layer((1, 1), 4100, 50, 1), *_feature("subgroup_shuffle")),
    "split_reduction": UnitCase(lambda: _layer((2, 2), 8000, 8, 3), lambda _: True, _is_split),
}


def _check_range(device: Device) -> Report:
    """One program at the ends of its range, and at sizes that leave every tile ragged."""
    layer, faults = Layer("case", (32, 32), 24, 40, (3, 3), (1, 1)), []
    sides = [iree_spv.Dim(1, 200, typical=n) for n in layer.size]
    value = _layer_of(layer, ops.input((1, layer.cin, *sides)))
    for precision, tolerance in race.TOLERANCES.items():
        program = iree_spv.compile(value, device=device, precision=precision)
        for size in ((32, 32), (1, 1), (200, 200), (7, 131), (67, 2)):
            sized = replace(layer, size=size)
            if (error := relative_error(program(sized.image), sized.answer())) > tolerance:
                faults.append(f"{precision} at {size}: relative error {error:.1e}")
    return {"outcome": "; ".join(faults) or "right"}


def _check_targets(device: Device) -> Report:
    """The device must take its own variant if that fits, and all that fit must be right."""
    (text, arguments, expected), own = _layer((21, 35), 40, 56, 3, dtype="f16"), device.target.name
    names = dict.fromkeys([own, *(it for it in target_names() if load_target(it).rules == "gpu")])
    faults = {}
    with tempfile.TemporaryDirectory() as folder:
        iree_spv.compile(text, target=list(names)).save(folder)
        taken = iree_spv.load(folder, device).target
        for name in names:
            program = iree_spv.load(folder, device, target=name)
            try:
                variant_for(device, program._bundle)
            except DeviceError:
                continue
            faults[name] = compare(program(*arguments), expected)
    wrong = [f"{name}: {fault}" for name, fault in faults.items() if fault]
    wrong += [f"it took {taken}, not {own}"] * (own in faults and taken != own)
    return {"outcome": "; ".join(wrong) or "right", "taken": taken, "variants_run": list(faults)}


def _check_images(device: Device) -> Report:
    """Pixels in and out, around a layer whose results reach beyond white."""
    layer = Layer("case", (37, 53), 3, 3, (3, 3), (1, 1))
    pixels = np.random.default_rng(0).integers(0, 256, (*layer.size, 4), np.uint8)
    vars(layer)["image"] = np.moveaxis(pixels[None, ..., 2::-1], -1, 1) / 64 - 2
    expected = np.full(pixels.shape, 255.0)
    expected[..., :3] = np.moveaxis(layer.answer()[0], 0, -1).clip(0, 1) * 255
    images = {"input": iree_spv.Image("bgr", 1 / 64, -2), "output": iree_spv.Image("rgb")}
    value = _layer_of(layer, ops.input(layer.image.shape))
    steps = np.abs(iree_spv.compile(value, device=device, images=images)(pixels) - expected).max()
    return {"outcome": "right" if steps < 1 else f"a byte is {steps:.1f} steps off"}


def _layer_of(layer: Layer, image: Any) -> Any:
    return ops.relu(ops.conv2d(image, layer.weights, layer.bias, padding=layer.pad))


def _time_range(name: str, device: Device) -> Report:
    return {"outcome": "right", **sizes.measure(name, device=device)}


PROGRAMS: dict[str, Callable[[Device], Report]] = {
    "range_of_sizes": _check_range,
    "several_targets": _check_targets,
    "images": _check_images,
}
NAMES = (*UNITS, *PROGRAMS, *FILES)
# These are timed too, so they must have the device to themselves.
RANGES = {f"ranges/{it}": partial(_time_range, it) for it in ("detector", "recogniser")}


def check(name: str, device: str, remote: str | None = None) -> Report:
    """`outcome` is "right" or the fault; a case of `UNITS` also says whether its unit ran."""
    agent = [] if remote is None else [remote]
    try:
        if name in FILES:
            return _check_file(name, [f"--device={device}", *(f"--remote={it}" for it in agent)])
        report: Report = json.loads(
            contenders.run([sys.executable, "-m", __name__, name, device, *agent]).splitlines()[-1]
        )
        return report
    except contenders.Failure as error:
        return {"outcome": str(error)}


def _check_file(name: str, flags: list[str]) -> Report:
    path = FILES[name]
    command = [sys.executable, "-m", "iree_spv.cli.run", str(path), *flags]
    with np.load(path.with_suffix(".npz")) as arrays, tempfile.TemporaryDirectory() as scratch:
        for key in sorted(arrays, key=lambda key: (len(key), key)):
            np.save(f"{scratch}/{key}.npy", arrays[key])
            flag = "--input" if key.startswith("in") else "--expected_output"
            command.append(f"{flag}=@{scratch}/{key}.npy")
        contenders.run(command)
    return {"outcome": "right"}


def _check_unit(case: UnitCase, device: Device) -> Report:
    target = replace(device.target, rules="gpu", cores=max(device.target.cores, _GPU_CORES))
    if case.without_matrices:
        target = target.without_matrices()
    text, arguments, expected = case.problem()
    program = iree_spv.compile(text, device=device, target=target, tuned=False)
    has_run = any(map(case.is_used, program.dispatches))
    fault = compare(program(*arguments), expected)
    if case.is_offered(target) and not has_run:
        fault = fault or "the device has this unit, but no kernel used it"
    return {"outcome": fault or "right", "unit_ran": has_run}


def _check_here(name: str, selector: str, remote: str | None = None) -> Report:
    device = iree_spv.open_device(selector, remote=remote)
    return _check_unit(UNITS[name], device) if name in UNITS else (PROGRAMS | RANGES)[name](device)


if __name__ == "__main__":
    print(json.dumps(_check_here(*sys.argv[1:])))
