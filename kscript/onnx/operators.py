"""The table of ONNX operators, and what their definitions share.

A definition is numpy code. It takes the inputs by position and the attributes by name, and may ask for `opset` and for
the count of `outputs`. A constant arrives as a numpy array, so what depends on constants alone is folded at once.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from onnx import TensorProto, helper

from kscript.errors import FormatError
from kscript.graph.tracing import Tracer
from kscript.graph.tracing.trace import current
from kscript.ir.dtypes import DTYPES

Value: TypeAlias = Any  # a numpy array or a tracer
_Definition = TypeVar("_Definition", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}


class UnsupportedError(FormatError, NotImplementedError):
    """A valid network uses something that kscript does not have."""


def defines(*names: str) -> Callable[[_Definition], _Definition]:
    def register(definition: _Definition) -> _Definition:
        OPERATORS.update(dict.fromkeys(names, definition))
        return definition

    return register


def _is_half(value: Value) -> bool:
    return value is not None and value.dtype.name in ("float16", "bfloat16")


def widened(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Work on 16-bit floats in float32, and round once. The results have the type of the first input."""

    @functools.wraps(definition)
    def wide(*inputs: Value, **attributes: Any) -> Any:
        made = definition(*(x.astype(np.float32) if _is_half(x) else x for x in inputs), **attributes)
        results = (each.astype(inputs[0].dtype, copy=False) for each in (made if type(made) is tuple else [made]))
        return tuple(results)

    return wide


def computes(*names: str) -> Callable[[_Definition], _Definition]:
    """`defines`, for an operator that is `widened`."""

    def register(definition: _Definition) -> _Definition:
        defines(*names)(widened(definition))
        return definition

    return register


def element_type(code: int) -> np.dtype[Any]:
    dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(code)
    if dtype.name not in DTYPES:
        raise UnsupportedError(f"the element type {TensorProto.DataType.Name(code)} is not supported")
    return dtype


def is_float(value: Value) -> bool:
    return value.dtype.kind not in "biu"


def fixed(value: Value) -> Any:
    """A value that a shape depends on. If it comes from the network's inputs, the graph is specialised on those."""
    return current().value_of(value.node) if isinstance(value, Tracer) else np.asarray(value)


def integers(value: Value | Iterable[int]) -> tuple[int, ...]:
    return tuple(map(int, fixed(value).ravel()))


def along(value: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of an array of this rank."""
    return value.reshape([value.size if n == axis % rank else 1 for n in range(rank)])
