"""Every elementwise operation by name, for all the front ends."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import get_args

from kscript.ir import intrinsics, promotion
from kscript.ir.dtypes import BOOL, FLOAT64
from kscript.ir.nodes import BinaryOp, CompareOp
from kscript.ir.promotion import Value, binary, compare, literal


@dataclass(frozen=True, slots=True)
class Operation:
    arity: int
    apply: Callable[..., Value]


def _on_floats(name: str, *args: Value) -> Value:
    if not promotion.common_type(*args).is_float:
        args = tuple(promotion.cast(arg, FLOAT64, arg.weak) for arg in args)
    return promotion.math(name, *args)


def _logical(op: BinaryOp, left: Value, right: Value) -> Value:
    return promotion.cast(binary(op, promotion.truth(left), promotion.truth(right)), BOOL)


def _sign(value: Value) -> Value:
    zero = promotion.cast(literal(0), value.dtype, value.weak)
    nonpositive = promotion.select(compare("eq", value, zero), zero, value)
    if value.dtype.kind in ("int", "float"):
        nonpositive = promotion.select(compare("lt", value, zero), literal(-1), nonpositive)
    return promotion.select(compare("gt", value, zero), literal(1), nonpositive)


def _pick(condition: Value, then: Value, otherwise: Value) -> Value:
    if condition.constant is None:
        return promotion.select(condition, then, otherwise)
    return promotion.cast(then if condition.constant else otherwise, *promotion.join((then, otherwise)))


OPERATIONS = {
    **{op: Operation(2, partial(binary, op)) for op in get_args(BinaryOp)},
    **{op: Operation(2, partial(compare, op)) for op in get_args(CompareOp)},
    **{
        name: Operation(arity, partial(promotion.math, name))
        for name, arity in (intrinsics.MATH | intrinsics.PRIMITIVES).items()
    },
    **{f"logical_{op}": Operation(2, partial(_logical, op)) for op in ("and", "or", "xor")},
    "logical_not": Operation(1, lambda value: promotion.cast(promotion.logical_not(value), BOOL)),
    "power": Operation(2, partial(binary, "pow")),
    "float_power": Operation(2, partial(_on_floats, "pow")),
    "fabs": Operation(1, partial(_on_floats, "abs")),
    "neg": Operation(1, promotion.negative),
    "pos": Operation(1, lambda value: value),
    "invert": Operation(1, promotion.invert),
    "square": Operation(1, lambda value: binary("pow", value, literal(2))),
    "sign": Operation(1, _sign),
    "isfinite": Operation(1, lambda value: compare("lt", _on_floats("abs", value), literal(math.inf))),
    "clip": Operation(3, lambda value, low, high: binary("min", binary("max", value, low), high)),
    "if_then_else": Operation(3, _pick),
}

# The operation that each of numpy's elementwise functions stands for.
NUMPY_NAMES = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "square", "sign")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc", "rint")},
    **{name: name for name in ("isnan", "isinf", "isfinite", "copysign", "fabs", "float_power", "invert", "clip")},
    **{name: name for name in ("add", "logical_and", "logical_or", "logical_xor", "logical_not")},
    **{"arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "power": "pow", "absolute": "abs"},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv", "remainder": "mod"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "left_shift": "shl", "right_shift": "shr"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq", "not_equal": "ne"},
    **{"minimum": "min", "maximum": "max", "negative": "neg", "positive": "pos"},
}
