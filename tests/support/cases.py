"""The programs of tests/cases, each with inputs and the right results."""

from pathlib import Path

import numpy as np

DIRECTORY = Path(__file__).parent.parent / "cases"
NAMES = sorted(path.stem for path in DIRECTORY.glob("*.mlir"))


def load(name, directory=DIRECTORY):
    """The path of a case's source, its inputs and its results."""
    with np.load(directory / f"{name}.npz") as arrays:
        inputs, results = (
            [arrays[f"{stem}{k}"] for k in range(sum(key.startswith(stem) for key in arrays))]
            for stem in ("in", "out")
        )
    return directory / f"{name}.mlir", inputs, results


def assert_close(actual, expected):
    """Integers exactly; floats relative to each value and to the root mean square of all."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = 2e-3 if expected.dtype == np.float16 else 1e-4
    finite = expected[np.isfinite(expected)].astype(np.float64)
    scale = max(1.0, np.sqrt(np.mean(finite**2))) if finite.size else 1.0
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
