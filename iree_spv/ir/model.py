"""What a front end makes of a source: a function whose shapes may still be open."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from iree_spv.dtypes import Array, DType
from iree_spv.ir.graph import Graph
from iree_spv.sizes import Size

Shape = tuple[int, ...]

SOURCE_NAMES = "source_names"  # The attribute of an op that lists what else the source calls it.
FIXED_SIZE = "fixed_size"  # That of an op whose source states the result's size, not a scale.


@dataclass(frozen=True)
class Parameter:
    """An argument as the source declares it; None is a dimension that the call decides."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    unsigned: bool = False
    decides_shapes: bool = False  # Its contents, not only its shape, are needed to compile.
    is_image: bool = False  # HxWx4 pixels, in RGBA order.


@dataclass(frozen=True)
class Model:
    """A function that yields a graph once its arguments' shapes are known.

    `specialize` takes a shape per parameter, and the contents, by position, of the parameters
    that decide shapes and perhaps of others. The graph has an input for every parameter, in order.
    The names are for checking options while the shapes are open, when there is no graph yet.
    """

    name: str
    parameters: tuple[Parameter, ...]
    specialize: Callable[[Sequence[Shape], Mapping[int, Array]], Graph]
    results: tuple[str, ...] = ()  # Their names; none, if only a graph can tell.
    layers: tuple[str, ...] = ()  # Every label that an op may get.

    @property
    def has_ranges(self) -> bool:
        return any(isinstance(extent, Size) for p in self.parameters for extent in p.shape)

    @property
    def is_static(self) -> bool:
        return not any(p.decides_shapes or None in p.shape for p in self.parameters)
