import numpy as np
import pytest

from iree_spv.bundle.verify import verify
from iree_spv.bundle.wrap import wrap_module
from iree_spv.errors import BundleError, InputError
from iree_spv.runtime import Executable
from tests.support.handmade import add_assembly, assemble


def test_a_shader_that_works_in_place_under_any_name(device):
    text = add_assembly(size=4, entry="go", result="%a_at").replace("Binding 2", "Binding 5")
    arrays = list(np.arange(24, dtype=np.float32).reshape(3, 8))
    bundle = wrap_module(assemble(text.replace("OpDecorate %a NonWritable", "")), arrays, [2], "1/")
    verify(bundle)
    with Executable(device, bundle) as executable:
        for _ in range(2):
            executable.poison()
            np.testing.assert_array_equal(executable.run(arrays), [arrays[0] + arrays[1]])


def test_refusals():
    with pytest.raises(InputError, match=r"bindings \[0, 1, 2\]"):
        wrap_module(assemble(add_assembly()), [], [1])
    with pytest.raises(BundleError, match="descriptor set 0"):
        wrap_module(assemble(add_assembly().replace("Set 0", "Set 1")), [], [1])
    with pytest.raises(BundleError, match="not a little-endian SPIR-V"):
        wrap_module(b"text", [], [1])
