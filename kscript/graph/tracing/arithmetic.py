"""numpy's elementwise functions on tracers."""

from functools import reduce
from typing import Any

import numpy as np

from kscript import ops
from kscript.graph.nodes import constant
from kscript.graph.tracing.numbers import Number, is_weak, python_value
from kscript.graph.tracing.trace import refusal
from kscript.graph.tracing.tracer import HANDLERS, Traced, Tracer, implements, lift, traced, without_tracing
from kscript.ir.dtypes import INT64, DType
from kscript.ir.scalars import as_dtype

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_OTHER_NAMES = {
    **{"expit": "sigmoid", "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"},
    **{"abs": "absolute", "min": "minimum", "max": "maximum", "if_then_else": "where"},
}
_REDUCTIONS: dict[str, Any] = {
    **{"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min},
    **{"logical_and": np.all, "logical_or": np.any},
}


def _weak_operand(name: str, number: Any, dtype: DType) -> Tracer:
    """A Python number in the type that numpy gives it."""
    if (
        isinstance(number, Traced)
        and (dtype.is_float or dtype is INT64)
        and not (name == "power" and isinstance(number, Number))
    ):
        return lift(number).astype(dtype.numpy, copy=False)
    if isinstance(number, Traced) and name in _COMPARISONS:
        return lift(number)
    value = python_value(number)
    if name in _COMPARISONS and dtype.is_integer and not dtype.lowest <= value <= dtype.highest:
        return lift(np.inf if value > 0 else -np.inf)
    with np.errstate(over="ignore"):
        return Tracer(
            constant(np.array(value).astype(dtype.numpy) if name == "where" else np.array(value, dtype.numpy))
        )


def elementwise(name: str, *args: Any) -> Tracer:
    operands = [arg if is_weak(arg) else lift(arg) for arg in args]
    types = ops.loop_types(name, [x.node.dtype if isinstance(x, Tracer) else x.__class__ for x in operands])
    typed = [x if isinstance(x, Tracer) else _weak_operand(name, x, t) for x, t in zip(operands, types, strict=False)]
    return traced(ops.ELEMENTWISE[name], *typed)


def store_into(out: Any, value: Tracer) -> Tracer:
    """numpy's `out=`."""
    if not isinstance(out, Tracer):
        hint = "Write `a = a + b` in place of `a += b`, or make the array with np.zeros_like of a traced one."
        raise refusal("a traced value cannot be stored in an array that is not traced", hint)
    if not np.can_cast(value.dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast the result from {value.dtype} to {out.dtype} with casting rule 'same_kind'")
    out[...] = value
    return out


def _ufunc_call(name: str, args: Any, dtype: Any = None) -> Any:
    if name == "divmod":
        return elementwise("floor_divide", *args), elementwise("remainder", *args)
    if name not in ops.ELEMENTWISE:
        return HANDLERS[getattr(np, name)](*args)
    if dtype is not None and name not in _COMPARISONS:
        args = [lift(arg).astype(dtype, copy=False) for arg in args]
    return elementwise(name, *args)


@implements(np.ufunc)
def _ufunc(ufunc: np.ufunc, method: str, /, *args: Any, **options: Any) -> Any:
    name, given = _OTHER_NAMES.get(ufunc.__name__, ufunc.__name__), {*options} - {"out", "dtype"}
    others = {key: value for key, value in options.items() if key != "out"}
    if method == "__call__" and not given and (name in ops.ELEMENTWISE or name == "divmod" or ufunc in HANDLERS):
        result = _ufunc_call(name, args, **others)
    elif method == "outer" and not given and name in ops.ELEMENTWISE:
        left, right = map(lift, args)
        result = _ufunc_call(name, (left.reshape(left.shape + (1,) * right.ndim), right), **others)
    elif method == "reduce" and name in _REDUCTIONS:
        result = _REDUCTIONS[name](
            lift(args[0]), **{"axis": 0} | {k: v for k, v in others.items() if k != "dtype" or v}
        )
    elif method == "accumulate" and name in ("add", "multiply", "maximum", "minimum"):
        result = HANDLERS[np.ufunc.accumulate](name[:3], *args, **others)
    else:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        form = f" with {', '.join(given)}=" if given else "" if method == "__call__" else f".{method}"
        hint = "Use np.where." if "where" in given else "Write that part as a @ks.kernel and call it here."
        return without_tracing(function, args, options, f"np.{name}{form} cannot be traced", hint)
    return store_into(options["out"][0], result) if "out" in options else result


@implements("ks")
def _language_function(name: str, *args: Any) -> Any:
    if name == "cast":
        return lift(args[0]).astype(as_dtype(args[1]).numpy)
    if name in ("min", "max"):
        return reduce(lambda left, right: elementwise(_OTHER_NAMES[name], left, right), args)
    if name not in ("abs", "pow", "if_then_else", "isnan", "isinf"):
        args = tuple(x.astype(float) if isinstance(x, Tracer) and not x.node.dtype.is_float else x for x in args)
    return elementwise(_OTHER_NAMES.get(name, name), *args)


@implements(np.where)
def _where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None or y is None:
        hint = "A result's shape cannot depend on data. Give both choices: np.where(condition, x, y)."
        return without_tracing(np.where, (condition,), {}, "np.where with one argument cannot be traced", hint)
    return elementwise("where", condition, x, y)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    dtype = np.result_type(*choicelist, default)
    result = lift(default).astype(dtype, copy=False)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = elementwise("where", condition, lift(choice).astype(dtype, copy=False), result)
    return result


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x, low, high = lift(a), min if a_min is None else a_min, max if a_max is None else a_max
    if x.node.dtype.is_integer:
        low = None if type(low) is int and low <= x.node.dtype.lowest else low
        high = None if type(high) is int and high >= x.node.dtype.highest else high
    if low is None:
        result = x.copy() if high is None else elementwise("minimum", x, high)
    else:
        result = elementwise("maximum", x, low) if high is None else elementwise("clip", x, low, high)
    return result if out is None else store_into(out, result)


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    x, scale = lift(a), 10.0 ** abs(int(decimals))
    if x.node.dtype.is_integer and decimals >= 0:
        return x.copy()
    if not decimals:
        return np.rint(x)
    return (np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale).astype(x.dtype, copy=False)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not x.node.dtype.is_float:
        return x.copy()
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return np.select([np.isnan(x), x == np.inf, x == -np.inf], [nan, high, low], x).astype(x.dtype, copy=False)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = b * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.all(_isclose(a, b, rtol, atol, equal_nan))


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    return reduce(lambda total, term: total * x + term, p if isinstance(p, Tracer) else np.asarray(p), np.zeros_like(x))


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    angle = np.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)


@implements(np.astype)
def _astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    return x.astype(dtype, copy=copy)


@implements(np.copy)
def _copy(a: Any, order: str = "K") -> Any:
    return Tracer(a.node)


@implements(np.copyto)
def _copyto(dst: Any, src: Any) -> None:
    store_into(dst, lift(src).astype(np.result_type(dst, src), copy=False))


@implements(np.result_type)
def _result_type(*arrays_and_dtypes: Any) -> Any:
    def stand_in(thing: Any) -> Any:
        return thing.dtype if isinstance(thing, Tracer) else thing.__class__() if isinstance(thing, Traced) else thing

    return np.result_type(*map(stand_in, arrays_and_dtypes))
