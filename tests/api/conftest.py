import pytest

from iree_spv import compiler


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that reach the compiler."""
    graphs, compile_graph = [], compiler.compile_graph
    monkeypatch.setattr(
        compiler, "compile_graph", lambda *given: graphs.append(given[0]) or compile_graph(*given)
    )
    return graphs
