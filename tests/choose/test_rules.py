"""What the rules choose, for every profile, shown without the hardware."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import iree_spv
from iree_spv import ops
from iree_spv.choose import rules
from iree_spv.choose.tuned import Tuned
from iree_spv.compiler import Options, compile_graph, plan, rewrite
from iree_spv.dtypes import DType
from iree_spv.errors import ToolError
from iree_spv.flow.form import form_dispatches
from iree_spv.frontend.mlir import read_mlir
from iree_spv.ir import build, expr, named
from iree_spv.ir.graph import Access, Graph, Input, Port
from iree_spv.kernel import ir
from iree_spv.kernel.interpreter import Trap
from iree_spv.kernel.statistics import statistics
from iree_spv.reference import evaluate
from iree_spv.schedule.model import Role, Schedule, axis
from iree_spv.schedule.resources import Resources
from iree_spv.schedule.tiling import Tiling
from iree_spv.schedule.verify import is_reduction
from iree_spv.spirv import assemble, supports_cooperative_matrix
from iree_spv.target import load_target, target_names
from tests.support import needs
from tests.support.kernels import (
    check,
    expressions,
    graph_of,
    inputs_for,
    integers,
    layer,
    options_for,
    steps,
)
from tools.bench import layers
from tools.fuzz.interpret import interpret_plan

BENCHMARK = layers.load()
GPUS = [name for name in target_names() if load_target(name).rules == "gpu"]


def graph_for(benchmark):
    model = read_mlir(benchmark.mlir())
    return model.specialize([parameter.shape for parameter in model.parameters], {})


def scaled_down(benchmark):
    """The same kind of layer on a small odd image, with at most 11 channels to a group."""
    groups = min(benchmark.groups, 4 if benchmark.cin > benchmark.groups else 12)
    cin, cout = (min(n // benchmark.groups, 11) * groups for n in (benchmark.cin, benchmark.cout))
    size = tuple(min(n, 7) for n in benchmark.size)
    return replace(benchmark, size=size, cin=cin, cout=cout, groups=groups)


def bytes_convolution():
    x = Input((1, 9, 7, 11), DType.i8)
    w = build.constant(integers(3, 3, 11, 13, dtype="int8") * 41)
    start = build.splat(expr.const(5, DType.i32), (1, 7, 5, 13))
    op = named.ROWS["linalg.conv_2d_nhwc_hwcf"].build([x, w], start, (1, 1), (1, 1))
    return Graph("main", (Port("x", x),), (Port("y", op.result),))


OTHERS = {
    "channels first": lambda: graph_of(ops.conv2d(ops.input((2, 5, 6, 7)), integers(9, 5, 3, 3))),
    "pooling": lambda: graph_of(ops.max_pool2d(ops.input((1, 6, 11, 13)), 3, 2, 1)),
    "long sum": lambda: graph_of(ops.matmul(ops.input((3, 9001)), ops.input((9001, 1)))),
    "split product": lambda: graph_of(ops.matmul(ops.input((9, 601)), integers(601, 11))),
    "bytes": bytes_convolution,
    "halves": lambda: layer((7, 9), cin=5, cout=11, dtype="float16"),
}


@pytest.mark.parametrize("target", target_names())
def test_every_benchmark_layer_compiles_by_rule_for_every_profile(target):
    for benchmark in BENCHMARK:
        bundle = compile_graph(graph_for(benchmark), load_target(target), Options(configs=False))
        assert {dispatch.config_source for dispatch in bundle.dispatches} == {"rule"}


@pytest.mark.parametrize("target", target_names())
def test_scaled_down_layers_pass_the_interpreter_for_every_profile(target):
    graphs = [graph_for(scaled_down(benchmark)) for benchmark in BENCHMARK]
    for graph in graphs + [make() for make in OTHERS.values()]:
        inputs = inputs_for(graph)
        (actual,) = interpret_plan(plan(graph, load_target(target)), inputs)
        np.testing.assert_allclose(actual, evaluate(graph, inputs)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("removed", range(3))
def test_the_interpreter_traps_a_removed_barrier(removed):
    graph = layer((9, 9), cin=8, cout=32)
    sides = (axis(("oh", "ow"), invocation=16, vector=4), axis("oc", invocation=8, vector=4))
    staged = Schedule((*sides, axis(("kh", "kw", "ic"), register=16)), stage=(0, 1), prefetch=True)
    planned = plan(graph, load_target("nvidia-ampere"), options_for(staged))
    (step,) = planned.launches
    seen = iter(range(99))

    def without(body):
        kept = [s for s in body if not isinstance(s, ir.Barrier) or next(seen) != removed]
        return tuple(replace(s, body=without(s.body)) if isinstance(s, ir.For) else s for s in kept)

    broken = replace(step.lowered, kernel=replace(step.kernel, body=without(step.kernel.body)))
    with pytest.raises(Trap, match=r"(?i)race|barrier"):
        interpret_plan(
            replace(planned, launches=(replace(step, lowered=broken),)), inputs_for(graph)
        )


@pytest.mark.parametrize("benchmark", [b for b in BENCHMARK if b.groups == 1], ids=lambda b: b.name)
def test_dense_layers_on_ampere_reuse_coalesce_and_avoid_bank_conflicts(benchmark):
    kernel = steps(graph_for(replace(benchmark, batch=32)), target="nvidia-ampere")[0].kernel
    found = statistics(kernel)
    assert found.multiply_adds_per_global_element >= 32
    assert found.inner_bank_conflicts <= 2
    # Rows of an odd number of elements straddle sectors however they are read.
    assert found.load_coalescing >= (0.95 if benchmark.cin % 8 == 0 else 0.7)
    assert found.store_coalescing >= (1 if benchmark.cout % 8 == 0 else 0.65)


@pytest.mark.parametrize("name", OTHERS)
def test_the_gpu_rules_kernels_are_right_on_every_driver(device, name):
    check(device, OTHERS[name](), rules="gpu", cores=40)


def test_gpus_stage_large_products_and_split_what_cannot_fill_them():
    def schedule(graph):
        return steps(graph, target="nvidia-ampere")[0].schedule

    product = schedule(layer((56, 56), cin=256, cout=128, kernel=1, pad=0, batch=8))
    assert (product.stage, product.prefetch) == ((0, 1), True)
    assert schedule(layer((64, 64), cin=64, cout=64, batch=8, dtype="float16")).halo == (0,)
    shared = [axis for axis in schedule(OTHERS["split product"]()).axes if axis.loops == ("k",)]
    assert shared[0].size(Role.WORKGROUP, Role.SUBGROUP, Role.INVOCATION) > 1


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_mali_stages_nothing_and_keeps_tiles_with_vector_loads_in_its_registers(dtype):
    mali = load_target("arm-valhall")
    for benchmark in BENCHMARK:
        step = steps(graph_for(replace(benchmark, dtype=dtype)), target=mali.name)[0]
        assert not step.schedule.stage and not step.schedule.halo
        tiling = Tiling(step.dispatch, step.schedule, mali)
        assert Resources([tiling]).registers <= 64
        if benchmark.groups == 1 and benchmark.cin % 8 == 0:
            assert statistics(step.kernel).loads_per_multiply_add < 0.2  # 4x4 takes 1/8.


def test_on_mali_a_pool_stays_in_its_convolution(swiftshader):
    x = ops.conv2d(ops.input((1, 16, 24, 36)), integers(32, 16, 3, 3), padding=1)
    graph, quirks = graph_of(ops.max_pool2d(x, 2, 2)), load_target("arm-valhall").quirks
    assert len(check(swiftshader, graph, rules="gpu", quirks=quirks).dispatches) == 1


@pytest.mark.parametrize("grouped", [False, True], ids=["pool", "depthwise"])
def test_narrow_depthwise_layers_and_pools_move_sixteen_bytes_at_a_time(grouped):
    x = ops.permute(ops.input((8, 56, 56, 96), "f16"), (0, 3, 1, 2))
    weights = integers(96, 1, 3, 3, dtype="float16")
    y = ops.conv2d(x, weights, padding=1, groups=96) if grouped else ops.max_pool2d(x, 3, 2, 1)
    (step,) = steps(graph_of(ops.permute(y, (0, 2, 3, 1))), target="nvidia-ampere")
    moved = [e for e in expressions(step.kernel.body) if e.op == "load"]
    moved += [s.value for s in ir.statements(step.kernel.body) if isinstance(s, ir.Store)]
    assert {e.shape for e in moved} == {(8,)}


def _cost_per_product(target, size=28, cin=64, cout=64, kernel=3, batch=1, groups=1, dtype="f32"):
    """The estimated time of the rules' choice, per operation."""
    pad = (kernel // 2,) * 2
    given = layers.Layer("sweep", (size,) * 2, cin, cout, (kernel,) * 2, pad, groups=groups)
    graph = graph_for(replace(given, batch=batch, dtype=dtype))
    (dispatch,) = form_dispatches(
        rewrite(graph, Options(), Tuned(False, target)), target
    ).dispatches
    return (
        rules.estimate(dispatch, next(rules.rule_schedules(dispatch, target)), target)
        / dispatch.flops
    )


SWEEPS = {
    "depthwise filter": [{"kernel": k, "groups": 64, "size": 64} for k in (5, 7, 9, 11)],
    "filter with few outputs": [{"kernel": k, "cout": 3, "size": 64} for k in (5, 7, 9, 11)],
    "outputs": [{"cout": n} for n in (4, 7, 8, 9, 16, 17, 24, 32, 33)],
    "inputs": [{"cin": n} for n in (4, 7, 8, 9, 16, 17, 24, 32, 33)],
    "image": [{"size": n} for n in (13, 16, 17, 24, 32, 33)],
    "batch": [{"size": 1, "kernel": 1, "cin": 1024, "cout": 512, "batch": n} for n in range(5, 10)],
    **{
        f"many inputs to {cout} at {size}": [
            {"size": size, "kernel": kernel, "cin": n, "cout": cout}
            for n in (2999, 3000, 3002, 3072)
        ]
        for size, kernel, cout in ((1, 1, 1), (8, 3, 1), (28, 1, 1), (28, 1, 3))
    },
}


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(
            n, marks=[pytest.mark.exhaustive] * (n not in ("nvidia-ampere", "arm-valhall"))
        )
        for n in target_names()
    ],
)
def test_no_small_step_in_a_shape_changes_the_estimated_cost_much(target, dtype):
    profile = load_target(target)
    if profile.has_quirk("inlined_matrices"):  # Emulated ones are taken though they are slower.
        profile = profile.without_matrices()
    for name, shapes in SWEEPS.items():
        costs = [_cost_per_product(profile, dtype=dtype, **it) for it in shapes]
        jumps = [max(pair) / min(pair) for pair in itertools.pairwise(costs)]
        assert max(jumps) < 2.5, (name, jumps)


@pytest.mark.parametrize("target", GPUS)
def test_layers_with_long_sums_or_few_outputs_fill_a_gpu_and_waste_little(target):
    profile = load_target(target)

    def first(**shape):
        return steps(layer(**shape), target=target)[0]

    def spread(step):
        sums = [a for a in step.schedule.axes if is_reduction(step.dispatch, a)]
        return math.prod(a.size(Role.SUBGROUP, Role.INVOCATION) for a in sums)

    assert spread(first(size=(128, 128), cin=64, cout=64, groups=64, kernel=9, pad=4)) == 1
    assert spread(first(size=(256, 256), cin=64, cout=3, kernel=9, pad=4)) <= 8
    kernel = first(size=(8, 8), cin=4096, cout=1, kernel=3).kernel
    assert math.prod(kernel.workgroup_count) >= min(profile.cores, 32)
    assert kernel.workgroup_size % profile.lanes == 0
    kernel = first(size=(64, 64), cin=8, cout=2, kernel=1, pad=0).kernel
    assert sum(it.size for it in kernel.buffers if it.name.startswith("weights")) <= 64


@pytest.mark.parametrize(
    ("name", "target", "instruction"),
    [
        ("long sum", "nvidia-ampere", "OpGroupNonUniformShuffleXor"),
        ("bytes", "nvidia-ampere", "OpCooperativeMatrixMulAddKHR"),
        ("halves", "nvidia-ampere", "OpCooperativeMatrixMulAddKHR"),
    ],
)
def test_special_instructions_are_used(name, target, instruction):
    if "Matrix" in instruction:
        needs.require(supports_cooperative_matrix(), "spirv-tools with cooperative matrices")
    assert instruction in compile_graph(OTHERS[name](), load_target(target)).dispatches[0].assembly


def test_bytes_use_packed_dot_products_where_there_are_no_matrix_units(swiftshader):
    assert "OpSDot" in check(swiftshader, bytes_convolution(), rules="gpu").dispatches[0].assembly


@pytest.mark.parametrize("name", ["bytes", "halves"])
def test_odd_narrow_convolutions_use_matrix_units_on_lavapipe(lavapipe, name):
    assert "OpCooperativeMatrixMulAddKHR" in check(lavapipe, OTHERS[name]()).dispatches[0].assembly


def test_old_spirv_tools_refuse_only_what_would_use_matrix_units(monkeypatch):
    def old_assemble(text):
        if "CooperativeMatrixKHR" in text:
            raise ToolError("spirv-as rejected the shader")
        return assemble(text)

    monkeypatch.setattr("iree_spv.spirv.assemble", old_assemble)
    monkeypatch.setattr("iree_spv.spirv.supports_cooperative_matrix", lambda: False)
    layer = ops.conv2d(ops.input((1, 32, 16, 16)), np.ones((32, 32, 3, 3), np.float32))
    with pytest.raises(ToolError, match=r"matrix units of nvidia-ampere.*install spirv-tools"):
        iree_spv.compile(layer, target="nvidia-ampere", precision="f16")
    assert iree_spv.compile(layer, target="nvidia-ampere").dispatches
    assert iree_spv.compile(layer, target="vulkan-baseline", precision="f16").dispatches


def test_f32_stays_f32_unless_the_user_opts_in():
    needs.require(supports_cooperative_matrix(), "spirv-tools with cooperative matrices")

    def uses_matrices(precision):
        planned = plan(layer(), load_target("nvidia-ampere"), Options(precision=precision))
        return planned.launches[-1].schedule.has(Role.FRAGMENT)

    assert not uses_matrices("f32")
    assert uses_matrices("f16")


@pytest.mark.parametrize("target", ["swiftshader", "lavapipe"])
@pytest.mark.parametrize(
    "graph",
    [lambda b=b: graph_for(b) for b in layers.load(layers.OTHER_FORMS)]
    + [lambda: layer((53, 47), cin=3, cout=130)],
)
def test_every_form_of_convolution_is_register_tiled_on_software_drivers(target, graph):
    step, *others = steps(graph(), target=target)
    assert len(others) == (step.schedule.size(Role.WORKGROUP) > 1)
    found = statistics(step.kernel)
    # Either many sums stay in registers, or the weights do.
    assert found.live_accumulators >= 32 or found.loads_per_multiply_add < 0.05
    assert found.loads_per_multiply_add < 0.1


def test_a_constant_too_repetitive_to_pack_still_gets_a_rule():
    (place,) = build.point([10**6])
    repeated = Access(build.constant(integers(3)), (place % 3,))
    x = Input((10**6,), DType.f32)
    tiled = build.compute("tile", x.shape, [repeated], lambda value: value)
    op = named.ROWS["linalg.dot"].build([x, tiled], build.splat(expr.const(0, DType.f32)))
    first = steps(Graph("main", (Port("x", x),), (Port("y", op.result),)))[0]
    assert (first.source, first.schedule.pack) == ("rule", ())


def test_where_instructions_are_fetched_slowly_a_product_gets_a_smaller_loop():
    graph, usual = layer((14, 14), 256, 256, 1, 0), load_target("swiftshader")
    large, small = (
        plan(graph, target, Options(False)).launches[0].schedule.size(Role.REGISTER, Role.VECTOR)
        for target in (usual, replace(usual, instruction_cache=32768))
    )
    assert 128 <= small <= large / 2


@pytest.mark.parametrize("channels", [24, 32, 96])
def test_on_software_drivers_the_lanes_of_a_depthwise_layer_share_cache_lines(channels):
    own = layers.Layer("a", (112, 112), channels, channels, (3, 3), (1, 1), groups=channels)
    target = replace(load_target("swiftshader"), instruction_cache=32768)
    (launch,) = plan(graph_for(own), target, Options(False)).launches
    assert [it.loops for it in launch.schedule.axes if it.has(Role.INVOCATION)] == [("c",)]
