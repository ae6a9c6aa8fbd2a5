"""Takes the guards of an uneven split off a tile's inner loops, where the cells beyond the edge can hold anything.

Shared tiles are then filled with zeros beyond the edge. A guard on a sum of products goes too, if it only skips zeros.
"""

from dataclasses import dataclass, replace
from math import prod

from kscript.arith.convert import to_poly
from kscript.arith.poly import Poly
from kscript.arith.simplify import simplify
from kscript.ir.build import all_of, number
from kscript.ir.intrinsics import MATH
from kscript.ir.nodes import Allocate, Binary, Block, Body, Buffer, Call, Cast, Expr, Load, Reduce, Select, Store
from kscript.ir.traverse import all_expressions, find, variables
from kscript.lower.gpu.leaves import Path, below, leaves, loops_in, map_leaves, outputs, scope_at
from kscript.lower.gpu.threads import Threads
from kscript.lower.queries import constant_bytes, extent_of, is_in_range, is_regular, uses
from kscript.lower.scopes import Scope


@dataclass(frozen=True, slots=True)
class _Edge:
    """A guard as a test of the cell that is written: `limit - sign * index[axis] >= 0`."""

    axis: int
    sign: int
    limit: Poly

    def at(self, cell: Load) -> Poly:
        return self.limit - to_poly(cell.indices[self.axis]) * self.sign if self.sign else self.limit


@dataclass(frozen=True, slots=True)
class _Writer:
    """A leaf that is one write to a tile. `edges` are the guards that it could do without and stay inside its tiles."""

    block: Block
    cell: Load
    value: Expr
    scope: Scope
    edges: dict[Expr, _Edge]


def pad_tiles(body: Body, threads: Threads) -> Body:
    return _Padder(body, threads).padded()


class _Padder:
    def __init__(self, body: Body, threads: Threads) -> None:
        self._body = body
        self._threads = threads
        self._places = dict(leaves(body))
        self._tiles = {each.buffer for each in find(Allocate, body) if constant_bytes(each.buffer) is not None}
        self._writers: dict[Buffer, list[Block]] = {}
        for block in self._places:
            for buffer in outputs(block):
                self._writers.setdefault(buffer, []).append(block)
        self._fills = {buffer: fill for buffer in self._tiles if (fill := self._fill_of(buffer))}
        self._dropped: dict[Block, list[Expr]] = {}

    def padded(self) -> Body:
        needed: set[Buffer] = set()
        for block, path in self._places.items():
            if block.guard and (writer := self._private_writer(block, path)):
                dropped = [term for term in block.guard if self._is_needless(writer, term)]
                if dropped and _stays_inside(block, scope_at(path, self._threads.scope, _without(block, dropped))):
                    self._dropped[block] = dropped
                    needed.update(use.cell.buffer for use in uses(block.body))
        changed = {block: replace(block, guard=_without(block, terms)) for block, terms in self._dropped.items()}
        changed |= {
            fill.block: _with_zeros(fill) for buffer, fill in self._fills.items() if buffer in needed and fill.edges
        }
        return map_leaves(self._body, lambda block, _: changed.get(block, block))

    def _writer(self, block: Block, path: Path) -> _Writer | None:
        match block.body:
            case (Store(buffer, indices, value, span),):
                cell = Load(buffer, indices, span)
            case (Reduce(cells=(cell,), values=(value,), atomic=False),):
                pass
            case _:
                return None
        scope, inner = scope_at(path, self._threads.scope), {loop.var for loop in loops_in(below(path, cell.buffer))}
        edges: dict[Expr, _Edge] = {}
        for term in block.guard:
            facts = scope.facts(term) or []
            for axis, sign in [*((axis, sign) for axis in range(len(cell.indices)) for sign in (1, -1)), (0, 0)]:
                shift = to_poly(cell.indices[axis]) * sign if sign else 0
                limit = simplify(facts[0] + shift, scope.context) if len(facts) == 1 else Poly.of(0)
                if limit.variables.isdisjoint(inner) and not limit.has_data and limit.constant is None:
                    edges.setdefault(term, _Edge(axis, sign, limit))
        return _Writer(block, cell, value, scope, edges)

    def _fill_of(self, buffer: Buffer) -> _Writer | None:
        """The one leaf that writes a shared tile, if its loops reach every cell."""
        if buffer.scope != "shared" or len(self._writers.get(buffer, ())) != 1:
            return None
        (block,) = self._writers[buffer]
        path = self._places[block]
        fill, count = self._writer(block, path), prod(extent_of(loop) or 0 for loop in loops_in(below(path, buffer)))
        if (
            fill is None
            or not isinstance(block.body[0], Store)
            or count * buffer.dtype.bytes < (constant_bytes(buffer) or 0)
        ):
            return None
        kept = _without(block, fill.edges)
        is_inside = is_in_range(fill.cell, scope_at(path, self._threads.scope, kept))
        return fill if is_inside and all(_is_about_tile(term, below(path, buffer)) for term in kept) else None

    def _private_writer(self, block: Block, path: Path) -> _Writer | None:
        """A write to a thread's own tile, from tiles that are safe to read anywhere, by arithmetic with no branch."""
        writer = self._writer(block, path)
        if writer is None or writer.cell.buffer.scope == "shared" or not is_regular(block.body):
            return None
        for expr in all_expressions(block.body):
            if isinstance(expr, Select) or (isinstance(expr, Call) and expr.name in MATH):
                return None
        buffers = {writer.cell.buffer, *(use.cell.buffer for use in uses(block.body))}
        return writer if all(buffer in self._fills or self._is_private(buffer) for buffer in buffers) else None

    def _is_private(self, buffer: Buffer) -> bool:
        paths = [self._places[block] for block in self._writers.get(buffer, ())]
        is_spread = any(loop.thread_axis for path in paths for loop in loops_in(below(path, buffer)))
        return buffer in self._tiles and buffer.scope != "shared" and not is_spread

    def _is_needless(self, writer: _Writer, term: Expr) -> bool:
        if term in writer.edges and self._is_never_read(writer.cell.buffer, writer.edges[term]):
            return True
        product = writer.value
        while isinstance(product, Cast):
            product = product.value
        match writer.block.body[0], product, writer.scope.facts(term):
            case Reduce(reducer="add"), Binary("mul", left, right), [fact]:
                return all(self._is_zero(factor, writer.scope.given([-fact - 1])) for factor in (left, right))
        return False

    def _is_never_read(self, buffer: Buffer, edge: _Edge) -> bool:
        """Whether nothing reads beyond the edge, but for updates of the cell itself."""
        for block, path in self._places.items():
            for use in uses(block.body):
                if use.cell.buffer is buffer and not use.writes:
                    scope = scope_at(path, self._threads.scope, block.guard)
                    if not scope.proves(simplify(edge.at(use.cell), scope.context)):
                        return False
        return True

    def _is_zero(self, value: Expr, scope: Scope) -> bool:
        while isinstance(value, Cast):
            value = value.value
        if not isinstance(value, Load) or value.buffer not in self._fills:
            return False
        return any(scope.proves(-edge.at(value) - 1) for edge in self._fills[value.buffer].edges.values())


def _without(block: Block, terms: "list[Expr] | dict[Expr, _Edge]") -> tuple[Expr, ...]:
    return tuple(term for term in block.guard if term not in terms)


def _is_about_tile(term: Expr, inside: Path) -> bool:
    return variables(term) <= {loop.var for loop in loops_in(inside)}


def _stays_inside(block: Block, scope: Scope) -> bool:
    return all(is_in_range(use.cell, scope) for use in uses(block.body))


def _with_zeros(fill: _Writer) -> Block:
    value = Select(all_of(fill.edges), fill.value, number(0, fill.value.dtype))
    return replace(
        fill.block,
        body=(Store(fill.cell.buffer, fill.cell.indices, value, fill.cell.span),),
        guard=_without(fill.block, fill.edges),
    )
