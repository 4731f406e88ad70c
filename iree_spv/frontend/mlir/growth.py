"""What MLIR's ops do with sizes, for a `Tracer`.

A scalar that varies is a constant of rank 0, which the tracer knows by its identity. `element`
stops every op that would read one, but those that are permitted to here.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from iree_spv.frontend.mlir.body import Body
from iree_spv.frontend.mlir.ops import OPS
from iree_spv.frontend.mlir.site import Binding, Datum, Site, as_tensor, contents, known
from iree_spv.frontend.sizes import TRACER, Size, Tracer, Unproven
from iree_spv.ir import build
from iree_spv.ir.graph import Constant, Tensor

_MEASURING = ("tensor.dim", "hal.buffer_view.dim")
_MAKING = {"tensor.empty", "tensor.splat", "linalg.init_tensor", "bufferization.alloc_tensor"}
_MAKING |= {"memref.alloc", "memref.alloca"}


def read(site: Site) -> list[Binding]:
    """An op's results."""
    if not (tracer := TRACER.get(None)):
        return _read(site)
    try:
        return _traced(site, tracer)
    except Unproven as failure:
        layer = f"{site.op.name} at {site.op.place.location}"
        raise Unproven(failure.layer or layer, failure.reason) from None
    finally:
        tracer.permitted = ()


def _read(site: Site) -> list[Binding]:
    made = OPS[site.op.name].read(site)
    return list(made) if isinstance(made, Sequence) else [made]


def _traced(site: Site, tracer: Tracer) -> list[Binding]:
    name, operands = site.op.name, [contents(binding) for _, binding in site.remaining]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    extents = {x: tracer.extents(x) for x in tensors}
    varying = {x: found for x in tensors if (found := tracer.contents(x))}

    def size(datum: Datum) -> Size:
        value = known(datum)
        assert value is not None
        return (
            varying[datum][0]
            if isinstance(datum, Tensor) and datum in varying
            else Size.of(value.value)
        )

    def holding(result: Binding, sizes: Sequence[Size]) -> list[Binding]:
        if not any(it.varies for it in sizes):
            return [result]
        tracer.declare_contents(made := as_tensor(contents(result)), sizes)
        return [made]

    is_known = all(isinstance(x, Constant) or known(x) for x in operands)
    is_scalar = name.startswith(("arith.", "math.", "affine.")) and not any(
        x.shape for x in operands
    )
    if varying and is_known and is_scalar:
        return _computed(site, tracer, [as_tensor(x) for x in operands])
    if name in _MEASURING:
        (result,) = _read(site)
        axis = int(size(operands[1]).value) if name == "tensor.dim" else site.integer("index")
        return holding(result, [extents[tensors[0]][axis]]) if operands[0] in tensors else [result]
    if varying and is_known and name == "tensor.from_elements":
        tracer.permitted = varying
        return holding(_read(site)[0], [size(x) for x in operands])
    if is_known and name == "tensor.extract" and varying.keys() == {operands[0]} and not site.body:
        tracer.permitted = varying
        (result,) = _read(site)
        table = np.array(varying[tensors[0]]).reshape(tensors[0].shape)
        return holding(result, [table[tuple(int(size(x).value) for x in operands[1:])]])
    if name in _MAKING:
        tracer.permitted = varying
        (result,) = _read(site)
        given = iter(operands[name == "tensor.splat" :])
        shape = [size(next(given)) if n is None else Size.of(n) for n in site.type.shape or ()]
        tracer.declare_extents(as_tensor(contents(result)), shape)
        return [result]
    if OPS[name].sized or name == "tensor.reshape":
        # The graph shows such numbers, but only in ops that are followed along their axes.
        if _axes(varying) - _axes(extents):
            raise Unproven
        tracer.permitted = varying
    results = _read(site)
    if name.startswith("linalg."):  # Some readers take no more than the shape from the outs.
        for result, output in zip(results[::-1], operands[::-1], strict=False):
            if (
                isinstance(result, Tensor)
                and isinstance(output, Tensor)
                and result.shape == output.shape
            ):
                tracer.declare_extents(result, extents[output])
    return results


def _axes(sizes: dict[Tensor, list[Size]]) -> set[int]:
    """The image's axes with which any of these vary."""
    return {k for own in sizes.values() for it in own for k, rate in enumerate(it.rates) if rate}


def _computed(site: Site, tracer: Tracer, operands: Sequence[Tensor]) -> list[Binding]:
    """A scalar op is read as the body of an op of rank 0, which the tracer can evaluate."""
    inputs = [build.broadcast_access(x, ()) for x in operands]
    body = Body.filling((), [result.type.dtype for result in site.op.results], *inputs)
    formulas = _read(Site(site.op, body.arguments[: len(inputs)], site.frame, body))
    op = body.finish(site.op.name, [body.scalar(contents(x)) for x in formulas])
    tracer.permitted = operands
    results = [as_tensor(contents(x)) for x in _read(site)]
    for constant, computed in zip(results, op.results, strict=True):
        tracer.declare_copy(constant, computed)
    return [*results]
