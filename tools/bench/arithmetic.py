"""The driver's arithmetic peak and the Winograd variants: `python -m tools.bench.arithmetic`."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from functools import partial

import click
import numpy as np

import iree_spv
from iree_spv import spirv
from iree_spv.bundle.wrap import wrap_module
from iree_spv.cli import common
from iree_spv.dtypes import DType
from iree_spv.index import Index, Variable, variable
from iree_spv.ir import expr
from iree_spv.kernel import ir
from iree_spv.runtime import Executable
from tools.bench import layers, race, report

MODES = ("off", "f2", "f4", "f6")
_CHAINS, _STEPS, _TRIPS, _WORKGROUPS, _SIZE = 12, 32, 256, 64, 64


@common.command("arithmetic")
@report.driver_option
def main(driver: str | None) -> None:
    """Time multiply-adds alone, then each plain 3x3 layer directly and by each variant."""
    report.describe_machine(report.choose_device(driver))
    device = iree_spv.open_device()
    data = np.full(_WORKGROUPS * _SIZE, 0.5, np.float32)
    module = spirv.assemble(spirv.emit(_multiply_adds(), device.target).assembly)
    with Executable(device, wrap_module(module, [data, data], [_WORKGROUPS, 1, 1])) as peak:
        (seconds,) = _in_turns({"peak": partial(peak.run, [data, data])}).values()
    click.echo(f"peak: {2 * _CHAINS * _STEPS * _TRIPS * data.size / seconds / 1e9:.0f} GFLOP/s")
    report.print_line("times direct; error", MODES * 2)
    for layer in layers.load():
        if layer.kernel == (3, 3) and layer.stride == layer.dilation == layer.groups == 1:
            image, answer = layer.in_layout(layer.image), layer.in_layout(layer.answer())
            programs = {m: iree_spv.compile(layer.mlir(), winograd=m, tuned=False) for m in MODES}
            errors = [layers.relative_error(run(image), answer) for run in programs.values()]
            times = _in_turns({mode: partial(run, image) for mode, run in programs.items()})
            speeds = [f"{times['off'] / seconds:.2f}" for seconds in times.values()]
            report.print_line(layer.name, speeds + [f"{error:.1e}" for error in errors])


def _in_turns(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    rounds = [[race.warm(call) for call in calls.values()] for _ in range(7)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _multiply_adds() -> ir.Kernel:
    """Independent chains that stay in registers, with no access to memory in the loop."""
    size = _WORKGROUPS * _SIZE
    source = ir.FlatArray("source", DType.f32, size, ir.Space.INPUT)
    result = ir.FlatArray("result", DType.f32, size, ir.Space.OUTPUT)
    workgroup, own = variable(ir.WORKGROUP_IDS[0], _WORKGROUPS), variable(ir.INVOCATION_ID, _SIZE)
    here = expr.position(workgroup * _SIZE + own)
    x = total = ir.load(source, here)
    values = running = [ir.variable(f"chain{k}", DType.f32) for k in range(_CHAINS)]
    body: list[ir.Statement] = []
    for _ in range(_STEPS):
        values = [ir.multiply_add(value, x, x) for value in values]
        body += map(ir.Let, values)
    starts = [expr.const(k, DType.f32) for k in range(_CHAINS)]
    carried = tuple(map(ir.Carried, running, starts, values))
    for value in running:
        total = expr.apply("addf", total, value)
    loop = ir.For(Variable("trip", _TRIPS), Index(), 1, tuple(body), carried)
    statements = (loop, ir.Store(result, here, total))
    return ir.Kernel("peak", (), (source, result), (), _SIZE, (_WORKGROUPS, 1, 1), None, statements)


if __name__ == "__main__":
    main()
