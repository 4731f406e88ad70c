"""The strategy as a value: conditional forms, selection, sharing, and malformed arguments."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

import iree_spv
from iree_spv import CodegenStrategy, ops
from iree_spv.errors import ConfigError
from iree_spv.strategy import OpView
from iree_spv.target import load_target
from tests.support import kernels
from tests.support.kernels import integers
from tests.support.strategies import layer, outcomes, steps

pytestmark = pytest.mark.filterwarnings("error::iree_spv.CompileWarning")

S = CodegenStrategy()
CALLS = {
    "tile": (["workgroup"], {"oh": 2}),
    "tile_and_fuse": (["workgroup", [0, 2]], {}),
    "fuse_loops": ([], {"m": ["oh", "ow"]}),
    "interchange": ([[1, 0]], {}),
    **dict.fromkeys(
        ["vectorize", "promote", "broadcast", "pad", "peel", "decompose", "generalize"], ([], {})
    ),
}


def test_every_step_is_listed_here():
    public = {name for name in vars(CodegenStrategy) if not name.startswith("_")}
    assert public - {"steps", "listeners", "report_to"} == {*CALLS, *(f"{x}_if" for x in CALLS)}


@pytest.mark.parametrize("name", CALLS)
def test_conditional_form_anchor_and_filter(name):
    arguments, keywords = CALLS[name]
    keywords = {**keywords, "anchor": "matmul", "filter": bool}
    step, step_if = getattr(S, name), getattr(S, f"{name}_if")
    assert step_if(False, *arguments, **keywords) is S
    assert repr(step_if(True, *arguments, **keywords)) == repr(step(*arguments, **keywords))
    assert repr(step(*arguments, **keywords)).endswith(") on matmul with a filter>")
    assert S.steps == ()


def test_a_strategy_keeps_no_reference_to_its_arguments():
    sizes = {"oh": 2}
    strategy = S.tile("workgroup", sizes)
    sizes["oh"] = 3
    assert "oh=2" in repr(strategy)
    with pytest.raises(dataclasses.FrozenInstanceError):
        strategy.steps = ()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: S.tile("thread", oh=1), "levels are workgroup"),
        (lambda: S.tile("workgroup"), "a size other than 0"),
        (lambda: S.tile("workgroup", [0, 0]), "a size other than 0"),
        (lambda: S.tile("workgroup", oh=-1), "whole numbers"),
        (lambda: S.tile("workgroup", oh=2.0), "whole numbers"),
        (lambda: S.tile("workgroup", oh=True), "whole numbers"),
        (lambda: S.tile("workgroup", oh=2**31), "whole numbers"),
        (lambda: S.tile("workgroup", "oh=2"), "whole numbers"),
        (lambda: S.tile("workgroup", oh=2, anchr="matmul"), "whole numbers"),
        (lambda: S.tile("workgroup", [1], oh=2), "not both"),
        (lambda: S.tile("workgroup", oh=2, counts={"oh": 0}), "at least 1"),
        (lambda: S.tile("register", oh=2, counts={"oh": 2}), "not for the register level"),
        (lambda: S.vectorize(oc=3), "2 or 4"),
        (lambda: S.promote([]), "at least one"),
        (lambda: S.promote([0, 0]), "once"),
        (lambda: S.pad("matmul"), "a list of inputs"),
        (lambda: S.interchange([0, 0]), "each loop"),
        (lambda: S.fuse_loops(), "lists of different loops"),
        (lambda: S.fuse_loops(m="oh"), "lists of different loops"),
        (lambda: S.fuse_loops(m=["oh"], k=["oh"]), "lists of different loops"),
        (lambda: S.decompose(True), "anchor must be"),
        (lambda: S.decompose(""), "anchor must be"),
        (lambda: S.decompose(filter="conv"), "must be a callable"),
        (lambda: S.report_to([]), "a callable"),
    ],
)
def test_malformed_arguments_are_refused_at_once(call, reason):
    with pytest.raises(ConfigError, match=reason):
        call()


def network():
    x = ops.conv2d(ops.input((1, 4, 9, 9)), integers(8, 4, 3, 3))
    return ops.max_pool2d(ops.conv2d(x, integers(16, 8, 1, 1)), 2, stride=1)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, [True, True, True]),
        ({"anchor": "conv_2d_nchw_fchw"}, [True, True, False]),
        ({"anchor": "linalg.pooling_nchw_max"}, [False, False, True]),
        ({"filter": lambda op: op.loops.get("kh") == 3}, [True, False, False]),
        (
            {"anchor": "conv_2d_nchw_fchw", "filter": lambda op: op.loops["kh"] < 3},
            [False, True, False],
        ),
    ],
)
@pytest.mark.parametrize("start", [S, S.generalize()], ids=["named", "generalized"])
def test_anchors_and_filters_select(start, selection, expected):
    found = steps(start.tile("workgroup", oh=2, **selection), kernels.graph_of(network()))
    assert [step.source == "strategy" for step in found] == expected


def test_the_view_that_a_filter_gets():
    views = []
    anchor = "conv_2d_nchw_fchw"
    steps(
        S.generalize(anchor).tile(
            "workgroup", oh=2, anchor=anchor, filter=lambda op: not views.append(op)
        )
    )
    assert views == [
        OpView(
            name="linalg.generic",
            source_name="linalg.conv_2d_nchw_fchw",
            label="",
            loops={"n": 1, "oc": 16, "oh": 16, "ow": 16, "ic": 8, "kh": 3, "kw": 3},
            reductions=("ic", "kh", "kw"),
            input_shapes=((1, 8, 18, 18), (16, 8, 3, 3)),
            output_shapes=((1, 16, 16, 16),),
        )
    ]
    with pytest.raises(TypeError):
        views[0].loops["n"] = 2


def test_the_report_has_an_outcome_for_each_op():
    found = outcomes(S.tile("workgroup", oc=4), kernels.graph_of(network()))
    assert [x.applied for x in found] == [True, True, False]
    assert (found[2].step, found[2].detail) == ("tile(workgroup, oc=4)", "it has no loop oc")
    assert found[2].op.startswith("linalg.pooling_nchw_max")


def test_an_empty_strategy_changes_nothing():
    before, after = (steps(strategy, layer())[0] for strategy in (None, S))
    assert (after.source, after.schedule) == (before.source, before.schedule)


def test_one_strategy_serves_many_compiles_and_threads():
    reports = []
    strategy = S.tile("workgroup", oh=2, ow=4).vectorize(ow=4).report_to(reports.append)

    def assembly(_):
        program = iree_spv.compile(network(), target="swiftshader", strategy=strategy)
        return [dispatch.assembly for dispatch in program.dispatches]

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(assembly, range(3))
    assert others == [first, first] and reports == reports[:1] * 3
    assert "ow[vector=4]" in first[0]


def test_level_and_sizes_may_be_keywords():
    assert repr(S.tile(level="workgroup", sizes={"oh": 2})) == repr(S.tile("workgroup", oh=2))


def test_a_bare_number_gets_the_form_that_was_meant():
    with pytest.raises(ConfigError, match="as in oc=4"):
        S.vectorize(4)
    with pytest.raises(ConfigError, match=r"such as \[0, 1\]"):
        S.promote(0)


def test_unrolled_reductions_are_chained_on_software_drivers_alone():
    tiles = S.tile("invocation", oc=4, ow=2).tile("reduction", ic=4)
    for name, chains in (("swiftshader", True), ("nvidia-ampere", False)):
        assert steps(tiles, target=load_target(name))[0].schedule.chain is chains
