"""exp and its relatives. Each writes `x = n ln 2 + r` and puts `2 ** n` straight into an exponent field."""

import math

from kscript.ir.dtypes import FLOAT32, FLOAT64
from kscript.ir.mathlib import coefficients
from kscript.ir.mathlib.formats import format_of, nearest_integer
from kscript.ir.mathlib.value import Value, at_least, at_most, copysign, muladd, odd_polynomial, polynomial, where

LN2 = math.log(2)
# ln 2 in two parts. The first is short enough for its product with any exponent to be exact.
LN2_PARTS = {
    FLOAT32: (0.693145751953125, 1.4286068203094173e-06),
    FLOAT64: (0.6931471805598903, 5.497923018708371e-14),
}
_SCALE_STEP = 64


def _reduce(x: Value, offset: int = 0) -> tuple[Value, Value]:
    """r, and `n + offset` in the place of the exponent field."""
    high, low = LN2_PARTS[x.dtype]
    n, bits = nearest_integer(x, 1 / LN2, offset=offset)
    return muladd(n, -low, muladd(n, -high, x)), bits << format_of(x).fraction_bits


def _normal_limit(x: Value, unit: float = LN2) -> float:
    """Within this, `2 ** (x / unit)` and the powers of two on either side of it are normal numbers."""
    return (format_of(x).bias - 2) * unit


def _scale_far(mantissa: Value, exponent: Value, x: Value, unit: float = LN2) -> Value:
    """`mantissa * 2 ** n` near and past the ends of the range, rounded once. n is about `x / unit`."""
    form = format_of(x)
    tiny = x < 0
    step = where(tiny, 2.0**-_SCALE_STEP, x.like(2.0**_SCALE_STEP))
    partial = (mantissa.bits + exponent - (step.bits - form.power_bits(0))).as_float
    # Zero goes in before the product, since one that underflows takes many processors a hundred cycles.
    partial = where(x < -(form.bias + form.fraction_bits + 1) * unit, 0.0, partial)
    return where(~(x < (form.bias + 3) * unit), x + math.inf, partial) * step


def scale(mantissa: Value, exponent: Value, x: Value, unit: float = LN2) -> Value:
    """`mantissa * 2 ** n` for a mantissa near 1, and the limits of `exp` where x is too far out for either."""
    far = ~(abs(x) < _normal_limit(x, unit))
    return where(far, _scale_far(mantissa, exponent, x, unit), (mantissa.bits + exponent).as_float, rare=True)


def exp(x: Value) -> Value:
    r, exponent = _reduce(x)
    return scale(polynomial(r, (1.0, *coefficients.EXP[x.dtype])), exponent, x)


def exp2(x: Value) -> Value:
    n, bits = nearest_integer(x)
    mantissa = polynomial(x - n, (1.0, *coefficients.EXP2[x.dtype]))
    return scale(mantissa, bits << format_of(x).fraction_bits, x, unit=1.0)


def expm1(x: Value) -> Value:
    form, limit = format_of(x), _normal_limit(x)
    r, biased = _reduce(at_least(x, -limit / 2), offset=form.bias)
    small = muladd(r * r, polynomial(r, coefficients.EXPM1[x.dtype]), r)
    power = biased.as_float
    huge = _scale_far(small + 1, biased - form.power_bits(0), x)
    return where(x > limit, huge, copysign(muladd(power, small, power - 1), x), rare=True)


def _hyperbolic(x: Value, *, odd: bool) -> Value:
    """sinh or cosh of `x >= 0` by the addition theorem, which needs no division."""
    form, terms = format_of(x), coefficients.EXPM1[x.dtype]
    r, biased = _reduce(x, offset=form.bias - 1)
    square = r * r
    sinh_r = odd_polynomial(r, square, terms[1::2])
    cosh_r_less_one = square * polynomial(square, terms[::2])
    rising, falling = biased.as_float, (2 * form.power_bits(-1) - biased).as_float
    sinh_n, cosh_n = rising - falling, rising + falling
    main, other = (sinh_n, cosh_n) if odd else (cosh_n, sinh_n)
    huge = _scale_far(sinh_r + cosh_r_less_one + 1, biased - form.power_bits(0), x)
    usual = muladd(other, sinh_r, main * cosh_r_less_one) + main
    return where(x > _normal_limit(x), huge, usual, rare=True)


def sinh(x: Value) -> Value:
    return copysign(_hyperbolic(abs(x), odd=True), x)


def cosh(x: Value) -> Value:
    return _hyperbolic(abs(x), odd=False)


def tanh(x: Value) -> Value:
    """With `x = n ln(2) / 2 + r`, `c = r coth(r)` and `g = (2^n - 1) (c + r) / 2`, tanh is `(g + r) / (g + c)`."""
    form = format_of(x)
    size = at_most(abs(x), (form.fraction_bits + 5) * LN2 / 2)
    n, bits = nearest_integer(size, 2 / LN2, offset=form.bias - 1)
    # One part of ln 2 is enough, because tanh flattens faster than the error grows.
    r = muladd(n, -LN2 / 2, size)
    c = polynomial(r * r, (1.0, *coefficients.COTH[x.dtype]))
    growth, total = (bits << form.fraction_bits).as_float - 0.5, c + r
    return copysign(muladd(growth, total, r) / muladd(growth, total, c), x)


def sigmoid(x: Value) -> Value:
    """`exp(r)` is the quotient `(r coth(r / 2) + r) / (r coth(r / 2) - r)`, so one division serves both steps."""
    form, limit = format_of(x), _normal_limit(x)
    r, biased = _reduce(at_most(x, limit / 2), offset=form.bias)
    terms = [2 * term / 4**power for power, term in enumerate((1.0, *coefficients.COTH[x.dtype]))]
    square = r * r
    tail = polynomial(square, terms[1:])
    above, below = muladd(square, tail, r) + 2, muladd(square, tail, -r) + 2
    scaled = biased.as_float * above
    tiny = _scale_far(above / below, biased - form.power_bits(0), x)
    return where(x < -limit, tiny, scaled / (scaled + below), rare=True)
