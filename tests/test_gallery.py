"""shaders/ holds what the compiler emits today, and each example computes the right values."""

import pytest

from iree_spv.frontend.mlir import read_mlir
from iree_spv.spirv import supports_cooperative_matrix
from tests.support import needs
from tests.support.kernels import check
from tools.update_gallery import GALLERY, assembly_for

EXAMPLES = sorted(GALLERY.glob("*.mlir"))


def test_each_shader_has_its_source():
    assert EXAMPLES
    assert {path.stem for path in GALLERY.glob("*.spvasm")} == {path.stem for path in EXAMPLES}


@pytest.mark.parametrize("source", EXAMPLES, ids=lambda path: path.stem)
def test_the_assembly_is_current(source):
    stored = source.with_suffix(".spvasm").read_text(encoding="utf-8")
    if "CooperativeMatrix" in stored:
        needs.require(supports_cooperative_matrix(), "spirv-tools with cooperative matrices")
    is_current = assembly_for(source) == stored
    assert is_current, "run python -m tools.update_gallery"


@pytest.mark.parametrize(
    ("name", "words"),
    {
        "conv_f16_matrix_units": ["fragment=", "halo=0"],
        "conv_implicit_gemm": ["stage=0,1"],
        "conv_register_tile": ["broadcast=0"],
        "depthwise_halo": ["halo=0"],
        "matvec_subgroup_sum": ["OpGroupNonUniformShuffleXor"],
    }.items(),
)
def test_the_example_shows_what_its_comment_says(name, words):
    stored = (GALLERY / f"{name}.spvasm").read_text(encoding="utf-8")
    assert [word for word in words if word not in stored] == []


@pytest.mark.parametrize("source", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_is_right(swiftshader, source):
    model = read_mlir(source)
    check(swiftshader, model.specialize([parameter.shape for parameter in model.parameters], {}))
