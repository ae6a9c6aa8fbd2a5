"""ONNX's convolutions, pools and normalisations."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kscript import ops
from kscript.graph.tracing import traced
from kscript.graph.tracing.shapes import arange, on_axis
from kscript.ir.scalars import as_dtype
from kscript.onnx.operators import UnsupportedError, Value, along, computes, defines, element_type

Integers: TypeAlias = Sequence[int] | None
Pads: TypeAlias = tuple[tuple[int, int], ...]

_EXPLICIT = ("NOTSET", "")  # some exporters leave auto_pad empty


class _Window(NamedTuple):
    """Each field has an entry for each axis of space."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    @property
    def reaches(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.window, self.dilations, strict=True)]

    def on_all_axes(self) -> dict[str, Any]:
        return {name: ((0, 0) if name == "pads" else 1,) * 2 + value for name, value in self._asdict().items()}


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _window(
    x: Value, kernel: Sequence[int], auto_pad: str, pads: Integers, strides: Integers, dilations: Integers
) -> _Window:
    rank = len(kernel)
    if auto_pad not in (*_EXPLICIT, "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad cannot be {auto_pad!r}")
    ones, amounts = (1,) * rank, pads if pads and auto_pad in _EXPLICIT else (0,) * 2 * rank
    window = _Window(
        tuple(kernel),
        tuple(strides or ones),
        tuple(dilations or ones),
        tuple(zip(amounts[:rank], amounts[rank:], strict=True)),
    )
    if (
        {x.ndim - 2, *map(len, window)} != {rank}
        or min(*kernel, *window.strides, *window.dilations) < 1
        or min(amounts) < 0
    ):
        raise ValueError(f"the attributes {window._asdict()} do not describe a window over the shape {x.shape}")
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.strides, window.reaches, strict=True)
    totals = (max((math.ceil(length / stride) - 1) * stride + reach - length, 0) for length, stride, reach in axes)
    return window._replace(pads=tuple(_halves(total, auto_pad) for total in totals))


def _convolved(x: Value, weights: Value, window: _Window, groups: int) -> Value:
    return traced(
        ops.conv, x, weights, groups=groups, pads=window.pads, strides=window.strides, dilations=window.dilations
    )


@computes("Conv")
def _conv(
    x: Value,
    weights: Value,
    bias: Value = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    y = _convolved(x, weights, _window(x, weights.shape[2:], auto_pad, pads, strides, dilations), group)
    return y if bias is None else y + along(bias, 1, y.ndim)


def _phases(weights: Value, window: _Window, groups: int) -> Value:
    """The weights of a plain convolution with an output channel for each place between two strides of the input."""
    for axis, (stride, gap, reach) in enumerate(zip(window.strides, window.dilations, window.reaches, strict=True), 2):
        before, after = weights.shape[:axis], weights.shape[axis + 1 :]
        spaced = np.pad(
            np.expand_dims(weights, axis + 1), [(0, 0)] * (axis + 1) + [(0, gap - 1)] + [(0, 0)] * len(after)
        )
        taps = on_axis(spaced.reshape(*before, -1, *after), axis, slice(reach))
        weights = np.pad(taps, [(0, -reach % stride if n == axis else 0) for n in range(taps.ndim)])
    channels, outputs, *kernel = weights.shape
    steps = [size for length, stride in zip(kernel, window.strides, strict=True) for size in (length // stride, stride)]
    split = weights.reshape(groups, channels // groups, outputs, *steps)
    taps_axes = tuple(range(3, split.ndim, 2))
    arranged = np.flip(split, taps_axes).transpose(0, *range(4, split.ndim, 2), 2, 1, *taps_axes)
    return arranged.reshape(-1, channels // groups, *steps[::2])


@computes("ConvTranspose")
def _conv_transpose(
    x: Value,
    weights: Value,
    bias: Value = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    output_padding: Integers = None,
    output_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    window, rank = _window(x, weights.shape[2:], auto_pad, pads, strides, dilations), x.ndim - 2
    phases = _phases(weights, window, group)
    overhang = tuple((size - 1, size - 1) for size in phases.shape[2:])
    y = _convolved(x, phases, _Window(phases.shape[2:], (1,) * rank, (1,) * rank, overhang), group)
    space = [length * stride for length, stride in zip(y.shape[2:], window.strides, strict=True)]
    # The phases are interleaved with the channels last, which is how the layers around keep them.
    y = np.moveaxis(y, 1, -1).reshape(len(y), *y.shape[2:], group, *window.strides, weights.shape[1])
    y = y.transpose(0, *(axis for n in range(1, rank + 1) for axis in (n, n + rank + 1)), rank + 1, y.ndim - 1)
    y = np.moveaxis(y.reshape(len(y), *space, group * weights.shape[1]), -1, 1)
    for n, (length, stride, reach) in enumerate(zip(x.shape[2:], window.strides, window.reaches, strict=True)):
        whole = (length - 1) * stride + reach + (output_padding[n] if output_padding else 0)
        before, after = window.pads[n]
        if output_shape or auto_pad.startswith("SAME"):
            excess = whole - (output_shape[n - rank] if output_shape else length * stride)
            before, after = _halves(excess, auto_pad) if excess >= 0 else (0, excess)
        widths = [(0, max(whole - after - space[n], 0) if axis == n + 2 else 0) for axis in range(y.ndim)]
        y = on_axis(np.pad(y, widths), n + 2, slice(before, whole - after))
    return y if bias is None else y + along(bias, 1, y.ndim)


def _rounded_up(x: Value, window: _Window) -> _Window:
    """With the padding for one more window, where that would still start before the padding at the end."""
    pads = []
    for length, stride, reach, (before, after) in zip(
        x.shape[2:], window.strides, window.reaches, window.pads, strict=True
    ):
        steps = math.ceil((before + length + after - reach) / stride)
        steps -= steps * stride >= before + length
        pads.append((before, max(steps * stride + reach - before - length, 0)))
    return window._replace(pads=tuple(pads))


def _pooled(x: Value, op: str, window: _Window) -> Value:
    return traced(ops.pool, x, op=op, **window.on_all_axes())


def _pool_window(
    x: Value,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> tuple[_Window, Pads]:
    """With the padding that an average may count. As in ONNX's reference, that is all of it when `pads` is left out."""
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations)
    rounded = _rounded_up(x, window) if ceil_mode and auto_pad in _EXPLICIT else window
    return rounded, (window if pads else rounded).pads


@defines("MaxPool")
def _max_pool(x: Value, *, storage_order: int = 0, outputs: int, **attributes: Any) -> Value:
    window, _ = _pool_window(x, **attributes)
    best = _pooled(x, "max", window)
    if outputs == 1:
        return best
    sliding, within = window.on_all_axes(), tuple(range(x.ndim, 2 * x.ndim))
    widths, places = sliding.pop("pads"), arange(x.size).reshape(x.shape)
    values = traced(ops.windows, np.pad(x, widths, constant_values=as_dtype(x.dtype).lowest), **sliding)
    numbers = traced(ops.windows, np.pad(places, widths, constant_values=x.size), **sliding)
    first = np.where((values == np.expand_dims(best, within)) | (values != values), numbers, x.size).min(within)
    if storage_order:
        reversed_space = arange(x.size).reshape(*x.shape[:2], *x.shape[:1:-1])
        first = reversed_space.transpose(0, 1, *range(x.ndim - 1, 1, -1)).reshape(-1)[first]
    return best, first


@computes("AveragePool")
def _average_pool(x: Value, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    window, given = _pool_window(x, **attributes)
    totals, counts = _pooled(x, "add", window), []
    for n, (before, after) in enumerate(given):
        starts = np.arange(totals.shape[n + 2]) * window.strides[n] - before
        taps = starts[:, None] + np.arange(window.window[n]) * window.dilations[n]
        low, high = (-before, x.shape[n + 2] + after) if count_include_pad else (0, x.shape[n + 2])
        count = ((taps >= low) & (taps < high)).sum(1)
        counts.append(along(count[:1] if np.ptp(count) == 0 else count, n + 2, x.ndim))
    return totals / reduce(np.multiply, counts).astype(x.dtype)


@computes("LpPool")
def _lp_pool(x: Value, *, p: int = 2, **attributes: Any) -> Value:
    return _pooled(abs(x) ** p, "add", _pool_window(x, **attributes)[0]) ** (1 / p)


def _space(x: Value) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


computes("GlobalAveragePool")(lambda x: x.mean(_space(x), keepdims=True))
computes("GlobalMaxPool")(lambda x: x.max(_space(x), keepdims=True))
computes("GlobalLpPool")(lambda x, *, p=2: (abs(x) ** p).sum(_space(x), keepdims=True) ** (1 / p))


def _standardized(x: Value, axes: tuple[int, ...], epsilon: float) -> tuple[Value, Value, Value]:
    """With the mean and the reciprocal of the deviation."""
    mean = x.mean(axes, keepdims=True)
    inverse = 1 / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return (x - mean) * inverse, mean, inverse


@computes("BatchNormalization")
def _batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> Value:
    running: tuple[Value, ...] = ()
    if training_mode:
        seen = x.mean((0, *_space(x))), x.var((0, *_space(x)))
        running = tuple(old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), seen, strict=True))
        mean, variance = seen
    elif outputs > 1:
        raise UnsupportedError("the training outputs of opsets before 14 are not supported")
    factor = scale / np.sqrt(variance + epsilon)
    shape = (*factor.shape, *[1] * (x.ndim - 1 - factor.ndim)) if x.ndim > 1 else ()
    factor, shift = (each.astype(x.dtype, copy=False).reshape(shape) for each in (factor, bias - mean * factor))
    return x * factor + shift, *running


@computes("InstanceNormalization")
def _instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _standardized(x, _space(x), epsilon)[0] * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@computes("GroupNormalization")
def _group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    groups = x.reshape(len(x), num_groups, -1, *x.shape[2:])
    shape = (num_groups, -1, *[1] * (x.ndim - 2))
    return (_standardized(groups, _space(groups), epsilon)[0] * scale.reshape(shape) + bias.reshape(shape)).reshape(
        x.shape
    )


@defines("LayerNormalization")
def _layer_normalization(
    x: Value, scale: Value, bias: Value = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    wide = np.float64 if x.dtype == np.float64 else np.float32
    y, *statistics = _standardized(x.astype(wide, copy=False), tuple(range(x.ndim))[axis:], epsilon)
    y = y.astype(x.dtype, copy=False) * scale
    return y if bias is None else y + bias, *(each.astype(element_type(stash_type)) for each in statistics)


@computes("LpNormalization")
def _lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = (abs(x) ** p).sum(axis, keepdims=True) ** (1 / p)
    return np.where(norm == 0, 0, x / norm)


@computes("LRN")
def _local_response(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    ones = (1,) * x.ndim
    pads = tuple(((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim))
    squares = traced(ops.pool, x * x, op="add", window=(1, size, *ones[2:]), strides=ones, dilations=ones, pads=pads)
    base = bias + alpha / size * squares
    return x / (np.sqrt(base * np.sqrt(base)) if beta == 0.75 else base**beta)
