"""The statements that compute formulas: loops for their reductions, and then the formulas themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kscript.ir import promotion
from kscript.ir.build import ZERO, is_const
from kscript.ir.nodes import (
    Allocate,
    Binary,
    Block,
    Body,
    Buffer,
    Expr,
    For,
    If,
    Load,
    Reduce,
    Select,
    Stmt,
    Store,
    Var,
)
from kscript.ir.reducers import REDUCERS
from kscript.ir.traverse import map_operands, subexpressions
from kscript.te.formula import origins_of
from kscript.te.reductions import Reduction
from kscript.te.tensor import Stage


def nest(indices: Sequence[Var], shape: Sequence[Expr], body: Body) -> Body:
    for index, size in zip(reversed(indices), reversed(shape), strict=True):
        body = (For(index, ZERO, size, body),)
    return body


class Expansion:
    """Expressions in one scope. `body` must run before them, and runs each reduction once, into one of `cells`."""

    def __init__(self, origins: Mapping[Buffer, object], known: Mapping[Buffer | Var, Expr] | None = None) -> None:
        self.body: list[Stmt] = []
        self.cells: list[Buffer] = []
        self._origins = origins
        self._known = dict(known or {})
        self._done: dict[Expr, Expr] = {}

    def waiting(self, expr: Expr) -> Reduction | None:
        """The reduction whose result `expr` is, if it has not run yet."""
        origin = self._origins.get(expr.buffer) if isinstance(expr, Load) and expr.buffer not in self._known else None
        return origin if isinstance(origin, Reduction) else None

    def _new_cell(self, model: Buffer) -> Load:
        self.cells.append(replace(model))
        return Load(self.cells[-1], ())

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self._expand(expr)
        return self._done[expr]

    def _expand(self, expr: Expr) -> Expr:
        if reduction := self.waiting(expr):
            self.run(reduction, {})
        if isinstance(expr, Var):
            return self._known.get(expr, expr)
        if isinstance(expr, Load) and expr.buffer in self._known:
            return self._known[expr.buffer]
        if not isinstance(expr, Select):
            return map_operands(expr, self)
        condition = self(expr.condition)
        if not any(map(self.waiting, subexpressions(expr.then, expr.otherwise))):
            return map_operands(expr, self)
        chosen = self._new_cell(Buffer("chosen", expr.dtype, (), "local"))
        sides = [(self._within(), side) for side in (expr.then, expr.otherwise)]
        then, otherwise = (inner.ending(Store(chosen.buffer, (), inner(side))) for inner, side in sides)
        self.body.append(If(condition, then, otherwise))
        return chosen

    def run(self, reduction: Reduction, targets: Mapping[Buffer, Load]) -> None:
        """Add the reduction's loops. It accumulates in `targets` where they name a place for its cells."""
        cells = tuple(targets.get(cell) or self._new_cell(cell) for cell in reduction.cells)
        outer = Expansion(reduction.origins, self._known)
        starts = [
            Store(cell.buffer, cell.indices, outer(first)) for cell, first in zip(cells, reduction.initial, strict=True)
        ]
        self.body += outer.ending(*starts, *outer._loops(reduction, cells, 0))
        self._known.update(zip(reduction.cells, cells, strict=True))

    def _within(self, var: Var | None = None) -> "Expansion":
        """A scope inside this one. In a loop over `var`, every reduction must run anew."""
        if var is None:
            return Expansion(self._origins, self._known)
        indices: dict[Buffer | Var, Expr] = {
            name: value for name, value in self._known.items() if isinstance(name, Var)
        }
        return Expansion(self._origins, {**indices, var: replace(var)})

    def _loops(self, reduction: Reduction, cells: tuple[Load, ...], level: int) -> Body:
        if level < len(reduction.axes):
            axis = reduction.axes[level]
            start, stop, inner = self(axis.start), self(axis.stop), self._within(axis.var)
            var = inner(axis.var)
            assert isinstance(var, Var)
            return (For(var, start, stop, inner.ending(*inner._loops(reduction, cells, level + 1))),)
        condition, inner = self(reduction.condition), self._within()
        update = inner.ending(_update(reduction.reducer, cells, tuple(map(inner, reduction.values))))
        return update if is_const(condition, True) else (If(condition, update),)

    def ending(self, *last: Stmt) -> Body:
        """The whole scope, with `last` after its reductions."""
        body = (*self.body, *last)
        for cell in reversed(self.cells):
            body = (Allocate(cell, body),)
        return body


def _update(reducer: str, cells: tuple[Load, ...], values: tuple[Expr, ...]) -> Stmt:
    if op := REDUCERS[reducer].op:
        return Store(cells[0].buffer, cells[0].indices, Binary(op, cells[0], values[0]))
    return Reduce(reducer, cells, values)


def _tile(stage: Stage, values: Sequence[Expr]) -> Block:
    """One block, so that its cells keep the work that they share."""
    body: list[Stmt] = []
    for cell, value, guard in zip(stage.cells, values, stage.guards, strict=True):
        store = Store(cell.buffer, cell.indices, value)
        body.append(store if is_const(guard, True) else If(guard, (store,)))
    return Block(stage.buffers[0].name, (), tuple(body))


def stage_loops(stage: Stage) -> Body:
    values, outputs = [promotion.concrete(formula.value) for formula in stage.formulas], stage.cells
    if stage.guards:
        return nest(stage.indices, stage.extents, (_tile(stage, values),))
    scope = Expansion(origins_of(*stage.formulas))
    targets = {value.buffer: cell for value, cell in zip(values, outputs, strict=True) if isinstance(value, Load)}
    for value in values:
        if reduction := scope.waiting(value):
            scope.run(reduction, targets)
    stores = [
        Store(cell.buffer, cell.indices, scope(value))
        for value, cell in zip(values, outputs, strict=True)
        if scope(value) is not cell
    ]
    return nest(stage.indices, stage.extents, scope.ending(*stores))
