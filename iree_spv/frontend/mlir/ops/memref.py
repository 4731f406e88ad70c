"""The ops that allocate, view, fill and read memrefs. Structured ops write theirs in `frame`."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.frontend.mlir.memory import Allocation, MemRef, Reshape, Slice
from iree_spv.frontend.mlir.ops import tensor
from iree_spv.frontend.mlir.site import Binding, Site, Table, alike, as_tensor, require
from iree_spv.ir.graph import Empty

OPS = Table()

_FLAGS = "?( restrict )? ?( writable )? ?( read_only )?"


@OPS.reads("memref.alloc memref.alloca", "( %* ) ?( alignment = DIM )? {} : R", sized=True)
def _allocate(site: Site) -> Binding:
    return MemRef(Allocation(Empty(site.shape(), site.type.dtype)))


@OPS.reads("memref.dealloc", "% {} : T0")
def _deallocate(site: Site) -> Sequence[Binding]:
    site.view()
    return ()


@OPS.reads("memref.get_global", "@name : R {}")
def _global(site: Site) -> Binding:
    contents = as_tensor(site.frame.global_value(site.word("name")))
    return MemRef(Allocation(contents, "a global, and a program keeps no state between calls"))


@OPS.reads("memref.cast memref.memory_space_cast", "% {} : T0 to R", folds=True)
@OPS.reads("memref.assume_alignment", "% , DIM {} : T0 R0", folds=True)
def _same(site: Site) -> Sequence[Binding]:
    return [site.view()][: len(site.op.results)]


@OPS.reads("memref.subview", tensor.OPS["tensor.extract_slice"].form, sized=True)
def _subview(site: Site) -> Binding:
    source = site.view()
    offsets, sizes, steps = tensor.slice_of(site, source.read())
    require(min(steps, default=1) > 0, "expected positive strides; reverse with an indexing map")
    shape = tensor.reduced_shape(site, sizes, site.type)
    return source.then(Slice(tuple(offsets), tuple(sizes), tuple(steps))).then(Reshape(shape))


@OPS.reads("memref.collapse_shape", tensor.OPS["tensor.collapse_shape"].form)
@OPS.reads("memref.expand_shape", tensor.OPS["tensor.expand_shape"].form, sized=True)
def _reshape(site: Site) -> Binding:
    source = site.view()
    site.remaining.appendleft((site.op.operands[0].type, source))
    twin = tensor.OPS[site.op.name.replace("memref", "tensor")].read(site)
    assert not isinstance(twin, Sequence)
    return source.then(Reshape(twin.shape))


@OPS.reads("memref.copy", "% , % {} : T0 to T1")
def _copy(site: Site) -> Sequence[Binding]:
    source, target = site.view(), site.view()
    require(alike(source, target), f"expected one type, found {source} and {target}")
    require(source == target or not source.may_overlap(target), "the two memrefs overlap")
    site.write(target, source.read())
    return ()


@OPS.reads("memref.store", "% , % [ %* ] {} : T1")
def _store(site: Site) -> Sequence[Binding]:
    value, target = site.tensor(), site.view()
    site.write(target, tensor.inserted(site, value, target.read()))
    return ()


@OPS.reads("bufferization.to_tensor", f"% {_FLAGS} {{}} : T0 AS_TENSOR ?( to RETYPE )?", folds=True)
def _to_tensor(site: Site) -> Binding:
    return site.tensor()


@OPS.reads("bufferization.to_buffer", f"% {_FLAGS} {{}} : R ?( to RETYPE )?", folds=True)
def _to_buffer(site: Site) -> Binding:
    return MemRef(Allocation(site.tensor(), "the buffer of a tensor, which is undefined"))


@OPS.reads("bufferization.materialize_in_destination", f"% in {_FLAGS} % {{}} : F")
def _materialize(site: Site) -> Sequence[Binding]:
    source = site.tensor()
    target = site.tensor() if site.op.results else site.view()
    fits = alike(source, target)
    require(fits, f"expected a destination like {source}, found {target}")
    if not isinstance(target, MemRef):
        return [source]
    site.write(target, source)
    return ()
