"""numpy's functions that are short formulas of others."""

from typing import Any

import numpy as np

from kscript.graph.tracing.tracer import HANDLERS, implements, lift

HANDLERS[np.vsplit] = lambda ary, sections: np.split(ary, sections, 0)
HANDLERS[np.hsplit] = lambda ary, sections: np.split(ary, sections, int(ary.ndim > 1))
HANDLERS[np.unstack] = lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0))
HANDLERS[np.array_equal] = lambda a1, a2: lift(a1).shape == lift(a2).shape and np.all(lift(a1) == a2)
HANDLERS[np.dstack] = lambda tup: np.concatenate(
    [x if x.ndim > 2 else np.atleast_2d(x)[..., None] for x in map(lift, tup)], 2
)


@implements(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, axes[1]), *axes)
    return m


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    rank = max(lift(a).ndim, lift(b).ndim)
    outer, inner = (x[(None,) * (rank - x.ndim)] for x in map(lift, (a, b)))
    blocks = outer[(slice(None), None) * rank] * inner[(None, slice(None)) * rank]
    return blocks.reshape([count * size for count, size in zip(outer.shape, inner.shape, strict=True)]).copy()


@implements(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    u, v = (np.moveaxis(x, axis, 0) for x in (a, b))
    if u.shape[0] != 3 or v.shape[0] != 3:
        raise ValueError("a traced cross product takes vectors of length 3")
    return np.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights = np.moveaxis(y, axis, -1)
    if x is not None:
        dx = np.diff(lift(x) if lift(x).ndim == 1 else np.moveaxis(x, axis, -1))
    return (dx * (heights[..., 1:] + heights[..., :-1]) / 2.0).sum(-1)


@implements(np.nanvar)
def _nanvar(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    squares = np.where(a == a, np.square(a - np.nanmean(a, axis, keepdims=True)), 0)
    freedom = np.sum(a == a, axis, keepdims=keepdims) - ddof
    return np.where(freedom > 0, squares.sum(axis, keepdims=keepdims) / freedom, np.nan).astype(squares.dtype)


HANDLERS[np.nanstd] = lambda a, axis=None, *, ddof=0, keepdims=False: np.sqrt(
    _nanvar(a, axis, ddof=ddof, keepdims=keepdims)
)


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    parts = [lift(x).astype(np.float64, copy=False) for x in (m, y) if x is not None]
    rows = [np.atleast_2d(x if rowvar else x.T) for x in parts]
    x = np.concatenate(rows) if len(rows) > 1 else rows[0]
    centred = x - x.mean(1, keepdims=True)
    return np.squeeze(centred @ centred.T / np.maximum(x.shape[1] - (1 - bias if ddof is None else ddof), 0)).copy()


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = _cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviation = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / deviation[:, None] / deviation, -1, 1)
