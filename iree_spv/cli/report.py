"""`spv-compile --report`: what each kernel asks of the device, without running it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click
from rich.filesize import decimal

from iree_spv import compiler
from iree_spv.bundle.model import Bundle, DispatchCommand
from iree_spv.cli import common
from iree_spv.dtypes import DType
from iree_spv.ir.expr import walk
from iree_spv.kernel import ir
from iree_spv.kernel.statistics import statistics
from iree_spv.kernel.traversal import expressions
from iree_spv.planner import Launch
from iree_spv.schedule.waste import wasted_lanes
from iree_spv.target import Target

if TYPE_CHECKING:  # Compiling for a target never loads the runtime.
    from iree_spv.runtime import Device

_USUAL_LANES = 32  # Of a subgroup, where the target fixes none.
_MOST_LAYERS = 3  # Names in a row.

Cells = dict[str, str]  # By heading, as `print_table` takes it.


def print_report(plan: compiler.Plan, bundle: Bundle, device: Device | None) -> None:
    """`bundle` is the linked plan. With a device, its driver's own figures are added."""
    kernels: dict[object, Cells] = {}  # Layers of one shape share their cells.
    rows: list[Cells] = []
    for launch, dispatch in zip(plan.launches, bundle.dispatches, strict=True):
        if (key := (dispatch.shader, dispatch.signature)) not in kernels:
            kernels[key] = _kernel_cells(launch, plan.target)
            kernels[key] |= _driver_cells(dispatch, device) if device else {}
        more = ["..."] * (len(dispatch.layers) > _MOST_LAYERS)
        name = dispatch.name + " (once)" * (len(rows) < bundle.once)
        rows.append(
            {"kernel": name, "layers": ", ".join([*dispatch.layers[:_MOST_LAYERS], *more])}
            | kernels[key]
            | {">moved": decimal(_moved(dispatch, bundle)), "source": launch.source}
        )
    if rows:
        common.print_table([*rows[0]], [[row.get(name, "-") for name in rows[0]] for row in rows])
    click.echo(_totals(bundle))
    if device and rows and ">registers" not in rows[0]:
        teller = "agent" if device.is_remote else "driver"
        click.echo(f"The {teller} of {device.name} tells no registers, spills or occupancy.")


def print_stored(bundle: Bundle) -> None:
    weights = decimal(sum(it.size_bytes for it in bundle.weights))
    click.echo(f"Stored for all targets: shaders {len(bundle.stored_shaders)}, weights {weights}")


def _kernel_cells(launch: Launch, target: Target) -> Cells:
    kernel, lanes = launch.kernel, target.subgroup_size or _USUAL_LANES
    found = statistics(kernel, lanes)
    loads = found.loads_per_multiply_add
    read, written = (
        ",".join(dict.fromkeys(str(it.dtype) for it in kernel.buffers if it.space is space))
        for space in (ir.Space.INPUT, ir.Space.OUTPUT)
    )
    return {
        "types": f"{read}->{written}",
        "units": ",".join(_units(kernel)) or "plain",
        ">workgroups": str(found.workgroups),
        ">invocations": str(kernel.workgroup_size),
        ">wasted lanes": f"{wasted_lanes(launch.dispatch, launch.schedule, target, lanes):.0%}",
        ">shared bytes": str(found.shared_bytes),
        ">accumulators": str(found.live_accumulators),
        ">loads/MA": "-" if loads is None else f"{loads:.3f}",
        ">MA/element": "-" if loads is None else f"{found.multiply_adds_per_global_element:.1f}",
        ">coalescing": f"{found.load_coalescing:.0%}, {found.store_coalescing:.0%}",
        ">bank conflicts": f"{found.inner_bank_conflicts}, {found.bank_conflicts}",
    }


def _units(kernel: ir.Kernel) -> list[str]:
    nodes = walk([root for it in ir.statements(kernel.body) for root in expressions(it)])
    done = {(e.op, e.dtype) for e in nodes}
    operations = {op for op, _ in done}
    uses = {
        "matrix": "matrix_multiply_add" in operations,
        "dot": "packed_dot" in operations,
        "half": ("multiply_add", DType.f16) in done,
        "subgroup": any(op.startswith("subgroup") for op in operations),
    }
    return [name for name, is_used in uses.items() if is_used]


def _driver_cells(dispatch: DispatchCommand, device: Device) -> Cells:
    from iree_spv.runtime.statistics import compile_shader

    if (it := compile_shader(device, dispatch)) is None:
        return {}
    return {
        ">registers": "-" if it.registers is None else str(it.registers),
        ">spills": "-" if it.spills is None else str(it.spills),
        ">occupancy": "-" if it.occupancy is None else f"{it.occupancy:.0%}",
    }


def _moved(dispatch: DispatchCommand, bundle: Bundle) -> int:
    return sum(it.size for it in dispatch.bindings if bundle.buffers[it.buffer].kind != "constant")


def _totals(bundle: Bundle) -> str:
    def allocated(kind: str) -> str:
        groups = ([bundle.buffers[index] for index in group] for group in bundle.allocations())
        sizes = (max(it.size_bytes for it in group) for group in groups if group[0].kind == kind)
        return decimal(sum(sizes))

    in_a_call = bundle.dispatches[bundle.once :]
    moved = sum(_moved(dispatch, bundle) for dispatch in in_a_call)
    once = f" (and {bundle.once} once for each size)" * bool(bundle.once)
    return (
        f"Total: dispatches {len(in_a_call)}{once}, shaders {len(bundle.shaders)}, "
        f"weights {allocated('constant')}, temporaries {allocated('temporary')}, "
        f"moved {decimal(moved)}"
    )
