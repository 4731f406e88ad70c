"""An ONNX model with one image in and one result out, as a workload of the benchmark."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.layers import Array


@dataclass(frozen=True)
class Model:
    path: Path
    dtype = "f32"

    @property
    def name(self) -> str:
        return self.path.stem

    def _session(self) -> Any:
        import onnxruntime

        return onnxruntime.InferenceSession(self.path, providers=["CPUExecutionProvider"])

    @cached_property
    def image(self) -> Array:
        """Seeded; a symbolic dimension is 1."""
        shape = [n if isinstance(n, int) else 1 for n in self._session().get_inputs()[0].shape]
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def answer(self) -> Array:
        session = self._session()
        return np.asarray(session.run(None, {session.get_inputs()[0].name: self.image})[0], float)
