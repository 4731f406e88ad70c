"""A short run of the differential fuzzer, and proof that it sees each kind of fault."""

import json
import os
import subprocess
import sys

import pytest

from iree_spv import sizes
from iree_spv.ir import expr
from iree_spv.lower import accumulate
from iree_spv.rewrites import normal_form
from iree_spv.schedule import nest
from iree_spv.target import load_target
from tests.support import needs
from tools import drivers
from tools.fuzz import campaign
from tools.fuzz.cases import FIRST_RANGED_SEED, make_case
from tools.fuzz.judges import judge, target_for
from tools.fuzz.shrink import shrink
from tools.fuzz.worker import RECORD, examine

SEEDS = [*range(1000, 1090), *range(FIRST_RANGED_SEED + 20, FIRST_RANGED_SEED + 44)]
AMPERE = load_target("nvidia-ampere")
WITHOUT_BARRIERS = """
from iree_spv.flow import memory
from tools.fuzz import judges, worker
memory.find_barriers = lambda touches: [False] * len(touches)
judges.verify = lambda bundle: None
worker.examine = judges.judge
worker.main("swiftshader", range(12))
"""


@pytest.mark.parametrize("name", campaign.JUDGES)
def test_random_programs_are_right_and_draw_no_validation_message(name):
    if name in drivers.NAMES:
        needs.driver(name)
    elif name == "iree":
        needs.module("iree.compiler")
    seeds = campaign.share(name, SEEDS)
    findings = list(campaign.run({name: seeds}, validate=True))
    assert [found for found in findings if found.is_fault] == []
    assert sorted(found.seed for found in findings) == seeds
    assert sum(found.outcome == "right" for found in findings) >= len(seeds) / 2


def test_a_corrected_quotient_survives_a_loop_with_a_barrier(device):
    """lavapipe 22 got it wrong where the divisor was 1, though seldom in a program's first call."""
    case = make_case(FIRST_RANGED_SEED + 455)
    assert [judge(case, device).outcome for _ in range(2)] == ["right", "right"]


def test_a_widened_truth_is_negative_as_an_index(device):
    """lavapipe 22 clamped it to the last element of a table, and not to the first."""
    assert judge(make_case(FIRST_RANGED_SEED + 1925), device).outcome == "right"


def first_fault(machine):
    cases = (make_case(seed) for seed in range(300))
    plain = (case for case in cases if case.winograd == "off" and len(case.graph.ops) > 4)
    return next(case for case in plain if judge(case, machine).is_fault)


def test_a_wrong_value_is_caught_and_shrunk(monkeypatch, swiftshader):
    """The fault: a sum of products drops its running value."""
    add = accumulate._multiply_add
    monkeypatch.setattr(accumulate, "_multiply_add", lambda a, b, _: add(a, b, a))
    case = first_fault(swiftshader)
    small = shrink(
        case, lambda c: target_for(c, swiftshader), lambda c: judge(c, swiftshader).is_fault
    )
    (op,) = small.graph.ops
    assert any(loop.is_reduction for loop in op.loops)
    assert not any(s.axes for s in small.strategy.schedules.values())
    assert judge(small, swiftshader).outcome == "wrong"
    monkeypatch.undo()
    assert judge(small, swiftshader).outcome == "right"


def test_a_guard_that_is_folded_at_the_largest_size_is_caught(monkeypatch, swiftshader):
    guard = nest.TiledAxis.guard.fget

    def careless(axis):
        return expr.TRUE if sizes.largest(axis.extent) % axis.span == 0 else guard(axis)

    monkeypatch.setattr(nest.TiledAxis, "guard", property(careless))
    cases = map(make_case, range(FIRST_RANGED_SEED, FIRST_RANGED_SEED + 40))
    plain = (case for case in cases if not case.strategy)
    case = next(case for case in plain if judge(case, swiftshader).outcome == "wrong")
    monkeypatch.undo()
    assert judge(case, swiftshader).outcome == "right"


def test_a_crash_is_reported_with_a_reproducer(monkeypatch):
    normalize = normal_form.normalize_op
    monkeypatch.setattr(
        normal_form, "normalize_op", lambda op: 1 / 0 if op.name == "tensor.pad" else normalize(op)
    )
    verdict = examine(first_fault(AMPERE), AMPERE)
    assert verdict.outcome == "crash" and "ZeroDivisionError" in verdict.detail
    assert verdict.detail.count("tensor.pad %") == 1 and "linalg." not in verdict.detail


def test_the_validation_layer_is_heard():
    needs.driver("swiftshader")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_BARRIERS],
        env=os.environ | drivers.validation_settings("swiftshader"),
        cwd=drivers.ROOT,
        capture_output=True,
        text=True,
    )
    findings = campaign.read_output("swiftshader", range(12), done.stdout, done.returncode)
    assert any(found.outcome == "message" and "SYNC-HAZARD" in found.detail for found in findings)


def test_a_death_and_a_message_are_laid_at_their_seeds():
    def record(seed, outcome):
        return f"\n{RECORD}{json.dumps([seed, outcome, ''])}\n"

    output = record(4, "begun") + "SYNC-HAZARD" + record(4, "right") + record(7, "begun") + "Fatal"
    findings = campaign.read_output("lavapipe", [4, 7, 10], output, -11)
    faults = {(f.seed, f.outcome, f.detail) for f in findings if f.is_fault}
    assert faults == {(4, "message", "SYNC-HAZARD"), (7, "died", "status -11\nFatal")}
