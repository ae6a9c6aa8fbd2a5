"""Sums of products: einsum, matrix products and convolutions."""

import string
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from kscript import te
from kscript.arith.poly import Poly
from kscript.ir.dtypes import BOOL, INT32, DType
from kscript.ir.promotion import promote
from kscript.ops.array import ORIGIN, Array, Index, Kind, operator, reduce_axes, scalar, stored
from kscript.ops.movement import pad, windows
from kscript.ops.reductions import rounded, working_type
from kscript.ops.sizes import Dim, Shape, as_poly, broadcast_shapes, is_one, shown
from kscript.te import Formula


def _contract(shape: Iterable[Dim], dtype: DType, over: Shape, factors: Callable[..., list[Formula]]) -> Array:
    """The sum, for each index, of the product of `factors(index, place)` at every place in `over`."""
    wide = INT32 if dtype.is_integer and dtype.bits < 32 else working_type(dtype)

    def element(at: Index) -> Formula:
        loops, place = reduce_axes(over)
        term = reduce(lambda left, right: left * right, (factor.astype(wide) for factor in factors(at, place)))
        return te.any(term, loops) if dtype is BOOL else te.sum(term, loops, dtype=wide)

    return rounded(Array(shape, wide, element), dtype)


@operator(Kind.CONTRACTION)
def einsum(*operands: Array, subscripts: str) -> Array:
    """`subscripts` names the output, and has no ellipsis."""
    inputs, output = subscripts.split("->")
    labelled = list(zip(operands, inputs.split(","), strict=True))
    sizes: dict[str, Dim] = {}
    for operand, labels in labelled:
        for label, size in zip(labels, operand.shape, strict=True):
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
    summed = [label for label in sizes if label not in output]
    moving = [
        [
            label if not is_one(size) and size == sizes[label] else ""
            for label, size in zip(labels, x.shape, strict=True)
        ]
        for x, labels in labelled
    ]

    def factors(at: Index, place: Index) -> list[Formula]:
        index = dict(zip([*output, *summed], [*at, *place], strict=True))
        return [x[(index.get(label, ORIGIN) for label in labels)] for x, labels in zip(operands, moving, strict=True)]

    dtype = reduce(promote, (operand.dtype for operand in operands))
    return _contract((sizes[label] for label in output), dtype, tuple(sizes[label] for label in summed), factors)


@operator(Kind.CONTRACTION)
def matmul(left: Array, right: Array) -> Array:
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[max(right.ndim - 2, 0)]:
        raise ValueError(f"matmul: the shapes {shown(left.shape)} and {shown(right.shape)} do not align")
    batch = string.ascii_uppercase[: max(left.ndim, right.ndim, 2) - 2]
    first = (batch + "ik")[-left.ndim :]
    second = (batch + "kj")[-right.ndim :] if right.ndim > 1 else "k"
    return einsum(left, right, subscripts=f"{first},{second}->{batch}{'i' * (left.ndim > 1)}{'j' * (right.ndim > 1)}")


@operator(Kind.CONTRACTION)
def packed_matmul(x: Array, weights: Array) -> Array:
    """`x @ w`, where `weights[..., p, k, j]` is `w[..., k, p * width + j]`. Any `...` are a batch, as in `x`."""
    *batch, panels, depth, width = weights.shape

    def factors(at: Index, place: Index) -> list[Formula]:
        column, lanes = at[-1], as_poly(width)
        return [x[(*at[:-1], *place)], weights[(*at[-1 - len(batch) : -1], column // lanes, *place, column % lanes)]]

    return _contract((*x.shape[:-1], panels * width), x.dtype, (depth,), factors)


def _patches(x: Array, first: int, kernel: Shape, stores: bool, pads: Any, strides: Any, dilations: Any) -> Array:
    """The windows over the axes from `first` on. It `stores` the padding where many outputs read each element."""

    def on_all_axes(values: Sequence[Any], neutral: Any) -> tuple[Any, ...]:
        return (*[neutral] * first, *values, *[neutral] * (x.ndim - first - len(values)))

    if any(map(any, pads)):
        x = pad(x, scalar(te.const(0, x.dtype)), widths=on_all_axes(pads, (0, 0)))
        x = stored(x, "padded") if stores else x
    return windows(
        x, window=on_all_axes(kernel, 1), strides=on_all_axes(strides, 1), dilations=on_all_axes(dilations, 1)
    )


def _input_channel(output: Poly, within_group: Poly, outputs: Dim, depth: Dim, groups: int) -> Poly:
    return within_group if groups == 1 else output // as_poly(outputs // groups) * as_poly(depth) + within_group


@operator(Kind.CONTRACTION)
def conv(x: Array, weights: Array, *, groups: int, **window: Any) -> Array:
    """`x` is (batch, channel, *space) and `weights` (output, channel, *kernel). `window`: pads, strides, dilations."""
    outputs, depth, *kernel = weights.shape
    if weights.ndim != x.ndim or x.shape[1] != depth * groups or outputs % groups:
        problem = f"an input of shape {shown(x.shape)} by weights of shape {shown(weights.shape)} in {groups} group(s)"
        raise ValueError(f"cannot convolve {problem}")
    patches = _patches(x, 2, tuple(kernel), True, **window)

    def factors(at: Index, place: Index) -> list[Formula]:
        channel = _input_channel(at[1], place[0], outputs, depth, groups)
        return [patches[(at[0], channel, *at[2:], ORIGIN, ORIGIN, *place[1:])], weights[(at[1], *place)]]

    return _contract((x.shape[0], outputs, *patches.shape[2 : x.ndim]), x.dtype, (depth, *kernel), factors)


@operator(Kind.CONTRACTION)
def packed_conv(x: Array, weights: Array, *, groups: int, **window: Any) -> Array:
    """`conv` with channels last. `weights` is (panel, *kernel, channel, output within the panel)."""
    panels, *kernel, depth, width = weights.shape
    patches = _patches(x, 1, tuple(kernel), groups == 1 or groups != panels * width, **window)

    def factors(at: Index, place: Index) -> list[Formula]:
        output, lanes = at[-1], as_poly(width)
        channel = _input_channel(output, place[-1], panels * width, depth, groups)
        patch = patches[(*at[:-1], channel, ORIGIN, *place[:-1], ORIGIN)]
        return [patch, weights[(output // lanes, *place, output % lanes)]]

    return _contract((*patches.shape[: x.ndim - 1], panels * width), x.dtype, (*kernel, depth), factors)
