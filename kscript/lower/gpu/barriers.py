"""Puts a barrier wherever two threads of a block might otherwise touch one cell with a write among them."""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace

from kscript.arith.convert import is_pure, to_poly
from kscript.arith.poly import Poly
from kscript.arith.simplify import simplify
from kscript.ir.build import is_const
from kscript.ir.nodes import Allocate, Block, Body, Buffer, Compare, Effect, For, Load, Reduce, Stmt
from kscript.lower.gpu.leaves import Path, scope_at
from kscript.lower.gpu.threads import Threads
from kscript.lower.queries import extent_of, uses
from kscript.lower.scopes import Scope

BARRIER = Effect("barrier")


@dataclass(frozen=True, slots=True)
class _Access:
    """Two accesses that have an item of `owners` in common touch a cell from the same thread along that item's axis."""

    buffer: Buffer
    writes: bool
    atomic: bool
    owners: frozenset[tuple[str, Hashable]]


@dataclass(slots=True)
class _Summary:
    """What some code touches before its first barrier and after its last. With `waits` it is sure to reach one."""

    head: set[_Access] = field(default_factory=set)
    tail: set[_Access] = field(default_factory=set)
    waits: bool = False

    def follow_with(self, later: "_Summary") -> None:
        self.head |= set() if self.waits else later.head
        self.tail = later.tail.copy() if later.waits else self.tail | later.tail
        self.waits |= later.waits


def insert_barriers(body: Body, threads: Threads, may_alias: Collection[Buffer]) -> Body:
    return _Placer(body, threads, may_alias).visit(body, ())[0] if threads.axes else body


class _Placer:
    def __init__(self, body: Body, threads: Threads, may_alias: Collection[Buffer]) -> None:
        self._threads = threads
        self._may_alias = may_alias
        written = {use.cell.buffer for use in uses(body) if use.writes}
        self._contested = {buffer for buffer in written if threads.copies.get(buffer) != threads.axes}
        self._contested = (self._contested | set(may_alias)) - threads.synchronised

    def visit(self, body: Body, path: Path) -> tuple[Body, _Summary]:
        result: list[Stmt] = []
        so_far = _Summary()
        for stmt in body:
            stmt, summary = self._statement(stmt, path)
            if self._clash(so_far.tail, summary.head, path):
                result.append(BARRIER)
                so_far.follow_with(_Summary(waits=True))
            result.append(stmt)
            so_far.follow_with(summary)
        return tuple(result), so_far

    def _statement(self, stmt: Stmt, path: Path) -> tuple[Stmt, _Summary]:
        if isinstance(stmt, Block):
            found = set(self._accesses(stmt, scope_at(path, self._threads.scope, stmt.guard)))
            return stmt, _Summary(found, found.copy())
        if not isinstance(stmt, (For, Allocate)):
            return stmt, _Summary(waits=stmt is BARRIER)
        inner, summary = self.visit(stmt.body, (*path, stmt))
        if isinstance(stmt, For) and not self._threads.is_marker(stmt):
            if self._clash(summary.tail, summary.head, path):
                inner = (*inner, BARRIER)
                summary.follow_with(_Summary(waits=True))
            summary.waits &= (extent_of(stmt) or 0) > 0
        return replace(stmt, body=inner), summary

    def _clash(self, earlier: Iterable[_Access], later: Collection[_Access], path: Path) -> bool:
        return any(self._may_race(one, other, path) for one in earlier for other in later)

    def _may_race(self, one: _Access, other: _Access, path: Path) -> bool:
        overlap = one.buffer is other.buffer or (one.buffer in self._may_alias and other.buffer in self._may_alias)
        if not overlap or not (one.writes or other.writes) or (one.atomic and other.atomic):
            return False
        same_thread = {axis for axis, _ in one.owners & other.owners}
        return bool(self._threads.axes - self._covered(path, one.buffer) - same_thread)

    def _covered(self, path: Path, buffer: Buffer) -> frozenset[str]:
        """A buffer that is allocated further in reuses its memory, but the markers out here say nothing about that."""
        is_inside = buffer.scope == "shared" and not any(
            isinstance(each, Allocate) and each.buffer is buffer for each in path
        )
        return self._threads.covered(() if is_inside else path, buffer)

    def _accesses(self, block: Block, scope: Scope) -> Iterable[_Access]:
        threads = self._threads
        alone = {
            term.left
            for term in block.guard
            if isinstance(term, Compare) and term.op == "eq" and is_const(term.right, 0)
        }
        firsts = [(axis, "first") for axis in threads.axes if threads.id(axis) in alone]
        for use in uses(block.body):
            if use.cell.buffer in self._contested:
                atomic = use.writes and isinstance(use.stmt, Reduce) and use.stmt.atomic
                owners = () if use.loops or isinstance(use.stmt, Effect) else self._owners(use.cell, scope)
                yield _Access(use.cell.buffer, use.writes, atomic, frozenset([*firsts, *owners]))

    def _owners(self, cell: Load, scope: Scope) -> Iterable[tuple[str, Hashable]]:
        """The ways in which a thread's place along an axis is a digit of an index."""
        threads = self._threads
        moving = {loop.var for loop in scope.loops[len(threads.scope.loops) :]} | set(map(threads.id, threads.axes))
        for position, index in enumerate(map(to_poly, cell.indices) if is_pure(*cell.indices) else ()):
            fixed = Poly({term: n for term, n in index.terms.items() if Poly({term: 1}).variables.isdisjoint(moving)})
            for axis in threads.axes:
                unit = index.split(threads.id(axis))[0].constant or 0
                digit = simplify((index - fixed) // unit, scope.context) % threads.extent(axis)
                if unit > 0 and simplify(digit, scope.context) == Poly.of(threads.id(axis)):
                    yield axis, (position, unit, fixed)
