"""Modules, exported programs and torch.compile give PyTorch's own results."""

import copy
import pickle

import numpy as np
import pytest

import iree_spv
from iree_spv import api, ops
from iree_spv.errors import InputError, SourceError
from tests.support import needs
from tests.support.ranges import ranges_of

torch = needs.module("torch")
needs.module("onnxscript")
nn, assert_close = torch.nn, torch.testing.assert_close

torch.manual_seed(0)
X = torch.randn(1, 3, 8, 8)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU(True)
        )
        self.body[1].running_mean.normal_()

    def forward(self, image, guide):
        y = self.body(image)
        return {"features": y, "others": (y.mean(1), image - 2 * guide)}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_module_takes_and_gives_tensors(swiftshader):
    module = TwoHeads()
    with pytest.warns(iree_spv.CompileWarning, match="training mode"):
        program = iree_spv.compile(module, example_inputs=(X, X), device=swiftshader)
    assert all(part.training for part in module.modules())
    guide = torch.randn(X.shape, requires_grad=True)
    expected = module.eval()(X, guide)
    assert_close(program(X, guide), expected)
    assert_close(program(guide=guide, image=X.to(memory_format=torch.channels_last)), expected)
    for other in (copy.deepcopy(program), pickle.loads(pickle.dumps(program))):
        assert_close(other(X, guide), expected)
    assert isinstance(program(X.numpy(), X.numpy())["features"], np.ndarray)
    with pytest.raises(InputError, match="is no array"):
        program(X, X.to("meta"))


def test_an_exported_program_keeps_its_dynamic_dimensions(swiftshader):
    module = nn.Conv2d(3, 2, 3).eval()
    sizes = [dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)]
    exported = torch.export.export(module, (torch.randn(1, 3, 9, 12),), dynamic_shapes=sizes)
    program = iree_spv.compile(exported, device=swiftshader)
    for x in (X, torch.randn(1, 3, 5, 11)):
        assert_close(program(x), module(x))


def test_patches_are_checked_against_the_module_at_any_size(swiftshader):
    def through(shrink):
        module = Function(lambda x: x + nn.functional.interpolate(shrink(x), size=x.shape[2:]))
        return module, iree_spv.compile(
            module, example_inputs=X, patch=(12, 12), device=swiftshader
        )

    module, program = through(lambda x: nn.functional.max_pool2d(x, 3, 2, 1))
    x = torch.randn(1, 3, 20, 34)
    assert_close(program(x), module(x))
    with pytest.raises(SourceError, match=r"cannot be cut .* only where .*x.shape\[2\]"):
        through(lambda x: nn.functional.adaptive_avg_pool2d(x, 4))
    with pytest.raises(SourceError, match=r"only where x.shape\[3\] <= 4000"):
        through(lambda x: x if x.shape[3] > 4000 else -x)
    with pytest.raises(SourceError, match=r"only where Ne\(x.shape\[2\], 1080\)"):
        through(lambda x: x if x.shape[2] == 1080 else -x)


def test_patches_need_an_exported_programs_guards_to_hold_at_every_size():
    def patched(function, dimension=torch.export.Dim.DYNAMIC):
        sizes = [dict.fromkeys((2, 3), dimension)]
        exported = torch.export.export(Function(function), (X,), dynamic_shapes=sizes)
        return iree_spv.compile(exported, patch=(8, 8), target="swiftshader").patching

    assert patched(lambda x: nn.functional.max_pool2d(x, 2)).stride == (2, 2)
    with pytest.raises(SourceError, match=r"cannot be cut .* only where .*1080"):
        patched(lambda x: x if x.shape[2] == 1080 else -x)
    with pytest.raises(SourceError, match="only at the example's size"):
        patched(torch.relu, torch.export.Dim.STATIC)


def test_an_exported_program_refuses_sizes_that_would_take_another_branch(swiftshader):
    module = Function(lambda x: x + 1 if x.shape[1] % 4 else x * 2)
    sizes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    exported = torch.export.export(module, (torch.ones(2, 8),), dynamic_shapes=sizes)
    program, x = iree_spv.compile(exported, device=swiftshader), torch.randn(1, 12)
    assert_close(program(x), module(x))
    with pytest.raises(InputError, match=r"assumes that .* wrong for inputs of 2x9"):
        program(torch.ones(2, 9))


def test_a_module_takes_a_range(swiftshader):
    def blocks(x):
        half = nn.functional.interpolate(x, scale_factor=0.5, recompute_scale_factor=True)
        return nn.functional.pixel_unshuffle(x, 2).mean(1, keepdim=True) * half

    module, side = Function(blocks), iree_spv.Dim(3, 40)
    shapes = {"x": (iree_spv.Dim(1, 3), 3, side, side)}
    program = iree_spv.compile(module, example_inputs=X, shapes=shapes, device=swiftshader)
    for x in (torch.randn(1, 3, 4, 40), torch.randn(3, 3, 22, 6)):
        assert_close(program(x), module(x))
    with pytest.raises(InputError, match="20 and 22"):
        program(torch.randn(1, 3, 21, 8))


def test_a_range_keeps_to_the_branch_that_was_traced():
    module = Function(lambda x: x * 2 if x.shape[1] % 4 or x.shape[1] > 30 else x + 1)
    sizes = [{1: torch.export.Dim.DYNAMIC}]
    exported = torch.export.export(module, (torch.ones(2, 8),), dynamic_shapes=sizes)
    model, _, _ = api.read_any(exported, None, None, None, [(2, iree_spv.Dim(2, 99))], (), (), ())
    assert ranges_of(api.graph_of(model)) == {"x.shape[1]": range(4, 29, 4)}


def test_bfloat16_and_examples_by_name(swiftshader):
    x = X.bfloat16()
    program = iree_spv.compile(Function(torch.relu), example_inputs={"x": x}, device=swiftshader)
    assert_close(program(x), x.relu())


def test_examples_by_name_keep_the_order_of_the_arguments(swiftshader):
    module, examples = TwoHeads().eval(), {"guide": X, "image": X}
    program = iree_spv.compile(module, example_inputs=examples, device=swiftshader)
    assert_close(program(X, -X), module(X, -X))


class AwkwardNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.max = nn.Parameter(torch.randn(8))

    def forward(self, image, Left, max, scale=2):
        return image, (Left - max * self.max) * scale


@pytest.mark.parametrize("is_exported", [False, True])
def test_inputs_have_the_names_of_the_arguments(is_exported, swiftshader):
    module, given = AwkwardNames(), {"max": X * 3, "image": X, "Left": -X}
    source, examples = module, given
    if is_exported:
        named = {"scale": 2, "max": X * 3, "Left": -X}
        source, examples = torch.export.export(module, (X,), named), None
    program = iree_spv.compile(source, example_inputs=examples, device=swiftshader)
    assert_close(program(**given), module(**given))


def test_parameters_are_values_for_ops(swiftshader):
    conv = nn.Conv2d(3, 2, 3)
    layer = ops.conv2d(ops.input(X.shape), conv.weight, conv.bias)
    result = iree_spv.compile(layer, device=swiftshader)(X.clone().requires_grad_())
    assert_close(torch.from_numpy(result), conv(X))


@pytest.mark.parametrize(
    ("source", "examples", "kind", "words"),
    [
        (nn.ReLU(), None, InputError, "needs example_inputs"),
        (nn.ReLU(), (3,), InputError, "example input 0 is a int"),
        (ops.input(2), (X,), InputError, "are for a torch.nn.Module"),
        (nn.Conv2d(5, 5, 1), X, SourceError, "cannot export .* channels"),
        (Function(lambda x: (x + 1, None)), X, SourceError, "only tensors"),
    ],
)
def test_what_cannot_be_exported_is_refused(source, examples, kind, words):
    with pytest.raises(kind, match=words):
        iree_spv.compile(source, example_inputs=examples, target="swiftshader")


def test_values_that_the_exporters_formulas_lose(swiftshader):
    def function(x):
        other, whole = x.flip(0), x.long() * 2**33 + 15
        return [
            *(x.log1p(), x.expm1(), torch.special.log1p(x), torch.special.expm1(x)),
            *(nn.functional.logsigmoid(x), x.logaddexp(x - 1), x.logaddexp2(x - 1)),
            *(x // 0.1, x // -0.3, x // other.trunc(), x.div(0.1, rounding_mode="floor")),
            *(whole.div(7, rounding_mode=mode) for mode in ("floor", "trunc", None)),
            *(whole // -7, whole // 0.5),
            *((x * 0).signbit(), x.signbit(), whole.signbit(), other.copysign(x * 0)),
        ]

    x = torch.tensor([-200, -90, -20, -1, -1e-8, 0, 1e-8, 1e-4, 0.5, 1, 20, 200])
    module = Function(function)
    with iree_spv.compile(module, example_inputs=(x,), device=swiftshader) as program:
        assert_close(program(x), function(x), rtol=1e-5, atol=1e-30, equal_nan=True)


def test_an_op_whose_exported_formula_overflows_is_refused():
    with pytest.raises(SourceError, match="formula for logcumsumexp overflows"):
        iree_spv.compile(Function(lambda x: x.logcumsumexp(0)), example_inputs=(X,))
