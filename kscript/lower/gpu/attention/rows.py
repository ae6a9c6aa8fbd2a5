"""A thread's share of the rows: its stores, and the plain loops for results that the tiles cannot be trusted with.

Tiles turn an infinity into NaN, and let one at a masked key through. Either shows as a result that is not finite.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from kscript.arith.convert import to_expr
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO, cast, number
from kscript.ir.dtypes import FLOAT32
from kscript.ir.nodes import (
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
    Stmt,
    Store,
    Var,
)
from kscript.ir.traverse import substitute, variables
from kscript.lower.gpu.attention.formulas import COLUMN, DEPTH, DOT, KEY, MIX, TOP, TOTAL, Attention, Reduction
from kscript.lower.gpu.fragments import unrolled
from kscript.lower.gpu.leaves import allocating

# A thread has two adjacent CELLs of each PIECE of 8 columns, in each HALF of its warp's 16 rows.
HALF, PIECE, CELL = Var("half"), Var("piece"), Var("cell")


def registers(name: str, count: int, index: Poly | Var | int = 0) -> Load:
    """A cell of a new private buffer."""
    return Load(
        Buffer(name, FLOAT32, (Const(count),), "local"),
        (to_expr(index if isinstance(index, Poly) else Poly.of(index)),),
    )


def assign(cell: Load, value: Expr | float) -> Store:
    return Store(cell.buffer, cell.indices, number(value, FLOAT32) if isinstance(value, (int, float)) else value)


def each_cell(columns: int, *body: Stmt) -> For:
    return unrolled(PIECE, columns // 8, unrolled(CELL, 2, *body))


def below(value: Poly, limit: Poly) -> Expr:
    return Compare("lt", to_expr(value), to_expr(limit))


@dataclass(frozen=True, slots=True)
class Rows:
    """`row` and `column` are in terms of HALF, PIECE and CELL. The block has `columns` of the results."""

    attention: Attention
    row: Poly
    column: Poly
    columns: int
    count: Poly
    width: Poly

    def _at(self, *body: Stmt, results: Mapping[Var, Expr]) -> Body:
        places = {self.attention.loops[-1].var: to_expr(self.row), COLUMN: to_expr(self.column)}
        return (If(below(self.row, self.count), substitute(body, {**places, **results})),)

    def _stores(self) -> list[Stmt]:
        stores: list[Stmt] = []
        for store in self.attention.stores:
            if COLUMN in variables(*store.indices):
                pair = For(CELL, ZERO, Const(2), (If(below(self.column, self.width), (store,)),), LoopKind.VECTORIZED)
                stores.append(unrolled(PIECE, self.columns // 8, pair))
            else:
                first = self.column.substitute(dict.fromkeys((PIECE, CELL), Poly.of(0)))
                stores.append(If(below(first, Poly.of(1)), (store,)))
        return stores

    def stored(self, top: Expr, total: Expr, mix: Expr) -> Body:
        return self._at(*self._stores(), results={TOP: top, TOTAL: total, MIX: mix})

    def recomputed(self) -> Stmt:
        attention = self.attention
        dot, top, total = (registers(name, 1) for name in ("plain_dot", "plain_top", "plain_total"))
        mix = registers("plain_mix", self.columns // 4, Poly.of(PIECE) * 2 + Poly.of(CELL))

        def update(cell: Load, reduction: Reduction) -> Reduce:
            return Reduce(reduction.reducer, (cell,), (cast(reduction.value, FLOAT32),))

        def over_keys(stmt: Stmt) -> Body:
            key, depth = Var("key"), Var("depth")
            products = For(depth, ZERO, to_expr(attention.dot.extent), (update(dot, attention.dot),))
            body = substitute((assign(dot, 0.0), products, stmt), {KEY: key, DEPTH: depth})
            return (For(key, ZERO, to_expr(attention.top.extent), body),)

        body = (
            assign(top, attention.top.start),
            assign(total, 0.0),
            each_cell(self.columns, assign(mix, 0.0)),
            *over_keys(update(top, attention.top)),
            *over_keys(update(total, attention.total)),
            *over_keys(each_cell(self.columns, If(below(self.column, self.width), (update(mix, attention.mix),)))),
            *self._stores(),
        )
        plain = self._at(*body, results={DOT: dot, TOP: top, TOTAL: total, MIX: mix})
        return For(HALF, ZERO, Const(2), allocating([each.buffer for each in (dot, top, total, mix)], *plain))
