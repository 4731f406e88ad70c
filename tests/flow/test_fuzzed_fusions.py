"""The fuzzer's seeds reach every fusion."""

from collections import Counter
from contextlib import suppress

import pytest

from iree_spv import compiler
from iree_spv.choose.tuned import Tuned
from iree_spv.errors import LimitError
from iree_spv.flow.attention import is_attention
from iree_spv.flow.form import form_dispatches
from iree_spv.flow.fuse import fuse
from iree_spv.target import load_target
from tools.fuzz.cases import make_case

AMPERE = load_target("nvidia-ampere")


def is_padded(term):
    return term.op == "select" and term.args[2].op == "const"


def fusions_in(case):
    graph = compiler.rewrite(case.graph, case.options, Tuned(False, AMPERE))
    fused = fuse(graph, AMPERE)
    yield from ["concat in place"] * bool(fused.parts) + ["f16 storage"] * bool(fused.half)
    stored = Counter(tensor for group in fused.groups for tensor in set(group.stored))
    yield from ["consumer shared out"] * (max(stored.values(), default=0) > 1)
    for dispatch in form_dispatches(graph, AMPERE).dispatches:
        slots = Counter(write.slot for write in dispatch.writes)
        continues = any(it.initial.op == "accumulator" for it in dispatch.accumulators)
        found = {
            "pool": dispatch.pool_sizes,
            "pool beside the unpooled": dispatch.pool_sizes and len(slots) > 1,
            "overhanging pool": any(
                is_padded(o.value) for it in dispatch.later for o in it.operands
            ),
            "three sweeps": len(dispatch.earlier) > 1,
            "repeated stores": max(slots.values()) > 1,
            "phases": any(name.endswith("_phase") for name in dispatch.extents),
            "continued sum": continues,
            "second pass": dispatch.earlier and not continues and len(dispatch.regions) == 1,
            "map after statistics": len(dispatch.regions) == 1
            and not dispatch.passes[-1].accumulators
            and dispatch.accumulators,
            "chain": len(dispatch.regions) > 1 and not is_attention(dispatch),
            "attention": is_attention(dispatch),
            "gates of one product": len(dispatch.operands) > len(dispatch.accumulators) > 2,
            "padded channels": dispatch.real_extents,
        }
        yield from (name for name, is_there in found.items() if is_there)


@pytest.mark.filterwarnings("ignore::iree_spv.CompileWarning")
def test_a_few_hundred_seeds_draw_every_fusion():
    drawn = Counter()
    for seed in [*range(3, 400, 4), *range(1, 400, 7)]:
        with suppress(LimitError):
            drawn.update(set(fusions_in(make_case(seed))))
    assert len(drawn) == 16, drawn
