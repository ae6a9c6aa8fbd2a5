"""sin, cos and tan. Each writes `|x| = n pi / 2 + r` with r at most an eighth of a turn."""

import math
from collections.abc import Callable

from kscript.ir.dtypes import FLOAT32, FLOAT64, UINT32, UINT64
from kscript.ir.mathlib import coefficients
from kscript.ir.mathlib.formats import format_of, nearest_integer
from kscript.ir.mathlib.value import Value, at_least, fma, lookup, muladd, odd_polynomial, polynomial, sign_bit, where

_HALF_PI_PARTS = {
    FLOAT32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    FLOAT64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
# Up to here three parts of pi / 2 leave r with full precision, however close x is to a multiple.
_HUGE = {FLOAT32: 2.0**17, FLOAT64: 2.0**40}
_LOW_HALF = 2**32 - 1


def _reduce(x: Value) -> tuple[Value, Value]:
    """r, and bits whose low end is n."""
    n, quadrant = nearest_integer(x, 2 / math.pi)
    for part in _HALF_PI_PARTS[x.dtype]:
        x = fma(n, -part, x)
    return x, quadrant


def _turn_words(x: Value, count: int) -> list[Value]:
    """The first 64-bit words of the fraction of `ulp(x) / (2 pi)`."""
    form = format_of(x)
    # The table starts 64 bits before the point. Lanes that are not huge must stay inside it too.
    start = form.bias + form.fraction_bits - 64
    position = (at_least(x.bits >> form.fraction_bits, start) - start).to(UINT64)
    index, shift = position >> 6, position & 63
    table = coefficients.TURNS_PER_RADIAN[: (2 * form.bias + 1 - start) // 64 + count + 1]
    words = [lookup(index + n, table) for n in range(count + 1)]
    rest = 63 - shift
    return [words[n] << shift | words[n + 1] >> 1 >> rest for n in range(count)]


def _high_product(significand: Value, word: Value) -> Value:
    """The upper 64 bits of the product, for a significand of at most 53 bits."""
    high, low = significand >> 32, significand & _LOW_HALF
    word_high, word_low = word >> 32, word & _LOW_HALF
    middle = low * word_high + (low * word_low >> 32)
    return high * word_high + (middle >> 32) + (high * word_low + (middle & _LOW_HALF) >> 32)


def _reduce_huge(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: multiply by just those bits of 1 / (2 pi) that decide the fraction of a turn."""
    form = format_of(x)
    significand = (x.bits & form.fraction_mask | 1 << form.fraction_bits).to(UINT64)
    radians, radians_low = (part * 2.0**-62 for part in _HALF_PI_PARTS[FLOAT64][:2])
    if x.dtype is FLOAT32:
        first, second = _turn_words(x, 2)
        turn = significand * first + (significand * (second >> 32) >> 32)
        quadrant, rest = _nearest_quarter(turn)
        return (rest.to(FLOAT64) * radians).to(FLOAT32), quadrant.to(UINT32)
    first, second, third = _turn_words(x, 3)
    carried = _high_product(significand, third)
    finer = significand * second + carried
    turn = significand * first + _high_product(significand, second) + (finer < carried).to(UINT64)
    quadrant, rest = _nearest_quarter(turn)
    high = rest.to(FLOAT64)
    low = muladd(finer.to(FLOAT64), 2.0**-64, (rest - high.to(rest.dtype)).to(FLOAT64))
    return fma(high, radians, muladd(high, radians_low, low * radians)), quadrant


def _nearest_quarter(turn: Value) -> tuple[Value, Value]:
    """Split a fraction of a turn, in units of `2 ** -64`, into whole quarters and a signed remainder."""
    quadrant = turn + 2**61 >> 62
    return quadrant, (turn - (quadrant << 62)).signed_bits


def _periodic(x: Value, evaluate: Callable[[Value, Value], Value]) -> Value:
    """`evaluate` makes the result for |x| from r and n."""
    size = abs(x)
    huge = where(size.equals(math.inf), math.nan, evaluate(*_reduce_huge(size)))
    return where(size > _HUGE[x.dtype], huge, evaluate(*_reduce(size)), rare=True)


def _flip(x: Value, sign: Value) -> Value:
    return (x.bits ^ sign).as_float


def _sine(r: Value, quadrant: Value) -> Value:
    square = r * r
    sine = odd_polynomial(r, square, coefficients.SIN[r.dtype])
    cosine = polynomial(square, (1.0, *coefficients.COS[r.dtype]))
    return _flip(where((quadrant & 1).equals(0), sine, cosine), (quadrant & 2) << r.dtype.bits - 2)


def _tangent(r: Value, quadrant: Value) -> Value:
    r_cot_r = polynomial(r * r, (1.0, *coefficients.COT[r.dtype]))
    even = (quadrant & 1).equals(0)
    return where(even, r, r_cot_r) / where(even, r_cot_r, -r)


def sin(x: Value) -> Value:
    return _flip(_periodic(x, _sine), sign_bit(x))


def cos(x: Value) -> Value:
    return _periodic(x, lambda r, quadrant: _sine(r, quadrant + 1))


def tan(x: Value) -> Value:
    return _flip(_periodic(x, _tangent), sign_bit(x))
