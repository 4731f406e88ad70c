"""frames.c renders into a VkImage, and runs a package from it into another."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import iree_spv
from iree_spv import Dim, Image
from tests.support import c_programs, needs
from tests.support.images import assert_nearest_bytes, expected, upscaler
from tests.support.onnx_models import onnx
from tests.support.onnx_text import parsed
from tools import drivers

FORMATS = {"rgba": 37, "rgba-srgb": 43, "bgra": 44, "bgra-srgb": 50, "rgba-packed": 51, "half": 97}
FRAMES = [
    ("rgba", "rgba-srgb", 9, 14),
    ("bgra-srgb", "half", 21, 13),
    ("half", "bgra", 9, 14),
    ("rgba-packed", "bgra-srgb", 21, 13),
]
AREA = np.s_[1:-3, 2:-2]  # Inside the margin.
RANGE = {"shapes": [(1, 3, Dim(8, 64), Dim(8, 64)), (1,)]}


@pytest.fixture(scope="module")
def make_program(tmp_path_factory):
    """Only the tables depend on the model, so the rest is compiled once."""
    objects = tmp_path_factory.mktemp("objects")

    def make(folder, model, image, sanitize=False, **options):
        proto = onnx.ModelProto.FromString(model.SerializeToString())
        proto.graph.input.append(onnx.helper.make_tensor_value_info("gain", 1, [1]))
        proto.graph.node.append(onnx.helper.make_node("Mul", ["y", "gain"], ["z"]))
        proto.graph.output[0].name = "z"
        program = iree_spv.compile(proto, images={"x": image, "z": image}, **options)
        program.save(folder, c_package="model")
        flags, tables = ["-std=c99", *c_programs.STRICT, f"-I{folder}"], folder / "model_tables.c"
        if not any(objects.iterdir()):
            library = {*folder.glob("*.c")} - {tables, folder / "model_example.c"}
            source = Path(__file__).with_name("frames.c")
            c_programs.build("cc", *flags, "-c", *library, source, folder=objects)
        flags += ["-fsanitize=leak"] * sanitize
        parts = [tables, *objects.iterdir(), "-lvulkan"]
        c_programs.build("cc", *flags, *parts, "-o", folder / "frames")
        return folder / "frames"

    return make


def arguments(folder, frames, mode=""):
    return [folder, mode, *(str(FORMATS.get(it, it)) for frame in frames for it in frame)]


def texels(data, kind, height, width):
    """In RGBA order, with white at 255; and the bytes that follow them."""
    dtype, shape = np.float16 if kind == "half" else np.uint8, (height + 4, width + 4, 4)
    own = np.frombuffer(data, dtype, np.prod(shape)).reshape(shape)
    ordered = own[..., [2, 1, 0, 3]] if kind.startswith("bgra") else own
    return ordered * np.float32(255) if kind == "half" else ordered, data[own.nbytes :]


def assert_right(folder, frames, model, image, growth=2, slack=0.01):
    for number, (source, sink, *size) in enumerate(frames):
        given, rest = texels((folder / f"{number}.bin").read_bytes(), source, *size)
        got, _ = texels(rest, sink, *(growth * n for n in size))
        assert given[AREA].std() > 50
        pixels = given[AREA] if image.half else np.rint(given[AREA].clip(0, 255))
        wanted = expected(model, pixels, image)
        if sink == "half" and image.half:
            assert wanted.min() < -10 and wanted.max() > 265
            np.testing.assert_allclose(got[AREA], wanted, 0, 0.5 + slack)
        else:
            assert np.abs(got - np.rint(got)).max() < 0.07
            assert_nearest_bytes(np.uint8(np.rint(got[AREA])), wanted, slack)
        assert np.count_nonzero(got) == np.count_nonzero(got[AREA]), "the margin was written"


@pytest.mark.parametrize("driver", ["swiftshader", "lavapipe"])
def test_every_format_at_two_sizes(make_program, tmp_path, driver):
    targets = ["vulkan-baseline", "swiftshader"]
    program = make_program(tmp_path, upscaler(), Image(), target=targets, **RANGE)
    done = c_programs.run([program, *arguments(tmp_path, FRAMES)], c_programs.on_driver(driver))
    assert done.returncode == 0, done.stderr
    assert_right(tmp_path, FRAMES, upscaler(), Image())
    command = [program, *arguments(tmp_path, FRAMES[:1], "unordered")]
    done = subprocess.run(command, env=c_programs.on_driver(driver), capture_output=True, text=True)
    assert "HAZARD" in done.stdout + done.stderr, "the layer does not check synchronisation"


def test_half_floats_in_patches(make_program, tmp_path, swiftshader):
    image, frames = Image("bgr", half=True), [*FRAMES[1:], ("half", "half", 30, 17)]
    shapes = {"gain": (1,)}
    program = make_program(
        tmp_path, upscaler(), image, device=swiftshader, patch=(16, 16), shapes=shapes
    )
    done = c_programs.run(
        [program, *arguments(tmp_path, frames)], c_programs.on_driver("swiftshader")
    )
    assert done.returncode == 0, done.stderr
    assert_right(tmp_path, frames, upscaler(), image, slack=0.3)


def test_a_frame_of_several_sections(make_program, tmp_path, lavapipe):
    model, image = parsed("y = Neg (x)", {"x": (1, 4, "h", "w")}), Image("rgba", 2 / 255, -1)
    frames, shapes = [("bgra", "half", 2100, 2047)], [(1, 4, Dim(8, 2100), Dim(8, 2100)), (1,)]
    program = make_program(tmp_path, model, image, device=lavapipe, shapes=shapes)
    done = c_programs.run([program, *arguments(tmp_path, frames)], c_programs.on_driver("lavapipe"))
    assert done.returncode == 0, done.stderr
    given, rest = texels((tmp_path / "0.bin").read_bytes(), "bgra", 2100, 2047)
    got, _ = texels(rest, "half", 2100, 2047)
    assert given[AREA][-1].std() > 50 and np.array_equal(np.rint(got[AREA]), 255 - given[AREA])


def test_refusals_leave_nothing_behind(make_program, tmp_path, swiftshader):
    program = make_program(tmp_path, upscaler(), Image(), True, device=swiftshader, **RANGE)
    command = [program, *arguments(tmp_path, FRAMES[1:2], "faults")]
    # Debian's validation layer leaks memory itself, so each of the two checks gets its own run.
    for settings in ({"LSAN_OPTIONS": "detect_leaks=0"}, {"VK_INSTANCE_LAYERS": ""}):
        done = c_programs.run(command, c_programs.on_driver("swiftshader") | settings)
        assert done.returncode == 0, done.stderr
        assert_right(tmp_path, FRAMES[1:2], upscaler(), Image())
    messages = [
        *("tensor 1 (gain) is no image", "an image of VkFormat 9", "(gain) needs a buffer"),
        *("give its VkImage to model_record_images", "(gain) is bound to a buffer"),
        *("13 pixels wide and 21 high, but its image's area is 26 by 42", "TRANSFER_SRC_OPTIMAL"),
    ]
    assert [words for words in messages if words not in done.stdout] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", drivers.ONE_PER_DRIVER)
def test_it_records_on_gpu_drivers(make_program, tmp_path, name):
    needs.require(drivers.GPU_DRIVERS.exists(), "Mesa's GPU drivers")
    chip = drivers.CHIPS[name]
    options = {"target": chip.target, "precision": "f16", **RANGE}
    program = make_program(tmp_path, upscaler(), Image(), **options)
    command, environment = chip.program(str(program), validate=True)
    done = c_programs.run([*command, *arguments(tmp_path, FRAMES)], environment)
    assert done.returncode == 0, done.stderr
