"""torch.compile behaves as eager PyTorch does: on the device, or else with a warning."""

import copy
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

import iree_spv
from iree_spv import api
from iree_spv.errors import InputError
from tests.api.test_pytorch import TwoHeads, X, assert_close, nn, torch

pytestmark = pytest.mark.filterwarnings("error::iree_spv.CompileWarning")


@pytest.fixture
def programs(monkeypatch):
    made, compile_once = [], api.compile
    monkeypatch.setattr(
        api, "compile", lambda *a, **k: made.append(compile_once(*a, **k)) or made[-1]
    )
    return made


@pytest.fixture
def compile_with_backend(swiftshader):
    """By the entry point as the project declares it, which an installed copy may predate."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    group = "torch_dynamo_backends"
    backend = metadata.EntryPoint("", project["entry-points"][group]["iree_spv"], group).load()
    yield lambda module, **settings: torch.compile(
        module, backend=backend, **settings or {"options": {"device": swiftshader}}
    )
    torch.compiler.reset()


def test_torch_compile_follows_shapes_and_weights(compile_with_backend, programs):
    module = TwoHeads().eval()
    compiled = compile_with_backend(module)
    for _ in range(2):
        assert_close(compiled(X, -X), module(X, -X))
    assert len(programs) == 1 and repr(programs[0]).count("f32") == 2  # The weights are constants.
    module.body[0].weight.data.mul_(2)
    assert_close(compiled(X, -X), module(X, -X))
    larger = torch.randn(1, 3, 9, 10)
    assert_close(compiled(larger, -larger), module(larger, -larger))
    assert len(programs) == 3


def test_torch_compile_takes_and_gives_python_numbers(compile_with_backend):
    def function(x, scale):
        return x.shape[0] + 1, x * scale

    compiled = compile_with_backend(function)
    for size, scale in ((2, 1.5), (3, 2.5), (3, 0.25)):
        x = torch.randn(size)
        assert_close(compiled(x, scale), function(x, scale))


def test_torch_compile_answers_settings_that_it_does_not_know(compile_with_backend):
    with pytest.raises(InputError, match=r"no option 'presicion'.*'precision'"):
        compile_with_backend(lambda x: x + 1, options={"presicion": "f16"})(X)
    with pytest.warns(iree_spv.CompileWarning, match="mode='max-autotune'"):
        assert_close(compile_with_backend(lambda x: x + 2, mode="max-autotune")(X), X + 2)


def assert_like_eager(compiled, function, make_inputs):
    """The values, layouts, sharing and autograd state of the results and of the inputs after."""

    def run(it):
        torch.manual_seed(0)
        inputs = make_inputs()
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            tensors, mode = [*it(*inputs), *inputs], torch.is_grad_enabled()
        memory = [x.untyped_storage().data_ptr() for x in tensors]
        layouts = [(x.stride(), x.storage_offset(), x.is_inference()) for x in tensors]
        states = [(x.requires_grad, x.is_leaf) for x in tensors]
        return tensors, (mode, layouts, states, [memory.index(x) for x in memory])

    (actual, facts), (expected, eager_facts) = run(compiled), run(function)
    assert_close(actual, expected, equal_nan=True)
    assert facts == eager_facts


def views(x, row):
    y = x * 2
    y[:, 0] += row
    return y[:, 1:], y.t(), y, y.detach()[1], x[1:].t(), (row + 1)[:, None].expand(-1, 5), y[:0]


def writes(x, other):
    x[1:].mul_(other[:1])
    return x.relu_(), x[0], x + other


def grad_modes(x, other):
    with torch.no_grad():
        quiet, view = x * 2, x[0]
    results = quiet, view, x * other, other + 1, (x + 1).detach(), x.argmax(0)
    torch.set_grad_enabled(False)
    return results


def with_gaps():
    return torch.randn(6, 9)[1:4, ::2], torch.randn(1).expand(3)


def transposed():
    return torch.randn(4, 3).t(), torch.randn(3, 4)


def with_history():
    return torch.randn(3, 4, requires_grad=True) * 2, torch.randn(3, 4)


@pytest.mark.parametrize(
    ("function", "make_inputs", "mode"),
    [
        (views, with_gaps, torch.inference_mode),
        (views, lambda: (with_history()[0], torch.randn(3)), torch.enable_grad),
        (writes, transposed, torch.inference_mode),
        (writes, with_history, torch.enable_grad),
        (grad_modes, with_history, torch.enable_grad),
    ],
)
def test_effects_on_the_device(compile_with_backend, programs, function, make_inputs, mode):
    with mode():
        assert_like_eager(compile_with_backend(function), function, make_inputs)
    assert len(programs) == 1


def test_views_of_inputs_follow_their_offsets(compile_with_backend, programs):
    compiled, rows = compile_with_backend(lambda x: x[1:].t()), torch.randn(4, 3, 2)
    for x in rows:
        assert compiled(x).data_ptr() == x[1:].data_ptr()
    assert not programs


def test_channels_last_and_gradients(compile_with_backend):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh()).to(memory_format=torch.channels_last)
    x = X.to(memory_format=torch.channels_last).requires_grad_()
    found = []
    for function in (compile_with_backend(module), module):
        y = function(x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        found.append((y, slope, torch.autograd.grad(slope.square().sum(), module[0].weight)))
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert found[0][0].stride() == found[1][0].stride()


def test_weights_are_compared_by_their_bits(compile_with_backend, programs):
    module = nn.Module()
    module.register_buffer("weight", torch.tensor([float("nan"), 0.0]))
    compiled = compile_with_backend(lambda x: x / module.weight)
    for count, last in ((1, 0.0), (1, 0.0), (2, -0.0)):
        module.weight[1] = last
        assert_close(compiled(torch.ones(2)), 1 / module.weight, equal_nan=True)
        assert len(programs) == count


EMBEDDING = nn.Embedding(3, 2)


def lookups(x, *k):
    with torch.no_grad():
        rows = x[:, k[0]]
    x.add_(1)
    return [
        *(rows, x.gather(1, k[1][None]), EMBEDDING(k[2]), x.index_select(1, k[3])),
        *(x.scatter(1, k[4][None], 1), x.index_put((k[5],), x[:1]), nn.functional.one_hot(k[6], 4)),
        *(x.index_add(0, k[7], x[:1]), torch.tensor([7, -7]) // k[8]),
    ]


def test_every_call_raises_what_eager_pytorch_raises(compile_with_backend, programs):
    def inputs(position=0, value=-4):
        return [
            torch.randn(3, 4),
            *(torch.tensor([value if n == position else 2]) for n in range(9)),
        ]

    compiled = compile_with_backend(lookups)
    assert_like_eager(compiled, lookups, inputs)
    for fault in [(0, -5), *enumerate([4, -1, 3, -1, 4, 3, 4, 3, 0]), (2, 2**32)]:
        with pytest.raises(
            (IndexError, RuntimeError), match=r"(?i)index|indices|class|ZeroDivision"
        ):
            compiled(*inputs(*fault))
    assert_like_eager(compiled, lookups, inputs)
    assert len(programs) == 1 and torch.is_grad_enabled()


def in_bfloat16(x, other):
    with torch.autocast("cpu"):
        return [(x @ other.t()).float()]


def through_data(x, other):
    x.data.add_(other)
    return [x * 2]


def overlapping():
    whole = torch.randn(4, 4)
    return whole[:3], whole[1:]


@pytest.mark.parametrize(
    ("function", "make_inputs", "words"),
    [
        (lambda x, _: [x.as_strided((2, 2), (1, 2)) + 0], transposed, "lie in memory"),
        (lambda x, _: [(x * 2)[1].as_strided((2,), (1,), 0) + 0], transposed, "lie in memory"),
        (lambda x, _: [nn.functional.dropout(x)], transposed, "random numbers"),
        (lambda x, _: [x.add_(1) * 2], with_gaps, "has gaps"),
        (lambda x, y: [x.add_(1) * y], overlapping, "shares memory"),
        (lambda x, _: [(y := x + 1), y.view(torch.int32)], transposed, "only PyTorch"),
        (lambda x, y: [torch.complex(x, y)], transposed, "real numbers"),
        (lambda x, _: [torch.lgamma(x)], transposed, "cannot be compiled"),
        (in_bfloat16, transposed, "autocast"),
        (through_data, transposed, "in place"),
    ],
)
def test_the_rest_is_left_to_pytorch(compile_with_backend, function, make_inputs, words):
    with pytest.warns(iree_spv.CompileWarning, match=f"PyTorch runs a graph .*{words}"):
        assert_like_eager(compile_with_backend(function), function, make_inputs)


def test_training_and_autocast_are_left_to_pytorch(compile_with_backend):
    module = nn.BatchNorm2d(3)
    twin = copy.deepcopy(module)
    with pytest.warns(iree_spv.CompileWarning, match="call eval"):
        assert_close(compile_with_backend(module)(X), twin(X))
    assert_close(module.state_dict(), twin.state_dict())
    conv = nn.Conv2d(3, 2, 1)
    with torch.autocast("cpu"), pytest.warns(iree_spv.CompileWarning, match="autocast"):
        assert_close(compile_with_backend(conv)(X), conv(X))
