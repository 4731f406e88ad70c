"""An ONNX model with one image in and one result out, as a workload of the benchmark."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tools.bench.layers import Array
from tools.bench.real_models import KIT_FILES, REAL_MODELS, picture_of_text

_STORED_STEP = 61  # Every so many elements are kept; a prime, so that every column is met.


@dataclass(frozen=True)
class Model:
    path: Path
    dtype: str = "f32"  # With "f16" every contender may use half precision inside.
    stored: Path | None = None  # In a kit, the stem of its answer and of a real model's ncnn files.
    is_network: bool = False  # One of networks.py, which the peers' translations know.

    @property
    def name(self) -> str:
        return self.path.stem

    @cached_property
    def image(self) -> Array:
        """Seeded noise, or text for the models that read it. A symbolic dimension is 1."""
        import onnx

        axes = onnx.load(self.path).graph.input[0].type.tensor_type.shape.dim
        shape = tuple(max(axis.dim_value, 1) for axis in axes)
        if self.name in REAL_MODELS:
            return picture_of_text(shape)
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def answer(self) -> Array:
        """What `checked_part` of a result should be, by onnxruntime in f32."""
        if self.stored:
            return np.asarray(np.load(self.stored.with_suffix(".npy")), float)
        import onnxruntime

        session = onnxruntime.InferenceSession(self.path, providers=["CPUExecutionProvider"])
        return np.asarray(session.run(None, {session.get_inputs()[0].name: self.image})[0], float)

    def checked_part(self, result: Array) -> Array:
        return self._sample(result) if self.stored else result

    def store_answer(self, stem: Path) -> None:
        np.save(stem.with_suffix(".npy"), self._sample(self.answer()).astype(np.float32))

    def _sample(self, result: Array) -> Array:
        """Real models give probabilities that are nearly all zero, so each run's peak is kept."""
        starts = np.arange(0, result.size, _STORED_STEP if result.size > 2**16 else 1)
        flat = result.reshape(-1)
        return flat[starts] if self.is_network else np.maximum.reduceat(flat, starts)


def stored_stem(folder: Path, name: str, for_gpu: bool) -> Path:
    return folder / f"{name}{'' if for_gpu else '-small'}"


def network(name: str, folder: Path, for_gpu: bool = False, dtype: str = "f32") -> Model:
    """A benchmark network or a real model, written to `folder` unless it is there."""
    import onnx

    from tools.bench.networks import NETWORKS

    path, stored = folder / f"{name}.onnx", KIT_FILES and stored_stem(KIT_FILES, name, for_gpu)
    if not path.exists():
        if real := REAL_MODELS.get(name):
            model, shape = onnx.load(real.path), (1, 3, *(real.gpu_size if for_gpu else real.size))
            for axis, size in zip(
                model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True
            ):
                axis.dim_value = size
        else:
            model = NETWORKS[name].build(NETWORKS[name].gpu_size if for_gpu else None)
        onnx.save(model, path)
    return Model(path, dtype, stored, name in NETWORKS)
