"""The SPIR-V instruction for each operation that is one instruction on just its operands."""

from __future__ import annotations

from iree_spv.dtypes import DType
from iree_spv.ir.expr import Expr

_OPCODES = {
    "addf": "OpFAdd",
    "subf": "OpFSub",
    "mulf": "OpFMul",
    "divf": "OpFDiv",
    "addi": "OpIAdd",
    "subi": "OpISub",
    "muli": "OpIMul",
    "divsi": "OpSDiv",
    "divui": "OpUDiv",
    "remui": "OpUMod",
    "andi": "OpBitwiseAnd",
    "ori": "OpBitwiseOr",
    "xori": "OpBitwiseXor",
    "shli": "OpShiftLeftLogical",
    "shrsi": "OpShiftRightArithmetic",
    "shrui": "OpShiftRightLogical",
    "ctpop": "OpBitCount",
    "extf": "OpFConvert",
    "truncf": "OpFConvert",
    "extsi": "OpSConvert",
    "extui": "OpUConvert",
    "trunci": "OpUConvert",
    "resize": "OpUConvert",
    "sitofp": "OpConvertSToF",
    "uitofp": "OpConvertUToF",
    "fptosi": "OpConvertFToS",
    "fptoui": "OpConvertFToU",
    "bitcast": "OpBitcast",
    "reinterpret": "OpBitcast",
    "select": "OpSelect",
    "vector": "OpCompositeConstruct",
}
_LOGICAL = {"andi": "OpLogicalAnd", "ori": "OpLogicalOr", "xori": "OpLogicalNotEqual"}
_RELATIONS = {
    "eq": "Equal",
    "ne": "NotEqual",
    "lt": "LessThan",
    "le": "LessThanEqual",
    "gt": "GreaterThan",
    "ge": "GreaterThanEqual",
}


def opcode(value: Expr) -> str:
    if value.op == "cmpf":
        return f"OpF{'Ord' if value.attr[0] == 'o' else 'Unord'}{_RELATIONS[value.attr[1:]]}"
    if value.op == "cmpi":
        return f"Op{value.attr[:-2].upper() or 'I'}{_RELATIONS[value.attr[-2:]]}"
    if value.dtype is DType.i1 and value.op in _LOGICAL:
        return _LOGICAL[value.op]
    return _OPCODES[value.attr if value.op == "relaxed" else value.op]
