"""Routines that sort and search. Their loops avoid branches on data, which would be guessed wrong half of the time."""

from typing import Any

import numpy as np

from kscript.script.routines.shapes import need

_SHORT = 32  # a stretch that is sorted by counting
_LEVELS = 64


def _is_before(first: Any, second: Any) -> Any:
    """NaN sorts last."""
    return (first < second) | (second != second) & (first == first)


def argsort(a: Any, *, kind: Any = None) -> Any:
    """A stable merge sort, back and forth between two rows."""
    need(np.ndim(a) == 1, "it takes a vector")
    items = np.asarray(a)
    count, width, row = len(items), 1, 0
    keys, order = np.empty((2, count), items.dtype), np.empty((2, count), np.int64)
    keys[0], order[0] = items, np.arange(count)
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for place in range(start, stop):
                is_lower = _is_before(keys[row, min(right, stop - 1)], keys[row, min(left, middle - 1)])
                swaps = (left == middle) | (right < stop) & is_lower
                taken = left + (right - left) * int(swaps)
                keys[1 - row, place], order[1 - row, place] = keys[row, taken], order[row, taken]
                left, right = left + 1 - int(swaps), right + int(swaps)
        width, row = 2 * width, 1 - row
    return order[row]


def _partition(keys: Any, low: Any, high: Any, pivot: Any, test: Any) -> Any:
    """Move to the front the keys that pass `test` against the pivot, and give where the others start."""
    place = low
    for i in range(low, high):
        key = keys[i]
        keys[i], keys[place] = keys[place], key
        place += int(test(key, key if pivot is None else pivot))
    return place


def _sort_short(keys: Any, low: Any, count: Any) -> None:
    """Each key goes after all those that are lower, or equal and earlier."""
    short, places = np.zeros(_SHORT, keys.dtype), np.zeros(_SHORT, np.int64)
    for i in range(count):
        short[i] = keys[low + i]
    for j in range(count):
        key = short[j]
        for i in range(_SHORT):
            places[i] += (key < short[i]) | (key == short[i]) & (j < i)
    for i in range(count):
        keys[low + places[i]] = short[i]


def _quicksort(keys: Any, first: Any, last: Any) -> None:
    """Give the places from `first` to `last` the keys that sorting would. The longer side of each cut waits."""
    waiting, level, chance = np.empty((_LEVELS, 2), np.int64), 1, np.uint64(1)
    waiting[0, 0], waiting[0, 1] = 0, _partition(keys, 0, len(keys), None, np.equal)  # without NaN
    while level:
        level -= 1
        low, high = waiting[level, 0], waiting[level, 1]
        while low <= last and first < high:
            if high - low <= _SHORT:
                _sort_short(keys, low, high - low)
                break
            third, chance = (high - low) // 3, chance * np.uint64(6364136223846793005) + np.uint64(1)
            at = low + int(chance >> 33) % third
            x, y, z = keys[at], keys[at + third], keys[at + 2 * third]
            pivot = max(min(x, y), min(max(x, y), z))
            cut = _partition(keys, low, high, pivot, np.less)
            if cut == low:
                low = _partition(keys, low, high, pivot, np.less_equal)
            elif cut - low < high - cut:
                waiting[level, 0], waiting[level, 1], level, high = cut, high, level + 1, cut
            else:
                waiting[level, 0], waiting[level, 1], level, low = low, cut, level + 1, cut


def _sort_rows(keys: Any) -> None:
    if keys.ndim > 1:
        for row in keys:
            _sort_rows(row)
    else:
        _quicksort(keys, 0, len(keys) - 1)


def sort(a: Any, axis: Any = -1, *, kind: Any = None) -> Any:
    if kind in ("stable", "mergesort"):  # which keeps the order of 0.0 and -0.0
        return np.asarray(a)[np.argsort(a)]
    keys = np.array(np.ravel(a) if axis is None else a)
    _sort_rows(keys.swapaxes(-1 if axis is None else axis, -1))
    return keys


def sort_in_place(a: Any) -> None:
    for i, value in enumerate(np.sort(a)):
        a[i] = value


def reverse(items: Any) -> None:
    for i, value in enumerate(np.array(items)[::-1]):
        items[i] = value


def median(a: Any) -> Any:
    keys, low, high = np.ravel(a).copy(), (a.size - 1) // 2, a.size // 2
    _quicksort(keys, low, high)
    middle = keys[low : high + 1].mean()
    return middle.dtype.type(np.nan) if a.size and keys[a.size - 1] != keys[a.size - 1] else middle


def unique(ar: Any) -> Any:
    keys = np.sort(np.ravel(ar))
    is_first = np.ones(len(keys), np.bool_)
    for i in range(1, len(keys)):
        is_first[i] = _is_before(keys[i - 1], keys[i])
    return keys[is_first]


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
