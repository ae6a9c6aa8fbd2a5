"""Short constructors for expressions whose operands already agree in type."""

from collections.abc import Iterable
from functools import reduce

from kscript.ir.dtypes import BOOL, DType
from kscript.ir.nodes import Cast, Compare, CompareOp, Const, Expr, Select, Unary

ZERO, ONE = Const(0), Const(1)
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)

_OPPOSITE: dict[CompareOp, CompareOp] = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def number(value: int | float, dtype: DType) -> Const:
    """A constant from a value that `dtype` holds exactly."""
    return Const(float(value) if dtype.is_float else bool(value) if dtype is BOOL else int(value), dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else Cast(dtype, value)


def is_const(expr: Expr, value: int | float) -> bool:
    return isinstance(expr, Const) and expr.value == value


def all_of(conditions: Iterable[Expr]) -> Expr:
    terms = [term for term in conditions if not is_const(term, True)]
    return reduce(lambda rest, term: Select(term, rest, FALSE), reversed(terms)) if terms else TRUE


def any_of(conditions: Iterable[Expr]) -> Expr:
    terms = [term for term in conditions if not is_const(term, False)]
    return reduce(lambda rest, term: Select(term, TRUE, rest), reversed(terms)) if terms else FALSE


def negate(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return Const(not value, BOOL)
        case Unary("not", value):
            return value
        case Compare(op, left, right) if not left.dtype.is_float:
            return Compare(_OPPOSITE[op], left, right)
    return Unary("not", condition)


def conjuncts(condition: Expr) -> list[Expr]:
    """Terms that all hold exactly when `condition` does, in the order in which they are evaluated."""
    match condition:
        case Select(first, second, Const(False)) if condition.dtype is BOOL:
            return conjuncts(first) + conjuncts(second)
        case Unary("not", Select(first, Const(True), second)):
            return conjuncts(negate(first)) + conjuncts(negate(second))
    return [] if is_const(condition, True) else [condition]
