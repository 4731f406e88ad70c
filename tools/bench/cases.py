"""The correctness cases of tools/gpu-check. Each runs in a process of its own, so that a driver's
crash costs one case: `python -m tools.bench.cases NAME DEVICE [REMOTE]`.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import iree_spv
from iree_spv.bundle.model import DispatchCommand
from iree_spv.dtypes import DType
from iree_spv.reference.comparison import compare
from iree_spv.target import Target
from tools import drivers
from tools.bench import contenders
from tools.bench.layers import Array, Layer

FILES = {path.stem: path for path in sorted((drivers.ROOT / "tests" / "cases").glob("*.mlir"))}

_GPU_CORES = 32  # With fewer, the rules would see no need to split a reduction.

Problem = tuple[str, list[Array], Array]  # MLIR, its arguments and its result.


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
NAMES = (*UNITS, *FILES)


def check(name: str, device: str, remote: str | None = None) -> dict[str, Any]:
    """`outcome` is "right" or the fault; a case of `UNITS` also says whether its unit ran."""
    agent = [] if remote is None else [remote]
    try:
        if name in FILES:
            return _check_file(name, [f"--device={device}", *(f"--remote={it}" for it in agent)])
        report: dict[str, Any] = json.loads(
            contenders.run([sys.executable, "-m", __name__, name, device, *agent]).splitlines()[-1]
        )
        return report
    except contenders.Failure as error:
        return {"outcome": str(error)}


def _check_file(name: str, flags: list[str]) -> dict[str, Any]:
    path = FILES[name]
    command = [sys.executable, "-m", "iree_spv.cli.run", str(path), *flags]
    with np.load(path.with_suffix(".npz")) as arrays, tempfile.TemporaryDirectory() as scratch:
        for key in sorted(arrays, key=lambda key: (len(key), key)):
            np.save(f"{scratch}/{key}.npy", arrays[key])
            flag = "--input" if key.startswith("in") else "--expected_output"
            command.append(f"{flag}=@{scratch}/{key}.npy")
        contenders.run(command)
    return {"outcome": "right"}


def _check_unit(case: UnitCase, selector: str, remote: str | None = None) -> dict[str, Any]:
    device = iree_spv.open_device(selector, remote=remote)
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


if __name__ == "__main__":
    print(json.dumps(_check_unit(UNITS[sys.argv[1]], *sys.argv[2:])))
