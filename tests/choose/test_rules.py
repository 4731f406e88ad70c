"""What the rules choose, for every profile, shown without the hardware."""

from dataclasses import replace

import numpy as np
import pytest

from iree_spv import ops
from iree_spv.compiler import Options, compile_graph, plan
from iree_spv.dtypes import DType
from iree_spv.errors import CompileWarning
from iree_spv.frontend.mlir import read_mlir
from iree_spv.ir import build, expr, named
from iree_spv.ir.graph import Access, Graph, Input, Port
from iree_spv.kernel import ir
from iree_spv.kernel.interpreter import Trap
from iree_spv.kernel.statistics import statistics
from iree_spv.reference import evaluate
from iree_spv.schedule.model import Role
from iree_spv.spirv import supports_cooperative_matrix
from iree_spv.target import load_target, target_names
from tests.support import needs
from tests.support.kernels import check, graph_of, inputs_for, integers, layer, steps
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
    planned = plan(graph, load_target("nvidia-ampere"))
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


def test_gpus_stage_products_and_halos_and_split_what_cannot_fill_them():
    def schedule(graph):
        return steps(graph, target="nvidia-ampere")[0].schedule

    assert schedule(layer()).stage == (0, 1)
    assert schedule(layer()).prefetch
    assert schedule(layer(cout=8, groups=8)).halo == schedule(OTHERS["pooling"]()).halo == (0,)
    assert schedule(OTHERS["split product"]()).size(Role.WORKGROUP) > 1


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


def test_old_spirv_tools_mean_a_warning_and_plain_kernels(monkeypatch):
    monkeypatch.setattr("iree_spv.spirv.supports_cooperative_matrix", lambda: False)
    with pytest.warns(CompileWarning, match="too old") as warnings:
        (step,) = steps(OTHERS["halves"](), target="nvidia-ampere")
    assert len(warnings) == 1
    assert not step.schedule.has(Role.FRAGMENT)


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
    (step,) = steps(graph(), target=target)
    found = statistics(step.kernel)
    assert found.live_accumulators >= 32
    assert found.loads_per_multiply_add < 0.1


def test_a_constant_too_repetitive_to_pack_still_gets_a_rule():
    (place,) = build.point([10**6])
    repeated = Access(build.constant(integers(3)), (place % 3,))
    x = Input((10**6,), DType.f32)
    tiled = build.compute("tile", x.shape, [repeated], lambda value: value)
    op = named.ROWS["linalg.dot"].build([x, tiled], build.splat(expr.const(0, DType.f32)))
    first = steps(Graph("main", (Port("x", x),), (Port("y", op.result),)))[0]
    assert (first.source, first.schedule.pack) == ("rule", ())
