import contextlib
import io
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from iree_spv.cli import values
from iree_spv.dtypes import DType
from iree_spv.errors import InputError
from iree_spv.ir.model import Parameter

SQUARE = np.float32([[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2x2xf32=1 2 3 4", SQUARE),
        ("2x2xf32=[[1, 2], [3, 4]]", SQUARE),
        (" 2x2xf32 = [1 2][3 4]\n", SQUARE),
        ("2x2xf32=1", np.ones((2, 2), np.float32)),
        ("2xf16", np.zeros(2, np.float16)),
        ("0x3xi32", np.zeros((0, 3), np.int32)),
        ("f32=-INF", np.float32(-np.inf)),
        ("3xi8=-128 255 0x10", np.int8([-128, -1, 16])),
        ("2xui8=010 255", np.uint8([10, 255])),
        ("2xi1=true 0", np.array([True, False])),
        ("index=9007199254740993", np.int64(2**53 + 1)),
        ("bf16=1.5", np.array(1.5, DType.bf16.numpy)),
    ],
)
def test_forms(text, expected):
    np.testing.assert_array_equal(values.parse(text), expected, strict=True)


def test_a_bare_number_takes_the_declared_type():
    assert repr(values.parse("5", Parameter("n", DType.i16, ()))) == repr(np.array(5, np.int16))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2x2xf32=1 2 3", "4 elements, but 3"),
        ("2x2xf33=1", "with a type among"),
        ("?xf32=1", "expected 2x2xf32"),
        ("i32=1.5", "'1.5' is no i32"),
        ("f64=1e999", "is no f64"),
        ("si8=128", "out of range"),
        ("ui8=-1", "out of range"),
        ("i1=2", "out of range"),
        ("f16=1e6", "out of range"),
        ("99999x99999xf32", "at most"),
        ("0x999999999999x999999999999xf32", "at most"),
        ("1x" * 17 + "f32", "at most"),
        ("@missing.npy", "No such file"),
        ("@.", "Is a directory"),
    ],
)
def test_refusals(text, words):
    with pytest.raises(InputError, match=words):
        values.parse(text)


def test_files(tmp_path):
    for array in (SQUARE, np.asfortranarray(SQUARE), SQUARE.astype(">f4")):
        np.save(tmp_path / "x.npy", array)
        assert (values.parse(f"@{tmp_path}/x.npy") == SQUARE).all()
    raw, halves = tmp_path / "x=.bin", SQUARE.astype(DType.bf16.numpy)
    raw.write_bytes(values.to_bytes(SQUARE, raw))
    assert (values.parse(f"2x2xf32=@{raw}") == SQUARE).all()
    (tmp_path / "h.npy").write_bytes(values.to_bytes(halves, tmp_path / "h.npy"))
    assert (values.parse(f"@{tmp_path}/h.npy", Parameter("", DType.bf16, (2, 2))) == halves).all()
    np.save(tmp_path / "o.npy", np.array([None]))
    for text, words in ((f"3xf32=@{raw}", "16 bytes"), (f"@{raw}", "no .npy file")):
        with pytest.raises(InputError, match=words):
            values.parse(text)
    with pytest.raises(InputError, match="holds no numbers"):
        values.parse(f"@{tmp_path}/o.npy")


def test_nothing_is_allocated_on_a_shape_s_word(tmp_path):
    with (tmp_path / "liar.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**9,)}
        np.lib.format.write_array_header_1_0(file, header)
    tracemalloc.start()
    assert values.parse("2000000000xf64=1").size == 2 * 10**9
    for text in (f"@{tmp_path}/liar.npy", f"2000000000xf64=@{tmp_path}/liar.npy"):
        with pytest.raises(InputError):
            values.parse(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (SQUARE, "2x2xf32=[1 2][3 4]"),
        (SQUARE.reshape(2, 1, 2), "2x1x2xf32=[[1 2]][[3 4]]"),
        (np.float32([1.23456789, np.nan, -np.inf, 1e10]), "4xf32=1.23457 NAN -INF 1E+10"),
        (np.array(255, np.uint8), "ui8=255"),
        (np.zeros((2, 0), np.int32), "2x0xi32="),
        (np.ones(5000, bool), "5000xi1=" + " ".join("1" * 1024) + "..."),
    ],
    ids=range(6),
)
def test_printing(array, text):
    assert values.to_text(array) == text


@given(
    arrays.arrays(
        st.sampled_from(["?", "i1", "u2", "i8", "u8", "f2"]),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=4),
    )
)
def test_what_is_printed_reads_back(array):
    np.testing.assert_array_equal(values.parse(values.to_text(array)), array, strict=True)


def mutate(generator, original, pieces):
    start = generator.randrange(len(original) + 1)
    return original[:start] + generator.choice(pieces) + original[start + generator.randrange(3) :]


@pytest.mark.parametrize("count", [5000, pytest.param(100_000, marks=pytest.mark.exhaustive)])
def test_mutated_text_gives_an_array_or_an_error(count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator, read = random.Random(0), 0
    pieces = [*"x=@[], -+.e019u\0\n\udc80é٣", "", "9" * 18, "9" * 5000, "0x", "nan", "i1", "bf16"]
    seeds = ["2x2xf32=[1 2][3 4]", "3xsi8=1,-2,3", "2xf16=1e3", "4x0xi64", "f64=@x", "7"]
    for _ in range(count):
        text = generator.choice(seeds)
        for _ in range(generator.randint(1, 3)):
            text = mutate(generator, text, pieces)
        declared = Parameter("", generator.choice(list(DType)), ())
        with contextlib.suppress(InputError):
            read += DType.of(values.parse(text, declared).dtype) is not None
    assert count / 50 < read < count


@pytest.mark.filterwarnings("ignore")  # NumPy remarks on old spellings in a header.
def test_mutated_npy_files_give_an_array_or_an_error(tmp_path):
    generator, file, read = random.Random(0), io.BytesIO(), 0
    np.save(file, SQUARE)
    pieces = [bytes([byte]) for byte in b"(){}',-09OUVc\0\xff "] + [b"9" * 12]
    for _ in range(1000):
        (tmp_path / "x.npy").write_bytes(mutate(generator, file.getvalue(), pieces))
        with contextlib.suppress(InputError):
            read += DType.of(values.parse(f"@{tmp_path}/x.npy").dtype) is not None
    assert 0 < read < 1000
