"""Every program of tests/cases, on every driver, through the public API."""

import pytest

import iree_spv
from iree_spv.runtime import Executable
from tests.support import cases


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    """So that an element that no kernel writes cannot be right by luck."""
    run = Executable.run

    def poison_then_run(self, *arguments, **keywords):
        self.poison()
        return run(self, *arguments, **keywords)

    monkeypatch.setattr(Executable, "run", poison_then_run)


def check(name, **options):
    path, inputs, expected = cases.load(name)
    with iree_spv.compile(path, **options) as program:
        results = program(*inputs)
    for pair in zip(results if len(expected) > 1 else [results], expected, strict=True):
        cases.assert_close(*pair)


@pytest.mark.parametrize("name", cases.NAMES)
def test_case(name, device):
    check(name, device=device)


@pytest.mark.parametrize("name", cases.NAMES)
def test_case_within_the_least_limits_of_vulkan(name, swiftshader):
    check(name, device=swiftshader, target="vulkan-baseline")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", cases.NAMES)
def test_case_with_winograd(name, device):
    check(name, device=device, winograd="all")
