"""Keeps a thread's cells of a short row in registers, through all the loops that sweep the row.

A softmax then reads and writes each cell once, and has all its loads in flight together.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from math import prod

from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Atom, Poly
from kscript.ir.build import ZERO, all_of, conjuncts, is_const
from kscript.ir.launches import BLOCK_AXES, THREAD_AXES
from kscript.ir.nodes import (
    Allocate,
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
    Reduce,
    Stmt,
    Store,
    Var,
)
from kscript.ir.traverse import expressions, rewrite_accesses, rewrite_statements, substitute, surely_read
from kscript.lower.gpu.leaves import allocating, is_counted
from kscript.lower.queries import extent_of, is_regular, uses
from kscript.lower.scopes import Scope, rewrite_loops

MOST_CELLS = 32  # of one row, in one thread
_MOST_REGISTERS = 96
_SPARE_REGISTERS = 32768  # half of a block's
_STEP, _LANE = Var("step"), Var("lane")


@dataclass(frozen=True, slots=True, eq=False)
class _Sweep:
    """`loop` runs `body` for up to `steps` values of `_STEP` and `lanes` of `_LANE`, wherever `guard` holds.

    Sweeps with equal `reach` run for the same values.
    """

    loop: For
    steps: int
    lanes: int
    guard: tuple[Expr, ...]
    body: Body
    reach: Hashable

    def running(self, body: Body) -> Stmt:
        step, lane = Var(self.loop.name), Var("lane")
        body = substitute((If(all_of(self.guard), body),) if self.guard else body, {_STEP: step, _LANE: lane})
        kind = LoopKind.VECTORIZED if self.lanes > 1 else LoopKind.UNROLLED
        return For(step, ZERO, Const(self.steps), (For(lane, ZERO, Const(self.lanes), body, kind),), LoopKind.UNROLLED)


def keep_rows_in_registers(body: Body, scope: Scope) -> Body:
    """`body` is flat."""

    def rule(loop: For, around: Scope) -> For:
        if loop.thread_axis != THREAD_AXES[0]:
            return loop
        inside = around.inside(loop)
        return replace(loop, body=_with_rows_held(loop.body, inside))

    return rewrite_loops(body, scope, rule)


def _sweeps(body: Body, scope: Scope, conditions: tuple[Expr, ...] = ()) -> Iterator[_Sweep]:
    for stmt in body:
        if isinstance(stmt, Allocate):
            yield from _sweeps(stmt.body, scope, conditions)
        elif isinstance(stmt, If) and not stmt.otherwise:
            yield from _sweeps(stmt.then, scope, (*conditions, *conjuncts(stmt.condition)))
        elif isinstance(stmt, For) and (sweep := _as_sweep(stmt, scope, conditions)):
            yield sweep


def _as_sweep(loop: For, scope: Scope, conditions: tuple[Expr, ...]) -> _Sweep | None:
    stop, body, lanes, names = scope.exact(loop.stop), loop.body, 1, {loop.var: _STEP}
    if stop is None or not is_const(loop.start, 0) or loop.kind is LoopKind.VECTORIZED:
        return None
    match body:
        case (For(var, Const(0), kind=LoopKind.VECTORIZED) as inner,) if is_counted(inner):
            body, lanes, names[var] = inner.body, extent_of(inner) or 1, _LANE
    limits = range(1, MOST_CELLS // lanes + 1)
    if not limits or not scope.proves(-stop + limits[-1]):
        return None
    steps = limits[bisect_left(limits, True, key=lambda limit: scope.proves(-stop + limit))]
    guard: tuple[Expr, ...] = ()
    match body := substitute(body, names):
        case (If(condition, inner_body, ()),):
            body, guard = inner_body, tuple(conjuncts(condition))
    facts = [scope.facts(term) for term in (*conditions, *guard)]
    is_straight = all(isinstance(s, (Store, Let)) or (isinstance(s, Reduce) and not s.atomic) for s in body)
    if not is_straight or not is_regular(body) or None in facts:
        return None
    inside = scope.within(For(var, ZERO, Const(count), ()) for var, count in ((_STEP, steps), (_LANE, lanes)))
    known = [fact for found in facts for fact in found or ()]
    if not any(inside.proves(_is_before(stop) - fact) for fact in (Poly.of(0), *known)):
        guard = (Compare("lt", _STEP, loop.stop), *guard)
    reach = stop, lanes, frozenset(known)
    return _Sweep(loop, steps, lanes, guard, body, reach)


def _is_before(stop: Poly) -> Poly:
    """`_STEP < stop` with no division, which is the form that a guard has."""
    quotient = (stop - stop.offset).factor
    if isinstance(quotient, Atom) and quotient.kind == "floordiv" and (quotient.args[1].constant or 0) > 0:
        return quotient.args[0] - quotient.args[1] * (Poly.of(_STEP) + 1 - stop.offset)
    return stop - 1 - Poly.of(_STEP)


@dataclass(frozen=True, slots=True)
class _Row:
    """The `sweeps` hold every access to the buffer of `cell`, and all of those are to `cell`."""

    cell: Load
    sweeps: list[_Sweep]
    is_loaded: bool
    is_stored: bool


def _row_of(buffer: Buffer, sweeps: list[_Sweep], accesses: int) -> _Row | None:
    """Since a write here has no condition and does not race, no other thread uses the same cells."""
    found = [(sweep, use) for sweep in sweeps for use in uses(sweep.body) if use.cell.buffer is buffer]
    (start, first), users = found[0], list(dict.fromkeys(sweep for sweep, _ in found))
    if len(found) < accesses or not all(is_pure(*use.cell.indices) for _, use in found):
        return None
    if len({(sweep.reach, to_poly(use.cell.indices[0])) for sweep, use in found}) > 1:
        return None
    stride, rest = to_poly(first.cell.indices[0]).linear_in(_STEP) or (Poly.of(0), Poly.of(0))
    named = {stmt.var for sweep in users for stmt in sweep.body if isinstance(stmt, Let)}
    rest -= Poly.of(_LANE) if start.lanes > 1 else 0
    is_apart = start.steps == 1 or (stride.constant or 0) >= start.lanes
    if not is_apart or not rest.variables.isdisjoint({_LANE, *named}) or stride.constant is None:
        return None
    is_loaded = not (first.writes and isinstance(first.stmt, Store))
    if is_loaded and all(cell.buffer is not buffer for s in start.body for cell in surely_read(*expressions(s))):
        return None
    return _Row(first.cell, users, is_loaded, any(use.writes for _, use in found))


def _rows_worth_holding(body: Body, scope: Scope) -> list[_Row]:
    """Those that are swept again come first. What all blocks read once is in the cache, and is left there."""
    sweeps, counts = list(_sweeps(body, scope)), Counter(use.cell.buffer for use in uses(body))
    swept = dict.fromkeys(use.cell.buffer for sweep in sweeps for use in uses(sweep.body))
    rows = [row for each in swept if each.scope == "global" and (row := _row_of(each, sweeps, counts[each]))]
    blocks = {loop.var for loop in scope.loops if loop.thread_axis in BLOCK_AXES}
    again = [row for row in rows if len(row.sweeps) > 1]
    once = [row for row in rows if row not in again and not row.is_stored]
    once = [row for row in once if not to_poly(row.cell.indices[0]).variables.isdisjoint(blocks)]
    threads = prod(extent_of(loop) or 1 for loop in scope.loops if loop.thread_axis in THREAD_AXES)
    room, chosen = min(_SPARE_REGISTERS // threads, _MOST_REGISTERS), []
    for row in again + once if again else ():
        room -= row.sweeps[0].steps * row.sweeps[0].lanes * max(row.cell.dtype.bytes // 4, 1)
        chosen += [row] * (room >= 0)
    return chosen


def _with_rows_held(body: Body, scope: Scope) -> Body:
    rows, held = _rows_worth_holding(body, scope), dict[Buffer, Load]()
    for row in rows:
        buffer, steps, lanes = row.cell.buffer, row.sweeps[0].steps, row.sweeps[0].lanes
        registers = Buffer(f"{buffer.name}_row", buffer.dtype, (Const(steps * lanes),), "local")
        held[buffer] = Load(registers, (to_expr(Poly.of(_STEP) * lanes + Poly.of(_LANE)),))

    def copies(sweep: _Sweep, pairs: list[tuple[Load, Load]]) -> Body:
        stores = tuple(Store(to.buffer, to.indices, source, to.span) for to, source in pairs)
        return (sweep.running(stores),) if stores else ()

    replacements: dict[Stmt, Body] = {}
    for sweep in dict.fromkeys(sweep for row in rows for sweep in row.sweeps):
        loads = [(held[row.cell.buffer], row.cell) for row in rows if row.is_loaded and row.sweeps[0] is sweep]
        stores = [(row.cell, held[row.cell.buffer]) for row in rows if row.is_stored and row.sweeps[-1] is sweep]
        work = sweep.running(rewrite_accesses(sweep.body, lambda cell: held.get(cell.buffer, cell)))
        replacements[sweep.loop] = (*copies(sweep, loads), work, *copies(sweep, stores))
    body = rewrite_statements(body, lambda stmt: replacements.get(stmt, stmt))
    return allocating((cell.buffer for cell in held.values()), *body)
