"""A loop inside a vector, in which each lane walks along a row of its own, gets those rows a square at a time.

A square is read row by row and turned in registers, so that each step of the loop finds its lanes side by side.
"""

from dataclasses import dataclass, replace
from itertools import groupby

from kscript.arith.convert import to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO, all_of, conjuncts, number
from kscript.ir.nodes import (
    Allocate,
    Binary,
    Body,
    Buffer,
    Compare,
    Const,
    Expr,
    For,
    If,
    Let,
    Load,
    LoopKind,
    Prefetch,
    Reduce,
    Select,
    Stmt,
    Store,
    Var,
)
from kscript.ir.traverse import (
    all_expressions,
    bound_inside,
    jumps,
    rewrite_accesses,
    substitution,
    variables,
)
from kscript.lower.flatten import step_of
from kscript.lower.queries import Use, allocated, extent_of, index_variables, is_in_range, is_regular, uses
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.lower.transposes import LONGEST_SIDE, on_other_axes

SHORTEST_SIDE = 4
_SHUFFLED_STRIDE = 7  # an emitter picks lanes this close out of whole vectors
MOST_ROWS = 4  # in one loop

Place = tuple[Buffer, tuple[Poly, ...]]


def turn_crossed_rows(body: Body, scope: Scope) -> Body:
    """The vectorized loops must have been cut into single vectors."""

    def turn(vector: For, scope: Scope) -> Stmt:
        if vector.kind is not LoopKind.VECTORIZED or jumps(vector.body):
            return vector
        if not SHORTEST_SIDE <= (extent_of(vector) or 0) <= LONGEST_SIDE:
            return vector
        inner, inside = vector.body, scope.inside(vector)
        guard: tuple[Expr, ...] = ()
        while len(inner) == 1 and isinstance(test := inner[0], If) and not test.otherwise:
            if any(inside.facts(term) is None for term in conjuncts(test.condition)):
                break
            inner, inside, guard = test.then, inside.assuming(test.condition), (*guard, test.condition)
        turner = _Turner(vector, guard)
        turned: Stmt = replace(vector, body=turner.body(inner, inside) or ())
        for buffer in turner.squares:
            turned = Allocate(buffer, (turned,))
        return turned if turner.squares else vector

    return rewrite_loops(body, scope, turn)


def _place(cell: Load) -> Place:
    return cell.buffer, tuple(map(to_poly, cell.indices))


@dataclass(frozen=True, slots=True)
class _Row:
    """An access that a loop makes, and the square that stands in for it, with a row for each step of the loop."""

    cell: Load
    square: Buffer
    is_read: bool
    is_written: bool


class _Turner:
    """`guard` says which lanes run. The copies use lanes for columns, so it moves in past them."""

    def __init__(self, vector: For, guard: tuple[Expr, ...]) -> None:
        self._lane, self._side, self._guard = vector.var, extent_of(vector) or 0, guard
        self._own = allocated(vector.body)
        self._bound = set(bound_inside(vector.body))
        self.squares: list[Buffer] = []

    def _is_uniform(self, scope: Scope, *roots: Expr) -> bool:
        """Whether they are indices that are the same in all lanes."""
        varying = self._hidden(scope) | {self._lane}
        return all(scope.exact(root) is not None for root in roots) and varying.isdisjoint(variables(*roots))

    def _guarded(self, body: Body) -> Body:
        return (If(all_of(self._guard), body),) if self._guard else body

    def body(self, body: Body, scope: Scope) -> Body | None:
        """None if nothing in it is turned."""
        if self._guard and any(isinstance(stmt, Let) for stmt in body):
            return None
        turned = {stmt: new for stmt in body if (new := self._statement(stmt, scope))}
        runs = ((is_turned, tuple(run)) for is_turned, run in groupby(body, turned.__contains__))
        parts = (tuple(map(turned.__getitem__, run)) if is_turned else self._guarded(run) for is_turned, run in runs)
        return tuple(stmt for part in parts for stmt in part) if turned else None

    def _statement(self, stmt: Stmt, scope: Scope) -> Stmt | None:
        if isinstance(stmt, For) and self._is_uniform(scope, stmt.start, stmt.stop) and not jumps(stmt.body):
            if is_regular(stmt.body) and (rows := self._rows(stmt, scope.inside(stmt))):
                return self._in_squares(stmt, rows)
        elif not isinstance(stmt, Allocate):
            return None
        inner = self.body(stmt.body, scope.below(stmt))
        return replace(stmt, body=inner) if inner else None

    def _rows(self, loop: For, scope: Scope) -> list[_Row]:
        if (extent_of(loop) or self._side) < SHORTEST_SIDE:
            return []
        places: dict[Place, list[Use]] = {}
        for use in uses(loop.body):
            places.setdefault(_place(use.cell), []).append(use)
        rows = []
        for (buffer, _), group in places.items():
            cell, stores = group[0].cell, [use for use in group if use.writes]
            others = [use for (same, _), each in places.items() if same is buffer and each is not group for use in each]
            is_alone = not others if stores else not any(use.writes for use in others)
            if is_alone and self._crosses(cell, loop, scope) and self._may_stand_in(group, loop, scope):
                is_read = not (stores and group[0] is stores[0] and isinstance(stores[0].stmt, Store))
                square = Buffer(f"{buffer.name}_turned", buffer.dtype, (Const(self._side),) * 2)
                rows.append(_Row(cell, square, is_read, bool(stores)))
        return rows if len(rows) <= MOST_ROWS else []

    def _crosses(self, cell: Load, loop: For, scope: Scope) -> bool:
        moving = index_variables(cell)
        if cell.buffer in self._own or self._lane not in moving or not moving.isdisjoint(self._hidden(scope)):
            return False
        if any(scope.exact(index) is None for index in cell.indices):
            return False
        forms = [to_poly(index).linear_in(loop.var) for index in cell.indices]
        stride = step_of(cell, self._lane, scope)
        is_far = stride is None or abs(stride) > _SHUFFLED_STRIDE
        return is_far and None not in forms and step_of(cell, loop.var, scope) == 1

    def _hidden(self, scope: Scope) -> set[Var]:
        """The variables that the copies cannot mention."""
        return self._bound - {loop.var for loop in scope.loops}

    def _may_stand_in(self, group: list[Use], loop: For, scope: Scope) -> bool:
        """Whether the copies touch only cells that exist, and write only those that the loop always writes."""
        if any(isinstance(use.stmt, Prefetch) or (isinstance(use.stmt, Reduce) and use.stmt.atomic) for use in group):
            return False
        if not any(use.writes for use in group):
            return is_in_range(group[0].cell, scope) or any(_is_certain(use, loop.body) for use in group)
        first = next(use for use in group if use.writes)
        return _is_certain(first, loop.body) and on_other_axes(first.cell, self._lane, loop.var, scope)

    def _in_squares(self, loop: For, rows: list[_Row]) -> For:
        side, lane = Const(self._side), self._lane
        number_of, first, count = (Var(f"{loop.name}_{role}") for role in ("square", "first", "count"))
        step, row = Var(f"{loop.name}_step"), Var(f"{loop.name}_row")
        along = substitution({lane: row, loop.var: Binary("add", first, lane)})
        in_row = all_of([*map(along, self._guard), Compare("lt", lane, count)])
        standing_in = {_place(each.cell): Load(each.square, (step, lane)) for each in rows}
        before: list[Stmt] = []
        after: list[Stmt] = []
        for each in rows:
            self.squares.append(each.square)
            cell = along(each.cell)
            assert isinstance(cell, Load)
            if each.is_read:
                self.squares.append(held := replace(each.square, name=f"{cell.buffer.name}_rows"))
                read = Store(held, (row, lane), Select(in_row, cell, number(0, cell.dtype)))
                turn = Store(each.square, (row, lane), Load(held, (lane, row)))
                before += [For(row, ZERO, side, (stmt,), LoopKind.UNROLLED) for stmt in (read, turn)]
            if each.is_written:
                write = If(in_row, (Store(cell.buffer, cell.indices, Load(each.square, (lane, row))),))
                after.append(For(row, ZERO, side, (write,), LoopKind.UNROLLED))
        work = rewrite_accesses(loop.body, lambda cell: standing_in.get(_place(cell), cell))
        body = (
            Let(first, Binary("add", loop.start, Binary("mul", number_of, side))),
            Let(count, Binary("min", Binary("sub", loop.stop, first), side)),
            *before,
            For(step, ZERO, count, (Let(loop.var, Binary("add", first, step)), *self._guarded(work)), loop.kind),
            *after,
        )
        length = Binary("add", Binary("sub", loop.stop, loop.start), Const(self._side - 1))
        return For(number_of, ZERO, Binary("floordiv", length, side), body, loop.kind)


def _is_certain(use: Use, body: Body) -> bool:
    """Whether every run of `body` makes the access."""
    for stmt in body:
        if isinstance(stmt, Allocate) and _is_certain(use, stmt.body):
            return True
        if stmt is use.stmt and (use.writes or not any(isinstance(e, Select) for e in all_expressions((stmt,)))):
            return True
    return False
