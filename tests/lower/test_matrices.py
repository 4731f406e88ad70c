"""Matrix kernels: halo tiles, teams of subgroups, both epilogues, and what each refuses."""

from dataclasses import replace

import numpy as np
import pytest

from iree_spv import ops
from iree_spv.compiler import compile_graph, plan
from iree_spv.errors import ConfigError
from iree_spv.kernel import ir
from iree_spv.kernel.interpreter import Trap
from iree_spv.reference import evaluate
from iree_spv.schedule.model import Schedule, axis
from iree_spv.target import load_target
from tests.support.kernels import (
    check,
    expressions,
    graph_of,
    inputs_for,
    integers,
    layer,
    options_for,
    run_poisoned,
    steps,
)
from tools.fuzz.interpret import interpret_plan

HALF = "float16"
AMPERE = load_target("nvidia-ampere")


def halo(side, team=1, **options):
    axes = (
        axis("oh", subgroup=2, register=2),
        axis("ow", fragment=side),
        axis("oc", register=2, fragment=side),
        axis("ic", subgroup=team, fragment=side),
        axis("kw", serial=3),
        axis("kh", register=3),
    )
    return Schedule(axes, **{"pack": (1,), "stage": (1,), "halo": (0,), "prefetch": True} | options)


def gathered(side, team=1, **options):
    axes = (
        axis(("oh", "ow"), subgroup=2, fragment=side),
        axis("oc", register=2, fragment=side),
        axis(("kh", "kw", "ic"), subgroup=team, fragment=side),
    )
    return Schedule(axes, **{"pack": (1,), "stage": (0, 1), "prefetch": True} | options)


def block(pool=False):
    """A convolution with bias, a residual and ReLU; both it and its pool may be results."""
    x = ops.permute(ops.input((1, 6, 16, 32), "f16"), (0, 3, 1, 2))
    y = ops.conv2d(x, integers(32, 32, 3, 3, dtype=HALF), integers(32, dtype=HALF), padding=1)
    results = [y := ops.relu(ops.add(y, x)), *[ops.max_pool2d(y, 2, 2)] * pool]
    return graph_of(*(ops.permute(result, (0, 2, 3, 1)) for result in results))


def channels_first():
    return graph_of(ops.conv2d(ops.input((1, 5, 7, 19), "f16"), integers(21, 5, 3, 3, dtype=HALF)))


KERNELS = {
    "halo": (lambda: layer((7, 19), 24, 40, dtype=HALF), halo, {}),
    "halo, odd channels": (lambda: layer((5, 9), 37, 13, dtype=HALF), halo, {}),
    "halo, stride": (lambda: layer((9, 21), 16, 16, dtype=HALF, stride=2), halo, {}),
    "halo, channels first": (channels_first, halo, {}),
    "halo, team": (lambda: layer((5, 9), 72, 24, dtype=HALF), halo, {"team": 2}),
    "halo, direct weights": (block, halo, {"stage": ()}),
    "halo, pool": (lambda: block(pool=True), halo, {}),
    "halo, peeled": (lambda: layer((14, 50), 8, 8, dtype=HALF), halo, {"peel": True}),
    "gathered, team": (lambda: layer((5, 7), 24, 40, dtype=HALF), gathered, {"team": 3}),
    "gathered, channels first": (channels_first, gathered, {}),
}


def interpreted(graph, schedule, target=AMPERE):
    planned, inputs = plan(graph, target, options_for(schedule)), inputs_for(graph)
    for actual, expected in zip(
        interpret_plan(planned, inputs), evaluate(graph, inputs), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
    (launch,) = planned.launches
    return launch.kernel


@pytest.mark.parametrize("name", KERNELS)
def test_a_kind_of_kernel_is_one_dispatch_and_right(name, lavapipe):
    make, schedule, options = KERNELS[name]
    interpreted(make(), schedule(16, **options))
    check(lavapipe, make(), schedule(8, **options))


@pytest.mark.parametrize("schedule", [halo, gathered])
def test_an_epilogue_in_the_matrices_needs_no_scratch(schedule, lavapipe):
    kernel = interpreted(block(), schedule(16, in_matrix=True))
    assert [array.name for array in kernel.shared] == ["tile0", "tile1"]
    assert not any(
        isinstance(s, ir.Store) and s.buffer in kernel.buffers for s in ir.statements(kernel.body)
    )
    with pytest.raises(ConfigError, match="nearest f16"):
        compile_graph(block(), lavapipe.target, options_for(schedule(8, in_matrix=True)))
    graph, options = layer((6, 16), 16, 32), options_for(schedule(8, in_matrix=True))
    bundle = compile_graph(graph, lavapipe.target, replace(options, precision="f16"))
    assert "OpCooperativeMatrixLengthKHR" in bundle.dispatches[-1].assembly
    inputs = inputs_for(graph)
    np.testing.assert_array_equal(
        run_poisoned(lavapipe, bundle, inputs)[0], evaluate(graph, inputs)[0]
    )


@pytest.mark.parametrize(
    ("graph", "schedule", "message"),
    [
        (layer((6, 19), 16, 32, dtype=HALF), halo(16, in_matrix=True), "partly outside"),
        (block(), halo(16, team=2, in_matrix=True), "share a reduction"),
        (block(), halo(16, stage=(), pack=()), "in stage, halo or pack"),
        (block(), Schedule(in_matrix=True), "needs fragment"),
    ],
)
def test_refusals(graph, schedule, message):
    with pytest.raises(ConfigError, match=message):
        plan(graph, AMPERE, options_for(schedule))


def test_operands_move_in_sixteen_bytes_and_no_fragment_is_transposed():
    (step,) = steps(block(), halo(16), "nvidia-ampere")
    found = expressions(step.kernel.body)
    loads = [e for e in found if e.op == "load" and e.attr[0].space is ir.Space.INPUT]
    assert {e.shape[0] * e.dtype.itemsize for e in loads} == {16}
    column_major = {(e.shape[2], e.attr[3]) for e in found if e.op == "matrix_load"}
    assert column_major == {(ir.MatrixUse.A, False), (ir.MatrixUse.B, True)}
    after = step.kernel.body[
        max(k for k, s in enumerate(step.kernel.body) if isinstance(s, ir.For)) :
    ]
    assert all(s.in_subgroup for s in after if isinstance(s, ir.Barrier))


def test_an_infinite_pixel_does_not_reach_outputs_through_the_channels_overhang(lavapipe):
    graph = layer((6, 9), 12, 8, dtype=HALF)
    (image,) = inputs_for(graph)
    image[0, 3, 5, 0] = np.inf
    check(lavapipe, graph, halo(8), [image])


@pytest.mark.parametrize("team", [1, 2])
def test_the_interpreter_traps_each_missing_or_narrowed_barrier(team):
    graph = layer((4, 16), 64, 32, dtype=HALF)
    planned = plan(graph, AMPERE, options_for(halo(16, team=team)))
    (launch,) = planned.launches
    barriers = [s for s in ir.statements(launch.kernel.body) if isinstance(s, ir.Barrier)]

    def changed(body, place, new, seen):
        for s in body:
            if isinstance(s, ir.Barrier) and next(seen) == place:
                yield from new
            else:
                yield (
                    replace(s, body=(*changed(s.body, place, new, seen),))
                    if isinstance(s, ir.For)
                    else s
                )

    for place, barrier in enumerate(barriers):
        new = [] if barrier.in_subgroup else [ir.Barrier(in_subgroup=True)]
        body = tuple(changed(launch.kernel.body, place, new, iter(range(99))))
        lowered = replace(launch.lowered, kernel=replace(launch.kernel, body=body))
        with pytest.raises(Trap, match="race"):
            interpret_plan(
                replace(planned, launches=(replace(launch, lowered=lowered),)), inputs_for(graph)
            )
