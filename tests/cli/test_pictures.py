"""spv-run on pictures, as people save them."""

import shlex
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageOps

import iree_spv
from iree_spv.cli import compile as spv_compile
from iree_spv.cli import run as spv_run
from iree_spv.cli import values
from iree_spv.dtypes import DType
from iree_spv.errors import InputError
from iree_spv.ir.model import Parameter
from tests.support import needs
from tests.support.images import assert_nearest_bytes, expected, random_pixels, upscaler
from tests.support.onnx_models import onnx

PIXELS = random_pixels(6, 10)
OPAQUE = PIXELS | np.uint8([0, 0, 0, 255])
GREY = OPAQUE[..., [0, 0, 0, 3]]
IMAGE = Parameter("x", DType.i8, (None, None, 4), unsigned=True, is_image=True)
RUN = "up.onnx --image input=rgb --image output=rgb --input=@photo.jpg"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VK_DRIVER_FILES", needs.driver("swiftshader"))
    onnx.save(upscaler(), "up.onnx")
    Image.fromarray(PIXELS[..., :3]).save("photo.jpg")


def invoke(line, status=0, command=spv_run):
    result = CliRunner().invoke(command.main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read(name, parameter=IMAGE):
    return values.parse(f"@{name}", parameter)


def png(width, height, depth, kind, data, *others):
    """Pillow writes no colours of 16 bits."""
    header = struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0)
    chunks = (b"IHDR" + header, *others, b"IDAT" + zlib.compress(data), b"IEND")
    framed = (struct.pack(">I", len(it) - 4) + it + zlib.crc32(it).to_bytes(4) for it in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_from_a_photo_to_a_picture():
    assert "[SUCCESS]" in invoke(f"{RUN} --output=@large.png --check")
    wanted = expected(upscaler(), np.asarray(Image.open("photo.jpg")), iree_spv.Image())
    assert_nearest_bytes(np.asarray(Image.open("large.png")), wanted)
    flags = "--image x=rgb --image y=rgb --shape 1x3x4..32x4..32 --target swiftshader -o bundle"
    invoke(f"up.onnx {flags}", command=spv_compile)
    invoke("bundle --input=@photo.jpg --output=@LARGE.JPG --expected_output=@large.png")
    with Image.open("LARGE.JPG") as written:
        assert (
            written.format == "JPEG" and np.abs(written - wanted[..., :3].clip(0, 255)).mean() < 5
        )
    for off, status in ((1, 0), (2, 1)):
        Image.fromarray(np.asarray(Image.open("large.png")) ^ np.uint8(off)).save("other.png")
        invoke(f"{RUN} --expected_output=@other.png", status)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (f"{RUN} --output=@./photo.jpg", 2, "photo.jpg is an input"),
        (f"{RUN} --output=@out.webp", 1, "written as .png or .jpg"),
        ("up.onnx --input=@photo.jpg", 1, "--image input=rgb"),
        ("up.onnx --image x=rgb --input=@photo.jpg --output=@out.png", 1, "--image output=rgb"),
        ("up.onnx --image rgb", 2, "expected NAME=ORDER"),
        ("up.onnx --image x=rgb:1/0", 2, "'1/0' is no number"),
        ("up.onnx --image x=rgb:1,2", 2, "a list of 3"),
        ("up.onnx --image x=rgb --image x=bgr", 2, "given twice"),
        (". --image x=rgb", 2, "--image needs a source"),
        (f"{RUN} --shape 1x3x4x4", 1, "10 pixels wide and 6 high"),
    ],
)
def test_refusals_touch_no_file(line, status, message):
    before = {it: it.read_bytes() for it in Path().iterdir()}
    assert message in invoke(line, status)
    assert {it: it.read_bytes() for it in Path().iterdir()} == before


def test_the_flags_syntax():
    wanted = iree_spv.Image("bgr", 1 / 127.5, [-1, 0, 1e-2], layout="nhwc", half=True)
    assert values.parse_image("BGR-nhwc-half:1/127.5:-1,0,1e-2") == wanted


@pytest.mark.parametrize(
    ("picture", "options", "wanted"),
    [
        (Image.fromarray(PIXELS), {}, PIXELS),
        (Image.fromarray(PIXELS[..., :3]), {}, OPAQUE),
        (Image.fromarray(PIXELS[..., :3]).quantize(), {}, OPAQUE),
        (Image.fromarray(PIXELS[..., 0]), {}, GREY),
        (Image.fromarray(PIXELS[..., ::3]), {}, PIXELS[..., [0, 0, 0, 3]]),
        (Image.fromarray(PIXELS[..., 0] > 99), {}, (GREY > 99) * 255),
        (Image.fromarray(PIXELS[..., 0] * np.uint16(257)), {}, GREY),
        (
            Image.fromarray(np.uint16([[200, 300]])),
            {"transparency": 300},
            [[[1, 1, 1, 255], [1, 1, 1, 0]]],
        ),
        (
            Image.fromarray(np.uint8([[2, 3]])).convert("P"),
            {"transparency": 3},
            [[[2, 2, 2, 255], [3, 3, 3, 0]]],
        ),
        (Image.fromarray(PIXELS[..., :3]), {"format": "BMP"}, OPAQUE),
        (Image.fromarray(PIXELS[..., :3]), {"format": "WEBP", "lossless": True}, OPAQUE),
    ],
)
def test_every_mode_under_a_wrong_name(picture, options, wanted):
    picture.save("picture.jpg", **{"format": "PNG"} | options)
    np.testing.assert_array_equal(read("picture.jpg"), wanted)


def test_sixteen_bits_are_scaled():
    rows = (PIXELS * np.uint16(257)).astype(">u2")
    Path("deep.png").write_bytes(png(10, 6, 16, 6, b"".join(b"\0" + it.tobytes() for it in rows)))
    np.testing.assert_array_equal(read("deep.png"), PIXELS)
    Image.fromarray(np.uint16([[100, 65535]])).save("deep.png")
    halves = read("deep.png", Parameter("x", DType.f16, (1, 2, 4), is_image=True))
    np.testing.assert_array_equal(halves[0, :, 0], np.float16([100 / 65535, 1]))


@pytest.mark.parametrize(
    ("depth", "kind", "row", "key"),
    [
        (1, 0, b"\x80", b"\0\1"),
        (2, 0, b"\x90", b"\0\2"),
        (4, 0, b"\xf1", b"\0\x0f"),
        (8, 2, b"abcabd", b"\0a\0b\0c"),
        (16, 2, b"ababab" + b"bababa", b"ababab"),
    ],
)
def test_a_transparent_colour_at_every_depth(depth, kind, row, key):
    Path("keyed.png").write_bytes(png(2, 1, depth, kind, b"\0" + row, b"tRNS" + key))
    assert read("keyed.png")[0, :, 3].tolist() == [0, 255]


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png"])
def test_exif_rotation(name):
    stored, exif = Image.fromarray(np.rot90(PIXELS[..., :3])), Image.Exif()
    stored.save(name)
    as_stored = read(name)
    exif[0x0112] = 6
    stored.save(name, exif=exif)
    np.testing.assert_array_equal(read(name), np.rot90(as_stored, -1))


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_beside_a_tag_of_the_wrong_type(orientation):
    tags = (
        struct.pack(">HHIH2x", 0x0112, 3, 1, orientation),
        struct.pack(">HHI4s", 0x011A, 2, 3, b"72"),
    )
    for count in (1, 2):
        exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, count) + b"".join(tags[:count]) + bytes(4)
        Image.fromarray(PIXELS).save(f"{count}.png", exif=exif)
    np.testing.assert_array_equal(read("2.png"), ImageOps.exif_transpose(Image.open("1.png")))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["cut.jpg", "cut.png"])
def test_exif_that_is_cut_off_gives_the_upright_picture_or_an_error(name):
    stored, exif = Image.fromarray(PIXELS[..., :3]), Image.Exif()
    stored.save(name)
    as_stored = read(name)
    exif.update({0x010F: "A maker's name", 0x0112: 8})
    whole = exif.tobytes()
    table_end = len(b"Exif\0\0") + 8 + 2 + 12 + 10  # With the orientation's value.
    for length in range(len(b"Exif\0\0") + 1, len(whole) + 1):
        stored.save(name, exif=whole[:length])
        if length < table_end:
            with pytest.raises(InputError, match="does not tell which way is up"):
                read(name)
        else:
            np.testing.assert_array_equal(read(name), np.rot90(as_stored))
    del exif[0x0112]
    stored.save(name, exif=exif.tobytes()[:-5])
    np.testing.assert_array_equal(read(name), as_stored)


def test_cmyk_follows_its_profile():
    """The profile is that of a press whose inks leave the paper white."""
    orange = Image.new("RGB", (8, 8), (250, 120, 10)).convert("CMYK")
    orange.save("print.jpg")
    np.testing.assert_allclose(read("print.jpg")[0, 0], [250, 120, 10, 255], atol=2)
    ramp, unit = bytes(range(256)), np.eye(3) * 65536
    table = b"mft1" + bytes([0] * 4 + [4, 3, 2, 0]) + unit.astype(">i4").tobytes()
    table += ramp * 4 + bytes([255, 128, 128]) * 16 + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    orange.save("print.jpg", icc_profile=profile)
    np.testing.assert_allclose(read("print.jpg")[0, 0], [255] * 4, atol=2)


def test_damaged_files_are_refused_with_the_cause():
    big = Image.fromarray(random_pixels(64, 64)[..., :3])
    big.save("whole.png")
    big.save("whole.jpg")
    big.save("moving.png", save_all=True, append_images=[big.rotate(90)])
    data, photo = Path("whole.png").read_bytes(), Path("whole.jpg").read_bytes()
    for contents, message in [
        (data[:4000], "cut off or damaged"),
        (photo[:-500], "cut off or damaged"),
        (data[:4000] + bytes([data[4000] ^ 1]) + data[4001:], "cut off or damaged"),
        (b"", "no PNG, JPEG"),
        (b"<html>", "no PNG, JPEG"),
        (png(10**5, 10**5, 8, 0, bytes(10**6)), "100000 pixels wide.* at most 268,435,456 pixels"),
        (Path("moving.png").read_bytes(), "an animation"),
    ]:
        Path("bad.png").write_bytes(contents)
        with pytest.raises(InputError, match=f"cannot read '@bad.png': .*{message}"):
            read("bad.png")


def test_what_is_written():
    Path("out.png").write_bytes(values.to_bytes(PIXELS, Path("out.png"), True))
    np.testing.assert_array_equal(read("out.png"), PIXELS)
    halves = np.float16([[[np.nan, 2, 0.2, -1]]])
    Path("out.png").write_bytes(values.to_bytes(halves, Path("out.png"), True))
    assert read("out.png").tolist() == [[[0, 255, 51, 0]]]
    with pytest.raises(InputError, match="JPEG has no alpha"):
        values.to_bytes(PIXELS, Path("out.jpg"), True)
