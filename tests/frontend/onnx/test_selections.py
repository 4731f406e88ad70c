"""Results whose size depends on the data, and the ops that follow them."""

import re

import numpy as np
import pytest
from click.testing import CliRunner

import iree_spv
from iree_spv import Dim, compiler, frontend, reference
from iree_spv.cli import opt, run
from iree_spv.counts import trimmed
from iree_spv.errors import LimitError
from iree_spv.target import load_target
from tests.support import cases
from tests.support.detectors import HEADS, candidates, frames, head
from tests.support.onnx_models import (
    assert_matches_onnxruntime,
    one_node,
    onnx,
    run_onnxruntime,
    run_reference,
    specialize,
)
from tests.support.onnx_text import parsed
from tests.support.ranges import assert_agrees, fitted
from tools.fuzz.interpret import interpret_plan


def check(program, proto, arrays):
    results = program(*arrays)
    results = results if isinstance(results, tuple) else [results]
    for got, wanted in zip(results, run_onnxruntime(proto, arrays), strict=True):
        assert got.shape == wanted.shape
        cases.assert_close(got, wanted)


@pytest.mark.parametrize("name", sorted(path.stem for path in HEADS.glob("*.onnx")))
def test_exported_heads_through_the_reference(name):
    proto = onnx.load(HEADS / f"{name}.onnx")
    for arrays in frames(proto):
        assert_matches_onnxruntime(proto, arrays)


@pytest.mark.parametrize("name", sorted(path.stem for path in HEADS.glob("*.onnx")))
def test_exported_heads_for_any_number_of_boxes(name):
    proto, shapes = head(name, Dim(1, 2000))
    graph = fitted(frontend.read(proto), *shapes)
    for arrays in (*frames(proto, 1), next(frames(proto, 1500))):
        at_size = graph.at_shapes([it.shape for it in arrays])
        check(lambda *given, own=at_size: tuple(reference.evaluate(own, given)), proto, arrays)


@pytest.mark.parametrize("name", ["head_dynamo", "padded_torchscript"])
def test_one_program_takes_any_number_of_boxes(name, lavapipe):
    proto, shapes = head(name, Dim(1, 2000, typical=200))
    program = iree_spv.compile(proto, device=lavapipe, shapes=shapes)
    program(*next(frames(proto, 2)))
    for arrays in (it for count in (1, 2000, 65) for it in frames(proto, count)):
        program._latest.executable.poison()
        check(program, proto, arrays)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(path.stem for path in HEADS.glob("*.onnx")))
@pytest.mark.parametrize("driver", ["swiftshader", "lavapipe"])
def test_exported_heads_with_8400_candidates_in_80_classes(name, driver, open_driver, tmp_path):
    (proto, shapes), device = head(name, 8400, 80), open_driver(driver)
    iree_spv.compile(proto, device=device, shapes=shapes).save(tmp_path)
    program = iree_spv.load(tmp_path, device)
    for arrays in frames(proto, 8400):
        check(program, proto, arrays)


@pytest.mark.parametrize("name", ["batched_torchscript", "head_dynamo"])
def test_exported_heads_run_whole_from_a_bundle(name, swiftshader, tmp_path):
    proto, device = onnx.load(HEADS / f"{name}.onnx"), swiftshader
    iree_spv.compile(proto, device=device).save(tmp_path)
    program = iree_spv.load(tmp_path, device)
    for arrays in frames(proto):
        check(program, proto, arrays)
        kept = program(*arrays, on_device=True)[0]
        assert isinstance(kept, iree_spv.DeviceArray)
        np.testing.assert_array_equal(kept.numpy(), program(*arrays)[0])


def suppression(boxes, scores, most=2**63 - 1, overlap=0.5, least=None, **attributes):
    numbers = [np.int64(most), np.float32(overlap), least and np.float32(least)]
    return one_node("NonMaxSuppression", [boxes, scores], numbers, **attributes)


@pytest.mark.parametrize("centred", [0, 1])
def test_ties_and_odd_boxes_in_onnxruntimes_order(centred, device):
    """Whole coordinates make overlaps of just the threshold; some boxes are empty or flipped."""
    random = np.random.default_rng(0)
    boxes = random.integers(-1, 6, (2, 300, 4)).astype(np.float32)
    scores = random.integers(-3, 6, (2, 3, 300)).astype(np.float32)
    made = suppression(boxes, scores, overlap=1 / 3, least=-2, center_point_box=centred)
    assert_matches_onnxruntime(*made, device, precision="f16")


def test_8400_candidates_in_80_classes_take_no_more_dispatches_than_100(lavapipe):
    small, large = (suppression(*candidates(n, 80, side=600), 100, least=0.25) for n in (100, 8400))
    few, many = (iree_spv.compile(proto, device=lavapipe) for proto, _ in (small, large))
    assert len(many.dispatches) <= len(few.dispatches)
    check(many, *large)


@pytest.mark.parametrize(("count", "target"), [(1, "vulkan-baseline"), (150, "nvidia-ampere")])
def test_the_kernel_has_no_race_and_stays_in_range(count, target):
    proto, arrays = suppression(*candidates(count, 2), least=0.2)
    graph = specialize(proto, arrays)
    made = interpret_plan(compiler.plan(graph, load_target(target)), arrays)
    np.testing.assert_array_equal(trimmed(made, graph.counts), run_onnxruntime(proto, arrays))


def test_the_kernel_for_a_range_has_no_race_and_stays_in_range():
    inputs = {"boxes": ("b", "n", 4), "scores": ("b", 2, "n")}
    proto = parsed("y = NonMaxSuppression (boxes, scores, most)", inputs, {"most": np.int64(9)})
    batch, count = Dim(1, 2), Dim(1, 500)
    graph = fitted(frontend.read(proto), (batch, count, 4), (batch, 2, count))
    plan = compiler.plan(graph, load_target("nvidia-ampere"))
    for arrays in (candidates(1, 2), candidates(70, 2, batch=2, side=100)):
        (got,) = trimmed(interpret_plan(plan, arrays), graph.counts)
        np.testing.assert_array_equal(got, *run_onnxruntime(proto, arrays))


def test_the_kernels_loops_end_when_the_data_does():
    program = iree_spv.compile(suppression(*candidates(500, 1))[0], target="swiftshader")
    (kernel,) = (it for it in program.dispatches if it.name.startswith("selection"))
    assert len(re.findall(r"OpSLessThan .*_(limit|end)$", kernel.assembly, re.MULTILINE)) == 2


def test_more_picks_than_a_driver_has_loop_trips_for_are_refused():
    with pytest.raises(LimitError, match="lower max_output_boxes_per_class"):
        iree_spv.compile(suppression(*candidates(20_000, 1))[0], target="lavapipe")


def test_the_commands(tmp_path, swiftshader):
    path = str(HEADS / "head_dynamo.onnx")
    flags = ["--check", "--device", swiftshader.name]
    assert "[SUCCESS]" in CliRunner().invoke(run.main, [path, *flags]).output
    assert "MLIR has no op" in CliRunner().invoke(opt.main, [path]).output


def after_compress(text):
    """`a` and `b` are the rows of x whose first number is positive, or negative."""
    proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 19]>
    g (float[6, 4] x) => (float[] y) <
      int64 zero = {{0}}, float none = {{0}}, int64[1] first = {{0}}, int64[1] one = {{1}},
      int64[1] two = {{2}}, int64[1] last = {{-1}}, int64[1] tail = {{-2}}, int64[1] far = {{99}},
      int64[2] halves = {{2, -1}}, int64[2] pairs = {{-1, 2}}, int64[4] pads = {{1, 0, 2, 1}},
      int64[1, 2] corner = {{-1, -1}}, int64[2] twice = {{2, 1}}, int64[2] full = {{6, 4}}
    > {{
      key = Gather <axis = 1> (x, zero)  above = Greater (key, none)  below = Less (key, none)
      a = Compress <axis = 0> (x, above)  b = Compress <axis = 0> (x, below)
      {text}
    }}""")
    proto.graph.output[0].ClearField("type")
    return proto


def rows(positive):
    x = np.random.default_rng(0).random((6, 4), np.float32) + 1
    x[np.random.default_rng(1).permutation(6)[positive:], 0] *= -1
    return x


@pytest.mark.parametrize(
    "text",
    [
        "y = Concat <axis = 0> (a, x, b, a)",
        "y = Slice (a, one, last, first)",
        "y = Slice (a, tail, far, first)",
        "y = Slice (a, one, far, first, two)",
        "n = Shape <end = 1> (b)  y = Slice (x, first, n, first)",
        "n = Shape <end = 1> (b)  y = Slice (a, n, far, first)",
        "y = Gather (a, last)",
        "y = GatherND (a, corner)",
        "y = Reshape (a, pairs)",
        "f = Reshape (a, last)  y = Reshape (f, pairs)",
        "y = Pad (a, pads)",
        "y = Softmax <axis = 0> (a)",
        "y = ReduceMean (a, first)",
        "y = ArgMin (a)",
        "t = Transpose (a)  y = MatMul (t, a)",
        "y, k = TopK <axis = 0, largest = 0> (a, one)",
        "y, k = TopK (a, two)",
        "c = Compress <axis = 0> (x, above)  y = Add (a, c)",
        "n = Size (a)  y = Cast <to = 1> (n)",
        "m = Greater (a, none)  y = NonZero (m)",
        "y = Compress (a, below)",
        "s = Slice (a, first, one, first)  y = Expand (s, full)",
        "n = Shape <end = 1> (a)  s = Concat <axis = 0> (n, two)  y = Resize (a, , , s)",
    ],
)
def test_what_follows(text):
    proto = after_compress(text)
    for positive in (1, 4, 5):
        assert_matches_onnxruntime(proto, [rows(positive)])
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    graph = fitted(frontend.read(proto), (Dim(1, 40), 4))
    for x in (rows(6)[:1], rows(4), np.tile(rows(2), (6, 1))):
        (got,) = reference.evaluate(graph.at_shapes([x.shape]), [x])
        assert reference.compare(got, *run_onnxruntime(proto, [x])) is None


def test_masks_of_any_size_for_the_boxes_that_are_kept():
    """As in a segmentation head, the count and the image's sizes make one shape."""
    proto = parsed(
        """m = Greater (key, none)  kept = Compress <axis = 0> (weights, m)
        flat = Flatten (x)  sums = MatMul (kept, flat)
        n = Shape <end = 1> (kept)  sides = Shape <start = 1> (x)  s = Concat <axis = 0> (n, sides)
        masks = Reshape (sums, s)  again = Shape (masks)  y = Expand (masks, again)""",
        {"key": ("n",), "weights": ("n", 3), "x": (3, "h", "w")},
        {"none": 0.0},
    )
    side = Dim(1, 9)
    graph = fitted(frontend.read(proto), (side,), (side, 3), (3, side, side))
    assert_agrees(graph, lambda arrays: run_onnxruntime(proto, arrays))


def test_results_stay_on_the_device_at_their_true_sizes(swiftshader):
    proto = after_compress("y = Identity (a)  t = Transpose (a)")
    proto.graph.output.append(onnx.ValueInfoProto(name="t"))
    program = iree_spv.compile(proto, device=swiftshader)
    kept = [program(rows(n), on_device=True) for n in range(7)]
    for n, (y, t) in enumerate(kept):
        np.testing.assert_array_equal(y.numpy(), rows(n)[rows(n)[:, 0] > 0], strict=True)
        np.testing.assert_array_equal(t.numpy(), y.numpy().T, strict=True)
        assert y.buffer.size == rows(n).nbytes  # It is the buffer that the program wrote.
    y = kept[2][0]
    negate = iree_spv.compile(one_node("Neg", [y])[0], device=swiftshader)
    np.testing.assert_array_equal(negate(y), -y.numpy())


def test_a_count_of_one_broadcasts():
    assert_matches_onnxruntime(after_compress("y = Sub (a, b)"), [rows(1)])
    assert_matches_onnxruntime(after_compress("y = Sub (a, b)"), [rows(3)])
    for other in "xb":  # As when the best box is compared with all.
        best = after_compress(f"s = Slice (a, first, one, first)  y = Max (s, {other})")
        assert_matches_onnxruntime(best, [rows(2)])
    for positive in (1, 6):
        assert_matches_onnxruntime(after_compress("y = Sub (a, x)"), [rows(positive)])


@pytest.mark.parametrize(
    "text",
    [
        "y = Reshape (a, halves)",
        "y = Tile (a, twice)",
        "y = CumSum (a, zero)",
        "y = Squeeze (a)",
        "t = Transpose (a)  u = Unsqueeze (t, first)  "
        "y = MaxPool <kernel_shape = [2], strides = [2], ceil_mode = 1> (u)",
        "y = EyeLike (a)",
        "y = Resize (a, , , full)",
        "t = Transpose (a)  u = Unsqueeze (t, first)  p, y = MaxPool <kernel_shape = [1]> (u)",
        "y = Slice (a, far, first, first, last)",
        'y = Pad <mode = "edge"> (a, pads)',
        "y = MeanVarianceNormalization <axes = [0]> (a)",
        "t = Transpose (b)  y = MatMul (a, t)",
        "s = SplitToSequence (a)  y = SequenceAt (s, zero)",
        "y, z = Split <num_outputs = 2> (a)",
    ],
)
def test_what_cannot_follow_is_refused(text):
    with pytest.raises(iree_spv.Error, match="depend"):
        run_reference(after_compress(text), [rows(3)])
