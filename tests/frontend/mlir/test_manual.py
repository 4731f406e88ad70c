"""docs/mlir.md lists exactly the ops, types and limits that the reader has."""

import re
from pathlib import Path

from iree_spv.dtypes import DType
from iree_spv.frontend.mlir import affine, cursor, ops, program
from iree_spv.ir import graph

PAGE = (Path(__file__).parents[3] / "docs" / "mlir.md").read_text()


def section(title):
    return PAGE.split(f"\n## {title}\n\n")[1].split("\n\n")[0]


def rows(title):
    return [line.split("|")[1:-1] for line in section(title).splitlines()[2:]]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def test_ops():
    listed = ["".join(quoted(prefix)) + op for _, prefix, row in rows("Ops") for op in quoted(row)]
    assert sorted(listed) == sorted(ops.OPS)
    assert set(quoted(dict(rows("Spellings"))[" Renamed ops "])) <= set(ops.SPELLINGS)


def test_types():
    assert set(quoted(section("Types"))) == {str(dtype) for dtype in DType}


def test_limits():
    assert [int(limit.replace(",", "")) for _, limit in rows("Limits")] == [
        graph.MAX_RANK,
        graph.MAX_ELEMENTS,
        cursor.MAX_NESTING,
        program.MAX_OPERATIONS,
        affine.MAX_LOOPS,
        affine.MAX_MAP_LENGTH,
        affine.MAX_DIVISIONS,
    ]
