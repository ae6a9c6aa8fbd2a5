"""asin, acos, atan and atan2."""

import math

from kscript.ir.mathlib import coefficients
from kscript.ir.mathlib.value import Value, call, copysign, muladd, odd_polynomial, where


def _folded_asin(size: Value) -> tuple[Value, Value]:
    """Whether `size` is over 1/2; and then half of its acos, or else its asin."""
    large = size > 0.5
    square = where(large, muladd(size, -0.5, 0.5), size * size)
    sine = where(large, call("sqrt", square), size)
    return large, odd_polynomial(sine, square, coefficients.ASIN[size.dtype])


def asin(x: Value) -> Value:
    large, angle = _folded_asin(abs(x))
    return copysign(where(large, muladd(angle, -2, math.pi / 2), angle), x)


def acos(x: Value) -> Value:
    large, angle = _folded_asin(abs(x))
    signed = copysign(angle, x)
    return where(large, muladd(signed, 2, where(x < 0, math.pi, x.like(0))), math.pi / 2 - signed)


def _first_quadrant(rise: Value, run: Value) -> Value:
    """The angle of a point with no negative coordinate. Equal ones, infinite ones too, give exactly pi / 4."""
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    angle = odd_polynomial(slope, slope * slope, coefficients.ATAN[rise.dtype])
    return where(rise.equals(run), math.pi / 4, where(steep, math.pi / 2 - angle, angle))


def atan(x: Value) -> Value:
    return copysign(_first_quadrant(abs(x), x.like(1)), x)


def atan2(y: Value, x: Value) -> Value:
    angle = where(y.equals(0) & x.equals(0), 0.0, _first_quadrant(abs(y), abs(x)))
    return copysign(where(x.signed_bits < 0, math.pi - angle, angle), y)
