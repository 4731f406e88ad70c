"""Small graphs, and kernels for them under schedules given by hand."""

from dataclasses import dataclass, replace

import numpy as np

from iree_spv import ops
from iree_spv.compiler import Options, compile_graph, plan
from iree_spv.frontend.builder import read_symbols
from iree_spv.ir import expr
from iree_spv.kernel import ir
from iree_spv.reference import evaluate
from iree_spv.runtime import Executable
from iree_spv.target import load_target


@dataclass
class Fixed:
    """A strategy that gives every dispatch one schedule."""

    given: object

    def rewrite(self, graph):
        return graph

    def schedule(self, dispatch, target):
        return self.given


def integers(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def graph_of(*results):
    return read_symbols(results).specialize([], {})


def layer(size=(8, 8), cin=8, cout=16, kernel=3, pad=1, batch=1, dtype="float32", **options):
    """Channels last: pad, convolution, bias and ReLU."""
    x = ops.permute(ops.input((batch, *size, cin), "f" + dtype[-2:]), (0, 3, 1, 2))
    w = integers(cout, cin // options.get("groups", 1), kernel, kernel, dtype=dtype)
    y = ops.conv2d(x, w, integers(cout, dtype=dtype), padding=pad, **options)
    return graph_of(ops.permute(ops.relu(y), (0, 2, 3, 1)))


def options_for(schedule):
    return Options(strategy=schedule and Fixed(schedule), configs=False)


def steps(graph, schedule=None, target="swiftshader", **limits):
    return plan(graph, replace(load_target(target), **limits), options_for(schedule)).launches


def inputs_for(graph):
    tensors = [port.tensor for port in graph.inputs]
    return [integers(*t.shape, dtype=t.dtype.numpy, seed=k + 1) for k, t in enumerate(tensors)]


def run_poisoned(device, bundle, inputs):
    with Executable(device, bundle) as executable:
        executable.poison()
        return executable.run(inputs)


def check(device, graph, schedule=None, inputs=None, **limits):
    """Run on a device as if it had these limits, compare exactly, and return the bundle."""
    inputs = inputs_for(graph) if inputs is None else inputs
    bundle = compile_graph(graph, replace(device.target, **limits), options_for(schedule))
    results = run_poisoned(device, bundle, inputs)
    for actual, expected in zip(results, evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(actual, expected)
    return bundle


def loops(body):
    return [s for s in ir.statements(body) if isinstance(s, ir.For)]


def expressions(body):
    roots = []
    for s in ir.statements(body):
        roots += [v for v in vars(s).values() if isinstance(v, expr.Expr)]
        roots += [e for c in getattr(s, "carried", ()) for e in (c.initial, c.update)]
    return list(expr.walk(roots))


def elements(body, op):
    """How many scalars the statements' expressions of one op give."""
    return sum((e.shape or (1,))[0] for e in expressions(body) if e.op == op)
