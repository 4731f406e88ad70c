"""Choose the convolutions that Winograd will compute, by annotating them and nothing else.

Afterwards each selected op that qualifies carries its tile size in `__winograd_conv`. What the
source annotated stays selected in every mode but "off".
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import TypeAlias

import numpy as np

from iree_spv.errors import ConfigError
from iree_spv.ir.graph import AMPLIFIED, Graph, StructuredOp, Tensor
from iree_spv.rewrites.winograd import (
    ANNOTATION,
    ConvolutionShape,
    annotate,
    convolution_shape,
    default_tile,
)
from iree_spv.rewrites.winograd_matrices import POINTS

Predicate: TypeAlias = Callable[[ConvolutionShape], bool | int | None]
WinogradMode: TypeAlias = str | Predicate
ChooseTile: TypeAlias = Callable[[StructuredOp, ConvolutionShape], int | None]

_VARIANTS = {f"f{tile}": tile for tile in POINTS}
_FIELDS = [field.name for field in fields(ConvolutionShape)]
_RELATIONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_CONDITION = re.compile(rf"({'|'.join(_FIELDS)})\s*({'|'.join(_RELATIONS)})\s*([0-9]{{1,18}})")


def select_winograd(
    graph: Graph, mode: WinogradMode, choose_tile: ChooseTile | None = None
) -> Graph:
    """Annotate by `mode`. `choose_tile` gives the variant that pays for an op, if one does.

    "auto" passes over the ops that are marked `AMPLIFIED`. The other modes name what they select.
    """
    predicate = parse_mode(mode)

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        if mode == "off":
            return annotate(op, None).results if ANNOTATION in op.attributes else None
        marked = op.attributes.get(ANNOTATION, False)
        if (mode == "annotated" and not marked) or isinstance(shape := convolution_shape(op), str):
            return None
        answer = _checked(predicate(shape))
        tile = (marked or answer) if isinstance(answer, bool) else answer
        if tile is True or (mode == "auto" and not tile and AMPLIFIED not in op.attributes):
            advised = choose_tile(op, shape) if choose_tile else None
            tile = advised or (tile and default_tile(shape))
        return annotate(op, tile).results if tile else None

    return graph.rewrite(rule)


def parse_mode(mode: WinogradMode) -> Predicate:
    """What a mode selects by shape alone. A malformed one is a `ConfigError`."""
    if callable(mode):
        return mode
    if mode in ("annotated", "off", "auto", "all"):
        return lambda shape: mode == "all"
    answer: bool | int = True
    conditions = []
    for part in (text.strip() for text in str(mode).split(",")):
        if part in _VARIANTS and answer is True:
            answer = _VARIANTS[part]
        elif found := _CONDITION.fullmatch(part):
            conditions.append((found[1], _RELATIONS[found[2]], int(found[3])))
        else:
            raise ConfigError(
                f"winograd: cannot use {part!r}; expected annotated, off, all, auto, or a list "
                f"such as 'f4,input_channels>=64' of at most one variant ({', '.join(_VARIANTS)}) "
                f"and conditions on {', '.join(_FIELDS)}"
            )
    return lambda shape: all(holds(getattr(shape, x), n) for x, holds, n in conditions) and answer


def _checked(answer: object) -> bool | int:
    if answer is None or isinstance(answer, bool | np.bool_):
        return bool(answer)
    if isinstance(answer, int | np.integer) and answer in POINTS:
        return int(answer)
    raise ConfigError(
        f"the winograd predicate returned {answer!r}; expected a bool or one of {list(POINTS)}"
    )
