"""The values of a graph. Each is immutable, names the values that it is made from, and compares by identity."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kscript import ops
from kscript.driver.kernel import Kernel
from kscript.ir.dtypes import DType
from kscript.ir.limits import MAX_RANK
from kscript.ir.scalars import as_dtype
from kscript.ops.sizes import Dim, Shape, Size
from kscript.runtime.arguments import Array

_TOO_LONG = 1 << 62


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    shape: Shape
    dtype: DType
    inputs: "tuple[Node, ...]"
    name: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join(map(repr, self.shape))}]"

    def __repr__(self) -> str:
        return f"<{self.name}: {self.type}>"


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """A `scalar` one is passed as a number. `captured` is the array behind one that is not the caller's to pass."""

    scalar: bool = False
    captured: Array | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    value: Array


@dataclass(frozen=True, eq=False, repr=False)
class Operation(Node):
    """`label` is the name of the model's layer that it comes from."""

    operator: ops.Operator
    attributes: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""

    def map_attributes(self, change: Callable[[Size], Any]) -> dict[str, Any]:
        return {name: map_sizes(value, change) for name, value in self.attributes.items()}


@dataclass(frozen=True, eq=False, repr=False)
class KernelCall(Node):
    """One thing that a call of `kernel` makes. `position` counts its parameters and then its results."""

    kernel: Kernel
    position: int


def constant(value: Any) -> Constant:
    array = np.asarray(value)
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return Constant(array.shape, as_dtype(array.dtype), (), "constant", array)


def apply(operator: ops.Operator, *inputs: Node, label: str = "", **attributes: Any) -> Operation:
    """The shape and the type come from the operator's own formula."""
    result = operator(*(ops.of_tensor(ops.placeholder(node.shape, node.dtype)) for node in inputs), **attributes)
    if result.ndim > MAX_RANK:
        raise ValueError(f"an array may have {MAX_RANK} axes, but {operator.name} would give {result.ndim}")
    if any(isinstance(size, int) and not 0 <= size < _TOO_LONG for size in result.shape):
        raise ValueError(f"{operator.name} would give an array of the impossible shape {result.shape}")
    return Operation(result.shape, result.dtype, inputs, operator.name, operator, attributes, label)


def with_inputs(node: Node, inputs: Iterable[Node]) -> Node:
    """The same node on other values, which have the shapes and types of the old ones."""
    inputs = tuple(inputs)
    return node if inputs == node.inputs else replace(node, inputs=inputs)


def made_by(node: Node, *operators: ops.Operator) -> Operation | None:
    return node if isinstance(node, Operation) and node.operator in operators else None


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """`roots` and all that they are made from, inputs first. It does not look behind a node where `stop` holds."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, inputs_are_done = pending.pop()
        if inputs_are_done or (node not in done and stop(node)):
            done[node] = None
        elif node not in done:
            pending += [(node, True), *((each, False) for each in reversed(node.inputs))]
    return list(done)


def substituted(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`outputs`, made from other values of the same shapes and types."""
    new = dict(replacements)
    for node in ordered(outputs, replacements.__contains__):
        if node not in new:
            new[node] = with_inputs(node, map(new.__getitem__, node.inputs))
    return [new[output] for output in outputs]


def map_sizes(thing: Any, change: Callable[[Size], Any]) -> Any:
    """A shape or an attribute with each symbolic size in it changed. Sequences become tuples."""
    if isinstance(thing, Size):
        return change(thing)
    return tuple(map_sizes(item, change) for item in thing) if isinstance(thing, (tuple, list)) else thing


def exact(thing: Any) -> Hashable:
    """A shape or an attribute as a key, which compares its sizes as they are written."""
    key: Hashable = map_sizes(thing, lambda size: size.poly)
    return key


def resized(nodes: Iterable[Node], change: Callable[[Size], Dim]) -> dict[Node, Node]:
    """The counterpart of each node, with other sizes."""
    new: dict[Node, Node] = {}
    for node in ordered(nodes):
        fields: dict[str, Any] = {"shape": map_sizes(node.shape, change), "inputs": tuple(map(new.get, node.inputs))}
        if isinstance(node, Operation):
            fields["attributes"] = node.map_attributes(change)
        new[node] = node if isinstance(node, Constant) else replace(node, **fields)
    return new
