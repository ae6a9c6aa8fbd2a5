"""The operators on one number at a time: numpy's own, except where the language settles more."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from kscript.script import elementwise
from kscript.script.elementwise import NumpyType, Value, common_type, is_float_type, is_weak

Operation: TypeAlias = Callable[[Value, Value], Value]

_INT8, _INT64, _FLOAT64 = np.dtype(np.int8), np.dtype(np.int64), np.dtype(np.float64)
_PYTHON_TYPES = {"b": bool, "i": int, "u": int}
_EXACT_IN_FLOAT64 = 1 << 53
_SHIFT_LIMIT = 1023


def wrapped(number: int) -> int:
    """A weak integer has 64 bits."""
    return (number + (1 << 63) & (1 << 64) - 1) - (1 << 63)


def convert(value: Value, dtype: NumpyType) -> Value:
    """A cast or a store. Only a shortcut to `elementwise.convert`, which is slow on one number."""
    kind = type(value)
    if kind is dtype.type:
        return value
    if dtype.kind == "f" and (kind is float or (kind is int and abs(value) < _EXACT_IN_FLOAT64)):
        return dtype.type(value)
    if kind is int and 0 <= value < 128:
        return dtype.type(value)
    return elementwise.convert(value, dtype)


def weakened(value: Value, dtype: NumpyType) -> Value:
    """A cast whose result is a Python number."""
    return _PYTHON_TYPES.get(dtype.kind, float)(convert(value, dtype))


class _Operator(dict[tuple[type, type], Operation]):
    """One operator, which works out what to do the first time that it meets a pair of types."""

    def __init__(self, on_numpy: Operation, on_integers: Operation | None = None, keeps_bools: bool = False) -> None:
        self.on_numpy, self.on_integers, self.keeps_bools = on_numpy, on_integers or on_numpy, keeps_bools

    def __call__(self, left: Value, right: Value) -> Value:
        return self[type(left), type(right)](left, right)

    def __missing__(self, types: tuple[type, type]) -> Operation:
        if np.ndarray in types:  # of rank 0
            return lambda left, right: self(*(np.asarray(x)[()] if not is_weak(x) else x for x in (left, right)))
        self[types] = self.choose(*(kind(1) for kind in types))
        return self[types]

    def choose(self, left: Value, right: Value) -> Operation:
        dtype, compute = common_type(left, right), self.on_numpy
        if is_weak(left) and is_weak(right):
            if is_float_type(dtype):
                return lambda a, b: float(compute(np.float64(a), np.float64(b)))
            if dtype.kind == "b" and self.keeps_bools:
                return self.on_integers
            return lambda a, b: wrapped(self.on_integers(int(a), int(b)))
        if type(left) is type(right):
            return compute
        return lambda a, b: compute(convert(a, dtype), convert(b, dtype))

    def on_constants(self, left: Value, right: Value) -> Value:
        """Integer constants are exact at any size, so that `(1 << 64) - 1` is a uint64's mask."""
        return self.on_integers(left, right) if type(left) is type(right) is int else self(left, right)


class _Division(_Operator):
    def choose(self, left: Value, right: Value) -> Operation:
        if is_float_type(common_type(left, right)):
            return super().choose(left, right)
        finish = float if is_weak(left) and is_weak(right) else np.float64
        return lambda a, b: finish(np.float64(a) / np.float64(b))

    def on_constants(self, left: Value, right: Value) -> Value:
        return self(left, right)


class _Extreme(_Operator):
    def choose(self, left: Value, right: Value) -> Operation:
        dtype = common_type(left, right)
        if dtype.kind in "iu" and is_weak(left) != is_weak(right):  # the one that is not picked need not fit
            return lambda a, b: convert(self.on_integers(int(a), int(b)), dtype)
        return super().choose(left, right)


class _Comparison(_Operator):
    def choose(self, left: Value, right: Value) -> Operation:
        dtype, holds = common_type(left, right), self.on_numpy
        finish = bool if is_weak(left) and is_weak(right) else np.bool_
        if not any(is_float_type(np.asarray(side).dtype) for side in (left, right)):
            return lambda a, b: finish(holds(int(a), int(b)))
        return lambda a, b: finish(holds(convert(a, dtype), convert(b, dtype)))


_SMALL_POWERS: dict[float, Callable[[Value], Value]] = {
    -1: lambda x: x.dtype.type(1) / x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


def _numpy_power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind == "b":
        base, exponent = convert(base, _INT8), convert(exponent, _INT8)
    if is_float_type(base.dtype) and (small := _SMALL_POWERS.get(float(exponent))):
        return small(base)
    return elementwise.pow(base, exponent)


def array_power(base: Value, exponent: Value) -> Value:
    result = base**exponent
    small = is_float_type(result.dtype) and not np.ndim(exponent) and _SMALL_POWERS.get(float(exponent))
    return small(base.astype(result.dtype)) if small else result


class _Power(_Operator):
    def on_constants(self, left: Value, right: Value) -> Value:
        if float in (type(left), type(right)):
            return elementwise.pow(left, right)
        return left**right if type(left) is type(right) is int and right >= 0 else self(left, right)


def _shift_left(value: int, count: int) -> int:
    return value << min(count, _SHIFT_LIMIT) if count >= 0 else 0


def _shift_right(value: int, count: int) -> int:
    return value >> (count if count >= 0 else _SHIFT_LIMIT)


add, subtract, multiply = _Operator(operator.add), _Operator(operator.sub), _Operator(operator.mul)
divide = _Division(operator.truediv)
floor_divide = _Operator(operator.floordiv, lambda a, b: b and a // b)
mod = _Operator(operator.mod, lambda a, b: b and a % b)
power = _Power(_numpy_power, elementwise.pow)
bitwise_and = _Operator(operator.and_, keeps_bools=True)
bitwise_or = _Operator(operator.or_, keeps_bools=True)
bitwise_xor = _Operator(operator.xor, keeps_bools=True)
left_shift, right_shift = _Operator(operator.lshift, _shift_left), _Operator(operator.rshift, _shift_right)
minimum, maximum = _Extreme(np.minimum, min, keeps_bools=True), _Extreme(np.maximum, max, keeps_bools=True)
less, less_equal, equal = _Comparison(operator.lt), _Comparison(operator.le), _Comparison(operator.eq)
greater, greater_equal, not_equal = _Comparison(operator.gt), _Comparison(operator.ge), _Comparison(operator.ne)


def negative(value: Value) -> Value:
    return wrapped(-value) if type(value) in (int, bool) else -value


def invert(value: Value) -> Value:
    return ~int(value) if is_weak(value) else ~value


def _is_narrow_integer(value: Value) -> bool:
    return not is_weak(value) and value.dtype.kind in "iu" and value.itemsize < 8


def into_total(operation: Operation, total_side: int, *sides: Any) -> Value:
    """`acc + x[i]` on its way back into `acc`: a total that starts from a Python int sums in 64 bits."""
    operands = list(sides)
    if type(sides[total_side]) is int and _is_narrow_integer(sides[1 - total_side]):
        operands[total_side] = convert(sides[total_side], _INT64)
    return operation(*operands)


def _widen(dtype: NumpyType, value: Value) -> Value:
    return value if type(value) is dtype.type else convert(value, common_type(value, dtype.type(0)))


def _widen_weakly(kind: type, value: Value) -> Value:
    if type(value) is kind:
        return value
    number = value if is_weak(value) else value.item()
    return type(number + kind())(number) if kind is not bool else number


def widening(dtype: NumpyType, weak: bool) -> Callable[[Value], Value]:
    """Promotes a value with the type that its expression has on other paths. It never narrows."""
    return partial(_widen_weakly, _PYTHON_TYPES.get(dtype.kind, float)) if weak else partial(_widen, dtype)


def as_float(value: Value) -> Value:
    """Integers and bools become float64."""
    if is_float_type(np.asarray(value).dtype):
        return value
    return float(value) if is_weak(value) else convert(value, _FLOAT64)
