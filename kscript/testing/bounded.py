"""Arithmetic on arrays that also bounds how far any right implementation may be from each result.

A value is what the plain loops compute. Its error is 0 where the language promises that very value, and infinite where
nothing can be said, such as after an overflow that another order of summation would avoid.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kscript.ir.dtypes import BFLOAT16, DType
from kscript.ir.intrinsics import MATH
from kscript.ir.nodes import BinaryOp, CompareOp, UnaryOp
from kscript.script import elementwise
from kscript.script.elementwise import convert

Array: TypeAlias = np.ndarray[Any, Any]

_MATH_ROUNDINGS = 8  # 4 ULP
UFUNCS: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.true_divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "shl": np.left_shift, "shr": np.right_shift, "neg": np.negative, "not": np.logical_not,
    "invert": np.invert, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "rint": np.rint, "copysign": np.copysign,
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Precision:
    """`unit` is the largest relative error of one rounding, and `whole` the end of the integers that are exact."""

    unit: float
    whole: float
    largest: float
    smallest_normal: float

    @property
    def smallest(self) -> float:
        return 2 * self.unit * self.smallest_normal


@functools.cache
def precision(dtype: DType) -> Precision:
    limits = np.finfo(np.float32 if dtype is BFLOAT16 else dtype.numpy)
    digits = 8 if dtype is BFLOAT16 else limits.nmant + 1
    return Precision(2.0**-digits, 2.0**digits, float(limits.max) * (1 - 2.0**-digits), float(limits.tiny))


@dataclass(frozen=True, slots=True)
class Freedom:
    """How an implementation may differ from the plain loops.

    With `rearranged`, every rounding may fall otherwise; without it, only those of math functions and reductions. The
    other side is taken to round no finer than `finest` and, apart from math functions, no coarser than `coarsest`.
    """

    rearranged: bool = False
    margin: float = 2.0  # both sides err
    finest: float = 0.0
    coarsest: float = 1.0

    def unit(self, dtype: DType) -> float:
        return max(min(precision(dtype).unit, self.coarsest), self.finest)


@dataclass(frozen=True, slots=True)
class Bounded:
    """`error` is None where all is exact. `terms` is the sum of the magnitudes that were added up, if any were."""

    value: Array
    error: Array | None = None
    terms: Array | None = None

    @property
    def spread(self) -> Array:
        return np.zeros(1) if self.error is None else self.error

    @property
    def weight(self) -> Array:
        return magnitude(self.value) if self.terms is None else self.terms

    @property
    def is_whole(self) -> Array:
        wide = self.value.astype(np.float64)
        return np.asarray((wide == np.rint(wide)) & (self.spread == 0))


def magnitude(value: Array) -> Array:
    """0 for NaN and infinities, which take no part in rounding."""
    wide = np.abs(value.astype(np.float64))
    return np.where(wide < np.inf, wide, 0.0)


def _is_finite(value: Array) -> Array:
    return np.asarray(np.isfinite(value))


def _unknown_where(condition: Array, error: Array | float = 0.0) -> Array:
    return np.where(condition | np.isnan(error), np.inf, error)


def _is_exact(*operands: Bounded) -> bool:
    return all(operand.error is None for operand in operands)


def _is_inexact(*operands: Bounded) -> Array:
    return np.asarray(sum(operand.spread for operand in operands) > 0)


def _sign_is_unsure(operand: Bounded) -> Array:
    return np.asarray((operand.spread > 0) & ~(operand.spread < np.abs(operand.value.astype(np.float64))))


def _deviation(function: Callable[..., Array], operands: Sequence[Bounded]) -> Array:
    """How far `function` moves as each operand goes to either end of its interval."""
    wide = [operand.value.astype(np.float64) for operand in operands]
    centre = np.asarray(function(*wide), np.float64)
    total = np.zeros(1)
    for n, operand in enumerate(operands):
        if operand.error is not None:
            step = np.where(operand.error > 0, np.maximum(operand.error, np.spacing(magnitude(wide[n]))), 0.0)
            moves = []
            for end in (wide[n] - step, wide[n] + step):
                moved = np.asarray(function(*wide[:n], np.where(step > 0, end, wide[n]), *wide[n + 1 :]), np.float64)
                moves.append(np.where((moved == centre) | np.isnan(moved) & np.isnan(centre), 0.0, abs(moved - centre)))
            total = total + _unknown_where(np.isinf(operand.error), np.maximum(*moves))
    return total


def unary(op: UnaryOp, operand: Bounded) -> Bounded:
    return Bounded(UFUNCS[op](operand.value), operand.error, operand.terms)


def compare(op: CompareOp, left: Bounded, right: Bounded) -> Bounded:
    value = UFUNCS[op](left.value, right.value)
    if _is_exact(left, right):
        return Bounded(value)
    spread = left.spread + right.spread
    gap = np.abs(left.value.astype(np.float64) - right.value.astype(np.float64))
    return Bounded(value, _unknown_where((spread > 0) & (gap <= spread) | np.isinf(spread)))


def binary(op: BinaryOp, left: Bounded, right: Bounded, dtype: DType, freedom: Freedom) -> Bounded:
    value = (getattr(elementwise, op) if op in ("min", "max") else UFUNCS[op])(left.value, right.value)
    if _is_exact(left, right) and not (dtype.is_float and freedom.rearranged):
        return Bounded(value)
    if op in ("min", "max"):
        return Bounded(value, np.maximum(left.spread, right.spread))
    if not dtype.is_float or op in ("floordiv", "mod"):
        return Bounded(value, _unknown_where(_is_inexact(left, right)))
    return _arithmetic(op, value, left, right, dtype, freedom)


def _arithmetic(op: BinaryOp, value: Array, left: Bounded, right: Bounded, dtype: DType, freedom: Freedom) -> Bounded:
    limits, unit = precision(dtype), freedom.unit(dtype)
    size = magnitude(value)
    underflow: Array | float = 0.0
    if op in ("add", "sub"):
        size = left.weight + right.weight
        carried = left.spread + right.spread
    elif op == "mul":
        carried = (magnitude(left.value) + left.spread) * right.spread + magnitude(right.value) * left.spread
        underflow = limits.smallest
    else:
        divisor = np.abs(right.value.astype(np.float64))
        carried = (left.spread + size * right.spread) / np.where(divisor > 0, divisor - right.spread, 1.0)
        carried = _unknown_where(_sign_is_unsure(right), carried)
        underflow = limits.smallest + np.where(np.isinf(divisor), magnitude(left.value) / limits.largest, 0.0)
    rounds = freedom.rearranged | _is_inexact(left, right)
    if op != "div":
        rounds = rounds & ~(left.is_whole & right.is_whole & (size * unit <= 1) & _is_finite(value))
    error = carried + np.where(rounds, freedom.margin * (unit * size + underflow), 0.0)
    unknown = rounds & (size + error > limits.largest)
    if not (finite := _is_finite(value)).all():
        overflowed = rounds & _is_finite(left.value) & _is_finite(right.value) & (right.value != 0)
        unsure = np.isinf(carried) if op in ("add", "sub") else _sign_is_unsure(left) | _sign_is_unsure(right)
        unknown = unknown | ~finite & (overflowed | unsure)
        error = np.where(finite, error, 0.0)
    return Bounded(value, _unknown_where(unknown, error), size if op in ("add", "sub") else None)


def cast(operand: Bounded, source: DType, dtype: DType, freedom: Freedom) -> Bounded:
    value = convert(operand.value, dtype.numpy)
    if operand.error is None and not (freedom.rearranged and (source.is_float or dtype.is_float)):
        return Bounded(value)
    if dtype.kind == "bool":
        return Bounded(value, _unknown_where(_sign_is_unsure(operand)))
    if not dtype.is_float:
        if not source.is_float:
            return Bounded(value, operand.error if dtype.bits >= source.bits else _unknown_where(operand.spread > 0))
        saturated = ~(np.abs(operand.value.astype(np.float64) - value) < 1)  # which numpy leaves undefined
        error = _deviation(lambda wide: convert(wide, dtype.numpy), [operand])
        return Bounded(value, _unknown_where(freedom.rearranged & saturated, error))
    if source.is_float and dtype.bits > source.bits:
        return Bounded(value, operand.error, operand.terms)
    size, unit = magnitude(operand.value), freedom.unit(dtype)
    rounds = freedom.rearranged & ~(operand.is_whole & (size * unit <= 1))
    error = _deviation(lambda wide: wide.astype(dtype.numpy), [operand]) + operand.spread
    error = error + np.where(rounds, freedom.margin * (unit * size + precision(dtype).smallest), 0.0)
    return Bounded(value, _unknown_where(rounds & (size + error > precision(dtype).largest), error), operand.terms)


def call(name: str, args: Sequence[Bounded], dtype: DType, freedom: Freedom) -> Bounded:
    if name == "muladd":
        return binary("add", binary("mul", args[0], args[1], dtype, freedom), args[2], dtype, freedom)
    function = UFUNCS.get(name) or getattr(elementwise, name)
    value = np.asarray(function(*(arg.value for arg in args)))
    if name == "copysign" and (has_no_sign := np.isnan(args[1].value)).any():  # Machines differ on that of a NaN.
        return Bounded(value, _unknown_where(has_no_sign, _deviation(function, args)))
    approximate = dtype.is_float and name in MATH
    rounded = name in ("sqrt", "fma")
    if _is_exact(*args) and not (approximate or (rounded and freedom.rearranged)):
        return Bounded(value)
    if name == "abs":
        return Bounded(value, args[0].error)
    if not dtype.is_float:
        return Bounded(value, _unknown_where(np.isinf(args[0].spread) if name != "pow" else _is_inexact(*args)))
    error = args[0].spread if name in ("sin", "cos") else _deviation(function, args)
    if name == "tan":  # the ends of an interval that holds a pole say nothing about its inside
        error = _unknown_where(args[0].spread * (1 + magnitude(value)) > 0.25, error)
    limits, size = precision(dtype), magnitude(value)
    unit = max(limits.unit, freedom.finest)
    if approximate:
        floor = limits.smallest_normal if freedom.rearranged else _MATH_ROUNDINGS * limits.smallest
        error = error + np.where(_is_finite(value), 2 * (_MATH_ROUNDINGS * unit * size + floor), 0.0)
    elif rounded:
        if name == "fma":
            size = size + magnitude(args[2].value)
        rounds = _is_finite(value) & (freedom.rearranged | _is_inexact(*args))
        error = error + np.where(rounds, freedom.margin * (unit * size + limits.smallest), 0.0)
    return Bounded(value, _unknown_where(np.isnan(error), error))
