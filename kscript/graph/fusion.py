"""Partitions a graph into kernels: first which values are stored at all, then which of those share a kernel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kscript import ops
from kscript.arith.intervals import Context
from kscript.graph.nodes import Constant, KernelCall, Node, Operation, exact, made_by, ordered
from kscript.ops import Kind
from kscript.ops.movement import merges_axes
from kscript.ops.sizes import as_poly, is_one, volume

_MOST_STORED = 12  # values in one kernel
_MOST_INLINED = 120  # operations in one formula, with those that are shared counted at each use
_MOST_READERS = 3  # of a cheap value that each of them computes again
_LONGEST_RECOMPUTED = 2  # chain of such values
_ANCHORS = (Kind.CONTRACTION, Kind.WINDOW, Kind.TILED)
_FORMULAS = (Kind.ELEMENTWISE, Kind.GATHER, Kind.PIECEWISE)


@dataclass(eq=False)
class Group:
    """The values that one step stores. The step is a kernel, unless its one value is a view or a kernel's call."""

    stored: list[Node]
    anchor: Node | None = None
    reads: set[Node] = field(default_factory=set)

    @property
    def is_fused(self) -> bool:
        return isinstance(self.stored[0], Operation) and not is_view(self.stored[0])


class _Read(NamedTuple):
    """How the loops of the stored value `home` reach a value: through `route`, the operations that change the index."""

    home: Node
    route: tuple[Node, ...] = ()
    repeats: bool = False


def is_view(node: Node) -> bool:
    """A reshape that merges axes is free on memory, and takes divisions in a formula."""
    return bool(made_by(node, ops.reshape)) and merges_axes(node.inputs[0].shape, node.shape)


def is_literal(node: Node) -> bool:
    return isinstance(node, Constant) and node.value.size == 1


def _kind(node: Node) -> Kind | None:
    return node.operator.kind if isinstance(node, Operation) and not is_view(node) else None


def _long_axes(node: Node) -> object:
    return exact([size for size in node.shape if not is_one(size)])


def _is_read_once(reader: Operation, operand: Node) -> bool:
    """As a matrix is in its product with a vector."""
    return (
        reader.operator is ops.matmul
        and all(x.ndim == 1 for x in reader.inputs if x is not operand)
        and operand.ndim > max(reader.ndim, 1)
    )


def _through(reader: Operation, operand: Node, read: _Read) -> _Read:
    kind = reader.operator.kind
    if kind in _ANCHORS:
        return _Read(read.home, (*read.route, reader), read.repeats or not _is_read_once(reader, operand))
    spreads = kind not in (Kind.PIECEWISE, Kind.REDUCTION) and not Context().proves(
        as_poly(volume(operand.shape)) - as_poly(volume(reader.shape))
    )
    keeps_index = kind in (Kind.ELEMENTWISE, Kind.REDUCTION) or (
        reader.operator is ops.reshape and _long_axes(reader) == _long_axes(operand)
    )
    repeats = read.repeats or (spreads and reader.operator is not ops.slice)
    return _Read(read.home, read.route if keeps_index else (*read.route, reader), repeats)


def _is_stored(node: Operation, reads: set[_Read], recomputed: int, is_uniform: bool) -> bool:
    kind = node.operator.kind
    if kind is Kind.MOVEMENT or is_uniform:
        return False
    (first, *others) = reads
    if kind in _FORMULAS:
        # Its operands would be stored in its place, which saves nothing if they are several and as large.
        large = {x for x in node.inputs if _kind(x) is Kind.ELEMENTWISE and exact(x.shape) == exact(node.shape)}
        is_short = len(reads) <= _MOST_READERS and recomputed < _LONGEST_RECOMPUTED
        may_recompute = node.operator.cheap and is_short and len(large) < 2
        return any(read.repeats for read in reads) or (bool(others) and not may_recompute)
    if others or first.repeats:
        return True
    if kind is Kind.TILED:
        return bool(first.route) or _kind(first.home) is not Kind.ELEMENTWISE
    # A reduction that is only transposed can write its results in their final places.
    return not (made_by(first.home, ops.transpose) and first.home.inputs == (node,) and kind is not Kind.WINDOW)


def _choose_stored(nodes: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    uniform = set[Node]()  # the same number in every cell, which a compiler computes once
    for node in nodes:
        if not node.shape and (
            not node.inputs or (_kind(node) is Kind.ELEMENTWISE and uniform.issuperset(node.inputs))
        ):
            uniform.add(node)

    stored = {*outputs}
    reads: dict[Node, set[_Read]] = defaultdict(set)
    recomputed: dict[Node, int] = defaultdict(int)
    for node in reversed(nodes):
        if not isinstance(node, Operation) or is_view(node):
            stored.update([node] * (not is_literal(node)), node.inputs)
            continue
        if node in stored or _is_stored(node, reads[node], recomputed[node], node in uniform):
            stored.add(node)
            reads[node], recomputed[node] = {_Read(node)}, 0
        is_repeated = len(reads[node]) > 1 and node.operator.kind is not Kind.MOVEMENT
        for operand in node.inputs:
            reads[operand].update(_through(node, operand, read) for read in reads[node])
            recomputed[operand] = max(recomputed[operand], recomputed[node] + is_repeated)

    weights: dict[Node, int] = {}
    for node in nodes:
        weights[node] = 1 + sum(weights[operand] for operand in node.inputs if operand not in stored)
        if weights[node] > _MOST_INLINED:
            stored.add(node)
    return stored


def _formula(node: Operation, stored: set[Node]) -> tuple[list[Node], set[Node], set[Node]]:
    """The operations in the loops of `node`, the stored values that they read, and those read at another index."""
    inside = ordered([node], lambda each: each in stored and each is not node)
    inlined = [each for each in inside if isinstance(each, Operation) and (each is node or each not in stored)]
    moved = set[Node]()
    for reader in reversed(inlined):
        moved.update(each for each in reader.inputs if reader in moved or _through(reader, each, _Read(node)).route)
    return list(inlined), {each for each in inside if each in stored and each is not node}, moved


def _can_join(group: Group, node: Node, moved: set[Node]) -> bool:
    if not group.is_fused or len(group.stored) >= _MOST_STORED or not moved.isdisjoint(group.stored):
        return False
    if group.anchor is None:
        return _kind(node) in (Kind.ELEMENTWISE, Kind.REDUCTION)
    return _kind(node) is Kind.ELEMENTWISE and exact(node.shape) == exact(group.anchor.shape)


def partition(outputs: Sequence[Node]) -> list[Group]:
    """The steps that compute `outputs`, in an order in which they can run."""
    nodes = ordered(outputs)
    stored = _choose_stored(nodes, outputs)
    groups: list[Group] = []
    places: dict[Node, int] = {}
    calls: dict[object, int] = {}
    for node in nodes:
        if node not in stored or not isinstance(node, (Operation, KernelCall)):
            continue
        place, anchor, reads = len(groups), None, set(node.inputs)
        if isinstance(node, KernelCall):
            place = calls.setdefault((id(node.kernel), node.inputs), place)
        elif not is_view(node):
            inlined, reads, moved = _formula(node, stored)
            anchor = node if any(_kind(each) in _ANCHORS for each in inlined) else None
            # Joining the latest producer or the very last step keeps every step after those that it needs.
            latest = max((places[each] for each in reads if each in places), default=-1)
            shares_operand = bool(groups) and not groups[-1].anchor and any(x.shape for x in reads & groups[-1].reads)
            for candidate in (len(groups) - 1 if shares_operand else -1, latest):
                if anchor is None and candidate >= 0 and _can_join(groups[candidate], node, moved):
                    place = candidate
                    break
        if place == len(groups):
            groups.append(Group([], anchor))
        groups[place].stored.append(node)
        groups[place].reads |= reads
        places[node] = place
    return groups
