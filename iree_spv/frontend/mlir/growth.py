"""What MLIR's ops do with sizes, for a `Tracer`.

A scalar that varies is a constant of rank 0, which the tracer knows by its identity. `element`
stops every op that would read one, but those that are permitted to here. A body captures it.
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
_AFTER_THE_FIRST = ("tensor.dim", "tensor.extract", "tensor.splat")  # Where their sizes begin.
_SCALAR = ("arith.", "math.", "affine.")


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
    folds = varying and all(isinstance(x, Constant) or known(x) for x in operands)
    if folds and name.startswith(_SCALAR) and not any(x.shape for x in operands):
        return _computed(site, tracer, [as_tensor(x) for x in operands])
    is_element = folds and name == "tensor.extract" and list(varying) == operands[:1]
    is_list = folds and name == "tensor.from_elements"
    # The graph shows a slice's numbers, but only if the op is followed along their axes.
    is_shown = (OPS[name].sized or name == "tensor.reshape") and _axes(varying) <= _axes(extents)
    if name in _MAKING or is_element or is_list or (is_shown and name not in _MEASURING):
        tracer.permitted = varying
    results = _read(site)
    sizes = (_size(x, tracer) for x in operands[name in _AFTER_THE_FIRST :])
    if name in _MEASURING:
        axis = int(next(sizes).value) if name == "tensor.dim" else site.integer("index")
        return _holding(results[0], [tracer.extents(as_tensor(operands[0]))[axis]], tracer)
    if is_element:
        table = np.array(varying[tensors[0]]).reshape(tensors[0].shape)
        return _holding(results[0], [table[tuple(int(it.value) for it in sizes)]], tracer)
    if is_list:
        return _holding(results[0], list(sizes), tracer)
    if name in _MAKING:
        shape = [next(sizes) if n is None else Size.of(n) for n in site.type.shape or ()]
        tracer.declare_extents(as_tensor(contents(results[0])), shape)
    elif name.startswith("linalg."):  # Some readers take no more than the shape from the outs.
        for result, output in zip(results[::-1], tensors[::-1], strict=False):
            if isinstance(result, Tensor) and result.shape == output.shape:
                tracer.declare_extents(result, extents[output])
    return results


def _size(scalar: Datum, tracer: Tracer) -> Size:
    if isinstance(scalar, Tensor) and (found := tracer.contents(scalar)):
        return found[0]
    value = known(scalar)
    assert value is not None  # The op's reader has taken it as a size.
    return Size.of(value.value)


def _holding(result: Binding, sizes: Sequence[Size], tracer: Tracer) -> list[Binding]:
    if any(it.varies for it in sizes):
        result = as_tensor(contents(result))
        tracer.declare_contents(result, sizes)
    return [result]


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
    numbers = _read(Site(site.op, operands, site.frame, None))
    site.remaining.clear()
    results = [as_tensor(contents(x)) for x in numbers]
    for constant, computed in zip(results, op.results, strict=True):
        tracer.declare_copy(constant, computed)
    return [*results]
