"""Each array operator, once, by formula. They have numpy's names, result types and broadcasting."""

from kscript.ops.array import Array, Kind, Operator, of_tensor, placeholder, scalar, stored, to_tensor
from kscript.ops.contractions import conv, einsum, matmul, packed_conv, packed_matmul
from kscript.ops.elementwise import ELEMENTWISE, astype, copy, loop_types
from kscript.ops.movement import (
    arange,
    assign,
    broadcast_to,
    concatenate,
    pad,
    reshape,
    scatter,
    size,
    slice,
    take,
    take_along_axis,
    transpose,
    windows,
)
from kscript.ops.reductions import accumulate, all, any, argmax, argmin, max, mean, min, pool, prod, sum

__all__ = [
    "ELEMENTWISE", "Array", "Kind", "Operator", "accumulate", "all", "any", "arange", "argmax", "argmin", "assign",
    "astype", "broadcast_to", "concatenate", "conv", "copy", "einsum", "loop_types", "matmul", "max", "mean", "min",
    "of_tensor", "packed_conv", "packed_matmul", "pad", "placeholder", "pool", "prod", "reshape", "scalar",
    "scatter", "size", "slice", "stored", "sum", "take", "take_along_axis", "to_tensor", "transpose", "windows",
]  # fmt: skip
