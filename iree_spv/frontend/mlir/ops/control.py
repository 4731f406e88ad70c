"""Constants, calls, assertions, branches, and the ops that only hand a value on."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend import extents
from iree_spv.frontend.mlir.ops.scalar import elementwise
from iree_spv.frontend.mlir.site import (
    Binding,
    Datum,
    Site,
    Table,
    contents,
    known,
    measured,
    require,
)
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Input

OPS = Table()
CALLS = ("func.call", "util.call")


@OPS.reads("arith.constant util.unfoldable_constant flow.tensor.constant", "{} CONSTANT {}")
@OPS.reads("flow.tensor.dynamic_constant", "{} CONSTANT {} -> RETYPE")
def _constant(site: Site) -> Datum:
    value = site.frame.constant(site.attribute("value"))
    return _hidden(value) if site.op.name == "util.unfoldable_constant" else value


@OPS.reads("util.global.load", "?( immutable )? @global {} : R")
@OPS.reads("ml_program.global_load_const", "@global : R {}")
def _load(site: Site) -> Datum:
    return site.frame.global_value(site.word("global"))


@OPS.reads("util.global.store", "% , @global {} : T0")
def _store(site: Site) -> Sequence[Datum]:
    require(site.body is None, "a region cannot store to a global; expected it to yield")
    site.frame.set_global(site.word("global"), site.take())
    return ()


@OPS.reads(" ".join(CALLS), "@callee ( %* ) {} : F")
def _call(site: Site) -> Sequence[Binding]:
    arguments = [site.binding() for _ in site.op.operands]
    return site.frame.call(site.word("callee"), arguments, site.body)


@OPS.reads("cf.assert", "% , @msg {}")
def _assert(site: Site) -> Sequence[Datum]:
    condition, message = site.scalar(DType.i1), site.word("msg")[:200]
    holds: bool | None
    if value := measured(condition):
        holds = extents.demand(value)
    else:
        holds = site.body.always(condition) if site.body and isinstance(condition, Expr) else None
    if holds is None:
        raise SourceError(
            f"the assertion {message!r} depends on the data, and a shader cannot stop on it; "
            "check the inputs beforehand and remove it"
        )
    require(holds, f"the assertion {message!r} fails")
    return ()


@OPS.reads("scf.if", "% ?( -> R* )? REGION ?( else REGION )? {}")
def _if(site: Site) -> Sequence[Binding]:
    """Only the branch that is taken, where that is known; otherwise both, and a select."""
    condition, types = site.scalar(DType.i1), [result.type for result in site.op.results]
    regions = site.op.regions
    require(len(regions) in ((2,) if types else (1, 2)), "expected a then and an else region")
    for region in regions:
        fits = not region.arguments and [value.type for value in region.yielded] == types
        require(fits, "expected each region to yield the types of the results")
    if taken := known(condition) if site.body else measured(condition):
        chosen = regions[not extents.as_size(taken) :][:1]
        return site.frame.run(chosen[0], (), site.body) if chosen else ()
    branches = [map(contents, site.frame.speculate(region, site.body)) for region in regions]
    return [
        elementwise(site, [condition, *pair], [declared], expr.select)[0]
        for declared, *pair in zip(types, *branches, strict=True)
    ]


@OPS.reads("util.optimization_barrier", "{} %* : T* LIKE", folds=True)
def _barrier(site: Site) -> Sequence[Datum]:
    return [_hidden(datum) for datum in site.take_all()]


def _hidden(datum: Datum) -> Datum:
    """A copy that constant folding leaves alone, so that what follows runs on the device."""
    if isinstance(datum, Expr | Input) or not datum.shape:
        return datum
    source = Access(datum, build.point(datum.shape))
    return build.compute("util.optimization_barrier", datum.shape, [source], lambda value: value)


@OPS.reads("iree_tensor_ext.compute_barrier.start", "% : T0 ?( { %* } )? -> R {}")
@OPS.reads("iree_tensor_ext.compute_barrier.end", "% : T0 ?( { %* } )? -> R {}")
@OPS.reads("util.assume.int", "ASSUMED : T* LIKE {}", folds=True)
@OPS.reads("hal.tensor.barrier", "join ( %* : T* ) LIKE => % : TYPE {}")
@OPS.reads("flow.tensor.tie_shape", "%* : T* LIKE ?( { %* } )? {}")
@OPS.reads("hal.tensor.export", '% ?( " )? : T0 ?( { %* } )? -> R {}')
@OPS.reads("hal.tensor.import", '?( wait SKIP => )? % ?( " )? : T0 -> R ?( { %* } )? {}')
def _same(site: Site) -> Sequence[Datum]:
    """IREE's entry points take and give buffer views, which here are tensors all along."""
    return site.take_all()[: len(site.op.results)]
