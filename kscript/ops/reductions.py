"""Reductions along axes, running reductions, and reductions over sliding windows."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

from kscript import te
from kscript.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType
from kscript.ir.promotion import Value
from kscript.ir.reducers import REDUCERS
from kscript.ops.array import Array, Index, Kind, filled, if_all, of_tensor, operator, reduce_axes, scalar, stored
from kscript.ops.elementwise import ELEMENTWISE, astype
from kscript.ops.movement import pad, size, windows
from kscript.ops.sizes import Shape, axes_of, volume
from kscript.te import Formula

_Reducer = Callable[[Formula, Sequence[te.ReduceAxis]], Formula]


def total_type(dtype: DType) -> DType:
    """The type of numpy's sums and products."""
    return dtype if dtype.is_float else UINT64 if dtype.kind == "uint" else INT64


def working_type(dtype: DType) -> DType:
    """The type in which to add up values of `dtype`."""
    return FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype


def rounded(total: Array, dtype: DType) -> Array:
    """A reduction's result in a type that may be narrower than the one in which it ran."""
    return total if total.dtype is dtype else astype(stored(total, "total"), dtype=dtype)


def _reduce(reducer: _Reducer, x: Array, axis: Any, keepdims: bool, dtype: DType | None = None) -> Array:
    axes = sorted(axes_of(axis, x.ndim))
    kept = [n for n in range(x.ndim) if keepdims or n not in axes]

    def element(at: Index) -> Formula:
        loops, places = reduce_axes(x.shape[n] for n in axes)
        index = dict(zip(kept, at, strict=True)) | dict(zip(axes, places, strict=True))
        return reducer(x[(index[n] for n in range(x.ndim))], loops)

    return Array((1 if n in axes else x.shape[n] for n in kept), dtype or x.dtype, element)


def _total(reducer: Callable[..., Formula], x: Array, axis: Any, keepdims: bool, dtype: DType) -> Array:
    terms = astype(astype(x, dtype=dtype), dtype=working_type(dtype))
    return _reduce(lambda term, loops: reducer(term, loops, dtype=terms.dtype), terms, axis, keepdims)


def _extreme(reducer: _Reducer, x: Array, axis: Any, keepdims: bool, dtype: DType | None = None) -> Array:
    if builtins.any(x.shape[n] < 1 for n in axes_of(axis, x.ndim)):
        raise ValueError(f"cannot take the {reducer.__name__} of a zero-size array")
    return _reduce(reducer, x, axis, keepdims, dtype)


@operator(Kind.REDUCTION)
def sum(x: Array, *, axis: Any = None, keepdims: bool = False, dtype: DType | None = None) -> Array:
    dtype = dtype or total_type(x.dtype)
    return rounded(_total(te.sum, x, axis, keepdims, dtype), dtype)


@operator(Kind.REDUCTION)
def prod(x: Array, *, axis: Any = None, keepdims: bool = False, dtype: DType | None = None) -> Array:
    dtype = dtype or total_type(x.dtype)
    return rounded(_total(te.prod, x, axis, keepdims, dtype), dtype)


@operator(Kind.REDUCTION)
def mean(x: Array, *, axis: Any = None, keepdims: bool = False, dtype: DType | None = None) -> Array:
    dtype = dtype or (x.dtype if x.dtype.is_float else FLOAT64)
    total = stored(_total(te.sum, x, axis, keepdims, dtype), "total")
    count = size(value=volume(x.shape[n] for n in axes_of(axis, x.ndim)))
    return astype(
        ELEMENTWISE["divide"](total, astype(count, dtype=total.dtype) if dtype.is_float else count), dtype=dtype
    )


@operator(Kind.REDUCTION)
def max(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
    return _extreme(te.max, x, axis, keepdims)


@operator(Kind.REDUCTION)
def min(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
    return _extreme(te.min, x, axis, keepdims)


@operator(Kind.REDUCTION)
def argmax(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
    return _extreme(te.argmax, x, axis, keepdims, INT64)


@operator(Kind.REDUCTION)
def argmin(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
    return _extreme(te.argmin, x, axis, keepdims, INT64)


@operator(Kind.REDUCTION)
def any(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
    return _reduce(te.any, x, axis, keepdims, BOOL)


@operator(Kind.REDUCTION)
def all(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
    return _reduce(te.all, x, axis, keepdims, BOOL)


@operator(Kind.WINDOW)
def accumulate(x: Array, *, axis: int, op: str) -> Array:
    """The running result of `op`, which is add, mul, min or max."""

    def element(itself: Array, at: Index) -> Formula:
        before = (*at[:axis], at[axis] - 1, *at[axis + 1 :])
        return if_all([before[axis]], lambda: te.call(op, itself[before], x[at]), lambda: x[at])

    return of_tensor(filled(x.shape, x.dtype, element, "running"))


@operator(Kind.WINDOW)
def pool(
    x: Array,
    *,
    op: str,
    window: Shape,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[tuple[int, int]],
) -> Array:
    """The sum (add) or the max of each window. The attributes have an entry for every axis. Padding never counts."""
    identity = scalar(Formula(Value(REDUCERS[op].identity([x.dtype])[0])))
    patches = windows(pad(x, identity, widths=pads), window=window, strides=strides, dilations=dilations)
    within = range(x.ndim, patches.ndim)
    return sum(patches, axis=within, dtype=x.dtype) if op == "add" else max(patches, axis=within)
