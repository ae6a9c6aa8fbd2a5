"""Routines that compute."""

import math
from typing import Any

import numpy as np

from kscript.script.routines.shapes import need


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    need(ord is None or (ord in (1, 2, np.inf) and (x.ndim == 1 or axis is not None)), "ord is 1, 2 or inf, on vectors")
    size = np.abs(x + 0.0)
    if ord is None or ord == 2:
        return np.sqrt((size * size).sum(axis, keepdims=keepdims))
    if ord == 1:
        return size.sum(axis, keepdims=keepdims)
    return size.max(axis, keepdims=keepdims)


def outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)


def cross(a: Any, b: Any) -> Any:
    need(a.ndim == b.ndim == 1, "it takes two vectors")
    (x, y, z), (u, v, w) = a, b
    return np.array((y * w - z * v, z * u - x * w, x * v - y * u))


def diff(a: Any, *, axis: Any = -1) -> Any:
    later, earlier = a.swapaxes(axis, 0)[1:].swapaxes(axis, 0), a.swapaxes(axis, 0)[:-1].swapaxes(axis, 0)
    return later != earlier if a.dtype == np.bool_ else later - earlier


def accumulate_rows(a: Any, out: Any, op: Any) -> None:
    """Running sums or products along the last axis, with the total in a register."""
    if a.ndim > 1:
        for i in range(len(a)):
            accumulate_rows(a[i], out[i], op)
    else:
        total = out.dtype.type(-0.0 if op == "add" else 1)
        for i in range(len(a)):
            total = total + out.dtype.type(a[i]) if op == "add" else total * out.dtype.type(a[i])
            out[i] = total


def around(a: Any, decimals: Any = 0) -> Any:
    if np.result_type(a) == np.result_type(a, 1.0):
        need(decimals == decimals, "the number of decimals is a constant")
        scale = 10.0 ** abs(decimals)
        return (
            np.rint(a) if decimals == 0 else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
        )
    need(np.result_type(a) != np.bool_, "it takes floats or integers")
    need(decimals >= 0, "the decimals of integers are a constant that is not negative")
    return a + 0


def ptp(a: Any, axis: Any = None) -> Any:
    return np.max(a, axis) - np.min(a, axis)


def interp(x: Any, xp: Any, fp: Any) -> Any:
    need(xp.ndim == fp.ndim == 1, "its points are two vectors")
    if len(xp) == 0 or len(xp) != len(fp):
        raise ValueError("np.interp takes some points, and one value for each")
    if np.ndim(x) == 0:
        return _interpolated(np.float64(x), xp, fp)
    values = np.empty(x.shape)
    for at in np.ndindex(x.shape):
        values[at] = _interpolated(np.float64(x[at]), xp, fp)
    return values


def _interpolated(x: Any, xp: Any, fp: Any) -> Any:
    after = np.searchsorted(xp, x, "right")
    low, high = max(after - 1, 0), min(after, len(xp) - 1)
    x0, x1, y0, y1 = np.float64(xp[low]), np.float64(xp[high]), np.float64(fp[low]), np.float64(fp[high])
    if x != x and len(xp) > 1:
        return x
    if low == high or x == x0:
        return y0
    slope = (y1 - y0) / (x1 - x0)
    from_left, from_right = slope * (x - x0) + y0, slope * (x - x1) + y1  # one may be NaN, where a value is infinite
    return from_left if from_left == from_left else y0 if from_right != from_right and y0 == y1 else from_right


def linspace(start: Any, stop: Any, num: Any = 50) -> Any:
    kind = np.result_type(start, stop, 1.0).type
    points = np.arange(num, dtype=kind) * ((kind(stop) - kind(start)) / max(num - 1, 1)) + kind(start)
    if num > 1:
        points[num - 1] = stop
    return points


def trace(a: Any) -> Any:
    need(a.ndim == 2, "it takes a matrix")
    return np.diag(a).sum()


def nansum(a: Any, axis: Any = None) -> Any:
    return np.where(a != a, a.dtype.type(0), a).sum(axis)


def nanmean(a: Any, axis: Any = None) -> Any:
    total = np.nansum(a + 0.0, axis)
    return (total / (a == a).sum(axis)).astype(total.dtype)


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return (np.abs(a - b * 1.0) <= atol + rtol * np.abs(b * 1.0)) & np.isfinite(b) | (a == b)


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return bool(np.all(np.isclose(a, b, rtol, atol)))


def bincount(x: Any, *, minlength: Any = 0) -> Any:
    length = minlength
    for value in x:
        if value < 0:
            raise ValueError("np.bincount takes no negative numbers")
        length = max(length, int(value) + 1)
    counts = np.zeros(length, np.int64)
    for value in x:
        counts[value] += 1
    return counts


def greatest_divisor(a: Any, b: Any, /) -> Any:
    larger, smaller = abs(int(a | 0)), abs(int(b | 0))
    while smaller:
        larger, smaller = smaller, larger % smaller
    return larger


def isqrt(n: Any, /) -> Any:
    if n < 0:
        raise ValueError("math.isqrt takes no negative number")
    root = min(int(math.sqrt(n | 0)), 3_037_000_499)  # whose square still fits
    return root - int(root * root > n)


def log_to_base(x: Any, base: Any, /) -> Any:
    return math.log(x) / math.log(base)


def limit(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    if a_min is None:
        return np.minimum(a, a_max)
    if a_max is None:
        return np.maximum(a, a_min)
    return np.clip(a, a_min, a_max)
