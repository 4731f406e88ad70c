"""Find the part that each loop plays in a convolution, from the indexing maps alone.

The body is not looked at, so pooling classifies too. Rules and rewrites use this; the lowering
does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree_spv.index import Index
from iree_spv.ir.graph import Loop, StructuredOp


@dataclass(frozen=True)
class ConvolutionLoops:
    """Loop names by part, in the op's order; `filter` follows the order of `output_image`.

    The image is read at `output_image[i] * strides[i] + filter[i] * dilations[i]`.
    """

    batch: tuple[str, ...]  # Parallel; in the image, not in the filter.
    output_image: tuple[str, ...]  # Parallel; slides the window over the image.
    output_channel: tuple[str, ...]  # Parallel; in the filter, not in the image.
    filter: tuple[str, ...]  # Reduction; runs over the window.
    input_channel: tuple[str, ...]  # Reduction; any other.
    depth: tuple[str, ...]  # Parallel; in the image and in the filter.
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    image_operand: int = 0  # Which of the op's first two inputs is the image.

    def __str__(self) -> str:
        parts = {name: value for name, value in vars(self).items() if isinstance(value, tuple)}
        return " ".join(f"{name}=[{', '.join(map(str, value))}]" for name, value in parts.items())


def classify_loops(op: StructuredOp) -> ConvolutionLoops | str:
    """The parts of the op's loops, or the reason why it is no convolution.

    The first two inputs are the image and the filter, in either order. An op with one input is
    taken for a pooling over its reduction loops.
    """
    if not op.inputs or len(op.outputs) != 1:
        return "a convolution has an image to read and exactly one result"
    window = [loop.index for loop in op.loops if loop.is_reduction]
    first = op.inputs[0].indices
    second = op.inputs[1].indices if len(op.inputs) > 1 else window
    found = _classify_strictly(op, first, second)
    if isinstance(found, str) and len(op.inputs) > 1:
        swapped = _classify_strictly(op, second, first)
        return found if isinstance(swapped, str) else replace(swapped, image_operand=1)
    return found


def classify_indices(
    loops: Sequence[Loop], image: Sequence[Index], filter: Sequence[Index], output: Sequence[Index]
) -> ConvolutionLoops | str:
    """Classify by where each loop appears, or give the reason why one has no part.

    Indices may be shifted or divided, as they are after fusion. A matrix product comes out with
    no window: its rows are `batch`. A loop of extent 1 that has no part is left out.
    """
    in_image, in_filter, in_output = (
        frozenset().union(*(index.variables for index in indices))
        for indices in (image, filter, output)
    )
    for loop in loops:
        if loop.is_reduction and loop.name in in_output:
            return f"the reduction loop {loop.name} indexes the output"
        if loop.extent == 1:
            continue
        if not loop.is_reduction and loop.name not in in_output:
            return f"the parallel loop {loop.name} does not index the output"
        if loop.is_reduction and loop.name not in in_image & in_filter:
            return f"the reduction loop {loop.name} does not index both the image and the filter"
        if loop.name not in in_image | in_filter:
            return f"the loop {loop.name} indexes neither the image nor the filter"
    parallel = [loop.name for loop in loops if not loop.is_reduction]
    reductions = [x.name for x in loops if x.is_reduction and x.name in in_image & in_filter]
    image_only = [name for name in parallel if name in in_image - in_filter]
    windows: dict[str, tuple[str, Index]] = {}
    for name in image_only:
        for index in image:
            elsewhere = sum(not index.variables.isdisjoint(other.variables) for other in image) > 1
            taps = index.variables - {name}
            is_pair = index.is_linear and len(index.terms) == 2 and len(taps) == 1
            if is_pair and not elsewhere and taps <= set(reductions):
                windows[name] = (min(taps), index)
    taps_in_order = tuple(tap for tap, _ in windows.values())
    return ConvolutionLoops(
        batch=tuple(name for name in image_only if name not in windows),
        output_image=tuple(windows),
        output_channel=tuple(name for name in parallel if name in in_filter - in_image),
        filter=taps_in_order,
        input_channel=tuple(name for name in reductions if name not in taps_in_order),
        depth=tuple(name for name in parallel if name in in_filter & in_image),
        strides=tuple(index.coefficient(name) for name, (_, index) in windows.items()),
        dilations=tuple(index.coefficient(tap) for tap, index in windows.values()),
    )


def _classify_strictly(
    op: StructuredOp, image: Sequence[Index], filter: Sequence[Index]
) -> ConvolutionLoops | str:
    output = op.outputs[0].indices
    found = classify_indices(op.loops, image, filter, output)
    if isinstance(found, str):
        return found
    if not found.output_image:
        return "no axis of the image is indexed by a parallel loop plus a reduction loop"
    for role, indices in (("image", image), ("filter", filter), ("output", output)):
        for index in indices:
            # A group and a channel within it may share an axis, as a window's two loops do.
            shared = found.depth + (found.output_image if role == "image" else ())
            most = 1 if index.variables.isdisjoint(shared) else 2
            if not index.is_linear or len(index.terms) > most:
                return f"the {role} is indexed by {index}, which is no loop and no window"
        names = [name for index in indices for name in index.variables]
        if len(set(names)) < len(names):
            return f"a loop indexes two axes of the {role}"
    return found
