"""Pixels from what people have: arrays of one or three channels, Pillow's images, and files."""

from __future__ import annotations

import contextlib
import io
import re
import struct
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from iree_spv.dtypes import COMPONENTS, WHITE, Array
from iree_spv.errors import InputError

MOST_PIXELS = 2**28  # A gibibyte. The largest cameras in phones give 200 million.
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic")
_READ = ("PNG", "JPEG", "WEBP", "BMP")  # Browsers save WebP under any name.
_WRITTEN = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_ORIENTATION = 0x0112  # Its EXIF tag.
_PREFIX = re.compile(b"^(Exif\0\0)*")
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_TURNS = {  # By EXIF orientation.
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def with_alpha(array: Array) -> Array:
    """HxWx4, of the same or of HxW, HxWx1 or HxWx3."""
    if array.shape[2:] == (COMPONENTS,):
        return array
    pixels = np.full((*array.shape[:2], COMPONENTS), _white(array.dtype), array.dtype)
    pixels[..., :3] = np.atleast_3d(array)
    return pixels


def is_picture(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def from_picture(picture: Any, dtype: np.dtype[Any]) -> Array:
    """Upright, and as RGBA. NumPy's own view would hold a palette's indices, or inks."""
    from PIL import ImageCms

    if picture.mode in ("I", "F"):
        raise InputError(f"a picture of mode {picture.mode} has no known white: convert it to L")
    picture = _upright(picture)
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB")
    if not picture.mode.startswith("I;16"):
        return _rescaled(np.asarray(picture.convert("RGBA")), dtype)
    grey = np.asarray(picture).astype(np.uint16)  # Pillow would clip it.
    pixels = with_alpha(_rescaled(grey, dtype))
    pixels[grey == picture.info.get("transparency", -1), 3] = 0
    return pixels


def read(path: Path, dtype: np.dtype[Any], most: int = MOST_PIXELS) -> Array:
    """The contents decide the format. A file of over `most` pixels is not decoded."""
    from PIL import Image, UnidentifiedImageError

    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():  # Of all that the tags hold, `_upright` checks its own.
            warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")
            return _decoded(path, dtype, min(most, MOST_PIXELS))
    except UnidentifiedImageError:
        raise InputError(
            "it is no PNG, JPEG, WebP, BMP or .npy file, or its header is damaged: save it as PNG"
        ) from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders let many kinds through.
        raise InputError(f"the picture is cut off or damaged ({error}): save it again") from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _decoded(path: Path, dtype: np.dtype[Any], most: int) -> Array:
    from PIL import Image

    with Image.open(path, formats=_READ) as picture:
        if picture.height * picture.width > most:
            raise InputError(
                f"it is {picture.width} pixels wide and {picture.height} high, but the input "
                f"takes at most {most:,} pixels: shrink it"
                + ", or compile with --patch or a larger --shape"
                * (most < MOST_PIXELS)
            )
        # A camera's further frames are previews and depth maps.
        if getattr(picture, "is_animated", False) and picture.format != "MPO":
            raise InputError("it is an animation: save one frame of it")
        picture.verify()  # Decoding skips PNG's checksums.
    with Image.open(path, formats=_READ) as picture:
        if picture.format == "PNG" and "transparency" in picture.info:
            picture.info["transparency"] = _colour_key(picture)
        return from_picture(picture, dtype)


def _colour_key(picture: Any) -> Any:
    """Pillow brings a PNG's samples to 8 bits, but not the one colour that is transparent."""
    key, (*_, stored) = picture.info["transparency"], picture.tile[0]
    if stored == "RGB;16B":
        return tuple(it >> 8 for it in key)
    white = {"L;2": 3, "L;4": 15}.get(stored)
    return key * WHITE // white if white else key


def encoded(pixels: Array, path: Path) -> bytes:
    """What a picture's file of this name holds."""
    from PIL import Image

    if (kind := _WRITTEN.get(path.suffix.lower())) is None:
        raise InputError(f"cannot write {path}: pictures are written as .png or .jpg")
    pixels, file = _rescaled(pixels, np.dtype(np.uint8)), io.BytesIO()
    if kind == "PNG":
        Image.fromarray(pixels).save(file, kind)
    elif (pixels[..., 3] != WHITE).any() or max(pixels.shape) > 65500:
        raise InputError(
            f"cannot write {path}: JPEG has no alpha, and no side over 65,500 pixels: write a .png"
        )
    else:
        Image.fromarray(pixels[..., :3]).save(file, kind, quality=95, subsampling=0)
    return file.getvalue()


def _upright(picture: Any) -> Any:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on a camera's odd ones."""
    from PIL.Image import Transpose

    picture.load()
    orientation = None
    with contextlib.suppress(SyntaxError, struct.error):  # For a damaged header.
        orientation = picture.getexif().get(_ORIENTATION)
    if orientation is None and (exif := _PREFIX.sub(b"", picture.info.get("exif", b""))):
        orientation = _listed_orientation(exif)
    turn = _TURNS.get(orientation or 1)
    return picture.transpose(Transpose[turn]) if turn else picture


def _listed_orientation(exif: bytes) -> int | None:
    """From the table of tags alone. Pillow gives up at the first tag whose text is cut off."""
    try:
        order = _BYTE_ORDERS[exif[:2]]
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        for k in range(*struct.unpack_from(f"{order}H", exif, start)):
            tag, value = struct.unpack_from(f"{order}H6xH", exif, start + 2 + 12 * k)
            if tag == _ORIENTATION:
                return int(value)
    except (KeyError, struct.error):
        raise InputError(
            "the picture's EXIF data is cut off or damaged, so it does not tell which way is up: "
            "save it upright, without that data"
        ) from None
    return None


def _white(dtype: np.dtype[Any]) -> int:
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def _rescaled(pixels: Array, dtype: np.dtype[Any]) -> Array:
    if pixels.dtype == dtype:
        return pixels
    scaled = pixels * np.float32(_white(dtype) / _white(pixels.dtype))
    if dtype.kind != "f":
        scaled = np.rint(np.fmin(np.fmax(scaled, 0), WHITE))
    return np.asarray(scaled, dtype)
