"""numpy's functions that make, reshape, join and split arrays, on tracers."""

import operator
from itertools import pairwise
from typing import Any

import numpy as np

from kscript import ops
from kscript.graph.tracing.indexing import reshaped_view
from kscript.graph.tracing.numbers import as_dim, as_shape
from kscript.graph.tracing.trace import current, refusal
from kscript.graph.tracing.tracer import HANDLERS, Tracer, implements, lift, traced
from kscript.ops.movement import merges_axes
from kscript.ops.sizes import Size, axes_of, broadcast_shapes, shown, volume

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")

HANDLERS[np.shape] = lambda a: lift(a).shape
HANDLERS[np.ndim] = lambda a: lift(a).ndim
HANDLERS[np.size] = lambda a, axis=None: volume(lift(a).shape[n] for n in axes_of(axis, lift(a).ndim))


def _loose_view(x: Tracer, operator: ops.Operator, **attributes: Any) -> Tracer:
    """A view that cannot be written, or that numpy may make a copy of."""
    return x.view(lambda base: current().apply(operator, base, **attributes))


def on_axis(x: Any, axis: int, part: Any) -> Any:
    return x[(*[slice(None)] * (axis % x.ndim), part)]


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tracer:
    sizes = as_shape(shape)
    if any(size < 0 for size in sizes):
        raise ValueError("negative dimensions are not allowed")
    fill = lift(np.array(fill_value, dtype) if type(fill_value) in (bool, int, float) else fill_value)
    return traced(ops.broadcast_to, fill.astype(dtype or fill.dtype, copy=False), shape=sizes)


def arange(length: Any) -> Tracer:
    return traced(ops.arange, length=as_dim(length))


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return full(lift(a).shape if shape is None else shape, fill_value, dtype or lift(a).dtype)


HANDLERS[np.ones_like] = lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape)
HANDLERS[np.zeros_like] = HANDLERS[np.empty_like] = lambda a, dtype=None, *, shape=None: _full_like(
    a, 0, dtype, shape=shape
)


def _quotient(total: Any, part: Any) -> Any:
    """Without a division where the sizes cancel."""
    if isinstance(total, Size) and isinstance(part, Size):
        whole, left = total.poly.divide(part.poly)
        if left == 0:
            return ops.sizes.as_dim(whole)
    return total // part


@implements(np.reshape)
def _reshape(a: Any, /, shape: Any, order: str = "C") -> Any:
    x, sizes = lift(a), list(as_shape(shape))
    if order == "F":
        return _reshape(x.T, sizes[::-1]).T
    if order != "C":
        raise refusal(f"the order {order!r} depends on an array's layout", "Use the order 'C' or 'F'.")
    unknown = [axis for axis, size in enumerate(sizes) if size < 0]
    if unknown:
        rest = volume(size for axis, size in enumerate(sizes) if axis not in unknown)
        if len(unknown) > 1 or rest < 1:
            raise ValueError(f"cannot reshape an array of shape {shown(x.shape)} into shape {shown(sizes)}")
        sizes[unknown[0]] = _quotient(x.size, rest)
    if merges_axes(x.node.shape, tuple(sizes)):
        return _loose_view(x, ops.reshape, shape=tuple(sizes))
    return reshaped_view(x, sizes)


@implements(np.ravel)
def _ravel(a: Any) -> Any:
    return _loose_view(lift(a), ops.reshape, shape=(lift(a).size,))


@implements(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Any:
    x, trace = lift(a), current()
    order = tuple(reversed(range(x.ndim))) if axes is None else axes_of(axes, x.ndim)
    return x.view(
        lambda base: trace.apply(ops.transpose, base, axes=order),
        lambda _, part: trace.apply(ops.transpose, part, axes=tuple(map(order.index, range(len(order))))),
    )


@implements(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    moves = dict(zip(axes_of(destination, a.ndim), axes_of(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moves.values())
    return _transpose(a, [moves[axis] if axis in moves else next(others) for axis in range(a.ndim)])


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    (first,), (second,) = axes_of(axis1, a.ndim), axes_of(axis2, a.ndim)
    return _transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


HANDLERS[np.matrix_transpose] = lambda x: _swapaxes(x, -1, -2)


@implements(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    dropped = [n for n in axes_of(axis, a.ndim) if axis is not None or a.shape[n] == 1]
    if any(a.shape[n] != 1 for n in dropped):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return reshaped_view(a, [size for n, size in enumerate(a.shape) if n not in dropped])


@implements(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    x = lift(a)
    rank = x.ndim + (len(axis) if isinstance(axis, (tuple, list)) else 1)
    added, sizes = axes_of(axis, rank), iter(x.shape)
    return reshaped_view(x, [1 if n in added else next(sizes) for n in range(rank)])


def _at_least(rank: int, *arrays: Any) -> Any:
    raised = tuple(x if x.ndim >= rank else x[(None,) * (rank - x.ndim)] for x in map(lift, arrays))
    return raised[0] if len(raised) == 1 else raised


HANDLERS[np.atleast_1d] = lambda *arrays: _at_least(1, *arrays)
HANDLERS[np.atleast_2d] = lambda *arrays: _at_least(2, *arrays)


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Any:
    return _loose_view(lift(array), ops.broadcast_to, shape=as_shape(shape))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> Any:
    shape = broadcast_shapes(*(lift(x).shape for x in args))
    return tuple(_broadcast_to(x, shape) for x in args)


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> Any:
    axes = [1 - n if indexing == "xy" and n < 2 <= len(xi) else n for n in range(len(xi))]
    lines = [
        lift(x).reshape([-1 if n == axis else 1 for n in range(len(xi))]) for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(grid.copy() for grid in _broadcast_arrays(*lines))


@implements(np.concatenate)
def _concatenate(arrays: Any, /, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = [lift(x).reshape(-1) if axis is None else lift(x) for x in arrays]
    common = dtype or np.result_type(*parts)
    (axis,) = axes_of(axis or 0, parts[0].ndim)
    return traced(ops.concatenate, *(part.astype(common, copy=False) for part in parts), axis=axis)


@implements(np.stack)
def _stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    return _concatenate([_expand_dims(x, axis) for x in arrays], axis, dtype=dtype)


HANDLERS[np.vstack] = lambda tup: _concatenate([_at_least(2, x) for x in tup])
HANDLERS[np.hstack] = lambda tup: _concatenate([_at_least(1, x) for x in tup], int(lift(tup[0]).ndim > 1))
HANDLERS[np.column_stack] = lambda tup: _concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(lift, tup)], 1)
HANDLERS[np.append] = lambda arr, values, axis=None: _concatenate([arr, values], axis)


@implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    (axis,), cuts = axes_of(axis, ary.ndim), indices_or_sections
    if np.ndim(cuts) == 0:
        count, length = operator.index(cuts), ary.shape[axis]
        extra = 0 if length % count == 0 else operator.index(length % count)
        cuts = [length // count * n + min(n, extra) for n in range(1, count)]
    return [on_axis(ary, axis, slice(start, stop)) for start, stop in pairwise([None, *cuts, None])]


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    if np.ndim(indices_or_sections) == 0 and ary.shape[axis] % operator.index(indices_or_sections) != 0:
        raise ValueError("array split does not result in an equal division")
    return _array_split(ary, indices_or_sections, axis)


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    return m[tuple(slice(None, None, -1 if n in axes_of(axis, m.ndim) else None) for n in range(m.ndim))]


HANDLERS[np.flipud], HANDLERS[np.fliplr] = lambda m: _flip(m, 0), lambda m: _flip(m, 1)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.reshape(-1), shift, 0).reshape(a.shape).copy()
    for step, given in np.broadcast(np.asarray(shift), np.asarray(axis)):
        (n,), cut = axes_of(given, a.ndim), -int(step)
        if a.shape[n] < abs(cut):
            cut = cut % a.shape[n] if a.shape[n] else 0
        a = _concatenate([on_axis(a, n, slice(cut, None)), on_axis(a, n, slice(cut))], n)
    return a


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = as_shape(reps)
    x = _at_least(len(counts), A)
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    copies = _broadcast_to(x[(None, slice(None)) * x.ndim], [size for pair in pairs for size in pair])
    return copies.reshape([count * size for count, size in pairs]).copy()


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x = lift(a).reshape(-1) if axis is None or not lift(a).ndim else lift(a)
    (axis,) = axes_of(axis or 0, x.ndim)
    if np.ndim(repeats):
        return np.take(x, np.repeat(np.arange(operator.index(x.shape[axis])), np.asarray(repeats)), axis)
    before, after, count = x.shape[: axis + 1], x.shape[axis + 1 :], as_dim(repeats)
    copies = _broadcast_to(_expand_dims(x, axis + 1), (*before, count, *after))
    return copies.reshape((*before[:-1], before[-1] * count, *after)).copy()


def _pairs(given: Any, rank: int) -> Any:
    """numpy's ways to give a value for both ends of every axis."""
    nested = given.tolist() if isinstance(given, np.ndarray) else given
    rows = nested if isinstance(nested, (tuple, list)) else [nested]
    pairs = [list(row) for row in rows] if any(map(np.iterable, rows)) else [list(rows)]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ValueError(f"np.pad takes a value, a pair, or a pair for each of the {rank} axes, but got {given}")
    return [(pair[0], pair[-1]) for pair in pairs] * (rank if len(pairs) == 1 else 1)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    x = lift(array)
    if mode not in _PAD_MODES:
        raise refusal(f"np.pad cannot be traced in the mode {mode!r}", f"The modes are {', '.join(_PAD_MODES)}.")
    widths = [(as_dim(before), as_dim(after)) for before, after in _pairs(pad_width, x.ndim)]
    if any(width < 0 for pair in widths for width in pair):
        raise ValueError("index can't contain negative values")
    if not isinstance(constant_values, (tuple, list)) and not np.ndim(constant_values):
        return traced(ops.pad, x, full((), constant_values, x.dtype), widths=tuple(widths), mode=mode)
    for axis, ((before, after), values) in enumerate(zip(widths, _pairs(constant_values, x.ndim), strict=True)):
        for width, value in zip(((before, 0), (0, after)), values, strict=True):
            x = _pad(x, [width if n == axis else (0, 0) for n in range(x.ndim)], mode, constant_values=value)
    return x


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    sizes = dict(zip(axes_of(axis, x.ndim), as_shape(window_shape), strict=True))
    if any(size > x.shape[n] or size < 0 for n, size in sizes.items()):
        raise ValueError("window shape cannot be negative or larger than input array shape")
    window, ones = tuple(sizes.get(n, 1) for n in range(x.ndim)), (1,) * x.ndim
    patches = _loose_view(x, ops.windows, window=window, strides=ones, dilations=ones)
    within = _moveaxis(patches, [x.ndim + n for n in sizes], range(x.ndim, x.ndim + len(sizes)))
    return reshaped_view(within, within.shape[: x.ndim + len(sizes)])


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: Any = -1) -> Any:
    (axis,) = axes_of(axis, a.ndim)
    for _ in range(n):
        later, earlier = on_axis(a, axis, slice(1, None)), on_axis(a, axis, slice(-1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


def _triangle(m: Any, keeps: Any, k: Any) -> Any:
    x = _at_least(2, m) if m.ndim > 1 else _broadcast_to(m, m.shape * 2)
    return np.where(keeps(arange(x.shape[-1]) - arange(x.shape[-2])[:, None], k), x, np.zeros((), x.dtype))


HANDLERS[np.tril] = lambda m, k=0: _triangle(m, np.less_equal, k)
HANDLERS[np.triu] = lambda m, k=0: _triangle(m, np.greater_equal, k)


@implements(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    planes = _moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    length = min(planes.shape[-2:])
    return np.einsum("...ii->...i", planes[..., :length, :length])


HANDLERS[np.trace] = lambda a, offset=0, axis1=0, axis2=1: np.sum(_diagonal(a, offset, axis1, axis2), -1)


@implements(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return _diagonal(v, k)
    square = np.where(arange(v.shape[0])[:, None] == arange(v.shape[0]), v, np.zeros((), v.dtype))
    return _pad(square, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))])
