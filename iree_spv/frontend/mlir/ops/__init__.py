"""Every op that the reader knows, with its syntax and its meaning, and the names it has had."""

from iree_spv.frontend.mlir.ops import control, linalg, linalg_ext, memref, scalar, tensor, tosa

_TABLES = (control, scalar, tensor, memref, linalg, linalg_ext, tosa)
OPS = {name: definition for table in _TABLES for name, definition in table.OPS.items()}
FORMATS = {name: definition.form for name, definition in OPS.items()}

_RENAMED = {
    "arith.maxf": "arith.maximumf",
    "arith.minf": "arith.minimumf",
    "math.abs": "math.absf",
    "linalg.pad_tensor": "tensor.pad",
    "linalg.tensor_collapse_shape": "tensor.collapse_shape",
    "linalg.tensor_expand_shape": "tensor.expand_shape",
    "tensor.pack": "linalg.pack",
    "tensor.unpack": "linalg.unpack",
    "subtensor": "tensor.extract_slice",
    "subtensor_insert": "tensor.insert_slice",
    "memref.dim": "tensor.dim",
    "memref.load": "tensor.extract",
    "memref.rank": "tensor.rank",
    "bufferization.to_memref": "bufferization.to_buffer",
    "unrealized_conversion_cast": "builtin.unrealized_conversion_cast",
    "util.do_not_optimize": "util.optimization_barrier",
}

# The ops of the former standard dialect, which were written with `std.` or with no prefix.
_STANDARD = {
    **{name.partition(".")[2]: name for name in OPS if name.startswith(("arith.", "math."))},
    "maxf": "arith.maximumf",
    "minf": "arith.minimumf",
    "ceilf": "math.ceil",
    "floorf": "math.floor",
    "fpext": "arith.extf",
    "fptrunc": "arith.truncf",
    "sexti": "arith.extsi",
    "zexti": "arith.extui",
    "divi_signed": "arith.divsi",
    "divi_unsigned": "arith.divui",
    "remi_signed": "arith.remsi",
    "remi_unsigned": "arith.remui",
    "and": "arith.andi",
    "or": "arith.ori",
    "xor": "arith.xori",
    "shift_left": "arith.shli",
    "shift_right_signed": "arith.shrsi",
    "shift_right_unsigned": "arith.shrui",
    "dim": "tensor.dim",
    "assert": "cf.assert",
    "call": "func.call",
    "return": "func.return",
}

SPELLINGS = _RENAMED | _STANDARD | {f"std.{old}": new for old, new in _STANDARD.items()}
