"""Floating-point results that numpy cannot give directly, rounded once as the hardware rounds them."""

from fractions import Fraction

import numpy as np

from kscript_cuda.simulator.memory import Lanes

_SPLITTER = float((1 << 27) + 1)
_TAME = 2.0**400  # products of such factors, and their errors, neither overflow nor underflow


def widen(values: Lanes, type: str) -> Lanes:
    """A bfloat16's bits as a float32. Any other type is already a number."""
    return (values.astype(np.uint32) << 16).view(np.float32) if type == "bf16" else values


def narrow(values: Lanes, type: str, mode: str = "rn") -> Lanes:
    """Round floats to a PTX float type: to nearest, to zero (`rz`), down (`rm`) or up (`rp`)."""
    nearest = _to_bfloat16(values) if type == "bf16" else values.astype(f"f{int(type[1:]) // 8}", copy=False)
    if mode == "rn":
        return nearest
    rounded = widen(nearest, type)
    outwards = np.signbit(values) == (mode == "rm") if mode != "rz" else np.zeros(1, bool)
    bits = nearest.view(f"u{nearest.itemsize}")
    bits = bits + (outwards & (np.abs(rounded) < np.abs(values))) - (~outwards & (np.abs(rounded) > np.abs(values)))
    return np.asarray(bits.view(nearest.dtype))


def _to_bfloat16(values: Lanes) -> Lanes:
    single = values.astype(np.float32)
    bits = (single if values.itemsize <= 4 else _to_odd(single, values - single)).view(np.uint32)
    return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _to_odd(rounded: Lanes, error: Lanes) -> Lanes:
    """Of the two floats around `rounded + error`, the odd one. Rounding that again to fewer bits is exact."""
    bits = rounded.view(f"i{rounded.itemsize}")
    moves = (error != 0) & np.isfinite(error) & (bits & 1 == 0)
    step = np.where(np.signbit(error) == np.signbit(rounded), 1, -1).astype(bits.dtype)
    return np.asarray((bits + step * moves).view(rounded.dtype))


def _exact_sum(left: Lanes, right: Lanes) -> tuple[Lanes, Lanes]:
    total = left + right
    part = total - left
    return total, (left - (total - part)) + (right - part)


def _exact_product(left: Lanes, right: Lanes) -> tuple[Lanes, Lanes]:
    product = left * right
    a, b = (value * _SPLITTER - (value * _SPLITTER - value) for value in (left, right))
    return product, (a * b - product) + a * (right - b) + (left - a) * b + (left - a) * (right - b)


def from_integers(values: Lanes) -> Lanes:
    """A float64 that rounds to any narrower float as the integer does."""
    if values.itemsize < 8:
        return values.astype(np.float64)
    low = values & 0xFFFFFFFF
    return _to_odd(*_exact_sum((values - low).astype(np.float64), low.astype(np.float64)))


def narrow_fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """For floats of up to 32 bits: a float64 that rounds to their type as the exact `a * b + c` does."""
    product = np.multiply(a, b, dtype=np.float64)
    total: Lanes = product + c
    # Only a sum that seems to be a narrow float, or halfway between two, can be rounded wrongly.
    if (total.view(np.int64) & 0x0FFFFFFF).all():
        return total
    return _to_odd(*_exact_sum(product, c.astype(np.float64)))


def double_fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Boldo and Melquiond's emulation by rounding to odd, and fractions where that would overflow or underflow."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product, product_error = _exact_product(a, b)
    total, total_error = _exact_sum(c, product)
    tail = _to_odd(*_exact_sum(total_error, product_error))
    finite = np.isfinite(a) & np.isfinite(b)
    plain = ~(finite & np.isfinite(c)) | (a == 0) | (b == 0)
    result = np.where(plain | (tail == 0), np.where(finite & np.isinf(c), c, total), total + tail)
    small, large = np.minimum(np.abs(a), np.abs(b)), np.maximum(np.abs(a), np.abs(b))
    for lane in np.flatnonzero(~plain & ((small < 1 / _TAME) | (large > _TAME) | (np.abs(c) > _TAME**2))):
        exact = Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane])
        try:
            result[lane] = float(exact)
        except OverflowError:
            result[lane] = np.inf if exact > 0 else -np.inf
    return result
