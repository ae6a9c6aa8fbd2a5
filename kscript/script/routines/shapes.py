"""Routines that move and join cells."""

from typing import Any

import numpy as np


def need(condition: object, problem: str) -> None:
    """Refuse the kernel unless a constant condition holds."""


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    rolled = np.empty_like(a)
    source, destination = (
        (a.ravel(), rolled.ravel()) if axis is None else (a.swapaxes(axis, 0), rolled.swapaxes(axis, 0))
    )
    count = len(source)
    cut = shift % count
    for i in range(count - cut):
        destination[cut + i] = source[i]
    for i in range(cut):
        destination[i] = source[count - cut + i]
    return rolled


def flip(m: Any, axis: Any = None) -> Any:
    if axis is not None:
        return m.swapaxes(axis, 0)[::-1].swapaxes(axis, 0)
    need(m.ndim in (1, 2), "without an axis it takes a vector or a matrix")
    return m[::-1] if m.ndim == 1 else m[::-1, ::-1]


def stack(arrays: Any, axis: Any = 0) -> Any:
    return np.concatenate(_with_new_axis(arrays, axis), axis)


def _with_new_axis(arrays: Any, axis: Any) -> Any:
    return (np.expand_dims(arrays[0], axis), *_with_new_axis(arrays[1:], axis)) if arrays else ()


def hstack(tup: Any) -> Any:
    return np.concatenate(tup, 0 if tup[0].ndim == 1 else 1)


def vstack(tup: Any) -> Any:
    return np.concatenate(_as_matrices(tup))


def _as_matrices(arrays: Any) -> Any:
    return (arrays[0][None] if arrays[0].ndim == 1 else arrays[0], *_as_matrices(arrays[1:])) if arrays else ()


def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate((arr, np.array((values,)) if np.ndim(values) == 0 else values), axis)


def _is_above(m: Any, k: Any) -> Any:
    """For each cell, whether it is above the diagonal `k`."""
    need(m.ndim > 1 and np.ndim(k) == 0, "it takes a matrix, or a stack of them, and the number of a diagonal")
    return np.arange(m.shape[-1]) > np.arange(m.shape[-2])[:, None] + (k | 0)


def tril(m: Any, k: Any = 0) -> Any:
    return np.where(_is_above(m, k), m.dtype.type(0), m)


def triu(m: Any, k: Any = 0) -> Any:
    return np.where(_is_above(m, k - 1), m, m.dtype.type(0))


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


def flatnonzero(a: Any) -> Any:
    return np.arange(a.size)[np.ravel(a) != 0]


def nonzero(a: Any) -> Any:
    need(a.ndim == 1, "it takes a vector")
    return (np.flatnonzero(a),)
