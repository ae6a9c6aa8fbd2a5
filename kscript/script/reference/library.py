"""What the functions that a kernel may call do under `py_func`, where that differs from calling them in Python."""

import builtins
import math
from collections.abc import Callable, Mapping
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from kscript.ir.scalars import as_dtype
from kscript.script import elementwise, functions
from kscript.script.annotations import ElementType
from kscript.script.elementwise import NumpyType, Value, common_type, is_float_type, is_weak
from kscript.script.reference import arithmetic
from kscript.script.reference.arithmetic import Operation, as_float, convert, weakened

Array = np.ndarray[Any, Any]

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_MATH = set(elementwise.__all__) - {"abs", "max", "min", "pow"}  # those differ between `math`, numpy and Python
_OPERATORS = (
    "add", "subtract", "multiply", "divide", "floor_divide", "mod", "bitwise_and", "bitwise_or", "bitwise_xor",
    "left_shift", "right_shift", "power",
)  # fmt: skip


class Cells:
    """An array as the target of an assignment, which casts."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array

    def __setitem__(self, index: Any, value: Value) -> None:
        self.array[index] = convert(value, self.array.dtype)


def from_start(index: Value) -> Value:
    """An index that is computed from loops and sizes does not count from the end."""
    if index < 0:
        raise IndexError(f"index {index} is out of range: only a literal or an index from data counts from the end")
    return int(index)


def _cast_to(dtype: NumpyType, value: Value) -> Value:
    return convert(float(value) if isinstance(value, str) else value, dtype)


def conversion(kind: object) -> Callable[[Value], Value]:
    """The cast that a type stands for in an annotation."""
    dtype = as_dtype(kind).numpy
    return partial(weakened, dtype=dtype) if kind in (int, float, bool) else partial(_cast_to, dtype)


def _extreme(pick: Operation, *values: Value) -> Value:
    if len(values) == 1 and not len(values[0]):
        raise ValueError("this operation has no result on an empty array")
    return reduce(pick, values[0] if len(values) == 1 else values)


def _whole(rounding: Callable[[Value], Value], value: Value) -> Value:
    if type(value) is int:
        return value
    return weakened(rounding(value) if is_float_type(np.asarray(value).dtype) else value, _INT64)


def _absolute(value: Value) -> Value:
    if is_weak(value) and not isinstance(value, float):
        return arithmetic.wrapped(abs(value))
    return elementwise.abs(value)


def _float_power(base: Value, exponent: Value) -> Value:
    if not is_float_type(common_type(base, exponent)):
        base, exponent = as_float(base), as_float(exponent)
    return elementwise.pow(base, exponent)


def _round(a: Value, decimals: int = 0) -> Value:
    return np.round(a, decimals).item() if is_weak(a) else np.round(a, decimals)


def _clip(x: Value, low: Value, high: Value) -> Value:
    raised = x if low is None else arithmetic.maximum(x, low)
    return raised if high is None else arithmetic.minimum(raised, high)


def _best(pick: Operation, best: Value, candidate: Value) -> Value:
    def alike(first: Value, second: Value) -> list[Value]:
        cast = weakened if is_weak(first) and is_weak(second) else convert
        return [cast(value, common_type(first, second)) for value in (first, second)]

    if isinstance(best, tuple):
        return pick(*zip(*map(alike, best, candidate), strict=True))
    return pick(*alike(best, candidate))


def _full(shape: Any, fill_value: Value, dtype: object = None) -> Array:
    kind = np.asarray(fill_value).dtype if dtype is None else as_dtype(dtype).numpy
    return np.full(shape, convert(fill_value, kind), kind)


def _full_like(model: Array, fill_value: Value, dtype: object = None, shape: Any = None) -> Array:
    return _full(model.shape if shape is None else shape, fill_value, model.dtype if dtype is None else dtype)


def _new(fill: int, shape: Any, dtype: object = None, order: object = None) -> Array:
    return _full(shape, fill, _FLOAT64 if dtype is None else dtype)


def _new_like(fill: int, model: Array, dtype: object = None, shape: Any = None) -> Array:
    return _full_like(model, fill, dtype, shape)


def _math() -> dict[object, Callable[..., Value]]:
    """numpy 2 has the short names too, such as `np.asin`."""
    rint = partial(elementwise.in_float64, np.rint)
    return {
        **{vars(home)[name]: vars(elementwise)[name] for home in (math, np) for name in _MATH if name in vars(home)},
        **{vars(np)[name]: vars(arithmetic)[name] for name in _OPERATORS},
        np.rint: rint,
        **dict.fromkeys((np.round, np.around), _round),
        **dict.fromkeys((math.copysign, np.copysign), partial(elementwise.in_float64, np.copysign)),
        **dict.fromkeys((abs, np.abs, elementwise.abs), _absolute),
        **dict.fromkeys((math.fabs, np.fabs), lambda x: elementwise.abs(as_float(x))),
        **dict.fromkeys((math.pow, np.float_power), _float_power),
        **dict.fromkeys(
            (math.isfinite, np.isfinite), lambda x: arithmetic.less(elementwise.abs(as_float(x)), math.inf)
        ),
        **dict.fromkeys((min, np.minimum, elementwise.min), partial(_extreme, arithmetic.minimum)),
        **dict.fromkeys((max, np.maximum, elementwise.max), partial(_extreme, arithmetic.maximum)),
        **{vars(math)[name]: partial(elementwise.in_float64, vars(np)[name]) for name in elementwise.MATH_AS_NUMPY},
        math.log: lambda x, *base: reduce(arithmetic.divide, map(elementwise.log, (x, *base))),
        elementwise.pow: arithmetic.power,
        divmod: lambda a, b: (arithmetic.floor_divide(a, b), arithmetic.mod(a, b)),
        np.square: lambda x: arithmetic.power(x, 2),
        np.clip: _clip,
        round: partial(_whole, rint),
        math.floor: partial(_whole, elementwise.floor),
        math.ceil: partial(_whole, elementwise.ceil),
        **dict.fromkeys((int, math.trunc), partial(_whole, elementwise.trunc)),
    }


@cache
def _replacements() -> Mapping[int, Callable[..., Value]]:
    table: dict[object, Callable[..., Value]] = {
        **_math(),
        functions.greatest: partial(_best, functions.greatest),
        functions.least: partial(_best, functions.least),
        **dict.fromkeys((np.empty, np.zeros), partial(_new, 0)),
        **dict.fromkeys((np.empty_like, np.zeros_like), partial(_new_like, 0)),
        np.ones: partial(_new, 1),
        np.ones_like: partial(_new_like, 1),
        np.full: _full,
        np.argsort: lambda a, kind=None: np.argsort(a, kind="stable"),
        builtins.sum: lambda items: np.sum(np.asarray(items if hasattr(items, "__array__") else list(items))),
        np.full_like: _full_like,
        builtins.float: lambda x: float(x) if isinstance(x, str) else weakened(x, _FLOAT64),
    }
    return {id(function): replacement for function, replacement in table.items()}


def on_arrays(callee: object) -> Callable[..., Value] | None:
    """The elementwise functions are numpy's own on arrays."""
    own = (
        np.where,
        np.clip,
        abs,
        elementwise.if_then_else,
        elementwise.min,
        elementwise.max,
        elementwise.pow,
    )
    return callee if callable(callee) and (isinstance(callee, np.ufunc) or callee in own) else None


def replacement(callee: object) -> Callable[..., Value] | None:
    if isinstance(callee, ElementType) or (isinstance(callee, type) and issubclass(callee, np.generic)):
        return conversion(callee)
    return _replacements().get(id(callee))
