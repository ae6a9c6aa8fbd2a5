"""The error function, from one polynomial and no division."""

from kscript.ir.dtypes import FLOAT32, FLOAT64
from kscript.ir.mathlib import coefficients
from kscript.ir.mathlib.value import Value, at_most, copysign, muladd, polynomial

_TERMS = coefficients.ERF_SHORT | coefficients.ERF_LONG
_ROUNDS_TO_ONE = {FLOAT32: 4.0, FLOAT64: 6.0}


def erf(x: Value) -> Value:
    """The eighth root of erfc is close to a short polynomial, and three squarings undo the root.

    They act on `k (1 - erfc(x) ** (1 / k))` for k = 8, 4 and 2, which keeps its precision as x approaches 0.
    """
    size = at_most(abs(x), _ROUNDS_TO_ONE[x.dtype])
    result = muladd(size, polynomial(size, _TERMS[x.dtype]), size)
    for k in (8, 4, 2):
        result = muladd(result * (-0.5 / k), result, result)
    return copysign(result, x)
