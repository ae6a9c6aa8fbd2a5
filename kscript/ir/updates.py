"""Recognises a statement that combines a cell with a value, such as `s += x` or `if x > m: m = x`."""

from kscript.ir.build import cast
from kscript.ir.equality import equal
from kscript.ir.nodes import Binary, BinaryOp, Cast, Compare, Expr, If, Load, Reduce, Select, Stmt, Store, Unary
from kscript.ir.reducers import REDUCERS

_MAX_CHAIN = 64


def _negated(value: Expr) -> Expr:
    """A negated product stays a product, so that it can still fuse with the addition."""
    if isinstance(value, Binary) and value.op == "mul":
        return Binary("mul", Unary("neg", value.left), value.right)
    return Unary("neg", value)


def _is_cell(expr: Expr, cell: Load) -> bool:
    loaded = expr.value if isinstance(expr, Cast) else expr
    return isinstance(loaded, Load) and loaded.buffer is cell.buffer and equal(loaded, cell)


def _operand(value: Expr, op: BinaryOp, cell: Load, depth: int = 0) -> Expr | None:
    """What `value` combines `cell` with: `a + b` for `(cell + a) + b`."""
    subtracts = isinstance(value, Binary) and (op, value.op) == ("add", "sub")
    if not isinstance(value, Binary) or not (value.op == op or subtracts) or depth > _MAX_CHAIN:
        return None
    if _is_cell(value.left, cell):
        return _negated(value.right) if subtracts else value.right
    if not subtracts and _is_cell(value.right, cell):
        return value.left
    earlier = _operand(value.left, op, cell, depth + 1)
    return None if earlier is None else Binary(value.op, earlier, value.right)


def _extreme(condition: Expr, value: Expr, cell: Load) -> Reduce | None:
    if not isinstance(condition, Compare) or condition.op not in ("lt", "gt"):
        return None
    greater, lesser = (condition.left, condition.right)[:: 1 if condition.op == "gt" else -1]
    for reducer, candidate, current in (("greatest", greater, lesser), ("least", lesser, greater)):
        if equal(current, cell) and equal(candidate, value):
            return Reduce(reducer, (cell,), (value,))
    return None


def as_update(stmt: Stmt) -> Reduce | None:
    """The same statement as a `Reduce`. Whether it may be reordered depends on what else touches the cell."""
    match stmt:
        case If(condition, (Store() as store,), ()):
            return _extreme(condition, store.value, Load(store.buffer, store.indices, store.span))
        case Store(buffer, indices, value, span):
            cell = Load(buffer, indices, span)
        case _:
            return None
    if isinstance(value, Select) and equal(value.otherwise, cell):
        return _extreme(value.condition, value.then, cell)
    wide = value.value if isinstance(value, Cast) else value
    op = "add" if isinstance(wide, Binary) and wide.op == "sub" else wide.op if isinstance(wide, Binary) else None
    if op is None or op not in REDUCERS or (operand := _operand(wide, op, cell)) is None:
        return None
    if wide.dtype is cell.dtype or (wide.dtype.is_float and cell.dtype.is_float and wide.dtype.bits > cell.dtype.bits):
        return Reduce(op, (cell,), (operand,))
    wraps_alike = wide.dtype.is_integer and cell.dtype.is_integer and wide.dtype.bits >= cell.dtype.bits
    return Reduce(op, (cell,), (cast(operand, cell.dtype),)) if wraps_alike and op not in ("min", "max") else None
