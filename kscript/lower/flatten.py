"""Every buffer becomes a run of elements with one index."""

from dataclasses import replace
from functools import reduce

from kscript.ir.build import ONE, ZERO, is_const
from kscript.ir.nodes import Allocate, Binary, Body, Buffer, Const, Expr, Load, Stmt
from kscript.ir.traverse import rewrite_accesses, rewrite_statements


def times(left: Expr, right: Expr) -> Expr:
    if isinstance(left, Const) and isinstance(right, Const):
        return Const(left.value * right.value)
    return left if is_const(right, 1) else right if is_const(left, 1) else Binary("mul", left, right)


def strides_of(buffer: Buffer) -> tuple[Expr, ...]:
    if buffer.strides is not None:
        return buffer.strides
    strides: list[Expr] = [ONE]
    for extent in buffer.shape[:0:-1]:
        strides.insert(0, times(strides[0], extent))
    return tuple(strides[: len(buffer.shape)])


class Flattener:
    def __init__(self) -> None:
        self._flat: dict[Buffer, Buffer] = {}

    def buffer(self, buffer: Buffer) -> Buffer:
        if buffer not in self._flat:
            size = times(buffer.shape[0], strides_of(buffer)[0]) if buffer.shape else ONE
            self._flat[buffer] = Buffer(buffer.name, buffer.dtype, (size,), buffer.scope)
        return self._flat[buffer]

    def body(self, body: Body) -> Body:
        def redeclare(stmt: Stmt) -> Stmt:
            return replace(stmt, buffer=self.buffer(stmt.buffer)) if isinstance(stmt, Allocate) else stmt

        return rewrite_statements(rewrite_accesses(body, self._cell), redeclare)

    def _cell(self, cell: Load) -> Load:
        terms = list(map(times, cell.indices, strides_of(cell.buffer)))
        offset = reduce(lambda total, term: Binary("add", total, term), terms) if terms else ZERO
        return Load(self.buffer(cell.buffer), (offset,), cell.span)
