"""One bundle for several targets: a variant for each, with the shaders and weights stored once."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from iree_spv import compiler
from iree_spv.bundle.model import Bundle, DispatchCommand, Shader
from iree_spv.choose.tuned import user_files
from iree_spv.errors import CompileWarning, Error, RangeError
from iree_spv.ir import expr
from iree_spv.ir.graph import Graph
from iree_spv.target import Target
from iree_spv.variants.gathers import Gather, gathers_of
from iree_spv.variants.processes import each_result
from iree_spv.variants.store import Store


@expr.without_collections()
def compile_variants(
    graph: Graph,
    targets: Sequence[Target],
    options: compiler.Options,
    finish: Callable[[Bundle, Target], Bundle],
) -> Bundle:
    """`finish` completes the bundle of each target."""
    if len(targets) == 1:
        return finish(compiler.compile_graph(graph, targets[0], options), targets[0])

    files = [(it, {entry.target for entry in it.entries}) for it in user_files(options.configs)]
    for file, names in files:
        if names and names.isdisjoint(it.name for it in targets):
            wanted = ", ".join(sorted(names))
            message = f"no entry of {file.name!r} applies: add {wanted} to the targets"
            warnings.warn(message, CompileWarning, stacklevel=2)

    def variant(target: Target) -> tuple[Bundle, list[Gather]]:
        configs = [file for file, names in files if target.name in names]
        own = replace(options, progress=None, configs=configs)
        if observer := options.observer:
            own = replace(own, observer=lambda it, text: observer(f"{it} for {target.name}", text))
        try:
            plan = compiler.plan(graph, target, own)
            bundle = finish(compiler.linked(graph, plan, own), target)
        except Error as error:
            if not isinstance(error, RangeError):  # It has a sentence of its own.
                error.args = (f"for the target {target.name}: {error}",)
            raise
        empty = tuple(replace(it, data=None) for it in bundle.buffers)
        return replace(bundle, buffers=empty), list(gathers_of(bundle, plan.launches, target))

    # A user's functions must run in the user's process, where they may keep notes.
    in_turn = bool(options.observer or options.strategy or callable(options.winograd))
    store, shaders, variants = Store(), dict[object, Shader](), []
    if options.progress:
        options.progress(0, len(targets))
    for bundle, gathers in each_result(variant, targets, in_turn):
        variants.append(store.with_packing(_with_shared(bundle, shaders), gathers))
        if options.progress:
            options.progress(len(variants), len(targets))
    first, *others = store.complete(variants)
    return replace(first, alternatives=tuple(others))


def _with_shared(bundle: Bundle, known: dict[object, Shader]) -> Bundle:
    """Its shaders become the known ones that equal them, or get its target in their names."""

    def shared(dispatches: Sequence[DispatchCommand]) -> tuple[DispatchCommand, ...]:
        return tuple(replace(it, shader=shaders[it.shader]) for it in dispatches)

    prefix = re.sub(r"^(?![a-z])|[^a-z0-9]", "_", bundle.target.lower())[:40]
    taken = {it.name for it in known.values()}
    while any(f"{prefix}_{it.name}" in taken for it in bundle.shaders):
        prefix += "2"
    shaders = {
        it: known.setdefault((it.spirv, it.subgroup_size), replace(it, name=f"{prefix}_{it.name}"))
        for it in bundle.shaders
    }
    copies = bundle.copies and replace(bundle.copies, dispatches=shared(bundle.copies.dispatches))
    return replace(bundle, dispatches=shared(bundle.dispatches), copies=copies)
