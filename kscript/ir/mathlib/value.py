"""Operators on IR expressions, so that formulas read as mathematics. A Python number takes its partner's type."""

from collections.abc import Sequence
from typing import TypeAlias

from kscript.ir import build
from kscript.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType
from kscript.ir.nodes import Binary, BinaryOp, Call, Cast, Compare, CompareOp, Const, Expr, Select, Unary

Operand: TypeAlias = "Value | float"

_UNSIGNED = {32: UINT32, 64: UINT64}
_SIGNED = {32: INT32, 64: INT64}
_FLOAT = {32: FLOAT32, 64: FLOAT64}
_LONGEST_CHAIN = 8


class Value:
    __slots__ = ("dtype", "expr")

    def __init__(self, expr: Expr, dtype: DType) -> None:
        self.expr = expr
        self.dtype = dtype

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else constant(other, self.dtype)

    def _binary(self, op: BinaryOp, other: Operand) -> "Value":
        return Value(Binary(op, self.expr, self.like(other).expr), self.dtype)

    def _compare(self, op: CompareOp, other: Operand) -> "Value":
        return Value(Compare(op, self.expr, self.like(other).expr), BOOL)

    def __add__(self, other: Operand) -> "Value":
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("div", other)

    def __radd__(self, other: float) -> "Value":
        return self + other

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rmul__(self, other: float) -> "Value":
        return self * other

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __and__(self, other: Operand) -> "Value":
        return self._binary("and", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary("shr", other)

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare("ge", other)

    def equals(self, other: Operand) -> "Value":
        return self._compare("eq", other)

    def differs(self, other: Operand) -> "Value":
        return self._compare("ne", other)

    def __neg__(self) -> "Value":
        return Value(Unary("neg", self.expr), self.dtype)

    def __invert__(self) -> "Value":
        """Logical negation. `~(x < c)` is the way to say "at least c, or NaN"."""
        return Value(Unary("not", self.expr), BOOL)

    def __abs__(self) -> "Value":
        return call("abs", self)

    def to(self, dtype: DType) -> "Value":
        return self if dtype is self.dtype else Value(Cast(dtype, self.expr), dtype)

    def _reinterpret(self, dtype: DType) -> "Value":
        return Value(Call("reinterpret", (self.expr,), dtype), dtype)

    @property
    def bits(self) -> "Value":
        return self._reinterpret(_UNSIGNED[self.dtype.bits])

    @property
    def signed_bits(self) -> "Value":
        return self._reinterpret(_SIGNED[self.dtype.bits])

    @property
    def as_float(self) -> "Value":
        return self._reinterpret(_FLOAT[self.dtype.bits])


def constant(number: float, dtype: DType) -> Value:
    return Value(build.number(float(dtype.numpy.type(number)) if dtype is FLOAT32 else number, dtype), dtype)


def call(name: str, first: Value, *rest: Operand) -> Value:
    return Value(Call(name, (first.expr, *(first.like(other).expr for other in rest)), first.dtype), first.dtype)


def muladd(a: Value, b: Operand, c: Operand) -> Value:
    return call("muladd", a, b, c)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """For the few steps that need the exact product even where the machine cannot fuse."""
    return call("fma", a, b, c)


def lookup(index: Value, table: Sequence[int]) -> Value:
    entries = (Const(entry, UINT64) for entry in table)
    return Value(Call("lookup", (index.to(INT64).expr, *entries), UINT64), UINT64)


def where(condition: Value, then: Operand, otherwise: Value, *, rare: bool = False) -> Value:
    return Value(Select(condition.expr, otherwise.like(then).expr, otherwise.expr, rare), otherwise.dtype)


def at_most(x: Value, limit: float) -> Value:
    """Keeps NaN, in the one instruction that x86 has for a minimum."""
    bound = x.like(limit)
    return where(bound < x, bound, x)


def at_least(x: Value, limit: float) -> Value:
    bound = x.like(limit)
    return where(bound > x, bound, x)


def sign_bit(x: Value) -> Value:
    return x.bits & 1 << x.dtype.bits - 1


def copysign(magnitude: Value, sign: Value) -> Value:
    return call("copysign", magnitude, sign)


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """Lowest power first. The high terms of a long one go in pairs, which halves their chain of dependent steps."""
    if len(coefficients) > _LONGEST_CHAIN:
        # The lowest terms decide the rounding error, and Horner's rule rounds them least.
        single = 2 + len(coefficients) % 2
        high = coefficients[single:]
        pairs = [muladd(x, odd, even) for even, odd in zip(high[::2], high[1::2], strict=True)]
        return _horner(x, [*coefficients[:single], _horner(x * x, pairs)])
    return _horner(x, coefficients)


def _horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = muladd(total, x, coefficient)
    return total


def odd_polynomial(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """`x + x^3 P(x^2)`."""
    return muladd(x * square, polynomial(square, coefficients), x)
