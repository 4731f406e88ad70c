"""A package builds with CMake, and its example runs images of any size."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from iree_spv import Dim, ops
from iree_spv.bundle import c_tables
from iree_spv.bundle.c_package import SOURCES, named
from iree_spv.errors import BundleError
from iree_spv.target import FEATURES, load_target
from tests.support import c_programs, needs
from tests.support.detectors import frames, head
from tests.support.fully_convolutional import Net, denoiser, image, rgba, upscaler
from tests.support.onnx_models import onnx, run_onnxruntime

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = FIXTURES / "c-92fa1a3"  # That release's headers and example. Never write them anew.


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """One folder for all models: CMake then compiles only what differs, which is the tables."""
    folder = tmp_path_factory.mktemp("a folder é")

    def build(source, **options):
        if isinstance(source, Path):
            program = iree_spv.load(source)
        else:
            program = iree_spv.compile(source, **{"target": "swiftshader"} | options)
        program.save(folder / "new", c_package="net")
        (folder / "source").mkdir(exist_ok=True)
        for new in (folder / "new").iterdir():
            old = folder / "source" / new.name
            if not old.exists() or old.read_bytes() != new.read_bytes():
                old.write_bytes(new.read_bytes())
        c_programs.build("cmake", "-S", "source", "-B", "build", folder=folder)
        c_programs.build("cmake", "--build", "build", folder=folder)
        return folder

    return build


def example(folder, inputs, *flags, outputs=1, program="build/net_example"):
    files = [folder / f"{number}.bin" for number in range(len(inputs) + outputs)]
    for array, file in zip(inputs, files, strict=False):
        array.tofile(file)
    command = [folder / program, *files, *flags]
    return c_programs.run(command, c_programs.on_driver("swiftshader")), files[len(inputs) :]


def signals():
    """Two results, and an input that is not cut."""
    n = Net(1)
    y = n.op("Mul", n.conv("x", 2, 2, 9), "gain")
    return n.model(y, n.pool(y), inputs={"x": (1, 2, "t"), "gain": (2, 1)})


@pytest.mark.parametrize(
    ("network", "patch", "sizes"),
    [
        (denoiser, (48, 48), [(48, 48), (52, 100), (128, 76)]),
        (upscaler, (100, 24), [(100, 24), (101, 61), (205, 25)]),
        (rgba, (7, 5), [(20, 13)]),
        (signals, (32,), [(102,)]),
    ],
)
def test_the_example_gives_the_whole_images_values(project, network, patch, sizes):
    # The bindings of two are so small that their images have several sections.
    small = {"max_buffer_range": 512} if network in (rgba, signals) else {}
    folder = project(network(), patch=patch, target=replace(load_target("swiftshader"), **small))
    for size in sizes:
        inputs = {
            rgba: [np.random.default_rng(0).integers(0, 256, (*size, 4), np.uint8)],
            signals: [image(1, 2, *size), image(2, 1)],
        }.get(network, [image(1, 3, *size)])
        expected = run_onnxruntime(network(), inputs)
        flag = "--size", "x".join(map(str, size))
        done, files = example(folder, inputs, *flag, outputs=len(expected))
        assert done.returncode == 0, done.stderr
        for file, array in zip(files, expected, strict=True):
            np.testing.assert_allclose(np.fromfile(file, array.dtype), array.ravel(), 1e-4, 1e-4)
    done, _ = example(folder, inputs, outputs=len(expected))
    assert done.returncode == 1 and "--size" in done.stderr


def test_a_released_bundle_with_patches_becomes_a_package(project):
    fixture = FIXTURES / "bundle-v2"
    with np.load(fixture / "case.npz") as case:
        done, files = example(project(fixture), [case["input"]], "--size", "22x30", outputs=2)
        assert done.returncode == 0, done.stderr
        for file, name in zip(files, ("features", "pooled"), strict=True):
            np.testing.assert_allclose(np.fromfile(file, "f4"), case[name].ravel(), 1e-5, 1e-5)


@pytest.mark.parametrize("target", ["swiftshader", ["nvidia-ampere", "vulkan-baseline"]])
def test_a_program_of_the_release_runs_todays_library(project, target):
    folder, x = project(upscaler(), patch=(24, 24), target=target), image(1, 3, 31, 40)
    # C11 lets every declaration be repeated, but only with the same type.
    header = (RELEASED / "NAME.h").read_text().replace("NAME_H_INCLUDED", "RELEASED_H")
    (folder / "old.c").write_text(named((RELEASED / "NAME_example.c").read_text() + header, "net"))
    parts = ["-Isource", "old.c", "build/libnet.a", "-lvulkan", "-o", "old"]
    c_programs.build("cc", "-std=c11", *c_programs.STRICT, *parts, folder=folder)
    flags = "--size", "31x40", "--weights", folder / "source/weights.bin"
    done, (file,) = example(folder, [x], *flags, program="old")
    assert done.returncode == 0, done.stderr
    (expected,) = run_onnxruntime(upscaler(), [x])
    np.testing.assert_allclose(np.fromfile(file, "f4"), expected.ravel(), 1e-4, 1e-4)


def test_the_shared_types_are_still_the_releases():
    """A program may hold packages of both, and then has only the iree_spv.h that came first."""
    old, new = (
        re.sub(r"/\*.*?\*/", "", (it / "iree_spv.h").read_text(), flags=re.S).split()
        for it in (RELEASED, SOURCES)
    )
    assert new[: len(old)] == old


def test_a_model_without_weights_whose_names_stay_text(project):
    x = image(5)
    folder = project(ops.input((5,), name='NAME*/"\\\n#error ??/ %s') * ops.input(()))
    done, (result,) = example(folder, [x, np.float32(2)])
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.fromfile(result, np.float32), 2 * x)
    assert iree_spv.load(folder / "source").name == "main"
    done, _ = example(folder, [x])
    assert done.returncode == 2 and "INPUT_5xf32.bin INPUT_f32.bin OUTPUT_5xf32.bin" in done.stderr


def test_a_device_that_no_variant_fits_is_told_what_the_nearest_lacks(project):
    small = replace(load_target("lavapipe"), name="near", features=frozenset({"storage16"}))
    y = ops.matmul(ops.input((32, 32), "f16"), image(32, 32).astype("f2"))
    done, _ = example(project(y, target=["nvidia-ampere", small]), [image(32, 32).astype("f2")])
    assert done.returncode == 1 and "for near (the nearest of its variants)" in done.stderr
    assert "lacks: storageBuffer16BitAccess. " in done.stderr


def test_the_library_has_only_named_functions_and_needs_only_libc(project):
    library = project(ops.relu(ops.input((4,)))) / "build/libnet.a"
    listing = subprocess.check_output([needs.program("nm"), "-f", "sysv", library], text=True)
    rows = [[cell.strip() for cell in line.split("|")] for line in listing.splitlines()]
    symbols = [(row[0], row[2], row[-1]) for row in rows if len(row) == 7]
    exported = [name for name, kind, _ in symbols if kind.isupper() and kind != "U"]
    assert "net_record" in exported and all(name.startswith("net_") for name in exported)
    declared = re.findall(r"(\w+)\(", next(library.parents[1].rglob("net.h")).read_text())
    assert all(name in declared or name.startswith("net_internal_") for name in exported)
    assert not [
        name for name, _, section in symbols if re.match(r"\.bss|\.data(?!\.rel\.ro)", section)
    ]
    assert not [
        name for name, kind, _ in symbols if kind == "U" and re.match("vk|exit|abort", name)
    ]


def test_the_library_knows_every_feature():
    header = (SOURCES / "NAME_internal.h").read_text()
    bits = {name.lower(): int(bit) for name, bit in re.findall(r"USES_(\w+) = 1 << (\d+)", header)}
    assert bits == {name: bit for bit, name in enumerate(c_tables.FEATURE_BITS)}
    assert bits.keys() == FEATURES | {"subgroup_size"}
    assert re.findall(r"\brow_(\w+)", header.lower()) == list(c_tables.ROW_OPERATIONS)


@pytest.mark.parametrize("name", ["", "3d", "a-b", "../x", "é", "string", "all", "iree_spv", 3])
def test_a_name_that_would_not_build_is_refused(tmp_path, name):
    program = iree_spv.compile(ops.relu(ops.input((4,))), target="swiftshader")
    with pytest.raises(BundleError, match="name"):
        program.save(tmp_path / "out", c_package=name)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("boxes", "count", "classes"),
    [
        (200, 200, 5),
        (Dim(1, 500), 33, 5),
        pytest.param(8400, 8400, 80, marks=pytest.mark.exhaustive),
    ],
)
def test_the_example_reads_the_counts_of_a_detector(project, boxes, count, classes):
    """The boxes are counted along their first axis, and NonZero's positions along their second."""
    proto, shapes = head("head_torchscript", boxes, classes)
    flags = ["--shape", f"{count}x4", "--shape", f"{count}x{classes}"] * (boxes != count)
    proto.graph.node.append(onnx.helper.make_node("NonZero", [proto.graph.input[1].name], ["at"]))
    proto.graph.output.append(onnx.ValueInfoProto(name="at"))
    folder = project(proto, shapes=shapes)
    for corners, scores, features in frames(proto, count):
        inputs = [corners, scores * (scores > 0.5), features]
        expected = run_onnxruntime(proto, inputs)
        done, files = example(folder, inputs, *flags, outputs=len(expected))
        assert done.returncode == 0, done.stderr
        for file, wanted in zip(files, expected, strict=True):
            got = np.fromfile(file, wanted.dtype).reshape(wanted.shape)
            np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_the_example_takes_a_shape_for_each_input_with_a_range(project):
    n = Net()
    y = n.op(
        "Concat", n.op("Mul", n.conv(n.conv("x", 2, 4), 4, 2), "gain"), n.resize("small"), axis=1
    )
    inputs = {"x": (1, 2, "h", "w"), "gain": (1,), "small": (1, 2, "a", "b")}
    source, side = n.model(n.conv(y, 4, 1), inputs=inputs), Dim(2, 40, step=2, typical=10)
    folder = project(source, shapes=[(1, 2, side, side), None, (1, 2, Dim(1, 20), Dim(1, 20))])
    for h, w in [(10, 10), (2, 40), (38, 2)]:
        inputs = [image(1, 2, h, w), image(1), image(1, 2, h // 2, w // 2)]
        flags = ["--shape", f"1x2x{h}x{w}", "--shape", f"1x2x{h // 2}x{w // 2}"] * (h != 10)
        done, (file,) = example(folder, inputs, *flags)
        assert done.returncode == 0, done.stderr
        expected = run_onnxruntime(source, inputs)[0].ravel()
        np.testing.assert_allclose(np.fromfile(file, "f4"), expected, 1e-4, 1e-4)
    for shapes, status, words in [
        ((), 1, "is --shape the input's?"),
        (
            ("1x2x8x7", "1x2x4x3"),
            1,
            "axis 3 of input 0 (x) is 7, but it takes 2 to 40 in steps of 2; ",
        ),
        (("1x2x8x7", "1x2x4x3"), 1, "the nearest sizes that work are 6 and 8"),
        (("1x2x4294967295x8", "1x2x4x4"), 1, "the nearest size that works is 40"),
        (
            ("1x2x8x8", "1x2x4x5"),
            1,
            "axis 3 of input 2 (small) is 5, but with the other sizes only 4",
        ),
        (("1x3x8x8", "1x2x4x4"), 1, "axis 1 of input 0 (x) is 3"),
        (("1x2x8x8",), 2, "[--shape 1x2x10x10] [--shape 1x2x5x5]"),
        (("1x2x8x8", "1x2x4x4", "1"), 2, "usage"),
    ]:
        done, _ = example(folder, inputs, *(it for shape in shapes for it in ("--shape", shape)))
        assert done.returncode == status and words in done.stderr, done.stderr
