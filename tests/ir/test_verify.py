"""The verifier finds what a faulty pass could make, and the table knows every operation in use."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import iree_spv
from iree_spv import compiler, rewrites
from iree_spv.dtypes import DType
from iree_spv.flow.verify import verify_dispatches
from iree_spv.index import variable
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Input
from iree_spv.ir.operations import OPERATIONS
from iree_spv.ir.verify import Malformed, verify_graph
from iree_spv.kernel.verify import verify_kernel
from iree_spv.target import load_target
from tests.support.graphs import convolution, f32, graph_of

X = expr.arg(0, f32)


def with_body(body):
    return graph_of(build.elementwise(lambda _: body, Input((4,), f32)))


def planned():
    first = convolution(Input((1, 9, 9, 4), f32), Input((3, 3, 4, 4), f32))
    graph = graph_of(convolution(first, Input((3, 3, 4, 4), f32)))
    return compiler.plan(graph, load_target("nvidia-ampere"))


def test_every_operation_that_the_source_names_has_a_row():
    pattern = re.compile(r'(?:\bnode\(\s*|\.op [=!]= )"([a-z_]+)"')
    paths = Path(iree_spv.__file__).parent.rglob("*.py")
    named = {name for path in paths for name in pattern.findall(path.read_text(encoding="utf-8"))}
    assert "const" in named
    assert named - OPERATIONS.keys() == set()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (expr.node("addff", f32, (X, X)), "no row"),
        (expr.node("accumulator", f32, (), 0), "no row for Stage.GRAPH"),
        (expr.node("addf", f32, (X,)), "takes 2 operands"),
        (expr.node("arg", f32, (), "0"), "cannot have the attribute '0'"),
        (expr.node("addf", f32, (X, expr.const(1, DType.f16))), "cannot give f32"),
        (expr.arg(0, DType.f16), "no operand 0 of f16"),
        (expr.extract(0, f32, []), "no table 0"),
        (expr.position(variable("stray", 4)), r"\['stray'\] are not bound"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body(body, fault):
    with pytest.raises(Malformed, match=fault):
        verify_graph(with_body(body))


def test_the_compiler_names_the_pass_at_fault(monkeypatch):
    monkeypatch.setattr(rewrites, "normalize", lambda _: with_body(expr.arg(7, f32)))
    with pytest.raises(Malformed, match=r"after normalize: linalg\.generic: there is no operand 7"):
        compiler.plan(with_body(X), load_target("nvidia-ampere"))


def test_malformed_dispatches():
    first, *_, last = planned().flow.dispatches
    with pytest.raises(Malformed, match="read before it is written"):
        verify_dispatches([last, first])
    with pytest.raises(Malformed, match="not bound"):
        verify_dispatches([first.with_root(loops=first.parallel_loops)])


def test_a_kernel_that_lacks_a_buffer():
    kernel = planned().launches[0].kernel
    for kept, fault in ((kernel.buffers[1:], "read"), (kernel.buffers[:-1], "written")):
        with pytest.raises(Malformed, match=f"cannot be {fault}"):
            verify_kernel(replace(kernel, buffers=kept))
