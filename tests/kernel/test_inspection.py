"""The interpreter's values and traps, the statistics, the printer and placement."""

import numpy as np
import pytest

from iree_spv.index import variable
from iree_spv.ir.expr import apply, const, position, within
from iree_spv.kernel import ir
from iree_spv.kernel.interpreter import Trap, interpret
from iree_spv.kernel.placement import place
from iree_spv.kernel.printer import format_kernel
from iree_spv.kernel.statistics import statistics
from tests.kernel import examples as k

A, B = (np.random.default_rng(0).integers(-4, 5, s).astype("f4") for s in ((10, 24), (24, 4)))
X, Y, TILE, ME = k.source("x", 1024), k.result("y", 32), k.shared("tile", 1024), k.invocation(32)
ONE = const(1, k.F32)


def test_interpreter_gives_the_right_values():
    kernel, answer = k.staged_product()
    assert np.array_equal(interpret(kernel, [A, B])[0], answer(A, B))
    kernel, answer = k.branching()
    x = np.array([1, 9, -3, 7], "i4")
    assert np.array_equal(interpret(kernel, [x])[0], answer(x))


@pytest.mark.parametrize("barriers", [(False, True), (True, False)])
def test_a_missing_barrier_is_a_race(barriers):
    with pytest.raises(Trap, match=r"tile.* race"):
        interpret(k.staged_product(barriers)[0], [A, B])


@pytest.mark.parametrize(
    ("statement", "count", "fault"),
    [
        (ir.Store(Y, position(ME // 2), ONE), 1, "race"),
        (ir.Store(Y, position(ME), ONE), 2, "race"),
        (ir.Store(Y, position(ME + 1), ONE), 1, "out of range"),
        (ir.Store(Y, position(ME), ONE, within(ME, 31)), 1, r"y\[31\] is never written"),
        (ir.Let(ir.load(X, position(ME - 1))), 1, "out of range"),
        (ir.Let(ir.load(X, position(ME * 2), 4)), 1, "misaligned"),
        (ir.Let(ir.load(TILE, position(ME))), 1, "uninitialised"),
        (ir.If(within(ME, 3), (ir.Barrier(),)), 1, "different arms"),
    ],
)
def test_traps(statement, count, fault):
    with pytest.raises(Trap, match=fault):
        interpret(k.kernel([X, Y, TILE], [statement], 32, count), [np.zeros(1024, "f4")])


def test_counts_follow_the_loops():
    found = statistics(k.staged_product()[0], subgroup_size=8)
    assert (found.shared_bytes, found.live_accumulators, found.barriers) == (128, 4, 2)
    assert (found.multiply_adds, found.global_elements_loaded) == (2 * 24 * 4, 2 * (24 + 3 * 4))
    assert (found.loop_trips, found.vector_loads) == (2 + 6 + 48, 2)


@pytest.mark.parametrize(
    ("stride", "width", "coalescing", "conflicts"),
    [
        (1, 1, 1, 1),
        (2, 1, 1 / 2, 2),
        (32, 1, 1 / 8, 32),
        (4, 4, 1, 1),
        (8, 4, 1 / 2, 2),
        (0, 1, 1 / 8, 1),
    ],
)
def test_access_patterns(stride, width, coalescing, conflicts):
    body = [ir.Let(ir.load(buffer, position(ME * stride), width)) for buffer in (X, TILE)]
    found = statistics(k.kernel([X, TILE], body, 32))
    assert found.load_coalescing == coalescing
    assert found.bank_conflicts == found.inner_bank_conflicts == conflicts


def test_invariants_leave_loops_but_shared_reads_and_arms_keep_theirs():
    trip = variable("trip", 4)
    hoisted, pinned, rare = (ir.load(b, position(n)) for b, n in ((X, 0), (TILE, 0), (X, 1)))
    arm = ir.If(within(trip, 1), (ir.Store(Y, position(9), rare),))
    body = [k.loop("trip", 4, [ir.Store(Y, position(trip), apply("addf", hoisted, pinned)), arm])]
    assert format_kernel(k.kernel([X, Y, TILE], body)).splitlines()[4:] == [
        "  %0 = x[0] : f32",
        "  for trip in range(0, 4, 1):",
        "    %1 = tile[0] : f32",
        "    %2 = addf(%0, %1) : f32",
        "    y[trip] = %2",
        "    if 0 <= trip < 1:",
        "      %3 = x[1] : f32",
        "      y[9] = %3",
    ]


def test_stores_share_a_branch_unless_a_shared_read_lies_between():
    def branches(second):
        guard = within(ME, 5)
        body = [ir.Store(TILE, position(ME), ONE, guard), ir.Store(Y, position(ME), second, guard)]
        return [len(s.then) for s in place(k.kernel([], body)).body if isinstance(s, ir.If)]

    assert branches(ir.load(X, position(ME))) == [2]
    assert branches(ir.load(TILE, position(ME))) == [1, 1]
