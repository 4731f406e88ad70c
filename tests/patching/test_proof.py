"""What a source does with sizes is followed to every size: it is right far away, or is refused."""

import numpy as np
import pytest
from onnx import helper

from iree_spv import api, ops, reference
from iree_spv.errors import InputError, SourceError
from tests.patching.test_plan import assert_seamless, by_patches, plan
from tests.support.fully_convolutional import Net, image
from tests.support.onnx_models import node


def length(n, x="x"):
    return n.op("Shape", x, start=2)


def as_float(n, x):
    return n.op("Cast", x, to=1)


def scaled_length(n, factor, rounding="Floor"):
    return n.op("Cast", n.op(rounding, n.op("Mul", as_float(n, length(n)), factor)), to=7)


def resized(n, x, size, **attributes):
    return n.op("Resize", x, "", "", n.op("Concat", [1, 2], size, axis=0), **attributes)


def ones(n):
    one = helper.make_tensor("", 1, [1], [1])
    return n.op("ConstantOfShape", n.op("Shape", "x"), value=one)


def branch(n, condition):
    def graph(kind):
        result = helper.make_tensor_value_info(kind, 1, None)
        return helper.make_graph([node(kind, "x", kind)], kind, [], [result])

    return n.op("If", condition, then_branch=graph("Relu"), else_branch=graph("Neg"))


def negated_unless(n, condition):
    return n.op("Where", condition, "x", n.op("Neg", "x"))


def padded_to_a_multiple(n):
    missing = n.op("Mod", n.op("Neg", length(n)), [8])
    y = n.op("Pad", "x", n.op("Concat", [0] * 5, missing, axis=0), mode="reflect")
    return n.op("Slice", n.resize(n.conv(n.pool(y), 2, 2)), [0], length(n), [2])


def padded_to_the_skip(n):
    y = n.resize(n.conv(n.pool("x"), 2, 2))
    gap = n.op("Sub", length(n), length(n, y))
    half = n.op("Div", gap, [2])
    pads = n.op("Concat", [0, 0], half, [0, 0], n.op("Sub", gap, half), axis=0)
    return n.op("Add", "x", n.op("Pad", y, pads))


def cropped_to_the_middle(n):
    y = n.conv("x", 2, 2, 5, pads=[0, 0])
    start = n.op("Div", n.op("Sub", length(n), length(n, y)), [2])
    return n.op("Add", y, n.op("Slice", "x", start, n.op("Add", start, length(n, y)), [2]))


def scale_from_two_lengths(n):
    y = n.pool("x")
    scale = n.op("Div", as_float(n, n.op("Shape", "x")), as_float(n, n.op("Shape", y)))
    return n.op("Resize", y, "", scale, mode="linear")


PROVEN = {
    "linear by 0.6": lambda n: n.resize("x", 0.6, mode="linear"),
    "linear by 1.1": lambda n: n.resize("x", 1.1, mode="linear"),
    "linear by 0.7": lambda n: n.resize("x", 0.7, mode="linear"),
    "linear by a third": lambda n: n.resize("x", 1 / 3, mode="linear"),
    "nearest by 1.2": lambda n: n.resize("x", 1.2, nearest_mode="floor"),
    "to 0.6 of the length": lambda n: resized(n, "x", scaled_length(n, 0.6), mode="linear"),
    "to the skip's length": lambda n: resized(n, n.pool("x"), length(n), mode="linear"),
    "corners to 2n - 1": lambda n: resized(
        n,
        "x",
        n.op("Sub", n.op("Mul", length(n), [2]), [1]),
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    "scale from two lengths": scale_from_two_lengths,
    "padded to a multiple": padded_to_a_multiple,
    "padded to the skip": padded_to_the_skip,
    "cropped to the middle": cropped_to_the_middle,
    "sliced to the end": lambda n: n.op("Slice", "x", [1], [2**31 - 1], [2]),
    "partial convolution": lambda n: n.op("Mul", "x", n.conv(ones(n), 2, 2)),
    "expanded": lambda n: n.op("Add", "x", n.op("Expand", [[1.0], [2.0]], n.op("Shape", "x"))),
    "tiled pattern": lambda n: n.op(
        "Mul", "x", n.op("Tile", [1.0, 2.0, 3.0], n.op("Div", length(n), [3]))
    ),
    "branch on small sizes": lambda n: branch(n, n.op("Greater", length(n), [32])),
    "selection in bytes, which wrap": lambda n: negated_unless(
        n, n.op("Greater", n.op("Cast", length(n), to=3), np.int8([0]))
    ),
    "branch on a remainder": lambda n: branch(n, n.op("Equal", n.op("Mod", length(n), [7]), [0])),
}


@pytest.mark.parametrize("name", PROVEN)
def test_size_arithmetic_that_holds_everywhere_is_accepted(name):
    n = Net(1)
    proto, patch = n.model(PROVEN[name](n)), 840 if "remainder" in name else 120
    _, patching = plan(proto, (patch,))
    for strides in (1, 200 // patching.stride[0]):
        assert_seamless(proto, (patch,), image(1, 2, patch + strides * patching.stride[0]))


FAR = 10**6
UNPROVEN = {
    "crop": lambda n: n.op("Slice", "x", [0], [FAR], [2]),
    "crop from the end": lambda n: n.op("Slice", "x", [-FAR], [2**62], [2]),
    "crop by a minimum": lambda n: n.op("Slice", "x", [0], n.op("Min", length(n), [FAR]), [2]),
    "a rest that is empty": lambda n: n.op(
        "Concat", "x", n.op("Slice", "x", [FAR], [2**62], [2]), axis=2
    ),
    "first chunk": lambda n: n.op("SequenceAt", n.op("SplitToSequence", "x", FAR, axis=2), 0),
    "branch": lambda n: branch(n, n.op("Greater", length(n), [FAR])),
    "branch on one size": lambda n: branch(n, n.op("Equal", length(n), [1088])),
    "branch on the count": lambda n: branch(n, n.op("Less", n.op("Size", "x"), FAR)),
    "branch in doubles": lambda n: negated_unless(
        n, n.op("Less", n.op("Cast", "x", to=11), n.op("Cast", length(n), to=11))
    ),
    "selection": lambda n: negated_unless(n, n.op("Less", length(n), [FAR])),
    "selection by a large product": lambda n: negated_unless(
        n, n.op("Less", n.op("Mul", length(n), [FAR]), [FAR**2])
    ),
    "selection by position": lambda n: negated_unless(
        n, n.op("Less", n.op("Range", 0, n.op("Squeeze", length(n)), 1), FAR)
    ),
    "selection by a running sum": lambda n: negated_unless(
        n, n.op("Less", n.op("CumSum", ones(n), 2), float(FAR))
    ),
    "selection by a sum": lambda n: negated_unless(
        n, n.op("Less", n.op("ReduceSum", ones(n)), float(FAR))
    ),
    "selection by an empty slice's length": lambda n: negated_unless(
        n, n.op("Less", length(n, n.op("Slice", "x", [0], [0], [1])), [FAR])
    ),
    "part of a table": lambda n: n.op(
        "Add", "x", n.op("Slice", (np.arange(4096) > 4000).astype("f4"), [0], length(n))
    ),
    "a quotient": lambda n: n.op("Mul", "x", as_float(n, n.op("Div", length(n), [1080]))),
    "triangle": lambda n: n.op("Trilu", "x", FAR, upper=0),
    "a scale near 1": lambda n: n.resize("x", 1.00001),
    "a product that is rounded up": lambda n: resized(n, "x", scaled_length(n, 0.6, "Ceil")),
}


@pytest.mark.parametrize("name", UNPROVEN)
def test_what_changes_only_at_far_sizes_is_refused(name):
    n = Net(1)
    with pytest.raises(SourceError, match=r"cannot be cut into patches: (?!None)"):
        plan(n.model(UNPROVEN[name](n)), (60,))


def test_a_branch_is_settled_by_a_patch_beyond_it():
    n = Net(1)
    proto = n.model(branch(n, n.op("Greater", length(n), [100])))
    with pytest.raises(InputError, match=r"'if2' changes with the size .* choose a larger one"):
        plan(proto, (60,))
    assert_seamless(proto, (101,))


def test_an_adaptive_pool_is_no_plain_pool():
    with pytest.raises(SourceError, match="adaptive pool gives one size"):
        plan(ops.adaptive_avg_pool2d(ops.input((1, 2, 16, 16)), 8), (16, 16))


def function(lines):
    return f"""
    func.func private @half(%n: index) -> index {{
      %h = affine.apply affine_map<(d0) -> (d0 floordiv 2)>(%n)
      return %h : index
    }}
    func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {{
      %c0 = arith.constant 0 : index
      %c2 = arith.constant 2 : index
      %far = arith.constant 100000 : index
      %zero = arith.constant 0.0 : f32
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      {lines}
      return %y : tensor<?xf32>
    }}"""


def generic(body, size="%n", reads="d0"):
    """An op over the image, which it reads at `reads`, or else only in its body."""
    own = (f"affine_map<(d0) -> ({reads})>,", "ins(%x : tensor<?xf32>)", "%a: f32,")
    access, ins, argument = own if reads else ("", "", "")
    return f"""
      %e = tensor.empty({size}) : tensor<?xf32>
      %y = linalg.generic {{
          indexing_maps = [{access} affine_map<(d0) -> (d0)>],
          iterator_types = ["parallel"]}} {ins} outs(%e : tensor<?xf32>) {{
      ^bb0({argument} %o: f32):
        %i = linalg.index 0 : index
        {body}
        linalg.yield %v : f32
      }} -> tensor<?xf32>"""


COPY = "%v = arith.negf %a : f32"
READ = "%v = tensor.extract %x[%j] : tensor<?xf32>"
CROP = "%y = tensor.extract_slice %x[0] [%m] [1] : tensor<?xf32> to tensor<?xf32>"
TABLE = "%t = arith.constant dense<1.0> : tensor<4096xf32>\n"
MLIR_PROVEN = {
    "convolution": """
      %p = tensor.pad %x low[1] high[1] { ^bb0(%i: index): tensor.yield %zero : f32 }
          : tensor<?xf32> to tensor<?xf32>
      %padded = tensor.dim %p, %c0 : tensor<?xf32>
      %m = arith.subi %padded, %c2 : index
      %fits = arith.cmpi sge, %m, %c2 : index
      cf.assert %fits, "too small"
      %w = arith.constant dense<[1.0, 2.0, 4.0]> : tensor<3xf32>
      %e = tensor.empty(%m) : tensor<?xf32>
      %f = linalg.fill ins(%zero : f32) outs(%e : tensor<?xf32>) -> tensor<?xf32>
      %y = linalg.conv_1d ins(%p, %w : tensor<?xf32>, tensor<3xf32>)
          outs(%f : tensor<?xf32>) -> tensor<?xf32>""",
    "strided": "%m = call @half(%n) : (index) -> index" + generic(COPY, "%m", "d0 * 2"),
    "upsampled": "%m = arith.muli %n, %c2 : index"
    + generic("%j = arith.divui %i, %c2 : index\n" + READ, "%m", ""),
    "upsampled in floats": "%m = arith.muli %n, %c2 : index"
    + generic(
        "".join(
            f"%{x}w = arith.index_cast %{x} : index to i64\n"
            f"%{x}f = arith.sitofp %{x}w : i64 to f32\n"
            for x in "inm"
        )
        + """%scale = arith.divf %mf, %nf : f32
        %place = arith.divf %if, %scale : f32
        %one = arith.constant 1.0 : f32
        %last = arith.subf %nf, %one : f32
        %inside = arith.minimumf %place, %last : f32
        %k = arith.fptosi %inside : f32 to i64
        %j = arith.index_cast %k : i64 to index\n"""
        + READ,
        "%m",
        "",
    ),
    "edge padding": "%m = arith.addi %n, %c2 : index"
    + generic(
        """%k = affine.min affine_map<(d0)[s0] -> (d0 - 1, s0 - 1)>(%i)[%n]
        %j = arith.maxsi %k, %c0 : index\n"""
        + READ,
        "%m",
        "",
    ),
    "broadcast check": generic(
        "%one = arith.cmpi eq, %n, %c2 : index\n%j = arith.select %one, %c0, %i : index\n" + READ
    ),
    "inserted": """
      %m = arith.addi %n, %c2 : index
      %s = tensor.splat %zero[%m] : tensor<?xf32>
      %y = tensor.insert_slice %x into %s[1] [%n] [1] : tensor<?xf32> into tensor<?xf32>""",
    "through a shape": """
      %s = tensor.from_elements %n : tensor<1xindex>
      %r = tensor.reshape %x(%s) : (tensor<?xf32>, tensor<1xindex>) -> tensor<?xf32>
      %k = tensor.extract %s[%c0] : tensor<1xindex>"""
    + generic(COPY, "%k"),
}
MLIR_UNPROVEN = {
    "crop": "%m = arith.minsi %n, %far : index\n" + CROP,
    "affine crop": "%m = affine.min affine_map<(d0) -> (d0, 1080)>(%n)\n" + CROP,
    "branch": """
      %big = arith.cmpi sgt, %n, %far : index
      %y = scf.if %big -> tensor<?xf32> {
        %r = arith.negf %x : tensor<?xf32>
        scf.yield %r : tensor<?xf32>
      } else {
        scf.yield %x : tensor<?xf32>
      }""",
    "branch in a body": generic(
        "%big = arith.cmpi sgt, %n, %far : index\n%v = arith.select %big, %zero, %a : f32"
    ),
    "size as a value": generic(
        "%k = arith.index_cast %n : index to i32\n%v = arith.sitofp %k : i32 to f32"
    ),
    "wrapping map": generic(COPY, reads="d0 mod 2048"),
    "clamped read": generic(
        "%k = arith.minsi %i, %far : index\n%j = arith.maxsi %k, %c0 : index\n" + READ
    ),
    "read clamped by the size": generic(
        """%k = affine.min affine_map<(d0)[s0] -> (d0, s0 floordiv 2 + 1000)>(%i)[%n]
        %j = arith.maxsi %k, %c0 : index\n"""
        + READ
    ),
    "coarse table": TABLE
    + generic("""%j = arith.divui %i, %far : index
        %g = tensor.extract %t[%j] : tensor<4096xf32>
        %v = arith.mulf %a, %g : f32"""),
    "long table": TABLE
    + generic("%g = tensor.extract %t[%i] : tensor<4096xf32>\n%v = arith.mulf %a, %g : f32"),
    "entry of a table": TABLE
    + "%s = tensor.extract_slice %t[%n] [1] [1] : tensor<4096xf32> to tensor<1xf32>"
    + generic("%g = tensor.extract %s[%c0] : tensor<1xf32>\n%v = arith.mulf %a, %g : f32"),
}


@pytest.mark.parametrize("name", MLIR_PROVEN)
def test_mlir_sizes_that_hold_everywhere(name):
    source, x = function(MLIR_PROVEN[name]), image(300)
    whole = reference.evaluate(api.read(source).specialize([x.shape], {}), [x])
    np.testing.assert_allclose(by_patches(*plan(source, (16,)), [x]), whole, 1e-6)


@pytest.mark.parametrize("name", MLIR_UNPROVEN)
def test_mlir_that_changes_only_at_far_sizes_is_refused(name):
    with pytest.raises(SourceError, match=r"cannot be cut into patches: .* at <text>:\d+"):
        plan(function(MLIR_UNPROVEN[name]), (16,))
