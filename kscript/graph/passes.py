"""The passes that hold for any machine: simplifying, merging equal values, and folding constants."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from kscript import ops
from kscript.graph.nodes import (
    Constant,
    KernelCall,
    Node,
    Operation,
    apply,
    constant,
    exact,
    made_by,
    ordered,
    substituted,
    with_inputs,
)
from kscript.graph.stepwise import evaluate
from kscript.ops import ELEMENTWISE, Kind
from kscript.ops.sizes import Size, is_one, is_static, volume
from kscript.runtime.arguments import Array

Uses: TypeAlias = Mapping[Node, int]
Rule: TypeAlias = Callable[[Operation, Uses], Node]

_FEW_ELEMENTS = 64
_SAME_SHAPE_IS_IDENTITY = (ops.reshape, ops.broadcast_to, ops.pad, ops.copy)
_ADD, _MULTIPLY = ELEMENTWISE["add"], ELEMENTWISE["multiply"]


def _identity(node: Node) -> Hashable:
    if isinstance(node, Operation):
        return node.operator, node.inputs, exact(sorted(node.attributes.items()))
    if isinstance(node, KernelCall):
        return id(node.kernel), node.inputs, node.position
    if isinstance(node, Constant) and node.value.size <= _FEW_ELEMENTS:
        return node.dtype, node.shape, node.value.tobytes()
    return node


def rewrite(outputs: Sequence[Node], rule: Rule) -> list[Node]:
    """Apply `rule` to each operation, inputs first. Equal values become one, and unused ones are left behind."""
    nodes = ordered(outputs)
    old_uses = Counter([*outputs, *(operand for node in nodes for operand in set(node.inputs))])
    uses: Counter[Node] = Counter()
    new: dict[Node, Node] = {}
    known: dict[Hashable, Node] = {}
    for node in nodes:
        rebuilt = with_inputs(node, map(new.__getitem__, node.inputs))
        if (key := _identity(rebuilt)) not in known:
            result = rule(rebuilt, uses) if isinstance(rebuilt, Operation) else rebuilt
            known[key] = known.setdefault(_identity(result), result)
        new[node] = known[key]
        uses[new[node]] += old_uses[node]
    return [new[output] for output in outputs]


def simplified(node: Operation, _: Uses | None = None) -> Node:
    """Leave out what does nothing, and join views that follow each other."""
    if not node.inputs:
        return node
    operator, source = node.operator, node.inputs[0]
    if exact(node.shape) == exact(source.shape) and node.dtype is source.dtype:
        is_whole_slice = operator is ops.slice and all(step == 1 for *_, step in node.attributes["spans"])
        if is_whole_slice or operator in (*_SAME_SHAPE_IS_IDENTITY, ops.astype, ops.concatenate):
            return source if operator is not ops.concatenate or len(node.inputs) == 1 else node
    if operator is ops.reshape and made_by(source, ops.reshape):
        return simplified(replace(node, inputs=source.inputs))
    if operator is ops.transpose:
        axes = node.attributes["axes"]
        if inner := made_by(source, ops.transpose):
            both = tuple(inner.attributes["axes"][axis] for axis in axes)
            return simplified(replace(node, inputs=inner.inputs, attributes={"axes": both}))
        moved = [axis for axis in axes if not is_one(source.shape[axis])]
        if moved == sorted(moved):
            return simplified(apply(ops.reshape, source, shape=node.shape))
    return node


def _is_static(node: Operation) -> bool:
    sizes: list[Size] = []
    node.map_attributes(sizes.append)
    return is_static(node.shape) and not sizes


def fold_constants(outputs: Sequence[Node]) -> list[Node]:
    """Compute now what depends on no input, unless it would only turn a short formula into a large array."""
    nodes = ordered(outputs)
    fixed: set[Node] = set()
    worthwhile: set[Node] = set()
    for node in nodes:
        if isinstance(node, Constant):
            fixed.add(node)
        elif isinstance(node, Operation) and fixed.issuperset(node.inputs) and _is_static(node):
            fixed.add(node)
            given = sum(volume(each.shape) for each in node.inputs if each in worthwhile or isinstance(each, Constant))
            if node.operator.kind not in (Kind.ELEMENTWISE, Kind.MOVEMENT) or volume(node.shape) <= given:
                worthwhile.add(node)
    folded = [node for node in ordered(outputs, worthwhile.__contains__) if node in worthwhile]
    if not folded:
        return list(outputs)
    return substituted(outputs, dict(zip(folded, map(constant, evaluate(folded, {})), strict=True)))


def padding_into_conv(node: Operation, _: Uses) -> Node:
    padded = made_by(node.inputs[0], ops.pad) if node.operator is ops.conv else None
    if padded is None or padded.attributes["mode"] != "constant":
        return node
    (source, fill), widths = padded.inputs, padded.attributes["widths"]
    if not isinstance(fill, Constant) or fill.value != 0 or any(map(any, widths[:2])):
        return node
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(node.attributes["pads"], widths[2:], strict=True))
    return replace(node, inputs=(source, node.inputs[1]), attributes={**node.attributes, "pads": pads})


def _with_channel_constant(node: Node, operator: ops.Operator) -> tuple[Node, Array] | None:
    """The other operand and the constant, if the node applies one that varies along the channels at most."""
    if made_by(node, operator) and node.ndim > 2 and node.dtype.is_float and node.dtype.bits >= 32:
        for other, fixed in (node.inputs, node.inputs[::-1]):
            if isinstance(fixed, Constant) and exact(other.shape) == exact(node.shape) and other.dtype is node.dtype:
                value = fixed.value.reshape((1,) * (node.ndim - fixed.ndim) + fixed.value.shape)
                if value.size == value.shape[1] and np.isfinite(value).all():
                    return other, value.astype(node.dtype.numpy)
    return None


def scaling_into_conv(node: Operation, uses: Uses) -> Node:
    """Fold a scale or a shift of each channel, such as a batch norm's, into a convolution's weights and bias."""
    found = _with_channel_constant(node, node.operator) if node.operator in (_ADD, _MULTIPLY) else None
    if found is None or uses[found[0]] > 1:
        return node
    operand, amount = found
    inner, bias = _with_channel_constant(operand, _ADD) or (operand, None)
    conv = made_by(inner, ops.conv)
    if conv is None or uses[conv] > 1 or not isinstance(weights := conv.inputs[1], Constant):
        return node
    if node.operator is _ADD:
        return node if bias is None else apply(_ADD, conv, constant(bias + amount))
    scaled = with_inputs(conv, (conv.inputs[0], constant(weights.value * amount.swapaxes(0, 1))))
    return scaled if bias is None else apply(_ADD, scaled, constant(bias * amount))


def joined_shifts(node: Operation, uses: Uses) -> Node:
    """`(x + a) + (y + b)` needs one bias, and is then like the other layers with a shortcut."""
    if node.operator is not _ADD or node.inputs[0] is node.inputs[1]:
        return node
    left, right = (_with_channel_constant(side, _ADD) if uses[side] == 1 else None for side in node.inputs)
    if left is None or right is None:
        return node
    if exact(left[0].shape) != exact(right[0].shape) or left[0].dtype is not right[0].dtype:
        return node
    return with_inputs(node, (apply(_ADD, left[0], constant(left[1] + right[1])), right[0]))


def _uncast(node: Node) -> Node:
    while made_by(node, ops.astype) and node.dtype.is_float and node.inputs[0].dtype.is_float:
        node = node.inputs[0]
    return node


def accurate_log_sum_exp(node: Operation, _: Uses) -> Node:
    """In `log(sum(exp(x - max(x))))` the largest term is 1, which would round the small ones away. Use log1p."""
    chain = [node]
    for operator in (ELEMENTWISE["log"], ops.sum, ELEMENTWISE["exp"], ELEMENTWISE["subtract"]):
        if chain[-1].operator is not operator or not isinstance(operand := _uncast(chain[-1].inputs[-1]), Operation):
            return node
        chain.append(operand)
    _log, total, terms, shifted, top = chain
    is_own_maximum = top.operator is ops.max and _uncast(top.inputs[0]) is _uncast(shifted.inputs[0])
    if not is_own_maximum or top.attributes != {"axis": total.attributes["axis"], "keepdims": True}:
        return node
    zero, one = (constant(np.array(number, terms.dtype.numpy)) for number in (0, 1))
    is_top = apply(ELEMENTWISE["equal"], terms, one)
    small, tops = (
        apply(ops.sum, apply(ELEMENTWISE["where"], is_top, *sides), **total.attributes)
        for sides in ((zero, terms), (one, zero))
    )
    excess = apply(_ADD, apply(ELEMENTWISE["subtract"], tops, one), small)
    return simplified(apply(ops.astype, apply(ELEMENTWISE["log1p"], excess), dtype=node.dtype))


def optimized(outputs: Sequence[Node], fastmath: bool) -> list[Node]:
    outputs = rewrite(fold_constants(rewrite(outputs, simplified)), padding_into_conv)
    for rule in (scaling_into_conv, joined_shifts, accurate_log_sum_exp) if fastmath else ():
        outputs = rewrite(outputs, rule)
    return outputs
