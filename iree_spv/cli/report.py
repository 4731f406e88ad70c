"""`spv-compile --report`: what each kernel asks of the device, without running it."""

from __future__ import annotations

from iree_spv import compiler
from iree_spv.cli import common
from iree_spv.ir.graph import Graph
from iree_spv.kernel.statistics import statistics
from iree_spv.target import Target

_HEADER = (
    *("kernel", ">workgroups", ">invocations", ">wasted lanes", ">shared bytes", ">accumulators"),
    *(">loads/MA", ">MA/element", ">coalescing", ">bank conflicts", "source"),
)


def print_report(graph: Graph, target: Target, options: compiler.Options) -> None:
    rows = []
    for step in compiler.plan(graph, target, options).launches:
        found = statistics(step.kernel, target.subgroup_size or 32)
        loads = found.loads_per_multiply_add
        rows.append(
            [
                step.kernel.name,
                str(found.workgroups),
                str(step.kernel.workgroup_size),
                f"{found.wasted_lanes:.0%}",
                str(found.shared_bytes),
                str(found.live_accumulators),
                "-" if loads is None else f"{loads:.3f}",
                "-" if loads is None else f"{found.multiply_adds_per_global_element:.1f}",
                f"{found.load_coalescing:.0%}, {found.store_coalescing:.0%}",
                f"{found.inner_bank_conflicts}, {found.bank_conflicts}",
                step.source,
            ]
        )
    common.print_table(_HEADER, rows)
