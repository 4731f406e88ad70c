"""Each step, before and after."""

from dataclasses import replace
from pathlib import Path

import pytest

import iree_spv
from iree_spv import CodegenStrategy, CompileWarning, ops
from iree_spv.dtypes import DType
from iree_spv.errors import ConfigError
from iree_spv.ir import build, expr, named
from iree_spv.ir.graph import Access, Empty, Input, Loop, StructuredOp
from iree_spv.kernel import ir
from iree_spv.kernel.statistics import statistics
from iree_spv.schedule.model import Role, Schedule, axis
from iree_spv.strategy.run import StrategyRun
from tests.support import cases, kernels
from tests.support.graphs import WINDOWED, assert_same_values, graph_of, named_op, names
from tests.support.kernels import integers
from tests.support.strategies import TARGET, assert_right, layer, only_step, outcomes, steps

pytestmark = pytest.mark.filterwarnings("error::iree_spv.CompileWarning")

MLIR_FILES = Path(__file__).parents[1] / "frontend" / "mlir" / "files"
S = CodegenStrategy()
WORKGROUP = S.tile("workgroup", oc=8, oh=4, ow=8)
TILED = WORKGROUP.tile("invocation", oc=4, oh=1, ow=4)
STAGED = TILED.tile("reduction", ic=2, kh=3, kw=3)


def measure(strategy, graph=None):
    return statistics(only_step(strategy, graph).kernel)


def factors(strategy, graph=None):
    return {axis.name: str(axis) for axis in only_step(strategy, graph).schedule.axes}


def applied(strategy, graph=None):
    return [outcome.detail for outcome in outcomes(strategy, graph) if outcome.applied]


def test_tile_sizes_become_the_schedule_type_of_the_rules():
    step = only_step(TILED)
    assert step.schedule == Schedule(
        (
            axis("oc", invocation=2, register=4),
            axis("oh", invocation=4),
            axis("ow", invocation=2, register=4),
            *map(axis, ("ic", "kh", "kw")),
        )
    )
    assert (step.source, step.kernel.workgroup_size) == ("strategy", 16)
    assert step.kernel.workgroup_count == (2, 4, 2)


def test_an_invocation_tile_saves_loads():
    before, after = measure(WORKGROUP), measure(TILED)
    assert (before.live_accumulators, after.live_accumulators) == (1, 16)
    assert [round(x.loads_per_multiply_add, 1) for x in (before, after)] == [2, 0.5]


def test_a_reduction_tile_is_unrolled_and_a_register_tile_limits_that():
    trips = [measure(x).loop_trips for x in (STAGED, STAGED.tile("register", kh=1), TILED)]
    assert trips[0] < trips[1] < trips[2]
    assert factors(TILED.tile("register", oc=2))["oc"] == "oc[serial=2 invocation=2 register=2]"


def test_subgroup_tiles(swiftshader):
    strategy = WORKGROUP.tile("subgroup", oh=1).tile("invocation", oc=4, ow=4)
    assert only_step(TILED).kernel.subgroup_size is None
    assert only_step(strategy).kernel.subgroup_size == 4
    assert factors(strategy)["oh"] == "oh[subgroup=4]"
    assert_right(swiftshader, strategy, layer(9, 7))


def test_sizes_by_position_and_zero_for_the_whole():
    by_position = S.tile("workgroup", [0, 0, 4, 8, 0, 0, 0]).tile("invocation", [0, 4, 1, 0])
    by_name = S.tile("workgroup", oc=16, oh=4, ow=8).tile("invocation", oc=4, oh=1)
    assert factors(by_position) == factors(by_name) | {"n": "n[]"}


def test_open_levels_are_filled():
    assert only_step(WORKGROUP).kernel.workgroup_size == 64
    assert factors(S.tile("invocation", oc=4))["oc"] == "oc[register=4]"
    assert only_step(S.tile("invocation", oc=4)).kernel.workgroup_size == 64
    assert only_step(S.tile("reduction", kw=3)).kernel.workgroup_size == 64
    assert only_step(WORKGROUP.tile("subgroup", oh=2)).kernel.workgroup_size == 2 * 4


def test_a_tile_far_beyond_the_extent_makes_no_idle_trips():
    assert factors(S.tile("workgroup", ow=2**30))["ow"] == "ow[invocation=64]"


def test_counts_distribute_cyclically_and_split_a_reduction(swiftshader):
    cyclic = TILED.tile("workgroup", counts={"oh": 3, "ow": 1})
    assert measure(TILED).workgroups == 16 and measure(cyclic).workgroups == 6
    assert_right(swiftshader, cyclic, layer())
    split = TILED.tile("reduction", ic=2, counts={"ic": 3})
    assert len(assert_right(swiftshader, split, layer()).dispatches) == 2


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (S.tile("invocation", oh=1, counts={"oh": 8}), "oh[serial=3 invocation=8]"),
        (WORKGROUP.tile("invocation", ow=1, counts={"ow": 4}), "ow[serial=2 invocation=4]"),
        (WORKGROUP.tile("invocation", counts={"ow": 3}), "ow[serial=3 invocation=3 limit=8]"),
        (WORKGROUP.tile("invocation", ow=3), "ow[invocation=3 register=3 limit=8]"),
        (
            S.tile("workgroup", counts={"oh": 2}).tile("invocation", oh=2, counts={"oh": 3}),
            "oh[workgroup=2 invocation=3 register=2]",
        ),
        (
            WORKGROUP.tile("subgroup", oh=1, counts={"oh": 3}),
            "oh[serial=2 subgroup=3 limit=4]",
        ),
        (
            S.tile("workgroup", ow=14).tile("subgroup", ow=7).tile("invocation", ow=1),
            "ow[serial=2 subgroup=2 invocation=4 limit=14]",
        ),
        (
            S.tile("workgroup", oc=16, oh=8, ow=8).tile("invocation", oc=1, oh=1, ow=1),
            "oc[serial=4 invocation=4]",
        ),
        (
            TILED.tile("reduction", ic=5).tile("invocation", ic=1, counts={"ic": 2}).pad(),
            "ic[serial=3 invocation=2 limit=5]",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invocations_and_subgroups_take_tiles_in_turn(swiftshader, strategy, expected):
    graph = layer(19, 17)
    assert expected in factors(strategy, graph).values()
    assert_right(swiftshader, strategy, graph)


def test_as_many_invocations_as_tiles_need_no_loop():
    counted = TILED.tile("invocation", counts={"oc": 2, "oh": 4, "ow": 2})
    assert only_step(counted).schedule == only_step(TILED).schedule
    assert not only_step(counted).schedule.has(Role.SERIAL)


def test_tile_and_fuse_recomputes_a_costly_producer(swiftshader):
    graph = layer(before=ops.tanh)
    assert len(steps(S.tile("workgroup", oh=4, ow=4), graph)) == 2
    fused = S.tile_and_fuse("workgroup", oh=4, ow=4)
    assert len(assert_right(swiftshader, fused, graph, tolerance=1e-4).dispatches) == 1


def test_fused_loops_make_an_implicit_gemm(swiftshader):
    gemm = S.fuse_loops(m=["n", "oh", "ow"], k=["ic", "kh", "kw"])
    gemm = gemm.tile("workgroup", m=16, oc=8, k=8).tile("invocation", m=2, oc=4)
    assert list(factors(gemm)) == ["oc", "n*oh*ow", "ic*kh*kw"]
    before, after = (only_step(x).kernel for x in (gemm.promote(), gemm.promote(prefetch=True)))
    assert statistics(after).barriers == statistics(before).barriers + 1
    assert_right(swiftshader, gemm.promote(prefetch=True).pad().vectorize(oc=4), layer(7, 5))


def test_fragments_use_matrix_units(lavapipe):
    x, w = ops.input((20, 24), "f16"), ops.input((24, 30), "f16")
    strategy = S.tile("workgroup", m=16, n=16, k=16).tile("subgroup", m=8)
    strategy = strategy.tile("fragment", m=8, n=8, k=8).promote()
    graph = kernels.graph_of(ops.matmul(x, w))
    assert_right(lavapipe, strategy, graph)
    step = only_step(strategy, graph, lavapipe.target)
    assert step.schedule.size(Role.FRAGMENT) == 8**3
    assert statistics(step.kernel).multiply_adds == 2 * 16**3 / step.kernel.workgroup_size


def test_promote():
    before, staged = measure(STAGED), measure(STAGED.promote())
    image, box = measure(STAGED.promote([0])), measure(STAGED.promote([0], halo=True))
    assert (before.shared_bytes, before.barriers, staged.barriers) == (0, 0, 2)
    assert box.shared_bytes == 2 * 6 * 10 * 4 < image.shared_bytes < staged.shared_bytes
    assert staged.global_elements_loaded < before.global_elements_loaded


def test_pad_packs_the_filter_to_whole_tiles_at_compile_time(swiftshader):
    def sizes(strategy):
        bundle = assert_right(swiftshader, strategy, layer(5, 5))
        assert len(bundle.dispatches) == 1
        bindings = bundle.dispatches[0].bindings
        return max(b.size for b in bindings if bundle.buffers[b.buffer].kind == "constant")

    strategy = S.tile("workgroup", oc=6, ic=3)
    assert (sizes(strategy), sizes(strategy.pad())) == (16 * 8 * 9 * 4, 18 * 9 * 9 * 4 + 8)


def test_vectorize():
    graph = layer(window=(1, 1), padding=0)
    assert measure(TILED, graph).vector_loads == 0 < measure(TILED.vectorize(), graph).vector_loads
    assert factors(TILED.vectorize(oc=2))["oc"] == "oc[invocation=2 register=2 vector=2]"
    assert factors(WORKGROUP.vectorize())["ow"] == "ow[invocation=2 vector=4]"


def test_broadcast_shares_loads_among_lanes():
    lanes = S.tile("workgroup", oc=16, ow=8).tile("invocation", oc=4)
    assert only_step(lanes.broadcast()).schedule.broadcast == (0,)
    assert measure(lanes.broadcast()).loads < measure(lanes).loads


def test_peel_gives_interior_tiles_code_without_guards():
    def guards(statements):
        roots = [e for s in ir.statements(statements) for e in _expressions(s)]
        return sum(e.op == "within" for e in expr.walk(roots))

    def _expressions(statement):
        values = [getattr(statement, name, None) for name in ("value", "guard", "condition")]
        carried = [each.update for each in getattr(statement, "carried", ())]
        return [e for e in values + carried if isinstance(e, expr.Expr)]

    graph = layer(30, 30)
    assert guards(only_step(TILED, graph).kernel.body) > 0
    (split,) = only_step(TILED.peel(), graph).kernel.body
    interior, border = (x for x in vars(split).values() if isinstance(x, tuple))
    assert guards(interior) == 0 < guards(border)


@pytest.mark.parametrize(
    ("strategy", "graph", "reason"),
    [
        (TILED.peel(), layer(window=(1, 1), padding=0), "same guards"),
        (WORKGROUP.tile("invocation", ow=1).vectorize(), layer(), "ow=1 is no multiple of 2"),
        (TILED.broadcast(), layer(), "differs between the lanes"),
        (
            S.pad(),
            kernels.graph_of(ops.matmul(ops.input((4, 4)), ops.input((4, 4)))),
            "no constant",
        ),
        (S.promote(), kernels.graph_of(ops.relu(ops.input((4, 4)))), "reduces over no input"),
        (S.promote([0, 7]), layer(), "does not go with the rule schedule.*no operand 7"),
        (S.fuse_loops(m=["oh", "ow"]), layer(), "no step tiles it"),
        (S.decompose(), layer(), "along no axis"),
        (TILED.tile("reduction", kh=3, kw=3).decompose(), layer(), "along no axis"),
        (S.generalize().generalize(), layer(), "already"),
        (S.interchange(range(7)), layer(), "in that order already"),
        (S.interchange([1, 0]), layer(), "7 loops, not 2"),
        (S.generalize("conv_2d"), layer(), "selects no op; the ops are.*conv_2d_nchw_fchw"),
        (S.tile("workgroup", d2=4, anchor="tensor.pad"), layer(), "fused into linalg.conv_2d"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_step_that_applies_nowhere_says_why(strategy, graph, reason):
    with pytest.warns(CompileWarning, match=f"applies nowhere.*{reason}") as caught:
        steps(strategy, graph)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        (S.tile("workgroup", ohh=2), "has a loop 'ohh'.*are n, oc, oh, ow, ic, kh, kw"),
        (S.tile("workgroup", [1] * 8), "has a loop 7"),
        (S.tile("workgroup", oh=2, counts={"x": 2}), "has a loop 'x'"),
        (S.vectorize(f=4), "has a loop 'f'"),
        (S.fuse_loops(m=["oh", "ow"]).tile("workgroup", oh=2), "has a loop 'oh'"),
        (S.fuse_loops(oc=["oh", "ow"]), "has a loop oc already"),
        (S.fuse_loops(m=["oh", "kh"]).tile("workgroup", m=2), "all parallel or all reductions"),
        (TILED.tile("register", oc=8), "register tile oc=8 does not divide the invocation tile"),
        (WORKGROUP.tile("workgroup", oh=2), "two steps set workgroup for oh, to 4 and to 2"),
        (S.tile("reduction", oh=2), "oh is no reduction"),
        (S.tile("invocation", counts={"oh": 32, "ow": 32}), "workgroup of 1024"),
        (
            WORKGROUP.tile("subgroup", oh=4).tile("invocation", counts={"ow": 8}),
            "subgroup size of swiftshader, 4, not to 8",
        ),
        (TILED.vectorize(oh=2), "oh=1 is no multiple of 2"),
        (TILED.pad([0]), "operand 0 must be a constant"),
        (TILED.promote([2]), "no operand 2"),
        (TILED.tile("reduction", ic=8, kh=3, kw=3).promote(prefetch=True), "no next to prefetch"),
        ("tile", "a CodegenStrategy was expected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_illegal_step_is_refused(strategy, reason):
    with pytest.raises(ConfigError, match=reason):
        steps(strategy)


def test_without_tiles_a_step_refines_the_rule_and_the_rest_keep_theirs(swiftshader):
    x = ops.conv2d(ops.input((1, 8, 9, 9)), integers(8, 8, 3, 3))
    graph = kernels.graph_of(ops.max_pool2d(x, 3, 2))
    before, after = steps(None, graph), steps(S.promote([0], anchor="conv_2d_nchw_fchw"), graph)
    assert before[0].schedule.stage == ()
    assert after[0].schedule == replace(before[0].schedule, stage=(0,), broadcast=())
    assert (after[1].source, after[1].schedule) == (before[1].source, before[1].schedule)
    assert_right(swiftshader, S.promote([0]), graph)


@pytest.mark.parametrize("name", [x for x in WINDOWED if "h" in named.ROWS[x].spatial])
def test_a_decomposed_op_is_tiled_by_the_names_that_it_had(name):
    """Dropping w turns the op's oh into the lower op's ow."""
    graph = graph_of(named_op(name, units="w").result)
    strategy = S.tile("workgroup", oh=5, ow=1, anchor=name).decompose(name)
    assert_same_values(graph, StrategyRun(strategy).rewrite(graph))
    (source,) = graph.ops
    (step,) = [step for step in steps(strategy, graph) if step.source == "strategy"]
    (tiled,) = [axis for axis in step.schedule.axes if axis.tile > 1]
    assert len(step.dispatch.loops) == len(source.loops) - 2
    assert step.dispatch.extents[tiled.name] == next(
        x.extent for x in source.loops if x.name == "oh"
    )


def test_decomposition_runs_before_generalization_in_either_order():
    graph = layer(1, 16, window=(1, 3), padding=0)
    assert "linalg.conv_1d_ncw_fcw" in names(StrategyRun(S.decompose()).rewrite(graph))
    anchor = "conv_2d_nchw_fchw"
    for strategy in (S.decompose().generalize(anchor), S.generalize(anchor).decompose()):
        assert applied(strategy, graph) == [
            "it is linalg.conv_1d_ncw_fcw over (n, oc, ow, ic, kw)",
            "it is linalg.generic over (n, oc, ow, ic, kw)",
        ]


def test_a_tile_that_decomposes_is_named_though_its_kernel_stays():
    rows = S.tile("workgroup", oc=8, oh=1, ow=8, ic=4, kh=1, kw=3)
    assert only_step(rows.decompose()).kernel == only_step(rows).kernel
    _, outcome, _ = outcomes(rows.generalize("conv_2d_nchw_fchw").decompose("conv_2d_nchw_fchw"))[
        -3:
    ]
    assert outcome.applied and outcome.detail == (
        "each workgroup's tile is linalg.conv_1d_ncw_fcw "
        "ins(tensor<1x4x10xf32>, tensor<8x4x3xf32>) outs(tensor<1x8x8xf32>)"
    )
    nested = S.decompose().tile("workgroup", oh=4, ow=4, kw=3).tile("invocation", oh=1)
    tile = "each invocation's tile is linalg.conv_1d_ncw_fcw ins(tensor<1x1x6xf32>"
    assert any(tile in outcome.detail for outcome in outcomes(nested))


def test_interchange_orders_the_axes_and_later_positions(swiftshader):
    strategy = S.interchange([0, 2, 3, 1, 5, 6, 4]).tile("workgroup", [1, 2, 4, 8, 1, 1, 2])
    assert list(factors(strategy).values()) == [
        *("n[]", "oh[invocation=2]", "ow[invocation=4]", "oc[invocation=8]"),
        *("kh[]", "kw[]", "ic[register=2]"),
    ]
    assert_right(swiftshader, strategy, layer(5, 7))


def test_an_elementwise_op_is_tiled_by_its_own_loops(swiftshader):
    """Its output map swaps d0 and d1, and its dispatch runs over the result's axes."""
    rows, columns = Loop("d0", 6), Loop("d1", 20)
    source = Access(Input((6, 20), DType.f32), (rows.index, columns.index))
    output = Access(Empty((20, 6), DType.f32), (columns.index, rows.index))
    body = (expr.apply("negf", expr.arg(0, DType.f32)),)
    graph = graph_of(
        StructuredOp("linalg.generic", (rows, columns), (source,), (output,), body).result
    )
    strategy = S.tile("workgroup", d0=2, d1=5)
    step = only_step(strategy, graph)
    assert {step.dispatch.extents[x.name]: x.tile for x in step.schedule.axes} == {6: 2, 20: 5}
    assert_right(swiftshader, strategy, graph)


def test_an_op_that_is_folded_away_is_reported():
    fill = build.fill(build.splat(expr.const(1, DType.f32)), (4, 4))
    run = StrategyRun(S.peel())
    run.rewrite(graph_of(fill))
    with pytest.warns(CompileWarning, match="needs no kernel"):
        run.finish()


def test_winograd_ops_take_steps_and_a_replaced_convolution_is_reported(swiftshader):
    strategy = S.tile("workgroup", tw=2, oc=8, ic=4, anchor="winograd.multiply").pad().vectorize()
    bundle = assert_right(swiftshader, strategy, layer(7, 7), tolerance=1e-4, winograd="f2")
    assert len(bundle.dispatches) == 3
    with pytest.warns(CompileWarning, match="Winograd replaced this convolution"):
        steps(S.peel("conv_2d_nchw_fchw"), winograd="f2")
    with pytest.warns(CompileWarning, match="winograd.* has no loop"):
        steps(WORKGROUP, winograd="f2")


def test_each_piece_of_a_split_dispatch_is_tiled(swiftshader):
    small = replace(TARGET, max_buffer_range=2**13)
    pieces = steps(TILED.peel().vectorize(), target=small)
    assert len(pieces) > 1 and {step.source for step in pieces} == {"strategy"}
    assert_right(swiftshader, TILED.vectorize(), layer(), small)


def test_tile_and_fuse_on_a_pad_takes_in_its_producer(device):
    path, inputs, (expected,) = cases.load("pad_fuses_producer")
    for method, count in ((S.tile, 2), (S.tile_and_fuse, 1)):
        strategy = method("workgroup", [2, 3], anchor="tensor.pad")
        with iree_spv.compile(path, device=device, strategy=strategy) as program:
            cases.assert_close(program(*inputs), expected)
            assert len(program.dispatches) == count


@pytest.mark.parametrize("anchor", ["tensor.pack", "linalg.pack", "pack"])
def test_an_anchor_matches_the_name_in_the_file(device, anchor):
    path, inputs, (expected,) = cases.load("anchor_tensor_pack", MLIR_FILES)
    strategy = S.tile("workgroup", [2, 1], anchor=anchor)
    with iree_spv.compile(path, device=device, strategy=strategy) as program:
        cases.assert_close(program(*inputs), expected)
        assert program.dispatches[0].workgroup_size == (2, 1, 1)


@pytest.mark.parametrize(
    ("before", "after", "graph"),
    [
        (TILED, TILED.tile("register", oc=4), layer()),
        (TILED, TILED.tile("workgroup", n=1), layer()),
        (TILED, TILED.tile("invocation", counts={"oh": 4}), layer()),
        (TILED, TILED.tile("register", oc=2), layer()),
        (WORKGROUP, WORKGROUP.tile("workgroup", oc=8), layer()),
        (TILED, TILED.fuse_loops(m=["n"]), layer()),
        (TILED, TILED.fuse_loops(k=["kh", "kw"]), layer()),
        (TILED, TILED.vectorize(), layer()),
        (TILED, TILED.pad(), layer()),
        (
            *(x := S.tile("invocation", d1=2), x.vectorize()),
            kernels.graph_of(ops.relu(ops.input((9, 7)))),
        ),
    ],
)
def test_a_step_is_applied_only_if_the_kernel_changes(before, after, graph):
    one, other = (replace(only_step(x, graph).kernel, comment=()) for x in (before, after))
    step = str(after.steps[-1])
    assert any(x.applied for x in outcomes(after, graph) if x.step == step) == (one != other)
