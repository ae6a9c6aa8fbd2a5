"""Functions of numpy and math that are short loops, written in the kernel language. Python never runs this code."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def need(condition: object, problem: str) -> None:
    """Refuse the kernel unless a constant condition holds."""


def norm(x: Any, ord: Any = None, axis: Any = None) -> Any:
    need(ord is None or (ord in (1, 2, np.inf) and (x.ndim == 1 or axis is not None)), "ord is 1, 2 or inf, on vectors")
    size = np.abs(x + 0.0)
    if ord is None or ord == 2:
        return np.sqrt((size * size).sum(axis))
    if ord == 1:
        return size.sum(axis)
    return size.max(axis)


def outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)


def cross(a: Any, b: Any) -> Any:
    need(a.ndim == b.ndim == 1, "it takes two vectors")
    (x, y, z), (u, v, w) = a, b
    return np.array((y * w - z * v, z * u - x * w, x * v - y * u))


def diff(a: Any) -> Any:
    if a.dtype == np.bool_:
        return a[..., 1:] != a[..., :-1]
    return a[..., 1:] - a[..., :-1]


def roll(a: Any, shift: Any) -> Any:
    need(a.ndim == 1, "it takes a vector")
    rolled, count = np.empty_like(a), len(a)
    cut = shift % count
    for i in range(count - cut):
        rolled[cut + i] = a[i]
    for i in range(cut):
        rolled[i] = a[count - cut + i]
    return rolled


def flip(m: Any) -> Any:
    need(m.ndim in (1, 2), "it takes a vector or a matrix")
    return m[::-1] if m.ndim == 1 else m[::-1, ::-1]


def linspace(start: Any, stop: Any, num: Any = 50) -> Any:
    kind = np.result_type(start, stop, 1.0).type
    points = np.arange(num, dtype=kind) * ((kind(stop) - kind(start)) / max(num - 1, 1)) + kind(start)
    if num > 1:
        points[num - 1] = stop
    return points


def eye(N: Any, *, dtype: Any = np.float64) -> Any:
    matrix = np.empty((N, N), dtype)
    for i, j in np.ndindex(N, N):
        matrix[i, j] = i == j
    return matrix


def diag(v: Any) -> Any:
    need(v.ndim in (1, 2), "it takes a vector or a matrix")
    if v.ndim == 1:
        return np.where(np.eye(len(v), dtype=np.bool_), v, v.dtype.type(0))
    diagonal = np.empty(min(v.shape), v.dtype)
    for i in range(len(diagonal)):
        diagonal[i] = v[i, i]
    return diagonal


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


def flatnonzero(a: Any) -> Any:
    return np.arange(a.size)[np.ravel(a) != 0]


def nonzero(a: Any) -> Any:
    need(a.ndim == 1, "it takes a vector")
    return (np.flatnonzero(a),)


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


def _is_before(first: Any, second: Any) -> Any:
    """NaN sorts last."""
    return (first < second) | (second != second) & (first == first)


def _sorted_with(keys: Any, order: Any) -> Any:
    """A stable merge sort between the two rows of `keys`, and of `order` if given. Gives the row with the result."""
    count, width, row = keys.shape[1], 1, 0
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for place in range(start, stop):
                # Without a branch, which would be guessed wrong half of the time.
                is_lower = _is_before(keys[row, min(right, stop - 1)], keys[row, min(left, middle - 1)])
                swaps = (left == middle) | (right < stop) & is_lower
                taken = left + (right - left) * int(swaps)
                keys[1 - row, place] = keys[row, taken]
                if order is not None:
                    order[1 - row, place] = order[row, taken]
                left, right = left + 1 - int(swaps), right + int(swaps)
        width, row = 2 * width, 1 - row
    return row


def _as_keys(a: Any) -> Any:
    need(a.ndim == 1, "it takes a vector")
    keys = np.empty((2, len(a)), a.dtype)
    keys[0] = a
    return keys


def sort(a: Any, *, kind: Any = None) -> Any:
    keys = _as_keys(np.asarray(a))
    return keys[_sorted_with(keys, None)]


def argsort(a: Any, *, kind: Any = None) -> Any:
    order = _as_keys(np.arange(len(a)))
    return order[_sorted_with(_as_keys(np.asarray(a)), order)]


def sort_in_place(a: Any) -> None:
    for place, value in enumerate(np.sort(a)):
        a[place] = value


def reverse(items: Any) -> None:
    for place, value in enumerate(np.array(items)[::-1]):
        items[place] = value


def median(a: Any) -> Any:
    ordered = np.sort(np.ravel(a))
    middle = ordered[(a.size - 1) // 2 : a.size // 2 + 1].mean()
    return middle.dtype.type(np.nan) if a.size and ordered[a.size - 1] != ordered[a.size - 1] else middle


def _place_in(a: Any, value: Any, side: Any) -> Any:
    low, high = 0, len(a)
    while low < high:
        middle = (low + high) // 2
        if _is_before(a[middle], value) if side == "left" else not _is_before(value, a[middle]):
            low = middle + 1
        else:
            high = middle
    return np.int64(low)


def searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    need(a.ndim == 1 and side in ("left", "right"), "it searches a vector, from the left or the right")
    if np.ndim(v) == 0:
        return _place_in(a, v, side)
    places = np.empty(v.shape, np.int64)
    for at in np.ndindex(v.shape):
        places[at] = _place_in(a, v[at], side)
    return places


def gcd(a: Any, b: Any, /) -> Any:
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


def clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    if a_min is None:
        return np.minimum(a, a_max)
    if a_max is None:
        return np.maximum(a, a_min)
    return np.clip(a, a_min, a_max)


ARRAY_METHODS: dict[str, Callable[..., Any]] = {"clip": clip, "sort": sort_in_place, "argsort": argsort}
LIST_METHODS: dict[str, Callable[..., Any]] = {"sort": sort_in_place, "reverse": reverse}
HELPERS = (_is_before, _sorted_with, _as_keys, _place_in)

ROUTINES: dict[object, Callable[..., Any]] = {
    **{vars(np)[each.__name__]: each for each in (outer, cross, diff, roll, flip, linspace, eye, diag, trace)},
    **{vars(np)[each.__name__]: each for each in (nansum, nanmean, isclose, allclose, flatnonzero, nonzero, bincount)},
    **{vars(np)[each.__name__]: each for each in (sort, argsort, median, searchsorted)},
    **{np.linalg.norm: norm, np.identity: eye, math.gcd: gcd, math.isqrt: isqrt},
}
