"""The float ops of the domain com.microsoft that onnxruntime's optimiser writes into CNNs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx.defs import OpSchema

from iree_spv.frontend.layers import activations, algebra, movement
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, require, widened
from iree_spv.frontend.onnx.converters import network
from iree_spv.frontend.onnx.converters.elementwise import FORMULAS
from iree_spv.frontend.onnx.node import Call, converts, declare
from iree_spv.sizes import same_shape

_KIND = OpSchema.AttrType
_FLOATS = {"T": ["float16", "bfloat16", "float", "double"]}
_STANDARD = ["Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Softplus", "Softsign"]
_STANDARD += ["Sigmoid", "HardSigmoid", "HardSwish"]
# A function, then how many parameters it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], int]] = {
    **{op: (FORMULAS[op][0], len(FORMULAS[op]) - 1) for op in _STANDARD},
    "Tanh": (lambda x: x.call("tanh"), 0),
    "Clip": (Scalar.clamp, 2),
    "": (lambda x: x, 0),
}
_FUSED_CONV = declare(
    "com.microsoft.FusedConv",
    {"X": "T", "W": "T", "B?": "T", "Z?": "T"},
    _FLOATS,
    {
        "activation": _KIND.STRING,
        "activation_params": _KIND.FLOATS,
        "auto_pad": "NOTSET",
        "group": 1,
    }
    | dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"), _KIND.INTS),
)
_FUSED_GEMM = declare(
    "com.microsoft.FusedGemm",
    {"A": "T", "B": "T", "C?": "T"},
    _FLOATS,
    {"activation": _KIND.STRING, "alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}
    | {f"activation_{name}": _KIND.FLOAT for name in ("alpha", "beta", "gamma")},
)
_FUSED_MATMUL = declare(
    "com.microsoft.FusedMatMul",
    {"A": "T", "B": "T"},
    _FLOATS,
    {"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0},
)


@converts(_FUSED_CONV)
def fused_conv(
    call: Call, x: Value, weight: Value, bias: Value | None = None, summand: Value | None = None
) -> Value:
    result = network.conv(call, x, weight, bias)
    if summand:
        require(same_shape(summand.shape, result.shape), f"Z must be {result}, not {summand}")
        result = apply(Scalar.__add__, result, summand)
    return _activated(call, result, call.get("activation_params", ()))


@converts(_FUSED_GEMM)
def fused_gemm(call: Call, a: Value, b: Value, c: Value | None = None) -> Value:
    given = [call.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")]
    return _activated(call, network.gemm(call, a, b, c), [x for x in given if x is not None])


@converts(_FUSED_MATMUL)
def fused_matmul(call: Call, a: Value, b: Value) -> Value:
    def arranged(x: Value, side: str) -> Value:
        rows_first, swaps = call.get(f"transBatch{side}"), call.get(f"trans{side}")
        axes = list(range(x.rank))
        if rows_first and x.rank > 2:
            axes = [*axes[1:-1], 0, axes[-1]]
        return movement.transpose(x, [*axes[:-2], *axes[-2:][::-1]] if swaps else axes)

    left, right, alpha = arranged(a, "A"), arranged(b, "B"), call.get("alpha")
    if alpha == 1:
        return algebra.matmul(left, right)
    product = algebra.matmul(widened(left), widened(right))
    return apply(lambda element: element * alpha, product, dtype=a.dtype)


@converts(declare("com.microsoft.QuickGelu", {"X": "T"}, _FLOATS, {"alpha": 1.702}))
def quick_gelu(call: Call, x: Value) -> Value:
    return apply(lambda element: activations.silu(element, call.get("alpha")), x)


@converts(
    declare("com.microsoft.Gelu", {"X": "T"}, _FLOATS, {}),
    declare("com.microsoft.BiasGelu", {"A": "T", "B": "T"}, _FLOATS, {}),
    declare("com.microsoft.FastGelu", {"X": "T", "bias?": "T"}, _FLOATS, {}),
)
def gelu(call: Call, x: Value, bias: Value | None = None) -> Value:
    form = activations.gelu_tanh if call.op == "FastGelu" else activations.gelu
    return apply(lambda a, b: form(a + b), x, bias or x.filled(-0.0))


def _activated(call: Call, x: Value, parameters: Sequence[float]) -> Value:
    name = call.choice("activation", _ACTIVATIONS, "")
    function, count = _ACTIVATIONS[name]
    require(len(parameters) >= count, f"the activation {name} needs {count} parameters")
    return apply(lambda element: function(element, *parameters[:count]), x) if name else x
