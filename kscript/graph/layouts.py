"""Arranges constant weights and the values between layers for a CPU's vector registers.

A convolution runs with its channels last, on weights packed into panels, and its result is transposed back. That
transposition then moves past every operation that can work with channels last too, until the next one cancels it.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kscript import ops
from kscript.graph.nodes import Constant, Node, Operation, apply, constant, made_by
from kscript.graph.passes import Uses, rewrite, simplified
from kscript.ir.dtypes import FLOAT32, FLOAT64
from kscript.ops import Kind, winograd
from kscript.ops.sizes import Shape
from kscript.runtime.arguments import Array
from kscript.target import Target

_PER_AXIS = ("window", "strides", "dilations", "pads", "widths", "spans")
_WITH_AXES = (ops.pool, ops.pad, ops.slice, ops.concatenate, ops.sum, ops.mean, ops.max, ops.min)
_MANY_ROWS = 96  # which fill short, wide tiles. Those need the fewest loads
_NOTABLE_PADDING = 0.05
_FEWEST_TILES = 8  # along each side of a map, to fill both the registers and the threads

# Costs for the choice of Winograd's tile, in vector multiply-adds.
_COST_OF_WEIGHT_VECTOR = 8  # to stream it from memory
_COST_OF_POINT = 14  # to transform, store and load one vector of a tile


class _Machine(NamedTuple):
    """The elements in a vector, and in the widest row of a tile, and the weights that a core's own cache can keep."""

    lanes: int
    widest: int
    resident_bytes: int


def _to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _is_channel_last(node: Node) -> bool:
    transposed = made_by(node, ops.transpose)
    return transposed is not None and node.ndim > 2 and transposed.attributes["axes"] == _to_first(node.ndim)


def _channel_last(node: Node, rank: int) -> Node:
    if node.ndim == rank and _is_channel_last(node):
        return node.inputs[0]
    if not node.ndim:
        return node
    shape: Any = (1,) * (rank - node.ndim) + node.shape
    if isinstance(node, Constant):
        return constant(node.value.reshape(shape).transpose(_to_last(rank)))
    return apply(ops.transpose, apply(ops.reshape, node, shape=shape), axes=_to_last(rank))


def _channel_first(node: Node) -> Node:
    return apply(ops.transpose, node, axes=_to_first(node.ndim))


def _panel_width(outputs: int, lanes: int) -> int:
    """Two vectors, or three where that spares much padding. With its rows, a panel then fills the registers."""
    if outputs <= 3 * lanes:
        return outputs
    saved = -outputs % (2 * lanes) - -outputs % (3 * lanes)
    return (3 if saved > outputs * _NOTABLE_PADDING else 2) * lanes


def _panels(weights: Array, width: int, axis: int) -> Constant:
    """Splits the last axis, which is padded with zeros, and moves its panels to `axis`."""
    if missing := -weights.shape[-1] % width:
        weights = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, missing)])
    return constant(np.moveaxis(weights.reshape(*weights.shape[:-1], -1, width), -2, axis))


def _first_outputs(node: Node, count: int) -> Node:
    return simplified(apply(ops.slice, node, spans=tuple((0, size, 1) for size in (*node.shape[:-1], count))))


def _is_cut(node: Node, shape: Shape) -> bool:
    """Whether it has this shape, and is most of the first outputs of another value."""
    cut = made_by(node, ops.slice)
    if cut is None or node.shape != shape or cut.inputs[0].shape[-1] > 2 * shape[-1]:
        return False
    return cut.inputs[0].shape[:-1] == shape[:-1] and cut.attributes["spans"] == tuple((0, n, 1) for n in shape)


def _packed_matmul(x: Node, weights: Array, machine: _Machine, label: str) -> Node:
    rows, outputs = prod(x.shape[: 1 - weights.ndim]), weights.shape[-1]
    is_wide = rows >= _MANY_ROWS and outputs % machine.widest == 0
    panels = _panels(weights, machine.widest if is_wide else _panel_width(outputs, machine.lanes), -3)
    return _first_outputs(apply(ops.packed_matmul, x, panels, label=label), weights.shape[-1])


def _winograd_side(conv: Operation, weights: Array) -> int | None:
    """The side of the tile that promises the least time, if any beats the plain sum."""
    plain = {"groups": 1, "strides": (1, 1), "dilations": (1, 1)}
    if weights.shape[2:] != (3, 3) or any(conv.attributes[name] != value for name, value in plain.items()):
        return None
    (batch, outputs, *space), channels = map(int, conv.shape), int(weights.shape[1])

    def cost(side: int | None) -> int:
        points = 9 if side is None else (side + 2) ** 2
        tiles = batch * prod(-(-length // (side or 1)) for length in space)
        transforms = 0 if side is None else tiles * (channels + outputs) * _COST_OF_POINT
        return points * ((tiles + _COST_OF_WEIGHT_VECTOR) * channels * outputs + transforms)

    return min((None, *winograd.SCHEMES), key=cost)


def _winograd(conv: Operation, x: Node, weights: Array, side: int, machine: _Machine) -> Node:
    """One kernel if the weights stay in cache beside a few tiles. Otherwise three, which read the weights only once."""
    pads, space, label = conv.attributes["pads"], conv.shape[2:], conv.label
    if weights.nbytes <= machine.resident_bytes and min(space) >= side * _FEWEST_TILES:
        panels = _panels(weights, _panel_width(weights.shape[-1], machine.lanes), -3)
        whole = apply(winograd.winograd_conv, x, panels, label=label, side=side, pads=pads, space=space)
        return _first_outputs(whole, weights.shape[-1])
    tiles = apply(winograd.winograd_input, x, label=label, side=side, pads=pads)
    products = _packed_matmul(tiles, weights, machine, label)
    return apply(winograd.winograd_output, products, label=label, side=side, space=space)


def _conv(conv: Operation, weights: Array, machine: _Machine, fastmath: bool) -> Node:
    x, attributes, label = _channel_last(conv.inputs[0], conv.ndim), conv.attributes, conv.label
    outputs, groups, lanes = len(weights), attributes["groups"], machine.lanes
    if side := _winograd_side(conv, weights) if fastmath and min(weights.shape[:2]) >= lanes else None:
        return _winograd(conv, x, winograd.transformed_weights(weights, side), side, machine)
    last = weights.transpose(*range(2, weights.ndim), 1, 0)
    if groups == prod(weights.shape[2:]) == prod(attributes["strides"]) == 1 and not any(map(any, attributes["pads"])):
        return _packed_matmul(x, last.reshape(-1, outputs), machine, label)
    width = _panel_width(outputs // groups, lanes)
    if groups > 1 and outputs // groups % width:
        width = outputs // groups
    panels = _panels(last, outputs if groups == outputs else width, 0)
    return _first_outputs(apply(ops.packed_conv, x, panels, label=label, **attributes), outputs)


def _with_channels_last(node: Operation) -> Node:
    rank, attributes = node.inputs[0].ndim if node.operator.kind is Kind.REDUCTION else node.ndim, dict(node.attributes)
    order = _to_last(rank)
    attributes.update({name: tuple(attributes[name][n] for n in order) for name in _PER_AXIS if name in attributes})
    if node.operator is ops.concatenate:
        attributes["axis"] = order.index(attributes["axis"])
    elif node.operator.kind is Kind.REDUCTION:
        attributes.update(axis=tuple(sorted(map(order.index, attributes["axis"]))), keepdims=True)
    operands = (_channel_last(operand, rank) for operand in node.inputs)
    result = _channel_first(apply(node.operator, *operands, label=node.label, **attributes))
    return result if result.ndim == node.ndim else apply(ops.reshape, result, shape=node.shape)


def _within_space(node: Operation) -> Node | None:
    """With channels last, a reshape or a gather that leaves the batch and the channels alone."""
    source, *indices = node.inputs
    if node.operator is ops.reshape and node.ndim > 2 and node.shape[:2] == source.shape[:2]:
        return simplified(apply(ops.reshape, source.inputs[0], shape=tuple(node.shape[n] for n in _to_last(node.ndim))))
    if node.operator is ops.take and [index.ndim for index in indices] == [1] and node.attributes["axis"] > 1:
        return apply(ops.take, source.inputs[0], *indices, label=node.label, axis=node.attributes["axis"] - 1)
    return None


def _shuffled_channels(node: Operation) -> Node | None:
    """With channels last, the channels split into groups, transposed and joined again."""
    turned = made_by(node.inputs[0], ops.transpose) if node.operator is ops.reshape else None
    split = made_by(turned.inputs[0], ops.reshape) if turned else None
    if not turned or not split or not _is_channel_last(source := split.inputs[0]) or source.shape != node.shape:
        return None
    batch, _, *space = node.shape
    swaps_groups = turned.attributes["axes"] == (0, 2, 1, *range(3, node.ndim + 1))
    if not swaps_groups or (split.shape[0], *split.shape[3:]) != (batch, *space):
        return None
    groups = apply(ops.reshape, source.inputs[0], shape=(batch, *space, *split.shape[1:3]))
    swapped = apply(ops.transpose, groups, axes=(*range(node.ndim - 1), node.ndim, node.ndim - 1))
    return apply(ops.reshape, swapped, shape=source.inputs[0].shape)


def _before_cut(node: Operation, _: Uses) -> Node:
    """Elementwise work on a padded product goes before the padding is cut off, where it can join the product."""
    cuts = [x for x in node.inputs if not isinstance(x, Constant)]
    if node.operator.kind is not Kind.ELEMENTWISE or not cuts or not all(_is_cut(x, node.shape) for x in cuts):
        return node
    (width, *others), count = {int(x.inputs[0].shape[-1]) for x in cuts}, int(node.shape[-1])
    if others:
        return node

    def whole(x: Node) -> Node:
        if not isinstance(x, Constant):
            return x.inputs[0]
        is_along = x.ndim and x.shape[-1] > 1
        return constant(np.pad(x.value, [(0, 0)] * (x.ndim - 1) + [(0, width - count)], "edge")) if is_along else x

    return _first_outputs(apply(node.operator, *map(whole, node.inputs), label=node.label, **node.attributes), count)


def _arranged(target: Target, fastmath: bool, node: Operation, _: Uses) -> Node:
    if node.operator in (ops.conv, ops.matmul):
        x, weights = node.inputs
        if not isinstance(weights, Constant) or x.dtype is not weights.dtype or x.dtype not in (FLOAT32, FLOAT64):
            return node
        lanes = max(target.vector_bytes, target.line_bytes // 2) // x.dtype.bytes
        widest = target.vector_registers // 8 * target.vector_bytes // x.dtype.bytes
        machine = _Machine(lanes, widest, target.cache_bytes[1] * 3 // 5)
        if node.operator is ops.conv and weights.value.size:
            return _channel_first(_conv(node, weights.value, machine, fastmath))
        if node.operator is ops.matmul and weights.ndim == 2 and min(weights.value.shape) >= 2 * lanes:
            return _packed_matmul(x, weights.value, machine, node.label)
    if node.operator is ops.transpose:
        return simplified(node)
    if node.inputs and _is_channel_last(node.inputs[0]) and (moved := _within_space(node)):
        return _channel_first(moved)
    if shuffled := _shuffled_channels(node):
        return _channel_first(shuffled)
    can_follow = node.operator.kind is Kind.ELEMENTWISE or node.operator in _WITH_AXES
    if can_follow and any(_is_channel_last(operand) and operand.ndim >= node.ndim for operand in node.inputs):
        return _with_channels_last(node)
    return node


def laid_out(outputs: Sequence[Node], target: Target, fastmath: bool) -> list[Node]:
    if target.kind != "cpu":
        return list(outputs)
    for rule in (partial(_arranged, target, fastmath), simplified, _before_cut):
        outputs = rewrite(outputs, rule)
    return list(outputs)
