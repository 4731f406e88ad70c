"""What each op means: against IREE, in every syntax that MLIR prints, and on a device."""

import re
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from iree_spv.frontend.mlir import print_mlir
from iree_spv.reference import evaluate
from tests.support import cases, iree_oracle
from tests.support.mlir import arrays_for, graph_of, run

TEXT = (Path(__file__).parent / "ops.mlir").read_text()
FUNCTIONS = re.findall(r"func.func @(\w+)", TEXT)


@pytest.fixture(scope="module")
def on_cpu():
    return iree_oracle.compile_for_cpu(TEXT)


def assert_all_close(actual, expected):
    for pair in zip(actual, expected, strict=True):
        cases.assert_close(*pair)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_are_irees(name, on_cpu):
    graph = graph_of(TEXT, name)
    arrays = arrays_for(graph)
    assert_all_close(evaluate(graph, arrays), on_cpu(name, *arrays))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_a_device(name, swiftshader):
    graph = graph_of(TEXT, name)
    arrays = arrays_for(graph)
    results = iree_spv.compile(TEXT, name, device=swiftshader)(*arrays)
    assert_all_close(results if isinstance(results, tuple) else [results], evaluate(graph, arrays))


@pytest.mark.parametrize("generic", [False, True])
def test_every_syntax_gives_the_same_graph(generic):
    printed = iree_oracle.transform(TEXT, generic=generic, locations=True)
    for name in FUNCTIONS:
        assert plain(graph_of(printed, name)) == plain(graph_of(TEXT, name))


def plain(graph):
    """What a graph computes, without the names that MLIR does not keep."""
    return print_mlir(graph_of(iree_oracle.transform(print_mlir(graph))))


@pytest.mark.parametrize("name", cases.NAMES)
def test_cases(name):
    path, inputs, results = cases.load(name)
    assert_all_close(run(path, *inputs), results)
    generic = iree_oracle.transform(path.read_text(), generic=True, locations=True)
    assert_all_close(run(generic, *inputs), results)


def apply(op, types, *arrays):
    """The results of `op`, which names its operands %0, %1 and so on, on tensors of rank 1."""
    elements = [("f" if x.dtype.kind == "f" else "i") + str(x.itemsize * 8) for x in arrays]
    arguments = ", ".join(f"%{k}: tensor<?x{element}>" for k, element in enumerate(elements))
    results = ", ".join(f"tensor<?x{element}>" for element in types)
    values = ", ".join(f"%r#{k}" for k in range(len(types)))
    op = re.sub(r"\b[if]\d+\b", r"tensor<?x\g<0>>", op)
    body = f"%r:{len(types)} = {op}\nreturn {values} : {results}"
    return run(f"func.func @f({arguments}) -> ({results}) {{ {body} }}", *arrays)


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_composed_integer_ops(bits):
    kind, mask = f"i{bits}", (1 << bits) - 1
    random = np.random.default_rng(bits)
    a, b = (np.frombuffer(random.bytes(8 * bits), f"i{bits // 8}").copy() for _ in "ab")
    a >>= random.integers(0, bits, 64).astype(a.dtype)
    a[:3], b[:3] = (0, -1, np.iinfo(a.dtype).min), (-1, -1, np.iinfo(a.dtype).min)
    signed = list(zip(a.tolist(), b.tolist(), strict=True))
    unsigned = [(x & mask, y & mask) for x, y in signed]

    def results(op, types, *arrays):
        return [[x & mask for x in result.tolist()] for result in apply(op, types, *arrays)]

    for op, pairs in (("mulsi", signed), ("mului", unsigned)):
        expected = [[x * y >> shift & mask for x, y in pairs] for shift in (0, bits)]
        assert results(f"arith.{op}_extended %0, %1 : {kind}", [kind] * 2, a, b) == expected
    expected = [[x + y >> shift & mask for x, y in unsigned] for shift in (0, bits)]
    assert results(f"arith.addui_extended %0, %1 : {kind}, i1", [kind, "i1"], a, b) == expected
    leading = [bits - x.bit_length() for x, _ in unsigned]
    assert results(f"math.ctlz %0 : {kind}", [kind], a) == [leading]
    trailing = [(x & -x).bit_length() - 1 if x else bits for x, _ in unsigned]
    assert results(f"math.cttz %0 : {kind}", [kind], a) == [trailing]


def test_composed_float_ops():
    x = np.array([np.nan, np.inf, -np.inf, 0, 1e-40, -1e-37, 3], np.float32)
    for name in ("isnan", "isinf", "isfinite"):
        assert (
            apply(f"math.{name} %0 : f32", ["i1"], x)[0].tolist() == getattr(np, name)(x).tolist()
        )
    assert apply("math.isnormal %0 : f32", ["i1"], x)[0].tolist() == [False] * 5 + [True] * 2
    assert apply("arith.cmpf true, %0, %0 : f32", ["i1"], x)[0].all()
    np.testing.assert_allclose(
        apply("math.sincos %0 : f32", ["f32"] * 2, x[3:]), [np.sin(x[3:]), np.cos(x[3:])], 1e-6
    )
    bounds = [np.full(7, bound, np.float32) for bound in (-1, 2)]
    (clamped,) = apply("math.clampf %0 to [%1, %2] : f32", ["f32"], x, *bounds)
    np.testing.assert_array_equal(clamped, np.clip(x, -1, 2))
    bases = np.array([-2, -2, -2, 0, -1, -1], np.float32)
    exponents = np.array([3, -2, 0, 0, 2**24 + 1, 2**24 + 2], np.int32)
    (powers,) = apply("math.fpowi %0, %1 : f32, i32", ["f32"], bases, exponents)
    assert powers.tolist() == [-8, 0.25, 1, 1, -1, 1]


def test_slices_may_run_backwards():
    text = """func.func @f(%x: tensor<8xi32>) -> tensor<8xi32> {
      %a = tensor.extract_slice %x[7] [3] [-1] : tensor<8xi32> to tensor<3xi32>
      %b = tensor.insert_slice %a into %x[4] [3] [-2] : tensor<3xi32> into tensor<8xi32>
      return %b : tensor<8xi32> }"""
    assert run(text, np.arange(8, dtype=np.int32))[0].tolist() == [5, 1, 6, 3, 7, 5, 6, 7]


def test_a_pad_value_may_depend_on_the_position():
    text = """func.func @f(%x: tensor<2xindex>) -> (tensor<5xindex>, tensor<3xindex>) {
      %p = tensor.pad %x low[2] high[1] { ^bb0(%i: index): tensor.yield %i : index }
          : tensor<2xindex> to tensor<5xindex>
      %g = tensor.generate { ^bb0(%i: index):
        %m = affine.max affine_map<(d) -> (d ceildiv 2 - 1, -d * 3 + 2)>(%i)
        tensor.yield %m : index } : tensor<3xindex>
      return %p, %g : tensor<5xindex>, tensor<3xindex> }"""
    assert [x.tolist() for x in run(text, [70, 80])] == [[0, 1, 70, 80, 4], [2, 0, 0]]


def test_a_splat_takes_its_value_and_size_from_arguments():
    text = """func.func @f(%v: i8, %x: tensor<1x1x1xi8>) -> tensor<?xi8> {
      %n = tensor.rank %x : tensor<1x1x1xi8>
      %r = tensor.splat %v[%n] : tensor<?xi8>
      return %r : tensor<?xi8> }"""
    assert run(text, np.int8(5), np.int8([[[0]]]))[0].tolist() == [5, 5, 5]


def test_an_output_map_may_be_any_affine_map():
    text = """func.func @f(%x: tensor<3x2xi32>, %y: tensor<5xi32>) -> tensor<5xi32> {
      %r = linalg.generic {indexing_maps = [affine_map<(a.b, a$b) -> (a.b, a$b)>,
          affine_map<(i, j) -> (3 - i - j)>], iterator_types = ["reduction", "reduction"]}
          ins(%x : tensor<3x2xi32>) outs(%y : tensor<5xi32>) {
      ^bb0(%v: i32, %sum: i32):
        %s = arith.addi %v, %sum : i32
        linalg.yield %s : i32
      } -> tensor<5xi32>
      return %r : tensor<5xi32> }"""
    x, y = np.arange(6, dtype=np.int32).reshape(3, 2), np.full(5, 100, np.int32)
    assert run(text, x, y)[0].tolist() == [105, 107, 103, 100, 100]
    assert [loop.name for loop in graph_of(text).ops[0].loops] == ["a_b", "a_b_"]


def test_in_generic_syntax_the_region_of_a_named_op_is_its_meaning():
    text = iree_oracle.transform(TEXT, generic=True).replace('"arith.muli"', '"arith.xori"')
    graph = graph_of(text, "products")
    a, b, c = arrays = arrays_for(graph)
    views = [(a.view(np.uint8), b.view(np.uint8)), (a, b)]
    terms = [(x.T[:, None].astype(np.int32) ^ y[None]).sum(-1) for x, y in views]
    np.testing.assert_array_equal(evaluate(graph, arrays)[0], c + sum(terms))
    assert {op.name for op in graph.ops} == {"linalg.generic"}
