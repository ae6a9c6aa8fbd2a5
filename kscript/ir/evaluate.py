"""The value of an expression over sizes, in Python's unbounded numbers."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from kscript.ir.nodes import Binary, Call, Cast, Checked, Compare, Const, Expr, Select, Unary, Var
from kscript.ir.scalars import convert_number

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "neg", "invert")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "floordiv": lambda left, right: right and left // right,
    "mod": lambda left, right: right and left % right,
    "shl": lambda left, right: left << right if 0 <= right < 64 else 0,
    "shr": lambda left, right: left >> (right if right >= 0 else 64),
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "min": min,
    "max": max,
}


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """Raises `KeyError` where the value depends on memory, on a math function or on a variable not in `values`."""
    match expr:
        case Var():
            return values[expr]
        case Const(value):
            return value
        case Binary(op, left, right) | Compare(op, left, right):
            return _OPERATORS[op](evaluate(left, values), evaluate(right, values))
        case Unary(op, operand):
            return _OPERATORS[op](evaluate(operand, values))
        case Select(condition, then, otherwise):
            return evaluate(then if evaluate(condition, values) else otherwise, values)
        case Cast(dtype, operand):
            return convert_number(evaluate(operand, values), dtype)
        case Call("abs", (operand,)):
            return abs(evaluate(operand, values))
        case Checked(operand):
            return evaluate(operand, values)
    raise KeyError(expr)
