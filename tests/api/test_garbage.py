"""What compiling leaves behind."""

import gc
import weakref

import iree_spv
from iree_spv import compiler
from tests.support.programs import elementwise


def test_an_earlier_graph_is_freed_though_the_collector_seldom_runs(monkeypatch):
    seen, plan, thresholds = [], compiler.plan, gc.get_threshold()

    def noting(graph, *others):
        seen.append(weakref.ref(graph.ops[0]))
        return plan(graph, *others)

    monkeypatch.setattr(compiler, "plan", noting)
    gc.set_threshold(10**9)
    try:
        for _ in range(2):
            iree_spv.compile(elementwise(), target="vulkan-baseline", cache=False)
        assert seen[0]() is None
    finally:
        gc.set_threshold(*thresholds)
