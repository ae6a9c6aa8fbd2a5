"""Logarithms. Each writes `x = 2 ** e * (1 + f)` with `1 + f` between the square roots of 1/2 and 2."""

import math
from collections.abc import Callable

from kscript.ir.dtypes import FLOAT32, FLOAT64
from kscript.ir.mathlib import coefficients
from kscript.ir.mathlib.formats import format_of, is_not_positive_normal
from kscript.ir.mathlib.value import Value, copysign, muladd, odd_polynomial, polynomial, where

_ROOT_HALF_BITS = {FLOAT32: 0x3F3504F3, FLOAT64: 0x3FE6A09E667F3BCD}
# log10(2) in two parts. The first is short enough for its product with any exponent to be exact.
_LOG10_2_PARTS = {
    FLOAT32: (0.301025390625, 4.605038981195214e-06),
    FLOAT64: (0.301029995663157, 8.241712586023572e-13),
}


def _exponent(x: Value) -> tuple[Value, Value]:
    """e as a float, and e in the place of the exponent field."""
    form = format_of(x)
    distance = x.bits - _ROOT_HALF_BITS[x.dtype]
    field = distance & (1 << x.dtype.bits) - 1 - form.fraction_mask
    if x.dtype is FLOAT32:
        return (distance.signed_bits >> form.fraction_bits).to(FLOAT32), field
    # AVX2 can neither convert 64-bit integers nor shift signed ones, so e goes into the fraction of 2 ** 52.
    biased = (distance + form.power_bits(0)) >> form.fraction_bits
    return (biased | form.power_bits(form.fraction_bits)).as_float - (2.0**form.fraction_bits + form.bias), field


def split(x: Value) -> tuple[Value, Value]:
    """e and f of a positive normal number."""
    e, field = _exponent(x)
    return e, (x.bits - field).as_float - 1


def normalize(x: Value) -> tuple[Value, Value]:
    """A number that is not subnormal, and the power of two by which it exceeds x."""
    form = format_of(x)
    subnormal = x < form.smallest_normal
    return where(subnormal, x * 2.0**form.fraction_bits, x), where(subnormal, form.fraction_bits, x.like(0))


def _log_near_one(f: Value) -> Value:
    if f.dtype is FLOAT32:
        return muladd(f * f, polynomial(f, coefficients.LOG[FLOAT32]), f)
    # A polynomial in f would need 20 terms. Since s = f - s f / 2, the rounding of s touches only the small ones.
    half = 0.5 * f
    s = f / (half + 1)
    square = s * s
    return muladd(s, muladd(square, polynomial(square, coefficients.ATANH[FLOAT64]), -half), f)


def log_for_single(f: Value) -> Value:
    """`log(1 + f)` in float64, as closely as a float32 power needs."""
    s = f / muladd(f, 0.5, 1)
    return odd_polynomial(s, s * s, coefficients.ATANH_SHORT[FLOAT64])


def _limits(x: Value, finite: Value) -> Value:
    outside = where(x < 0, math.nan, where(x.equals(0), -math.inf, x))
    return where((x > 0) & (x < math.inf), finite, outside)


def _logarithm(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """`combine` makes the result from e and `log(1 + f)`."""
    e, f = split(x)
    normal, excess = normalize(x)
    normal_e, normal_f = split(normal)
    unusual = _limits(x, combine(normal_e - excess, _log_near_one(normal_f)))
    return where(is_not_positive_normal(x), unusual, combine(e, _log_near_one(f)), rare=True)


def log(x: Value) -> Value:
    return _logarithm(x, lambda e, rest: muladd(e, math.log(2), rest))


def log2(x: Value) -> Value:
    return _logarithm(x, lambda e, rest: muladd(rest, math.log2(math.e), e))


def log10(x: Value) -> Value:
    high, low = _LOG10_2_PARTS[x.dtype]
    return _logarithm(x, lambda e, rest: muladd(e, high, muladd(rest, math.log10(math.e), e * low)))


def log1p(x: Value) -> Value:
    """f is `x / 2 ** e - (1 - 1 / 2 ** e)`, which keeps the bits that `1 + x` loses."""
    whole = x + 1
    e, field = _exponent(whole)
    # Four times `1 / 2 ** e` is a normal number for every e.
    shortfall = muladd((format_of(x).power_bits(2) - field).as_float, -0.25, 1)
    f = (x.bits - field).as_float - shortfall
    usual = copysign(muladd(e, math.log(2), _log_near_one(f)), x)
    return where(is_not_positive_normal(whole), _limits(whole, usual), usual, rare=True)
