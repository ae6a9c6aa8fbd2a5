"""numpy's reductions and statistics on tracers."""

import operator
from typing import Any

import numpy as np

from kscript import ops
from kscript.graph.tracing.trace import refusal
from kscript.graph.tracing.tracer import HANDLERS, Tracer, implements, lift, traced
from kscript.ir.scalars import as_dtype
from kscript.ops.reductions import total_type
from kscript.ops.sizes import axes_of, volume


def _reduced(reduction: ops.Operator, a: Any, axis: Any, keepdims: Any, dtype: Any = None) -> Tracer:
    x = lift(a)
    axis = None if not x.ndim and axis in (0, -1) else axis  # numpy lets a number have that axis
    typed = {} if dtype is None else {"dtype": as_dtype(np.dtype(dtype))}
    return traced(reduction, x, axis=tuple(sorted(axes_of(axis, x.ndim))), keepdims=bool(keepdims), **typed)


def _define_total(function: Any, reduction: ops.Operator, combine: np.ufunc, neutral: int) -> None:
    @implements(function)
    def total(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, initial: Any = None, where: Any = True
    ) -> Any:
        terms = a if where is True else np.where(where, a, np.asarray(neutral, lift(a).dtype))
        result = _reduced(reduction, terms, axis, keepdims, dtype)
        return result if initial is None else combine(result, lift(initial).astype(result.dtype))


def _define_extreme(functions: Any, reduction: ops.Operator, combine: np.ufunc) -> None:
    @implements(*functions)
    def extreme(a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None) -> Any:
        result = _reduced(reduction, a, axis, keepdims)
        return result if initial is None else combine(result, lift(initial).astype(result.dtype))


def _define_plain(function: Any, reduction: ops.Operator) -> None:
    implements(function)(lambda a, axis=None, *, keepdims=False: _reduced(reduction, a, axis, keepdims))


_define_total(np.sum, ops.sum, np.add, 0)
_define_total(np.prod, ops.prod, np.multiply, 1)
_define_extreme((np.max, np.amax), ops.max, np.maximum)
_define_extreme((np.min, np.amin), ops.min, np.minimum)
for _operator in (ops.any, ops.all, ops.argmax, ops.argmin):
    _define_plain(getattr(np, _operator.name), _operator)


@implements(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return _reduced(ops.mean, a, axis, keepdims, dtype)


@implements(np.var)
def _var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    squares = np.square(a - _mean(a, axis, dtype, keepdims=True))
    mean = _mean(squares, axis, dtype, keepdims=keepdims)
    if ddof == 0:
        return mean
    count = volume(a.shape[n] for n in axes_of(axis, a.ndim))
    return (mean * (count / np.maximum(count - ddof, 0)).astype(np.result_type(mean, np.float32))).astype(mean.dtype)


@implements(np.std)
def _std(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return np.sqrt(_var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    x, weights = lift(a), lift(weights)
    dtype = np.result_type(x, weights, *[float] * (not x.node.dtype.is_float))
    if weights.ndim != x.ndim:
        weights = np.moveaxis(weights[(..., *[None] * (x.ndim - 1))], 0, operator.index(axis))
    weights = weights.astype(dtype, copy=False)
    return np.sum(x * weights, axis, keepdims=keepdims) / np.sum(weights, axis, keepdims=keepdims)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(a.astype(bool, copy=False), axis, keepdims=keepdims)


def _without_nan(a: Any, stand_in: float) -> Any:
    return np.where(np.isnan(a), stand_in, a) if a.node.dtype.is_float else a


@implements(np.nansum)
def _nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(_without_nan(a, 0), axis, dtype, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if not a.node.dtype.is_float:
        return _mean(a, axis, keepdims=keepdims)
    return (_nansum(a, axis, keepdims=keepdims) / np.sum(a == a, axis, keepdims=keepdims)).astype(a.dtype)


def _define_nan_extreme(function: Any, extreme: Any, worst: float) -> None:
    @implements(function)
    def nan_extreme(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        best = extreme(_without_nan(a, worst), axis, keepdims=keepdims)
        return np.where(np.any(a == a, axis, keepdims=keepdims), best, np.nan) if a.node.dtype.is_float else best


_define_nan_extreme(np.nanmax, np.max, -np.inf)
_define_nan_extreme(np.nanmin, np.min, np.inf)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    sizes = abs(x if x.node.dtype.is_float else x.astype(float))
    count = len(axes_of(axis, x.ndim))
    if ord is None or ord == ("fro" if count == 2 else 2):
        return np.sqrt(np.sum(sizes * sizes, axis, keepdims=keepdims))
    if count != 1:
        raise refusal(f"the matrix norm of order {ord} cannot be traced", "Write it with np.sum and np.max.")
    if ord in (np.inf, -np.inf):
        return (np.max if ord > 0 else np.min)(sizes, axis, keepdims=keepdims)
    if ord == 0:
        return np.sum((sizes != 0).astype(sizes.dtype), axis, keepdims=keepdims)
    return np.sum(sizes**ord, axis, keepdims=keepdims) ** (1 / ord)


@implements(np.ufunc.accumulate)
def _accumulate(op: str, a: Any, axis: Any = 0, dtype: Any = None) -> Any:
    x = lift(a).reshape(-1) if axis is None or not a.ndim else lift(a)
    if dtype is not None or op in ("add", "mul"):
        x = x.astype(total_type(x.node.dtype).numpy if dtype is None else dtype, copy=False)
    return traced(ops.accumulate, x, axis=axes_of(axis or 0, x.ndim)[0], op=op)


HANDLERS[np.cumsum] = lambda a, axis=None, dtype=None: _accumulate("add", a, axis, dtype)
HANDLERS[np.cumprod] = lambda a, axis=None, dtype=None: _accumulate("mul", a, axis, dtype)
