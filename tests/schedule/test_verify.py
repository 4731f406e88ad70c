"""An illegal schedule is refused with the field and the limit."""

import pytest

from iree_spv.errors import ConfigError
from iree_spv.schedule.model import Axis, Factor, Role, Schedule, axis
from tests.support.kernels import layer, steps

LANES = axis("oc", subgroup=1, invocation=4)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (Schedule((axis("rows"),)), "no loop 'rows'; the loops are n, oc"),
        (Schedule((axis("oh"), axis(("oh", "ow")))), "oh is named 2 times"),
        (Schedule((axis(("oh", "ic")),)), "all parallel or all reductions"),
        (Schedule((Axis(("oh",), (Factor(Role.REGISTER, 0),)),)), "at least 1"),
        (Schedule((axis("oh", register=2, workgroup=2),)), "must be the first"),
        (Schedule((axis("oh", vector=2, register=2),)), "must be the last"),
        (Schedule((axis("oh", vector=3),)), "1, 2, 4, 8 or 16"),
        (Schedule((axis("oh", register=2, serial=2),)), "must come before"),
        (Schedule((axis("oh", invocation=512),)), "512, but swiftshader allows 256"),
        (Schedule((axis("oh", subgroup=2, invocation=3),)), "subgroup size of swiftshader, 4"),
        (Schedule((axis("oh", register=128), axis("ow", register=128))), "limit is 8192"),
        (Schedule((axis("kh", workgroup=2), axis("ic", workgroup=2))), "only one reduction"),
        (Schedule((Axis(("oh",), (Factor(Role.SERIAL, 4),), 5),)), "limit=5 must be from 1 to 4"),
        (Schedule(pack=(0,)), "operand 0 must be a constant"),
        (Schedule(stage=(2,)), "no operand 2"),
        (Schedule(prefetch=True), "prefetch needs an operand"),
        (Schedule((LANES,), broadcast=(1,)), "differs between lanes of oc"),
        (Schedule((LANES,), broadcast=(0,), stage=(0,)), "only one of"),
        (Schedule((axis(("oh", "ow"), invocation=4),), halo=(0,)), "no box along the fused"),
        (Schedule((axis("oc", fragment=8),), stage=(0, 1)), "three axes"),
        (
            Schedule((axis("oc", invocation=256, register=8), axis("ic", serial=8)), stage=(1,)),
            "bytes of shared memory, but swiftshader allows 32,768",
        ),
    ],
)
def test_refusals(schedule, message):
    with pytest.raises(ConfigError, match=message) as caught:
        steps(layer(), schedule)
    assert "conv_2d" in str(caught.value)


def test_subgroups_need_a_known_size():
    with pytest.raises(ConfigError, match="no fixed subgroup size"):
        steps(layer(), Schedule((LANES,)), "vulkan-baseline")


def test_a_schedule_survives_json():
    schedule = Schedule(
        (axis(("oh", "ow"), workgroup=3, register=2), LANES), (1,), (0,), chain=True
    )
    assert Schedule.from_json(schedule.to_json()) == schedule
    limited = Schedule((Axis(("oh",), (Factor(Role.SERIAL, 4),), limit=3),))
    assert Schedule.from_json(limited.to_json()) == limited


@pytest.mark.parametrize(
    ("data", "field"),
    [
        ([], "the schedule"),
        ({"tiles": []}, "no field 'tiles'"),
        ({"axes": [{"factors": []}]}, r"axes\[0\].loops"),
        ({"axes": [{"loops": ["oh"], "factors": [["thread", 4]]}]}, r"axes\[0\].factors\[0\]"),
        ({"axes": [{"loops": ["oh"], "factors": [["register", 4.5]]}]}, "whole number"),
        ({"axes": [{"loops": ["oh"], "limit": "3"}]}, r"axes\[0\].limit"),
        ({"pack": [True]}, "pack"),
        ({"peel": 1}, "peel"),
    ],
)
def test_malformed_json_names_the_field(data, field):
    with pytest.raises(ConfigError, match=field):
        Schedule.from_json(data)
