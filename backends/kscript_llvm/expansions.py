"""Operations that are written as other IR nodes: 16-bit floats, float floor division and the math library."""

from math import inf

from kscript.ir.build import cast, number
from kscript.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT16, UINT32, DType
from kscript.ir.intrinsics import MATH
from kscript.ir.nodes import Binary, BinaryOp, Call, Cast, Compare, CompareOp, Expr, Select, Unary
from kscript.ir.traverse import map_operands, operands

_HALVES = (FLOAT16, BFLOAT16)


def expand(expr: Cast | Unary | Binary | Compare | Call, converts_float16: bool) -> Expr | None:
    """The same value built from the operands of `expr`, or None if `Operators` translates it as it stands."""
    if isinstance(expr, Cast):
        return _half_cast(expr.value, expr.dtype, converts_float16)
    if isinstance(expr, Call) and expr.name in ("reinterpret", "lookup"):
        return None
    if (dtype := operands(expr)[0].dtype) in _HALVES:
        return _in_wider_floats(expr)
    if isinstance(expr, Binary) and expr.op in ("floordiv", "mod") and dtype.is_float:
        return (_floor_quotient if expr.op == "floordiv" else _floor_remainder)(expr.left, expr.right)
    if isinstance(expr, Call) and expr.name in MATH:
        from kscript.ir import mathlib

        return mathlib.expand(expr)
    return None


def _op(op: BinaryOp, left: Expr, right: Expr | float) -> Expr:
    return Binary(op, left, number(right, left.dtype) if isinstance(right, int | float) else right)


def _test(op: CompareOp, left: Expr, right: Expr | float) -> Expr:
    return Compare(op, left, number(right, left.dtype) if isinstance(right, int | float) else right)


def _call(name: str, *args: Expr) -> Expr:
    return Call(name, args, args[0].dtype)


def _bits_as(value: Expr, dtype: DType) -> Expr:
    return Call("reinterpret", (value,), dtype)


# Floor division, with the roundings and signed zeros of numpy's `divmod`.


def _rounds_up(remainder: Expr, divisor: Expr) -> Expr:
    """Whether C's division, which left `remainder`, gave one more than the floor."""
    return _op("and", _test("ne", remainder, 0), _op("xor", _test("lt", remainder, 0), _test("lt", divisor, 0)))


def _truncated_remainder(dividend: Expr, divisor: Expr) -> Expr:
    """C's `fmod`. While the quotient is a small integer, one fused step gives it exactly."""
    whole, part = _call("abs", dividend), _call("abs", divisor)
    ratio = _op("div", whole, part)
    rest = _call("fma", Unary("neg", _call("trunc", ratio)), part, whole)
    rest = Select(_test("lt", rest, 0), _op("add", rest, part), rest)  # The ratio was rounded up to an integer.
    is_usual = _op("and", _test("lt", ratio, 2.0 ** (23 if ratio.dtype is FLOAT32 else 52)), _test("lt", part, inf))
    return Select(
        Unary("not", is_usual), _call("fmod", dividend, divisor), _call("copysign", rest, dividend), rare=True
    )


def _floor_remainder(dividend: Expr, divisor: Expr) -> Expr:
    remainder = _truncated_remainder(dividend, divisor)
    floored = Select(_rounds_up(remainder, divisor), _op("add", remainder, divisor), remainder)
    return Select(_test("eq", remainder, 0), _call("copysign", remainder, divisor), floored)


def _floor_quotient(dividend: Expr, divisor: Expr) -> Expr:
    remainder, ratio = _truncated_remainder(dividend, divisor), _op("div", dividend, divisor)
    truncated = _op("div", _op("sub", dividend, remainder), divisor)
    nearly = Select(_rounds_up(remainder, divisor), _op("sub", truncated, 1), truncated)
    below = _call("floor", nearly)
    nearest = Select(_test("gt", _op("sub", nearly, below), 0.5), _op("add", below, 1), below)
    signed = Select(_test("eq", nearly, 0), _call("copysign", nearly, ratio), nearest)
    return Select(_test("eq", divisor, 0), ratio, signed)


# 16-bit floats


def _in_wider_floats(expr: Unary | Binary | Compare | Call) -> Expr:
    wide = FLOAT64 if isinstance(expr, Call) and expr.name == "fma" else FLOAT32
    widened = map_operands(expr, lambda operand: Cast(wide, operand))
    if isinstance(widened, Call) and widened.dtype in _HALVES:
        widened = Call(widened.name, widened.args, wide)
    return cast(widened, expr.dtype)


def _half_cast(value: Expr, dtype: DType, converts_float16: bool) -> Expr | None:
    source = value.dtype
    if source is dtype or not (source in _HALVES or dtype in _HALVES):
        return None
    if FLOAT32 not in (source, dtype):
        return Cast(dtype, _single_for_rounding(value, dtype) if dtype in _HALVES else Cast(FLOAT32, value))
    if source is BFLOAT16:
        return _bits_as(_op("shl", Cast(UINT32, _bits_as(value, UINT16)), 16), FLOAT32)
    if dtype is BFLOAT16:
        return _round_to_bfloat16(value)
    if converts_float16:
        return None
    return _widen_float16(value) if source is FLOAT16 else _round_to_float16(value)


def _single_for_rounding(value: Expr, half: DType) -> Expr:
    """A float32 that rounds to the same 16-bit float as `value` does.

    Where bits are lost the last one that stays is set, so that a value beside a tie never becomes the tie.
    """
    source = value.dtype
    if source.bits <= 16 or (source.is_integer and half is FLOAT16):  # Such integers are exact or overflow.
        return Cast(FLOAT32, value)
    if source.is_integer and source.bits == 64:
        lost = (1 << 11) - 1
        sticky = _op("shl", _op("shr", _op("or", value, _op("add", _op("and", value, lost), lost)), 11), 11)
        exact = _test("lt", _call("abs", Cast(FLOAT64, value)), 2.0**53)
        value = Select(exact, value, sticky)
    double = cast(value, FLOAT64)
    nearest = Cast(FLOAT32, double)
    magnitudes = _call("abs", Cast(FLOAT64, nearest)), _call("abs", double)
    towards_zero = _op("sub", _bits_as(nearest, UINT32), Cast(UINT32, _test("gt", *magnitudes)))
    return _bits_as(_op("or", towards_zero, Cast(UINT32, _test("ne", *magnitudes))), FLOAT32)


def _shift_to_nearest_even(bits: Expr, count: int) -> Expr:
    is_odd = _op("and", _op("shr", bits, count), 1)
    return _op("shr", _op("add", _op("add", bits, (1 << count - 1) - 1), is_odd), count)


def _round_to_bfloat16(value: Expr) -> Expr:
    bits = _bits_as(value, UINT32)
    quiet_nan = _op("or", _op("shr", bits, 16), 0x40)
    rounded = Select(_test("ne", value, value), quiet_nan, _shift_to_nearest_even(bits, 16))
    return _bits_as(Cast(UINT16, rounded), BFLOAT16)


_REBIAS = (127 - 15) << 23  # the difference of the exponents' biases, in a float32's bits
_HALF_BITS = 126 << 23  # 0.5 in float32, whose last place is worth the least float16


def _widen_float16(value: Expr) -> Expr:
    bits = Cast(UINT32, _bits_as(value, UINT16))
    magnitude = _op("and", bits, 0x7FFF)
    normal = _op("add", _op("shl", magnitude, 13), _REBIAS)
    subnormal = _bits_as(_op("sub", _bits_as(_op("or", magnitude, _HALF_BITS), FLOAT32), 0.5), UINT32)
    finite = Select(_test("lt", magnitude, 0x400), subnormal, normal)
    unsigned = Select(_test("lt", magnitude, 0x7C00), finite, _op("or", normal, 0xFF << 23))
    return _bits_as(_op("or", unsigned, _op("shl", _op("and", bits, 0x8000), 16)), FLOAT32)


def _round_to_float16(value: Expr) -> Expr:
    magnitude = _call("abs", value)
    normal = _op("min", _shift_to_nearest_even(_op("sub", _bits_as(magnitude, UINT32), _REBIAS), 13), 0x7C00)
    subnormal = _op("sub", _bits_as(_op("add", magnitude, 0.5), UINT32), _HALF_BITS)
    ordered = Select(_test("lt", magnitude, 2.0**-14), subnormal, normal)
    unsigned = Select(_test("ne", value, value), number(0x7E00, UINT32), ordered)
    sign = _op("and", _op("shr", _bits_as(value, UINT32), 16), 0x8000)
    return _bits_as(Cast(UINT16, _op("or", unsigned, sign)), FLOAT16)
