"""The benchmark's layers at full size are right on every driver, and draw no validation message."""

import os
import subprocess
import sys

from tests.support import needs
from tools import drivers

PROGRAM = """
import iree_spv
from tools.bench import layers

for layer in layers.load():
    with iree_spv.compile(layer.mlir()) as program:
        result = program(layer.in_layout(layer.image))
    print("error", layers.relative_error(result, layer.in_layout(layer.answer())))
"""


def test_right_to_five_digits_under_the_validation_layer(driver):
    settings = drivers.validation_settings(driver) | {"VK_DRIVER_FILES": str(needs.driver(driver))}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=drivers.ROOT,
        env=os.environ | settings | {"VK_LOADER_DEBUG": "layer"},
        capture_output=True,
        text=True,
    )
    output = done.stdout + done.stderr
    needs.require('Insert instance layer "VK_LAYER_KHRONOS_validation"' in output, "validation")
    errors = [float(line[6:]) for line in done.stdout.splitlines() if line.startswith("error ")]
    assert len(errors) == 12, output[-2000:]
    assert max(errors) < 1e-5
    assert "VUID-" not in output
    assert "SYNC-HAZARD" not in output
