"""numpy's elementwise functions, with its broadcasting and its result types."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np

from kscript import te
from kscript.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from kscript.ir.nodes import Const
from kscript.ir.operations import NUMPY_NAMES
from kscript.ir.scalars import as_dtype
from kscript.ops.array import Array, Kind, Operator, operator, scalar
from kscript.ops.movement import broadcast_to
from kscript.ops.sizes import broadcast_shapes
from kscript.te import Formula, call, if_then_else

_Definition = Callable[..., Formula]
_LOG_2 = math.log(2)
_SQUARE_SWAMPS_ONE = 2.0**28
_WEAK_TYPES = {"bool": bool, "int": int, "float": float}


def _widened(define: _Definition, narrowest: DType = FLOAT32) -> _Definition:
    """A definition of several steps must not round each of them to a narrow type."""

    @wraps(define)
    def wide(*args: Formula) -> Formula:
        dtype = args[0].dtype
        return define(*(arg.astype(narrowest) if dtype.bits < narrowest.bits else arg for arg in args)).astype(dtype)

    return wide


def _on_floats(name: str, otherwise: _Definition) -> _Definition:
    return lambda x: call(name, x) if x.dtype.is_float else otherwise(x)


def _power(base: Formula, exponent: Formula) -> Formula:
    match exponent.value.expr:
        case Const(0.5):
            return call("sqrt", base)
        case Const(value) if value < 0 and not base.dtype.is_float:
            raise ValueError("Integers to negative integer powers are not allowed.")
        case Const(-1 | 1 | 2 | 3 | 4 as small):
            return base ** int(small)
    return call("pow", base, exponent)


def _fmod(x: Formula, y: Formula) -> Formula:
    if x.dtype.is_float:
        return call("copysign", abs(x) % abs(y), x)
    floored = x % y
    return if_then_else((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


def _hypot(x: Formula, y: Formula) -> Formula:
    large, small = call("max", abs(x), abs(y)), call("min", abs(x), abs(y))
    finite = if_then_else(large == 0, large, large * call("sqrt", 1 + (small / large) ** 2))
    return if_then_else(call("isinf", x) | call("isinf", y), math.inf, finite)


def _arcsinh(x: Formula) -> Formula:
    near = call("log1p", abs(x) + x * x / (1 + call("sqrt", 1 + x * x)))
    return call("copysign", if_then_else(abs(x) > _SQUARE_SWAMPS_ONE, call("log", abs(x)) + _LOG_2, near), x)


def _arccosh(x: Formula) -> Formula:
    near = call("log1p", (x - 1) + call("sqrt", x - 1) * call("sqrt", x + 1))
    return if_then_else(x > _SQUARE_SWAMPS_ONE, call("log", x) + _LOG_2, near)


def _arctanh(x: Formula) -> Formula:
    return call("copysign", 0.5 * call("log1p", 2 * abs(x) / (1 - abs(x))), x)


def _cbrt(x: Formula) -> Formula:
    rough = call("pow", abs(x), 1 / 3)
    refined = rough - (rough - abs(x) / (rough * rough)) / 3
    return if_then_else((x == 0) | call("isinf", x), x, call("copysign", refined, x))


def _logaddexp(x: Formula, y: Formula) -> Formula:
    return if_then_else(x == y, x + _LOG_2, call("max", x, y) + call("log1p", call("exp", -abs(x - y))))


def _skipping_nan(name: str, x: Formula, y: Formula) -> Formula:
    return if_then_else(x != x, y, if_then_else(y != y, x, call(name, x, y)))


_DEFINITIONS: dict[str, _Definition] = {
    **{numpy_name: partial(call, name) for numpy_name, name in NUMPY_NAMES.items()},
    **{name: partial(call, name) for name in ("erf", "sigmoid", "rsqrt", "fma")},
    **{name: _on_floats(name, lambda x: x) for name in ("floor", "ceil", "trunc")},
    **{name: _on_floats(name, lambda x: te.const(False, BOOL)) for name in ("isnan", "isinf")},
    **{name: _widened(lambda x: x * (math.pi / 180)) for name in ("deg2rad", "radians")},
    **{name: _widened(lambda x: x * (180 / math.pi)) for name in ("rad2deg", "degrees")},
    **{define.__name__[1:]: _widened(define) for define in (_hypot, _arcsinh, _arccosh, _arctanh, _cbrt, _logaddexp)},
    "power": _power,
    "fmod": _fmod,
    "fmax": partial(_skipping_nan, "max"),
    "fmin": partial(_skipping_nan, "min"),
    "reciprocal": lambda x: 1 / x if x.dtype.is_float else if_then_else(abs(x) == 1, x, 0),
    "conjugate": lambda x: x,
    "signbit": lambda x: call("copysign", te.const(1, x.dtype), x) < 0,
    "heaviside": lambda x, at_zero: if_then_else(x == 0, at_zero, call("max", call("sign", x), 0)),
    "where": if_then_else,
}
_CHEAP = (
    *("add", "subtract", "multiply", "negative", "positive", "absolute", "square", "minimum", "maximum", "clip"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "where", "invert", "logical_not"),
    *(f"{family}_{op}" for family in ("bitwise", "logical") for op in ("and", "or", "xor")),
)


def _common(kinds: Sequence[DType | type]) -> DType:
    return as_dtype(np.result_type(*(kind.numpy if isinstance(kind, DType) else kind() for kind in kinds)))


def loop_types(name: str, kinds: Sequence[DType | type]) -> tuple[DType, ...]:
    """The types to which numpy converts the operands, and then the result's. A Python type is a weak operand."""
    if name == "where":
        return (BOOL, *[_common(kinds[1:])] * 3)
    if not isinstance(ufunc := getattr(np, name, None), np.ufunc):
        common = _common(kinds)
        return (common if common.is_float or name == "clip" else FLOAT64,) * (len(kinds) + 1)
    if not any(isinstance(kind, DType) for kind in kinds):
        kinds = list(map(as_dtype, kinds))
    given = (kind.numpy if isinstance(kind, DType) else np.dtype(bool) if kind is bool else kind for kind in kinds)
    return tuple(map(as_dtype, ufunc.resolve_dtypes((*given, None))))


def _apply(name: str, *operands: Any) -> Array:
    """An operand is an array, a formula or a number."""
    values = [operand if isinstance(operand, Array) else te.const(operand) for operand in operands]
    kinds = [_WEAK_TYPES[x.dtype.kind] if isinstance(x, Formula) and x.value.weak else x.dtype for x in values]
    *types, result = loop_types(name, kinds)
    arrays = [x if isinstance(x, Array) else scalar(x) for x in values]
    shape = broadcast_shapes(*(array.shape for array in arrays))
    spread = [(broadcast_to(array, shape=shape), dtype) for array, dtype in zip(arrays, types, strict=True)]
    tile = next((array.tile for array in arrays if array.tile), ())
    define = _DEFINITIONS[name]
    return Array(shape, result, lambda at: define(*(x[at].astype(dtype) for x, dtype in spread)).astype(result), tile)


ELEMENTWISE = {name: Operator(name, Kind.ELEMENTWISE, partial(_apply, name), name in _CHEAP) for name in _DEFINITIONS}


@operator(Kind.ELEMENTWISE, cheap=True)
def astype(x: Array, *, dtype: DType) -> Array:
    return Array(x.shape, dtype, lambda at: x[at].astype(dtype), x.tile)


@operator(Kind.ELEMENTWISE, cheap=True)
def copy(x: Array) -> Array:
    return Array(x.shape, x.dtype, x.__getitem__, x.tile)
