import random
from dataclasses import replace

import pytest

from iree_spv.index import as_index
from iree_spv.ir import named
from iree_spv.ir.classify import ConvolutionLoops, classify_indices, classify_loops
from iree_spv.ir.graph import Access, Empty, Loop
from iree_spv.rewrites import generalize_op, interchange_op
from tests.support import needs
from tests.support.graphs import WINDOWED, f32, named_op

PARTS = ("batch", "output_image", "output_channel", "filter", "input_channel", "depth")


def mlir_text(op, form):
    """The op in a function, written without the project's printer."""
    op = op if form == "named" else replace(op, inputs=op.inputs[:2])
    types = [str(tensor) for tensor in op.tensors]
    values = [f"%a{k}" for k in range(len(types))]
    operands = (
        f"ins({', '.join(values[:-1])} : {', '.join(types[:-1])}) outs({values[-1]} : {types[-1]})"
    )
    if form == "named":
        steps = [
            f"{key} = dense<{list(v)}> : tensor<{len(v)}xi64>" for key, v in op.attributes.items()
        ]
        text = f"{op.name} {{{', '.join(steps)}}} {operands}"
    else:
        loops = ", ".join(loop.name for loop in op.loops)
        maps = [f"affine_map<({loops}) -> ({', '.join(map(str, a.indices))})>" for a in op.operands]
        kinds = ['"reduction"' if loop.is_reduction else '"parallel"' for loop in op.loops]
        scalars = ", ".join(f"%s{k}: {t.dtype}" for k, t in enumerate(op.tensors))
        text = (
            f"linalg.generic {{indexing_maps = [{', '.join(maps)}], "
            f"iterator_types = [{', '.join(kinds)}]}} {operands} "
            f"{{ ^bb0({scalars}): linalg.yield %s0 : {op.result.dtype} }}"
        )
    arguments = ", ".join(map(": ".join, zip(values, types, strict=True)))
    return f"func.func @f({arguments}) {{ %r = {text} -> {types[-1]} return }}"


def by_mlir(op, form):
    ir, linalg = needs.module("iree.compiler.ir"), needs.module("iree.compiler.dialects.linalg")
    with ir.Context():
        module = ir.Module.parse(mlir_text(op, form))
        found = linalg.infer_convolution_dimensions(
            module.body.operations[0].body.blocks[0].operations[0]
        )
        if found is None:
            return None
        numbers = [getattr(found, part.replace("filter", "filter_loop")) for part in PARTS]
        names = [tuple(op.loops[k].name for k in part) for part in numbers]
        return ConvolutionLoops(*names, tuple(found.strides), tuple(found.dilations))


def test_there_are_47_ops_to_compare():
    assert len(WINDOWED) == 47


@pytest.mark.parametrize("name", WINDOWED)
def test_named_generalized_and_interchanged_ops_agree_with_mlir(name):
    op = named_op(name)
    # MLIR declines an op with zero points; the generics that it is shown below leave them out.
    assert by_mlir(op, "named") == (None if name.endswith("_q") else classify_loops(op))
    generic = generalize_op(op)[0].op
    assert classify_loops(generic) == by_mlir(generic, "generic") == classify_loops(op)
    rng = random.Random(name)
    for _ in range(3):
        moved = interchange_op(op, rng.sample(range(len(op.loops)), len(op.loops)))[0].op
        assert classify_loops(moved) == by_mlir(moved, "generic")


def test_the_filter_may_come_first_and_a_pooling_needs_no_window_operand():
    op, pooling = named_op("linalg.conv_2d_nchw_fchw"), named_op("linalg.pooling_nwc_max")
    swapped = classify_loops(replace(op, inputs=op.inputs[::-1]))
    assert swapped == replace(classify_loops(op), image_operand=1)
    assert str(classify_loops(replace(pooling, inputs=pooling.inputs[:1]))) == (
        "batch=[n, c] output_image=[ow] output_channel=[] filter=[kw] input_channel=[] depth=[] "
        "strides=[2] dilations=[3]"
    )


def test_a_matrix_product_has_parts_but_is_no_convolution():
    tensors = [Empty(shape, f32) for shape in [(2, 3, 4), (2, 4, 5), (2, 3, 5)]]
    op = named.ROWS["linalg.batch_matmul"].build(tensors[:2], tensors[2])
    found = classify_indices(op.loops, *(access.indices for access in op.operands))
    assert found == ConvolutionLoops(("m",), (), ("n",), (), ("k",), ("b",), (), ())
    assert "parallel loop plus a reduction loop" in classify_loops(op)


def test_fused_indices():
    loops = [
        Loop("n", 1),
        Loop("w", 8),
        Loop("g", 2),
        Loop("f", 3),
        Loop("k", 3, True),
        Loop("c", 4, True),
    ]
    _, w, g, f, k, c = (loop.index for loop in loops)
    found = classify_indices(
        loops, [as_index(0), g * 4 + c, w * 2 + k - 1], [g * 3 + f, c, k], [g, f, w]
    )
    assert found == ConvolutionLoops((), ("w",), ("f",), ("k",), ("c",), ("g",), (2,), (1,))


@pytest.mark.parametrize(
    ("operand", "change", "reason"),
    [
        (2, lambda n, w, f, k, c: (n, w + k, f), "the reduction loop kw indexes the output"),
        (2, lambda n, w, f, k, c: (n, w), "the parallel loop oc does not index the output"),
        (1, lambda n, w, f, k, c: (k, f), "ic does not index both"),
        (1, lambda n, w, f, k, c: (k, c), "oc indexes neither"),
        (0, lambda n, w, f, k, c: (n, w + k, c // 2), "no loop and no window"),
        (1, lambda n, w, f, k, c: (k, c, f, f), "two axes of the filter"),
    ],
)
def test_reasons(operand, change, reason):
    op = named_op("linalg.conv_1d_nwc_wcf")
    accesses = list(op.operands)
    accesses[operand] = Access(op.tensors[operand], change(*(loop.index for loop in op.loops)))
    assert reason in classify_loops(replace(op, inputs=tuple(accesses[:2]), outputs=(accesses[2],)))
