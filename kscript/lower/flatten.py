"""Every buffer becomes a run of elements with one index."""

from dataclasses import replace
from functools import lru_cache, reduce

from kscript.analysis.regions import unclamped
from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Atom, Poly
from kscript.ir.build import ONE, ZERO, is_const
from kscript.ir.nodes import Allocate, Binary, Body, Buffer, Const, Expr, Load, Prefetch, Stmt, Store, Var
from kscript.ir.traverse import bottom_up, map_expressions, subexpressions
from kscript.lower.scopes import Scope, descend


def _times(left: Expr, right: Expr) -> Expr:
    if isinstance(left, Const) and isinstance(right, Const) and abs(left.value * right.value) < 1 << 62:
        return Const(left.value * right.value)
    return left if is_const(right, 1) else right if is_const(left, 1) else Binary("mul", left, right)


@lru_cache(1024)
def strides_of(buffer: Buffer) -> tuple[Expr, ...]:
    if buffer.strides is not None:
        return buffer.strides
    alignments = {axis: (factor, offset) for axis, factor, offset in buffer.alignments}
    strides: list[Expr] = []
    for axis in reversed(range(len(buffer.shape))):
        stride = _times(strides[0], buffer.shape[axis + 1]) if strides else ONE
        if axis in alignments:
            factor, offset = alignments[axis]
            stride = to_expr(to_poly(stride) + (-to_poly(stride) + offset) % factor)
        strides.insert(0, stride)
    return tuple(strides)


def size_of(buffer: Buffer) -> Expr:
    """The elements that a temporary takes up, as a product whose factors an emitter can check for overflow."""
    return _times(buffer.shape[0], strides_of(buffer)[0]) if buffer.shape else ONE


@lru_cache(4096)
def _plain_offset(cell: Load) -> Poly:
    terms = zip(cell.indices, strides_of(cell.buffer), strict=True)
    return sum((to_poly(index) * to_poly(stride) for index, stride in terms), Poly.of(0))


def offset_of(cell: Load, scope: Scope) -> Poly:
    """The cell's place in memory. The digits of a fused loop join up again where they index a dense buffer."""
    offset = _plain_offset(cell)
    while True:
        for remainder in (each for each in offset.factors() if isinstance(each, Atom) and each.kind == "mod"):
            value, divisor = remainder.args
            scale, rest = offset.split(remainder)
            joined = rest + scale * (value - value // divisor * divisor)
            if _atoms(joined) < _atoms(offset) and not value.has_data and scope.proves(divisor - 1):
                offset = joined
                break
        else:
            return offset


def _atoms(poly: Poly) -> int:
    return sum(factor.height for factor in poly.factors() if isinstance(factor, Atom))


def step_of(cell: Load, var: Var, scope: Scope) -> int | None:
    """How many elements an access moves on when `var` does, if that is a constant. A clamp counts as open."""
    if not is_pure(*cell.indices):
        return None
    form = unclamped(offset_of(cell, scope), var).linear_in(var)
    return form and form[0].constant


class Flattener:
    """Gives the same flat buffer for a buffer wherever it is met."""

    def __init__(self) -> None:
        self._flat: dict[Buffer, Buffer] = {}

    def buffer(self, buffer: Buffer) -> Buffer:
        if buffer not in self._flat:
            self._flat[buffer] = replace(buffer, shape=(size_of(buffer),), strides=None, alignments=())
        return self._flat[buffer]

    def body(self, body: Body, scope: Scope) -> Body:
        change = bottom_up(lambda expr: self._cell(expr, scope) if isinstance(expr, Load) else expr)

        def flatten(stmt: Stmt) -> Stmt:
            stmt = map_expressions(stmt, change)
            if isinstance(stmt, (Store, Prefetch)):
                cell = self._cell(Load(stmt.buffer, stmt.indices), scope)
                return replace(stmt, buffer=cell.buffer, indices=cell.indices)
            if isinstance(stmt, Allocate):
                return Allocate(self.buffer(stmt.buffer), self.body(stmt.body, scope))
            return descend(stmt, scope, self.body)

        return tuple(map(flatten, body))

    def _cell(self, cell: Load, scope: Scope) -> Load:
        has_digits = any(isinstance(node, Binary) and node.op == "mod" for node in subexpressions(*cell.indices))
        if has_digits and is_pure(*cell.indices) and (joined := offset_of(cell, scope)) is not _plain_offset(cell):
            return Load(self.buffer(cell.buffer), (to_expr(joined),), cell.span)
        indices = (index if (exact := scope.exact(index)) is None else to_expr(exact) for index in cell.indices)
        terms = list(map(_times, indices, strides_of(cell.buffer)))
        offset = reduce(lambda total, term: Binary("add", total, term), terms) if terms else ZERO
        return Load(self.buffer(cell.buffer), (offset,), cell.span)
