"""Proves that a network treats every image from the patch up as it treats the patch.

The source is converted once for all those sizes, so no decision in it hangs on the size. Strides
are lengthened until every size in that graph is linear in the image's. Two points fix a line, so
what the layers do alike at both ends of the range they do everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction

from iree_spv import sizes
from iree_spv.bundle.patches import Images
from iree_spv.errors import Error, InputError, RangeError
from iree_spv.frontend.extents import TooLarge
from iree_spv.ir.graph import Graph, Result, StructuredOp, Tensor
from iree_spv.ir.model import Shape
from iree_spv.patching.dependence import Dependence, Track, Uncuttable
from iree_spv.sizes import Dim, Operation

NAMES = ("image[0]", "image[1]", "image[2]")  # Of the sizes along the axes that are cut.
# How far an axis may grow. It is less where the compiler has to try each size, as for floats.
_REACHES = (2**29, 2**23, 2**20 - 1, 2**17)
_MAX_STRIDE = 2**16


def prove(
    convert: Callable[[Shape], Graph], images: Images, size: Shape, strides: Mapping[int, int]
) -> list[Dependence]:
    """The analysis along each axis. Those that have a stride to start from are open."""
    strides, reaches = dict(strides), list(_REACHES)
    while True:
        image = tuple(
            sizes.symbol(NAMES[k], Dim(n, n + reaches[0], step=strides[k], typical=n))
            if k in strides
            else n
            for k, n in enumerate(size)
        )
        try:
            graph = convert(image)
        except RangeError as error:
            if isinstance(error, TooLarge) and reaches[1:]:
                del reaches[0]
            elif not (error.question and _lengthen(strides, error.question[::2])):
                raise _refusal(error) from None
            continue
        except Error as error:
            raise InputError(f"it takes no larger image: {error}") from None
        uneven = {op: own for op in graph.ops if (own := _uneven_sizes(op))}
        if uneven and not _lengthen(strides, next(iter(uneven.values()))):
            raise Uncuttable(next(iter(uneven)))
        if not uneven:
            break
    near = dict(zip(NAMES, size, strict=False))
    found = []
    for axis in range(len(size)):
        found.append(follow(graph, images, axis, near, strides.get(axis, 1)))
        if axis in strides:
            end = size[axis] + reaches[0] // found[-1].stride * found[-1].stride
            far = follow(graph, images, axis, near | {NAMES[axis]: end}, strides[axis])
            for layer, other in zip(found[-1].layers, far.layers, strict=True):
                if not layer.is_like(other):
                    raise Uncuttable(layer.op)
    return found


def follow(
    graph: Graph, images: Images, axis: int, size: Mapping[str, int], stride: int
) -> Dependence:
    """The analysis at one size of a graph whose symbols are named by the image's axes."""
    fixed, name = graph.at(size), NAMES[axis]
    given = {fixed.inputs[k].tensor: Track(axes[axis], Fraction(1)) for k, axes in images.items()}
    for ranged, tensor in zip(_leaves(graph), _leaves(fixed), strict=True):
        for number, extent in enumerate(ranged.shape):
            if any(it.name == name for it in sizes.symbols(extent)):
                moved = sizes.evaluate(extent, {**size, name: size[name] + stride})
                rate = Fraction(moved - tensor.shape[number], stride)
                given.setdefault(tensor, Track(number, rate))
    return Dependence(fixed, size[name], {t: it for t, it in given.items() if it.scale > 0}, stride)


def _leaves(graph: Graph) -> Iterator[Tensor]:
    return (it for op in graph.ops for it in op.tensors if not isinstance(it, Result))


def _uneven_sizes(op: StructuredOp) -> list[int]:
    """Those in an op that are not linear along each axis."""
    found: list[int] = []

    def note(size: int) -> int:
        if isinstance(size, sizes.Size) and any(
            len(set(atoms)) < len(atoms) or any(isinstance(it, Operation) for it in atoms)
            for atoms, _ in size.terms
        ):
            found.append(size)
        return sizes.typical(size)

    op.resized(note, {})
    return found


def _lengthen(strides: dict[int, int], numbers: Iterable[int]) -> bool:
    """Lengthen a stride so that one of the quotients in these sizes comes out even, if any does."""
    for number in numbers:
        atoms = (
            [a for own, _ in number.terms for a in own] if isinstance(number, sizes.Size) else []
        )
        for atom in (it for it in atoms if isinstance(it, Operation)):
            if _lengthen(strides, (atom.left, atom.right)):
                return True
            if atom.kind == "div" and sizes.is_fixed(atom.right):
                axis = NAMES.index(sizes.symbols(atom.left)[0].name)
                rates = [rate for _, rate in sizes.monomials(atom.left)]
                factor = atom.right // math.gcd(atom.right, *rates)
                if factor > 1 and strides[axis] * factor <= _MAX_STRIDE:
                    strides[axis] *= factor
                    return True
    return False


def _refusal(error: RangeError) -> Uncuttable:
    if error.question:
        return Uncuttable(error.op)
    return Uncuttable(error.op, f"changes with the size of the image ({error.args[0]})")
