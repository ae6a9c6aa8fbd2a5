"""The math functions and casts of the language, on Python numbers, numpy scalars and whole arrays.

Python numbers are weak: they take the type of the other arguments, and on their own they give a Python number.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import wraps
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from kscript.ir.scalars import as_dtype

__all__ = [
    "abs", "acos", "asin", "atan", "atan2", "cast", "ceil", "cos", "cosh", "erf", "exp", "exp2", "expm1", "floor",
    "fma", "if_then_else", "isinf", "isnan", "log", "log1p", "log2", "log10", "max", "min", "pow", "rsqrt", "sigmoid",
    "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
]  # fmt: skip

Value: TypeAlias = Any  # a Python number, a numpy scalar or array, or a symbolic value with `__kscript_call__`
NumpyType: TypeAlias = np.dtype[Any]
_Arguments = ParamSpec("_Arguments")

# Functions of `math` that mean what numpy's of the same name do, with integers taken as float64.
MATH_AS_NUMPY = ("hypot", "radians", "degrees", "fmod", "asinh", "acosh", "atanh", "cbrt")

_WEAK_TYPES = (bool, int, float)
_FLOAT64 = np.dtype(np.float64)


def is_weak(value: Value) -> bool:
    return type(value) in _WEAK_TYPES


def is_float_type(dtype: NumpyType) -> bool:
    return dtype.kind not in "biu"  # bfloat16 has no kind of its own


def convert(value: Value, dtype: NumpyType) -> Value:
    """numpy's conversion, except that float to integer saturates and NaN gives 0."""
    array = np.asarray(value)
    with np.errstate(all="ignore"):
        if dtype.kind not in "iu" or not is_float_type(array.dtype):
            return array.astype(dtype)[()]
        wide, limits = array.astype(np.float64), np.iinfo(dtype)
        low, high = wide <= limits.min, wide >= float(limits.max)
        result = np.where(low | high | np.isnan(wide), 0.0, wide).astype(dtype)
    result[low], result[high] = limits.min, limits.max
    return result[()]


def common_type(*values: Value) -> NumpyType:
    """numpy's promotion, in which a weak number only raises the kind: from bool to integer to float."""
    strong = [np.asarray(value).dtype for value in values if not is_weak(value)]
    if not strong:
        return np.result_type(*map(type, values))
    dtype = strong[0]
    for other in strong[1:]:
        dtype = dtype if other == dtype else np.add.resolve_dtypes((dtype, other, None))[2]
    if is_float_type(dtype):
        return dtype
    return np.result_type(dtype, *(type(value)() for value in values if is_weak(value)))


def _elementwise(function: Callable[_Arguments, Value]) -> Callable[_Arguments, Value]:
    """Hand the call to a symbolic argument if there is one. Otherwise run it without numpy's warnings."""

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Value:
        for arg in args:
            if hasattr(arg, "__kscript_call__"):
                return arg.__kscript_call__(function.__name__, *args, *kwargs.values())
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return call


def _weak_like(result: Value, *args: Value) -> Value:
    return result.item() if all(map(is_weak, args)) else result


def _in_common_type(operation: Callable[..., Value], *args: Value) -> Value:
    dtype = common_type(*args)
    return _weak_like(operation(*(convert(arg, dtype) for arg in args)), *args)


def _float_type(*args: Value) -> NumpyType:
    dtype = common_type(*args)
    return dtype if is_float_type(dtype) else _FLOAT64


def in_float64(operation: Callable[..., Value], *args: Value) -> Value:
    """Compute in float64 and round once to the arguments' float type."""
    dtype = _float_type(*args)
    wide = operation(*(np.asarray(arg).astype(dtype).astype(np.float64) for arg in args))
    return _weak_like(np.asarray(wide).astype(dtype)[()], *args)


def _math(name: str, operation: Callable[[Value], Value], meaning: str) -> Callable[[Value], Value]:
    def function(x: Value, /) -> Value:
        return in_float64(operation, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning} The result has the float type of `x`, or float64 for an integer."
    return _elementwise(function)


def _sigmoid(x: Value) -> Value:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1.0) / (1.0 + small)


exp = _math("exp", np.exp, "e to the power `x`.")
exp2 = _math("exp2", np.exp2, "2 to the power `x`.")
expm1 = _math("expm1", np.expm1, "`exp(x) - 1`, accurate near 0.")
log = _math("log", np.log, "The natural logarithm.")
log2 = _math("log2", np.log2, "The logarithm to base 2.")
log10 = _math("log10", np.log10, "The logarithm to base 10.")
log1p = _math("log1p", np.log1p, "`log(1 + x)`, accurate near 0.")
sqrt = _math("sqrt", np.sqrt, "The square root, correctly rounded.")
rsqrt = _math("rsqrt", lambda x: 1.0 / np.sqrt(x), "`1 / sqrt(x)`.")
sin = _math("sin", np.sin, "The sine of `x` radians.")
cos = _math("cos", np.cos, "The cosine of `x` radians.")
tan = _math("tan", np.tan, "The tangent of `x` radians.")
asin = _math("asin", np.arcsin, "The inverse sine, in radians.")
acos = _math("acos", np.arccos, "The inverse cosine, in radians.")
atan = _math("atan", np.arctan, "The inverse tangent, in radians.")
sinh = _math("sinh", np.sinh, "The hyperbolic sine.")
cosh = _math("cosh", np.cosh, "The hyperbolic cosine.")
tanh = _math("tanh", np.tanh, "The hyperbolic tangent.")
erf = _math("erf", np.frompyfunc(math.erf, 1, 1), "The error function.")
sigmoid = _math("sigmoid", _sigmoid, "`1 / (1 + exp(-x))`.")
floor = _math("floor", np.floor, "The largest whole number that is not above `x`.")
ceil = _math("ceil", np.ceil, "The smallest whole number that is not below `x`.")
trunc = _math("trunc", np.trunc, "`x` without its fraction.")


@_elementwise
def atan2(y: Value, x: Value, /) -> Value:
    """The angle of the point `(x, y)`, in radians."""
    return in_float64(np.arctan2, y, x)


def _integer_power(base: Value, exponent: Value) -> Value:
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), whole.dtype.type(0), whole)[()]


@_elementwise
def pow(base: Value, exponent: Value, /) -> Value:
    """`base ** exponent`. On integers it wraps, and a negative exponent truncates towards zero."""
    if is_float_type(common_type(base, exponent)):
        # With a lone exponent `np.power` takes shortcuts such as sqrt, which differ from C's pow at -0.0 and -inf.
        return in_float64(np.float_power, base, exponent)
    return _in_common_type(_integer_power, base, exponent)


def _extreme(pick: Callable[[Value, Value], Value], values: tuple[Value, ...]) -> Value:
    result = values[0]
    for value in values[1:]:
        result = _in_common_type(pick, result, value)
    return result


@_elementwise
def min(first: Value, second: Value, /, *others: Value) -> Value:
    """The smallest argument, or NaN if any is NaN."""
    return _extreme(np.minimum, (first, second, *others))


@_elementwise
def max(first: Value, second: Value, /, *others: Value) -> Value:
    """The largest argument, or NaN if any is NaN."""
    return _extreme(np.maximum, (first, second, *others))


@_elementwise
def abs(x: Value, /) -> Value:
    """The magnitude of `x`, in its own type. The lowest integer wraps to itself."""
    return _in_common_type(np.abs, x)


def _exact_fma(a: float, b: float, c: float, round_to_odd: bool) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        nearest = float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
    if round_to_odd and nearest != exact and not np.float64(nearest).view(np.int64) & 1:
        return math.nextafter(nearest, math.inf if exact > nearest else -math.inf)
    return nearest


@_elementwise
def fma(a: Value, b: Value, c: Value, /) -> Value:
    """`a * b + c` with a single rounding."""
    narrow = _float_type(a, b, c) != _FLOAT64  # rounding to odd first keeps the second rounding from mattering
    return in_float64(lambda *args: np.frompyfunc(_exact_fma, 4, 1)(*args, narrow), a, b, c)


@_elementwise
def isnan(x: Value, /) -> Value:
    """Whether `x` is NaN."""
    return _in_common_type(np.isnan, x)


@_elementwise
def isinf(x: Value, /) -> Value:
    """Whether `x` is infinite."""
    return _in_common_type(np.isinf, x)


@_elementwise
def cast(x: Value, dtype: object) -> Value:
    """`x` in another type. Integers wrap; float to integer truncates and saturates, and NaN gives 0."""
    return convert(x, as_dtype(dtype).numpy)


@_elementwise
def if_then_else(condition: Value, then: Value, otherwise: Value) -> Value:
    """`then` where `condition` holds, else `otherwise`. In a kernel only the chosen side is evaluated."""
    dtype = common_type(then, otherwise)
    chosen = np.asarray(np.where(condition, convert(then, dtype), convert(otherwise, dtype)))[()]
    return chosen if np.ndim(chosen) else _weak_like(chosen, then, otherwise)
