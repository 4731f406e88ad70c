import numpy as np
import pytest

from iree_spv.errors import ConfigError
from iree_spv.ir.graph import Input
from iree_spv.rewrites import ConvolutionShape, apply_winograd, select_winograd
from tests.support.graphs import convolution, f32, graph_of, names


def layer(size, channels, taps=3, mark=None):
    image, weights = (
        Input((1, size + 2, size + 3, channels), f32),
        Input((taps, 3, channels, 8), f32),
    )
    return convolution(image, weights, attributes={"__winograd_conv": mark} if mark else {})


LAYERS = graph_of(
    layer(56, 64), layer(1, 16), layer(8, 3, mark=True), layer(8, 3, mark=6), layer(56, 64, 1)
)


def tiles(mode, choose_tile=None):
    selected = select_winograd(LAYERS, mode, choose_tile)
    assert names(selected) == names(LAYERS)
    return [op.attributes.get("__winograd_conv") for op in selected.ops]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("annotated", [None, None, 4, 6, None]),
        ("off", [None] * 5),
        ("all", [4, 2, 4, 6, None]),
        ("auto", [None, None, 4, 6, None]),
        ("f2", [2, 2, 2, 2, None]),
        ("input_channels>=16, height<56", [None, 2, 4, 6, None]),
        ("f6,width=57", [6, None, 4, 6, None]),
        (lambda shape: np.bool_(shape.height > 8), [4, None, 4, 6, None]),
        (lambda shape: 2 if shape.input_channels == 64 else None, [2, None, 4, 6, None]),
    ],
)
def test_modes(mode, expected):
    assert tiles(mode) == expected


def test_the_rule_decides_for_auto_and_picks_the_variant_otherwise():
    def rule(op, shape):
        return 6 if shape.height > 8 else None

    assert tiles("auto", rule) == [6, None, 4, 6, None]
    assert tiles("all", rule) == [6, 2, 4, 6, None]
    assert tiles("annotated", rule) == [None, None, 4, 6, None]


def test_a_predicate_sees_only_the_shapes_that_qualify():
    seen = []
    tiles(seen.append)
    assert len(seen) == 4
    assert seen[0] == ConvolutionShape(1, 56, 57, 64, 8)


def test_the_rewrite_follows_only_what_selection_annotated_before_it():
    graph = graph_of(layer(8, 4))
    assert apply_winograd(select_winograd(graph, "annotated")) is graph
    assert "winograd.multiply" not in names(select_winograd(apply_winograd(graph), "all"))
    assert "winograd.multiply" in names(apply_winograd(select_winograd(graph, "all")))


@pytest.mark.parametrize("mode", ["", "on", "f3", "f2,f4", "depth>1", "height>1+1", True, None])
def test_a_malformed_mode_is_refused_even_with_no_convolution(mode):
    with pytest.raises(ConfigError, match="expected annotated, off, all, auto"):
        select_winograd(graph_of(Input((1,), f32)), mode)


def test_a_predicate_must_answer_with_a_bool_or_a_tile_size():
    with pytest.raises(ConfigError, match="returned 3"):
        tiles(lambda shape: 3)
