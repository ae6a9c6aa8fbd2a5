"""The expressions that the host evaluates, to JSON and back. A variable is the number of its slot."""

import functools
from collections.abc import Callable
from typing import Any

from kscript.ir.dtypes import DTYPES
from kscript.ir.nodes import Binary, Call, Cast, Compare, Const, Expr, Select, Unary, Var
from kscript.ir.traverse import operands


@functools.cache
def variable(slot: int) -> Var:
    return Var(f"slot{slot}")


def encode(expr: Expr, slot_of: Callable[[Var], int]) -> Any:
    if isinstance(expr, Var):
        return slot_of(expr)
    if isinstance(expr, Const):
        return ["Const", repr(expr.value) if expr.dtype.is_float else expr.value]  # JSON has no infinity
    label = expr.op if isinstance(expr, (Binary, Compare, Unary)) else expr.dtype.name
    return [type(expr).__name__, label, *(encode(operand, slot_of) for operand in operands(expr))]


def decode(data: Any) -> Expr:
    """Only as far as `evaluate` looks: constants and variables lose their types."""
    if isinstance(data, int):
        return variable(data)
    kind, label, *rest = data
    args = list(map(decode, rest))
    match kind:
        case "Const":
            return Const(float(label) if isinstance(label, str) else label)
        case "Binary" | "Compare":
            return Binary(label, args[0], args[1])
        case "Unary":
            return Unary(label, args[0])
        case "Cast":
            return Cast(DTYPES[label], args[0])
        case "Select":
            return Select(args[0], args[1], args[2])
    return Call("abs", (args[0],), DTYPES[label])
