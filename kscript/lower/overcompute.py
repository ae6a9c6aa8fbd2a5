"""Drops the guards of a tile where the extra work only fills cells of a temporary that nothing reads.

The tile's last rows and lanes then cost no branch or mask. A load that would leave its buffer repeats the last row,
or gives zero in the lanes past the end.
"""

from dataclasses import replace
from functools import reduce

from kscript.arith.convert import is_pure, to_condition, to_expr, to_poly
from kscript.arith.poly import Poly, minimum
from kscript.ir.build import number
from kscript.ir.nodes import Allocate, Binary, Body, Buffer, Expr, For, Load, LoopKind, Reduce, Select, Stmt, Store, Var
from kscript.ir.traverse import (
    expressions,
    map_operands,
    reads_memory,
    rewrite_statements,
    statements,
    subexpressions,
    substitution,
    variables,
)
from kscript.lower.costs import is_tile
from kscript.lower.guards import Limits, guard_of, under
from kscript.lower.queries import allocated, is_in_range, is_regular, uses
from kscript.lower.scopes import Scope, rewrite_loops, walk
from kscript.target import Target


def overcompute(body: Body, scope: Scope, target: Target) -> Body:
    temporaries = _Temporaries(body, scope)

    def unguard(loop: For, scope: Scope) -> Stmt | Body:
        facts, inner = guard_of(loop.body, scope) if is_tile(loop, target) else ([], ())
        limits = Limits.on(loop.var, facts)
        if not facts or len(limits.stops) < len(facts) or not _may_run_freely(inner, loop.var):
            return loop
        if not all(temporaries.have_room(inner, fact, scope.inside(loop)) for fact in facts):
            return loop
        last = reduce(minimum, limits.stops) - 1
        safe = _with_safe_loads(inner, loop, last, temporaries.roomy_loads(inner, scope.inside(loop)))
        return under([stop - 1 for stop in limits.stops if not scope.proves(stop - 1)], (replace(loop, body=safe),))

    return rewrite_loops(body, scope, unguard) if temporaries.homes else body


def _may_run_freely(body: Body, var: Var) -> bool:
    """Whether the same statements run whatever `var` is, and no data says where they read or write."""
    for stmt in statements(body):
        steers = () if isinstance(stmt, (Store, Reduce)) else expressions(stmt)
        if var in variables(*steers) or reads_memory(*steers):
            return False
    return is_regular(body) and all(is_pure(*use.cell.indices) for use in uses(body))


class _Temporaries:
    """Where each is allocated and read, as things stand before any guard is dropped."""

    def __init__(self, body: Body, scope: Scope) -> None:
        self.homes: dict[Buffer, set[Var]] = {}  # the loops around each allocation
        self._reads: dict[Buffer, list[tuple[Load, Scope]]] = {}
        for stmt, here in walk(body, scope):
            if isinstance(stmt, Allocate):
                self.homes[stmt.buffer] = {loop.var for loop in here.loops}
            for expr in subexpressions(*expressions(stmt)) if self.homes else ():
                if isinstance(expr, Load) and expr.buffer in self.homes:
                    self._reads.setdefault(expr.buffer, []).append((expr, here))

    def have_room(self, body: Body, fact: Poly, scope: Scope) -> bool:
        """Whether `body`, where `fact` fails, writes only cells that exist and that nothing reads."""
        own = allocated(body)
        written = [use for use in uses(body) if use.writes]
        return all(use.cell.buffer in self.homes for use in written) and all(
            is_in_range(use.cell, scope.within(use.loops)) and (use.cell.buffer in own or self._is_dead(use.cell, fact))
            for use in written
        )

    def _is_dead(self, cell: Load, fact: Poly) -> bool:
        """Write `fact` as a limit on the cell's indices, and see that every read keeps to it."""
        outer, weights = self.homes[cell.buffer], []
        for index in map(to_poly, cell.indices):
            moving = index.part_with({var for var in index.variables if var.role == "index"} - outer)
            term, scale = next(iter(moving.terms.items()), ((), 0))
            weights.append(scale and fact.terms.get(term, 0) // scale)
            fact -= index * weights[-1]
        if any(var.role == "index" and var not in outer for var in fact.variables):
            return False
        return all(
            scope.proves(sum((to_poly(i) * weight for i, weight in zip(read.indices, weights, strict=True)), fact))
            for read, scope in self._reads.get(cell.buffer, ())
        )

    def roomy_loads(self, body: Body, scope: Scope) -> set[Load]:
        """The loads from temporaries that stay in range without the guard."""
        candidates = [use for use in uses(body) if use.cell.buffer in self.homes]
        unsafe = {use.cell for use in candidates if not is_in_range(use.cell, scope.within(use.loops))}
        return {use.cell for use in candidates} - unsafe


def _with_safe_loads(body: Body, loop: For, last: Poly, safe: set[Load]) -> Body:
    """`last` is the greatest value of the loop's variable that the guard let through."""
    var = loop.var
    clamp = substitution({var: Binary("min", var, to_expr(last))})
    is_valid = to_condition(last - Poly.of(var))
    done: dict[Expr, Expr] = {}

    def protect(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = protected(expr)
        return done[expr]

    def protected(expr: Expr) -> Expr:
        if not isinstance(expr, (Load, Select)):
            return map_operands(expr, protect)
        loads = (each for each in subexpressions(expr) if isinstance(each, Load))
        if var not in variables(expr) or all(load in safe for load in loads):
            return expr
        if isinstance(expr, Load) and loop.kind is LoopKind.UNROLLED:
            return clamp(expr)
        return Select(is_valid, expr, number(0, expr.dtype))

    def rewrite(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store):
            return replace(stmt, value=protect(stmt.value))
        return replace(stmt, values=tuple(map(protect, stmt.values))) if isinstance(stmt, Reduce) else stmt

    return rewrite_statements(body, rewrite)
