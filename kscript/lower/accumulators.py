"""A loop that reduces into the same few cells again and again works on registers, which join the cells afterwards.

Where the lanes of a vectorized loop share a cell, each lane gets a partial result of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from kscript.arith.convert import is_pure, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO, any_of, cast, conjuncts
from kscript.ir.dtypes import DTYPES, FLOAT32, DType
from kscript.ir.nodes import (
    Allocate,
    Binary,
    Body,
    Buffer,
    Call,
    Compare,
    Const,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Reduce,
    Stmt,
    Store,
    Var,
    While,
)
from kscript.ir.reducers import REDUCERS
from kscript.ir.traverse import bodies, bound_inside, find, rewrite_statements
from kscript.lower.costs import best_lanes, is_tile, register_lanes
from kscript.lower.guards import under
from kscript.lower.memory import register_tiles
from kscript.lower.queries import (
    LANE,
    allocated,
    constant_bytes,
    extent_of,
    index_variables,
    is_in_range,
    is_regular,
    uses,
)
from kscript.lower.scopes import Scope, descend
from kscript.target import Target

Path = tuple[Stmt, ...]


def keep_totals_in_registers(body: Body, scope: Scope, target: Target) -> Body:
    return _Promotion(target, register_tiles(body, target)).body(body, scope) if find(Reduce, body) else body


@dataclass(frozen=True, slots=True)
class _Totals:
    """The registers for one `update`, which `path` leads to. They have an axis for each of `tiles`, then `lanes`."""

    update: Reduce
    path: Path
    tiles: tuple[For, ...]
    lanes: int
    buffers: tuple[Buffer, ...]

    def cells(self, lane: Expr) -> tuple[Load, ...]:
        indices = (*(loop.var for loop in self.tiles), *([lane] if self.lanes else []))
        return tuple(Load(buffer, indices) for buffer in self.buffers)

    @property
    def identity(self) -> tuple[Const, ...]:
        return REDUCERS[self.update.reducer].identity([buffer.dtype for buffer in self.buffers])

    def local_update(self) -> Reduce:
        widen = _widened if self.update.reducer in ("add", "mul") else cast
        values = map(widen, self.update.values, (buffer.dtype for buffer in self.buffers))
        return Reduce(self.update.reducer, self.cells(Binary("mod", LANE, Const(self.lanes))), tuple(values))

    def over_cells(self, body: Body, lane: Var) -> Body:
        if self.lanes:
            body = (For(lane, ZERO, Const(self.lanes), body, LoopKind.VECTORIZED),)
        for loop in reversed(self.tiles):
            body = (replace(loop, body=body),)
        return body

    def fill(self, values: tuple[Expr, ...]) -> Body:
        lane = Var("lane")
        pairs = zip(self.cells(lane), values, strict=True)
        return self.over_cells(tuple(Store(cell.buffer, cell.indices, value) for cell, value in pairs), lane)

    def flush(self, guard: list[Poly], if_changed: bool) -> Body:
        lane = Var("lane")
        body: Body = (replace(self.update, values=self.cells(lane)),)
        if if_changed:
            pairs = zip(self.cells(lane), self.identity, strict=True)
            body = (If(any_of(Compare("ne", _bits(cell), _bits(item)) for cell, item in pairs), body),)
        return self.over_cells(under(guard, body), lane)


class _Promotion:
    def __init__(self, target: Target, in_registers: set[Buffer]) -> None:
        self._target = target
        self._in_registers = in_registers
        self._homes: dict[Buffer, int] = {}  # how many loops are around each allocation

    def body(self, body: Body, scope: Scope) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Allocate):
                self._homes[stmt.buffer] = len(scope.loops)
            if isinstance(stmt, For) and stmt.kind is not LoopKind.PARALLEL and (planned := self._plan(stmt)):
                result[-1:] = self._around(stmt, planned, tuple(result[-1:]), scope)
            else:
                result.append(descend(stmt, scope, self.body))
        return tuple(result)

    def _plan(self, loop: For) -> list[_Totals]:
        if not any(
            use.writes and isinstance(use.stmt, Reduce) and loop.var not in use.variables for use in uses([loop])
        ):
            return []
        reducers: dict[Buffer, set[str | None]] = {buffer: {None} for buffer in allocated(loop.body)}
        for use in uses([loop]):
            reducer = use.stmt.reducer if isinstance(use.stmt, Reduce) and use.writes else None
            reducers.setdefault(use.cell.buffer, set()).add(reducer)
        inner = set(bound_inside((loop,)))
        planned, room = [], self._target.vector_registers * self._target.vector_bytes
        for update, path in _updates(loop, ()):
            is_alone = all(reducers[cell.buffer] == {update.reducer} for cell in update.cells)
            if is_alone and (totals := self._totals(update, path, inner)):
                size = sum(constant_bytes(buffer) or 0 for buffer in totals.buffers)
                if size <= room:
                    planned.append(totals)
                    room -= size
        return planned

    def _totals(self, update: Reduce, path: Path, inner: set[Var]) -> _Totals | None:
        picking = frozenset().union(*map(index_variables, update.cells))
        loops = [stmt for stmt in path if isinstance(stmt, For)]
        tiles = tuple(loop for loop in loops[1:] if loop.var in picking and is_tile(loop, self._target))
        if picking & inner != {loop.var for loop in tiles} or LANE in picking:
            return None
        if any(loop.kind is LoopKind.PARALLEL for loop in loops):
            return None
        if not all(is_pure(*cell.indices) for cell in update.cells):
            return None
        shared = next((loop for loop in loops if loop.kind is LoopKind.VECTORIZED and loop not in tiles), None)
        lanes = self._lanes(shared, tiles) if shared else 0
        if shared and len(path) == 1 and extent_of(shared) == lanes:
            return None  # One step across the lanes is all that there is to do.
        dtypes = [_total_type(value.dtype) for value in update.values]
        is_kept = all(cell.buffer in self._in_registers for cell in update.cells)
        if is_kept and not lanes and dtypes == [cell.dtype for cell in update.cells]:
            return None
        shape = (*(loop.stop for loop in tiles), *([Const(lanes)] if lanes else []))
        buffers = (
            Buffer(f"{cell.buffer.name}_total", dtype, shape) for cell, dtype in zip(update.cells, dtypes, strict=True)
        )
        return _Totals(update, path, tiles, lanes, tuple(buffers))

    def _lanes(self, loop: For, tiles: tuple[For, ...]) -> int:
        lanes, least = best_lanes(loop, self._target), register_lanes(loop.body, self._target)
        rows = prod(extent_of(tile) or 1 for tile in tiles)
        while lanes > least and rows * lanes > least * self._target.vector_registers // 2:
            lanes //= 2
        extent = extent_of(loop) if is_tile(loop, self._target) else None
        return min(lanes, extent & -extent) if extent else lanes

    def _around(self, loop: For, planned: list[_Totals], before: Body, scope: Scope) -> Body:
        """`before` is the statement in front of the loop, if there is one."""
        updates: dict[Stmt, Stmt] = {totals.update: totals.local_update() for totals in planned}
        self._in_registers.update(buffer for totals in planned for buffer in totals.buffers)
        (rewritten,) = rewrite_statements((loop,), lambda stmt: updates.get(stmt, stmt))
        body: Body = (descend(rewritten, scope, self.body),)
        for totals in planned:
            if (first := _first_value(totals, before)) and len(planned) == 1:
                (total,), (cell,) = totals.cells(ZERO), totals.update.cells
                last = replace(first, value=cast(total, cell.dtype))
                body, before = (*totals.fill((cast(first.value, total.dtype),)), *body, last), ()
            else:
                guard, is_reached = _reach(totals, scope)
                is_safe = is_reached or self._owns(totals, scope, guard)
                body = (*totals.fill(totals.identity), *body, *totals.flush(guard, if_changed=not is_safe))
            for buffer in totals.buffers:
                body = (Allocate(buffer, body),)
        return *before, *body

    def _owns(self, totals: _Totals, scope: Scope, guard: list[Poly]) -> bool:
        """Whether an update with the identity is harmless: the cells exist, and no other thread has them."""
        for cell in totals.update.cells:
            if any(loop.kind is LoopKind.PARALLEL for loop in scope.loops[self._homes.get(cell.buffer, 0) :]):
                return False
        return all(is_in_range(cell, scope.within(totals.tiles).given(guard)) for cell in totals.update.cells)


def _updates(stmt: Stmt, path: Path) -> Iterator[tuple[Reduce, Path]]:
    if isinstance(stmt, Reduce):
        yield stmt, path
    for body in bodies(stmt):
        for inner in body:
            yield from _updates(inner, (*path, stmt))


def _first_value(totals: _Totals, before: Body) -> Store | None:
    """The store that starts the single cell of a reduction, which the register can then stand in for."""
    match before, totals.update.cells:
        case (Store() as first,), (cell,) if not (totals.tiles or totals.lanes or totals.update.atomic):
            is_same = list(map(to_poly, first.indices)) == list(map(to_poly, cell.indices))
            others = [use for use in uses(totals.path[:1]) if use.cell.buffer is cell.buffer and use.cell is not cell]
            return first if first.buffer is cell.buffer and is_same and not others else None
    return None


def _reach(totals: _Totals, scope: Scope) -> tuple[list[Poly], bool]:
    """What every run of the update implies about its cell, and whether that in turn implies a run."""
    loop = totals.path[0]
    moving = set(bound_inside((loop,))) - {tile.var for tile in totals.tiles}
    facts: list[Poly | None] = []
    first: dict[Var, Poly] = {}
    for stmt, child in zip(totals.path, (*totals.path[1:], totals.update), strict=True):
        if isinstance(stmt, For) and stmt.var in moving:
            extent = scope.gap(stmt.stop, stmt.start)
            facts.append(extent and extent - 1)
            first[stmt.var] = to_poly(stmt.start).substitute(first)
        elif isinstance(stmt, If) and child in stmt.then:
            for term in conjuncts(stmt.condition):
                facts += scope.facts(term) or (None,)
        elif isinstance(stmt, (If, While)):
            facts.append(None)
    inner = scope.within(totals.tiles)
    guard = [fact for fact in facts if fact and fact.variables.isdisjoint(moving) and not inner.proves(fact)]
    inner = inner.given(guard)
    return guard, is_regular((loop,)) and all(fact and inner.proves(fact.substitute(first)) for fact in facts)


def _total_type(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_float and dtype.bits == 16 else dtype


def _widened(value: Expr, dtype: DType) -> Expr:
    if value.dtype is not dtype and isinstance(value, Binary) and value.op == "mul":
        return Binary("mul", cast(value.left, dtype), cast(value.right, dtype))
    return cast(value, dtype)


def _bits(value: Expr) -> Expr:
    return Call("reinterpret", (value,), DTYPES[f"uint{value.dtype.bits}"]) if value.dtype.is_float else value
