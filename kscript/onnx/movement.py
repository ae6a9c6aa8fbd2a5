"""ONNX's operators on shapes, and those that move elements."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from kscript import ops
from kscript.graph.tracing import Tracer, lift, traced
from kscript.graph.tracing.shapes import arange, on_axis
from kscript.onnx.operators import (
    OPERATORS,
    UnsupportedError,
    Value,
    along,
    defines,
    element_type,
    fixed,
    integers,
)

OPERATORS.update(
    Identity=lambda x: x,
    Shape=lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    Size=lambda x: np.int64(x.size),
    Transpose=lambda x, *, perm=None: np.transpose(x, perm),
    Flatten=lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    Squeeze=lambda x, axes=None: np.squeeze(x, None if axes is None else integers(axes)),
    Unsqueeze=lambda x, axes: np.expand_dims(x, integers(axes)),
    Concat=lambda *parts, axis: np.concatenate(parts, axis),
    Tile=lambda x, repeats: np.tile(x, integers(repeats)),
    Expand=lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, integers(shape))),
)


@defines("Constant")
def _constant(
    *,
    value: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Value:
    if value_int is not None or value_ints is not None:
        return np.array(value_int if value_ints is None else value_ints, np.int64)
    return np.array(value_float if value_floats is None else value_floats, np.float32) if value is None else value


@defines("ConstantOfShape")
def _constant_of_shape(shape: Value, *, value: Value = None) -> Value:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), integers(shape))


@defines("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, stop, step = (fixed(value).item() for value in (start, limit, delta))
    count = len(range(first, stop, step)) if isinstance(step, int) else max(math.ceil((stop - first) / step), 0)
    return (first + np.arange(count) * step).astype(start.dtype)


@defines("EyeLike")
def _eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    return np.eye(x.shape[0], x.shape[1], k).astype(element_type(dtype) if dtype else x.dtype)


@defines("Reshape")
def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))])


@defines("Slice")
def _slice(x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None) -> Value:
    firsts = integers(starts)
    strides = (1,) * len(firsts) if steps is None else integers(steps)
    key = [slice(None)] * x.ndim
    spans = zip(firsts, integers(ends), strides, strict=True)
    for axis, (first, stop, step) in zip(range(len(firsts)) if axes is None else integers(axes), spans, strict=True):
        key[axis] = slice(max(first, -x.shape[axis]), stop, max(min(step, x.shape[axis] + 1), -x.shape[axis] - 1))
    return x[tuple(key)]


@defines("Split")
def _split(x: Value, split: Value = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> Value:
    sizes = [-(-x.shape[axis] // outputs)] * outputs if split is None else integers(split)
    if split is not None and sum(sizes) != x.shape[axis]:
        raise ValueError(f"the parts {sizes} do not add up to the length {x.shape[axis]}")
    return tuple(on_axis(x, axis, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0)))


@defines("Pad")
def _pad(x: Value, pads: Value, value: Value = None, axes: Value = None, *, mode: str = "constant") -> Value:
    amounts, widths = integers(pads), [(0, 0)] * x.ndim
    pairs = zip(amounts[: len(amounts) // 2], amounts[len(amounts) // 2 :], strict=True)
    for axis, pair in zip(range(x.ndim) if axes is None else integers(axes), pairs, strict=True):
        widths[axis] = pair
    parts, grown = [], []
    for length, (before, after) in zip(x.shape, widths, strict=True):
        if (total := before + length + after) < 0:
            raise ValueError(f"the pads {amounts} remove more than there is of the shape {x.shape}")
        parts.append(slice(max(-before, 0), max(length + min(after, 0), 0)))
        grown.append((min(max(before, 0), total), min(max(after, 0), total)))
    kept = x[tuple(parts)]
    if mode != "constant" or value is None or not x.ndim:
        return np.pad(kept, grown, mode) if x.ndim else x  # type: ignore[call-overload]
    return np.pad(_traced_if(kept, value), grown, constant_values=np.reshape(value, ()))


def _traced_if(x: Value, *others: Value) -> Value:
    """numpy would not hand over a call in which only an index or an option is traced."""
    return lift(x) if any(isinstance(other, Tracer) for other in others) else x


@defines("Gather")
def _gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    is_one_known = not isinstance(indices, Tracer) and not indices.ndim
    return on_axis(_traced_if(x, indices), axis, int(indices) if is_one_known else indices)


@defines("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    reached = x[tuple(slice(None if n == axis % x.ndim else size) for n, size in enumerate(indices.shape))]
    return np.take_along_axis(reached, indices, axis)


def _grid(shape: tuple[int, ...], rank: int, is_traced: bool) -> list[Value]:
    """The indices along the leading axes of an array of this rank."""
    return [along(arange(size) if is_traced else np.arange(size), axis, rank) for axis, size in enumerate(shape)]


@defines("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    x = _traced_if(x, indices)
    batch = _grid(x.shape[:batch_dims], indices.ndim - 1, isinstance(x, Tracer))
    return x[(*batch, *(indices[..., n] for n in range(indices.shape[-1])))]


def _scattered(x: Value, places: list[Value], updates: Value, reduction: str) -> Value:
    if reduction not in ("none", "add", "mul", "min", "max"):
        raise UnsupportedError(f"the reduction {reduction!r} is not supported")
    return traced(ops.scatter, x, updates, *places, axis=0, op=None if reduction == "none" else reduction)


@defines("ScatterElements", "Scatter")
def _scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    places = _grid(indices.shape, indices.ndim, True)
    places[axis] = indices
    return _scattered(x, places, updates, reduction)


@defines("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scattered(x, [indices[..., n] for n in range(indices.shape[-1])], updates, reduction)


@defines("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (count,), places = integers(depth), np.expand_dims(indices.astype(np.int64, copy=False), axis)
    is_hot = np.where(places < 0, places + count, places) == along(np.arange(count), axis, places.ndim)
    return np.where(is_hot, values[1], values[0])


@defines("Trilu")
def _trilu(x: Value, k: Value = None, *, upper: int = 1) -> Value:
    if k is None or not x.size:
        return (np.triu if upper else np.tril)(x)
    return (np.triu if upper else np.tril)(_traced_if(x, k), k.reshape(()) if isinstance(k, Tracer) else k.item())


@defines("ReverseSequence")
def _reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    times, ends = along(np.arange(x.shape[time_axis]), time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    return np.take_along_axis(x, np.where(times < ends, ends - 1 - times, times), time_axis)


@defines("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@defines("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, height // blocksize, width // blocksize)
