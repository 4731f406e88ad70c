"""`python -m tools.fuzz.worker JUDGE SEED...` judges seeds in a process that may die of one.

It prints a record before and after each seed, so whatever else is printed belongs to that seed.
"""

from __future__ import annotations

import faulthandler
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from iree_spv.dtypes import DType
from iree_spv.frontend.mlir import print_mlir
from iree_spv.index import Index
from iree_spv.ir import verify
from iree_spv.ir.graph import StructuredOp
from iree_spv.runtime import Device, open_device
from iree_spv.target import Target, load_target, target_names
from tools import drivers
from tools.fuzz.cases import Case, make_case
from tools.fuzz.iree_cpu import compile_for_cpu
from tools.fuzz.judges import Verdict, compare, judge, target_for
from tools.fuzz.shrink import reproducer, shrink

RECORD = "fuzz-record "
_PATIENCE = 120  # Seconds for one seed, before it counts as a hang.
_BATCH = 6  # Functions per call of IREE's compiler.


def examine(case: Case, machine: Device | Target) -> Verdict:
    """The verdict on a case; a fault's comes with a small reproducer."""
    verdict = judge(case, machine)
    if not verdict.is_fault:
        return verdict
    small = shrink(
        case,
        lambda other: target_for(other, machine),
        lambda other: judge(other, machine).outcome == verdict.outcome,
    )
    text = reproducer(small, target_for(small, machine))
    return Verdict(verdict.outcome, f"{judge(small, machine).detail or verdict.detail}\n{text}")


def main(name: str, seeds: Sequence[int]) -> None:
    if name == "iree":
        for start in range(0, len(seeds), _BATCH):
            _ask_iree({seed: make_case(seed) for seed in seeds[start : start + _BATCH]})
        return
    device = None if name == "interpreter" else _open(name)
    for seed in seeds:
        _begin(seed)
        machine = device or load_target(Random(f"profile {seed}").choice(target_names()))
        verdict = examine(make_case(seed), machine)
        _record(seed, verdict.outcome, verdict.detail)


def _open(name: str) -> Device:
    device = open_device(drivers.find(name))
    maps = Path("/proc/self/maps")
    if "VK_INSTANCE_LAYERS" in os.environ and "khronos_validation" not in maps.read_text():
        sys.exit("the validation layer was not loaded; tools/test installs it")
    return device


def _ask_iree(cases: dict[int, Case]) -> None:
    """What IREE cannot compile or run counts as refused: the fuzzer is not after its faults."""
    from iree.compiler import CompilerToolError

    for seed in [seed for seed, case in cases.items() if not _suits_iree(case)]:
        _record(seed, "refused", "IREE or MLIR does not define this program")
        del cases[seed]
    if not cases:
        return
    _begin(min(cases))
    texts = [print_mlir(replace(case.graph, name=f"f{seed}")) for seed, case in cases.items()]
    try:
        run = compile_for_cpu("".join(texts))
    except CompilerToolError as error:
        for seed, case in cases.items():
            if len(cases) > 1:
                _ask_iree({seed: case})
            else:
                _record(seed, "refused", str(error)[:400])
        return
    for (seed, case), text in zip(cases.items(), texts, strict=True):
        _begin(seed)
        try:
            results = run(f"f{seed}", *case.arguments)
        except ValueError as error:  # Its runtime rejects some of its compiler's output.
            _record(seed, "refused", str(error)[:400])
            continue
        verdict = compare(case, results)
        _record(seed, verdict.outcome, f"{verdict.detail}\n{text}" * verdict.is_fault)


def _suits_iree(case: Case) -> bool:
    """Leaves out ranges, bf16, i1, empty tensors, and batch_mmt4d, where IREE is not `einsum`."""
    tensors = [t for op in case.graph.ops for t in op.tensors]
    tensors += [port.tensor for port in case.graph.results]
    if case.anchors or any(t.dtype in (DType.bf16, DType.i1) or not t.size for t in tensors):
        return False
    return all(_is_defined(op) and op.name != "linalg.batch_mmt4d" for op in case.graph.ops)


def _is_defined(op: StructuredOp) -> bool:
    """MLIR gives no meaning to parallel loops that meet in one element."""
    parallel = sorted(loop.name for loop in op.loops if not loop.is_reduction)
    written: list[Sequence[Index]] = [access.indices for access in op.outputs]
    return all(sorted(index.name or "" for index in own) == parallel for own in written)


def _begin(seed: int) -> None:
    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    _record(seed, "begun", "")


def _record(seed: int, outcome: str, detail: str) -> None:
    print(f"\n{RECORD}{json.dumps([seed, outcome, detail])}", flush=True)


if __name__ == "__main__":
    faulthandler.enable()
    os.environ[verify.VARIABLE] = "1"
    main(sys.argv[1], [int(seed) for seed in sys.argv[2:]])
