"""A tile that is read along its rows and written along its columns, or the reverse, is turned in registers.

Each square of it passes through a temporary, whose columns an emitter gets with shuffles.
"""

from dataclasses import replace

from kscript.arith.convert import to_poly
from kscript.ir.build import ZERO, is_const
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
    Load,
    LoopKind,
    Reduce,
    Select,
    Stmt,
    Store,
    Var,
)
from kscript.ir.traverse import bottom_up, subexpressions, substitute
from kscript.lower.costs import is_tile
from kscript.lower.flatten import offset_of, step_of
from kscript.lower.guards import trim
from kscript.lower.queries import extent_of, is_regular, is_spelled_out, uses
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.target import Target

_SHORTEST_SIDE = 3
LONGEST_SIDE = 16


def transpose_tiles(body: Body, scope: Scope, target: Target) -> Body:
    def turn(outer: For, scope: Scope) -> Stmt | Body:
        match outer.body:
            case (For() as inner,) if {outer.kind, inner.kind} == {LoopKind.UNROLLED, LoopKind.VECTORIZED}:
                if is_tile(outer, target) and is_tile(inner, target):
                    return _turned(outer, trim(inner, scope.inside(outer)), scope, target) or outer
        return outer

    return rewrite_loops(body, scope, turn)


def _turned(outer: For, inner: For, scope: Scope, target: Target) -> Body | None:
    match inner.body:
        case (Store() | Reduce(cells=(_,), atomic=False) as stmt,) if is_spelled_out(inner) and is_regular((stmt,)):
            (written,) = (use.cell for use in uses([stmt]) if use.writes)
        case _:
            return None
    value = stmt.value if isinstance(stmt, Store) else stmt.values[0]
    nodes = list(subexpressions(value))
    loads = [node for node in nodes if isinstance(node, Load)]
    if any(load.buffer is written.buffer for load in loads) or any(isinstance(node, Select) for node in nodes):
        return None
    if not loads or not all(is_const(loop.start, 0) for loop in (outer, inner)):
        return None
    within = scope.inside(outer).inside(inner)
    across, along = (outer, inner) if inner.kind is LoopKind.VECTORIZED else (inner, outer)

    def is_turned(cell: Load, rows: For, lanes: For) -> bool:
        return step_of(cell, rows.var, within) == 1 and on_other_axes(cell, rows.var, lanes.var, within)

    turned = [load for load in loads if is_turned(load, across, along)]
    turns_result = is_turned(written, across, along)
    if not turns_result and not (turned and is_turned(written, along, across)):
        return None
    shortest = min(extent_of(outer) or 0, extent_of(inner) or 0)
    widest = max(each.dtype.bytes for each in (value, *turned))
    side = min(target.vector_bytes // widest, LONGEST_SIDE, 1 << (shortest - 1).bit_length())
    if shortest < _SHORTEST_SIDE:
        return None
    return tuple(
        _Square(across, along, (row, column), side).build(stmt, value, [] if turns_result else turned)
        for row in range(0, extent_of(across) or 0, side)
        for column in range(0, extent_of(along) or 0, side)
    )


def on_other_axes(cell: Load, first: Var, second: Var, scope: Scope) -> bool:
    """Whether each variable moves steadily through axes of its own, so that no two iterations meet in one cell."""

    def axes_of(var: Var) -> range:
        moved = [axis for axis, index in enumerate(cell.indices) if var in to_poly(index).variables]
        return range(moved[0], moved[-1] + 1) if moved else range(0)

    def is_steady(var: Var) -> bool:
        axes = slice(axes_of(var).start, axes_of(var).stop)
        part = Load(Buffer("part", cell.dtype, cell.buffer.shape[axes]), cell.indices[axes])
        form = offset_of(part, scope).linear_in(var)
        return bool(form and form[0].constant)

    return set(axes_of(first)).isdisjoint(axes_of(second)) and is_steady(first) and is_steady(second)


class _Square:
    """The part of a tile from `corner` on. As the tile was written, `across` is unrolled and `along` vectorized."""

    def __init__(self, across: For, along: For, corner: tuple[int, int], side: int) -> None:
        self._loops, self._corner, self._side = (across, along), corner, side
        self._vars = Var(across.name), Var(along.name)

    def _nest(self, stmt: Stmt, is_turned: bool) -> Stmt:
        moved = zip(self._loops, self._vars, self._corner, strict=True)
        body = substitute((stmt,), {loop.var: Binary("add", var, Const(first)) for loop, var, first in moved})
        counts = [
            min(self._side, (extent_of(loop) or 0) - first)
            for loop, first in zip(self._loops, self._corner, strict=True)
        ]
        rows, lanes = (1, 0) if is_turned else (0, 1)
        body = (
            (If(Compare("lt", self._vars[lanes], Const(counts[lanes])), body),) if counts[lanes] < self._side else body
        )
        vector = For(self._vars[lanes], ZERO, Const(self._side), body, LoopKind.VECTORIZED)
        return For(self._vars[rows], ZERO, Const(counts[rows]), (vector,), LoopKind.UNROLLED)

    def build(self, stmt: Store | Reduce, value: Expr, loads: list[Load]) -> Stmt:
        """Turn `loads`, or if there are none, the `value` that `stmt` writes."""
        shape, indices = (Const(self._side),) * 2, self._vars[::-1] if loads else self._vars
        turned: list[Expr] = [*loads] or [value]
        staged = {each: Load(Buffer("square", each.dtype, shape), indices) for each in turned}
        fills = [self._nest(Store(cell.buffer, indices, each), bool(loads)) for each, cell in staged.items()]
        value = bottom_up(lambda expr: staged.get(expr, expr))(value)
        stmt = replace(stmt, value=value) if isinstance(stmt, Store) else replace(stmt, values=(value,))
        nest: Body = (*fills, self._nest(stmt, not loads))
        for cell in staged.values():
            nest = (Allocate(cell.buffer, nest),)
        return nest[0]
