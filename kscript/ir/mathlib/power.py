"""Powers of floats and of integers."""

import math
from collections.abc import Callable

from kscript.ir.dtypes import FLOAT32, FLOAT64
from kscript.ir.mathlib import coefficients
from kscript.ir.mathlib.exponential import LN2, LN2_PARTS, scale
from kscript.ir.mathlib.formats import format_of, is_not_positive_normal, nearest_integer
from kscript.ir.mathlib.logarithm import log_for_single, normalize, split
from kscript.ir.mathlib.value import Value, at_least, at_most, call, copysign, fma, muladd, polynomial, where
from kscript.ir.nodes import Const

_TWELFTH_PARTS = (1 / 12, 2.0**-54 / 12)
_PAST_FLOAT32 = 200.0  # a power of two that overflows float32, and whose reciprocal underflows it


def rsqrt(x: Value) -> Value:
    return 1 / call("sqrt", x)


def _square(x: Value) -> Value:
    return x * x


def _root(x: Value) -> Value:
    """Unlike sqrt, a power is positive at -0 and at -inf."""
    return where(x.equals(-math.inf), math.inf, abs(call("sqrt", x)))


# These are used whether or not the exponent is a constant, so unrolling or inlining never changes a result.
_SHORTCUTS: dict[float, Callable[[Value], Value]] = {
    2.0: _square,
    3.0: lambda x: x * x * x,
    4.0: lambda x: _square(x * x),
    -1.0: lambda x: 1 / x,
    0.5: _root,
    -0.5: lambda x: 1 / _root(x),
}


def pow(x: Value, y: Value) -> Value:
    if not x.dtype.is_float:
        return _integer_power(x, y)
    if isinstance(y.expr, Const) and y.expr.value in _SHORTCUTS:
        return _SHORTCUTS[y.expr.value](x)
    size = abs(x)
    usual = _single_power(size, y) if x.dtype is FLOAT32 else _double_power(size, y)
    unusual = _special_power(x, y, usual)
    if not isinstance(y.expr, Const):
        for exponent, shortcut in _SHORTCUTS.items():
            unusual = where(y.equals(exponent), shortcut(x), unusual)
    # Infinity and every shortcut's exponent have at most two significant bits.
    short_exponent = (y.bits & format_of(y).fraction_mask >> 1).equals(0)
    return where(is_not_positive_normal(x) | short_exponent | y.differs(y), unusual, usual, rare=True)


def _special_power(x: Value, y: Value, usual: Value) -> Value:
    """C's rules for signs, zeros, infinities and NaN, given `|x| ** y` for a finite x other than 0."""
    size = abs(x)
    extreme = size.equals(0) | size.equals(math.inf)
    magnitude = where(extreme, where((size < 1) ^ (y < 0), 0.0, x.like(math.inf)), usual)
    magnitude = where(size.equals(1), 1.0, magnitude)
    whole, half = call("trunc", y).equals(y), 0.5 * y
    signed = where(whole & call("trunc", half).differs(half), copysign(magnitude, x), magnitude)
    undefined = x.differs(x) | y.differs(y) | (x < 0) & ~(whole | extreme)
    return where(y.equals(0) | x.equals(1), 1.0, where(undefined, math.nan, signed))


def _single_power(x: Value, y: Value) -> Value:
    """float64 has the extra bits that the logarithm needs, and the range to leave overflow to the last rounding."""
    e, f = split(x.to(FLOAT64))
    exponent = y.to(FLOAT64) * muladd(log_for_single(f), 1 / LN2, e)
    exponent = at_least(at_most(exponent, _PAST_FLOAT32), -_PAST_FLOAT32)
    n, bits = nearest_integer(exponent)
    mantissa = polynomial(exponent - n, (1.0, *coefficients.EXP2_SHORT[FLOAT64]))
    return (mantissa.bits + (bits << format_of(exponent).fraction_bits)).as_float.to(FLOAT32)


def _exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    total = large + small
    return total, large - total + small


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    product = a * b
    return product, fma(a, b, -product)


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) as the sum of two numbers, from `log(1 + f) = s + s^3 (1 / 12 + s^2 P(s^2))` at `s = f / (1 + f / 2)`."""
    normal, excess = normalize(x)
    e, f = split(normal)
    e, half = e - excess, 0.5 * f
    inverse = 1 / (half + 1)
    s = f * inverse
    s_error = fma(-s, half, f - s) * inverse

    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(s, square)
    twelfth, twelfth_low = _TWELFTH_PARTS
    factor, factor_low = _exact_sum(x.like(twelfth), square * polynomial(square, coefficients.ATANH_LONG[FLOAT64]))
    tail, tail_low = _exact_product(cube, factor)
    tail_low = muladd(muladd(s, square_low, cube_low), factor, muladd(cube, factor_low + twelfth_low, tail_low))
    slope = polynomial(square, (1.0, 1 / 4, 1 / 16))

    ln2, ln2_low = LN2_PARTS[FLOAT64]
    head, head_low = _exact_sum(e * ln2, s)
    total, total_low = _exact_sum(head, tail)
    return total, muladd(e, ln2_low, muladd(s_error, slope, tail_low)) + (head_low + total_low)


def _double_power(x: Value, y: Value) -> Value:
    """Everything before the last sum is well within half an ULP, so a power that float64 holds comes out exact."""
    log, log_low = _long_log(x)
    exponent, exponent_low = _exact_product(y, log)
    ln2, ln2_low = LN2_PARTS[FLOAT64]
    n, bits = nearest_integer(exponent, 1 / LN2)
    r_high, r_low = muladd(n, -ln2, exponent), muladd(n, -ln2_low, muladd(y, log_low, exponent_low))
    r = r_high + r_low
    head, head_low = _exact_sum(x.like(1), r_high)
    mantissa = head + muladd(r * r, polynomial(r, coefficients.EXPM1[FLOAT64]), head_low + r_low)
    return scale(mantissa, bits << format_of(x).fraction_bits, exponent)


def _integer_power(x: Value, y: Value) -> Value:
    if isinstance(y.expr, Const) and y.expr.value >= 0:
        return _constant_power(x, int(y.expr.value))
    # Exponents under 64 give every result that does not wrap, so their bits come first and the others are rare.
    half = x.dtype.bits // 2
    common = min(half, 6)
    usual, square = _square_and_multiply(x.like(1), x, y, range(common))
    large, square = _square_and_multiply(usual, square, y, range(common, half))
    # By now `square` is 0 or else 1 + t with t * t wrapping to 0, so the binomial theorem gives the remaining bits.
    rest = y >> half
    large = large * where(rest.equals(0), 1, (1 + rest * (square - 1)) * (x & 1))
    if x.dtype.kind == "int":
        unit = x.equals(1) | x.equals(-1)
        large = where((y < 0) & ~unit, 0, large)
    return where((y >> common).differs(0), large, usual, rare=True)


def _square_and_multiply(result: Value, square: Value, y: Value, bits: range) -> tuple[Value, Value]:
    for bit in bits:
        result = result * where((y & 1 << bit).equals(0), 1, square)
        square = square * square
    return result, square


def _constant_power(x: Value, exponent: int) -> Value:
    # An exponent of 0 still reads x, whose index may need its check.
    result = x if exponent else x * 0 + 1
    for digit in f"{exponent:b}"[1:]:
        result = result * result * x if digit == "1" else result * result
    return result
