"""Vector code does integer arithmetic in the narrowest type that gives the same result, so that more lanes fit.

Python's integers have 64 bits, but a sum of nine pixels needs only 16.
"""

from dataclasses import replace

from kscript.arith.convert import is_pure
from kscript.ir.build import cast
from kscript.ir.dtypes import BOOL, DTYPES, INT32, DType
from kscript.ir.nodes import (
    Allocate,
    Binary,
    Body,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    For,
    Load,
    LoopKind,
    Prefetch,
    Reduce,
    Select,
    Stmt,
    Store,
    Unary,
)
from kscript.ir.traverse import all_expressions, map_expressions, map_operands, operands, rewrite_statements
from kscript.lower.queries import uses
from kscript.lower.ranges import Range, Ranges, cell_ranges, fits, hull

_TYPES = [DTYPES[name] for name in ("uint8", "int8", "uint16", "int16", "int32", "uint32")]  # the cheapest first
_MODULAR = ("add", "sub", "mul", "and", "or", "xor")  # whose low bits depend on low bits alone


def narrow_integers(body: Body) -> Body:
    def narrow(loop: Stmt) -> Stmt:
        if isinstance(loop, For) and loop.kind is LoopKind.VECTORIZED and any(map(_widens, all_expressions(loop.body))):
            return replace(loop, body=_Narrowing(loop.body).body)
        return loop

    return rewrite_statements(body, narrow)


def _widens(expr: Expr) -> bool:
    """Whether it is a value that may need fewer bits than it has."""
    if isinstance(expr, Cast):
        return expr.dtype.is_integer and (expr.value.dtype.is_float or expr.value.dtype.bits < expr.dtype.bits)
    return isinstance(expr, Select) and expr.dtype.is_integer and not is_pure(expr)


def _type_for(found: Range, dtype: DType) -> DType:
    return next((each for each in _TYPES if each.bits < dtype.bits and fits(found, each)), dtype)


class _Narrowing:
    def __init__(self, body: Body) -> None:
        cells = cell_ranges(body)
        self._range = Ranges(cells)
        hints = {use.cell.buffer for use in uses(body) if isinstance(use.stmt, Prefetch)}
        types = {buffer: _type_for(found, buffer.dtype) for buffer, found in cells.items() if buffer not in hints}
        self._buffers = {old: replace(old, dtype=dtype) for old, dtype in types.items() if dtype is not old.dtype}
        self._done: dict[tuple[Expr, DType], Expr] = {}
        self.body = rewrite_statements(body, self._statement)

    def _statement(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Allocate(buffer, body) if buffer in self._buffers:
                return Allocate(self._buffers[buffer], body)
            case Store(buffer, indices, value) if buffer in self._buffers:
                cell = self._cell(Load(buffer, indices))
                return replace(stmt, buffer=cell.buffer, indices=cell.indices, value=self._low(value, cell.dtype))
            case Reduce(_, (old,), (value,)) if old.buffer in self._buffers:
                cell = self._cell(old)
                return replace(stmt, cells=(cell,), values=(self._low(value, cell.dtype),))
        return map_expressions(stmt, self._same)

    def _cell(self, cell: Load) -> Load:
        indices = tuple(map(self._same, cell.indices))
        is_unchanged = cell.buffer not in self._buffers and indices == cell.indices
        return cell if is_unchanged else Load(self._buffers.get(cell.buffer, cell.buffer), indices, cell.span)

    def _same(self, expr: Expr) -> Expr:
        """The same value in the same type."""
        if isinstance(expr, Load):
            return cast(self._cell(expr), expr.dtype)
        if not operands(expr) or is_pure(expr):
            return expr
        if expr.dtype.is_integer and not isinstance(expr, Checked):
            return cast(self._exact(expr), expr.dtype)
        if (expr, expr.dtype) not in self._done:
            self._done[expr, expr.dtype] = self._over_integers(expr)
        return self._done[expr, expr.dtype]

    def _over_integers(self, expr: Expr) -> Expr:
        if isinstance(expr, Cast) and expr.value.dtype.is_integer and not is_pure(expr.value):
            value = self._exact(expr.value)
            return Cast(expr.dtype, cast(value, INT32) if value.dtype.bits < 32 and expr.dtype is not BOOL else value)
        if isinstance(expr, Compare) and expr.left.dtype.is_integer:
            dtype = _type_for(hull(self._range(expr.left), self._range(expr.right)), expr.left.dtype)
            return map_operands(expr, lambda side: self._low(side, dtype))
        return map_operands(expr, self._same)

    def _exact(self, expr: Expr) -> Expr:
        """The same value in the narrowest type that holds it."""
        return self._low(expr, _type_for(self._range(expr), expr.dtype))

    def _low(self, expr: Expr, dtype: DType) -> Expr:
        """The low bits of an integer, which has at least as many as `dtype`."""
        if (expr, dtype) not in self._done:
            self._done[expr, dtype] = cast(self._low_bits(expr, dtype), dtype)
        return self._done[expr, dtype]

    def _low_bits(self, expr: Expr, dtype: DType) -> Expr:
        match expr:
            case Const(value):
                return Const((int(value) - int(dtype.lowest)) % (1 << dtype.bits) + int(dtype.lowest), dtype)
            case Load():
                return self._cell(expr)
            case _ if is_pure(expr):
                return expr
            case Cast(_, value) if value.dtype.is_integer:
                return self._low(value, dtype) if value.dtype.bits >= dtype.bits else self._exact(value)
            case Cast(_, value) if value.dtype is BOOL:
                return Cast(dtype, self._same(value))
            case Select(condition, then, otherwise, rare):
                return Select(self._same(condition), self._low(then, dtype), self._low(otherwise, dtype), rare)
            case Binary(op) | Unary(op) if op in (*_MODULAR, "neg", "invert"):
                return self._computed_in(expr, _type_for(self._range(expr), dtype))
            case Binary("shl", _, Const(count)) if 0 <= count < dtype.bits:
                return self._computed_in(expr, dtype)
            case Binary("min" | "max") if expr.dtype.bits > 32 and fits(self._range(expr), INT32):
                if (clamped := self._saturated(expr)) and any(not fits(self._range(e), INT32) for e in operands(expr)):
                    return clamped
        if isinstance(expr, Binary) or (isinstance(expr, Call) and expr.name == "abs"):
            return self._computed_in(expr, _type_for(hull(*map(self._range, (expr, *operands(expr)))), expr.dtype))
        return map_operands(expr, self._same)

    def _computed_in(self, expr: Expr, dtype: DType) -> Expr:
        new = map_operands(expr, lambda operand: self._low(operand, dtype))
        return replace(new, dtype=dtype) if isinstance(new, Call) else new

    def _saturated(self, expr: Expr) -> Expr | None:
        """The nearest int32, where that is cheap: a clamp of a converted float never needs more."""
        match expr:
            case Cast(dtype, value) if value.dtype.is_float and dtype.kind == "int":
                return Cast(INT32, self._same(value))
            case Binary("min" | "max" as op, left, right):
                first, second = self._saturated(left), self._saturated(right)
                return first and second and Binary(op, first, second)
        return self._low(expr, INT32) if fits(self._range(expr), INT32) else None
