"""ONNX's elementwise operators, reductions and products."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

import kscript as ks
from kscript.graph.tracing.shapes import full, on_axis
from kscript.ir.scalars import as_dtype
from kscript.onnx import loops
from kscript.onnx.operators import (
    OPERATORS,
    UnsupportedError,
    Value,
    along,
    computes,
    defines,
    element_type,
    fixed,
    integers,
    is_float,
    widened,
)

_LONG_HALF_ROW = 1 << 8

_SAME_TYPE = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Floor", "Sign", "Sqrt", "Reciprocal", "Exp", "Expm1", "Log")},
    **{name: name.lower() for name in ("Log1p", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Add")},
    **{name: f"arc{name[1:]}" for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    **{f"Bitwise{op}": f"bitwise_{op.lower()}" for op in ("And", "Or", "Xor")},
    **{op: f"logical_{op.lower()}" for op in ("And", "Or", "Xor", "Not")},
    **{"Neg": "negative", "Round": "rint", "Sub": "subtract", "Mul": "multiply", "BitwiseNot": "invert"},
}
_TESTS = {
    **{"Equal": np.equal, "Greater": np.greater, "Less": np.less, "IsNaN": np.isnan},
    **{"GreaterOrEqual": np.greater_equal, "LessOrEqual": np.less_equal},
}


def _of_ufunc(ufunc: Any) -> Callable[..., Value]:
    return (lambda x: ufunc(x)) if ufunc.nin == 1 else (lambda a, b: ufunc(a, b))


OPERATORS.update({name: widened(_of_ufunc(getattr(np, ufunc))) for name, ufunc in _SAME_TYPE.items()})
OPERATORS.update({name: _of_ufunc(ufunc) for name, ufunc in _TESTS.items()})


def _softplus(x: Value) -> Value:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * ks.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))
    return 0.5 * x * (1 + ks.erf(x * math.sqrt(0.5)))


_FORMULAS: dict[str, Callable[..., Value]] = {
    "Erf": lambda x: ks.erf(x),
    "Sigmoid": lambda x: ks.sigmoid(x),
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x, *, alpha=0.01: np.where(x < 0, alpha * x, x),
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: np.where(x > alpha, x, 0),
    "Elu": lambda x, *, alpha=1.0: np.where(x < 0, alpha * np.expm1(x), x),
    "Selu": lambda x, *, alpha=1.67326324, gamma=1.05070099: gamma * np.where(x > 0, x, alpha * np.expm1(x)),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * np.tanh(_softplus(x)),
    "Gelu": _gelu,
    "Shrink": lambda x, *, bias=0.0, lambd=0.5: np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)),
    "Sum": lambda *xs: reduce(np.add, xs),
    "Mean": lambda *xs: reduce(np.add, xs) / len(xs),
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "Div": lambda a, b: a / b if is_float(a) else (a - np.fmod(a, b)) // b,
    "Mod": lambda a, b, *, fmod=0: np.fmod(a, b) if fmod else a % b,
    "BitShift": lambda a, b, *, direction: a << b if direction == "LEFT" else a >> b,
    "Pow": lambda x, y: x ** y.astype(x.dtype, copy=False) if is_float(x) else ks.pow(x, y),
    "MatMul": lambda a, b: a @ b,
    "Einsum": lambda *xs, equation: np.einsum(equation, *xs),
}
OPERATORS.update({name: widened(formula) for name, formula in _FORMULAS.items()})


@computes("Clip")
def _clip(x: Value, min: Value = None, max: Value = None) -> Value:
    raised = x if min is None else np.maximum(x, min)
    return raised if max is None else np.minimum(raised, max)


@defines("IsInf")
def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


@defines("Where")
def _where(condition: Value, x: Value, y: Value) -> Value:
    return np.where(condition, x, y)


@defines("Cast")
def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.astype(element_type(to), copy=False)


@defines("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.astype(as_dtype(like.dtype).numpy, copy=False)


@computes("Gemm")
def _gemm(
    a: Value, b: Value, c: Value = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None or not beta else product + (c if beta == 1 else beta * c)


def _extreme(pick: Callable[..., Value], end: str) -> Callable[..., Value]:
    def reduction(x: Value, **axes: Any) -> Value:
        return pick(x, **axes) if x.size else pick(x, **axes, initial=getattr(as_dtype(x.dtype), end))

    return reduction


def _log_sum_exp(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    top = _extreme(np.max, "lowest")(x, axis=axis, keepdims=True)
    shift = np.where(np.isfinite(top), top, 0)
    result = np.log(np.sum(np.exp(x - shift), axis, keepdims=True)) + shift
    return result if keepdims else np.squeeze(result, axis)


def _define_reduction(name: str, reduction: Callable[..., Value]) -> None:
    @computes(f"Reduce{name}")
    def definition(x: Value, axes: Value = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        given = () if axes is None else integers(axes)
        return reduction(
            x, axis=given if given or noop_with_empty_axes else tuple(range(x.ndim)), keepdims=bool(keepdims)
        )


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "Sum": np.sum,
    "Prod": np.prod,
    "LogSumExp": _log_sum_exp,
    "Max": _extreme(np.max, "lowest"),
    "Min": _extreme(np.min, "highest"),
    "Mean": lambda x, **axes: np.mean(x, **axes) if x.size else np.sum(x, **axes) * np.nan,
    "L1": lambda x, **axes: np.sum(abs(x), **axes),
    "L2": lambda x, **axes: np.sqrt(np.sum(x * x, **axes)),
    "LogSum": lambda x, **axes: np.log(np.sum(x, **axes)),
    "SumSquare": lambda x, **axes: np.sum(x * x, **axes),
}
for _name, _reduction in _REDUCTIONS.items():
    _define_reduction(_name, _reduction)


def _define_position(name: str, find: Callable[..., Value]) -> None:
    @defines(name)
    def definition(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        if select_last_index:
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))


def _define_running(name: str, accumulate: Callable[..., Value], neutral: int) -> None:
    @computes(name)
    def definition(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        (n,) = integers(axis)
        terms = np.flip(x, n) if reverse else x
        if exclusive and x.size:
            terms = np.concatenate([np.full_like(on_axis(x, n, slice(1)), neutral), on_axis(terms, n, slice(-1))], n)
        totals = accumulate(terms, n, x.dtype if x.dtype.itemsize > 2 else None)
        return np.flip(totals, n) if reverse else totals


_define_position("ArgMax", np.argmax)
_define_position("ArgMin", np.argmin)
_define_running("CumSum", np.cumsum, 0)
_define_running("CumProd", np.cumprod, 1)


@defines("TopK")
def _top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Value:
    rows, (count,) = np.moveaxis(x, axis, -1), integers(k)
    if not 0 <= count <= rows.shape[-1]:
        raise ValueError(f"it cannot take {count} of {rows.shape[-1]} elements")
    results = [full((math.prod(rows.shape[:-1]), count), 0, dtype) for dtype in (x.dtype, np.int64)]
    if results[0].size:
        loops.top_k(getattr(ks, x.dtype.name), bool(largest))(rows.reshape(-1, rows.shape[-1]), *results)
    return tuple(np.moveaxis(each.reshape(*rows.shape[:-1], count), -1, axis) for each in results)


def _softmax_axes(x: Value, axis: int | None, opset: int) -> tuple[int, ...]:
    if opset >= 13:
        return (-1 if axis is None else axis,)
    return tuple(range(x.ndim))[1 if axis is None else axis :]


@defines("Softmax")
def _softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    if not x.size:
        return x
    axes = _softmax_axes(x, axis, opset)
    # ONNX rounds each step to the input's type. Over long rows a 16-bit total would drift or overflow.
    wide = x.astype(np.float32) if x.itemsize == 2 and math.prod(x.shape[n] for n in axes) > _LONG_HALF_ROW else x
    weights = np.exp(wide - wide.max(axes, keepdims=True))
    return (weights / weights.sum(axes, keepdims=True)).astype(x.dtype, copy=False)


@computes("LogSoftmax")
def _log_softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    if not x.size:
        return x
    axes = _softmax_axes(x, axis, opset)
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


@computes("Hardmax")
def _hardmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    first = _softmax_axes(x, axis, opset)[0]
    rows = x if opset >= 13 else x.reshape(*x.shape[:first], -1)
    return (along(np.arange(rows.shape[first]), first, rows.ndim) == rows.argmax(first, keepdims=True)).reshape(x.shape)


def _per_channel(value: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if block_size:
        return np.take(value, np.arange(x.shape[axis]) // block_size, axis)
    return value.reshape(()) if value.size == 1 else along(value, axis, x.ndim)


@defines("DequantizeLinear")
def _dequantize(
    x: Value, scale: Value, zero: Value = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    steps = x.astype(np.float32)
    if zero is not None:
        steps = steps - _per_channel(zero.astype(np.float32), x, axis, block_size)
    real = steps * _per_channel(scale.astype(np.float32), x, axis, block_size)
    return real.astype(element_type(output_dtype) if output_dtype else scale.dtype)


@defines("QuantizeLinear")
def _quantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = as_dtype(element_type(output_dtype) if output_dtype else np.uint8 if zero is None else zero.dtype)
    steps = np.rint(x / _per_channel(scale, x, axis, block_size)).astype(np.float32, copy=False)
    if zero is not None:
        steps = steps + _per_channel(zero.astype(np.float32), x, axis, block_size)
    return ks.cast(steps, dtype)


@defines("Dropout")
def _dropout(x: Value, ratio: Value = 0.5, training_mode: Value = False, *, seed: int = 0, opset: int) -> Value:
    if fixed(training_mode) and fixed(ratio):
        raise UnsupportedError("random dropout is not supported; export the network for inference")
    return x, np.broadcast_to(np.ones((), bool if opset >= 10 else x.dtype), x.shape)
