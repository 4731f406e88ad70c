"""Small layers, and ways to see what a strategy does to them."""

from iree_spv import ops
from iree_spv.compiler import Options, compile_graph, plan
from iree_spv.reference import compare, evaluate
from iree_spv.target import load_target
from tests.support.graphs import arguments
from tests.support.kernels import graph_of, integers, run_poisoned

TARGET = load_target("swiftshader")


def layer(height=16, width=16, window=(3, 3), padding=1, before=lambda x: x):
    """conv_2d_nchw_fchw (n oc oh ow ic kh kw) from 8 channels to 16, with constants and a ReLU."""
    x = before(ops.input((1, 8, height, width)))
    y = ops.conv2d(x, integers(16, 8, *window), integers(16), padding=padding)
    return graph_of(ops.relu(y))


def steps(strategy, graph=None, target=TARGET, **options):
    return plan(graph or layer(), target, Options(False, strategy, **options)).launches


def only_step(strategy, graph=None, target=TARGET):
    (step,) = steps(strategy, graph, target)
    return step


def outcomes(strategy, graph=None, target=TARGET, **options):
    reports = []
    steps(strategy.report_to(reports.append), graph, target, **options)
    (report,) = reports
    return report.outcomes


def assert_right(device, strategy, graph, target=None, tolerance=0.0, **options):
    """Run on the device and compare with the reference; gives the bundle."""
    bundle = compile_graph(graph, target or device.target, Options(False, strategy, **options))
    inputs = arguments(graph)
    results = run_poisoned(device, bundle, inputs)
    for actual, expected in zip(results, evaluate(graph, inputs), strict=True):
        assert compare(actual, expected, tolerance) is None, strategy
    return bundle
