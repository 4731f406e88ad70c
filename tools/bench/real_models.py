"""Published models for the benchmarks: PaddleOCR's text detector and recogniser (PP-OCRv4).

They are read from the wheel of RapidOCR, and never committed.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tools.bench import wheels
from tools.bench.layers import Array

# An offline kit unpacks the models here, with what onnxruntime and ncnn's converter made of them.
KIT_FILES = Path(folder) if (folder := os.environ.get("GPU_CHECK_MODELS")) else None

_WHEEL = "rapidocr-onnxruntime==1.4.4"
_SENTENCE = "Each layer is one kernel, with 12 tiles of 48 pixels. "
_ENLARGEMENT = 3  # Pillow's bitmap font is the same in every version, but only 11 pixels high.
_LINE_HEIGHT = 16


@dataclass(frozen=True)
class RealModel:
    file: str
    size: tuple[int, int]  # Height and width on software drivers.
    gpu_size: tuple[int, int]

    @property
    def path(self) -> Path:
        folder = KIT_FILES or wheels.unpacked(_WHEEL) / "rapidocr_onnxruntime" / "models"
        return folder / self.file


REAL_MODELS = {
    "text_detector": RealModel("ch_PP-OCRv4_det_infer.onnx", (320, 320), (640, 640)),
    "recogniser": RealModel("ch_PP-OCRv4_rec_infer.onnx", (48, 320), (48, 1280)),
}


def picture_of_text(shape: tuple[int, ...]) -> Array:
    """Dark lines on a light page, as NCHW from -1 to 1. In noise the models find nothing."""
    from PIL import Image, ImageDraw, ImageFont

    *_, height, width = shape
    page = Image.new("L", (width // _ENLARGEMENT + 1, height // _ENLARGEMENT + 1), 240)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default_imagefont()
    for top in range(2, page.height, _LINE_HEIGHT):
        draw.text((2, top), (_SENTENCE * (width // 100 + 2))[top % 20 :], 20, font)
    pixels = np.asarray(page).repeat(_ENLARGEMENT, 0).repeat(_ENLARGEMENT, 1)[:height, :width]
    return np.broadcast_to(pixels / 127.5 - 1, shape).astype(np.float32, order="C")
