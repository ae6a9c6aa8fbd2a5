"""The typing of every operator: numpy's promotion and Python's weak numbers, turned into explicit casts.

Operators on weak constants are computed here, exactly. An operation that has no meaning raises `KernelError`.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, TypeAlias

import numpy as np

from kscript.errors import KernelError
from kscript.ir import build
from kscript.ir.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT8, INT64, UINT64, DType
from kscript.ir.nodes import Binary, BinaryOp, Call, Cast, Compare, CompareOp, Const, Expr, Select, Unary
from kscript.ir.scalars import convert_number
from kscript.ir.sizes import SizeExpr, SizeFormula

Number: TypeAlias = bool | int | float
Operator: TypeAlias = BinaryOp | Literal["pow"]

SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}

_BY_SYMBOL: dict[str, Operator] = {"+": "add", "-": "sub", "*": "mul", "//": "floordiv", "%": "mod"}
_MAX_CONSTANT_BITS = 1023  # every constant still converts to a float
_BITWISE = ("and", "or", "xor")
_ON_BOOLS: dict[str, BinaryOp] = {"add": "or", "mul": "and", "min": "and", "max": "or"}
_MIRRORED: dict[CompareOp, CompareOp] = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_ON_INTEGERS: dict[str, Callable[[Any, Any], Number]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max, "pow": operator.pow},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    "floordiv": lambda left, right: left // right if right else 0,
    "mod": lambda left, right: left % right if right else 0,
    "shl": lambda left, right: left << min(right, _MAX_CONSTANT_BITS) if right >= 0 else 0,
    "shr": lambda left, right: left >> right if right >= 0 else -(left < 0),
}
_ON_FLOATS: dict[str, np.ufunc] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "floordiv": np.floor_divide},
    **{"mod": np.mod, "min": np.minimum, "max": np.maximum, "pow": np.float_power},
}


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A `weak` value is a Python number. A weak constant may exceed 64 bits until `coerce` gives it a type."""

    expr: Expr
    weak: bool = False

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def constant(self) -> Number | None:
        """The Python number that this is, if it is a weak constant."""
        return self.expr.value if self.weak and isinstance(self.expr, Const) else None


def literal(number: Number) -> Value:
    if isinstance(number, float):
        return Value(Const(float(number), FLOAT64), weak=True)
    if isinstance(number, bool):
        return Value(Const(number, BOOL), weak=True)
    if number.bit_length() > _MAX_CONSTANT_BITS:
        raise KernelError("this integer does not fit in 64 bits")
    return Value(Const(int(number)), weak=True)


def constant(number: Number | np.generic) -> Value:
    """A Python number is weak, and a numpy scalar has its type."""
    if not isinstance(number, np.generic):
        return literal(number)
    if (dtype := DTYPES.get(number.dtype.name)) is None:
        raise KernelError(f"a kernel has no type {number.dtype}; the element types are {', '.join(DTYPES)}")
    return Value(Const(convert_number(number.item(), dtype), dtype))


def size_value(size: SizeExpr | int, variable: Callable[[str], Expr]) -> Value:
    """A symbolic size, with `variable` giving what each name in it stands for."""
    if isinstance(size, SizeFormula):
        return binary(_BY_SYMBOL[size.op], size_value(size.left, variable), size_value(size.right, variable))
    return literal(size) if isinstance(size, int) else Value(variable(str(size)), weak=True)


def promote(first: DType, second: DType) -> DType:
    """The type in which numpy combines two others."""
    if first is second or second is BOOL:
        return first
    if first is BOOL:
        return second
    if first.kind == second.kind:
        return FLOAT32 if first.bits == second.bits else max(first, second, key=lambda dtype: dtype.bits)
    if first.is_float or second.is_float:
        roomy, other = (first, second) if first.is_float else (second, first)
    else:
        roomy, other = (first, second) if first.kind == "int" else (second, first)
    return roomy if roomy.bits > other.bits else DTYPES.get(f"{roomy.kind}{2 * other.bits}", FLOAT64)


def common_type(*values: Value) -> DType:
    """Weak values only raise the kind: from bool to integer to float."""
    strong = reduce(promote, [value.dtype for value in values if not value.weak], BOOL)
    weak = reduce(promote, [value.dtype for value in values if value.weak], BOOL)
    return weak if strong is BOOL or (weak.is_float and not strong.is_float) else strong


def _fits(value: Value, dtype: DType) -> bool:
    number = value.constant
    return not (dtype.is_integer and isinstance(number, int)) or dtype.lowest <= number <= dtype.highest


def join(values: Sequence[Value]) -> tuple[DType, bool]:
    """The type that holds whichever of `values` is picked, and whether it is weak."""
    dtype = common_type(*values)
    weak = [value for value in values if value.weak]
    if dtype.is_integer and dtype.bits < 64:
        computed = any(value.constant is None and value.dtype is INT64 for value in weak)
        if (computed and dtype.bits < 32) or not all(_fits(value, dtype) for value in weak):
            return INT64, True
    return dtype, len(weak) == len(values)


def coerce(value: Value, dtype: DType) -> Expr:
    """The value as a store or a cast converts it."""
    if not isinstance(value.expr, Const):
        return build.cast(value.expr, dtype)
    if not _fits(value, dtype):
        raise KernelError(
            f"{value.constant} does not fit in {dtype}, which holds {dtype.lowest} to {dtype.highest}",
            hint="Cast the other operand to a wider type, such as ks.int64(x)." if dtype.bits < 64 else "",
        )
    return value.expr if value.dtype is dtype else Const(convert_number(value.expr.value, dtype), dtype)


def concrete(value: Value) -> Expr:
    """The value in its own type."""
    return coerce(value, value.dtype)


def cast(value: Value, dtype: DType, weak: bool = False) -> Value:
    return Value(coerce(value, dtype), weak)


def truth(value: Value) -> Value:
    """Python's `bool(value)`. It is a constant only if `value` is a weak one."""
    if value.constant is not None:
        return literal(bool(value.constant))
    if value.dtype is BOOL:
        return value
    return Value(Compare("ne", value.expr, build.number(0, value.dtype)))


def logical_not(value: Value) -> Value:
    if value.constant is not None:
        return literal(not value.constant)
    return Value(Unary("not", truth(value).expr), weak=True)


def negative(value: Value) -> Value:
    if value.constant is not None:
        return literal(-value.constant)
    if value.dtype is BOOL and not value.weak:
        raise KernelError("numpy has no `-` on a bool", hint="Write `not x`, or cast it first: ks.int32(x).")
    return Value(Unary("neg", coerce(value, INT64) if value.dtype is BOOL else value.expr), value.weak)


def invert(value: Value) -> Value:
    if value.dtype.is_float:
        raise KernelError(f"`~` takes an integer or a bool, not a {value.dtype}")
    if value.constant is not None:
        return literal(~int(value.constant))
    if value.dtype is BOOL and not value.weak:
        return Value(Unary("not", value.expr))
    return Value(Unary("invert", coerce(value, INT64) if value.weak else value.expr), value.weak)


def _operand_type(op: Operator, left: Value, right: Value) -> DType:
    dtype = common_type(left, right)
    if dtype.is_float:
        if op not in _ON_FLOATS:
            hint = "Cast the operands to one integer type, such as ks.int64(x)."
            raise KernelError(
                f"`{SYMBOLS[op]}` takes integers, but here it gets {left.dtype} and {right.dtype}", hint=hint
            )
        return dtype
    if op == "div" or (op == "pow" and left.weak and (right.constant or 0) < 0):
        return FLOAT64
    if dtype is not BOOL or op in (*_BITWISE, "min", "max"):
        return dtype
    if left.weak and right.weak:
        return INT64
    if op == "sub":
        raise KernelError("numpy has no `-` on two bools", hint="Write `a != b`, or cast them first: ks.int32(a).")
    return BOOL if op in _ON_BOOLS else INT8


def _fold(op: Operator, left: Number, right: Number, dtype: DType) -> Value:
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return literal(float(_ON_FLOATS[op](float(left), float(right))))
    if op == "pow" and abs(left) > 1 and right > _MAX_CONSTANT_BITS:
        raise KernelError("this integer does not fit in 64 bits")
    result = _ON_INTEGERS[op](left, right)
    return literal(bool(result) if dtype is BOOL else int(result))


def _power(base: Expr, exponent: Value) -> Expr:
    square = Binary("mul", base, base)
    match exponent.constant:
        case 1:
            return base
        case 2:
            return square
        case 3:
            return Binary("mul", square, base)
        case 4:
            return Binary("mul", square, square)
        case -1 if base.dtype.is_float:
            return Binary("div", build.number(1, base.dtype), base)
    return Call("pow", (base, coerce(exponent, base.dtype)), base.dtype)


def _extreme_with_weak(op: BinaryOp, left: Value, right: Value, dtype: DType) -> Value:
    """A Python integer may not fit `dtype` even though the value that is picked does."""
    if dtype is not UINT64:
        return cast(Value(Binary(op, coerce(left, INT64), coerce(right, INT64))), dtype)
    return select(compare("lt" if op == "min" else "gt", right, left), cast(right, dtype), cast(left, dtype))


def binary(op: Operator, left: Value, right: Value) -> Value:
    weak = left.weak and right.weak
    if left.dtype is right.dtype is INT64 and op in ("add", "sub", "mul"):  # most operators are index arithmetic
        dtype = INT64
    else:
        dtype = _operand_type(op, left, right)
    if weak and left.constant is not None and right.constant is not None:
        return _fold(op, left.constant, right.constant, dtype)
    if op == "pow":
        return Value(_power(coerce(left, dtype), right), weak)
    if op in ("min", "max") and dtype.is_integer and dtype is not INT64:
        if any(side.weak and side.constant is None for side in (left, right)):
            return _extreme_with_weak(op, left, right, dtype)
    return Value(
        Binary(_ON_BOOLS.get(op, op) if dtype is BOOL else op, coerce(left, dtype), coerce(right, dtype)), weak
    )


def _compare_signed_with_uint64(op: CompareOp, signed: Expr, unsigned: Expr) -> Expr:
    zero, by_bits = build.number(0, signed.dtype), Compare(op, build.cast(signed, UINT64), unsigned)
    if op in ("lt", "le", "ne"):
        return Select(Compare("lt", signed, zero), build.TRUE, by_bits)
    return Select(Compare("ge", signed, zero), by_bits, build.FALSE)


def compare(op: CompareOp, left: Value, right: Value) -> Value:
    """Integers compare by their values, whatever their types."""
    weak = left.weak and right.weak
    holds: Callable[[Number, Number], bool] = getattr(operator, op)
    if left.constant is not None and right.constant is not None:
        return literal(holds(left.constant, right.constant))
    dtype = common_type(left, right)
    if not _fits(left, dtype) or not _fits(right, dtype):
        return Value(Const(holds(left.constant or 0, right.constant or 0), BOOL), weak)
    if left.dtype.is_integer and right.dtype.is_integer and left.constant is None and right.constant is None:
        if left.dtype.kind == "int" and right.dtype is UINT64:
            return Value(_compare_signed_with_uint64(op, left.expr, right.expr))
        if right.dtype.kind == "int" and left.dtype is UINT64:
            return Value(_compare_signed_with_uint64(_MIRRORED[op], right.expr, left.expr))
        dtype = promote(left.dtype, right.dtype)
    return Value(Compare(op, coerce(left, dtype), coerce(right, dtype)), weak)


def select(condition: Value, then: Value, otherwise: Value) -> Value:
    dtype, weak = join((then, otherwise))
    return Value(Select(truth(condition).expr, coerce(then, dtype), coerce(otherwise, dtype)), weak)


def math(name: str, *args: Value) -> Value:
    """A function from `intrinsics`. Except in `abs` and `pow`, integers become float64."""
    dtype, weak = common_type(*args), all(arg.weak for arg in args)
    if dtype is BOOL and name == "abs":
        return cast(args[0], INT64, weak) if weak else args[0]
    if dtype is BOOL and name == "pow":
        dtype = INT64 if weak else INT8
    if not dtype.is_float and name not in ("abs", "pow"):
        dtype = FLOAT64
    operands = tuple(coerce(arg, dtype) for arg in args)
    return Value(Call(name, operands, BOOL if name in ("isnan", "isinf") else dtype), weak)


def whole(rounding: Literal["floor", "ceil", "trunc", "rint"], value: Value) -> Value:
    """Python's `int`, `round`, `math.floor` and `math.ceil`, which give a weak integer."""
    if isinstance(value.constant, int):
        return literal(int(value.constant))
    if value.dtype.is_float and rounding != "trunc":
        if isinstance(value.expr, Const):
            value = literal(float(getattr(np, rounding)(value.expr.value)))
        else:
            value = math(rounding, value)
    return cast(value, INT64, weak=True)


def widened_for_sum(total: Value, term: Value) -> Value:
    """The running total as `term` is added to it: integers that start from a Python int sum in 64 bits."""
    if total.weak and total.dtype is INT64 and not term.weak and term.dtype.is_integer and term.dtype.bits < 64:
        return cast(total, INT64)
    return total


def may_wrap_a_product(term: Expr) -> bool:
    """Whether `term` holds a product of 8- or 16-bit integers that a wider total would have had room for."""
    match term:
        case Binary("mul", left, right) if term.dtype.is_integer and term.dtype.bits <= 16:
            return not any(isinstance(side, Cast) and side.value.dtype is BOOL for side in (left, right))
        case Binary("add" | "sub", left, right):
            return may_wrap_a_product(left) or may_wrap_a_product(right)
    return False


def index(value: Value, what: str) -> Expr:
    """An integer as an int64, for an index, a size or a loop's bound."""
    if not value.dtype.is_integer:
        hint = "Use `//` to divide integers, or convert with int(...)."
        raise KernelError(f"{what} must be an integer, but this is a {value.dtype}", hint=hint)
    if value.dtype is UINT64:  # too large must not wrap into a negative index
        if isinstance(value.expr, Const):
            return Const(min(value.expr.value, INT64.highest))
        value = binary("min", value, literal(INT64.highest))
    return coerce(value, INT64)
