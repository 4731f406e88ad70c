"""Files as they come: old spellings, encodings, chunks, constants, names and open shapes."""

import tracemalloc

import numpy as np
import pytest

from iree_spv import rewrites
from iree_spv.errors import InputError, SourceError
from iree_spv.frontend.mlir import print_mlir, read_mlir
from iree_spv.ir.graph import Constant
from tests.support import cases, iree_oracle
from tests.support.mlir import graph_of, run

OLD = """
#same = affine_map<(i, j) -> (i, j)>
!grid = tensor<?x3xf32>
!row = type tensor<1x4xf32>
func @old(%x: tensor<4xf32>) -> tensor<2x3xf32> {
  %zero = constant 0.0 : f32
  %two = std.constant 2 : index
  %row = linalg.tensor_expand_shape %x [[0, 1]] : tensor<4xf32> into !row
  %padded = linalg.pad_tensor %row low[0, 1] high[0, 1] {
  ^bb0(%i: index, %j: index):  // no predecessors
    linalg.yield %zero : f32
  } : !row to tensor<1x6xf32>
  %flat = tensor.collapse_shape %padded [[0, 1]] : tensor<1x6xf32> into tensor<6xf32>
  %grid = tensor.expand_shape %flat [[0, 1]] : tensor<6xf32> into !grid
  %e = linalg.init_tensor [%two, 3] : !grid
  %ten = constant 1.0e1 : f32
  %tens = linalg.fill(%ten, %e) : f32, !grid -> !grid
  %sum = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
      ins(%grid : !grid) outs(%tens : !grid) {
  ^bb0(%a: f32, %b: f32):
    %c = arith.maxf %a, %zero : f32
    %d = cmpf "ogt", %c, %zero : f32
    %f = addf %c, %b : f32
    %g = select %d, %f, %a : f32
    linalg.yield %g : f32
  } -> !grid
  %less = linalg.elemwise_binary {fun = #linalg.binary_fn<sub>} ins(%sum, %ten : !grid, f32)
      outs(%e : !grid) -> !grid
  %size = linalg.abs ins(%less : !grid) outs(%e : !grid) -> !grid
  %more = linalg.elementwise kind=#linalg.elementwise_kind<add>
      ins(%size, %grid : !grid, !grid) outs(%e : !grid) -> !grid
  %r = tensor.cast %more : !grid to tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}
"""


def returning(constant, kind, tail=""):
    body = f"%c = arith.constant {constant} : {kind}\nreturn %c : {kind}"
    return f"func.func @f() -> {kind} {{\n{body}\n}}{tail}"


def test_older_spellings():
    assert run(OLD, np.float32([1, -2, 3, 4]))[0].tolist() == [[10, 2, 10], [6, 8, 10]]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b" ", b"\t"),
        lambda text: text.replace(b"\n", ' // größe } " 畳み込み\n'.encode()),
        lambda text: text.replace(b"\n", " // größe\n".encode("latin-1")),
        lambda text: text.replace(b"dense<[2, 2]> : tensor", b"dense<2> : vector"),
        lambda text: (
            b'module @a attributes {a.b = "}", c = [1.5, #x.y<(a) -> b, c >= 0, d <= 1>]} {'
            + text
            + b"}"
        ),
    ],
)
def test_ways_to_write_one_file(change, tmp_path):
    path, inputs, (expected,) = cases.load("conv_stride2_pad_only_after")
    changed = tmp_path / "layer.mlir"
    changed.write_bytes(change(path.read_bytes()))
    assert changed.read_bytes() != path.read_bytes()
    cases.assert_close(run(changed, *inputs)[0], expected)


@pytest.mark.parametrize(
    ("constant", "kind", "expected"),
    [
        ("dense<0xFF800000>", "2xf32", [-np.inf] * 2),
        (
            "dense<[[1., -2.5e-1], // first, > row\n [0x7F800000, 3]]>",
            "2x2xf32",
            [[1, -0.25], [np.inf, 3]],
        ),
        ('dense<"0x0000803F000000C0">', "2xf32", [1, -2]),
        ('dense<"0x803F">', "3xbf16", [1] * 3),
        ("dense<[255, -128, 0x10]>", "3xi8", [-1, -128, 16]),
        ("dense<[18446744073709551615, 9007199254740993]>", "2xi64", [-1, 2**53 + 1]),
        ("dense<[true, false, 1]>", "3xi1", [True, False, True]),
        ('dense<"0x0501">', "9xi1", [True, False, True, *[False] * 5, True]),
        ('dense<"0x010001">', "3xi1", [True, False, True]),
        ("dense<[[[7]]]>", "1x1x1xindex", [[[7]]]),
        ("dense<>", "0xf16", []),
    ],
)
def test_constants(constant, kind, expected):
    assert run(returning(constant, f"tensor<{kind}>"))[0].tolist() == expected


@pytest.mark.parametrize("spelling", ["hex", "resource", "list"])
def test_large_constants_take_little_memory(spelling, tmp_path):
    values = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    digits, kind = values.tobytes().hex(), f"tensor<{values.size}xf32>"
    blob = f'{{-# dialect_resources: {{ builtin: {{ w: "0x40000000{digits}" }} }} #-}}'
    path = tmp_path / "large.mlir"
    path.write_text(
        {
            "hex": returning(f'dense<"0x{digits}">', kind),
            "resource": returning("dense_resource<w>", kind, blob),
            "list": returning(f"dense<{values.tolist()}>", kind),
        }[spelling]
    )
    tracemalloc.start()
    graph = graph_of(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(graph.results[0].tensor.data, values)
    assert peak < 2 * path.stat().st_size


def test_an_f64_constant_that_is_only_truncated_leaves_no_f64():
    graph = graph_of("""func.func @f() -> f32 {
      %wide = arith.constant 0.1 : f64
      %narrow = arith.truncf %wide : f64 to f32
      return %narrow : f32 }""")
    assert isinstance(graph.results[0].tensor, Constant)
    assert graph.results[0].tensor.data == np.float32(0.1)


def test_chunks_have_their_own_names_and_unread_functions_may_hold_anything():
    chunk = """#n = {value} : i32
      func.func private @helper() -> i32 {{ %c = arith.constant #n return %c : i32 }}
      func.func @{name}() -> i32 {{ %r = call @helper() : () -> i32 return %r : i32 }}"""
    other = "func.func @other(%m: memref<4xf32, strided<[1]>>) { my.op { x } return }"
    text = "\n// -----\n".join(
        [chunk.format(value=1, name="a"), other, chunk.format(value=2, name="b")]
    )
    assert [run(text, function=name)[0] for name in ("a", "b", "@b")] == [1, 2, 2]
    assert run(text.replace("@b", "@main"))[0] == 2
    with pytest.raises(SourceError, match=r"several functions; choose one of .*'a', 'other', 'b'"):
        read_mlir(text)
    with pytest.raises(SourceError, match="no function 'c'"):
        read_mlir(text, "c")


def test_names_signs_labels_and_locations():
    graph = graph_of(
        """func.func @"a b"(%x: tensor<2xui8> {iree.abi.name = "pixels"} loc("f.py":1:2),
            %k: tensor<2xsi8>) -> (tensor<2xui8> {iree.abi.name = "sum"}) {
          %a = tensor.bitcast %x : tensor<2xui8> to tensor<2xi8>
          %b = builtin.unrealized_conversion_cast %k : tensor<2xsi8> to tensor<2xi8>
          %c = arith.addi %a, %b : tensor<2xi8> loc(#outer)
          %d = arith.addi %c, %b : tensor<2xi8> loc("f.py":3:4)
          %e = tensor.bitcast %d : tensor<2xi8> to tensor<2xui8>
          return %e : tensor<2xui8>
        }
        #name = loc("stem/\\C3\\A9"("f.py":1:1))
        #outer = loc(fused<"pass">["f.py":2:2, #name])"""
    )
    ports = [(port.name, port.unsigned) for port in graph.inputs + graph.results]
    assert (graph.name, ports) == ("a b", [("pixels", True), ("k", False), ("sum", True)])
    places = [(op.label, op.location) for op in graph.ops]
    assert places == [("stem/é", "<text>:5:16"), ("%d", "<text>:6:16")]


@pytest.mark.parametrize(
    ("written", "value"), [("", True), ("= true", True), ("= false", False), ("= 6 : i32", 6)]
)
def test_annotations_are_kept(written, value):
    text = cases.load("conv_stride2_pad_only_after")[0].read_text()
    graph = graph_of(text.replace("{strides", f"{{__winograd_conv {written}, strides"))
    expected = {"__winograd_conv": value, "strides": (2, 2), "dilations": (1, 1)}
    assert graph.ops[-1].attributes == expected
    assert graph_of(print_mlir(graph)).ops[-1].attributes == expected


def test_constants_behind_a_barrier_are_not_folded():
    graph = graph_of("""
    ml_program.global private mutable @seed(dense<0> : tensor<i64>) : tensor<i64>
    util.func public @f() -> tensor<2xi32> {
      %a = util.unfoldable_constant dense<[1, 2]> : tensor<2xi32>
      %b = arith.muli %a, %a : tensor<2xi32>
      util.return %b : tensor<2xi32> }""")
    assert len(rewrites.fold_constants(graph).ops) == 2


OPEN = """func.func @f(%x: tensor<?xi32>, %unused: index, %extra: i32) -> tensor<?xi32> {
  %zero = arith.constant 0 : index
  %n = tensor.dim %x, %zero : tensor<?xi32>
  %some = arith.cmpi ne, %n, %zero : index
  cf.assert %some, "must not be empty"
  %k = arith.index_cast %extra : i32 to index
  %r = call @grow(%x, %n, %k) : (tensor<?xi32>, index, index) -> tensor<?xi32>
  return %r : tensor<?xi32>
}
func.func private @grow(%x: tensor<?xi32>, %n: index, %k: index) -> tensor<?xi32> {
  %after = affine.min affine_map<(d)[s] -> (d floordiv 2, s)>(%n)[%k]
  %nine = arith.constant 9 : i32
  %r = tensor.pad %x low[0] high[%after] { ^bb0(%i: index): tensor.yield %nine : i32 }
      : tensor<?xi32> to tensor<?xi32>
  return %r : tensor<?xi32>
}"""


def test_one_model_serves_many_shapes():
    model = read_mlir(OPEN)
    assert [parameter.decides_shapes for parameter in model.parameters] == [False, False, True]
    for size, extra, grown in ((5, 7, 7), (8, 1, 9)):
        graph = model.specialize([(size,), (), ()], {2: np.int32(extra)})
        assert graph.results[0].tensor.shape == (grown,)
    with pytest.raises(
        SourceError, match=r":5:3: cf\.assert: the assertion 'must not be empty' fails"
    ):
        model.specialize([(0,), (), ()], {2: np.int32(1)})
    with pytest.raises(InputError, match=r"'x': expected tensor<\?xi32>, found shape \[2, 2\]"):
        model.specialize([(2, 2), (), ()], {2: np.int32(1)})
    with pytest.raises(InputError, match="'extra' decides shapes"):
        model.specialize([(2,), (), ()], {})


@pytest.mark.parametrize("generic", [False, True])
def test_the_entry_points_that_iree_wraps(generic):
    path, inputs, (expected,) = cases.load("exported_cnn_any_batch")
    passes = "iree-import-public,iree-abi-wrap-entry-points"
    text = iree_oracle.transform(path.read_text(), passes, generic=generic)
    assert "hal.tensor.import" in text
    cases.assert_close(run(text, *inputs)[0], expected)


SCALE = """func.func @f(%x: tensor<64xi32>, %m: tensor<64xi32>, %s: tensor<64xi8>)
    -> tensor<64xi32> {
  %e = tensor.empty() : tensor<64xi32>
  %y = linalg.map ins(%x, %m, %s : tensor<64xi32>, tensor<64xi32>, tensor<64xi8>)
      outs(%e : tensor<64xi32>) (%a: i32, %b: i32, %c: i8, %out: i32) {
    %r = tosa.apply_scale %a, %b, %c MODE : (i32, i32, i8) -> i32
    linalg.yield %r : i32
  }
  return %y : tensor<64xi32>
}"""


def test_apply_scale_in_every_spelling_agrees_with_tosas_own_lowering():
    random, answers = np.random.default_rng(0), []
    arrays = [random.integers(-(2**24), 2**24, 64), random.integers(2**30, 2**31, 64)]
    arrays = [*(x.astype(np.int32) for x in arrays), random.integers(28, 35, 64).astype(np.int8)]
    for mode, flag in (("SINGLE_ROUND", "false"), ("DOUBLE_ROUND", "true")):
        newest = SCALE.replace("MODE", f"rounding_mode<{mode}>")
        pipeline = "func.func(tosa-to-arith{include-apply-rescale=true})"
        lowered = iree_oracle.transform(newest, pipeline)
        assert "apply_scale" not in lowered
        answers.append(run(lowered, *arrays)[0].tolist())
        older = [f"double_round = {flag}", f'rounding_mode = "{mode}"', f"rounding_mode = {mode}"]
        texts = [SCALE.replace("MODE", f"{{{attribute}}}") for attribute in older]
        for text in (newest, iree_oracle.transform(newest, generic=True), *texts):
            assert run(text, *arrays)[0].tolist() == answers[-1]
    assert answers[0] != answers[1]


def test_allocations():
    text = """func.func @f(%x: tensor<2xf32>) -> tensor<2xf32> {
      %e = bufferization.alloc_tensor() : tensor<2xf32>
      %y = linalg.copy ins(%x : tensor<2xf32>) outs(%e : tensor<2xf32>) -> tensor<2xf32>
      return %y : tensor<2xf32>
    }"""
    for spelled in (text, iree_oracle.transform(text, generic=True)):
        assert run(spelled, np.float32([1, 2]))[0].tolist() == [1, 2]
    copying = text.replace("alloc_tensor()", "alloc_tensor() copy(%x)")
    generic = iree_oracle.transform(copying, generic=True)
    for spelled in (copying, generic):
        with pytest.raises(SourceError):
            graph_of(spelled)


def test_the_torch_dialect_is_refused_with_the_way_to_lower_it():
    with pytest.raises(SourceError, match="linalg-on-tensors"):
        read_mlir("func.func @f(%x: !torch.vtensor<[4],f32>) { return }")
