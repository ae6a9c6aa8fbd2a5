"""Reading and writing parts of a tracer."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from kscript import ops
from kscript.graph.nodes import Node
from kscript.graph.tracing.numbers import as_dim, is_weak
from kscript.graph.tracing.trace import current
from kscript.graph.tracing.tracer import HANDLERS, Tracer, implements, lift, traced
from kscript.ops.movement import Span
from kscript.ops.sizes import Dim, axes_of, shown

_MASK_HINT = "A result's shape cannot depend on data. Keep the shape, as np.where(mask, x, 0) does."


def _span(part: slice, length: Dim) -> Span:
    step = 1 if part.step is None else operator.index(part.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(end: Any, default: Dim) -> Any:
        if end is None:
            return default
        place = as_dim(end) + length if as_dim(end) < 0 else as_dim(end)
        return low if place < low else high if place > high else place

    first, stop = clamped(part.start, low if step > 0 else high), clamped(part.stop, high if step > 0 else low)
    distance = stop - first if step > 0 else first - stop
    return (first, (distance + abs(step) - 1) // abs(step), step) if distance >= 0 else (0, 0, 1)


def _place(index: Any, length: Dim, axis: int) -> Any:
    place = as_dim(index) + length if as_dim(index) < 0 else as_dim(index)
    if place < 0 or place >= length:
        raise IndexError(f"index {operator.index(index)} is out of bounds for axis {axis} with size {int(length)}")
    return place


def _is_integer(entry: Any) -> bool:
    if isinstance(entry, Tracer):
        return False
    return isinstance(entry, (int, np.integer)) and not isinstance(entry, bool)


def _entries(x: Tracer, key: Any) -> list[Any]:
    """None, slices, integers, integer tracers, and one ellipsis that stands for no axis."""
    entries: list[Any] = []
    masks = []
    for entry in key if type(key) is tuple else (key,):
        if entry is None or entry is ... or isinstance(entry, slice) or _is_integer(entry):
            entries.append(entry)
            continue
        array = lift(np.zeros(0, np.intp) if type(entry) is list and not entry else entry)
        if array.dtype == bool and array.ndim:
            mask = array.known("select by it", _MASK_HINT)
            masks.append((len(entries), mask.shape))
            entries += map(lift, np.nonzero(mask))
        elif array.node.dtype.is_integer:
            entries.append(array)
        else:
            raise IndexError("only integers, slices, an ellipsis, None and integer or boolean arrays are valid indices")
    used = sum(entry is not None and entry is not ... for entry in entries)
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    if used > x.ndim or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of rank {x.ndim}")
    gap = ellipses[0] if ellipses else len(entries)
    for at, shape in masks:
        axis = sum(entry is not None and entry is not ... for entry in entries[:at]) + (x.ndim - used) * (at > gap)
        if x.shape[axis : axis + len(shape)] != shape:
            raise IndexError(f"a boolean index of shape {shape} does not match an array of shape {shown(x.shape)}")
    return [*entries[:gap], *[slice(None)] * (x.ndim - used), *entries[gap:]]


def reshaped_view(x: Tracer, shape: Sequence[Dim]) -> Tracer:
    """For a reshape that numpy can always do without a copy."""
    trace = current()
    return x.view(
        lambda base: trace.apply(ops.reshape, base, shape=tuple(shape)),
        lambda base, part: trace.apply(ops.reshape, part, shape=base.shape),
    )


def _basic(x: Tracer, entries: Sequence[Any]) -> Tracer:
    """The view that slices, integers and new axes select. An integer array leaves its axis whole."""
    spans: list[Span] = []
    shape: list[Dim] = []
    for entry in entries:
        if entry is None:
            shape.append(1)
        elif _is_integer(entry):
            spans.append((_place(entry, x.shape[len(spans)], len(spans)), 1, 1))
        elif entry is not ...:
            spans.append(_span(entry if isinstance(entry, slice) else slice(None), x.shape[len(spans)]))
            shape.append(spans[-1][1])
    trace = current()

    def write(base: Node, part: Node) -> Node:
        return trace.apply(ops.assign, base, part, spans=tuple(spans))

    if any(_is_integer(entry) or (isinstance(entry, slice) and entry != slice(None)) for entry in entries):
        x = x.view(lambda base: trace.apply(ops.slice, base, spans=tuple(spans)), write)
    return reshaped_view(x, shape) if any(entry is None or _is_integer(entry) for entry in entries) else x


def _advanced(x: Tracer, entries: Sequence[Any]) -> tuple[Tracer, list[Tracer], int]:
    """A view in which the axes that arrays index are neighbours, those arrays, and the first such axis."""
    entries = [lift(entry) if _is_integer(entry) else entry for entry in entries]
    places = [at for at, entry in enumerate(entries) if isinstance(entry, Tracer)]
    axes = [sum(entry is not ... for entry in entries[:at]) for at in places]
    view, indices = _basic(x, entries), [entries[at] for at in places]
    if places[-1] - places[0] < len(places):
        return view, indices, axes[0]
    return HANDLERS[np.moveaxis](view, axes, range(len(axes))), indices, 0


@implements(operator.getitem)
def _getitem(x: Tracer, key: Any) -> Tracer:
    entries = _entries(x, key)
    if not any(isinstance(entry, Tracer) for entry in entries):
        view = _basic(x, entries)
        return view if view.ndim or ... in entries else Tracer(view.node)
    view, indices, axis = _advanced(x, entries)
    result = traced(ops.take, view, *indices, axis=axis)
    is_copy = not result.ndim or any(index.ndim for index in indices)
    return result if is_copy else view.view(lambda _: result.node)


def _fitted(value: Any, target: Tracer) -> Tracer:
    """The value as an assignment to `target` converts and broadcasts it."""
    given = lift(np.array(value, target.dtype) if type(value) in (bool, int, float) else value)
    given = given.astype(target.dtype, copy=False)
    while given.ndim > target.ndim and given.shape[0] == 1:
        given = given[0]
    return traced(ops.broadcast_to, given, shape=target.node.shape)


@implements(operator.setitem)
def _setitem(x: Tracer, key: Any, value: Any) -> None:
    is_mask = isinstance(key, (Tracer, np.ndarray)) and key.dtype == bool
    if is_mask and (is_weak(value) or lift(value).ndim <= x.ndim - key.ndim):
        if key.shape != x.shape[: key.ndim]:
            raise IndexError(f"a boolean index of shape {shown(key.shape)} does not match shape {shown(x.shape)}")
        x.write(lift(np.where(key[(..., *[None] * (x.ndim - key.ndim))], _fitted(value, x), x)).node)
        return
    entries = _entries(x, key)
    if any(isinstance(entry, Tracer) for entry in entries):
        view, indices, axis = _advanced(x, entries)
        updates = _fitted(value, traced(ops.take, view, *indices, axis=axis))
        view.write(traced(ops.scatter, view, updates, *indices, axis=axis).node)
    else:
        view = _basic(x, entries)
        view.write(_fitted(value, view).node)


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    x = lift(a).reshape(-1) if axis is None else lift(a)
    (axis,) = axes_of(axis or 0, x.ndim)
    places = lift(indices).astype(np.int64, copy=False) if lift(indices).dtype == bool else lift(indices)
    if mode != "raise":
        wide = places.astype(np.int64, copy=False)
        places = {"wrap": wide % x.shape[axis], "clip": np.clip(wide, 0, x.shape[axis] - 1)}[mode]
    return x[(*[slice(None)] * axis, indices if mode == "raise" and _is_integer(indices) else places)].copy()


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x = lift(arr).reshape(-1) if axis is None else lift(arr)
    if not lift(indices).node.dtype.is_integer:
        raise IndexError("`indices` must be an integer array")
    return traced(ops.take_along_axis, x, indices, axis=axes_of(axis or 0, x.ndim)[0])
