"""Kernels by formula: say what each element of a tensor is, and the loops follow."""

from kscript.driver.kernel import create_kernel
from kscript.te.formula import Formula, call, const, if_then_else, scalar
from kscript.te.function import to_function
from kscript.te.reductions import (
    ReduceAxis,
    all,
    any,
    argmax,
    argmin,
    greatest,
    least,
    max,
    min,
    prod,
    reduce_axis,
    sum,
)
from kscript.te.tensor import Tensor, compute, placeholder

__all__ = [
    "Formula", "ReduceAxis", "Tensor", "all", "any", "argmax", "argmin", "call", "compute", "const", "create_kernel",
    "greatest", "if_then_else", "least", "max", "min", "placeholder", "prod", "reduce_axis", "scalar", "sum",
    "to_function",
]  # fmt: skip
