"""Layers that differ only in their numbers share a kernel, on software drivers."""

import contextlib
import json

import numpy as np
import pytest

import iree_spv
from iree_spv import ops, planner
from iree_spv.bundle import storage
from iree_spv.cli import report
from iree_spv.compiler import Options, compile_graph, linked, plan
from iree_spv.errors import LimitError
from iree_spv.ir import expr
from iree_spv.kernel import ir
from iree_spv.kernel.traversal import expressions
from iree_spv.reference import evaluate
from iree_spv.schedule.model import Schedule, axis
from iree_spv.target import load_target
from tests.support.kernels import check, graph_of, inputs_for, integers, steps
from tools.fuzz import judges
from tools.fuzz.cases import FIRST_FAMILY_SEED, make_case
from tools.fuzz.interpret import interpret_plan

SIZES = [(4, 4, 8, 16), (6, 8, 16, 16), (2, 12, 12, 32)]
OVERHANGING = [(3, 5, 8, 20), (5, 7, 16, 12), (7, 3, 12, 36)]


def layer(height, width, cin, cout, kernel=1, scale=2.0):
    x = ops.permute(ops.input((1, height, width, cin), "f32"), (0, 3, 1, 2))
    weights = integers(cout, cin, kernel, kernel)
    y = ops.relu(ops.conv2d(x, weights, integers(cout), padding=kernel // 2))
    return ops.permute(ops.mul(y, scale), (0, 2, 3, 1))


def family(kernel=3, sizes=SIZES):
    scales = (0.1, -3.0, 1000.5)
    return [layer(*it, kernel, scale) for it, scale in zip(sizes, scales, strict=True)]


def shared(launches):
    return [it for it in launches if it.values is not None]


def clamps(launch):
    roots = [e for it in ir.statements(launch.lowered.kernel.body) for e in expressions(it)]
    return sum(e.op == "minui" for e in expr.walk(roots))


@pytest.fixture
def one_tile(monkeypatch):
    """The rules give every layer the same tile."""

    def schedules(dispatch, target):
        pixels = [axis("oh", register=2), axis("ow", register=4)]
        if dispatch.extents["kh"] == 1:
            pixels = [axis(("oh", "ow"), register=8)]
        lanes = axis("oc", invocation=4, vector=4)
        yield Schedule(
            (*pixels, lanes, axis("kw", register=dispatch.extents["kw"]), axis("ic", vector=4)),
            pack=(1,),
        )

    monkeypatch.setattr(planner, "rule_schedules", schedules)


@pytest.mark.parametrize(("kernel", "sizes"), [(1, SIZES), (3, OVERHANGING)])
def test_extents_strides_and_literals_are_arguments(device, one_tile, kernel, sizes):
    bundle = check(device, graph_of(*family(kernel, sizes)))
    assert (len(bundle.shaders), len(bundle.dispatches)) == (1, 3)


def test_layers_that_differ_in_a_literal_alone_share_a_kernel(swiftshader):
    scales = (0.1, -0.5, 3.0, -1e-3)
    bundle = check(swiftshader, graph_of(*(layer(4, 4, 8, 8, scale=it) for it in scales)))
    assert len(bundle.shaders) == 1


def test_a_layer_takes_another_s_tile_only_if_that_costs_less_than_its_compilation():
    def ruled(*sizes):
        return steps(graph_of(*(layer(*it) for it in sizes)), target="lavapipe-26")

    small = [(7, 7, 576, 160), (7, 7, 960, 320)]
    alone = [ruled(it)[0].schedule for it in small]
    assert alone[0] != alone[1]
    assert len({it.schedule for it in shared(ruled(*small))} & set(alone)) == 1
    assert not shared(ruled((280, 280, 384, 256), (560, 560, 192, 64)))


def test_the_interpreter_runs_each_member_with_its_own_numbers(one_tile):
    graph = graph_of(*family())
    done, inputs = plan(graph, load_target("lavapipe")), inputs_for(graph)
    assert len(shared(done.launches)) == 3
    for actual, expected in zip(interpret_plan(done, inputs), evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_family_keeps_signatures_and_clamps_no_more_than_a_member(one_tile, kernel):
    layers = family(kernel)
    launches = {it.chosen_for.signature: it for it in shared(steps(graph_of(*layers)))}
    (alone,) = steps(graph_of(layers[1]))
    assert clamps(launches[alone.chosen_for.signature]) <= clamps(alone)


def test_a_given_schedule_a_gpu_and_a_full_set_of_bindings_share_nothing(one_tile):
    graph = graph_of(*family())
    assert shared(steps(graph, max_bindings=5))
    assert not shared(steps(graph, max_bindings=4))
    assert not shared(steps(graph, Schedule((axis("oc", invocation=4),))))
    assert not shared(steps(graph, target="nvidia-ampere"))


def test_a_bundle_with_families_has_the_first_format(one_tile, tmp_path):
    bundle = compile_graph(graph_of(*family()), load_target("swiftshader"), Options(False))
    storage.save(bundle, tmp_path)
    assert len(bundle.shaders) == 1
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 1


def test_the_arguments_are_packed_with_the_weights_of_several_targets(swiftshader, one_tile):
    graph = graph_of(*(results := family()))
    program = iree_spv.compile(results, target=["swiftshader", "lavapipe"], device=swiftshader)
    inputs = inputs_for(graph)
    for actual, expected in zip(program(*inputs), evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert len({it.shader for it in program.dispatches}) == 1


def test_the_fuzzer_draws_families_and_they_are_right(swiftshader):
    drawn = 0
    for case in map(make_case, range(FIRST_FAMILY_SEED + 3, FIRST_FAMILY_SEED + 14)):
        with contextlib.suppress(LimitError):
            if shared(
                plan(case.graph, judges.target_for(case, swiftshader), case.options).launches
            ):
                verdict = judges.judge(case, swiftshader)
                assert not verdict.is_fault, verdict.detail
                drawn += verdict.outcome == "right"
    assert drawn >= 3


def test_the_report_gives_each_member_its_own_workgroups(one_tile, monkeypatch):
    graph, tables = graph_of(*family(1)), []
    done = plan(graph, load_target("swiftshader"))
    bundle = linked(graph, done, Options())
    monkeypatch.setattr(report.common, "print_table", lambda *table: tables.append(table))
    report.print_report(done, bundle, None)
    ((headings, rows),) = tables
    counts = [int(row[headings.index(">workgroups")]) for row in rows]
    assert counts == [np.prod(it.workgroup_count) for it in bundle.dispatches]
    assert len(set(counts)) > len(bundle.shaders)
