"""Arrays on the command line, in the syntax of iree-run-module."""

from __future__ import annotations

import io
import math
import re
from pathlib import Path

import numpy as np

from iree_spv import sizes
from iree_spv.api import arguments, pictures
from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError
from iree_spv.frontend.pixels import Image
from iree_spv.ir.graph import MAX_ELEMENTS, MAX_RANK
from iree_spv.ir.model import Parameter, Shape

MAX_PRINTED = 1024

_FORMS = "expected 2x2xf32=1 2 3 4, 2x2xf32=1, 2x2xf32, @x.npy or 2x2xf32=@x.bin"
_TYPE = re.compile(r"((?:[0-9]{1,18}x)*)(?:([su])(?=i[0-9]))?([a-z]+[0-9]*)")


def parse(text: str, declared: Parameter | None = None) -> Array:
    """The array that the text spells. A bare number takes the `declared` type.

    Zeros and splats are views of one element, so a shape is checked before it takes memory.
    """
    try:
        return _parse(text.strip(), declared)
    except InputError as error:
        raise InputError(f"cannot read {_quoted(text)}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {_quoted(text)}: {error.strerror or error}") from None


def parse_image(text: str) -> Image:
    """Such as `rgb`, `bgr-nhwc-half:1/127.5:-1` or `rgb:1/255:-0.5,-0.4,-0.3`."""
    found = re.fullmatch(r"(\w+)(?:-(nchw|nhwc))?(-half)?((?::[^:]+){0,2})", text.lower())
    if not found:
        raise InputError("expected NAME=ORDER[-nchw|-nhwc][-half][:SCALE[:BIAS]], like x=rgb:1/255")
    lists = [list(map(_ratio, it.split(","))) for it in found[4].split(":")[1:]]
    return Image(found[1], *lists, layout=found[2], half=bool(found[3]))


def _ratio(word: str) -> float:
    above, slash, below = word.partition("/")
    try:
        return float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{_quoted(word)} is no number like 0.5 or 1/255") from None


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 200 else text[:60] + "...")


def _parse(text: str, declared: Parameter | None) -> Array:
    if "\0" in text:
        raise InputError(_FORMS)
    if text.startswith("@"):
        return _read_file(Path(text[1:]), declared)
    head, equals, body = (part.strip() for part in text.partition("="))
    found = _TYPE.fullmatch(head)
    if not found or found[3] not in DType.__members__:
        if declared and not declared.shape and not equals:
            return _elements([head], declared.dtype, "u" * declared.unsigned).reshape(())
        raise InputError(f"{_FORMS}, with a type among {', '.join(DType.__members__)}, ui8, ...")
    shape, sign, dtype = tuple(map(int, found[1].split("x")[:-1])), found[2], DType(found[3])
    if len(shape) > MAX_RANK or math.prod(max(n, 1) for n in shape) > MAX_ELEMENTS:
        raise InputError(f"a tensor has at most {MAX_RANK} axes and {MAX_ELEMENTS:,} elements")
    if not sign and declared and declared.unsigned:
        sign = "u"
    if body.startswith("@"):
        return _read_raw(Path(body[1:]), shape, _elements([], dtype, sign))
    elements = _elements(re.findall(r"[^\s,\[\]]+", body) or ["0"], dtype, sign)
    if elements.size == 1:
        return np.broadcast_to(elements.reshape(()), shape)
    if elements.size != math.prod(shape):
        raise InputError(f"{head} has {math.prod(shape)} elements, but {elements.size} are given")
    return elements.reshape(shape)


def _elements(words: list[str], dtype: DType, sign: str | None) -> Array:
    numbers = []
    for word in words:
        try:
            word = {"true": "1", "false": "0"}.get(word, word)
            base = 16 if "0x" in word.lower() else 10
            numbers.append(float(word) if dtype.is_float else int(word, base))
            if dtype.is_float and math.isinf(numbers[-1]) and "inf" not in word.lower():
                raise ValueError
        except ValueError:
            raise InputError(f"{_quoted(word)} is no {dtype} number; {_FORMS}") from None
    unsigned = sign == "u" and not dtype.is_float and dtype is not DType.i1
    array = arguments.exactly(numbers, dtype, unsigned, signless=sign != "s")
    if array is None:
        raise InputError(f"a number is out of range for {sign or ''}{dtype}")
    return array


def _read_file(path: Path, declared: Parameter | None) -> Array:
    with path.open("rb") as file:
        if file.read(6) == b"\x93NUMPY":
            return _read_npy(path, declared)
    if declared and declared.is_image:
        sides = [sizes.largest(n or pictures.MOST_PIXELS) for n in declared.shape[:2]]
        return pictures.read(path, arguments.numpy_type(declared), math.prod(sides))
    if path.suffix.lower() in pictures.SUFFIXES:
        raise InputError("the tensor is no image: make it one, as with --image input=rgb")
    raise InputError("it is no .npy file; give raw bytes a type, as in 2x2xf32=@x.bin")


def _read_npy(path: Path, declared: Parameter | None) -> Array:
    try:
        # Mapped, so that a header that promises more than the file holds allocates nothing.
        with np.errstate(all="ignore"):
            array = np.array(np.load(path, mmap_mode="r", allow_pickle=False))
    except MemoryError:
        raise
    except Exception as error:  # NumPy's reader of headers lets many kinds through.
        raise InputError(f"the .npy file is damaged, or holds no numbers: {error}") from None
    if array.dtype == np.dtype("V2") and declared and declared.dtype is DType.bf16:
        return array.view(DType.bf16.numpy)  # The format has no name for bf16.
    if DType.of(array.dtype) is None:
        raise InputError(f"it holds {array.dtype}, which is no element type of a tensor")
    return array


def _read_raw(path: Path, shape: Shape, like: Array) -> Array:
    size, found = math.prod(shape) * like.itemsize, path.stat().st_size
    if found != size:
        hint = "; a .npy file is given as @x.npy alone" * (path.suffix == ".npy")
        raise InputError(f"the file has {found} bytes, but that type takes {size}{hint}")
    array = np.fromfile(path, like.dtype).reshape(shape)
    return array.view(np.uint8) != 0 if like.dtype == np.bool_ else array


def seeded(parameter: Parameter, shape: Shape, seed: int) -> Array:
    """Random data. Wide integers are small and positive, as they often index or divide."""
    generator, dtype = np.random.default_rng(seed), parameter.dtype
    if dtype.is_float:
        data: Array = generator.standard_normal(shape, np.float32)
    else:
        low, high = (0, 2**dtype.bits) if dtype.bits <= 8 else (1, 8)
        data = generator.integers(low, high, shape)
    return np.asarray(data).astype(arguments.numpy_type(parameter), copy=False)


def to_text(array: Array) -> str:
    """The array as `parse` reads it, to six digits, cut off after `MAX_PRINTED` elements."""
    dtype = DType.of(array.dtype)
    assert dtype is not None
    shown = array.flat[:MAX_PRINTED]
    words = [f"{float(x):G}" if dtype.is_float else str(int(x)) for x in shown]
    for extent in reversed(array.shape[1:] if words else ()):
        between = "" if words[0].startswith("[") else " "
        words = [f"[{between.join(words[k : k + extent])}]" for k in range(0, len(words), extent)]
    body = ("" if array.ndim > 1 else " ").join(words) + "..." * (array.size > MAX_PRINTED)
    return arguments.type_name(array.shape, f"{'u' * (array.dtype.kind == 'u')}{dtype}={body}")


def to_bytes(array: Array, path: Path, is_image: bool = False) -> bytes:
    """What a file of this name holds: a picture, NumPy's format, or else the elements alone."""
    if path.suffix.lower() in pictures.SUFFIXES:
        if not is_image:
            raise InputError(
                f"cannot write {path}: the result is no image: make it one, as with "
                "--image output=rgb"
            )
        return pictures.encoded(array, path)
    if path.suffix != ".npy":
        return array.tobytes()
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
